//! The keys whose values are words of ours.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// What starts a site's workers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum SchedulerKind {
    Local,
    Here,
    Manual,
    /// Only the service knows what the name stands for. The engine goes by the site's `customs`.
    Batch(String),
}

impl SchedulerKind {
    pub fn name(&self) -> &str {
        match self {
            SchedulerKind::Local => "local",
            SchedulerKind::Here => "here",
            SchedulerKind::Manual => "manual",
            SchedulerKind::Batch(name) => name,
        }
    }
}

impl From<String> for SchedulerKind {
    fn from(name: String) -> SchedulerKind {
        let plain = [SchedulerKind::Local, SchedulerKind::Here, SchedulerKind::Manual];
        plain.into_iter().find(|kind| kind.name() == name).unwrap_or(SchedulerKind::Batch(name))
    }
}

impl From<SchedulerKind> for String {
    fn from(kind: SchedulerKind) -> String {
        kind.name().to_owned()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Allocation {
    Dynamic,
    Static,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Staging {
    Shared,
    Copy,
}

/// `50000`, or `50000-50100`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Ports(pub RangeInclusive<u16>);

impl TryFrom<String> for Ports {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Ports, Self::Error> {
        let (first, last) = text.split_once('-').unwrap_or((&text, &text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first @ 1..), Ok(last)) if first <= last => Ok(Ports(first..=last)),
            _ => Err("write a port, or a range such as \"50000-50100\""),
        }
    }
}

impl From<Ports> for String {
    fn from(Ports(range): Ports) -> String {
        format!("{}-{}", range.start(), range.end())
    }
}
