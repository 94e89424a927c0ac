//! The limits on a run's tasks. They are checked before anything is stored.

use coaster_engine::problem::{Problem, Result};
use coaster_engine::task::{Requirements, Shape};
use rustc_hash::FxHashSet;

use super::{MAX_SHAPES, MAX_TASKS, NewTask, too_many};

/// What some tasks would add to a run.
#[derive(Default)]
pub struct Bulk {
    pub(crate) tasks: u64,
    pub(crate) shapes: FxHashSet<Shape>,
}

impl Bulk {
    /// Fails once no run could take them.
    pub fn add(&mut self, tasks: &[NewTask], defaults: &Requirements) -> Result<()> {
        self.tasks += tasks.len() as u64;
        let firsts = tasks.chunk_by(|a, b| a.requirements == b.requirements).map(|alike| &alike[0]);
        self.shapes.extend(firsts.map(|task| task.requirements.or(defaults).shape()));
        check_limits(self.tasks, self.shapes.len())
    }
}

pub(crate) fn check_limits(tasks: u64, shapes: usize) -> Result<()> {
    if tasks > MAX_TASKS.into() {
        return Err(too_many());
    }
    if shapes > MAX_SHAPES {
        return Err(Problem::new(format!(
            "unfinished tasks would have more than {MAX_SHAPES} combinations of cores, memory, gpus, time and sites, with priority, ranks and nodes"
        ))
        .remedy("round their requests to fewer values"));
    }
    Ok(())
}
