//! What the engine has stored, and what a later one is given back.

use std::time::Duration;

use coaster_protocol::{AttemptId, Chunk, Outcome, PilotId, Size, TaskId, WorkerId};
use serde::{Deserialize, Serialize};

use super::problem::Problem;
use super::status::{State, Tally};
use super::task::History;
use super::units::Time;

#[derive(Debug)]
pub enum Record {
    Output(WorkerId, Chunk),
    Result(TaskResult),
    /// So that its number is not used again, should the core and the worker both die.
    Started(WorkerId, AttemptId),
    Attempt(EndedAttempt),
    /// An attempt ended, and the task will have another.
    Requeued(TaskId, History),
    Worker(WorkerRecord),
    Pilot(PilotRecord),
    Ending(Ending),
}

/// An attempt that did not become its task's result. A worker may tell of one twice.
#[derive(Debug)]
pub struct EndedAttempt {
    pub id: AttemptId,
    pub worker: WorkerId,
    pub error: String,
    /// Absent if nobody knows whether it started.
    pub outcome: Option<Outcome>,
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

impl TaskResult {
    /// While it did not run.
    pub fn cancelled(task: TaskId, attempts: u32) -> TaskResult {
        TaskResult { task, state: State::Cancelled, error: None, attempts, last: None }
    }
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
    /// As in its order.
    pub cores: Option<u32>,
    pub walltime: Option<Duration>,
    pub ordered: Time,
    pub submitted: Option<Time>,
    pub started: Option<Time>,
    pub ended: Option<Time>,
}

impl PilotRecord {
    /// Zero until it has ended. An end that no core saw is recorded late.
    pub fn ran(&self) -> Duration {
        let ran = self.ended.zip(self.started).map(|(end, start)| end.since(start));
        ran.unwrap_or_default().min(self.walltime.unwrap_or(Duration::MAX))
    }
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

#[derive(Clone, Debug, Default)]
pub struct Past {
    /// Only its finished tasks count. The others come as [`crate::Event::Added`].
    pub tally: Tally,
    pub pilots: Vec<PilotRecord>,
    pub workers: Vec<WorkerRecord>,
    /// The latest of each unfinished task, if its history does not show it.
    pub starts: Vec<(WorkerId, AttemptId)>,
}

impl Past {
    /// For a core whose clock is behind an earlier one's: moves the times of the pilots and workers
    /// that are left by so much that none lies in its future.
    pub(crate) fn set_back_to(&mut self, now: Time) {
        let mut times: Vec<&mut Time> = Vec::new();
        for pilot in self.pilots.iter_mut().filter(|pilot| pilot.ended.is_none()) {
            times.extend(
                [&mut pilot.ordered]
                    .into_iter()
                    .chain(&mut pilot.submitted)
                    .chain(&mut pilot.started),
            );
        }
        let workers = self.workers.iter_mut().filter(|worker| worker.left.is_none());
        times.extend(workers.map(|worker| &mut worker.joined));
        let lead = times.iter().map(|time| time.since(now)).max().unwrap_or_default();
        for time in times {
            time.0 = time.0.saturating_sub(lead);
        }
    }
}
