//! What a site offers, for programs that have no run.

use std::rc::Rc;

use coaster_worker::link::Key;

use super::{Gateway, Inbox, Remote, survey};
use crate::engine::SiteId;
use crate::problem::Result;
use crate::scheduler::Surroundings;
use crate::site::{Offer, Settings};

pub async fn offer_of(settings: &Settings) -> Result<Offer> {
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
