//! A task: what it asks for, and where it waits.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::files::as_path;
use coaster_protocol::{Context, Program, Size, TaskId};
use serde::{Deserialize, Serialize};

use super::footprint::Footprint;
use super::units::Gpus;

/// What a task asks for. Absent values come from the command line, then from the defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Requirements {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cores: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_limit: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus: Option<Gpus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranks: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<Duration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retries: Option<u32>,
    /// It fails if its worker ends under it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub runs_once: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sites: Vec<String>,
}

impl Requirements {
    #[must_use]
    pub fn or(&self, other: &Requirements) -> Requirements {
        Requirements {
            cores: self.cores.or(other.cores),
            memory: self.memory.or(other.memory),
            memory_limit: self.memory_limit.or(other.memory_limit),
            gpus: self.gpus.or(other.gpus),
            ranks: self.ranks.or(other.ranks),
            nodes: self.nodes.or(other.nodes),
            priority: self.priority.or(other.priority),
            time: self.time.or(other.time),
            timeout: self.timeout.or(other.timeout),
            retries: self.retries.or(other.retries),
            runs_once: self.runs_once || other.runs_once,
            sites: if self.sites.is_empty() { &other.sites } else { &self.sites }.clone(),
        }
    }

    pub(crate) fn names(&self, site: &str) -> bool {
        self.sites.iter().any(|name| name.eq_ignore_ascii_case(site))
    }

    pub fn footprint(&self) -> Footprint {
        Footprint {
            size: Size {
                slots: 1,
                cores: self.cores.unwrap_or(1),
                memory: self.memory.unwrap_or(0),
                gpus: self.gpus.map_or(0, Gpus::devices),
            },
            gpu_part: self.gpus.and_then(Gpus::part),
            ranks: self.ranks,
            nodes: self.nodes,
        }
    }

    pub fn priority(&self) -> Priority {
        Priority(Reverse(self.priority.unwrap_or(0)))
    }

    pub fn shape(&self) -> Shape {
        Shape {
            cores: self.cores.unwrap_or(1),
            memory: self.memory.map_or(0, |bytes| bucket(bytes as f64)),
            gpus: self.gpus.map_or(0, Gpus::devices),
            time: self.time.map_or(0, |time| bucket(time.as_secs_f64())),
            sites: self.sites.clone(),
            gpu_part: self.gpus.and_then(Gpus::part),
            ranks: self.ranks,
            nodes: self.nodes,
            priority: self.priority.unwrap_or(0),
        }
    }
}

/// Tasks of one shape fit much the same places, so they wait in one queue.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    cores: u32,
    memory: u8,
    gpus: u32,
    time: u8,
    sites: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    gpu_part: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    ranks: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    nodes: Option<u32>,
    #[serde(default)]
    priority: i32,
}

impl Shape {
    /// What all its tasks have in common. Their memory and time differ.
    pub fn requirements(&self) -> Requirements {
        let part = self.gpu_part.map(|thousandths| Gpus::Part { thousandths });
        Requirements {
            cores: Some(self.cores),
            gpus: part.or(Some(Gpus::Whole(self.gpus))),
            ranks: self.ranks,
            nodes: self.nodes,
            priority: Some(self.priority),
            sites: self.sites.clone(),
            ..Requirements::default()
        }
    }

    pub fn priority(&self) -> Priority {
        Priority(Reverse(self.priority))
    }
}

/// Two buckets for each doubling, from 1.
pub(crate) fn bucket(amount: f64) -> u8 {
    (amount.max(1.0).log2() * 2.0).ceil() as u8 + 1
}

/// Names a queue of ready tasks that fit much the same places. The store decides which share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueKey(pub u32);

/// The most urgent sorts first.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Priority(Reverse<i32>);

/// From 1, in the order in which tasks became ready. No two share one.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Turn(pub u64);

/// The lower goes first, in its own queue and among all. A queue's tasks have one priority, so a
/// task that joins it comes after those that were in it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Position {
    pub priority: Priority,
    pub turn: Turn,
}

/// Enough to find a task in the backlog, be it loaded or not.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ticket {
    pub task: TaskId,
    pub queue: QueueKey,
    pub position: Position,
}

#[derive(Clone, Debug)]
pub struct Task {
    pub id: TaskId,
    pub queue: QueueKey,
    pub position: Position,
    pub requirements: Arc<Requirements>,
    pub program: Arc<Program>,
    pub context: Arc<Context>,
    pub history: History,
}

impl Task {
    pub fn ticket(&self) -> Ticket {
        Ticket { task: self.id, queue: self.queue, position: self.position }
    }

    /// Where its declared files are on this host.
    pub fn directory(&self) -> PathBuf {
        let mut directory = as_path(&self.context.directory).to_owned();
        directory.extend(self.program.cwd.iter().map(|cwd| as_path(cwd)));
        directory
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct History {
    pub attempts: u32,
    /// Attempts that spent a retry.
    pub failures: u32,
    /// Attempts whose worker died under them.
    pub losses: u32,
}
