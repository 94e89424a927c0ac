//! Which of a worker's cores each task gets.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::topology::Core;

/// What counts as one core of a task: a physical core, or a thread where those are too few.
struct Unit {
    cpus: Vec<usize>,
    numa_node: usize,
    /// Its physical core's number.
    core: usize,
    tasks: u32,
}

pub(super) struct Cores {
    units: Vec<Unit>,
    /// The NUMA node of the GPU at each place of the grant.
    gpu_nodes: Vec<Option<usize>>,
}

impl Cores {
    /// For a worker that hands out `capacity` cores.
    pub(super) fn new(cores: &[Core], gpu_nodes: Vec<Option<usize>>, capacity: usize) -> Cores {
        let threads = if capacity <= cores.len() { usize::MAX } else { 1 };
        let units = cores.iter().enumerate().flat_map(|(core, Core { numa_node, cpus })| {
            let unit = move |cpus| Unit { cpus, numa_node: *numa_node, core, tasks: 0 };
            cpus.chunks(threads).map(<[usize]>::to_vec).map(unit)
        });
        Cores { units: units.collect(), gpu_nodes }
    }

    /// Returns the units for a task with the GPUs at these places. They are shared only if too few
    /// are free, and span NUMA nodes only if none has room.
    pub(super) fn take(&mut self, count: usize, gpus: &[usize]) -> Vec<usize> {
        let mut free = BTreeMap::<usize, usize>::new();
        let mut busy_threads = BTreeMap::<usize, u32>::new();
        for unit in &self.units {
            *free.entry(unit.numa_node).or_default() += usize::from(unit.tasks == 0);
            *busy_threads.entry(unit.core).or_default() += unit.tasks;
        }
        let preference = |(&node, &free): (&usize, &usize)| {
            let is_there = |gpu: &&Option<usize>| **gpu == Some(node);
            let own = gpus.iter().filter_map(|&place| self.gpu_nodes.get(place));
            let own = own.filter(is_there).count();
            // The cores beside other GPUs are kept for the tasks that will use those.
            let others = self.gpu_nodes.iter().filter(is_there).count() - own;
            // The tightest fit leaves room for a wide task.
            (node, (free < count, Reverse(own), others, free.abs_diff(count), node))
        };
        let preferences: BTreeMap<_, _> = free.iter().map(preference).collect();
        let mut chosen: Vec<usize> = (0..self.units.len()).collect();
        chosen.sort_by_key(|&place| {
            let unit = &self.units[place];
            (unit.tasks, preferences[&unit.numa_node], busy_threads[&unit.core])
        });
        chosen.truncate(count);
        chosen.iter().for_each(|&place| self.units[place].tasks += 1);
        chosen
    }

    pub(super) fn give_back(&mut self, units: &[usize]) {
        units.iter().for_each(|&place| self.units[place].tasks -= 1);
    }

    pub(super) fn cpus(&self, units: &[usize]) -> impl Iterator<Item = usize> {
        units.iter().flat_map(|&place| self.units[place].cpus.iter().copied())
    }
}
