//! What would be ready if some tasks succeeded. It is tried out, and undone.

use std::time::Duration;

use coaster_engine::State;
use coaster_engine::problem::Result;
use coaster_engine::task::{Requirements, Turn};
use coaster_protocol::TaskId;

use crate::store::Store;

/// So many short stages are looked through, of so many tasks each.
const STAGES: usize = 8;
const NARROW: u64 = 16;

impl Store {
    pub(crate) fn foresee(
        &mut self,
        ending: Vec<TaskId>,
        horizon: Duration,
    ) -> Result<Vec<(Requirements, u64)>> {
        self.tentatively(|store| store.pretend(ending, horizon), |_| false)
    }

    fn pretend(
        &mut self,
        mut ending: Vec<TaskId>,
        mut horizon: Duration,
    ) -> Result<Vec<(Requirements, u64)>> {
        let mut coming = Vec::new();
        self.graph.news.ready.clear();
        for _ in 0..STAGES {
            let before = Turn(self.graph.turns);
            for TaskId(task) in self.unfinished(&ending)? {
                self.write(
                    "INSERT INTO results (task, state, attempts) VALUES (?, 'done', 0)",
                    [task],
                )?;
                self.graph.note_end(task, State::Done);
            }
            self.propagate()?;
            let ready = std::mem::take(&mut self.graph.news.ready);
            coming.extend(
                ready
                    .iter()
                    .map(|(&queue, &count)| (self.cache.shape(queue).requirements(), count)),
            );
            if !(1..=NARROW).contains(&ready.values().sum()) {
                break;
            }
            let mut stage = self.load_all(before)?;
            stage.retain(|task| task.requirements.time.is_some_and(|time| time <= horizon));
            horizon -=
                stage.iter().filter_map(|task| task.requirements.time).max().unwrap_or_default();
            ending = stage.iter().map(|task| task.id).collect();
        }
        Ok(coming)
    }
}
