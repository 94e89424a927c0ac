//! Clients' requests that need a site's gateway, which belongs to the loop's thread.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use coaster_engine::problem::{self, At, Problem, unknown};
use coaster_engine::{Activity, Event, SiteId};
use rustc_hash::FxHashMap;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout};

use super::gateway::Gateway;
use super::opening::Note;
use super::serving::Handle;
use super::store_thread::Job;
use crate::agent::calls::{Call, Response};
use crate::api::messages::{Reply, Result, refused, unanswered};
use crate::config::Settings;
use crate::store::{RunRecord, Store};

/// The others shape a pilot's script or its workers, which running pilots share.
const CHANGEABLE: [&str; 7] = [
    "max_pilots",
    "queue",
    "account",
    "pilot_time",
    "max_queued_pilots",
    "max_node_hours",
    "idle_timeout",
];

/// The scheduler is asked about so many of a site's waiting jobs, once in a `poll_interval`.
const JOBS_ASKED_ABOUT: usize = 3;
const SCHEDULER_PATIENCE: Duration = Duration::from_secs(1);

pub(super) enum Errand {
    /// A site, and the socket on which an ssh is about to run.
    Login(String, Option<PathBuf>),
    Reconfigure(String, Vec<String>),
    Activity(usize),
}

/// A client has one request under way.
pub(super) struct Errands(mpsc::Sender<(Errand, oneshot::Sender<Result<Reply>>)>);

/// What the scheduler expects, by job id.
type Starts = FxHashMap<String, String>;

struct Runner {
    core: Handle,
    gateways: Vec<Gateway>,
    names: Vec<String>,
    /// Held throughout a change.
    settings: Mutex<Vec<Settings>>,
    /// For each site, when its scheduler may next be asked, and what it said of each job.
    starts: RefCell<FxHashMap<SiteId, (Instant, Starts)>>,
}

impl Errands {
    pub(super) fn start(core: Handle, gateways: Vec<Gateway>, sites: Vec<Settings>) -> Errands {
        let names = sites.iter().map(|site| site.name.clone()).collect();
        let runner = Rc::new(Runner {
            core,
            gateways,
            names,
            settings: sites.into(),
            starts: RefCell::default(),
        });
        let (sender, mut errands) = mpsc::channel::<(Errand, oneshot::Sender<_>)>(1);
        spawn_local(async move {
            while let Some((errand, reply)) = errands.recv().await {
                let runner = runner.clone();
                spawn_local(async move { drop(reply.send(runner.run(errand).await)) });
            }
        });
        Errands(sender)
    }

    pub(super) async fn run(&self, errand: Errand) -> Result<Reply> {
        let (reply, replied) = oneshot::channel();
        let _ = self.0.send((errand, reply)).await;
        replied.await.unwrap_or_else(|_| Err(unanswered()))
    }
}

impl Runner {
    async fn run(self: Rc<Self>, errand: Errand) -> Result<Reply> {
        match errand {
            Errand::Login(site, socket) => self.login(&site, socket.as_deref()).map_err(refused),
            Errand::Reconfigure(site, keys) => {
                self.core.check_running().await?;
                let remarks = self.reconfigure(&site, keys).await;
                let remarks = remarks.at(format_args!("site {site}")).map_err(refused)?;
                self.core.settle().await.map(|()| Reply::Remarks(remarks))
            }
            Errand::Activity(most) => self.activity(most).await.map(Reply::Activity),
        }
    }

    fn login(&self, name: &str, socket: Option<&Path>) -> problem::Result<Reply> {
        let remotes = self.gateways.iter().filter_map(|gateway| match gateway {
            Gateway::Far(remote) => Some(remote),
            Gateway::Near(_) => None,
        });
        let remote = remotes.clone().find(|remote| remote.name().eq_ignore_ascii_case(name));
        let remote =
            remote.ok_or_else(|| unknown("remote site", name, remotes.map(|it| it.name())))?;
        let argv =
            socket.filter(|_| !remote.is_connected()).map(|socket| remote.accept_login(socket));
        Ok(Reply::Login((argv.transpose()?, remote.is_connected())))
    }

    /// Nothing changes unless the scheduler and the waiting tasks can do with the new keys.
    async fn reconfigure(&self, name: &str, keys: Vec<String>) -> problem::Result<Vec<String>> {
        let mut all = self.settings.lock().await;
        let index = self.names.iter().position(|it| it.eq_ignore_ascii_case(name));
        let id =
            SiteId(index.ok_or_else(|| unknown("site", name, self.names.iter().map(|it| &**it)))?);
        let (mut settings, mut new) = (all[id.0].clone(), Settings::default());
        keys.iter().try_for_each(|key| new.assign(key))?;
        if let Some(key) = new.keys.keys().find(|key| !CHANGEABLE.contains(&key.as_str())) {
            let dir = self.core.dir.word();
            return Err(Problem::new(format!("`{key}` cannot change while the run is live")).remedy(format!(
                "those that can are {}; for another, `coaster stop {dir} --drain` and resume it with --set",
                CHANGEABLE.join(", ")
            )));
        }
        settings.keys.extend(new.keys.clone());
        settings.check()?;
        let (gateway, site, json) =
            (&self.gateways[id.0], settings.site()?, serde_json::to_string(&settings)?);
        let ask =
            |is_trial| gateway.capacity_by(Call::Reconfigure { settings: json.clone(), is_trial });
        let (trial, keys) = (ask(true).await?, site.clone());
        if trial.pilot_time.is_none() {
            return Err(Problem::new("it submits no batch jobs, so these keys mean nothing to it"));
        }
        let objection = self.core.inbox.look(move |engine| engine.objection(id, &keys, &trial));
        objection.await.flatten().map_or(Ok(()), Err)?;
        let capacity = ask(false).await?;
        let remarks = [&capacity.remarks[..], &capacity.warnings].concat();
        self.core.inbox.tell(Event::Reconfigured(id, Box::new((site, capacity)))).await;

        all[id.0] = settings;
        let (sites, new) = (all.clone(), Settings { name: self.names[id.0].clone(), ..new });
        let keep = move |store: &mut Store| {
            let mut changes: Vec<Settings> =
                store.meta(Note::ChangedKeys.key())?.unwrap_or_default();
            changes.push(new);
            store.set_meta(Note::ChangedKeys.key(), &changes)?;
            store.set_meta("run", &RunRecord { sites, ..store.run()? })
        };
        self.core.writer.send(Job::Edit(Box::new(keep))).await;
        Ok(remarks)
    }

    async fn activity(self: &Rc<Self>, most: usize) -> Result<Activity> {
        let sites = self.names.len();
        let look = self.core.inbox.look(move |engine| {
            let intervals = (0..sites).map(|id| engine.site(SiteId(id)).poll_interval.0);
            (engine.activity(most), Vec::from_iter(intervals))
        });
        let (mut activity, intervals) = look.await.ok_or_else(unanswered)?;
        for (id, (name, interval)) in (0..).map(SiteId).zip(self.names.iter().zip(intervals)) {
            let mut waiting = Vec::from_iter(
                activity
                    .pilots
                    .iter_mut()
                    .filter(|it| it.record.site == *name && it.waiting.is_some()),
            );
            let mut jobs = Vec::from_iter(waiting.iter().filter_map(|it| it.record.job.clone()));
            jobs.dedup();
            jobs.truncate(JOBS_ASKED_ABOUT);
            let is_due =
                self.starts.borrow().get(&id).is_none_or(|(due, _)| *due <= Instant::now());
            if is_due && !jobs.is_empty() {
                let due = Instant::now() + interval;
                self.starts.borrow_mut().entry(id).or_insert((due, Starts::default())).0 = due;
                let _ =
                    timeout(SCHEDULER_PATIENCE, spawn_local(self.clone().ask_for_starts(id, jobs)))
                        .await;
            }
            for pilot in &mut waiting {
                let starts = self.starts.borrow();
                let known = starts.get(&id).zip(pilot.record.job.as_ref());
                pilot.expected_start =
                    known.and_then(|((_, starts), job)| starts.get(job).cloned());
            }
        }
        Ok(activity)
    }

    async fn ask_for_starts(self: Rc<Self>, site: SiteId, jobs: Vec<String>) {
        let mut found = FxHashMap::default();
        for job in jobs {
            let call = Call::ExpectedStart(job.clone());
            if let Response::ExpectedStart(Some(time)) = self.gateways[site.0].call(call).await {
                found.insert(job, time);
            }
        }
        self.starts.borrow_mut().entry(site).and_modify(|(_, starts)| *starts = found);
    }
}
