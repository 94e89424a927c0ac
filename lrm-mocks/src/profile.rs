//! Profiles: the data that makes a cluster one site or another.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use toml::{Table, Value};

use crate::model::{self, NodeSpec, Policy};

/// Raised when an earlier release would misread a profile.
pub const FORMAT: u32 = 1;

const LARGEST_FILE: u64 = 1 << 20;
pub const MOST_NODES: u32 = 1_000_000;

macro_rules! embed {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../profiles/", $name, ".toml")))),*] };
}

const BUILT_IN: [(&str, &str); 13] = embed![
    "slurm", "pbspro", "torque", "sge", "pads", "orthros", "ranger", "mercury", "cray", "bgp",
    "lsf", "condor", "gram"
];

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    /// See [`FORMAT`].
    pub format: Option<u32>,
    pub description: String,
    pub dialect: DialectName,
    pub nodes: Nodes,
    /// The first is the default.
    #[serde(rename = "queue")]
    pub queues: Vec<QueueSettings>,
    #[serde(default)]
    pub scheduler: Scheduler,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub delays: Delays,
    #[serde(default)]
    pub faults: Faults,
    /// Keys that only the dialect knows.
    #[serde(default)]
    pub extra: Table,
    /// The keys of Coaster's site that was recorded. The mock does not read them.
    #[serde(default)]
    pub site: Table,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DialectName {
    Slurm,
    Pbspro,
    Torque,
    Sge,
    Cobalt,
    Lsf,
    Condor,
    Gram,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Nodes {
    pub count: u32,
    pub cores: u32,
    pub memory_mb: u64,
    pub gpus: u32,
    /// Names are this and a number from 1.
    pub prefix: String,
}

impl Default for Nodes {
    fn default() -> Self {
        Self { count: 2, cores: 8, memory_mb: 16000, gpus: 0, prefix: "node".into() }
    }
}

/// A queue as a profile gives it. The model enforces some of it, as a `model::Queue`, and the
/// dialect the rest.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct QueueSettings {
    pub name: String,
    pub min_time: Option<Span>,
    pub max_time: Option<Span>,
    pub default_time: Option<Span>,
    pub min_nodes: Option<u32>,
    pub max_nodes: Option<u32>,
    pub min_cores: Option<u32>,
    pub max_cores: Option<u32>,
    pub max_jobs: Option<u32>,
    pub exclusive: bool,
    pub closed: bool,
    pub stopped: bool,
    /// Keys that only the dialect knows.
    pub extra: Table,
}

impl QueueSettings {
    /// The queue's `extra` table as the dialect's own type.
    pub(crate) fn extra<T: DeserializeOwned>(&self) -> Result<T, String> {
        self.extra.clone().try_into().map_err(|error| format!("queue.{}.extra: {error}", self.name))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scheduler {
    pub spread: bool,
    /// From the first signal to KILL.
    pub grace: Span,
    /// How long a finished job is listed.
    pub keep_finished: Span,
    /// Processes that left their session also die with the job.
    pub kill_daemons: bool,
}

/// See `model::Policy`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub max_jobs: Option<u32>,
    pub max_running: Option<u32>,
    pub max_array: Option<u32>,
    /// The characters of a job's name, on PBS.
    pub max_name: Option<usize>,
    pub min_nodes: Option<u32>,
    pub node_multiple: Option<u32>,
    /// Every job is stopped after this, whatever walltime it was promised.
    pub cut_walltime: Option<Span>,
    /// The least time between the answers to two submissions, however many are made at once.
    pub submit_gap: Span,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Delays {
    pub submit: Span,
    pub status: Span,
    pub cycle: Span,
    pub queue_wait: Span,
    pub boot: Span,
}

/// Described in docs/mocks.md. A count means the first so many calls or jobs.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Faults {
    pub refuse_arrays: bool,
    pub refuse_overlap: bool,
    pub refuse_all: Option<String>,
    pub demand: Vec<String>,
    pub demand_throttle: bool,
    pub forbid: Vec<String>,
    pub execution_rejects: u32,
    pub array_runs_first: Option<u32>,
    pub banner_before: String,
    pub banner_after: String,
    pub banner_stderr: String,
    pub hang: Vec<String>,
    pub hang_calls: Option<u32>,
    pub outage_from: Span,
    pub outage_for: Span,
    pub outage_calls: u32,
    pub status_lies: u32,
    pub status_usage: u32,
    pub status_stderr: String,
    pub submit_fails_yet_exists: u32,
    pub pend_for_ever: u32,
    pub vanish: u32,
    pub lose_node: Option<String>,
    pub lose_node_after: Span,
    pub reroute: Option<String>,
    pub address_space_mb: Option<u64>,
    pub one_cpu: bool,
    pub same_gpus: bool,
    pub leak_rank: bool,
    pub tmpdir: Option<String>,
}

/// A duration, written as seconds or as `250ms`, `90s`, `30m`, `2h`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Span(pub Duration);

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let span = match Value::deserialize(from)? {
            Value::Integer(seconds) => seconds.try_into().ok().map(Duration::from_secs),
            Value::Float(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            Value::String(text) => {
                text.parse::<jiff::SignedDuration>().ok().and_then(|span| span.try_into().ok())
            }
            _ => None,
        };
        span.map(Self).ok_or_else(|| D::Error::custom("expected seconds, or a time such as \"2m\""))
    }
}

impl Profile {
    pub fn names() -> impl Iterator<Item = &'static str> {
        BUILT_IN.iter().map(|(name, _)| *name)
    }

    pub(crate) fn read(
        name: &str,
        overrides: &[&str],
        check: impl FnOnce(&Self) -> Result<(), String>,
    ) -> Result<Self, String> {
        let text = match BUILT_IN.iter().find(|(known, _)| *known == name) {
            Some((_, text)) => (*text).to_owned(),
            None if name.ends_with(".toml") || name.contains('/') || Path::new(name).is_file() => {
                read_file(name).map_err(|error| format!("profile {name}: {error}"))?
            }
            None => {
                let known = Self::names().collect::<Vec<_>>().join(", ");
                return Err(format!("no profile `{name}`; use a file or one of {known}"));
            }
        };
        let checked =
            Self::parse(&text, overrides).and_then(|profile| check(&profile).map(|()| profile));
        checked.map_err(|error| format!("profile {name}: {}", error.trim()))
    }

    fn parse(text: &str, overrides: &[&str]) -> Result<Self, String> {
        let damaged = |error: toml::de::Error| {
            format!("{}\n  help: mend it, or record it again", error.to_string().trim())
        };
        if text.trim().is_empty() {
            return Err("it is empty; record it again".into());
        } else if text.trim_start().starts_with('{') {
            return Err("this is JSON, as a report is; --record writes a profile".into());
        }
        let table = text.parse::<Table>().map_err(damaged)?;
        let format = table.get("format").and_then(Value::as_integer).unwrap_or_default();
        if format > FORMAT.into() {
            return Err(format!(
                "a later release wrote it, in format {format}, and this one reads {FORMAT}; upgrade Coaster"
            ));
        } else if table.contains_key("site") && !table.contains_key("dialect") {
            return Err("this is a site file; --record writes a profile".into());
        }
        let mut root = Value::Table(table);
        for setting in overrides {
            set(&mut root, setting).ok_or(format!("cannot set `{setting}`: expected KEY=VALUE"))?;
        }
        // Only the text knows the line of a mistake.
        let profile: Self = root.try_into().map_err(|error: toml::de::Error| {
            toml::from_str::<Self>(text).map_or_else(damaged, |_| error.to_string())
        })?;
        if profile.nodes.count == 0 || profile.nodes.cores == 0 || profile.queues.is_empty() {
            return Err("a cluster needs a node, a core and a queue".into());
        } else if profile.nodes.count > MOST_NODES || profile.nodes.cores > 4096 {
            return Err(format!("a cluster has at most {MOST_NODES} nodes of 4096 cores"));
        } else if let Some(name) = &profile.faults.reroute
            && profile.queues.iter().all(|queue| queue.name != *name)
        {
            return Err(format!("faults.reroute: there is no queue `{name}`"));
        }
        Ok(profile)
    }

    /// The `[extra]` table as the dialect's own type.
    pub(crate) fn extra<T: DeserializeOwned>(&self) -> Result<T, String> {
        self.extra.clone().try_into().map_err(|error| format!("[extra]: {error}"))
    }

    /// What a model is made of, as far as every dialect agrees.
    pub(crate) fn parts(&self) -> (Vec<NodeSpec>, Vec<model::Queue>, Policy) {
        let Nodes { count, cores, memory_mb, gpus, ref prefix } = self.nodes;
        let node = |number| NodeSpec { name: format!("{prefix}{number}"), cores, memory_mb, gpus };
        let queue = |queue: &QueueSettings| model::Queue {
            name: queue.name.clone(),
            max_time: queue.max_time.map(|span| span.0),
            default_time: queue.default_time.map(|span| span.0),
            max_nodes: queue.max_nodes,
            max_cores: queue.max_cores,
            max_jobs: queue.max_jobs,
            exclusive: queue.exclusive,
            closed: queue.closed,
            stopped: queue.stopped,
            ..model::Queue::default()
        };
        let policy = Policy {
            cycle: self.delays.cycle.0,
            queue_wait: self.delays.queue_wait.0,
            boot: self.delays.boot.0,
            grace: self.scheduler.grace.0,
            spread: self.scheduler.spread,
            max_jobs: self.limits.max_jobs,
            max_running: self.limits.max_running,
            max_running_cores: None,
            rejected_starts: self.faults.execution_rejects,
            array_counts_once: self.dialect == DialectName::Sge,
            max_array: if self.faults.refuse_arrays { Some(0) } else { self.limits.max_array },
            array_runs_first: self.faults.array_runs_first,
            min_nodes: self.limits.min_nodes,
            node_multiple: self.limits.node_multiple,
            cut_walltime: self.limits.cut_walltime.map(|span| span.0),
        };
        ((1..=count).map(node).collect(), self.queues.iter().map(queue).collect(), policy)
    }
}

fn read_file(path: &str) -> io::Result<String> {
    let decoded = DecodeReaderBytesBuilder::new().strip_bom(true).build(File::open(path)?);
    let text = io::read_to_string(decoded.take(LARGEST_FILE + 1))?;
    if text.len() as u64 > LARGEST_FILE {
        return Err(io::Error::other("larger than the limit of 1 MiB for a profile"));
    }
    Ok(text)
}

/// Applies `a.b=value`. In a list of tables, a key picks the one with that `name`, or adds it.
fn set(root: &mut Value, setting: &str) -> Option<()> {
    let (key, text) = setting.split_once('=')?;
    let mut path = Value::Table(format!("{key}=0").parse().ok()?);
    let mut at = root;
    while let Value::Table(step) = path {
        let (key, rest) = step.into_iter().next()?;
        at = match at {
            Value::Table(table) => table.entry(key).or_insert(Table::new().into()),
            Value::Array(list) => {
                let name = Value::String(key);
                let found = list.iter().position(|item| item.get("name") == Some(&name));
                let index = found.unwrap_or_else(|| {
                    list.push(Table::from_iter([("name".to_owned(), name)]).into());
                    list.len() - 1
                });
                &mut list[index]
            }
            _ => return None,
        };
        path = rest;
    }
    *at = text.parse().unwrap_or_else(|_| text.into());
    Some(())
}
