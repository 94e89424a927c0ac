//! A scheduler's queues, and the choice among them.

use coaster_engine::site::{Bounds, Facts, Limits, Site};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Queue {
    pub name: String,
    pub(crate) is_default: bool,
    pub is_open: bool,
    pub facts: Facts,
    /// The parallel environments that it takes as a site's `pe`.
    pub pes: Vec<String>,
}

impl Queue {
    pub(crate) fn is_used_by(&self, site: &Site) -> bool {
        match &site.queue {
            Some(names) => names.split(',').any(|name| name.split('@').next() == Some(&self.name)),
            None => self.is_default,
        }
    }

    /// Of several that a job may go to, the first whose pilots are nearest to what the site wants.
    pub(crate) fn best<'a>(
        queues: impl DoubleEndedIterator<Item = &'a Queue>,
        site: &Site,
    ) -> Option<&'a Queue> {
        queues.rev().max_by_key(|queue| {
            let capacity =
                site.capacity(&queue.facts).ok().filter(|capacity| capacity.cores.is_some());
            capacity.map(|capacity| {
                let is_raised = capacity.max_nodes > site.max_nodes.get()
                    || capacity.pilot_time > Some(site.pilot_time.0);
                let is_small = std::cmp::Reverse(capacity.min_nodes);
                (
                    queue.is_open,
                    !is_raised,
                    capacity.pilot_time,
                    is_small,
                    capacity.cores,
                    capacity.max_nodes,
                )
            })
        })
    }
}

/// The facts of a set of nodes, given as how many have which cores and memory.
pub(crate) fn node_facts(nodes: impl IntoIterator<Item = (u32, u32, Option<u64>)>) -> Facts {
    let mut by_cores = std::collections::BTreeMap::<u32, (u32, Option<u64>)>::new();
    for (count, cores, memory) in
        nodes.into_iter().filter(|&(count, cores, _)| count > 0 && cores > 0)
    {
        let (total, least) = by_cores.entry(cores).or_default();
        *total = total.saturating_add(count);
        *least = least.iter().copied().chain(memory).min();
    }
    let nodes = by_cores.values().map(|&(count, _)| count).reduce(u32::saturating_add);
    let commonest = by_cores.iter().rev().max_by_key(|(_, (count, _))| count);
    Facts {
        cores: commonest.map(|(&cores, _)| cores),
        memory: commonest.and_then(|(_, &(_, memory))| memory),
        most_cores: by_cores.keys().copied().max(),
        nodes,
        limits: Limits { nodes: Bounds::at_most(nodes), ..Limits::default() },
        ..Facts::default()
    }
}
