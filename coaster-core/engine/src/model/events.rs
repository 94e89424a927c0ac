//! The engine's whole interface: what it is told, and what it asks for.

use std::time::Duration;

use coaster_protocol::files::Entry;
use coaster_protocol::{FromWorker, Hello, PilotId, TaskId, ToWorker, Variables, WorkerId};

use super::jobs::{JobRef, Listing, Order, Poll, Refusal, Trace};
use super::problem::Problem;
use super::records::{Ending, Past, Record};
use super::site::{Site, SiteCapacity};
use super::status::Tally;
use super::task::{Priority, QueueKey, Requirements, Task, Ticket, Turn};

/// One bit each in a task's set of sites.
pub const MAX_SITES: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct Config {
    /// Begins every job's name, and no other run's.
    pub job_prefix: String,
    pub sites: Vec<Site>,
    /// Tasks at once, over all sites.
    pub max_running: Option<u32>,
    pub max_failures: Option<u64>,
    /// The least time between two starts.
    pub start_delay: Option<Duration>,
    /// This core's and the earlier ones', which pilots may inherit.
    pub env: Variables,
}

/// A site's position in the run's list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SiteId(pub usize);

#[derive(Debug)]
pub enum Event {
    /// What earlier cores left. It comes before anything else.
    Inherited(Past),
    /// So many more tasks are in the store, behind those that this queue has.
    Added {
        queue: QueueKey,
        priority: Priority,
        count: u64,
    },
    /// So many tasks now wait in the store for others. It follows all else that the change led to.
    Held(u64),
    /// The store has cancelled so many of those.
    Dropped(u64),
    /// These results are void, since their tasks are to run again.
    Forgotten(Tally),
    /// Answers [`Action::Foresee`]: how many tasks of each kind would be ready.
    Foreseen(Vec<(Requirements, u64)>),
    /// No more tasks will come.
    InputClosed,
    /// Answers [`Action::Load`].
    Loaded {
        queue: QueueKey,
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
    /// The user has changed its keys, and it has been asked again.
    Reconfigured(SiteId, Box<(Site, SiteCapacity)>),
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
    CancelTasks(Vec<Ticket>),
    /// Finish what is running, start nothing more, and end.
    Drain(Problem),
    /// End now.
    End(Ending),
    /// End now, and leave pilots and running tasks to a successor.
    Leave(Problem),
}

#[derive(Debug)]
pub enum Action {
    Send(WorkerId, ToWorker),
    /// Close the connection, after what was sent.
    Hangup(WorkerId),
    /// Tell the worker what the task's inputs are.
    ListInputs(Copying),
    /// Fetch these outputs, and put them in place.
    Deliver(Copying, Vec<Entry>),
    /// Read the next unfinished tasks of a queue, in order of position.
    Load {
        queue: QueueKey,
        after: Turn,
        limit: usize,
    },
    /// Read those of a worker's tasks that have no result.
    Find(WorkerId, Vec<TaskId>),
    /// Say what would be ready if these tasks succeeded, and then any few that follow them and
    /// take no longer than this.
    Foresee(Vec<TaskId>, Duration),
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
