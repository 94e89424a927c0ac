//! How big a site's nodes and pilots are: from its keys, from its scheduler, and from each grant.

use std::num::NonZeroU32;
use std::time::Duration;

use coaster_worker::protocol::{Grant, Size};
use serde::{Deserialize, Serialize};

use super::{SchedulerKind, Site};
use crate::problem::{Problem, Result};
use crate::units::Span;

/// What a scheduler says of the queue that a site uses. Anything may be unknown.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    /// Of the commonest kind of node.
    pub cores: Option<u32>,
    /// Of the largest node.
    pub most_cores: Option<u32>,
    pub memory: Option<u64>,
    pub max_time: Option<Duration>,
    /// How many the queue has, and how many of them a job may have.
    pub nodes: Option<u32>,
    pub max_nodes: Option<u32>,
    /// For a whole job.
    pub max_cores: Option<u32>,
}

/// What one pilot of a site can be expected to bring.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// As it was found to be.
    pub scheduler: SchedulerKind,
    pub facts: Facts,
    /// To ask for on each node.
    pub cores: Option<u32>,
    /// What a node is expected to hold.
    pub node: Size,
    /// The most that a node could turn out to hold.
    pub largest: Size,
    /// Absent where workers have no time limit.
    pub pilot_time: Option<Duration>,
    pub max_nodes: u32,
    pub max_pilots: u32,
    /// Where the scheduler's limits overrode a key.
    pub remarks: Vec<String>,
}

impl Site {
    pub fn offer(&self, facts: &Facts) -> Result<Offer> {
        let usual =
            facts.cores.map(|cores| facts.max_cores.map_or(cores, |most| most.clamp(1, cores)));
        let cores = self.cores_per_node.map(NonZeroU32::get).or(usual);
        if let (Some(cores), Some(most), true) = (cores, facts.most_cores, self.is_batch())
            && cores > most
        {
            return Err(Problem::new(format!(
                "cores_per_node is {cores}, but the scheduler says that no node has more than {most}"
            ))
            .remedy(format!("set cores_per_node = {most}, or choose another queue")));
        }
        let mut remarks = Vec::new();
        let mut pilot_time = self.pilot_time.0;
        if let Some(limit) = facts.max_time.filter(|&limit| limit < pilot_time) {
            remarks.push(format!("pilots last {}, the queue's limit", Span(limit)));
            pilot_time = limit;
        }
        let mut max_nodes = self.max_nodes.get();
        let by_cores = facts.max_cores.zip(cores).map(|(most, cores)| (most / cores).max(1));
        if let Some(limit) =
            facts.max_nodes.into_iter().chain(by_cores).min().filter(|&limit| limit < max_nodes)
        {
            remarks.push(format!("max_nodes is {limit}, the queue's limit"));
            max_nodes = limit;
        }
        let step = self.node_granularity.get();
        if max_nodes < step {
            return Err(Problem::new(format!(
                "node_granularity is {step}, but a pilot may have only {max_nodes} (max_nodes)"
            ))
            .remedy("lower node_granularity, raise max_nodes, or choose another queue"));
        }
        // Part of a node comes with part of its memory.
        let share = |memory: u64| match (cores, facts.cores) {
            (Some(ours), Some(all)) if self.is_batch() && !self.exclusive && ours < all => {
                memory / u64::from(all) * u64::from(ours)
            }
            _ => memory,
        };
        let memory = self
            .memory_per_node
            .map(|bytes| bytes.0)
            .or(facts.memory.map(share))
            .unwrap_or(u64::MAX);
        let node = |cores| self.with_slots(cores, memory, self.gpus_per_node.unwrap_or(0));
        Ok(Offer {
            scheduler: self.scheduler,
            facts: facts.clone(),
            cores,
            node: node(cores.unwrap_or(1)),
            largest: node(cores.unwrap_or(u32::MAX)),
            pilot_time: self.is_batch().then_some(pilot_time),
            max_nodes: if self.is_batch() { max_nodes - max_nodes % step } else { 1 },
            max_pilots: match self.scheduler {
                SchedulerKind::Manual => 0,
                SchedulerKind::Local | SchedulerKind::Here => 1,
                _ => self.max_pilots.get(),
            },
            remarks,
        })
    }

    /// What a worker may run at once: granted, not assumed.
    pub fn capacity(&self, offer: &Offer, grant: &Grant) -> Size {
        let asked = self.memory_per_node.map(|bytes| bytes.0);
        let expected = Some(offer.node.memory).filter(|&memory| memory < u64::MAX);
        let gpus = self
            .gpus_per_node
            .map(|asked| grant.visible_gpus.map_or(asked, |seen| seen.min(asked)));
        self.with_slots(
            grant.cores.or(offer.cores).unwrap_or(grant.affinity),
            asked.or(grant.memory).or(expected).unwrap_or(grant.machine_memory),
            grant.gpus.or(gpus).unwrap_or(0),
        )
    }

    fn with_slots(&self, cores: u32, memory: u64, gpus: u32) -> Size {
        let tasks = self.tasks_per_node.map_or(cores, NonZeroU32::get);
        let cores = if self.oversubscribe { cores.max(tasks) } else { cores };
        Size { slots: tasks.min(cores), cores, memory, gpus }
    }
}
