//! Which nodes are free, and where a shape fits on them.

use std::collections::{BTreeMap, BTreeSet};

use super::{Chunk, NodeSpec, PerSlot, Request, Shape, Share};

#[derive(Clone, Debug)]
pub struct Node {
    pub spec: NodeSpec,
    pub lost: bool,
    /// An exclusive job has it.
    pub reserved: bool,
    cores: Vec<bool>,
    gpus: Vec<bool>,
    free: Room,
}

impl Node {
    pub(crate) fn used_cores(&self) -> u32 {
        self.spec.cores - self.free.cores
    }

    pub(crate) fn used_memory_mb(&self) -> u64 {
        self.spec.memory_mb - self.free.memory_mb
    }
}

#[derive(Clone, Copy, Debug)]
struct Room {
    cores: u32,
    memory_mb: u64,
    gpus: u32,
}

impl Room {
    fn of(spec: &NodeSpec) -> Self {
        Self { cores: spec.cores, memory_mb: spec.memory_mb, gpus: spec.gpus }
    }

    fn less(self, chunk: &Chunk) -> Option<Self> {
        Some(Self {
            cores: self.cores.checked_sub(chunk.cores)?,
            memory_mb: self.memory_mb.checked_sub(chunk.memory_mb)?,
            gpus: self.gpus.checked_sub(chunk.gpus)?,
        })
    }
}

/// A node's index and what to take from it, for each share.
pub(super) type Plan = Vec<(usize, Chunk)>;

#[derive(Clone, Debug)]
pub(super) struct Pool {
    pub(super) nodes: Vec<Node>,
    spread: bool,
    /// Nodes with a free core, the preferred first, so that placing skips the full ones.
    open: BTreeSet<(u32, usize)>,
}

impl Pool {
    pub(super) fn new(specs: Vec<NodeSpec>, spread: bool) -> Self {
        let node = |spec: NodeSpec| Node {
            lost: false,
            reserved: false,
            cores: vec![false; spec.cores as usize],
            gpus: vec![false; spec.gpus as usize],
            free: Room::of(&spec),
            spec,
        };
        let open = (0..specs.len()).map(|index| (0, index)).collect();
        Self { nodes: specs.into_iter().map(node).collect(), spread, open }
    }

    pub(super) fn is_full(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn plan(&self, request: &Request) -> Option<Plan> {
        let Request { shape, hosts, exclusive, .. } = request;
        let open = self.open.iter().map(|&(_, index)| (index, &self.nodes[index]));
        let usable = open.filter(|(index, node)| {
            (!exclusive || node.used_cores() == 0) && (hosts.is_empty() || hosts.contains(index))
        });
        fit(shape, usable.map(|(index, node)| (index, node.free)))
    }

    pub(super) fn plan_when_idle(&self, shape: &Shape, nodes: usize) -> Option<Plan> {
        fit(shape, self.nodes.iter().take(nodes).map(|node| Room::of(&node.spec)).enumerate())
    }

    pub(super) fn take(&mut self, plan: Plan, exclusive: bool) -> Vec<Share> {
        let share = |(index, chunk): (usize, Chunk)| {
            self.change(index, |node| {
                node.reserved = exclusive;
                node.free = node.free.less(&chunk).expect("the plan fits");
                let cores = claim(&mut node.cores, chunk.cores);
                let gpus = claim(&mut node.gpus, chunk.gpus);
                Share { node: index, cores, gpus, memory_mb: chunk.memory_mb }
            })
        };
        plan.into_iter().map(share).collect()
    }

    pub(super) fn release(&mut self, shares: &[Share]) {
        for share in shares {
            self.change(share.node, |node| {
                node.reserved = false;
                node.free.cores += share.cores.len() as u32;
                node.free.gpus += share.gpus.len() as u32;
                node.free.memory_mb += share.memory_mb;
                share.cores.iter().for_each(|&core| node.cores[core as usize] = false);
                share.gpus.iter().for_each(|&gpu| node.gpus[gpu as usize] = false);
            });
        }
    }

    pub(super) fn change<T>(&mut self, index: usize, edit: impl FnOnce(&mut Node) -> T) -> T {
        let key = |node: &Node| (if self.spread { node.used_cores() } else { 0 }, index);
        let node = &mut self.nodes[index];
        self.open.remove(&key(node));
        let result = edit(node);
        if !node.lost && !node.reserved && node.free.cores > 0 {
            self.open.insert(key(node));
        }
        result
    }
}

fn claim(busy: &mut [bool], count: u32) -> Vec<u32> {
    let free = (0..).zip(busy).filter(|(_, busy)| !**busy).take(count as usize);
    free.map(|(id, busy)| {
        *busy = true;
        id
    })
    .collect()
}

fn fit(shape: &Shape, rooms: impl Iterator<Item = (usize, Room)> + Clone) -> Option<Plan> {
    if shape.chunks().iter().any(|chunk| chunk.count == 0 || chunk.cores == 0) {
        return None;
    }
    match shape {
        Shape::Chunks { chunks, scatter } => fit_chunks(chunks, *scatter, rooms),
        Shape::Slots { each, per_slot, nodes, round_robin } => {
            fit_slots(each, *per_slot, *nodes, *round_robin, rooms)
        }
    }
    .filter(|plan| !plan.is_empty())
}

fn fit_chunks(
    chunks: &[Chunk],
    scatter: bool,
    rooms: impl Iterator<Item = (usize, Room)> + Clone,
) -> Option<Plan> {
    let mut plan = Plan::new();
    let mut touched = BTreeMap::new();
    for chunk in chunks {
        let mut rooms = rooms.clone();
        let mut wanted = chunk.count;
        while wanted > 0 {
            let (node, room) = rooms.next()?;
            while wanted > 0 && !(scatter && touched.contains_key(&node)) {
                let Some(rest) = touched.get(&node).unwrap_or(&room).less(chunk) else { break };
                touched.insert(node, rest);
                plan.push((node, *chunk));
                wanted -= 1;
            }
        }
    }
    Some(plan)
}

fn fit_slots(
    each: &Chunk,
    per_slot: PerSlot,
    nodes: Option<u32>,
    round_robin: bool,
    rooms: impl Iterator<Item = (usize, Room)>,
) -> Option<Plan> {
    let mut usable = rooms.filter_map(|(node, room)| {
        let rest = room.less(each)?;
        let by_memory = rest.memory_mb.checked_div(per_slot.memory_mb).unwrap_or(u64::MAX);
        let by_gpus = rest.gpus.checked_div(per_slot.gpus).unwrap_or(u32::MAX);
        let slots =
            (room.cores / each.cores).min(by_gpus).min(by_memory.try_into().unwrap_or(u32::MAX));
        (slots > 0).then_some((node, slots))
    });
    let total = |hosts: &[(usize, u32)]| hosts.iter().map(|host| host.1).sum::<u32>();
    let mut hosts: Vec<(usize, u32)> = Vec::new();
    match nodes {
        Some(count) => {
            hosts.extend(usable.by_ref().take(count as usize));
            if hosts.len() < count as usize || count > each.count {
                return None;
            }
            while total(&hosts) < each.count {
                let next = usable.next()?;
                let smallest = hosts.iter_mut().min_by_key(|host| host.1)?;
                if next.1 > smallest.1 {
                    *smallest = next;
                }
            }
        }
        None if round_robin => hosts.extend(usable.take(each.count as usize)),
        None => {
            let mut found = 0;
            while found < each.count {
                let host = usable.next()?;
                found += host.1;
                hosts.push(host);
            }
        }
    }
    if total(&hosts) < each.count {
        return None;
    }
    let mut slots = vec![1; hosts.len()];
    let mut left = each.count - hosts.len() as u32;
    while left > 0 {
        for (slots, (_, most)) in slots.iter_mut().zip(&hosts) {
            let more = (most - *slots).min(if round_robin { 1 } else { left }).min(left);
            *slots += more;
            left -= more;
        }
    }
    let share = |slots: u32| Chunk {
        count: each.count,
        cores: each.cores * slots,
        memory_mb: each.memory_mb + per_slot.memory_mb * u64::from(slots),
        gpus: each.gpus + per_slot.gpus * slots,
    };
    Some(hosts.iter().map(|host| host.0).zip(slots.into_iter().map(share)).collect())
}
