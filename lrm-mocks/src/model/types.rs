//! What the model is told, and what it tells.

use std::sync::Arc;
use std::time::Duration;

/// Time since the cluster started.
pub type Time = Duration;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeSpec {
    pub name: String,
    pub cores: u32,
    pub memory_mb: u64,
    pub gpus: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Queue {
    pub name: String,
    pub max_time: Option<Duration>,
    pub default_time: Option<Duration>,
    pub max_nodes: Option<u32>,
    pub min_nodes: Option<u32>,
    pub max_cores: Option<u32>,
    /// The cores of all the jobs that run in this queue.
    pub max_running_cores: Option<u32>,
    /// Unfinished jobs in this queue.
    pub max_jobs: Option<u32>,
    /// Every job gets whole nodes.
    pub exclusive: bool,
    /// Refuses jobs.
    pub closed: bool,
    /// Takes jobs and starts none.
    pub stopped: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    /// Jobs are placed at multiples of this; zero means at once.
    pub cycle: Duration,
    /// The least time in the queue.
    pub queue_wait: Duration,
    /// From placement to the start of the script.
    pub boot: Duration,
    /// From `Event::Stop` to `Event::Kill`.
    pub grace: Duration,
    /// Prefer the least loaded node to the first that fits.
    pub spread: bool,
    /// Unfinished jobs in all queues. The cluster has one user.
    pub max_jobs: Option<u32>,
    pub max_running: Option<u32>,
    pub max_running_cores: Option<u32>,
    /// So many attempts to start a job fail, and are made again later.
    pub rejected_starts: u32,
    /// An array counts once against `max_jobs`, as in Grid Engine.
    pub array_counts_once: bool,
    /// The most elements in an array; zero refuses arrays.
    pub max_array: Option<u32>,
    /// Later elements of an unthrottled array never start.
    pub array_runs_first: Option<u32>,
    pub min_nodes: Option<u32>,
    pub node_multiple: Option<u32>,
    /// Every job is stopped after this, whatever walltime it was promised.
    pub cut_walltime: Option<Duration>,
}

/// `count` equal pieces, none of which is split between nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Chunk {
    pub count: u32,
    pub cores: u32,
    pub memory_mb: u64,
    pub gpus: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Shape {
    /// One share for each piece. With `scatter`, no two are on one node.
    Chunks { chunks: Vec<Chunk>, scatter: bool },
    /// `each.count` slots of `each.cores` cores, unevenly if need be, as one share for each node.
    /// The memory and GPUs of `each` are per node. Nodes are filled in turn, or dealt to with
    /// `round_robin`.
    Slots { each: Chunk, per_slot: PerSlot, nodes: Option<u32>, round_robin: bool },
}

/// What a slot takes beside its cores.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PerSlot {
    pub memory_mb: u64,
    pub gpus: u32,
}

impl Shape {
    /// `count` different nodes with `cores` on each.
    pub fn nodes(count: u32, cores: u32) -> Self {
        Self::Chunks { chunks: vec![Chunk { count, cores, ..Chunk::default() }], scatter: true }
    }

    pub fn chunks(&self) -> &[Chunk] {
        match self {
            Self::Chunks { chunks, .. } => chunks,
            Self::Slots { each, .. } => std::slice::from_ref(each),
        }
    }

    pub fn cores(&self) -> u64 {
        let each = self.chunks().iter().map(|c| u64::from(c.count) * u64::from(c.cores));
        each.fold(0, u64::saturating_add)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Array {
    pub indices: Vec<u32>,
    /// The most elements running at once.
    pub limit: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub queue: String,
    /// Other queues that will do. The job is moved to one that has no obstacle for it.
    pub alternatives: Vec<String>,
    pub shape: Shape,
    /// The nodes that will do; empty for any.
    pub hosts: Vec<usize>,
    /// Nobody else may use the job's nodes.
    pub exclusive: bool,
    /// `None` takes the queue's default, else its limit.
    pub walltime: Option<Duration>,
    pub array: Option<Array>,
    /// Accept the job, but do not start it.
    pub blocked: Option<Obstacle>,
    /// Replaces the policy's.
    pub grace: Option<Duration>,
    /// Raise `Event::Warn` this long after the start.
    pub warn_after: Option<Duration>,
    /// Queue the job again if one of its nodes is lost.
    pub requeue: bool,
    /// Go on without a lost node, unless it is the script's.
    pub survives: bool,
}

impl Request {
    pub fn new(queue: impl Into<String>, shape: Shape) -> Self {
        Self {
            queue: queue.into(),
            alternatives: Vec::new(),
            shape,
            hosts: Vec::new(),
            exclusive: false,
            walltime: None,
            array: None,
            blocked: None,
            grace: None,
            warn_after: None,
            requeue: false,
            survives: false,
        }
    }
}

/// Why a job will not start, however long it waits.
#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    Held,
    QueueStopped,
    QueueTime,
    QueueNodes,
    QueueCores,
    NodeCores,
    NodeMemory,
    NodeGpus,
    ClusterSize,
    /// Its node would not start it. This one passes by itself.
    Rejected,
    /// Nothing is wrong with it: it looks like any job in a busy queue.
    Starved,
    /// The scheduler's own words.
    Other(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    UnknownQueue,
    QueueClosed,
    QueueJobLimit(u32),
    UserJobLimit(u32),
    /// Zero where arrays are off.
    ArrayLimit(u32),
    /// Below `min_nodes`, or no multiple of `node_multiple`.
    NodeCount,
    /// A site's filter, in its own words.
    Site(String),
}

/// A plain job, or one element of an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId {
    pub number: u64,
    pub index: Option<u32>,
}

/// A job's part of one node.
#[derive(Clone, Debug, PartialEq)]
pub struct Share {
    /// An index into `Model::nodes`.
    pub node: usize,
    /// The cores asked for. An exclusive job also keeps others off the rest.
    pub cores: Vec<u32>,
    pub gpus: Vec<u32>,
    pub memory_mb: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Finished,
    Cancelled,
    Walltime,
    NodeLost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Pending,
    Booting,
    Running,
    /// Told to stop; holds its nodes until `Model::finish`.
    Ending(End),
    Done(End),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

impl Exit {
    /// As a shell reports it.
    pub fn code(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Job {
    pub id: JobId,
    /// With the queue's walltime and exclusiveness filled in.
    pub request: Arc<Request>,
    pub state: State,
    pub blocked: Option<Obstacle>,
    /// Empty until placed; kept after the end. The script runs on the first.
    pub shares: Vec<Share>,
    pub submitted: Time,
    pub started: Option<Time>,
    pub ended: Option<Time>,
    pub exit: Option<Exit>,
    pub restarts: u32,
}

impl Job {
    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done(_))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Run the script.
    Start { job: JobId, shares: Vec<Share> },
    /// `Request::warn_after` has passed.
    Warn { job: JobId },
    /// Send the scheduler's first signal, and call `Model::finish` when the processes are gone.
    Stop { job: JobId, why: End },
    /// The grace is over: kill the processes, and call `Model::finish`.
    Kill { job: JobId },
}
