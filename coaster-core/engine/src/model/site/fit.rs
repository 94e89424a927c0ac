//! A queue's limits, least and most, and the one function that fits a pilot to them.

use std::num::NonZeroU32;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Facts, Site};
use crate::problem::{Problem, Result};
use crate::text::count;
use crate::units::Span;

/// What a queue allows one job of this user. What is absent is unlimited, or unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub time: Bounds<Duration>,
    pub nodes: Bounds<u32>,
    /// On all its nodes together.
    pub cores: Bounds<u32>,
    pub cores_per_node: Option<u32>,
    pub memory_per_core: Option<u64>,
    pub memory_per_node: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bounds<T> {
    pub least: Option<T>,
    pub most: Option<T>,
}

pub fn lower<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
    a.into_iter().chain(b).min()
}

impl<T: Ord> Bounds<T> {
    pub fn at_most(most: Option<T>) -> Bounds<T> {
        Bounds { least: None, most }
    }

    fn and(self, other: Bounds<T>) -> Bounds<T> {
        Bounds { least: self.least.max(other.least), most: lower(self.most, other.most) }
    }
}

impl Limits {
    /// What a job must keep to where both apply.
    #[must_use]
    pub fn and(self, other: Limits) -> Limits {
        Limits {
            time: self.time.and(other.time),
            nodes: self.nodes.and(other.nodes),
            cores: self.cores.and(other.cores),
            cores_per_node: lower(self.cores_per_node, other.cores_per_node),
            memory_per_core: lower(self.memory_per_core, other.memory_per_core),
            memory_per_node: lower(self.memory_per_node, other.memory_per_node),
        }
    }
}

impl Facts {
    /// The smallest job that has so many nodes.
    pub(crate) fn size_from(&self, nodes: u32) -> u32 {
        self.sizes.iter().copied().find(|&size| size >= nodes).unwrap_or(nodes)
    }

    /// The largest job that has no more.
    fn size_within(&self, nodes: u32) -> u32 {
        self.sizes.iter().copied().rfind(|&size| size <= nodes).unwrap_or(nodes)
    }
}

/// The pilots that both a site's keys and its queue allow.
pub(super) struct Fit {
    /// On each node.
    pub(super) cores: Option<u32>,
    pub(super) min_nodes: u32,
    pub(super) max_nodes: u32,
    pub(super) most_nodes: u32,
    pub(super) min_time: Duration,
    pub(super) max_time: Duration,
    pub(super) remarks: Vec<String>,
}

impl Site {
    /// A key is lowered to the queue's limit. It is raised only if the user left it to us, since
    /// that spends more than they said.
    pub(super) fn fit(&self, facts: &Facts) -> Result<Fit> {
        let (limits, step) = (&facts.limits, self.node_granularity.get());
        let mut remarks = Vec::new();
        let wanted = self.cores_per_node.map(NonZeroU32::get).or(facts.cores);
        if let (Some(cores), Some(most), true) = (wanted, facts.most_cores, self.is_batch())
            && cores > most
        {
            return Err(Problem::new(format!(
                "cores_per_node is {cores}, but the scheduler says that no node has more than {most}"
            ))
            .remedy(format!("set cores_per_node = {most}, or choose another queue")));
        }

        let on_a_node = wanted.and(lower(wanted, limits.cores_per_node)).map(|cores| cores.max(1));
        let for_cores = limits.cores.least.zip(on_a_node).map(|(least, each)| least.div_ceil(each));
        let least_nodes = limits.nodes.least.max(for_cores).unwrap_or(1);
        let min_nodes = least_nodes.max(1).checked_next_multiple_of(step).unwrap_or(u32::MAX);
        let min_nodes = facts.size_from(min_nodes);
        let within_job = limits.cores.most.map(|most| (most / min_nodes).max(1));
        let cores = on_a_node.and(lower(on_a_node, within_job));
        if let Some(cores) = cores.filter(|_| cores != wanted) {
            remarks.push(format!("pilots have {} a node, the site's limit", count(cores, "core")));
        }

        let mut max_nodes = self.max_nodes.get();
        if max_nodes < min_nodes && least_nodes > 1 {
            if self.given.contains("max_nodes") {
                return Err(Problem::new(format!(
                    "max_nodes is {max_nodes}, but the site takes no job of less than {min_nodes} such nodes"
                ))
                .remedy(format!("raise max_nodes to {min_nodes}, or choose another queue")));
            }
            remarks.push(format!("pilots have {min_nodes} nodes, the least that the site takes"));
            max_nodes = min_nodes;
        }
        let by_cores = limits.cores.most.zip(cores).map(|(most, cores)| (most / cores).max(1));
        if let Some(limit) = lower(limits.nodes.most, by_cores).filter(|&limit| limit < max_nodes) {
            remarks.push(format!("max_nodes is {limit}, the queue's limit"));
            max_nodes = limit;
        }
        if max_nodes < step {
            return Err(Problem::new(format!(
                "node_granularity is {step}, but a pilot may have only {max_nodes} (max_nodes)"
            ))
            .remedy("lower node_granularity, raise max_nodes, or choose another queue"));
        } else if max_nodes < min_nodes {
            return Err(Problem::new(format!(
                "a job there needs at least {min_nodes} such nodes, and may have only {max_nodes}"
            ))
            .remedy("choose another `queue`, or change cores_per_node"));
        }

        let (min_time, mut max_time) = (limits.time.least.unwrap_or_default(), self.pilot_time.0);
        if let Some(limit) = limits.time.most.filter(|&limit| limit < max_time) {
            remarks.push(format!("pilots last {}, the queue's limit", Span(limit)));
            max_time = limit;
        } else if max_time < min_time && self.given.contains("pilot_time") {
            let (ours, least) = (self.pilot_time, Span(min_time));
            return Err(Problem::new(format!(
                "pilot_time is {ours}, but the queue takes no job of less than {least}"
            ))
            .remedy(format!("raise pilot_time to {least}, or choose another queue")));
        } else if max_time < min_time {
            remarks.push(format!("pilots last {}, the least that the queue takes", Span(min_time)));
            max_time = min_time;
        }
        let whole = facts.size_within(max_nodes - max_nodes % step);
        if whole < max_nodes && !facts.sizes.is_empty() {
            remarks.push(format!("max_nodes is {whole}, the nearest size of a partition"));
        }
        let max_nodes = whole;
        let most_nodes = match lower(lower(limits.nodes.most, by_cores), facts.nodes) {
            _ if self.given.contains("max_nodes") || facts.is_one_node_only => max_nodes,
            _ if self.customs.has_one_node_jobs => max_nodes,
            most => facts.size_within(most.unwrap_or(u32::MAX) / step * step).max(max_nodes),
        };
        let min_time = min_time.min(max_time);
        Ok(Fit { cores, min_nodes, max_nodes, most_nodes, min_time, max_time, remarks })
    }
}
