//! Which tasks are ready, and in what order.
//!
//! The graph is on disk, so its size costs no memory. Consecutive tasks that wait for the same share
//! a *gate*, and the tasks of one name are waited for as one *cohort*, so m tasks that wait for n
//! cost m + n, and a stage is set free by a few statements. `schema.sql` has the tables.
//!
//! `marks` says what a task is known by, `linking` takes a submission in, `cycles` refuses one that
//! could never end, `ends` follows results through, `turns` hands out places in the queues,
//! `holds` keeps tasks for a client, and `staleness` finds the results that a change has outdated.

mod cycles;
mod ends;
mod foresight;
mod holds;
mod linking;
mod marks;
mod staleness;
#[cfg(test)]
mod tests;
mod turns;

use std::collections::BTreeMap;

use coaster_engine::problem::Result;
use coaster_engine::task::QueueKey;
use coaster_engine::{Event, State, Tally};

use super::Store;

/// The cohort of a wait for one task.
const ONE_TASK: u32 = 0;

/// Rows that are read at a time.
const PAGE: u32 = 4096;

/// What an owner keeps beside the tables. A new owner works it out afresh.
#[derive(Clone, Default)]
pub(super) struct Graph {
    /// A run without them pays nothing for its results.
    has_gates: bool,
    /// How many were given.
    turns: u64,
    /// Unfinished tasks that have none.
    held: u64,
    draft: Option<linking::Draft>,
    /// The first gate of a submission that has not ended.
    first_unlinked: Option<u32>,
    /// Results that have yet to be followed through, and those of them that are not `done`.
    ended: Vec<u32>,
    bad: Vec<u32>,
    news: News,
}

/// What the engine has yet to hear.
#[derive(Clone, Default)]
struct News {
    ready: BTreeMap<QueueKey, u64>,
    dropped: u64,
    forgotten: Tally,
    /// What it believes.
    held: u64,
}

impl Graph {
    pub(super) fn note_end(&mut self, task: u32, state: State) {
        if self.has_gates {
            self.ended.push(task);
            self.bad.extend((state != State::Done).then_some(task));
        }
    }
}

impl Store {
    /// Follows the latest results through, and returns what the engine must hear, all at once.
    pub fn news(&mut self) -> Result<Vec<Event>> {
        self.propagate()?;
        let held = self.graph.held;
        let news = std::mem::replace(&mut self.graph.news, News { held, ..News::default() });
        let mut events = Vec::new();
        events.extend((news.forgotten.total() > 0).then_some(Event::Forgotten(news.forgotten)));
        events.extend((news.dropped > 0).then_some(Event::Dropped(news.dropped)));
        events.extend(news.ready.into_iter().map(|(queue, count)| Event::Added {
            queue,
            priority: self.cache.shape(queue).priority(),
            count,
        }));
        events.extend((news.held != held).then_some(Event::Held(held)));
        Ok(events)
    }

    /// For a new engine: what earlier ones left, and the unfinished tasks.
    pub(crate) fn first_news(&mut self) -> Result<Vec<Event>> {
        let mut events = self.news()?;
        // The past has those.
        events.retain(|event| !matches!(event, Event::Forgotten(_) | Event::Dropped(_)));
        events.insert(0, Event::Inherited(self.past()?));
        Ok(events)
    }

    /// Also before [`Store::restart_graph`] has found out.
    fn stores_gates(&self) -> Result<bool> {
        Ok(self.value::<u32>("SELECT 1 FROM gates", [])?.is_some())
    }

    /// For a new owner: every unfinished task that waits for nothing takes its turn, by id.
    pub(super) fn restart_graph(&mut self) -> Result<()> {
        let has_gates = self.stores_gates()?;
        self.graph = Graph { has_gates, held: self.tally.queued, ..Graph::default() };
        self.write("UPDATE spans SET turn = NULL", [])?;
        self.reassess()
    }

    /// These tasks have lost their results, and take new turns once they wait for nothing.
    pub(super) fn requeue(&mut self, tasks: &[u32], forgotten: Tally) -> Result<()> {
        for run in tasks.chunk_by(|a, b| a + 1 == *b) {
            self.withhold(run[0], run[run.len() - 1])?;
        }
        self.graph.held += forgotten.total();
        for state in [State::Done, State::Failed, State::Cancelled] {
            *self.graph.news.forgotten.of(state) += *{ forgotten }.of(state);
        }
        self.reassess()
    }

    /// Before tasks are placed anew.
    pub(super) fn clear_graph(&mut self) -> Result<()> {
        self.graph = Graph::default();
        let tables = ["spans", "gates", "marks", "cohorts", "waits"];
        Ok(tables
            .iter()
            .try_for_each(|table| self.db.execute_batch(&format!("DELETE FROM {table}")))?)
    }
}
