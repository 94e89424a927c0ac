//! A store in memory. It answers in order, and keeps a record only once it is committed.

use std::collections::{HashMap, VecDeque};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

use coaster_engine::task::{History, Position, QueueKey, Requirements, Task, Ticket, Turn};
use coaster_engine::{Event, Past, Record, State, TaskResult};
use coaster_protocol::{AttemptId, Command, Context, Files, Program, TaskId, WorkerId};

use crate::agenda::Happening;
use crate::{After, Batch, Scenario, World};

/// For a load or a commit.
pub(crate) const DELAY: Duration = Duration::from_millis(3);

pub(crate) enum StoreStep {
    Load {
        queue: QueueKey,
        after: Turn,
        limit: usize,
    },
    Foresee(Vec<TaskId>),
    /// Of tasks that the engine does not have.
    Cancel(Vec<TaskId>),
    Find(WorkerId, Vec<TaskId>),
    Commit {
        mark: u64,
        records: u64,
    },
}

pub(crate) struct Row {
    pub(crate) batch: usize,
    pub(crate) duration: Duration,
    pub(crate) result: Option<(State, Option<String>)>,
    /// Absent while it waits for others.
    turn: Option<Turn>,
    /// Places in the rows, and whether those must succeed.
    pub(crate) after: Option<(Range<usize>, bool)>,
    history: History,
    start: Option<(WorkerId, AttemptId)>,
    is_cancelled: bool,
}

type Verdicts = HashMap<(Range<usize>, bool), Option<bool>>;

pub(crate) struct Store {
    /// Task 1 comes first.
    pub(crate) rows: Vec<Row>,
    /// It answers nothing, and keeps nothing more.
    pub(crate) is_full: bool,
    /// In which tasks take their turns, if they are ready together.
    order: Vec<TaskId>,
    /// Turn 1 comes first.
    ready: Vec<TaskId>,
    held: Vec<TaskId>,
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
            let after = |number: u32| {
                let After { batch, is_paired, must_succeed } = batch.after?;
                let first =
                    scenario.batches[..batch].iter().map(|it| it.count as usize).sum::<usize>();
                let count = scenario.batches[batch].count as usize;
                let own = first + number as usize % count;
                Some((if is_paired { own..own + 1 } else { first..first + count }, must_succeed))
            };
            rows.extend((0..batch.count).map(|number| Row {
                batch: index,
                duration: Duration::from_millis(random.u64(millis.clone())),
                result: None,
                turn: None,
                after: after(number),
                history: History::default(),
                start: None,
                is_cancelled: false,
            }));
        }
        let mut order = Vec::from_iter((1..=rows.len() as u32).map(TaskId));
        if scenario.is_shuffled {
            random.shuffle(&mut order);
        }
        Store {
            rows,
            is_full: false,
            order,
            ready: Vec::new(),
            held: Vec::new(),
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
        self.rows.iter_mut().for_each(|row| row.turn = None);
        self.ready.clear();
        self.held = self.order.clone();
    }

    /// Absent while the task must wait, if those in `ending` succeed. Then whether it may run.
    fn verdict(&self, task: TaskId, ending: &[TaskId], known: &mut Verdicts) -> Option<bool> {
        let Some(after @ (places, must_succeed)) = &self.row(task).after else { return Some(true) };
        *known.entry(after.clone()).or_insert_with(|| {
            let is_ending = |place: usize| ending.binary_search(&TaskId(place as u32 + 1)).is_ok();
            let state = |place: usize| {
                self.rows[place]
                    .result
                    .as_ref()
                    .map(|it| it.0)
                    .or(is_ending(place).then_some(State::Done))
            };
            match places
                .clone()
                .filter_map(state)
                .any(|state| *must_succeed && state != State::Done)
            {
                true => Some(false),
                false => places.clone().all(|place| state(place).is_some()).then_some(true),
            }
        })
    }

    /// Gives turns and cancellations to the tasks that wait no more. Returns those that got each.
    pub(crate) fn review_held(&mut self) -> [Vec<TaskId>; 2] {
        let (mut released, mut dropped) = (Vec::new(), Vec::new());
        loop {
            let (mut known, before) = (Verdicts::new(), dropped.len());
            for task in std::mem::take(&mut self.held) {
                match self.verdict(task, &[], &mut known) {
                    _ if self.row(task).result.is_some() => {}
                    None => self.held.push(task),
                    Some(true) => {
                        self.ready.push(task);
                        self.row_mut(task).turn = Some(Turn(self.ready.len() as u64));
                        released.push(task);
                    }
                    Some(false) => {
                        self.apply(Record::Result(TaskResult::cancelled(task, 0)));
                        dropped.push(task);
                    }
                }
            }
            if dropped.len() == before {
                return [released, dropped];
            }
        }
    }

    fn counts(
        &self,
        tasks: impl Iterator<Item = TaskId>,
    ) -> impl Iterator<Item = (QueueKey, &Requirements, u64)> {
        let mut counts = vec![0; self.batches.len()];
        tasks.for_each(|task| counts[self.row(task).batch] += 1);
        let counted = self.batches.iter().zip(counts).filter(|(_, count)| *count > 0);
        counted.map(|((queue, wanted, _), count)| (*queue, &**wanted, count))
    }

    /// What tells an engine of these newly ready tasks.
    pub(crate) fn news(&self, released: &[TaskId]) -> Vec<Event> {
        let added = |(queue, wanted, count): (_, &Requirements, _)| Event::Added {
            queue,
            priority: wanted.priority(),
            count,
        };
        self.counts(released.iter().copied())
            .map(added)
            .chain([Event::Held(self.held.len() as u64)])
            .collect()
    }

    pub(crate) fn past(&self) -> Past {
        let unfinished = self.rows.iter().filter(|row| row.result.is_none());
        let starts = unfinished
            .filter_map(|row| row.start.filter(|start| start.1.number > row.history.attempts));
        Past { starts: starts.collect(), ..self.past.clone() }
    }

    /// Returns those that are unfinished.
    pub(crate) fn cancel(&mut self, ids: RangeInclusive<u32>) -> Vec<TaskId> {
        let ids = ids.take_while(|&id| id as usize <= self.rows.len() && !self.is_full);
        let unfinished =
            Vec::from_iter(ids.map(TaskId).filter(|&id| self.row(id).result.is_none()));
        for &task in &unfinished {
            self.row_mut(task).is_cancelled = true;
        }
        unfinished
    }

    /// Absent while the task waits for others.
    pub(crate) fn ticket(&self, id: TaskId) -> Option<Ticket> {
        self.row(id).turn.map(|_| self.task(id).ticket())
    }

    fn task(&self, id: TaskId) -> Task {
        let Row { batch, history, turn, .. } = *self.row(id);
        let (queue, requirements, has_files) = self.batches[batch].clone();
        let position =
            Position { priority: requirements.priority(), turn: turn.unwrap_or_default() };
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

    /// The store has `cancelled` so many tasks that waited for others.
    fn follow_results(&mut self, cancelled: usize) {
        let [released, dropped] = self.store.review_held();
        self.checker.tasks_are_ready(&released);
        self.tell(Event::Dropped((cancelled + dropped.len()) as u64));
        for event in self.store.news(&released) {
            self.tell(event);
        }
    }

    pub(crate) fn store_step(&mut self, step: StoreStep) {
        let store = &mut self.store;
        let event = match step {
            _ if store.is_full => return,
            StoreStep::Load { queue, after, limit } => {
                let is_wanted = |&id: &TaskId| {
                    store.row(id).result.is_none() && store.batches[store.row(id).batch].0 == queue
                };
                let ids = store.ready[after.0 as usize..].iter().copied().filter(is_wanted);
                Event::Loaded { queue, tasks: ids.take(limit).map(|id| store.task(id)).collect() }
            }
            StoreStep::Find(worker, mut ids) => {
                ids.retain(|&id| store.row(id).result.is_none() && store.row(id).turn.is_some());
                Event::Found(worker, ids.into_iter().map(|id| store.task(id)).collect())
            }
            StoreStep::Foresee(ending) => {
                let mut known = Verdicts::new();
                let coming = store
                    .held
                    .iter()
                    .copied()
                    .filter(|&task| store.verdict(task, &ending, &mut known) == Some(true));
                Event::Foreseen(
                    store
                        .counts(coming)
                        .map(|(_, wanted, count)| (wanted.clone(), count))
                        .collect(),
                )
            }
            StoreStep::Cancel(tasks) => {
                for &task in &tasks {
                    store.apply(Record::Result(TaskResult::cancelled(task, 0)));
                }
                return self.follow_results(tasks.len());
            }
            StoreStep::Commit { mark, records } => {
                let before = store.past.tally;
                while store.committed < records
                    && let Some(record) = store.uncommitted.pop_front()
                {
                    store.committed += 1;
                    self.checker.record_is_stored(&record, store);
                    store.apply(record);
                }
                if store.past.tally != before && !store.held.is_empty() {
                    self.follow_results(0);
                }
                Event::Committed(mark)
            }
        };
        self.tell(event);
    }
}
