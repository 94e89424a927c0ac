//! What the engine can tell of a run.

use std::time::Duration;

use coaster_protocol::{AttemptId, PilotId, WorkerId};
use serde::{Deserialize, Serialize};

use super::events::SiteId;
use super::records::PilotRecord;
use super::units::Time;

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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub queued: u64,
    pub running: u64,
    pub done: u64,
    pub failed: u64,
    pub cancelled: u64,
}

impl Tally {
    pub fn of(&mut self, state: State) -> &mut u64 {
        match state {
            State::Queued => &mut self.queued,
            State::Running => &mut self.running,
            State::Done => &mut self.done,
            State::Failed => &mut self.failed,
            State::Cancelled => &mut self.cancelled,
        }
    }

    pub fn finished(&self) -> u64 {
        self.done + self.failed + self.cancelled
    }

    pub fn total(&self) -> u64 {
        self.queued + self.running + self.finished()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub tasks: Tally,
    pub sites: Vec<SiteStatus>,
    /// Absent unless some task declares its time, and one runs.
    pub time_left: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SiteStatus {
    pub name: String,
    pub pilots: PilotCounts,
    pub workers: u32,
    pub slots: SlotCounts,
    /// Tasks.
    pub running: u32,
    /// Why it waits, or orders no more.
    pub waiting: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PilotCounts {
    pub queued: u32,
    pub running: u32,
    /// Of those that the scheduler accepted.
    pub ended: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SlotCounts {
    pub total: u32,
    /// A task of several cores takes as many.
    pub used: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RunningTask {
    pub attempt: AttemptId,
    pub worker: WorkerId,
    pub cores: u32,
    pub started: Time,
}

/// A bounded part of all that goes on now.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    /// Those that wait come first.
    pub pilots: Vec<PilotActivity>,
    /// The least used come first.
    pub nodes: Vec<NodeActivity>,
    pub full_nodes: u32,
    pub idle_nodes: u32,
    /// The oldest come first.
    pub running: Vec<RunningTask>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PilotActivity {
    pub record: PilotRecord,
    /// On each node, as it asked.
    pub cores: Option<u32>,
    pub memory: Option<u64>,
    pub gpus: Option<u32>,
    pub queue: Option<String>,
    /// Why, unless it works.
    pub waiting: Option<String>,
    pub tasks: u32,
    /// In the scheduler's words. The service adds it.
    pub expected_start: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeActivity {
    pub name: String,
    pub site: String,
    pub slots: SlotCounts,
    /// What tasks have reserved, and what there is.
    pub memory: (u64, u64),
    pub gpus: (u32, u32),
    pub time_left: Option<Duration>,
    /// Why it takes no tasks as usual.
    pub trouble: Option<String>,
}

/// Workers that may share a relay: those of one pilot, or of one manual site.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Crowd(pub SiteId, pub Option<PilotId>);

#[derive(Clone, Copy, Debug)]
pub struct Gathering {
    pub crowd: Crowd,
    /// Workers for each relay, its host among them.
    pub size: u32,
    pub cache_size: u64,
}
