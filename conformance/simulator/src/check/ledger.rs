//! What really became of each task and attempt, against what is started and what is stored.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::time::Duration;

use coaster_engine::{Action, Ending, Event, Past, Record, State, Tally, TaskResult};
use coaster_protocol::{
    AttemptId, Exit, FromWorker, Outcome, Report, TaskId, ToWorker, Trouble, WorkerId,
};
use coaster_worker::state::Start;

use super::{Check, require};
use crate::link::index_of;
use crate::store::Store;
use crate::worker::Worker;
use crate::{Batch, Scenario};

/// No fewer attempts may fail a task that was only ever cut off.
const FEWEST_LOSSES: u32 = 4;

/// For a worker to be stored, and given its first task.
const JOINING: Duration = Duration::from_secs(3);

struct Task<'a> {
    batch: &'a Batch,
    /// The worker on which it runs or has succeeded.
    host: Option<usize>,
    /// The workers on which its inputs have been made ready.
    ready_on: BTreeSet<usize>,
    /// By which of the user's commands.
    cancelled: Option<u32>,
    failures: u32,
    has_lacked_room: bool,
}

#[derive(Default)]
struct Attempt {
    had_whole_pilot: bool,
    is_cut_off: bool,
    /// It has succeeded, and its outputs are in place.
    is_whole: bool,
    is_output_stored: bool,
    is_stored: bool,
}

/// The reports that the core has had on a worker's connection, and not acknowledged.
#[derive(Default)]
struct Reports {
    count: u64,
    results: VecDeque<(u64, AttemptId)>,
}

pub(super) struct Ledger<'a> {
    scenario: &'a Scenario,
    tasks: Vec<Task<'a>>,
    attempts: HashMap<(usize, AttemptId), Attempt>,
    /// Where each number has started, and under which core.
    starts: HashMap<AttemptId, (usize, u32)>,
    /// Numbers that this core was told of by the store, and that did start.
    inherited: HashSet<AttemptId>,
    /// Attempts that this core has sent out and that have started. It must store each.
    owed: Vec<(usize, AttemptId)>,
    reports: HashMap<WorkerId, Reports>,
    /// Workers that an engine has given up.
    lost: BTreeSet<usize>,
    cores: u32,
    user_commands: u32,
    /// The command that drained or cancelled this core's run.
    halted: Option<u32>,
    /// How many of the commands each worker has heard of.
    heard: BTreeMap<usize, u32>,
}

impl<'a> Ledger<'a> {
    pub(super) fn new(scenario: &'a Scenario, store: &Store) -> Ledger<'a> {
        let task = |batch: usize| Task {
            batch: &scenario.batches[batch],
            host: None,
            ready_on: BTreeSet::new(),
            cancelled: None,
            failures: 0,
            has_lacked_room: false,
        };
        Ledger {
            scenario,
            tasks: store.rows.iter().map(|row| task(row.batch)).collect(),
            attempts: HashMap::new(),
            starts: HashMap::new(),
            inherited: HashSet::new(),
            owed: Vec::new(),
            reports: HashMap::new(),
            lost: BTreeSet::new(),
            cores: 0,
            user_commands: 0,
            halted: None,
            heard: BTreeMap::new(),
        }
    }

    fn task(&mut self, task: TaskId) -> &mut Task<'a> {
        &mut self.tasks[task.0 as usize - 1]
    }

    fn attempt(&mut self, worker: usize, id: AttemptId) -> &mut Attempt {
        self.attempts.entry((worker, id)).or_default()
    }

    pub(super) fn is_lost(&self, worker: usize) -> bool {
        self.lost.contains(&worker)
    }

    pub(super) fn user_commands(&self) -> u32 {
        self.user_commands
    }

    pub(super) fn cancel(&mut self, tasks: &[TaskId]) {
        self.user_commands += 1;
        let command = self.user_commands;
        for &task in tasks {
            self.task(task).cancelled.get_or_insert(command);
        }
    }

    pub(super) fn core_starts(&mut self, past: &Past) {
        self.cores += 1;
        self.halted = None;
        self.owed.clear();
        self.lost =
            past.workers.iter().filter(|it| it.left.is_some()).map(|it| index_of(it.id)).collect();
        let starts = past.starts.iter().map(|&(_, attempt)| attempt);
        self.inherited = starts.filter(|attempt| self.starts.contains_key(attempt)).collect();
    }

    pub(super) fn engine_hears(&mut self, event: &Event) {
        match event {
            Event::Drain(_) | Event::End(_) => {
                self.user_commands += 1;
                self.halted.get_or_insert(self.user_commands);
            }
            Event::Connected(hello) => {
                let reports = Reports { count: hello.acknowledged, ..Reports::default() };
                self.reports.insert(hello.worker, reports);
            }
            Event::Received(worker, FromWorker::Report(report)) => {
                let reports = self.reports.entry(*worker).or_default();
                reports.count += 1;
                if let Report::Finished(attempt, _) = report {
                    reports.results.push_back((reports.count, *attempt));
                }
            }
            _ => {}
        }
    }

    pub(super) fn engine_acts(
        &mut self,
        action: &Action,
        workers: &[Worker],
        now: Duration,
    ) -> Check {
        match action {
            Action::Send(worker, ToWorker::Run(assignment)) => {
                let (index, id) = (index_of(*worker), assignment.attempt);
                let is_stopped = self.halted.or(self.task(id.task).cancelled).is_some();
                require!(Stop, !is_stopped, "task {} is sent out", id.task);
                require!(Once, !self.inherited.contains(&id), "{id:?} had started, and was stored");
                // No core can tell a slow link from a slow `setup`.
                let Worker { boot, walltime, link, .. } = &workers[index];
                self.attempt(index, id).had_whole_pilot =
                    now <= *boot + *walltime / 50 + JOINING || link.cut_until.is_some();
            }
            Action::Send(worker, ToWorker::Ack(count)) => {
                while let results = &mut self.reports.entry(*worker).or_default().results
                    && let Some((_, id)) = results.pop_front_if(|(number, _)| *number <= *count)
                {
                    let is_stored = self.attempt(index_of(*worker), id).is_stored;
                    require!(Kept, is_stored, "{id:?} is acknowledged, and not on disk");
                }
            }
            Action::Record(Record::Worker(record)) if record.left.is_some() => {
                self.lost.insert(index_of(record.id));
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn record_is_stored(&mut self, record: &Record, store: &Store) -> Check {
        match record {
            Record::Output(worker, chunk) => {
                self.attempt(index_of(*worker), chunk.attempt).is_output_stored = true;
            }
            Record::Attempt(ended) => {
                self.attempt(index_of(ended.worker), ended.id).is_stored = true
            }
            Record::Result(result) => {
                let is_first = store.row(result.task).result.is_none();
                require!(Once, is_first, "task {} has a second result", result.task);
                require!(Verdict, self.is_deserved(result), "{result:?}");
            }
            _ => {}
        }
        Ok(())
    }

    fn is_deserved(&mut self, TaskResult { task, state, attempts, last, .. }: &TaskResult) -> bool {
        let Task { batch, cancelled, failures, has_lacked_room, .. } = *self.task(*task);
        let Some((worker, outcome)) = last else {
            return match state {
                State::Cancelled => cancelled.is_some(),
                _ => *state == State::Failed && (has_lacked_room || *attempts == 0),
            };
        };
        let attempt = self.attempt(index_of(*worker), AttemptId { task: *task, number: *attempts });
        attempt.is_stored = true;
        match state {
            State::Done => attempt.is_whole && attempt.is_output_stored,
            State::Cancelled => cancelled.is_some(),
            _ if has_failed(outcome) => failures > batch.requirements.retries.unwrap_or(0),
            _ => *attempts >= FEWEST_LOSSES || (attempt.had_whole_pilot && attempt.is_cut_off),
        }
    }

    pub(super) fn worker_has_heard(
        &mut self,
        index: usize,
        worker: &Worker,
        commands: u32,
    ) -> Check {
        self.heard.insert(index, commands);
        for task in worker.running.values().map(|running| running.attempt.task) {
            let is_cancelled = self.task(task).cancelled.is_some_and(|command| command <= commands);
            require!(Stop, !is_cancelled, "task {task} runs on after its cancellation");
        }
        Ok(())
    }

    pub(super) fn worker_exits(&mut self, index: usize, worker: &Worker) -> Check {
        require!(End, worker.running.is_empty(), "worker {} exits before its tasks", index + 1);
        let is_tidy = worker.directories.values().all(|directory| directory.outputs.is_some());
        require!(End, is_tidy, "worker {} has kept a directory with no outputs", index + 1);
        Ok(())
    }

    pub(super) fn preparation_ends(
        &mut self,
        index: usize,
        task: TaskId,
        result: &Result<(), Trouble>,
    ) {
        match result {
            Ok(()) => drop(self.task(task).ready_on.insert(index)),
            Err(trouble) => {
                self.task(task).has_lacked_room |= matches!(trouble, Trouble::NoRoom(_))
            }
        }
    }

    pub(super) fn task_starts(&mut self, index: usize, worker: &Worker, start: &Start) -> Check {
        let id @ AttemptId { task, number } = start.assignment.attempt;
        let (heard, halted) = (self.heard.get(&index).copied().unwrap_or(0), self.halted);
        let Task { batch, cancelled, host, ready_on, .. } = self.task(task);
        let is_stopped = [halted, *cancelled].into_iter().flatten().any(|command| command <= heard);
        require!(Stop, !is_stopped && !worker.is_leaving, "task {task} starts");
        let has_inputs = batch.files.is_none() || ready_on.remove(&index);
        require!(Verdict, has_inputs, "task {task} starts without its inputs");
        let (sites, earlier) = (&batch.requirements.sites, host.replace(index));
        let site = &self.scenario.places[worker.site].site.name;
        require!(Limits, sites.is_empty() || sites.contains(site), "task {task} starts on {site}");

        // A lost worker may still start what it held, and be the later of the two.
        let is_either_lost = |other| self.lost.contains(&other) || self.lost.contains(&index);
        require!(Once, earlier.is_none_or(is_either_lost), "task {task} starts again");
        // A crash may lose the latest starts, and with a worker that is lost too, their numbers.
        let is_new = (self.starts.insert(id, (index, self.cores)))
            .is_none_or(|(other, core)| core < self.cores && is_either_lost(other));
        require!(Once, is_new, "task {task} has two attempts {number}");
        self.owed.push((index, id));
        Ok(())
    }

    pub(super) fn count_failure(&mut self, task: TaskId) {
        self.task(task).failures += 1;
    }

    pub(super) fn task_ends(&mut self, index: usize, id: AttemptId, outcome: Option<&Outcome>) {
        let success = outcome.filter(|outcome| outcome.succeeded());
        self.attempt(index, id).is_whole = success.is_some_and(|it| it.outputs.is_empty());
        self.attempt(index, id).is_cut_off =
            outcome.is_none_or(|it| it.trouble == Some(Trouble::CutOff));
        let task = self.task(id.task);
        task.host.take_if(|host| *host == index && success.is_none());
        task.failures += u32::from(outcome.is_some_and(has_failed));
    }

    /// For an MPI task that is stopped because the pilot ends under its other nodes first.
    pub(super) fn note_cut_off(&mut self, index: usize, id: AttemptId) {
        self.attempt(index, id).is_cut_off = true;
    }

    pub(super) fn has_outlasted_its_pilot(&mut self, index: usize, id: AttemptId) -> bool {
        let attempt = self.attempt(index, id);
        attempt.had_whole_pilot && attempt.is_cut_off
    }

    pub(super) fn outputs_are_fetched(
        &mut self,
        index: usize,
        id: AttemptId,
        are_there: bool,
        are_placed: bool,
    ) -> Check {
        require!(Kept, are_there, "the outputs of {id:?} were removed before they were fetched");
        self.attempt(index, id).is_whole |= are_placed;
        if !are_placed {
            self.count_failure(id.task);
            self.task(id.task).host.take_if(|host| *host == index);
        }
        Ok(())
    }

    pub(super) fn conclude(&mut self, ending: &Ending, tasks: Tally) -> Check {
        let is_whole = *ending != Ending::Complete || tasks.queued == 0;
        require!(Once, is_whole, "{} tasks have no result", tasks.queued);
        for (worker, id) in std::mem::take(&mut self.owed) {
            require!(Kept, self.attempt(worker, id).is_stored, "{id:?} ran, and is not stored");
        }
        Ok(())
    }
}

/// In a way that spends a retry.
fn has_failed(Outcome { exit, trouble, .. }: &Outcome) -> bool {
    matches!((exit, trouble), (_, Some(Trouble::Other(_))) | (Some(Exit::Code(1..)), None))
}
