//! What the engine can tell of a run.

use coaster_protocol::{AttemptId, PilotId, WorkerId};
use serde::{Deserialize, Serialize};

use super::events::SiteId;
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

#[derive(Clone, Copy, Debug)]
pub struct RunningTask {
    pub attempt: AttemptId,
    pub worker: WorkerId,
    pub cores: u32,
    pub started: Time,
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
