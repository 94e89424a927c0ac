//! What a task asks for.

use std::time::Duration;

use coaster_protocol::Size;
use serde::{Deserialize, Serialize};

/// What a task asks for. Absent values come from the command line, then from the defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Requirements {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cores: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<Duration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retries: Option<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sites: Vec<String>,
}

impl Requirements {
    #[must_use]
    pub fn or(&self, other: &Requirements) -> Requirements {
        Requirements {
            cores: self.cores.or(other.cores),
            memory: self.memory.or(other.memory),
            gpus: self.gpus.or(other.gpus),
            time: self.time.or(other.time),
            timeout: self.timeout.or(other.timeout),
            retries: self.retries.or(other.retries),
            sites: if self.sites.is_empty() { &other.sites } else { &self.sites }.clone(),
        }
    }

    pub fn size(&self) -> Size {
        Size {
            slots: 1,
            cores: self.cores.unwrap_or(1),
            memory: self.memory.unwrap_or(0),
            gpus: self.gpus.unwrap_or(0),
        }
    }

    pub fn shape(&self) -> Shape {
        Shape {
            cores: self.cores.unwrap_or(1),
            memory: self.memory.map_or(0, |bytes| bucket(bytes as f64)),
            gpus: self.gpus.unwrap_or(0),
            time: self.time.map_or(0, |time| bucket(time.as_secs_f64())),
            sites: self.sites.clone(),
        }
    }
}

/// Tasks of one shape fit much the same places, so they wait in one line.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    cores: u32,
    memory: u8,
    gpus: u32,
    time: u8,
    sites: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ShapeId(pub u32);

/// Two buckets for each doubling, from 1.
pub fn bucket(amount: f64) -> u8 {
    (amount.max(1.0).log2() * 2.0).ceil() as u8 + 1
}
