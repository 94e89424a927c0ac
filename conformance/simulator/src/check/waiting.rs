//! Which tasks wait where an engine could know of them and get them: in its backlog, or ready on a
//! worker that it can reach.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use coaster_engine::{Action, Event, Record};
use coaster_protocol::{FromWorker, Report, Size, TaskId, ToWorker};

use crate::Scenario;
use crate::agenda::START;
use crate::link::index_of;
use crate::store::Store;
use crate::worker::Worker;

#[derive(Clone, Default)]
pub(super) struct Demand {
    pub(super) count: u32,
    /// When tasks began to wait, or ceased to.
    pub(super) since: Duration,
}

struct Task {
    batch: usize,
    is_waiting: bool,
    is_finished: bool,
    /// The worker on which it waits, or to which it is on its way.
    sent_to: Option<usize>,
}

pub(super) struct Waiting {
    pub(super) now: Duration,
    /// One for each batch.
    pub(super) demands: Vec<Demand>,
    /// Those that wait for a worker to themselves.
    loners: BTreeSet<TaskId>,
    tasks: Vec<Task>,
    sent: BTreeSet<(usize, TaskId)>,
    /// Those whose files are not ready. Each keeps its room.
    preparing: BTreeMap<(usize, TaskId), Size>,
    /// Those whose outputs are on their way back.
    deliveries: u32,
}

fn on(worker: usize) -> Range<(usize, TaskId)> {
    (worker, TaskId(0))..(worker + 1, TaskId(0))
}

impl Waiting {
    pub(super) fn new(scenario: &Scenario, store: &Store) -> Waiting {
        let task = |batch| Task { batch, is_waiting: false, is_finished: false, sent_to: None };
        Waiting {
            now: START,
            demands: vec![Demand::default(); scenario.batches.len()],
            loners: BTreeSet::new(),
            tasks: store.rows.iter().map(|row| task(row.batch)).collect(),
            sent: BTreeSet::new(),
            preparing: BTreeMap::new(),
            deliveries: 0,
        }
    }

    pub(super) fn is_any(&self) -> bool {
        self.demands.iter().any(|demand| demand.count > 0)
    }

    pub(super) fn is_any_a_loner(&self) -> bool {
        self.loners.iter().any(|task| self.tasks[task.0 as usize - 1].is_waiting)
    }

    pub(super) fn is_any_copying(&self) -> bool {
        !self.preparing.is_empty() || self.deliveries > 0
    }

    pub(super) fn room_kept_on(&self, worker: usize) -> Size {
        self.preparing.range(on(worker)).fold(Size::default(), |sum, (_, &size)| sum.plus(size))
    }

    fn set(&mut self, task: TaskId, waits: bool) {
        let task = &mut self.tasks[task.0 as usize - 1];
        let waits = waits && !task.is_finished;
        if std::mem::replace(&mut task.is_waiting, waits) != waits {
            let demand = &mut self.demands[task.batch];
            demand.count = if waits { demand.count + 1 } else { demand.count - 1 };
            if demand.count == u32::from(waits) {
                demand.since = self.now;
            }
        }
    }

    /// To a worker, or with none back to the backlog.
    fn send(&mut self, task: TaskId, worker: Option<usize>) {
        let sent_to = &mut self.tasks[task.0 as usize - 1].sent_to;
        if let Some(earlier) = std::mem::replace(sent_to, worker) {
            self.sent.remove(&(earlier, task));
        }
        self.sent.extend(worker.map(|worker| (worker, task)));
        self.set(task, worker.is_none());
    }

    fn sent_to(&self, worker: usize) -> Vec<TaskId> {
        self.sent.range(on(worker)).map(|&(_, task)| task).collect()
    }

    pub(super) fn finish(&mut self, task: TaskId) {
        self.tasks[task.0 as usize - 1].is_finished = true;
        self.send(task, None);
    }

    pub(super) fn core_starts(&mut self, store: &Store) {
        self.deliveries = 0;
        for (id, row) in (1..).zip(&store.rows) {
            self.tasks[id as usize - 1].is_finished = row.result.is_some();
            self.send(TaskId(id), None);
            self.set(TaskId(id), false);
        }
    }

    pub(super) fn make_ready(&mut self, task: TaskId) {
        self.set(task, true);
    }

    pub(super) fn engine_hears(&mut self, event: &Event) {
        match event {
            Event::Connected(hello) => {
                for task in self.sent_to(index_of(hello.worker)) {
                    self.send(task, None);
                }
                hello.holding.iter().for_each(|attempt| self.set(attempt.task, false));
            }
            Event::Received(worker, FromWorker::Returned(tasks)) => {
                for &task in tasks {
                    if self.sent.contains(&(index_of(*worker), task)) {
                        self.send(task, None);
                    }
                }
            }
            Event::Delivered(..) => self.deliveries -= 1,
            _ => {}
        }
    }

    pub(super) fn engine_acts(&mut self, action: &Action) {
        match action {
            Action::Send(worker, ToWorker::Run(assignment)) => {
                self.send(assignment.attempt.task, Some(index_of(*worker)));
            }
            Action::Record(Record::Requeued(task, history)) => {
                self.loners.extend((history.losses >= 2).then_some(*task));
                self.send(*task, None);
            }
            Action::Record(Record::Result(result)) => self.finish(result.task),
            Action::Record(Record::Worker(record)) if record.left.is_some() => {
                for task in self.sent_to(index_of(record.id)) {
                    self.send(task, None);
                }
            }
            Action::Deliver(..) => self.deliveries += 1,
            _ => {}
        }
    }

    pub(super) fn worker_receives(&mut self, index: usize, worker: &Worker, message: &ToWorker) {
        let ToWorker::Run(assignment) = message else { return };
        if assignment.program.files.is_none() {
            self.task_is_ready(index, worker, assignment.attempt.task);
        } else if !worker.is_leaving {
            self.preparing.insert((index, assignment.attempt.task), assignment.size);
        }
    }

    pub(super) fn task_is_ready(&mut self, index: usize, worker: &Worker, task: TaskId) {
        self.preparing.remove(&(index, task));
        if self.sent.contains(&(index, task)) {
            self.set(task, worker.link.is_up(self.now) && !worker.is_leaving);
        }
    }

    pub(super) fn worker_sends(&mut self, index: usize, message: &FromWorker) {
        match message {
            FromWorker::Returned(tasks) => {
                for &task in tasks {
                    self.preparing.remove(&(index, task));
                }
            }
            // It could not start.
            FromWorker::Report(Report::Finished(attempt, outcome)) if outcome.exit.is_none() => {
                self.task_starts(index, attempt.task);
            }
            _ => {}
        }
    }

    pub(super) fn task_starts(&mut self, index: usize, task: TaskId) {
        self.preparing.remove(&(index, task));
        if self.sent.remove(&(index, task)) {
            self.set(task, false);
        }
    }

    pub(super) fn put_out_of_reach(&mut self, index: usize) {
        for task in self.sent_to(index) {
            self.set(task, false);
        }
    }

    pub(super) fn drop_queue(&mut self, index: usize) {
        self.put_out_of_reach(index);
        self.preparing.retain(|&(other, _), _| other != index);
    }
}
