//! Sites: where pilots go, and how they are shaped.

mod directives;
mod fit;
mod node;
mod words;

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::time::Duration;

pub use fit::{Bounds, Limits, lower};
pub use node::{Facts, Memory, SiteCapacity};
use serde::{Deserialize, Serialize};
pub use words::{Allocation, Launcher, Ports, RequestStyle, SchedulerKind, Staging};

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
    pub request: Option<RequestStyle>,

    pub cores_per_node: Option<NonZeroU32>,
    pub tasks_per_node: Option<NonZeroU32>,
    pub oversubscribe: bool,
    pub exclusive: bool,
    pub memory_per_node: Option<Bytes>,
    pub gpus_per_node: Option<u32>,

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

    pub launcher: Option<Launcher>,
    pub directives: Vec<String>,
    pub skip_directives: Vec<String>,
    pub setup: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub address: Option<String>,
    pub ports: Option<Ports>,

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
}

/// How the survey found that this site wants to be asked.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Customs {
    pub throttles_arrays: bool,
    /// The rest are Grid Engine's.
    pub account_is_project: bool,
    pub memory_resource: Option<String>,
    pub counts_memory_per_job: bool,
    pub counts_gpus_per_slot: bool,
    pub skips_verification: bool,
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
            cores_per_node: None,
            tasks_per_node: None,
            oversubscribe: false,
            exclusive: false,
            memory_per_node: None,
            gpus_per_node: None,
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
            launcher: None,
            directives: Vec::new(),
            skip_directives: Vec::new(),
            setup: Vec::new(),
            env: BTreeMap::new(),
            address: None,
            ports: None,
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
        }
    }
}

impl Site {
    /// Whether its pilots are batch jobs, with a queue and a time limit.
    pub fn is_batch(&self) -> bool {
        !matches!(
            self.scheduler,
            SchedulerKind::Local | SchedulerKind::Here | SchedulerKind::Manual
        )
    }

    pub fn takes_arrays(&self) -> bool {
        self.arrays && self.is_batch() && self.scheduler != SchedulerKind::Custom
    }

    /// Takes on the scheduler that the survey found. Returns whether that is news.
    pub fn adopt_scheduler(&mut self, found: &SiteCapacity) -> bool {
        std::mem::replace(&mut self.scheduler, found.scheduler) != found.scheduler
    }

    pub fn staging(&self) -> Staging {
        self.staging.unwrap_or(if self.ssh.is_some() { Staging::Copy } else { Staging::Shared })
    }

    pub fn request_style(&self) -> RequestStyle {
        let usual = if self.scheduler == SchedulerKind::PbsPro {
            RequestStyle::Select
        } else {
            RequestStyle::Ppn
        };
        self.request.unwrap_or(usual)
    }

    /// The setting to try when workers are granted fewer cores than were asked for.
    pub fn short_grant_cure(&self) -> &'static str {
        match (self.scheduler, self.request_style()) {
            (SchedulerKind::PbsPro, style) if style != RequestStyle::Select => {
                "set request = \"select\""
            }
            (SchedulerKind::Torque | SchedulerKind::Pbs, style) if style != RequestStyle::Ppn => {
                "set request = \"ppn\" (\"select\" on PBS Pro); if the site always gives whole nodes, set exclusive = true"
            }
            (SchedulerKind::Sge, _) => "set `pe` to a parallel environment of the queue",
            _ => "check `directives` and `skip_directives`, or set exclusive = true",
        }
    }
}
