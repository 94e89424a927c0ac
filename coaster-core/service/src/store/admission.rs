//! Whether a run has room for more tasks.

use coaster_engine::problem::Result;
use coaster_engine::task::{QueueKey, Shape};

use super::Store;
use crate::intake::{Bulk, MAX_SHAPES, check_limits};

impl Store {
    pub(crate) fn admit(&mut self, bulk: &Bulk) -> Result<()> {
        // Finding the shapes that have no task left takes a scan, so it waits until it matters.
        if self.shapes_with(bulk) > MAX_SHAPES {
            let select = "SELECT DISTINCT shape FROM tasks
                WHERE NOT EXISTS (SELECT 1 FROM results WHERE task = id)";
            self.cache.shapes_in_use =
                self.all(select, |row| Ok(QueueKey(row.get(0)?)))?.into_iter().collect();
        }
        check_limits(self.tally.total() + bulk.tasks, self.shapes_with(bulk))
    }

    fn shapes_with(&self, bulk: &Bulk) -> usize {
        let in_use = &self.cache.shapes_in_use;
        let is_new =
            |shape: &&Shape| self.cache.shapes.get(shape).is_none_or(|id| !in_use.contains(id));
        in_use.len() + bulk.shapes.iter().filter(is_new).count()
    }
}
