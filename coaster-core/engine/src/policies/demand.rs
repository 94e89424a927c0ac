//! What the ready tasks ask of a site.

use std::time::Duration;

use crate::model::{Footprint, SiteCapacity, SiteId};
use crate::parts::{Lane, Parts, SiteState};

/// The waiting work that one site could run.
#[derive(Default)]
pub(super) struct Demand {
    pub(super) tasks: f64,
    pub(super) cores: f64,
    pub(super) nodes: f64,
    /// By declared times or, failing those, observed ones. Absent if any is unknown.
    pub(super) core_seconds: Option<f64>,
    /// By declared times alone.
    pub(super) node_seconds: Option<f64>,
    pub(super) longest: Duration,
    /// The memory of all of it, and what a node needs to be full of the most demanding kind.
    pub(super) memory: f64,
    pub(super) node_memory: u64,
    /// The most nodes that one task needs at once, and the nodes for all that need several.
    pub(super) width: u32,
    pub(super) wide_nodes: f64,
    /// A bit for each site that could run all of it.
    pub(super) helpers: u64,
}

pub(super) fn demand(parts: &Parts, site: SiteId, capacity: &SiteCapacity) -> Demand {
    let state = &parts.sites[site];
    let mut demand = Demand {
        core_seconds: Some(0.0),
        node_seconds: Some(0.0),
        width: 1,
        helpers: u64::MAX,
        ..Demand::default()
    };
    for (id, first) in parts.backlog.heads() {
        let (needs, footprint) = (*first.needs, first.needs.footprint);
        let would_order =
            |state: &SiteState| state.could_hold(&needs) && !first.has_lacked_room_at(state.id);
        let holders = parts.sites.iter().filter(|other| would_order(other));
        let has_plainer_site = holders
            .clone()
            .any(|other| other.stopped.is_none() && other.site.gpus_per_node.unwrap_or(0) == 0);
        // GPU hours are dear. They go to other tasks only where nothing else can run those.
        let would_waste_gpus =
            capacity.node.gpus > 0 && first.size().gpus == 0 && needs.named_sites.is_none();
        if !would_order(state) || (would_waste_gpus && has_plainer_site) {
            continue;
        }
        let tasks = parts.backlog.len_of(id) as f64;
        let copies = tasks * f64::from(footprint.copies_on(capacity.node));
        let cores = copies * f64::from(first.size().cores);
        let nodes = tasks * footprint.nodes_filled(capacity.node).min(capacity.most_nodes.into());
        let width = footprint.width_on(capacity.node).min(capacity.most_nodes);
        let declared = needs.time.or(state.site.task_time.map(|time| time.0));
        let known = parts.backlog.mean_time(id.0).filter(|_| id.1 == Lane::Main).or(declared);
        let add =
            |sum: Option<f64>, n: f64, time: Option<Duration>| Some(sum? + n * time?.as_secs_f64());
        // A queue's tasks differ a little.
        let sizes = parts.backlog.window(id).iter().take(64).map(|waiting| waiting.size());
        let largest = sizes.max_by_key(|size| size.memory).unwrap_or(first.size());
        let at_once =
            u64::from(Footprint { size: largest, ..footprint }.count_in(capacity.node).max(1));
        demand.memory += copies * largest.memory as f64;
        demand.node_memory = demand.node_memory.max(largest.memory.saturating_mul(at_once));
        demand.tasks += tasks;
        demand.cores += cores;
        demand.nodes += nodes;
        demand.width = demand.width.max(width);
        demand.wide_nodes += if width > 1 { nodes } else { 0.0 };
        demand.core_seconds = add(demand.core_seconds, cores, known);
        demand.node_seconds = add(demand.node_seconds, nodes, declared);
        demand.longest = demand.longest.max(declared.unwrap_or_default());
        demand.helpers &= holders.map(|other| 1 << other.id.0).sum::<u64>();
    }
    demand
}
