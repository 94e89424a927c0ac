//! `coaster relay serve`: a detached process on a remote site's login node. It runs the scheduler's
//! commands, carries the workers' messages and caches inputs. It decides nothing about tasks.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use coaster_engine::problem::{At, Result};
use coaster_engine::site::{Site, SiteCapacity};
use coaster_engine::{JobRef, JobState, Listing, Poll};
use coaster_protocol::link::Link;
use coaster_protocol::relay::{Exchange, Place, TRUNK_BACKLOG, pump};
use coaster_protocol::threads::Outlet;
use tokio::sync::{Notify, mpsc};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::wire::{FromRelay, LINK_SILENCE, ToRelay};
use crate::agent::calls::{Call, Response};
use crate::agent::{Agent, installed_scheduler};
use crate::config::Settings;
use crate::net::inbox::{Inbox, Input, Traffic};
use crate::net::ownership::Ownership;
use crate::net::presence::Vacancy;
use crate::net::reception::Reception;
use crate::place::private_tempdir;
use crate::scheduler::Surroundings;
use crate::store::RunDir;

/// Output that waits for the link. It is little, since all else must queue behind it.
const OUTPUT_IN_FLIGHT: u32 = 512 << 10;

struct Relay {
    dir: RunDir,
    agent: Agent,
    exchange: Rc<Exchange<FromRelay>>,
    /// The ids and names of our jobs, to cancel them if the core never returns.
    jobs: RefCell<(BTreeSet<String>, BTreeSet<String>)>,
}

fn read_settings(dir: &RunDir) -> Result<String> {
    let path = dir.path().join("site.json");
    std::fs::read_to_string(&path).at(path.display())
}

pub async fn serve(path: &Path) -> Result<()> {
    let _ = rustix::process::setsid();
    // Dropped last, since the core takes the link's end to mean that all is cleared away.
    let mut core = None;
    let dir = RunDir::at(path)?;
    let settings: Settings = serde_json::from_str(&read_settings(&dir)?)?;
    let (site, found) = (settings.site()?, installed_scheduler());
    let scheduler = found.filter(|_| settings.leaves_scheduler_open()).unwrap_or(site.scheduler);
    let site = Site { scheduler, ..site };
    let scratch = private_tempdir().at("cannot make a cache")?;
    let mut ownership = Ownership::claim(
        &dir,
        Vacancy::confirm(&dir).await?,
        &[Site { ssh: None, ..site.clone() }],
    )?;
    let exchange = Exchange::new(scratch.path().to_owned(), site.cache_size.0, Place::LoginNode);
    let agent = Agent::new(site, &dir, Surroundings::now())?;
    let relay = Rc::new(Relay { dir, agent, exchange, jobs: RefCell::default() });
    let ((inbox, mut inputs), carrier) = (Inbox::new(OUTPUT_IN_FLIGHT), relay.clone());
    spawn_local(async move {
        while let Some(Input::Traffic(traffic)) = inputs.recv().await {
            carrier.carry(traffic);
        }
    });
    // Of a crowd of cores the later are hung up on, and log in again.
    let (cores, mut arrivals) = mpsc::channel(8);
    let superseded = Rc::new(Notify::new());
    let reception =
        Reception { inbox, client: Box::new(move |link, _| drop(cores.try_send(link))) };
    let notice = superseded.clone();
    ownership.listen(reception, move |_| notice.notify_one())?;
    let keeps_logs = loop {
        let attend = async {
            if let Some(link) = &mut core
                && let Ok(keeps_logs) = relay.attend(link).await
            {
                return keeps_logs;
            }
            core = None;
            relay.exchange.detach();
            sleep(relay.agent.site().orphan_timeout.0).await;
            relay.cancel_all().await;
            true
        };
        core = tokio::select! {
            keeps_logs = attend => break keeps_logs,
            () = superseded.notified() => return Ok(()),
            link = arrivals.recv() => link,
        };
    };
    ownership.fence().check()?;
    ownership.end();
    if keeps_logs {
        // A new login starts afresh, and no secret stays behind.
        let _ = std::fs::remove_file(relay.dir.access().0.join("key"));
        return Ok(());
    }
    std::fs::remove_dir_all(path).at(path.display())
}

impl Relay {
    /// Serves one core until it dismisses us, and returns whether to keep the logs.
    async fn attend(self: &Rc<Self>, Link { reader, writer }: &mut Link) -> Result<bool> {
        let (sender, mut queue) = Outlet::new(TRUNK_BACKLOG);
        self.exchange.attach(sender.clone());
        let listen = async {
            loop {
                let mut for_workers = Vec::new();
                for message in timeout(LINK_SILENCE, reader.receive_batch()).await?? {
                    match message {
                        ToRelay::Workers(message) => for_workers.push(message),
                        ToRelay::Call(id, call) => {
                            let (relay, asker) = (self.clone(), sender.clone());
                            spawn_local(async move {
                                let response = relay.answer(call).await;
                                asker.send((vec![FromRelay::Response(id, response)], None))
                            });
                        }
                        ToRelay::Ping => drop(sender.send((vec![FromRelay::Pong], None))),
                        ToRelay::Dismiss { keeps_logs } => {
                            self.exchange.obey(for_workers);
                            return Ok(keeps_logs);
                        }
                    }
                }
                self.exchange.obey(for_workers);
            }
        };
        tokio::select! {
            dismissed = listen => dismissed,
            broken = pump(&mut queue, writer) => Err(broken.err().unwrap_or(std::io::ErrorKind::BrokenPipe.into()).into()),
        }
    }

    async fn answer(&self, call: Call) -> Response {
        match &call {
            Call::Prepare => return Response::Prepared(self.prepare().await.map(Box::new)),
            Call::Submit(order) => drop(self.jobs.borrow_mut().1.insert(order.name.clone())),
            Call::Poll(poll) => self.jobs.borrow_mut().0.extend(poll.jobs.clone()),
            _ => {}
        }
        // This relay may have taken the place of one that died.
        if !self.agent.is_prepared()
            && let Err(problem) = self.prepare().await
        {
            return call.failed(problem);
        }
        let response = call.on(&self.agent).await;
        if let Response::Submitted(_, Ok(job)) = &response {
            self.jobs.borrow_mut().0.insert(job.clone());
        }
        response
    }

    /// With the settings that the latest login brought.
    async fn prepare(&self) -> Result<SiteCapacity> {
        let dir = self.dir.clone();
        let settings = tokio::task::spawn_blocking(move || read_settings(&dir)).await??;
        let mut capacity = self.agent.reconfigure(settings, false).await?;
        capacity.remarks.extend(self.agent.manual_hint(&self.dir));
        Ok(capacity)
    }

    fn carry(&self, traffic: Traffic) {
        match traffic {
            Traffic::Opened(id, hello, line) => self.exchange.opened(id, hello, line),
            Traffic::Messages(id, _, it) => self.exchange.received(id, it.messages, it.permit),
            Traffic::Closed(id, _) => self.exchange.closed(id),
            Traffic::Read(blob, offset, taker) => {
                let exchange = self.exchange.clone();
                spawn_local(async move { taker(exchange.read(&blob, offset).await) });
            }
        }
    }

    async fn cancel_all(&self) {
        let (ids, names) = self.jobs.borrow().clone();
        let prefix =
            names.first().map_or("", |name| name.trim_end_matches(char::is_numeric)).into();
        let poll = Poll { jobs: ids.iter().cloned().collect(), wants_names: true, prefix };
        let is_ours = |row: &Listing| {
            row.state != JobState::Ended && (ids.contains(&row.id.job) || names.contains(&row.name))
        };
        for pause in (0..8).map(|round| Duration::from_millis(250 << round)) {
            if let Ok(rows) = self.agent.poll(&poll).await {
                let jobs: BTreeSet<JobRef> = rows
                    .into_iter()
                    .filter(is_ours)
                    .map(|row| JobRef { element: None, ..row.id })
                    .collect();
                if jobs.is_empty() {
                    return;
                }
                self.agent.cancel(&Vec::from_iter(jobs)).await;
            }
            sleep(pause).await;
        }
    }
}
