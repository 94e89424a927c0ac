//! What is simulated, and what comes of it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use coaster_engine::problem::Result;
use coaster_engine::site::{Bounds, Facts, Limits, Memory, Site, SiteCapacity};
use coaster_engine::task::Requirements;
use coaster_engine::{Action, Ending, Tally};
use lrm_mocks::Profile;

#[derive(Clone, Debug, Default)]
pub struct Scenario {
    pub seed: u64,
    pub places: Vec<Place>,
    pub batches: Vec<Batch>,
    /// The batches' tasks come in random order, not one batch after another.
    pub is_shuffled: bool,
    pub max_running: Option<u32>,
    /// Each with its time since the start.
    pub upsets: Vec<(Duration, Upset)>,
    /// Only a run that never ends is an error.
    pub is_forecast: bool,
    /// Prints all that the engine is told and does.
    pub is_traced: bool,
    /// Changes what the engine does, to show that a checker notices.
    pub tamper: Option<fn(Action) -> Vec<Action>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Upset {
    /// The core is killed, and resumed so much later.
    Crash(Duration),
    /// For so long, one worker's link carries nothing. Its messages come late, or never.
    Partition(Duration),
    /// One worker's link breaks, with what was on its way.
    Reset,
}

/// Tasks that ask for the same.
#[derive(Clone, Debug)]
pub struct Batch {
    pub count: u32,
    pub wants: Requirements,
    pub duration: RangeInclusive<Duration>,
    /// The chance that an attempt fails.
    pub failure: f64,
}

impl Batch {
    pub fn new(count: u32, duration: Duration) -> Batch {
        Batch { count, wants: Requirements::default(), duration: duration..=duration, failure: 0.0 }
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
    pub faults: Faults,
}

#[derive(Clone, Debug, Default)]
pub struct Faults {
    pub refuses_all: bool,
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
}

impl Place {
    pub fn new(site: Site, profile: Profile) -> Place {
        Place {
            site,
            profile,
            latency: Duration::from_millis(1),
            queue_jitter: Duration::ZERO,
            default_memory: None,
            faults: Faults::default(),
        }
    }

    pub fn offer(&self) -> Result<SiteCapacity> {
        let (nodes, queue) = (&self.profile.nodes, &self.profile.queues[0]);
        self.site.offer(&Facts {
            cores: Some(nodes.cores),
            most_cores: Some(nodes.cores),
            memory: Some(nodes.memory_mb << 20),
            default_memory: self.default_memory.map(Memory::PerCore),
            nodes: Some(nodes.count),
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
