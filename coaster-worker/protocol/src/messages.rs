//! What the core and a worker say to each other.
//!
//! A worker's [`Report`]s are numbered by their order. It keeps each until the core acknowledges
//! it and sends the rest again after a reconnection, so the core must tolerate repeats.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::files::{self, Entry, Transfer};
use crate::shepherd::Bundle;

/// Raised with every change to the messages. Both ends state it before anything else.
pub const VERSION: u32 = 8;

/// How long a worker with tasks in hand may sit on results, to send them together.
pub const LINGER: Duration = Duration::from_millis(20);

/// How often the core pings.
pub const HEARTBEAT: Duration = Duration::from_secs(5);

/// After this much silence, either end gives the connection up.
pub const SILENCE: Duration = Duration::from_secs(60);

/// The same for a worker behind a relay, which then has the rest to reach the core another way.
pub const RELAY_SILENCE: Duration = Duration::from_secs(30);

/// The time between TERM and KILL.
pub const KILL_GRACE: Duration = Duration::from_secs(5);

/// The longest text that a call may return.
pub const MAX_VALUE: u64 = 128 << 20;

/// Begins the last line of a pilot's log, since a scheduler may deliver a job's own output too late to
/// help. `CODE after SECONDS s` follows.
pub const EXIT_MARKER: &str = "coaster: pilot exited with code ";

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

ids! {
    /// Counts from 1, in input order.
    TaskId(u32);
    /// Counts from 1, across all sites.
    PilotId(u32);
    /// Chosen at random by the worker, which keeps it across reconnections.
    WorkerId(i64);
    /// A worker's tasks that have the same one share a GPU. The worker chooses which.
    GpuLabel(u32);
}

/// One start of one task. Numbers count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AttemptId {
    pub task: TaskId,
    pub number: u32,
}

/// What a task takes, or what a node has. A task takes one slot, whatever its cores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Size {
    pub slots: u32,
    pub cores: u32,
    pub memory: u64,
    pub gpus: u32,
}

impl Size {
    pub fn fits(self, room: Size) -> bool {
        self.slots <= room.slots
            && self.cores <= room.cores
            && self.memory <= room.memory
            && self.gpus <= room.gpus
    }

    /// How many of these fit into `room` at once.
    pub fn count_in(self, room: Size) -> u32 {
        let by_memory = room.memory.checked_div(self.memory).and_then(|n| u32::try_from(n).ok());
        [room.cores.checked_div(self.cores), by_memory, room.gpus.checked_div(self.gpus)]
            .into_iter()
            .flatten()
            .fold(room.slots, u32::min)
    }

    #[must_use]
    pub fn plus(self, other: Size) -> Size {
        Size {
            slots: self.slots + other.slots,
            cores: self.cores + other.cores,
            memory: self.memory.saturating_add(other.memory),
            gpus: self.gpus + other.gpus,
        }
    }

    /// Stops at zero in each dimension.
    #[must_use]
    pub fn minus(self, other: Size) -> Size {
        Size {
            slots: self.slots.saturating_sub(other.slots),
            cores: self.cores.saturating_sub(other.cores),
            memory: self.memory.saturating_sub(other.memory),
            gpus: self.gpus.saturating_sub(other.gpus),
        }
    }
}

/// Bytes rather than text, since file names need not be UTF-8.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    Shell(BString),
    Argv(Vec<BString>),
}

pub type Variables = Vec<(BString, BString)>;

/// What a worker needs, beside its own variables, to make a task's environment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SiteEnv {
    /// The site's `env`.
    pub site: Variables,
    /// Those of all the run's cores, which a pilot may have inherited and submitters need not share.
    pub core: Variables,
    pub job: Job,
    pub is_oversubscribed: bool,
    /// The site's `pin`.
    pub pins: bool,
    /// The site's `mpi`.
    pub mpi: Option<String>,
}

/// Whose job a worker runs in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Job {
    /// Nobody's that we know of: it shares the user's own machine.
    #[default]
    None,
    /// One that the user started, so its array and its directory are the user's too.
    Users,
    Pilot,
}

/// What all tasks of one submission share.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Context {
    /// Empty for wherever the worker started.
    pub directory: BString,
    pub env: Variables,
    /// Absent for the worker's own.
    pub umask: Option<u32>,
}

/// What one task runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    pub command: Command,
    /// Relative to the context's directory.
    pub cwd: Option<BString>,
    pub env: Variables,
    pub files: Option<Box<Files>>,
    pub streams: Option<Box<Streams>>,
    /// With one, a [shepherd](crate::shepherd) runs, and the command is only for show.
    pub bundle: Option<Arc<Bundle>>,
    /// With one, the command is an interpreter, which is handed this and stays for further calls.
    pub call: Option<Box<str>>,
}

impl Program {
    pub fn new(command: Command) -> Program {
        let (cwd, env, files, streams, bundle, call) = Default::default();
        Program { command, cwd, env, files, streams, bundle, call }
    }
}

/// Files on the node, relative to the task's directory, in place of /dev/null and capture.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Streams {
    pub stdin: Option<BString>,
    pub stdout: Option<BString>,
    pub stderr: Option<BString>,
}

impl Streams {
    /// Those for stdout and stderr.
    pub fn sinks(&self) -> impl Iterator<Item = &BString> + Clone {
        self.stdout.iter().chain(&self.stderr)
    }

    /// Any number of tasks can share one, and it holds nobody's work.
    pub fn is_device(path: &[u8]) -> bool {
        path.starts_with(b"/dev/")
    }
}

/// What a task declares that it reads and writes, within its directory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Files {
    pub inputs: Vec<BString>,
    pub outputs: Vec<BString>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub attempt: AttemptId,
    /// What it takes of this worker. A shared GPU is not counted.
    pub size: Size,
    pub layout: Option<Layout>,
    pub timeout: Option<Duration>,
    pub memory_limit: Option<u64>,
    /// If it waits this long for room while cores idle, it is given back, with those behind it.
    pub patience: Option<Duration>,
    pub program: Arc<Program>,
}

impl Assignment {
    pub fn world(&self) -> Option<&World> {
        self.layout.as_ref()?.world()
    }
}

/// What the core has settled of an attempt's place, beyond its size. The worker gives it back in
/// its hello, so that a later core knows it too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layout {
    SharedGpu(GpuLabel),
    World(Arc<World>),
}

impl Layout {
    pub fn shared_gpu(&self) -> Option<GpuLabel> {
        if let Layout::SharedGpu(label) = self { Some(*label) } else { None }
    }

    pub fn world(&self) -> Option<&World> {
        if let Layout::World(world) = self { Some(world) } else { None }
    }
}

/// The ranks of an MPI task.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct World {
    pub cores_per_rank: u32,
    /// The first runs the command. On the others, the core only keeps the room free.
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub worker: WorkerId,
    pub node: String,
    pub ranks: u32,
    /// Of all its ranks together. If they want GPUs, they have all of the worker's.
    pub size: Size,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToWorker {
    /// The worker never runs more than `capacity` at once; further tasks wait their turn.
    Welcome {
        capacity: Size,
        env: Arc<SiteEnv>,
        /// Present where declared files are copied.
        cache_size: Option<u64>,
        /// How long a task's other processes may outlast its first.
        background_timeout: Duration,
    },
    /// In place of a welcome: hang up, and come again that way.
    Redirect(Redirect),
    /// Applies to the assignments that follow.
    Context(Arc<Context>),
    Run(Assignment),
    /// Follows the assignment of a task whose files are copied.
    Inputs(AttemptId, files::Result<Vec<Entry>>),
    Transfer(Transfer),
    /// Asks for these tasks back, where they have not started.
    Recall(Vec<TaskId>),
    Kill(TaskId),
    /// For the task's shepherd, if it has one that runs.
    Notify(TaskId, BString),
    /// An MPI attempt that this first member ran is over, so any rank of it on the node is a stray.
    EndRanks(WorkerId, AttemptId),
    /// This many reports, counted from the worker's start, are on disk.
    Ack(u64),
    Ping,
    /// Asks how these running tasks are doing.
    Examine(Vec<TaskId>),
    /// Leave, as at the pilot's end.
    Dismiss,
}

/// A worker's first message on each connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub worker: WorkerId,
    pub pilot: Option<PilotId>,
    /// For a worker that was started by hand.
    pub site: Option<String>,
    pub node: String,
    /// The name is the scheduler's, and so no other node's.
    pub is_node_named: bool,
    /// Its node sees none of the run's files, so each task needs copies and a directory of its own.
    pub is_apart: bool,
    pub grant: Grant,
    /// A duration, so that the two clocks need not agree.
    pub time_left: Option<Duration>,
    /// Running, or finished and not yet acknowledged.
    pub holding: Vec<AttemptId>,
    /// Of those that run.
    pub layouts: Vec<(AttemptId, Layout)>,
    /// How many reports precede the first one on this connection.
    pub acknowledged: u64,
    pub route: Route,
    /// Counts its hellos, since a relay that hung may pass an old one on after a newer.
    pub number: u32,
}

/// Where a core or a relay listens.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub host: String,
    pub port: u16,
    /// How other hosts may reach it. Empty if it listens on loopback only.
    pub addresses: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Redirect {
    /// Through a relay that the worker opens.
    Host {
        cache_size: u64,
    },
    Join(Address),
    /// Directly, since the relay that it waited for did not open.
    Direct,
}

/// How a worker has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Route {
    /// Directly, and it would go to a relay.
    Open,
    /// Directly, since its relay has failed it.
    Direct,
    Relayed,
    /// Through its own relay.
    Hosting(Address),
}

impl Route {
    pub fn is_relayed(&self) -> bool {
        matches!(self, Route::Relayed | Route::Hosting(_))
    }
}

/// What the launcher said this node has been given, and what the worker sees for itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub cores: Option<u32>,
    pub memory: Option<u64>,
    pub gpus: Option<u32>,
    /// On all the pilot's nodes together.
    pub pilot_cores: Option<u32>,
    /// Named as the job's own, as in `CUDA_VISIBLE_DEVICES`.
    pub visible_gpus: Option<u32>,
    pub affinity: u32,
    pub machine_cores: u32,
    pub machine_memory: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromWorker {
    Report(Report),
    /// Answers a recall: these tasks will not start here.
    Returned(Vec<TaskId>),
    Pong,
    /// Answers [`ToWorker::Examine`].
    Vitals(Vec<Vitals>),
    Transfer(Transfer),
    /// The pilot is ending. Running tasks come back as cut off, and no other starts.
    Leaving,
}

/// Of a running task's processes on its first node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vitals {
    pub task: TaskId,
    /// Just now. A busy core is 100.
    pub cpu_percent: u32,
    pub memory: u64,
    /// Since it last printed, if it has.
    pub silence: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    Output(Chunk),
    /// Follows all of the attempt's output.
    Finished(AttemptId, Outcome),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
    /// What a call returned.
    Value,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    pub attempt: AttemptId,
    pub stream: Stream,
    /// Where in the stream these bytes begin.
    pub position: u64,
    pub bytes: BString,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// Absent if no process started.
    pub exit: Option<Exit>,
    /// Why the exit does not tell the whole story.
    pub trouble: Option<Trouble>,
    /// What the user should know, although it fails nothing.
    pub warning: Option<String>,
    /// Since the Unix epoch, by the node's clock.
    pub started: Duration,
    pub wall: Duration,
    pub cpu: Duration,
    pub max_rss: u64,
    pub has_output: bool,
    /// They can be fetched until this report is acknowledged.
    pub outputs: Vec<Entry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trouble {
    TimedOut,
    OutOfMemory(Killer),
    Killed,
    /// The pilot ended under it.
    CutOff,
    /// Its inputs did not fit the node's disk.
    NoRoom(String),
    Other(String),
    /// Its shepherd wants it run again.
    Requeued,
}

/// What ended a task for the memory that it used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Killer {
    /// Its own `memory_limit`.
    Limit(u64),
    /// The worker, since the tasks together neared what it was granted, and this took the most.
    Worker { granted: u64 },
    /// The kernel, or the scheduler through it.
    System,
}

impl Outcome {
    pub fn succeeded(&self) -> bool {
        self.exit == Some(Exit::Code(0)) && self.trouble.is_none()
    }
}
