//! The limits on a run's tasks. They are checked before anything is stored.

use coaster_engine::problem::{Problem, Result};
use coaster_engine::task::{QueueKey, Requirements, Shape};
use rustc_hash::FxHashSet;

use super::Store;
use crate::intake::{MAX_SHAPES, MAX_TASKS, NewTask};

/// What some tasks would add to a run.
#[derive(Default)]
pub struct Bulk {
    tasks: u64,
    shapes: FxHashSet<Shape>,
}

impl Bulk {
    /// Fails once no run could take them.
    pub fn add(&mut self, tasks: &[NewTask], defaults: &Requirements) -> Result<()> {
        self.tasks += tasks.len() as u64;
        let firsts = tasks.chunk_by(|a, b| a.wants == b.wants).map(|alike| &alike[0]);
        self.shapes.extend(firsts.map(|task| task.wants.or(defaults).shape()));
        check(self.tasks, self.shapes.len())
    }
}

fn check(tasks: u64, shapes: usize) -> Result<()> {
    if tasks > MAX_TASKS.into() {
        return Err(crate::intake::too_many());
    }
    if shapes > MAX_SHAPES {
        return Err(Problem::new(format!(
            "unfinished tasks would have more than {MAX_SHAPES} combinations of cores, memory, gpus, time and sites"
        ))
        .remedy("round their requests to fewer values"));
    }
    Ok(())
}

impl Store {
    pub fn admit(&mut self, bulk: &Bulk) -> Result<()> {
        // Finding the shapes that have no task left takes a scan, so it waits until it matters.
        if self.shapes_with(bulk) > MAX_SHAPES {
            let select = "SELECT DISTINCT shape FROM tasks
                WHERE NOT EXISTS (SELECT 1 FROM results WHERE task = id)";
            self.cache.shapes_in_use =
                self.all(select, |row| Ok(QueueKey(row.get(0)?)))?.into_iter().collect();
        }
        check(self.tally.total() + bulk.tasks, self.shapes_with(bulk))
    }

    fn shapes_with(&self, bulk: &Bulk) -> usize {
        let in_use = &self.cache.shapes_in_use;
        let is_new =
            |shape: &&Shape| self.cache.shapes.get(shape).is_none_or(|id| !in_use.contains(id));
        in_use.len() + bulk.shapes.iter().filter(is_new).count()
    }
}
