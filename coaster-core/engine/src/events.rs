//! The engine's whole interface: what it is told, and what it asks for.

use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::files::Entry;
use coaster_protocol::{
    AttemptId, Chunk, Context, FromWorker, Hello, Outcome, PilotId, Program, Size, TaskId,
    ToWorker, WorkerId,
};
use serde::{Deserialize, Serialize};

use crate::problem::Problem;
use crate::site::SiteCapacity;
use crate::task::{Requirements, ShapeId};
use crate::units::Time;

/// A site's position in the run's list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SiteId(pub usize);

#[derive(Debug)]
pub enum Event {
    /// What earlier cores left. It comes before anything else.
    Inherited(Past),
    /// So many more tasks of this shape are in the store.
    Added {
        shape: ShapeId,
        count: u64,
    },
    /// No more tasks will come.
    InputClosed,
    /// Answers [`Action::Load`].
    Loaded {
        shape: ShapeId,
        tasks: Vec<Task>,
    },
    /// Answers [`Action::Find`].
    Found(WorkerId, Vec<Task>),
    /// Everything recorded before this mark's [`Action::Commit`] is on disk.
    Committed(u64),
    /// Nothing more will reach the disk.
    StoreFailed(Problem),
    /// The scheduler has been asked what the site offers.
    Surveyed(SiteId, Result<Box<SiteCapacity>, Problem>),
    Submitted(PilotId, Result<String, Refusal>),
    Polled(SiteId, Result<Vec<Listing>, String>),
    Inspected(SiteId, Vec<Trace>),
    /// A cancel call has returned, and claims success or not. Only a poll tells for sure.
    CancelReturned(SiteId, bool),
    Connected(Hello),
    Received(WorkerId, FromWorker),
    Disconnected(WorkerId),
    /// Answers [`Action::Deliver`].
    Delivered(WorkerId, TaskId, Result<(), String>),
    /// A remote site cannot be reached, and why.
    LinkDown(SiteId, Problem),
    LinkUp(SiteId),
    /// The user cancels these unfinished tasks.
    CancelTasks(Vec<(TaskId, ShapeId)>),
    /// Finish what is running, start nothing more, and end.
    Drain(Problem),
    /// End now.
    End(Ending),
    /// End now, and leave pilots and running tasks to a successor.
    Leave(Problem),
}

#[derive(Clone, Debug, Default)]
pub struct Past {
    /// Only its finished tasks count. The others come as [`Event::Added`].
    pub tally: super::Tally,
    pub pilots: Vec<PilotRecord>,
    pub workers: Vec<WorkerRecord>,
    /// The latest of each unfinished task, if its history does not show it.
    pub starts: Vec<(WorkerId, AttemptId)>,
}

#[derive(Debug)]
pub enum Action {
    Send(WorkerId, ToWorker),
    /// Close the connection, after what was sent.
    Hangup(WorkerId),
    /// Tell the worker what the task's inputs are.
    Offer(Copying),
    /// Fetch these outputs, and put them in place.
    Deliver(Copying, Vec<Entry>),
    /// Read the next unfinished tasks of a shape.
    Load {
        shape: ShapeId,
        after: TaskId,
        limit: usize,
    },
    /// Read those of a worker's tasks that have no result.
    Find(WorkerId, Vec<TaskId>),
    Record(Record),
    /// Answer with [`Event::Committed`]. Unless urgent, it may wait to share a disk sync.
    Commit {
        mark: u64,
        is_urgent: bool,
    },
    Submit(SiteId, Order),
    Poll(SiteId, Poll),
    /// Read what these pilots wrote into the run directory.
    Inspect(SiteId, Vec<PilotId>),
    Cancel(SiteId, Vec<JobRef>),
    Tell(String),
    Warn(String),
    /// The engine's last action.
    Exit(Ending),
}

/// A task whose files are copied, and where it runs.
#[derive(Debug)]
pub struct Copying {
    pub site: SiteId,
    pub worker: WorkerId,
    pub task: Task,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    /// Every task has a result.
    Complete,
    /// The run could not go on.
    Stopped(Problem),
    /// The same, and its pilots wait for a successor.
    Left(Problem),
    Interrupted,
    Cancelled,
}

#[derive(Clone, Debug)]
pub struct Task {
    pub id: TaskId,
    pub shape: ShapeId,
    pub wants: Arc<Requirements>,
    pub program: Arc<Program>,
    pub context: Arc<Context>,
    pub history: History,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct History {
    pub attempts: u32,
    /// Attempts that spent a retry.
    pub failures: u32,
    /// Attempts whose worker died under them.
    pub losses: u32,
}

/// One call to the scheduler: a job, or an array of like jobs with consecutive pilot ids.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    /// Unique, so that an unclear submission can be looked up.
    pub name: String,
    pub first: PilotId,
    pub count: u32,
    pub nodes: u32,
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

#[derive(Debug)]
pub enum Record {
    Output(WorkerId, Chunk),
    Result(TaskResult),
    /// So that its number is not used again, should the core and the worker both die.
    Started(WorkerId, AttemptId),
    /// An attempt ended, and the task will have another.
    Requeued(TaskId, History),
    Worker(WorkerRecord),
    Pilot(PilotRecord),
    Ending(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Queued,
    Running,
    Done,
    Failed,
    Cancelled,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            State::Queued => "queued",
            State::Running => "running",
            State::Done => "done",
            State::Failed => "failed",
            State::Cancelled => "cancelled",
        }
    }
}

#[derive(Debug)]
pub struct TaskResult {
    pub task: TaskId,
    pub state: State,
    pub error: Option<String>,
    pub attempts: u32,
    /// The last attempt, if it ended on a worker.
    pub last: Option<(WorkerId, Outcome)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerRecord {
    pub id: WorkerId,
    pub site: String,
    pub pilot: Option<PilotId>,
    pub node: String,
    pub capacity: Size,
    pub joined: Time,
    pub left: Option<Time>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PilotRecord {
    pub id: PilotId,
    pub site: String,
    /// The first pilot of its order.
    pub first: PilotId,
    /// Its index, if the order is an array.
    pub element: Option<u32>,
    pub job: Option<String>,
    pub nodes: u32,
    pub walltime: Option<Duration>,
    pub ordered: Time,
    pub submitted: Option<Time>,
    pub started: Option<Time>,
    pub ended: Option<Time>,
}
