//! The keys whose values are words of ours.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::problem::unknown;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SchedulerKind {
    Local,
    Slurm,
    PbsPro,
    Torque,
    /// One of the two before it.
    Pbs,
    Sge,
    Here,
    Manual,
    Custom,
}

impl SchedulerKind {
    pub fn is_pbs(self) -> bool {
        matches!(self, SchedulerKind::PbsPro | SchedulerKind::Torque | SchedulerKind::Pbs)
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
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

/// The ways in which a PBS job asks for its nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RequestStyle {
    Ppn,
    Select,
    Size,
    Mpp,
    CoresAsNodes,
    Nodes,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Launcher {
    Srun,
    Pbsdsh,
    PbsTmrsh,
    Qrsh,
    Aprun,
    Ssh,
    /// Shell text that starts the words after it once on each node.
    Command(String),
}

const LAUNCHERS: [(&str, Launcher); 6] = [
    ("srun", Launcher::Srun),
    ("pbsdsh", Launcher::Pbsdsh),
    ("pbs_tmrsh", Launcher::PbsTmrsh),
    ("qrsh", Launcher::Qrsh),
    ("aprun", Launcher::Aprun),
    ("ssh", Launcher::Ssh),
];

impl TryFrom<String> for Launcher {
    type Error = String;

    fn try_from(text: String) -> Result<Launcher, String> {
        let word = text.trim().trim_end_matches(" -inherit");
        match LAUNCHERS.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(word)) {
            Some((_, launcher)) => Ok(launcher),
            None if word.contains([' ', '/']) => Ok(Launcher::Command(text)),
            None => Err(unknown("value", word, LAUNCHERS.map(|(name, _)| name)).to_string()),
        }
    }
}

impl From<Launcher> for String {
    fn from(launcher: Launcher) -> String {
        match launcher {
            Launcher::Command(text) => text,
            named => LAUNCHERS
                .into_iter()
                .filter(|(_, other)| *other == named)
                .map(|(name, _)| name)
                .collect(),
        }
    }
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
