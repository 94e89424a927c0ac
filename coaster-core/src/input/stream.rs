//! What every way of giving tasks takes, and gives back.

use std::path::Path;

use coaster_engine::problem::Result;
use coaster_service::intake::NewTask;

use super::warnings::Warnings;

/// What the tasks are read for.
pub struct Reading<'a> {
    /// The run's directory, if the user named one.
    pub run: Option<&'a Path>,
    /// Whether tasks from stdin may start before it ends.
    pub may_stream: bool,
    pub warnings: Warnings,
}

pub(super) type Stream<T> = Box<dyn Iterator<Item = Result<T>> + Send>;

pub struct Tasks {
    pub stream: Stream<NewTask>,
    /// With a task's line number, this names its place.
    pub origin: String,
    /// Whether more may come at any time, so that the run must not wait for the end.
    pub is_stdin: bool,
}
