//! How far the run has come: recovering, running, draining, closing; and how its tasks have ended.

use std::collections::BTreeMap;
use std::time::Duration;

use coaster_protocol::{AttemptId, Hello, TaskId, WorkerId};
use rustc_hash::FxHashMap;

use super::effects::{AfterCommit, Effects};
use super::{Check, require};
use crate::model::{Action, Config, Ending, Problem, Record, State, Tally, Time};

/// Without `--max-failures`, a run stops if it begins with this many failures and no success.
const HOPELESS: u64 = 100;

#[derive(Default)]
pub(crate) enum Phase {
    #[default]
    Running,
    /// Running tasks may finish, and no others start.
    Draining(Problem),
    /// Workers are dismissed, and pilots seen out of the queue.
    Closing { ending: Ending, since: Time },
    /// Only the last commit is awaited.
    Exiting,
}

/// A time in which tasks wait and none runs, and what the user has been told of it.
pub(crate) struct Standstill {
    pub(crate) since: Time,
    pub(crate) told: String,
    pub(crate) next_telling: Time,
    pub(crate) has_warned: bool,
}

#[derive(Default)]
pub(crate) struct Lifecycle {
    phase: Phase,
    is_input_closed: bool,
    /// An earlier core's workers, each with its hello while the store looks its tasks up. The
    /// run is recovering, in whatever phase, until each has come or is lost.
    awaited: BTreeMap<WorkerId, Option<Hello>>,
    /// The latest attempt at each task that one of them has owned to.
    adopted: FxHashMap<TaskId, (WorkerId, u32)>,
    finished: Tally,
    /// Failures under earlier cores, which count against no limit.
    failed_before: u64,
    max_failures: Option<u64>,
    standstill: Option<Standstill>,
    start_delay: Option<Duration>,
    next_start: Time,
    /// How the run ends without its last commit.
    store_failure: Option<Ending>,
}

impl Lifecycle {
    pub(crate) fn new(&Config { max_failures, start_delay, .. }: &Config) -> Lifecycle {
        Lifecycle { max_failures, start_delay, ..Lifecycle::default() }
    }

    pub(crate) fn phase(&self) -> &Phase {
        &self.phase
    }

    pub(crate) fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running)
    }

    pub(crate) fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::Draining(_))
    }

    pub(crate) fn is_exiting(&self) -> bool {
        matches!(self.phase, Phase::Exiting)
    }

    pub(crate) fn is_recovering(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub(crate) fn starts_tasks(&self) -> bool {
        self.is_running() && !self.is_recovering()
    }

    pub(crate) fn spaces_starts(&self) -> bool {
        self.start_delay.is_some()
    }

    pub(crate) fn next_start(&self) -> Time {
        self.next_start
    }

    pub(crate) fn delays_start(&self, now: Time) -> bool {
        now < self.next_start
    }

    pub(super) fn note_start(&mut self, effects: &mut Effects) {
        self.standstill = None;
        if let Some(delay) = self.start_delay {
            self.next_start = effects.now() + delay;
            effects.review_by(self.next_start);
        }
    }

    pub(crate) fn is_input_open(&self) -> bool {
        !self.is_input_closed
    }

    pub(crate) fn close_input(&mut self) {
        self.is_input_closed = true;
    }

    /// Returns whether that is news.
    pub(crate) fn drain(&mut self, reason: Problem) -> bool {
        let is_news = self.is_running();
        if is_news {
            self.phase = Phase::Draining(reason);
        }
        is_news
    }

    pub(crate) fn close(&mut self, ending: Ending, effects: &mut Effects) {
        if self.is_open() {
            self.phase = Phase::Closing { ending, since: effects.now() };
            // Workers stay until their last results are acknowledged.
            effects.hurry();
            effects.review_soon();
        }
    }

    pub(crate) fn exit(&mut self, ending: Ending, effects: &mut Effects) {
        self.phase = Phase::Exiting;
        effects.record(Record::Ending(ending.clone()));
        effects.after_commit(AfterCommit::Exit(ending));
    }

    pub(crate) fn note_store_failure(&mut self, ending: Ending) {
        self.store_failure = Some(ending);
    }

    pub(crate) fn exit_if_store_failed(&mut self, effects: &mut Effects) {
        if self.is_exiting()
            && let Some(ending) = self.store_failure.take()
        {
            effects.push(Action::Exit(ending));
        }
    }

    pub(crate) fn inherit(&mut self, tally: Tally) {
        self.finished = Tally { queued: 0, running: 0, ..tally };
        self.failed_before = tally.failed;
    }

    pub(crate) fn finished(&self) -> Tally {
        self.finished
    }

    pub(crate) fn count_results(&mut self, state: State, count: u64) {
        *self.finished.of(state) += count;
    }

    pub(crate) fn forget_results(&mut self, Tally { done, failed, cancelled, .. }: Tally) {
        self.finished.done -= done;
        self.finished.failed -= failed;
        self.finished.cancelled -= cancelled;
        self.failed_before = self.failed_before.saturating_sub(failed);
    }

    /// Under this core.
    pub(crate) fn failures(&self) -> u64 {
        self.finished.failed - self.failed_before
    }

    pub(crate) fn failure_limit(&self) -> Option<u64> {
        self.max_failures.or((self.finished.done == 0).then_some(HOPELESS))
    }

    pub(crate) fn has_own_failure_limit(&self) -> bool {
        self.max_failures.is_some()
    }

    pub(crate) fn replace_standstill(
        &mut self,
        standstill: Option<Standstill>,
    ) -> Option<Standstill> {
        std::mem::replace(&mut self.standstill, standstill)
    }

    pub(crate) fn awaited(&self) -> impl Iterator<Item = WorkerId> {
        self.awaited.keys().copied()
    }

    pub(crate) fn awaits(&self, worker: WorkerId) -> bool {
        self.awaited.contains_key(&worker)
    }

    pub(crate) fn await_worker(&mut self, worker: WorkerId, hello: Option<Hello>) {
        self.awaited.insert(worker, hello);
    }

    pub(crate) fn take_hello(&mut self, worker: WorkerId) -> Option<Hello> {
        self.awaited.get_mut(&worker)?.take()
    }

    /// Returns whether the worker was awaited.
    pub(crate) fn stop_awaiting(&mut self, worker: WorkerId) -> bool {
        let was_awaited = self.awaited.remove(&worker).is_some();
        if !self.is_recovering() {
            self.adopted = FxHashMap::default();
        }
        was_awaited
    }

    /// The worker and the number of the attempt that counts so far.
    pub(crate) fn adopted(&self, task: TaskId) -> Option<(WorkerId, u32)> {
        self.adopted.get(&task).copied()
    }

    pub(crate) fn adopt(&mut self, worker: WorkerId, attempt: AttemptId) {
        self.adopted.insert(attempt.task, (worker, attempt.number));
    }

    pub(super) fn check(&self, is_worker: impl Fn(WorkerId) -> bool) -> Check {
        require!(self.awaited().all(is_worker), "a worker that has gone is still awaited");
        let is_at_limit = self.failure_limit().is_some_and(|limit| self.failures() >= limit);
        require!(!is_at_limit || !self.is_running(), "it runs on after too many failures");
        Ok(())
    }
}
