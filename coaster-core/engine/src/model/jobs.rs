//! What the engine asks of a scheduler, and what it hears back.

use std::time::Duration;

use coaster_protocol::PilotId;
use serde::{Deserialize, Serialize};

use super::problem::Problem;

/// One call to the scheduler: a job, or an array of like jobs with consecutive pilot ids.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    /// Unique, so that an unclear submission can be looked up.
    pub name: String,
    pub first: PilotId,
    pub count: u32,
    pub nodes: u32,
    /// On each node, if fewer than the site's pilots have otherwise.
    pub cores: Option<u32>,
    pub walltime: Option<Duration>,
    /// For each node, where the tasks need more than the site gives unasked.
    pub memory: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Poll {
    /// The jobs that are known to be ours.
    pub jobs: Vec<String>,
    /// Others must be listed too, since one is to be found by its name.
    pub wants_names: bool,
    /// Begins the names of the run's jobs.
    pub prefix: String,
}

/// A whole job or array, or one element, counted from 1.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobRef {
    pub job: String,
    pub element: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub kind: RefusalKind,
    pub problem: Problem,
}

impl Refusal {
    /// For a doubtful one. A scheduler's no gets a remedy; silence, or a yes with no id, has none.
    pub(crate) fn may_hide_a_job(&self) -> bool {
        self.problem.remedy.is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RefusalKind {
    /// The user has too many jobs.
    Limit,
    /// The queue takes no jobs, as during a maintenance.
    Closed,
    /// The request is wrong, and no job was made.
    Permanent,
    /// The scheduler is down or slow. The job may exist.
    Outage,
    /// Words that we do not know. The job may exist.
    Unclear,
}

/// One row of the scheduler's queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    pub id: JobRef,
    pub name: String,
    pub state: JobState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum JobState {
    /// With the scheduler's reason, if it gives one. States that we do not know come here too.
    Waiting(String),
    /// It will never start.
    Stuck(Problem),
    /// It waits, and if this reason stands for a while it will never start.
    Doubtful(String, Problem),
    Running,
    /// It was held, or evicted, and stays in the queue. Another pilot may fare better.
    Halted(Problem),
    /// On its way out.
    Ending,
    Ended,
}

/// What a pilot's script left in the run directory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    pub pilot: PilotId,
    pub exit_code: Option<i32>,
    pub ran: Option<Duration>,
    /// The end of its stderr.
    pub log: String,
}
