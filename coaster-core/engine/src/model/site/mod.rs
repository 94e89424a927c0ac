//! Sites: where pilots go, and how they are shaped.

mod caps;
mod fit;
mod node;
mod words;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::time::Duration;

pub use caps::Caps;
pub use fit::{Bounds, Limits, lower};
pub use node::{Facts, Memory, SiteCapacity};
use serde::{Deserialize, Serialize};
pub use words::{Allocation, Ports, SchedulerKind, Staging};

use crate::units::{Bytes, Span};

/// A site's keys, with defaults filled in. `docs/sites.md` explains each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Site {
    #[serde(skip_deserializing)]
    pub name: String,
    pub scheduler: SchedulerKind,
    pub queue: Option<String>,
    pub account: Option<String>,
    pub pe: Option<String>,
    pub request: Option<String>,
    pub gateway: Option<String>,

    pub cores_per_node: Option<NonZeroU32>,
    pub tasks_per_node: Option<NonZeroU32>,
    pub oversubscribe: bool,
    pub exclusive: bool,
    pub memory_per_node: Option<Bytes>,
    pub gpus_per_node: Option<u32>,
    pub pin: bool,
    pub mpi: Option<String>,

    pub max_pilots: NonZeroU32,
    pub pilot_time: Span,
    pub max_nodes: NonZeroU32,
    pub node_granularity: NonZeroU32,
    pub max_tasks: Option<NonZeroU32>,
    pub task_time: Option<Span>,
    pub allocation: Allocation,
    pub idle_timeout: Span,
    pub orphan_timeout: Span,
    pub background_timeout: Span,

    pub arrays: bool,
    pub max_submit_rate: Option<f64>,
    pub poll_interval: Span,
    pub max_queued_pilots: Option<NonZeroU32>,
    pub max_node_hours: Option<f64>,
    pub max_total_pilots: Option<NonZeroU32>,

    pub launcher: Option<String>,
    pub directives: Vec<String>,
    pub skip_directives: Vec<String>,
    pub setup: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub address: Option<String>,
    pub ports: Option<Ports>,
    pub workers_per_relay: Option<u32>,

    pub ssh: Option<String>,
    pub ssh_command: Vec<String>,
    pub remote_command: Option<String>,
    pub workdir: Option<String>,
    pub staging: Option<Staging>,
    pub cache_size: Bytes,

    pub submit: Option<String>,
    pub status: Option<String>,
    pub cancel: Option<String>,
    pub job_id: Option<String>,

    /// The keys that the user set.
    #[serde(skip)]
    pub given: BTreeSet<String>,
    #[serde(skip)]
    pub customs: Customs,
    /// What the survey learnt of how this site wants to be asked. Only its scheduler reads them.
    #[serde(skip)]
    pub findings: BTreeMap<&'static str, String>,
}

/// All that the engine knows of a site's batch scheduler.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Customs {
    pub has_arrays: bool,
    /// A pilot can name its memory, and the site's directives leave that to us.
    pub takes_memory_requests: bool,
    /// A node's memory follows its slots, and a job's slots may be spread unevenly.
    pub counts_memory_per_slot: bool,
    /// A job can ask for a few of a node's cores.
    pub shares_nodes: bool,
    /// The nodes see the run's directory. Otherwise a pilot brings its worker and its key along.
    pub shares_files: bool,
    /// A job has one node, so each node that the site's keys allow is a pilot of its own.
    pub has_one_node_jobs: bool,
    /// A job that is stopped stays in the queue, and may start again.
    pub restarts_jobs: bool,
    pub short_grant_cure: Cow<'static, str>,
    /// For a pilot that has ended and left no log.
    pub silent_end_cure: Cow<'static, str>,
}

impl Default for Customs {
    fn default() -> Customs {
        Customs {
            has_arrays: true,
            takes_memory_requests: true,
            counts_memory_per_slot: false,
            shares_nodes: true,
            shares_files: true,
            has_one_node_jobs: false,
            restarts_jobs: false,
            silent_end_cure:
                "check that the queue takes such jobs, and that its nodes see the run directory"
                    .into(),
            short_grant_cure: "check `directives` and `skip_directives`, or set exclusive = true"
                .into(),
        }
    }
}

impl Default for Site {
    fn default() -> Site {
        Site {
            name: "local".to_owned(),
            scheduler: SchedulerKind::Local,
            queue: None,
            account: None,
            pe: None,
            request: None,
            gateway: None,
            cores_per_node: None,
            tasks_per_node: None,
            oversubscribe: false,
            exclusive: false,
            memory_per_node: None,
            gpus_per_node: None,
            pin: false,
            mpi: None,
            max_pilots: const { NonZeroU32::new(20).unwrap() },
            pilot_time: Span(Duration::from_hours(1)),
            max_nodes: NonZeroU32::MIN,
            node_granularity: NonZeroU32::MIN,
            max_tasks: None,
            task_time: None,
            allocation: Allocation::Dynamic,
            idle_timeout: Span(Duration::from_mins(1)),
            orphan_timeout: Span(Duration::from_mins(15)),
            background_timeout: Span(Duration::from_secs(30)),
            arrays: true,
            max_submit_rate: None,
            poll_interval: Span(Duration::from_mins(1)),
            max_queued_pilots: None,
            max_node_hours: None,
            max_total_pilots: None,
            launcher: None,
            directives: Vec::new(),
            skip_directives: Vec::new(),
            setup: Vec::new(),
            env: BTreeMap::new(),
            address: None,
            ports: None,
            workers_per_relay: None,
            ssh: None,
            ssh_command: vec!["ssh".to_owned()],
            remote_command: None,
            workdir: None,
            staging: None,
            cache_size: Bytes(10 << 30),
            submit: None,
            status: None,
            cancel: None,
            job_id: None,
            given: BTreeSet::new(),
            customs: Customs::default(),
            findings: BTreeMap::new(),
        }
    }
}

impl Site {
    /// Whether its pilots are batch jobs, with a queue and a time limit.
    pub fn is_batch(&self) -> bool {
        matches!(self.scheduler, SchedulerKind::Batch(_))
    }

    pub fn takes_arrays(&self) -> bool {
        self.arrays && self.is_batch() && self.customs.has_arrays
    }

    /// Takes on the scheduler that the survey found. Returns whether that is news.
    pub fn adopt_scheduler(&mut self, found: &SiteCapacity) -> bool {
        self.customs = found.customs.clone();
        std::mem::replace(&mut self.scheduler, found.scheduler.clone()) != found.scheduler
    }

    pub fn staging(&self) -> Staging {
        let is_far = self.ssh.is_some() || !self.customs.shares_files;
        self.staging.unwrap_or(if is_far { Staging::Copy } else { Staging::Shared })
    }

    /// The setting to try when workers are granted fewer cores than were asked for.
    pub fn short_grant_cure(&self) -> &str {
        &self.customs.short_grant_cure
    }
}
