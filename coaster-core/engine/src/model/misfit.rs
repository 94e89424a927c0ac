//! The refusal of a task that no site could ever hold.

use std::time::Duration;

use super::footprint::Footprint;
use super::problem::Problem;
use super::site::{Site, SiteCapacity};
use super::task::Requirements;
use super::text::count;
use super::units::{Bytes, Span};

impl SiteCapacity {
    pub(crate) fn holds(&self, footprint: &Footprint, time: Option<Duration>) -> bool {
        self.has_room_for(footprint) && self.pilot_time.is_none_or(|longest| time <= Some(longest))
    }

    fn has_room_for(&self, footprint: &Footprint) -> bool {
        footprint.size.fits(self.largest)
            && (!footprint.is_mpi()
                || (footprint.count_in(self.largest) >= footprint.least_per_node()
                    && footprint.width_on(self.largest) <= self.most_nodes))
    }
}

/// Why no site could hold such a task. A site whose capacity is unknown might.
pub fn misfit<'a>(
    wanted: &Requirements,
    sites: impl Iterator<Item = (&'a Site, Option<&'a SiteCapacity>)> + Clone,
) -> Option<Problem> {
    if let Some((ranks, nodes)) =
        wanted.ranks.zip(wanted.nodes).filter(|(ranks, nodes)| ranks < nodes)
    {
        let what = format!("the task asks for {} on {nodes} nodes", count(ranks, "rank"));
        return Some(Problem::new(what).remedy("give each node a rank, or leave `nodes` out"));
    }
    let allowed =
        sites.clone().filter(|(site, _)| wanted.sites.is_empty() || wanted.names(&site.name));
    let capacities: Vec<_> =
        allowed.map(|(site, capacity)| Some((site, capacity?))).collect::<Option<_>>()?;
    let footprint @ Footprint { size, .. } = wanted.footprint();
    if capacities.iter().any(|(_, capacity)| capacity.holds(&footprint, wanted.time)) {
        return None;
    }
    let nearness = |capacity @ SiteCapacity { largest, pilot_time, .. }: &SiteCapacity| {
        (
            capacity.has_room_for(&footprint),
            size.fits(*largest),
            largest.gpus.min(size.gpus),
            largest.cores,
            largest.memory,
            *pilot_time,
        )
    };
    let Some((site, capacity)) =
        capacities.into_iter().max_by_key(|(_, capacity)| nearness(capacity))
    else {
        let names: Vec<&str> = sites.map(|(site, _)| &*site.name).collect();
        return Some(
            Problem::new(format!("the task may run only on {}", wanted.sites.join(" or ")))
                .remedy(format!("name one of this run's sites: {}", names.join(", "))),
        );
    };
    let has = capacity.largest;
    if size.fits(has) && !capacity.has_room_for(&footprint) {
        return Some(too_many_ranks(&footprint, site, capacity));
    }
    let (asks, has, key) = match (wanted.time, capacity.pilot_time) {
        _ if size.gpus > has.gpus => {
            (count(size.gpus, "GPU"), has.gpus.to_string(), "gpus_per_node")
        }
        _ if size.cores > has.cores => {
            let key = if site.is_batch() { "cores_per_node" } else { "-j" };
            (count(size.cores, "core"), has.cores.to_string(), key)
        }
        (Some(time), Some(longest)) if size.memory <= has.memory => {
            (Span(time).to_string(), format!("pilots of {}", Span(longest)), "pilot_time")
        }
        _ => {
            let asks = format!("{} of memory", Bytes(size.memory));
            (asks, Bytes(has.memory).to_string(), "memory_per_node")
        }
    };
    let what = format!("the task asks for {asks}, and the largest site, {}, has {has}", site.name);
    Some(Problem::new(what).remedy(format!("ask for less, raise {key}, or use another site")))
}

fn too_many_ranks(footprint: &Footprint, site: &Site, capacity: &SiteCapacity) -> Problem {
    let (name, each) = (&site.name, footprint.count_in(capacity.largest));
    if each < footprint.least_per_node() {
        let asks = footprint.least_per_node();
        let what = format!(
            "the task asks for {asks} ranks a node, and a node of site {name} holds {each}"
        );
        return Problem::new(what).remedy("ask for more `nodes`, or for fewer or smaller ranks");
    }
    let nodes = count(footprint.width_on(capacity.largest), "node");
    let asks = match (footprint.ranks, footprint.nodes) {
        (Some(ranks), None) => format!("{ranks} ranks, which take {nodes}"),
        _ => nodes,
    };
    let remedy = match site.is_batch() {
        true if capacity.facts.is_one_node_only => "set max_nodes, for a request that spans nodes",
        true if site.given.contains("max_nodes") => "ask for less, or raise max_nodes",
        true => "ask for less, or choose a larger queue",
        false => "ask for less, or run it through a batch scheduler",
    };
    let most = capacity.most_nodes;
    Problem::new(format!("the task asks for {asks}, and a pilot of site {name} has at most {most}"))
        .remedy(remedy)
}
