//! A store in memory. It answers in order, and keeps a record only once it is committed.

use std::collections::{HashMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use coaster_engine::task::{History, Position, QueueKey, Requirements, Task, Ticket};
use coaster_engine::{Event, Past, Record, State, TaskResult};
use coaster_protocol::{AttemptId, Command, Context, Files, Program, TaskId, WorkerId};

use crate::agenda::Happening;
use crate::{Batch, Scenario, World};

/// For a load or a commit.
pub(crate) const DELAY: Duration = Duration::from_millis(3);

pub(crate) enum StoreStep {
    Load { queue: QueueKey, after: Position, limit: usize },
    Find(WorkerId, Vec<TaskId>),
    Commit { mark: u64, records: u64 },
}

pub(crate) struct Row {
    pub(crate) batch: usize,
    pub(crate) duration: Duration,
    pub(crate) result: Option<(State, Option<String>)>,
    position: Position,
    history: History,
    start: Option<(WorkerId, AttemptId)>,
    is_cancelled: bool,
}

pub(crate) struct Store {
    /// Task 1 comes first.
    pub(crate) rows: Vec<Row>,
    /// It answers nothing, and keeps nothing more.
    pub(crate) is_full: bool,
    /// Position 1 comes first.
    order: Vec<TaskId>,
    batches: Vec<(QueueKey, Arc<Requirements>, bool)>,
    program: Arc<Program>,
    context: Arc<Context>,
    uncommitted: VecDeque<Record>,
    committed: u64,
    past: Past,
}

fn program(files: Option<Box<Files>>) -> Arc<Program> {
    Arc::new(Program { files, ..Program::new(Command::Argv(Vec::new())) })
}

/// A task's input is named for it.
pub(crate) fn task_of(program: &Program) -> TaskId {
    let id = program.files.as_ref().and_then(|files| files.inputs[0].to_string().parse().ok());
    TaskId(id.expect("the store made this program"))
}

impl Store {
    pub(crate) fn new(scenario: &Scenario, random: &mut fastrand::Rng) -> Store {
        let (mut rows, mut batches, mut queues) = (Vec::new(), Vec::new(), HashMap::new());
        for (index, batch) in scenario.batches.iter().enumerate() {
            let next = QueueKey(queues.len() as u32);
            let queue = *queues.entry(batch.requirements.shape()).or_insert(next);
            batches.push((queue, Arc::new(batch.requirements.clone()), batch.files.is_some()));
            let millis =
                batch.duration.start().as_millis() as u64..=batch.duration.end().as_millis() as u64;
            rows.extend((0..batch.count).map(|_| Row {
                batch: index,
                duration: Duration::from_millis(random.u64(millis.clone())),
                result: None,
                position: Position::default(),
                history: History::default(),
                start: None,
                is_cancelled: false,
            }));
        }
        let mut order = Vec::from_iter((1..=rows.len() as u32).map(TaskId));
        if scenario.is_shuffled {
            random.shuffle(&mut order);
        }
        for (position, task) in (1..).zip(&order) {
            rows[task.0 as usize - 1].position = Position(position);
        }
        Store {
            rows,
            is_full: false,
            order,
            batches,
            program: program(None),
            context: Arc::default(),
            uncommitted: VecDeque::new(),
            committed: 0,
            past: Past::default(),
        }
    }

    pub(crate) fn row(&self, task: TaskId) -> &Row {
        &self.rows[task.0 as usize - 1]
    }

    fn row_mut(&mut self, task: TaskId) -> &mut Row {
        &mut self.rows[task.0 as usize - 1]
    }

    /// For a new core. What was not committed is lost, and what the user cancelled is settled.
    pub(crate) fn reopen(&mut self) {
        self.uncommitted.clear();
        self.is_full = false;
        for task in (1..=self.rows.len() as u32).map(TaskId) {
            if let Row { is_cancelled: true, result: None, .. } = self.row(task) {
                self.apply(Record::Result(TaskResult::cancelled(task, 0)));
            }
        }
    }

    /// What tells an engine of the unfinished tasks.
    pub(crate) fn backlog(&self) -> Vec<Event> {
        let mut counts = vec![0; self.batches.len()];
        self.rows.iter().filter(|row| row.result.is_none()).for_each(|row| counts[row.batch] += 1);
        let added = |(&(queue, ..), count): (&(_, _, _), _)| Event::Added { queue, count };
        self.batches.iter().zip(counts).map(added).collect()
    }

    pub(crate) fn past(&self) -> Past {
        let unfinished = self.rows.iter().filter(|row| row.result.is_none());
        let starts = unfinished
            .filter_map(|row| row.start.filter(|start| start.1.number > row.history.attempts));
        Past { starts: starts.collect(), ..self.past.clone() }
    }

    /// Returns those that are unfinished.
    pub(crate) fn cancel(&mut self, ids: RangeInclusive<u32>) -> Vec<Ticket> {
        let ids = ids.take_while(|&id| id as usize <= self.rows.len() && !self.is_full);
        let unfinished = ids.map(TaskId).filter(|&id| self.row(id).result.is_none());
        let tickets = Vec::from_iter(unfinished.map(|id| self.task(id).ticket()));
        for ticket in &tickets {
            self.row_mut(ticket.task).is_cancelled = true;
        }
        tickets
    }

    fn task(&self, id: TaskId) -> Task {
        let Row { batch, history, position, .. } = *self.row(id);
        let (queue, requirements, has_files) = self.batches[batch].clone();
        let files = || Files { inputs: vec![id.to_string().into()], outputs: vec!["data".into()] };
        let program = if has_files { program(Some(files().into())) } else { self.program.clone() };
        Task { id, queue, position, requirements, program, context: self.context.clone(), history }
    }

    pub(crate) fn record(&mut self, record: Record) {
        self.uncommitted.push_back(record);
    }

    pub(crate) fn commit(&self, mark: u64) -> StoreStep {
        StoreStep::Commit { mark, records: self.committed + self.uncommitted.len() as u64 }
    }

    fn apply(&mut self, record: Record) {
        match record {
            Record::Result(result) => {
                *self.past.tally.of(result.state) += 1;
                self.row_mut(result.task).result = Some((result.state, result.error))
            }
            Record::Pilot(pilot) => match self.past.pilots.get_mut(pilot.id.0 as usize - 1) {
                Some(old) => *old = pilot,
                None => self.past.pilots.push(pilot),
            },
            Record::Worker(worker) => {
                self.past.workers.retain(|old| old.id != worker.id);
                self.past.workers.push(worker);
            }
            Record::Requeued(task, history) => self.row_mut(task).history = history,
            Record::Started(worker, id) => self.row_mut(id.task).start = Some((worker, id)),
            Record::Output(..) | Record::Attempt(_) | Record::Ending(_) => {}
        }
    }
}

impl<'a> World<'a> {
    pub(crate) fn batch_of(&self, task: TaskId) -> &'a Batch {
        &self.scenario.batches[self.store.row(task).batch]
    }

    pub(crate) fn ask_store(&mut self, step: StoreStep) {
        self.agenda.after(DELAY, Happening::Store(step));
    }

    pub(crate) fn store_step(&mut self, step: StoreStep) {
        let store = &mut self.store;
        let event = match step {
            _ if store.is_full => return,
            StoreStep::Load { queue, after, limit } => {
                let is_wanted = |&id: &TaskId| {
                    store.row(id).result.is_none() && store.batches[store.row(id).batch].0 == queue
                };
                let ids = store.order[after.0 as usize..].iter().copied().filter(is_wanted);
                Event::Loaded { queue, tasks: ids.take(limit).map(|id| store.task(id)).collect() }
            }
            StoreStep::Find(worker, mut ids) => {
                ids.retain(|&id| store.row(id).result.is_none());
                Event::Found(worker, ids.into_iter().map(|id| store.task(id)).collect())
            }
            StoreStep::Commit { mark, records } => {
                while store.committed < records
                    && let Some(record) = store.uncommitted.pop_front()
                {
                    store.committed += 1;
                    self.checker.record_is_stored(&record, store);
                    store.apply(record);
                }
                Event::Committed(mark)
            }
        };
        self.tell(event);
    }
}
