//! Which of a job's CPUs and GPUs a step gets.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::allocation::Node;
use crate::slurm::syntax::values::Gpus;

/// What `srun` asks for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(in crate::slurm) struct Wish {
    pub(in crate::slurm) tasks: Option<u32>,
    /// The least and the most.
    pub(in crate::slurm) nodes: Option<(u32, u32)>,
    pub(in crate::slurm) tasks_per_node: Option<u32>,
    pub(in crate::slurm) cpus_per_task: u32,
    pub(in crate::slurm) gpus: Gpus,
    /// Empty for any.
    pub(in crate::slurm) hosts: Vec<String>,
    pub(in crate::slurm) excluded: Vec<String>,
    /// So many of the job's first nodes are passed over.
    pub(in crate::slurm) skipped: u32,
    /// It may use what other steps do, and they what it does.
    pub(in crate::slurm) overlaps: bool,
    /// It may have more tasks than there are CPUs.
    pub(in crate::slurm) overcommits: bool,
}

/// A step's part of one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Seat {
    /// Its place among the job's.
    pub(super) node: usize,
    pub(super) tasks: u32,
    pub(super) cpus: u32,
    /// Their places among the job's on that node. Empty if it asked for none, and so sees all.
    pub(super) gpus: Vec<u32>,
}

#[derive(Clone)]
struct Room {
    cpus: u32,
    gpus: Vec<u32>,
}

pub(super) struct Seating {
    nodes: Vec<Node>,
    free: Vec<Room>,
}

fn empty(nodes: &[Node]) -> Vec<Room> {
    nodes.iter().map(|node| Room { cpus: node.cpus, gpus: (0..node.gpus).collect() }).collect()
}

impl Seating {
    pub(super) fn new(nodes: Vec<Node>) -> Seating {
        Seating { free: empty(&nodes), nodes }
    }

    /// Absent while other steps are in the way. The error says why it could never start.
    pub(super) fn take(&mut self, wish: &Wish) -> Result<Option<Vec<Seat>>, String> {
        let alone = self.place(wish, &empty(&self.nodes))?;
        if wish.overlaps {
            return Ok(Some(alone));
        }
        let seats = self.place(wish, &self.free).ok();
        for seat in seats.iter().flatten() {
            let room = &mut self.free[seat.node];
            room.cpus -= seat.cpus;
            room.gpus.retain(|gpu| !seat.gpus.contains(gpu));
        }
        Ok(seats)
    }

    pub(super) fn give_back(&mut self, wish: &Wish, seats: &[Seat]) {
        for seat in seats.iter().filter(|_| !wish.overlaps) {
            let room = &mut self.free[seat.node];
            room.cpus += seat.cpus;
            room.gpus.extend(&seat.gpus);
            room.gpus.sort_unstable();
        }
    }

    fn place(&self, wish: &Wish, rooms: &[Room]) -> Result<Vec<Seat>, String> {
        if wish.hosts.iter().any(|host| self.nodes.iter().all(|node| node.name != *host)) {
            return Err("Requested node configuration is not available".to_owned());
        }
        let is_allowed = |&node: &usize| {
            let name = &self.nodes[node].name;
            (wish.hosts.is_empty() || wish.hosts.contains(name)) && !wish.excluded.contains(name)
        };
        let mut nodes = Vec::from_iter((wish.skipped as usize..rooms.len()).filter(is_allowed));
        let allowed = nodes.len() as u32;
        let (least, most) =
            wish.nodes.unwrap_or((if wish.hosts.is_empty() { 1 } else { allowed }, allowed));
        if least > allowed {
            return Err(format!("Only allocated {allowed} nodes asked for {least}"));
        }
        let most = most.min(allowed);
        let tasks = wish.tasks.unwrap_or(most.saturating_mul(wish.tasks_per_node.unwrap_or(1)));
        let (least, most) = (least.min(tasks), most.min(tasks));
        let capacity = |node: usize| {
            let Room { cpus, gpus } = &rooms[node];
            let by_cpus = if wish.overcommits { tasks } else { cpus / wish.cpus_per_task };
            let by_gpus = (gpus.len() as u32).checked_div(wish.gpus.per_task).unwrap_or(u32::MAX);
            let has_gpus = wish.gpus.on_node(most, 1) <= gpus.len() as u32;
            by_cpus.min(by_gpus).min(wish.tasks_per_node.unwrap_or(tasks)) * u32::from(has_gpus)
        };
        nodes.retain(|&node| capacity(node) > 0);
        // In Slurm a step takes its nodes whole, so steps that run side by side have one each.
        nodes.sort_by_key(|&node| self.nodes[node].cpus - rooms[node].cpus);
        let hold_all = |nodes: &[usize]| {
            nodes.iter().take(most as usize).map(|&it| u64::from(capacity(it))).sum::<u64>()
                >= tasks.into()
        };
        if !hold_all(&nodes) {
            nodes.sort_by_key(|&node| Reverse(capacity(node)));
        }
        if !hold_all(&nodes) || nodes.len() < least as usize {
            return Err(match wish.gpus.on_node(most, 1) {
                0 => "More processors requested than permitted".to_owned(),
                _ => "More processors or GPUs requested than the job has".to_owned(),
            });
        }
        nodes.truncate(most as usize);
        nodes.sort_unstable();
        let turns = (0..).flat_map(|round| {
            nodes.iter().enumerate().filter(move |(_, node)| capacity(**node) > round)
        });
        let mut counts = vec![0; nodes.len()];
        turns.take(tasks as usize).for_each(|(place, _)| counts[place] += 1);
        let seat = |(&node, tasks): (&usize, u32)| {
            let (room, gpus) = (&rooms[node], wish.gpus.on_node(nodes.len() as u32, tasks));
            let cpus = tasks.saturating_mul(wish.cpus_per_task).min(room.cpus);
            let gpus =
                room.gpus.get(..gpus as usize).ok_or("More GPUs requested than the job has")?;
            Ok(Seat { node, tasks, cpus, gpus: gpus.to_vec() })
        };
        nodes.iter().zip(counts).map(seat).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(cpus: &[u32], gpus: u32) -> Seating {
        let node = |(i, &cpus)| Node { name: format!("n{i}"), cpus, tasks: cpus, gpus };
        Seating::new(cpus.iter().enumerate().map(node).collect())
    }

    fn tasks(count: u32) -> Wish {
        Wish { tasks: Some(count), cpus_per_task: 1, ..Wish::default() }
    }

    fn layout(seats: Option<Vec<Seat>>) -> Vec<(usize, u32)> {
        seats.unwrap().iter().map(|seat| (seat.node, seat.tasks)).collect()
    }

    #[test]
    fn tasks_are_spread_as_evenly_as_the_nodes_allow() {
        assert_eq!(layout(job(&[4, 2], 0).take(&tasks(4)).unwrap()), [(0, 2), (1, 2)]);
        assert_eq!(layout(job(&[8, 3], 0).take(&tasks(11)).unwrap()), [(0, 8), (1, 3)]);
        let on_one = Wish { nodes: Some((1, 1)), ..tasks(4) };
        assert_eq!(layout(job(&[2, 4], 0).take(&on_one).unwrap()), [(1, 4)]);
        assert!(job(&[2, 3], 0).take(&on_one).is_err());
    }

    #[test]
    fn steps_side_by_side_take_idle_nodes_first() {
        let mut job = job(&[8, 8], 0);
        assert_eq!([(); 2].map(|()| layout(job.take(&tasks(1)).unwrap())), [[(0, 1)], [(1, 1)]]);
    }

    #[test]
    fn a_step_waits_for_cpus_and_gpus_that_others_have() {
        let (mut job, wish) =
            (job(&[4], 2), Wish { gpus: Gpus { total: 1, ..Gpus::default() }, ..tasks(1) });
        let [first, second] = [(); 2].map(|()| job.take(&wish).unwrap().unwrap());
        assert_eq!((&first[0].gpus[..], &second[0].gpus[..]), (&[0][..], &[1][..]));
        assert_eq!((job.take(&wish), job.take(&tasks(3))), (Ok(None), Ok(None)));
        assert!(job.take(&Wish { overlaps: true, ..tasks(4) }).unwrap().is_some());
        job.give_back(&wish, &first);
        assert_eq!(job.take(&wish), Ok(Some(first)));
    }
}
