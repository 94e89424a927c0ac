//! Every decision, and no I/O: which task goes where, which pilots to order, when to give up.
//!
//! Events and the time go in through [`Engine::handle`]; after [`Engine::advance`], actions come
//! out of [`Engine::poll_action`], with a deadline for the next call. There is no clock, socket,
//! file or randomness in here, so tests and the simulator run this very code in virtual time.
//!
//! Every item is internal to the Coaster workspace, and may change in any release.

mod backlog;
mod closing;
mod delivery;
mod dispatch;
mod events;
mod fit;
mod link;
mod mishaps;
mod model;
mod outbox;
mod pilots;
mod plan;
mod progress;
mod recovery;
mod results;
mod sites;
mod status;
mod submit;
mod suspects;
#[cfg(test)]
mod tests;
mod watch;
mod workers;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use backlog::{Backlog, Waiting};
use closing::Closing;
use coaster_protocol::{PilotId, TaskId, WorkerId};
pub use events::*;
pub use fit::misfit;
pub use model::{problem, site, task, text, units};
use outbox::{AfterCommit, Outbox};
use pilots::Pilot;
pub use pilots::end_margin;
pub use progress::STALLED;
use rustc_hash::FxHashMap;
use sites::SiteState;
pub use status::{RunningTask, SiteStatus, Status, Tally};
use workers::Worker;

use crate::problem::Problem;
use crate::site::Site;
use crate::units::Time;

/// One bit each in a task's set of sites.
pub const MAX_SITES: usize = 64;

/// Sites are reviewed this often, and sooner when something happens to them.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default)]
pub struct Config {
    /// Begins every job's name, and no other run's.
    pub job_prefix: String,
    pub sites: Vec<Site>,
    /// Tasks at once, over all sites.
    pub max_running: Option<u32>,
    pub max_failures: Option<u64>,
    /// This core's and the earlier ones', which pilots may inherit.
    pub env: coaster_protocol::Variables,
}

enum Phase {
    Running,
    Draining(Problem),
    Closing(Closing),
    Exiting,
}

pub struct Engine {
    config: Config,
    now: Time,
    phase: Phase,
    is_input_open: bool,
    /// How the run ends without its last commit.
    store_failure: Option<Ending>,
    tally: Tally,
    /// Failures under earlier cores, which count against no limit.
    failed_before: u64,
    recovery: recovery::Recovery,
    /// Attempts that earlier cores began, and that no worker has accounted for.
    unaccounted: FxHashMap<TaskId, (WorkerId, u32)>,
    backlog: Backlog,
    sites: Vec<SiteState>,
    pilots: BTreeMap<PilotId, Pilot>,
    next_pilot: u32,
    workers: FxHashMap<WorkerId, Worker>,
    /// Workers with room to spare.
    open: BTreeSet<WorkerId>,
    /// Workers that something has happened to since the last dispatch.
    stirred: Vec<WorkerId>,
    /// Workers that hold tasks ahead.
    stocked: BTreeSet<WorkerId>,
    /// Workers that are set aside.
    suspects: BTreeSet<WorkerId>,
    tasks_ahead: usize,
    deliveries: u64,
    standstill: Option<progress::Standstill>,
    next_review: Time,
    next_heartbeat: Time,
    out: Outbox,
}

impl Engine {
    pub fn new(config: Config, now: Time) -> Engine {
        Engine {
            sites: config
                .sites
                .iter()
                .map(|site| SiteState::new(site.clone(), &config.env))
                .collect(),
            config,
            now,
            phase: Phase::Running,
            is_input_open: true,
            store_failure: None,
            tally: Tally::default(),
            failed_before: 0,
            recovery: recovery::Recovery::default(),
            unaccounted: FxHashMap::default(),
            suspects: BTreeSet::new(),
            backlog: Backlog::default(),
            pilots: BTreeMap::new(),
            next_pilot: 1,
            workers: FxHashMap::default(),
            open: BTreeSet::new(),
            stirred: Vec::new(),
            stocked: BTreeSet::new(),
            tasks_ahead: 0,
            deliveries: 0,
            standstill: None,
            next_review: now,
            next_heartbeat: now,
            out: Outbox::default(),
        }
    }

    pub fn handle(&mut self, now: Time, event: Event) {
        self.now = now;
        let is_from_store = matches!(event, Event::Committed(_) | Event::StoreFailed(_));
        if matches!(self.phase, Phase::Exiting) && !is_from_store {
            return;
        }
        match event {
            Event::Inherited(past) => self.inherit(past),
            Event::Found(worker, tasks) => self.found(worker, tasks),
            Event::Leave(reason) => self.leave(reason),
            Event::Added { shape, count } => {
                self.tally.queued += count;
                self.backlog.add(shape, count);
            }
            Event::InputClosed => self.is_input_open = false,
            Event::Loaded { shape, tasks } => {
                let waiting = |task: Task| Waiting::new(self.needs(&task.wants), task);
                self.backlog.loaded(shape, tasks.into_iter().map(waiting).collect());
                if self.open.is_empty() {
                    self.review_soon();
                }
            }
            Event::Committed(mark) => self.committed(mark),
            Event::StoreFailed(problem) => self.store_failed(problem),
            Event::Surveyed(site, offer) => self.surveyed(site, offer.map(|offer| *offer)),
            Event::Submitted(first, answer) => self.submitted(first, answer),
            Event::Polled(site, answer) => self.polled(site, answer),
            Event::Inspected(site, traces) => self.inspected(site, traces),
            Event::CancelReturned(site, succeeded) => self.cancel_returned(site, succeeded),
            Event::Connected(hello) => self.connected(hello),
            Event::Received(worker, message) => self.received(worker, message),
            Event::Disconnected(worker) => self.disconnected(worker),
            Event::Delivered(worker, task, result) => self.delivered(worker, task, result),
            Event::LinkDown(site, why) => self.link_down(site, why),
            Event::LinkUp(site) => self.link_up(site),
            Event::CancelTasks(tasks) => self.cancel_tasks(tasks),
            Event::Drain(reason) => self.drain(reason),
            Event::End(ending) => self.close(ending),
        }
    }

    /// Acts on the events handled since the last call, and on the time.
    pub fn advance(&mut self, now: Time) {
        self.now = now;
        if matches!(self.phase, Phase::Exiting) {
            (self.next_review, self.next_heartbeat) =
                (now + REVIEW_INTERVAL, now + REVIEW_INTERVAL);
        } else {
            if now >= self.next_heartbeat {
                self.heartbeat();
            }
            self.dispatch();
            if now >= self.next_review {
                self.next_review = now + REVIEW_INTERVAL;
                self.review();
                self.dispatch();
            }
            self.backlog.request_loads(&mut self.out);
        }
        self.close_if_finished();
        self.out.seal();
    }

    pub fn job_prefix(&self) -> &str {
        &self.config.job_prefix
    }

    /// Whether new tasks would be run.
    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running)
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.out.actions.pop_front()
    }

    /// When to call [`Engine::advance`] again if nothing happens.
    pub fn next_deadline(&self) -> Time {
        self.next_review.min(self.next_heartbeat)
    }

    fn review(&mut self) {
        match self.phase {
            Phase::Running | Phase::Draining(_) if self.is_recovering() => {}
            Phase::Running => self.refuse_misfits(),
            Phase::Draining(_) | Phase::Closing(_) => self.wind_down(),
            Phase::Exiting => return,
        }
        self.review_suspects();
        for site in (0..self.sites.len()).map(SiteId) {
            if !self.check_link(site) || self.sites[site.0].awaits_survey() {
                continue;
            }
            self.expire_pilots(site);
            if self.is_running() && !self.is_recovering() && !self.backlog.is_blind() {
                self.plan(site);
            }
            self.send_orders(site);
            self.send_cancels(site);
            self.watch(site);
        }
        self.stop_if_stranded();
        self.review_progress();
    }

    fn review_soon(&mut self) {
        self.review_by(self.now);
    }

    fn review_by(&mut self, time: Time) {
        self.next_review = self.next_review.min(time);
    }

    fn committed(&mut self, mark: u64) {
        while let Some(step) = self.out.next_released(mark) {
            match step {
                AfterCommit::Acknowledge(worker, count) => self.reports_are_stored(worker, count),
                AfterCommit::Admit(worker) => self.admit(worker),
                AfterCommit::Submit(first) => self.order_stored(first),
                AfterCommit::Exit(ending) => self.out.push(Action::Exit(ending)),
            }
        }
    }

    fn warn(&mut self, site: SiteId, text: impl std::fmt::Display) {
        self.out.push(Action::Warn(format!("site {}: {text}", self.sites[site.0].site.name)));
    }
}
