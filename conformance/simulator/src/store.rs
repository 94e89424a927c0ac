//! A store in memory. It answers in order, and keeps a record only once it is committed.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use coaster_engine::task::{History, Position, QueueKey, Requirements, Task};
use coaster_engine::{Event, Past, Record, State};
use coaster_protocol::{AttemptId, Command, Context, Program, TaskId, WorkerId};

use super::{Happening, Scenario, World};

/// For a load or a commit.
pub(super) const DELAY: Duration = Duration::from_millis(3);

pub(super) enum StoreStep {
    Load { queue: QueueKey, after: Position, limit: usize },
    Find(WorkerId, Vec<TaskId>),
    Commit { mark: u64, records: u64 },
}

pub(super) struct Row {
    pub(super) batch: usize,
    pub(super) duration: Duration,
    pub(super) result: Option<(State, Option<String>)>,
    history: History,
    start: Option<(WorkerId, AttemptId)>,
}

pub(super) struct Store {
    /// Task 1 comes first.
    pub(super) rows: Vec<Row>,
    batches: Vec<(QueueKey, Arc<Requirements>)>,
    program: Arc<Program>,
    context: Arc<Context>,
    uncommitted: VecDeque<Record>,
    committed: u64,
    past: Past,
}

impl Store {
    pub(super) fn new(scenario: &Scenario, random: &mut fastrand::Rng) -> Store {
        let (mut rows, mut batches, mut shapes) = (Vec::new(), Vec::new(), HashMap::new());
        for (index, batch) in scenario.batches.iter().enumerate() {
            let next = QueueKey(shapes.len() as u32);
            batches.push((
                *shapes.entry(batch.wants.shape()).or_insert(next),
                Arc::new(batch.wants.clone()),
            ));
            let millis =
                batch.duration.start().as_millis() as u64..=batch.duration.end().as_millis() as u64;
            rows.extend((0..batch.count).map(|_| Row {
                batch: index,
                duration: Duration::from_millis(random.u64(millis.clone())),
                result: None,
                history: History::default(),
                start: None,
            }));
        }
        if scenario.is_shuffled {
            random.shuffle(&mut rows);
        }
        let program = Arc::new(Program {
            command: Command::Argv(Vec::new()),
            cwd: None,
            env: Vec::new(),
            files: None,
        });
        Store {
            rows,
            batches,
            program,
            context: Arc::default(),
            uncommitted: VecDeque::new(),
            committed: 0,
            past: Past::default(),
        }
    }

    pub(super) fn row(&self, task: TaskId) -> &Row {
        &self.rows[task.0 as usize - 1]
    }

    /// What tells an engine of the unfinished tasks.
    pub(super) fn backlog(&self) -> Vec<Event> {
        let mut counts = vec![0; self.batches.len()];
        self.rows.iter().filter(|row| row.result.is_none()).for_each(|row| counts[row.batch] += 1);
        self.batches
            .iter()
            .zip(counts)
            .map(|(&(queue, _), count)| Event::Added { queue, count })
            .collect()
    }

    pub(super) fn past(&self) -> Past {
        let unfinished = self.rows.iter().filter(|row| row.result.is_none());
        let starts = unfinished
            .filter_map(|row| row.start.filter(|start| start.1.number > row.history.attempts));
        Past { starts: starts.collect(), ..self.past.clone() }
    }

    pub(super) fn lose_uncommitted(&mut self) {
        self.uncommitted.clear();
    }

    fn task(&self, id: TaskId) -> Task {
        let Row { batch, history, .. } = *self.row(id);
        let (queue, requirements) = self.batches[batch].clone();
        Task {
            id,
            queue,
            position: Position(id.0.into()),
            requirements,
            program: self.program.clone(),
            context: self.context.clone(),
            history,
        }
    }

    pub(super) fn record(&mut self, record: Record) {
        self.uncommitted.push_back(record);
    }

    pub(super) fn commit(&self, mark: u64) -> StoreStep {
        StoreStep::Commit { mark, records: self.committed + self.uncommitted.len() as u64 }
    }

    fn apply(&mut self, record: Record) {
        match record {
            Record::Result(result) => {
                *self.past.tally.of(result.state) += 1;
                self.rows[result.task.0 as usize - 1].result = Some((result.state, result.error))
            }
            Record::Pilot(pilot) => match self.past.pilots.get_mut(pilot.id.0 as usize - 1) {
                Some(old) => *old = pilot,
                None => self.past.pilots.push(pilot),
            },
            Record::Worker(worker) => {
                self.past.workers.retain(|old| old.id != worker.id);
                self.past.workers.push(worker);
            }
            Record::Requeued(task, history) => self.rows[task.0 as usize - 1].history = history,
            Record::Started(worker, attempt) => {
                self.rows[attempt.task.0 as usize - 1].start = Some((worker, attempt));
            }
            _ => {}
        }
    }
}

impl World<'_> {
    pub(super) fn ask_store(&mut self, step: StoreStep) {
        self.agenda.after(DELAY, Happening::Store(step));
    }

    pub(super) fn store_step(&mut self, step: StoreStep) {
        let store = &mut self.store;
        let event = match step {
            StoreStep::Load { queue, after, limit } => {
                let is_wanted = |&id: &TaskId| {
                    store.row(id).result.is_none() && store.batches[store.row(id).batch].0 == queue
                };
                let ids =
                    (after.0 as u32 + 1..=store.rows.len() as u32).map(TaskId).filter(is_wanted);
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
                    store.apply(record);
                }
                Event::Committed(mark)
            }
        };
        self.tell(event);
    }
}
