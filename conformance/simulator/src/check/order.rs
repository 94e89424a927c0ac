//! Which task may go before which.

use std::collections::BTreeSet;

use coaster_engine::task::{Requirements, Shape};
use coaster_engine::{Action, Event, Record, State};
use coaster_protocol::{TaskId, ToWorker};

use super::{Check, require};
use crate::Scenario;
use crate::store::Store;

/// By what is on disk, since a crash could undo anything else.
pub(super) fn check_prerequisites(task: TaskId, store: &Store) -> Check {
    let Some((places, must_succeed)) = store.row(task).after.clone() else { return Ok(()) };
    let is_over = |place: usize| {
        let result = store.rows[place].result.as_ref();
        result.is_some_and(|(state, _)| !must_succeed || *state == State::Done)
    };
    require!(Order, places.into_iter().all(is_over), "task {task} starts too early");
    Ok(())
}

pub(super) struct Precedence {
    batches: Vec<usize>,
    /// For each batch, those whose tasks fit wherever its own do, and have a higher priority.
    betters: Vec<Vec<usize>>,
    /// Each batch's ready tasks that this core has never had on a worker.
    fresh: Vec<BTreeSet<TaskId>>,
}

impl Precedence {
    pub(super) fn new(scenario: &Scenario, store: &Store) -> Precedence {
        let all = &scenario.batches;
        let shape = |batch: usize| -> Shape { all[batch].requirements.shape() };
        let plain = |batch: usize| Requirements {
            priority: None,
            retries: None,
            ..all[batch].requirements.clone()
        };
        // Without a `time`, how long its fellows took decides whether a task fits a pilot.
        let is_like = |a: usize, b: usize| plain(a) == plain(b) && plain(a).time.is_some();
        // The same decides whether one that outruns its `time` may use room that is kept.
        let keeps_time = |it: usize| Some(*all[it].duration.end()) <= all[it].requirements.time;
        let is_better = |better: usize, other: usize| {
            all[better].requirements.priority() < all[other].requirements.priority()
                && (0..all.len()).all(|it| {
                    shape(it) != shape(better)
                        || (is_like(it, other) && all[it].files.is_none() && keeps_time(it))
                })
        };
        let betters = |batch| (0..all.len()).filter(|&better| is_better(better, batch)).collect();
        Precedence {
            batches: store.rows.iter().map(|row| row.batch).collect(),
            betters: (0..all.len()).map(betters).collect(),
            fresh: vec![BTreeSet::new(); all.len()],
        }
    }

    fn batch(&self, task: TaskId) -> usize {
        self.batches[task.0 as usize - 1]
    }

    pub(super) fn core_starts(&mut self) {
        self.fresh.iter_mut().for_each(BTreeSet::clear);
    }

    pub(super) fn tasks_are_ready(&mut self, tasks: &[TaskId]) {
        for &task in tasks {
            let batch = self.batch(task);
            self.fresh[batch].insert(task);
        }
    }

    fn forget(&mut self, task: TaskId) {
        let batch = self.batch(task);
        self.fresh[batch].remove(&task);
    }

    pub(super) fn engine_hears(&mut self, event: &Event) {
        match event {
            Event::Connected(hello) => hello.holding.iter().for_each(|it| self.forget(it.task)),
            Event::CancelTasks(tickets) => tickets.iter().for_each(|it| self.forget(it.task)),
            _ => {}
        }
    }

    pub(super) fn engine_acts(&mut self, action: &Action) -> Check {
        match action {
            Action::Send(_, ToWorker::Run(assignment)) => {
                let task = assignment.attempt.task;
                self.forget(task);
                let waits = |&&better: &&usize| !self.fresh[better].is_empty();
                let better = self.betters[self.batch(task)].iter().find(waits);
                require!(
                    Order,
                    better.is_none(),
                    "task {task} goes before those of batch {better:?}"
                );
            }
            Action::Record(Record::Result(result)) => self.forget(result.task),
            _ => {}
        }
        Ok(())
    }
}
