//! What a site offers, for programs that have no run.

use std::rc::Rc;

use coaster_engine::SiteId;
use coaster_engine::problem::Result;
use coaster_engine::site::SiteCapacity;
use coaster_protocol::link::Key;

use crate::agent::survey;
use crate::config::Settings;
use crate::driver::{Gateway, Inbox};
use crate::relay::Remote;
use crate::scheduler::Surroundings;

pub async fn offer_of(settings: &Settings) -> Result<SiteCapacity> {
    let site = settings.site()?;
    if site.ssh.is_none() {
        let found = survey(&site, &Surroundings::now()).await?;
        return found.site.offer(&found.queue.facts);
    }
    let ((inbox, _inputs), name) =
        (Inbox::new()?, format!("survey-{:06x}-", fastrand::u32(..1 << 24)));
    let gateway = Gateway::Far(Rc::new(Remote::new(
        SiteId(0),
        settings,
        &name,
        Key::generate_pem()?,
        &inbox,
    )?));
    let offer = gateway.prepare().await;
    gateway.dismiss(false).await;
    offer
}
