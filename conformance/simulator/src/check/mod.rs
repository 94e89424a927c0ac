//! The invariants. They are judged by what the workers, the store and the scheduler really did, and
//! only [`Invariant::Books`] by the engine's own books. This file hands each event to the checks
//! that it concerns.

mod grant;
mod idle;
mod ledger;
mod limits;
mod order;
mod progress;
mod waiting;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use coaster_engine::{Action, Ending, Engine, Event, Order, Past, Record, State, Tally};
use coaster_protocol::{AttemptId, FromWorker, PilotId, TaskId, ToWorker, Trouble};
use coaster_worker::state::Start;
use idle::Idleness;
use ledger::Ledger;
use limits::Usage;
use lrm_mocks::model::{Model, Share};
use order::Precedence;
use progress::Progress;
use waiting::Waiting;

use crate::agenda::START;
use crate::cluster::Cluster;
use crate::store::Store;
use crate::worker::{Running, Worker};
use crate::{Fault, Outcome, Scenario};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// The engine's counts and indexes agree with what they count.
    Books,
    /// No node runs more than it was granted, with the ranks of other nodes' tasks. No two of its
    /// tasks share a slot, or more than all of a GPU. An MPI task gets its ranks, in one pilot.
    Grant,
    /// No site goes beyond its limits, or runs a task that names others.
    Limits,
    /// No slot idles for two round trips while a task that fits it waits anywhere.
    Idle,
    /// A task starts only after those that it waits for, and after like ones of a higher priority.
    Order,
    /// Every task is recorded once, none starts again unless its last attempt failed or was lost,
    /// and no attempt's number is used twice.
    Once,
    /// A task is `done` only if that attempt succeeded and its outputs are in place, `failed` only
    /// for a cause, and `cancelled` only by the user.
    Verdict,
    /// A worker forgets nothing that is not on disk, and every attempt is stored.
    Kept,
    /// Once a cancellation or a drain has reached a worker, what it stops does not run there.
    Stop,
    /// A run in which no task can start says why, its pilots do not come and go for ever, and its
    /// core does not spin.
    Progress,
    /// The run ends, and leaves no pilot and no file on a node.
    End,
}

#[derive(Clone, Debug)]
pub struct Violation {
    pub invariant: Invariant,
    pub seed: u64,
    pub time: Duration,
    pub what: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "seed {}, at {:?}: {:?}: {}", self.seed, self.time, self.invariant, self.what)
    }
}

type Check = Result<(), (Invariant, String)>;

macro_rules! require {
    ($invariant:ident, $holds:expr, $($what:tt)+) => {
        if !$holds {
            return Err((crate::Invariant::$invariant, format!($($what)+)));
        }
    };
}
use require;

pub(crate) struct Checker<'a> {
    scenario: &'a Scenario,
    pub(crate) violation: Option<Violation>,
    now: Duration,
    /// Steps since the engine's books were checked.
    unaudited: usize,
    /// 1, unless the run is too large for that.
    audit_interval: usize,
    usage: Usage<'a>,
    progress: Progress<'a>,
    /// A forecast goes without.
    tasks: Option<TaskChecks<'a>>,
}

/// Those that cost something for each task.
struct TaskChecks<'a> {
    ledger: Ledger<'a>,
    waiting: Waiting,
    idleness: Idleness<'a>,
    order: Precedence,
}

impl<'a> Checker<'a> {
    pub(crate) fn new(scenario: &'a Scenario, store: &Store) -> Checker<'a> {
        Checker {
            scenario,
            violation: None,
            now: START,
            unaudited: 0,
            audit_interval: 1 + (store.rows.len() / 20_000).pow(2),
            usage: Usage::new(scenario),
            progress: Progress::new(scenario),
            tasks: (!scenario.is_forecast).then(|| TaskChecks {
                ledger: Ledger::new(scenario, store),
                waiting: Waiting::new(scenario, store),
                idleness: Idleness::new(scenario),
                order: Precedence::new(scenario, store),
            }),
        }
    }

    fn note(&mut self, check: Check) {
        if let Err((invariant, what)) = check
            && (!self.scenario.is_forecast || invariant == Invariant::End)
        {
            let (seed, time) = (self.scenario.seed, self.now - START);
            self.violation.get_or_insert(Violation { invariant, seed, time, what });
        }
    }

    fn with_ledger(&mut self, check: impl FnOnce(&mut Ledger) -> Check) {
        let check = self.tasks.as_mut().map_or(Ok(()), |tasks| check(&mut tasks.ledger));
        self.note(check);
    }

    fn with_waiting(&mut self, change: impl FnOnce(&mut Waiting)) {
        if let Some(tasks) = &mut self.tasks {
            change(&mut tasks.waiting);
        }
    }

    /// `engine` is absent while there is no core.
    pub(crate) fn time_passes(
        &mut self,
        now: Duration,
        engine: Option<&Engine>,
        workers: &[Worker],
        clusters: &[Cluster],
    ) {
        let span = now - std::mem::replace(&mut self.now, now);
        let is_any_waiting = self.tasks.as_ref().is_some_and(|tasks| tasks.waiting.is_any());
        let within_budget = self.usage.time_passes(span, is_any_waiting);
        let rests = self.progress.time_passes(span);
        self.note(within_budget.and(rests).and(self.progress.check_end(now, engine)));
        let Some(TaskChecks { waiting, idleness, .. }) = &mut self.tasks else { return };
        waiting.now = now;
        let engine = engine.filter(|engine| engine.is_running());
        let is_any_link_down = clusters.iter().any(|cluster| cluster.link_down_since.is_some());
        if is_any_link_down {
            self.progress.link_is_down(now);
        }
        let is_stuck = is_any_waiting && !self.usage.is_busy() && !waiting.is_any_copying();
        let idle = idleness.check(waiting, engine, workers, is_any_link_down);
        let progress = self.progress.check(now, engine.filter(|_| is_stuck));
        self.note(idle.and(progress));
    }

    pub(crate) fn check_books(&mut self, engine: &Engine) {
        self.unaudited += 1;
        if self.tasks.is_some() && self.unaudited >= self.audit_interval {
            self.unaudited = 0;
            self.note(engine.check_invariants().map_err(|flaw| (Invariant::Books, flaw)));
        }
    }

    pub(crate) fn note_fault(&mut self, fault: &Fault) {
        self.usage.note_fault(fault);
        if let Fault::NewAccount(_) = fault {
            self.progress.site_changes();
        }
    }

    pub(crate) fn is_lost(&self, worker: usize) -> bool {
        self.tasks.as_ref().is_some_and(|tasks| tasks.ledger.is_lost(worker))
    }

    /// How many times the user has cancelled or drained.
    pub(crate) fn user_commands(&self) -> u32 {
        self.tasks.as_ref().map_or(0, |tasks| tasks.ledger.user_commands())
    }

    pub(crate) fn user_cancels(&mut self, tasks: &[TaskId]) {
        if let Some(TaskChecks { ledger, waiting, .. }) = &mut self.tasks {
            ledger.cancel(tasks);
            tasks.iter().for_each(|&task| waiting.finish(task));
        }
    }

    pub(crate) fn tasks_are_ready(&mut self, tasks: &[TaskId]) {
        if let Some(TaskChecks { waiting, order, .. }) = &mut self.tasks {
            tasks.iter().for_each(|&task| waiting.make_ready(task));
            order.tasks_are_ready(tasks);
        }
    }

    pub(crate) fn conclude(mut self, ending: Ending, store: &Store) -> Result<Outcome, Violation> {
        let (mut tasks, mut errors) = (Tally::default(), BTreeMap::new());
        for row in &store.rows {
            let (state, error) = row.result.clone().unwrap_or((State::Queued, None));
            *tasks.of(state) += 1;
            if let Some(error) = error {
                *errors.entry(error).or_default() += 1;
            }
        }
        self.with_ledger(|ledger| ledger.conclude(&ending, tasks));
        self.note(self.progress.check_ending(&ending));
        let (duration, fill) = (self.progress.last_result - START, self.usage.fill());
        let Usage { sites, starts, .. } = self.usage;
        let outcome = Outcome { ending, duration, tasks, errors, fill, starts, sites };
        self.violation.map_or(Ok(outcome), Err)
    }
}

/// The core.
impl Checker<'_> {
    pub(crate) fn core_starts(&mut self, past: &Past, store: &Store) {
        self.progress.core_starts();
        if let Some(TaskChecks { ledger, waiting, idleness, order }) = &mut self.tasks {
            order.core_starts();
            ledger.core_starts(past);
            waiting.core_starts(store);
            idleness.core_starts(past, self.now);
        }
    }

    pub(crate) fn engine_hears(&mut self, event: &Event) {
        if let Some(TaskChecks { ledger, waiting, order, .. }) = &mut self.tasks {
            order.engine_hears(event);
            ledger.engine_hears(event);
            waiting.engine_hears(event);
        }
    }

    pub(crate) fn engine_acts(&mut self, action: &Action, workers: &[Worker]) {
        self.progress.engine_acts(action, self.now);
        self.usage.engine_acts(action, self.now);
        let Some(TaskChecks { ledger, waiting, idleness, order }) = &mut self.tasks else { return };
        let is_in_order = order.engine_acts(action);
        waiting.engine_acts(action);
        idleness.engine_acts(action);
        let check = ledger.engine_acts(action, workers, self.now);
        self.note(check.and(is_in_order));
    }

    pub(crate) fn record_is_stored(&mut self, record: &Record, store: &Store) {
        self.with_ledger(|ledger| ledger.record_is_stored(record, store));
    }

    pub(crate) fn core_exits(&mut self, ending: &Ending, clusters: &[Cluster]) {
        self.note(self.progress.check_queues(ending, clusters, self.now));
    }
}

/// The schedulers.
impl Checker<'_> {
    pub(crate) fn order_is_accepted(&mut self, site: usize, order: &Order, model: &Model) {
        let check = self.usage.order_is_accepted(site, order, model);
        self.note(check);
    }

    pub(crate) fn job_starts(&mut self, site: usize, shares: &[Share]) {
        self.usage.job_starts(site, shares);
    }

    pub(crate) fn job_ends(&mut self, site: usize, pilot: PilotId, shares: &[Share]) {
        self.usage.job_ends(site, shares);
        self.progress.pilot_ends(site, pilot);
    }
}

/// The workers.
impl Checker<'_> {
    pub(crate) fn worker_changed(&mut self, index: usize, worker: &Worker) {
        if let Some(TaskChecks { waiting, idleness, .. }) = &mut self.tasks {
            idleness.update(index, worker, waiting);
        }
    }

    pub(crate) fn worker_receives(&mut self, index: usize, worker: &Worker, message: &ToWorker) {
        self.with_waiting(|waiting| waiting.worker_receives(index, worker, message));
    }

    pub(crate) fn worker_sends(&mut self, index: usize, message: &FromWorker) {
        self.with_waiting(|waiting| waiting.worker_sends(index, message));
    }

    pub(crate) fn worker_has_heard(&mut self, index: usize, commands: u32, workers: &[Worker]) {
        self.with_ledger(|ledger| ledger.worker_has_heard(index, &workers[index], commands));
    }

    pub(crate) fn worker_is_cut_off(&mut self, index: usize, worker: &Worker) {
        self.with_waiting(|waiting| waiting.put_out_of_reach(index));
        self.worker_changed(index, worker);
    }

    pub(crate) fn worker_drops_its_queue(&mut self, index: usize) {
        self.with_waiting(|waiting| waiting.drop_queue(index));
    }

    pub(crate) fn worker_exits(&mut self, index: usize, worker: &Worker) {
        self.with_ledger(|ledger| ledger.worker_exits(index, worker));
    }

    pub(crate) fn task_starts(
        &mut self,
        index: usize,
        workers: &[Worker],
        start: &Start,
        store: &Store,
    ) {
        let (worker, task) = (&workers[index], start.assignment.attempt.task);
        let batch = store.row(task).batch;
        let within_limits = self.usage.task_starts(worker, start, batch, self.now - START);
        let is_lost = |index| self.is_lost(index);
        let within_grant = grant::check(self.scenario, (workers, index), start, batch, is_lost);
        self.note(within_grant.and(within_limits).and(order::check_prerequisites(task, store)));
        self.with_waiting(|waiting| waiting.task_starts(index, start.assignment.attempt.task));
        self.with_ledger(|ledger| ledger.task_starts(index, worker, start));
    }

    /// With no `outcome`, its worker has died.
    pub(crate) fn task_ends(
        &mut self,
        index: usize,
        worker: &Worker,
        running: &Running,
        outcome: Option<&coaster_protocol::Outcome>,
    ) {
        self.usage.task_ends(worker, running);
        if let Some(TaskChecks { ledger, idleness, .. }) = &mut self.tasks {
            ledger.task_ends(index, running.attempt, outcome);
            let is_stopped =
                outcome.is_some_and(|it| it.trouble == Some(coaster_protocol::Trouble::Killed));
            if is_stopped
                && self.now + coaster_protocol::SILENCE >= worker.deadline
                && !running.hosts.is_empty()
            {
                ledger.note_cut_off(index, running.attempt);
            }
            if ledger.has_outlasted_its_pilot(index, running.attempt) {
                idleness.note_outlasted(worker.walltime);
            }
        }
        self.worker_changed(index, worker);
    }

    pub(crate) fn input_fails(&mut self, task: TaskId) {
        if let Some(tasks) = &mut self.tasks {
            tasks.ledger.count_failure(task);
        }
    }

    pub(crate) fn preparation_ends(
        &mut self,
        index: usize,
        worker: &Worker,
        task: TaskId,
        result: &Result<(), Trouble>,
    ) {
        let Some(TaskChecks { ledger, waiting, .. }) = &mut self.tasks else { return };
        ledger.preparation_ends(index, task, result);
        if result.is_ok() {
            waiting.task_is_ready(index, worker, task);
        }
    }

    pub(crate) fn outputs_are_fetched(
        &mut self,
        index: usize,
        id: AttemptId,
        are_there: bool,
        are_placed: bool,
    ) {
        self.with_ledger(|ledger| ledger.outputs_are_fetched(index, id, are_there, are_placed));
    }
}
