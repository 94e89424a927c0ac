//! The engine's state, in six parts. Each keeps its own invariants: its fields are private, and it
//! lends its entries only for reading. The few moves that change several parts at once are here,
//! so that no policy can keep one part's count and forget another's.

mod attempts;
mod backlog;
mod effects;
mod invariants;
mod lifecycle;
mod sites;
mod waiting;
mod workers;

use std::time::Duration;

pub(crate) use attempts::*;
pub(crate) use backlog::*;
use coaster_protocol::{Outcome, Size, TaskId, ToWorker, WorkerId};
pub(crate) use effects::*;
use invariants::{Check, require};
pub(crate) use lifecycle::*;
pub use sites::end_margin;
pub(crate) use sites::*;
pub(crate) use waiting::*;
pub(crate) use workers::*;

use crate::model::{Config, Record, SiteId, Time, WorkerRecord};

/// The start of a task is stored if its worker's tasks take this long, and at once if this long.
const WORTH_STORING: Duration = Duration::from_millis(50);
const WORTH_A_SYNC: Duration = Duration::from_secs(1);

pub(crate) struct Parts {
    pub(crate) backlog: Backlog,
    pub(crate) workers: Workers,
    pub(crate) attempts: Attempts,
    pub(crate) sites: Sites,
    pub(crate) lifecycle: Lifecycle,
    pub(crate) effects: Effects,
}

impl Parts {
    pub(crate) fn new(config: Config, now: Time) -> Parts {
        Parts {
            backlog: Backlog::default(),
            workers: Workers::new(now),
            attempts: Attempts::default(),
            lifecycle: Lifecycle::new(&config),
            sites: Sites::new(config),
            effects: Effects::new(now),
        }
    }

    pub(crate) fn now(&self) -> Time {
        self.effects.now()
    }

    /// Tasks that have not started, be they ready, sent ahead or held for others.
    pub(crate) fn queued(&self) -> u64 {
        self.backlog.len() + self.backlog.held() + self.attempts.counts().prefetched
    }

    /// Tasks that have started, and have no result yet.
    pub(crate) fn under_way(&self) -> u64 {
        self.attempts.counts().running + self.attempts.counts().delivering
    }

    /// Whether a cap on tasks at once, the site's or the run's, is reached, or the next start
    /// is delayed.
    pub(crate) fn is_capped(&self, site: SiteId) -> bool {
        let running = self.attempts.counts().running;
        self.sites[site].is_capped()
            || self.lifecycle.delays_start(self.now())
            || self.sites.max_running().is_some_and(|cap| running >= cap.into())
    }

    pub(crate) fn add_worker(&mut self, worker: Worker) {
        self.sites.count_worker(worker.site, &worker.record, 1);
        self.attempts.add_worker(worker.id());
        self.workers.insert(worker);
    }

    pub(crate) fn resize_worker(&mut self, id: WorkerId, capacity: Size, deadline: Option<Time>) {
        let site = self.workers[id].site;
        self.sites.count_worker(site, &self.workers[id].record, -1);
        self.workers.resize(id, capacity, deadline);
        self.sites.count_worker(site, &self.workers[id].record, 1);
    }

    /// For a worker that holds no more attempts.
    pub(crate) fn remove_worker(&mut self, id: WorkerId) -> Option<WorkerRecord> {
        let Worker { record, site, .. } = self.workers.remove(id)?;
        self.backlog.reserve(id, None);
        self.attempts.remove_worker(id);
        self.sites.count_worker(site, &record, -1);
        Some(record)
    }

    pub(crate) fn prefetch(&mut self, id: WorkerId, attempt: Attempt, is_unlike: bool) {
        self.workers.count_prefetched(id, 1);
        self.attempts.insert(id, attempt);
        if is_unlike {
            self.workers.note_mixed_prefetch(id);
            self.backlog.reserve(id, None);
            self.start_prefetched(id);
            self.workers.index_if_open(id);
        }
    }

    pub(crate) fn start(&mut self, id: WorkerId, attempt: Attempt) {
        self.workers.add_guest(id, attempt.task(), attempt.seat.other_members());
        let worker = self.workers.occupy(id, attempt.seat.claim);
        let is_start_stored = worker.pace.is_none_or(|pace| pace >= WORTH_STORING);
        if is_start_stored {
            self.effects.record(Record::Started(id, attempt.id()));
        }
        if worker.pace.is_none_or(|pace| pace >= WORTH_A_SYNC) {
            self.effects.hurry();
        }
        self.sites.task_started(worker.site, worker.record.pilot);
        self.lifecycle.note_start(&mut self.effects);
        let state = AttemptState::Running { is_start_stored };
        self.attempts.insert(id, Attempt { state, since: self.effects.now(), ..attempt });
    }

    /// Takes a running or prefetched attempt off its worker, which starts what then fits.
    /// The caller must queue the task again, or give it its result.
    pub(crate) fn release(&mut self, id: WorkerId, task: TaskId) -> Option<Attempt> {
        let attempt = self.attempts.remove_unfinished(id, task)?;
        if let AttemptState::Running { .. } = attempt.state {
            self.workers.remove_guest(id, task, attempt.seat.other_members());
            for member in attempt.seat.world.iter().flat_map(|world| &world.members) {
                if self.workers.get(member.worker).is_some_and(Worker::is_connected) {
                    self.effects.send(member.worker, ToWorker::EndRanks(id, attempt.id()));
                }
            }
            let worker = self.workers.vacate(id, attempt.seat.claim);
            let (state, running) = (&self.sites[worker.site], self.attempts.counts().running + 1);
            if state.site.max_tasks.is_some_and(|cap| cap.get() == state.running)
                || self.sites.max_running().is_some_and(|cap| running == u64::from(cap))
            {
                self.backlog.request_dispatch();
            }
            self.sites.task_ended(worker.site, worker.record.pilot, self.effects.now());
        } else {
            self.workers.count_prefetched(id, -1);
        }
        self.start_prefetched(id);
        Some(attempt)
    }

    /// As the worker does: in their order, as long as they fit.
    fn start_prefetched(&mut self, id: WorkerId) {
        while let Some(next) = self.attempts.remove_next(id, self.workers[id].free()) {
            self.workers.count_prefetched(id, -1);
            self.start(id, next);
        }
    }

    /// For an attempt whose end the worker has just reported.
    pub(crate) fn begin_delivery(&mut self, id: WorkerId, attempt: Attempt, outcome: Outcome) {
        let worker = &self.workers[id];
        let state =
            AttemptState::Delivering { outcome: Box::new(outcome), report: worker.reports() };
        self.sites.count_busy(worker.record.pilot, 1, self.effects.now());
        self.attempts.insert(id, Attempt { state, ..attempt });
    }

    pub(crate) fn end_delivery(
        &mut self,
        id: WorkerId,
        task: TaskId,
    ) -> Option<(Attempt, Outcome)> {
        let mut attempt = self.attempts.remove_delivering(id, task)?;
        self.sites.count_busy(self.workers[id].record.pilot, -1, self.effects.now());
        let AttemptState::Delivering { outcome, .. } = &mut attempt.state else { return None };
        let outcome = std::mem::take(&mut **outcome);
        Some((attempt, outcome))
    }
}
