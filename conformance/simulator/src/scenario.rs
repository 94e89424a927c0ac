//! What is simulated, and what comes of it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use coaster_engine::problem::Result;
use coaster_engine::site::{Bounds, Facts, Limits, Memory, Site, SiteCapacity};
use coaster_engine::task::Requirements;
use coaster_engine::{Action, Ending, Tally};
use lrm_mocks::Profile;

use crate::agenda::START;

#[derive(Clone, Debug, Default)]
pub struct Scenario {
    pub seed: u64,
    pub places: Vec<Place>,
    pub batches: Vec<Batch>,
    /// Tasks take their turns in random order, not in that of their ids.
    pub is_shuffled: bool,
    pub max_running: Option<u32>,
    /// Each with its time since the start.
    pub faults: Vec<(Duration, Fault)>,
    /// How many seconds each core's clock is ahead, from the first core on.
    pub core_clocks: Vec<i64>,
    /// Only a run that never ends is an error, and [`Outcome::fill`] is not measured.
    pub is_forecast: bool,
    /// Prints all that the engine is told and does.
    pub is_traced: bool,
    /// Changes what the engine does, to show that a checker notices.
    pub tamper: Option<fn(Action) -> Vec<Action>>,
}

/// What befalls a run. Where the core ends, it is resumed so much later.
#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// The core gets SIGKILL.
    Crash(Duration),
    /// It gets SIGTERM.
    Terminate(Duration),
    /// Its store can write no more.
    FullDisk(Duration),
    Drain(Duration),
    CancelRun,
    /// The user gives this site another account, and so its waiting pilots are submitted anew.
    NewAccount(usize),
    /// By their ids.
    CancelTasks(RangeInclusive<u32>),
    /// For so long, one worker's link carries nothing. Its messages come late, or never.
    Partition(Duration),
    /// One worker's link breaks, with what was on its way.
    Reset,
    /// For so long, the link to this remote site is down.
    LinkDown(usize, Duration),
}

/// Tasks that ask for the same.
#[derive(Clone, Debug)]
pub struct Batch {
    pub count: u32,
    pub requirements: Requirements,
    pub duration: RangeInclusive<Duration>,
    /// The chance that an attempt fails.
    pub failure: f64,
    pub files: Option<FileUse>,
    pub after: Option<After>,
}

/// What a batch's tasks wait for.
#[derive(Clone, Copy, Debug)]
pub struct After {
    /// An earlier one.
    pub batch: usize,
    /// Each waits for one of its tasks, in turn, and not for all.
    pub is_paired: bool,
    pub must_succeed: bool,
}

/// For tasks that declare an input and an output.
#[derive(Clone, Copy, Debug, Default)]
pub struct FileUse {
    /// Each way, at most, on a site that copies them.
    pub copy_time: Duration,
    /// The chances that one cannot be read, and that one cannot be put in place.
    pub input_failure: f64,
    pub output_failure: f64,
}

impl Batch {
    pub fn new(count: u32, duration: Duration) -> Batch {
        Batch {
            count,
            requirements: Requirements::default(),
            duration: duration..=duration,
            failure: 0.0,
            files: None,
            after: None,
        }
    }
}

/// A site, and the cluster behind it.
#[derive(Clone, Debug)]
pub struct Place {
    pub site: Site,
    /// Gives the nodes, the first queue, the limits and the delays.
    pub profile: Profile,
    /// One way, at most. A message takes at least half of it.
    pub latency: Duration,
    /// Each job waits up to this much longer than the profile says.
    pub queue_jitter: Duration,
    /// For each core of a job that asks for none.
    pub default_memory: Option<u64>,
    pub defects: Defects,
}

/// What is wrong with a cluster.
#[derive(Clone, Debug, Default)]
pub struct Defects {
    pub refuses_all: bool,
    /// So many nodes take the queue's jobs, and are missing from its listing.
    pub unlisted_nodes: u32,
    /// The chances that a pilot dies before it connects, and that a submission fails yet exists.
    pub bad_start: f64,
    pub unclear_submission: f64,
    /// Each node's grant is this many cores below the request.
    pub short_grant: u32,
    /// No node's grant is above this, whatever was asked.
    pub memory_cap: Option<u64>,
    /// `setup` takes this long, of the pilot's time.
    pub slow_setup: Duration,
    /// Jobs are killed with no signal that a worker could act on.
    pub kills_unannounced: bool,
    /// Since the start.
    pub outages: Vec<RangeInclusive<Duration>>,
    pub node_losses: Vec<Duration>,
    /// The nodes whose disks hold no task's inputs.
    pub full_disks: Vec<usize>,
    /// How many seconds each node's clock is ahead.
    pub node_clocks: Vec<i64>,
}

impl Place {
    pub fn new(site: Site, profile: Profile) -> Place {
        Place {
            site,
            profile,
            latency: Duration::from_millis(1),
            queue_jitter: Duration::ZERO,
            default_memory: None,
            defects: Defects::default(),
        }
    }

    pub(crate) fn is_down_at(&self, time: Duration) -> bool {
        self.defects.outages.iter().any(|outage| outage.contains(&time.saturating_sub(START)))
    }

    pub fn capacity(&self) -> Result<SiteCapacity> {
        let (nodes, queue) = (&self.profile.nodes, &self.profile.queues[0]);
        self.site.capacity(&Facts {
            sizes: Vec::new(),
            is_one_node_only: false,
            cores: Some(nodes.cores),
            most_cores: Some(nodes.cores),
            memory: Some(nodes.memory_mb << 20),
            default_memory: self.default_memory.map(Memory::PerCore),
            nodes: Some(nodes.count - self.defects.unlisted_nodes),
            limits: Limits {
                time: Bounds::at_most(queue.max_time.map(|span| span.0)),
                nodes: Bounds::at_most(queue.max_nodes.into_iter().chain([nodes.count]).min()),
                cores: Bounds::at_most(queue.max_cores),
                ..Limits::default()
            },
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    pub ending: Ending,
    /// Until the last result.
    pub duration: Duration,
    pub tasks: Tally,
    /// How many tasks failed with each error.
    pub errors: BTreeMap<String, u32>,
    /// The share of granted core time that ran tasks, while any task was waiting.
    pub fill: f64,
    /// When each batch's first task started, and its last.
    pub starts: Vec<Option<RangeInclusive<Duration>>>,
    pub sites: Vec<SiteOutcome>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SiteOutcome {
    /// When each call was made, since the start.
    pub submissions: Vec<Duration>,
    /// The nodes and the walltime of each pilot that the scheduler accepted.
    pub pilots: Vec<(u32, Duration)>,
    pub pilots_started: u32,
    pub node_seconds: f64,
    pub tasks_started: u64,
}
