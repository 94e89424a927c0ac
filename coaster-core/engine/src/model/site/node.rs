//! How big a site's nodes and pilots are: from its keys, from its scheduler, and from each grant.

use std::num::NonZeroU32;
use std::time::Duration;

use coaster_protocol::{Grant, Size};
use serde::{Deserialize, Serialize};

use super::{Allocation, Caps, Customs, Limits, SchedulerKind, Site, lower};
use crate::problem::Result;

/// What a scheduler says of the queue that a site uses. Anything may be unknown.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    /// Of the commonest kind of node.
    pub cores: Option<u32>,
    /// Of the largest node.
    pub most_cores: Option<u32>,
    pub memory: Option<u64>,
    /// What a job gets that asks for none.
    pub default_memory: Option<Memory>,
    /// How many the queue has.
    pub nodes: Option<u32>,
    /// The request was chosen for the site's `max_nodes`, and cannot be given more.
    #[serde(default)]
    pub is_one_node_only: bool,
    /// The only numbers of nodes that a job can have, in rising order. Empty if any will do.
    #[serde(default)]
    pub sizes: Vec<u32>,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Memory {
    PerCore(u64),
    PerNode(u64),
}

/// What one pilot of a site can be expected to bring.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SiteCapacity {
    /// As it was found to be.
    pub scheduler: SchedulerKind,
    pub customs: Customs,
    pub facts: Facts,
    /// To ask for on each node.
    pub cores: Option<u32>,
    /// What a node is expected to hold.
    pub node: Size,
    /// The most that a node could turn out to hold.
    pub largest: Size,
    /// What a node is granted if its pilot names no amount, where that is known to be less than all.
    pub default_memory: Option<u64>,
    /// The user has left it to us how much memory a pilot asks for.
    pub may_ask_memory: bool,
    /// The longest pilot. Absent where workers have no time limit.
    pub pilot_time: Option<Duration>,
    pub min_time: Duration,
    pub min_nodes: u32,
    pub max_nodes: u32,
    /// What a pilot may grow to for an MPI task.
    pub most_nodes: u32,
    /// The user and the scheduler let a pilot for a few small tasks ask for less than `cores`.
    pub may_shrink: bool,
    pub max_pilots: u32,
    /// Where the scheduler's limits overrode a key.
    pub remarks: Vec<String>,
    /// What the user asked for and will not get.
    pub warnings: Vec<String>,
    /// Those of the host that submits its pilots.
    pub caps: Caps,
}

impl Site {
    pub fn capacity(&self, facts: &Facts) -> Result<SiteCapacity> {
        if self.customs.has_one_node_jobs && self.max_nodes > NonZeroU32::MIN {
            let max_pilots = self.max_pilots.saturating_mul(self.max_nodes);
            let (max_nodes, node_granularity) = (NonZeroU32::MIN, NonZeroU32::MIN);
            let mut capacity =
                Site { max_pilots, max_nodes, node_granularity, ..self.clone() }.capacity(facts)?;
            capacity
                .remarks
                .push(format!("a job has one node here, so max_pilots is {max_pilots}"));
            return Ok(capacity);
        }
        let mut fit = self.fit(facts)?;
        if !self.customs.shares_files && self.staging.is_none() {
            let text = "its nodes share no files with this host, so only tasks' declared inputs and outputs are copied";
            fit.remarks.push(text.to_owned());
        }
        let cores = fit.cores;
        let for_cores = |bytes: u64| bytes.saturating_mul(cores.unwrap_or(1).into());
        let may_ask_memory =
            self.is_batch() && self.customs.takes_memory_requests && self.memory_per_node.is_none();
        let default_memory =
            facts.default_memory.filter(|_| may_ask_memory).map(|memory| match memory {
                Memory::PerCore(bytes) => for_cores(bytes),
                Memory::PerNode(bytes) => bytes,
            });
        // Part of a node comes with part of its memory, unless the scheduler shares that out itself.
        let is_part = self.is_batch() && !self.exclusive && default_memory.is_none();
        let share = |memory: u64| match (cores, facts.cores) {
            (Some(ours), Some(all)) if is_part && ours < all => {
                memory / u64::from(all) * u64::from(ours)
            }
            _ => memory,
        };
        let limit =
            lower(facts.limits.memory_per_node, facts.limits.memory_per_core.map(for_cores));
        let memory = self.memory_per_node.map(|bytes| bytes.0);
        let memory = memory.or(lower(facts.memory.map(share), limit)).unwrap_or(u64::MAX);
        let node = |cores| self.with_slots(cores, memory, self.gpus_per_node.unwrap_or(0));
        Ok(SiteCapacity {
            scheduler: self.scheduler.clone(),
            customs: self.customs.clone(),
            facts: facts.clone(),
            cores,
            node: node(cores.unwrap_or(1)),
            largest: node(cores.unwrap_or(u32::MAX)),
            default_memory,
            may_ask_memory,
            pilot_time: self.is_batch().then_some(fit.max_time),
            min_time: fit.min_time,
            min_nodes: if self.is_batch() { fit.min_nodes } else { 1 },
            max_nodes: if self.is_batch() { fit.max_nodes } else { 1 },
            most_nodes: match self.scheduler {
                SchedulerKind::Batch(_) => fit.most_nodes,
                SchedulerKind::Here => facts.nodes.unwrap_or(1),
                SchedulerKind::Local | SchedulerKind::Manual => 1,
            },
            may_shrink: self.leaves_size_to_us()
                && fit.min_nodes == 1
                && facts.limits.cores.least <= Some(1),
            max_pilots: match self.scheduler {
                SchedulerKind::Manual => 0,
                SchedulerKind::Local | SchedulerKind::Here => 1,
                SchedulerKind::Batch(_) => self.max_pilots.get(),
            },
            remarks: fit.remarks,
            warnings: Vec::new(),
            caps: Caps::default(),
        })
    }

    fn leaves_size_to_us(&self) -> bool {
        self.is_batch()
            && self.customs.shares_nodes
            && self.allocation == Allocation::Dynamic
            && !self.exclusive
            && !self.pin
            && self.cores_per_node.or(self.tasks_per_node).is_none()
            && self.memory_per_node.is_none()
            && self.gpus_per_node.unwrap_or(0) == 0
    }

    /// What a worker may run at once: granted, not assumed. `ordered` is the memory that its pilot
    /// asked for, where the site's keys do not say.
    pub(crate) fn worker_capacity(
        &self,
        capacity: &SiteCapacity,
        grant: &Grant,
        ordered: Option<u64>,
    ) -> Size {
        let cores = grant.cores.or(capacity.cores).unwrap_or(grant.affinity);
        let key = self.memory_per_node.map(|bytes| bytes.0);
        let for_slots = |memory: u64| match capacity.cores.filter(|&asked| asked > cores) {
            Some(asked) if capacity.customs.counts_memory_per_slot => {
                memory / u64::from(asked) * u64::from(cores)
            }
            _ => memory,
        };
        let expected = Some(capacity.node.memory).filter(|&memory| memory < u64::MAX);
        let expected = key.or(ordered).or(capacity.default_memory).map(for_slots).or(expected);
        let gpus = self
            .gpus_per_node
            .map(|asked| grant.visible_gpus.map_or(asked, |seen| seen.min(asked)));
        self.with_slots(
            cores,
            grant.memory.and(lower(grant.memory, key)).or(expected).unwrap_or(grant.machine_memory),
            grant.gpus.or(gpus).unwrap_or(0),
        )
    }

    fn with_slots(&self, cores: u32, memory: u64, gpus: u32) -> Size {
        let tasks = self.tasks_per_node.map_or(cores, NonZeroU32::get);
        let cores = if self.oversubscribe { cores.max(tasks) } else { cores };
        Size { slots: tasks.min(cores), cores, memory, gpus }
    }
}
