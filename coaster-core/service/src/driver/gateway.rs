//! Who answers the engine's calls on a site: an agent here, or the one in a remote site's relay.

use std::rc::Rc;

use coaster_engine::problem::{Problem, Result};
use coaster_engine::site::SiteCapacity;
use coaster_engine::{Order, SiteId};
use coaster_protocol::link::Key;
use coaster_protocol::transfer::FileSource;
use tokio::sync::mpsc::Receiver;

use crate::agent::calls::{Call, Response};
use crate::agent::{Agent, survey};
use crate::config::Settings;
use crate::net::inbox::{Inbox, Input};
use crate::relay::Remote;
use crate::scheduler::Surroundings;
use crate::store::{RunDir, RunRecord};

const OUTPUT_IN_FLIGHT: u32 = 8 << 20;

/// A gateway for each site, and what they share with the loop. They are made before it runs,
/// since remote sites log in first.
pub(super) struct Gateways {
    pub(super) all: Vec<Gateway>,
    pub(super) inbox: Inbox,
    pub(super) inputs: Receiver<Input>,
    pub(super) source: FileSource,
}

impl Gateways {
    /// A remote site logs in when it is first asked something.
    pub(super) fn open(
        dir: &RunDir,
        record: &RunRecord,
        key: &str,
        surroundings: &Surroundings,
    ) -> Result<Gateways> {
        let ((inbox, inputs), source) = (Inbox::new(OUTPUT_IN_FLIGHT), FileSource::new()?);
        let open = |(index, settings): (usize, &Settings)| {
            let site = settings.site()?;
            if site.ssh.is_none() {
                return Ok(Gateway::Near(Rc::new(Agent::new(site, dir, surroundings.clone())?)));
            }
            let remote = Remote::new(
                SiteId(index),
                settings,
                (&record.job_prefix, &dir.word()),
                key,
                &inbox,
            )?;
            Ok(Gateway::Far(Rc::new(remote)))
        };
        let all = record.sites.iter().enumerate().map(open).collect::<Result<_>>()?;
        Ok(Gateways { all, inbox, inputs, source })
    }
}

/// What a site offers, for programs that have no run.
pub async fn capacity_of(settings: &Settings) -> Result<SiteCapacity> {
    let site = settings.site()?;
    if site.ssh.is_none() {
        let found = survey(&site, &Surroundings::now()).await?;
        return found.site.capacity(&found.queue.facts);
    }
    let ((inbox, _inputs), name) =
        (Inbox::new(OUTPUT_IN_FLIGHT), format!("survey-{:06x}-", fastrand::u32(..1 << 24)));
    let remote = Remote::new(SiteId(0), settings, (&name, "RUN"), &Key::generate_pem()?, &inbox)?;
    let gateway = Gateway::Far(Rc::new(remote));
    let capacity = gateway.prepare().await;
    gateway.dismiss(false).await;
    capacity
}

#[derive(Clone)]
pub(super) enum Gateway {
    Near(Rc<Agent>),
    Far(Rc<Remote>),
}

impl Gateway {
    pub(super) async fn call(&self, call: Call) -> Response {
        match self {
            Gateway::Near(agent) => call.on(agent).await,
            Gateway::Far(remote) => remote.call(call).await,
        }
    }

    /// Finds out what the site offers, and readies it for pilots.
    pub(super) async fn prepare(&self) -> Result<SiteCapacity> {
        self.capacity_by(Call::Prepare).await
    }

    pub(super) async fn capacity_by(&self, call: Call) -> Result<SiteCapacity> {
        match self.call(call).await {
            Response::Prepared(found) => found.map(|capacity| *capacity),
            _ => Err(Problem::new("the relay answered another question")),
        }
    }

    /// The scripts and commands of these orders.
    pub(super) async fn describe(&self, orders: Vec<Order>) -> String {
        match self.call(Call::Describe(orders)).await {
            Response::Described(text) => text,
            _ => String::new(),
        }
    }

    /// Lets a remote site's relay clear up and go.
    pub(super) async fn dismiss(&self, keeps_logs: bool) {
        if let Gateway::Far(remote) = self {
            remote.dismiss(keeps_logs).await;
        }
    }
}
