//! Tasks with ranks on several workers of one pilot. One worker runs the command, and on the
//! others the engine keeps the ranks' room free.

use std::cmp::Reverse;

use coaster_protocol::{Member, ToWorker, WorkerId, World};

use crate::parts::{Attempt, Departure, Parts, Room, Waiting, Worker};

/// The workers with which this one can share a task, itself among them.
pub(super) fn crew<'a>(parts: &'a Parts, worker: &'a Worker) -> impl Iterator<Item = &'a Worker> {
    let pilot = parts.sites.pilot(worker.record.pilot);
    let fellows = pilot.into_iter().flat_map(|pilot| &pilot.workers).map(|&id| &parts.workers[id]);
    fellows.chain(pilot.is_none().then_some(worker)).filter(|worker| worker.takes_tasks())
}

/// How far a worker with so many places goes towards [`wanted`].
pub(super) fn worth(waiting: &Waiting, places: u32) -> u32 {
    if waiting.needs.footprint.nodes.is_some() { places.min(1) } else { places }
}

/// Nodes, or else ranks.
pub(super) fn wanted(waiting: &Waiting) -> u32 {
    waiting.needs.footprint.nodes.or(waiting.needs.footprint.ranks).unwrap_or(1)
}

/// Whether the worker's pilot could hold the task, were it empty. Nodes that have yet to join count
/// as its like, or small tasks would fill the first node of a pilot that was ordered for this one.
pub(super) fn pilot_holds(parts: &Parts, worker: &Worker, waiting: &Waiting) -> bool {
    let places = |worker: &Worker| Room::empty(worker.record.capacity).places_for(waiting);
    let mut sum = nodes_to_join(parts, worker).saturating_mul(worth(waiting, places(worker)));
    crew(parts, worker).any(|worker| {
        sum = sum.saturating_add(worth(waiting, places(worker)));
        sum >= wanted(waiting)
    })
}

fn nodes_to_join(parts: &Parts, worker: &Worker) -> u32 {
    let pilot = parts.sites.pilot(worker.record.pilot);
    pilot.map_or(0, |pilot| pilot.nodes_to_join(&parts.sites[worker.site], parts.now()))
}

/// Shares the task's ranks out among as few as can be of these workers, given the places on each.
pub(super) fn spread<T>(waiting: &Waiting, mut offers: Vec<(T, u32)>) -> Option<Vec<(T, u32)>> {
    offers.retain(|&(_, places)| places > 0);
    offers.sort_by_key(|&(_, places)| Reverse(places));
    let footprint = &waiting.needs.footprint;
    if let Some(nodes) = footprint.nodes {
        offers.truncate(nodes as usize);
        if let Some(ranks) = footprint.ranks {
            for (index, (_, own)) in (0..).zip(&mut offers) {
                *own = ranks / nodes + u32::from(index < ranks % nodes);
            }
        }
        return (offers.len() == nodes as usize).then_some(offers);
    }
    let mut left = wanted(waiting);
    offers.retain_mut(|(_, ranks)| {
        *ranks = left.min(*ranks);
        left -= *ranks;
        *ranks > 0
    });
    (left == 0).then_some(offers)
}

/// Where the task's ranks would go, if it can start on these workers now.
pub(super) fn world<'a>(
    waiting: &Waiting,
    workers: impl Iterator<Item = &'a Worker>,
) -> Option<World> {
    let offers = workers.map(|worker| (worker, worker.room.places_for(waiting)));
    let member = |(worker, ranks): (&Worker, u32)| Member {
        worker: worker.id(),
        node: worker.record.node.clone(),
        ranks,
        size: worker.room.size_of_ranks(waiting, ranks),
    };
    let members = spread(waiting, offers.collect())?.into_iter().map(member).collect();
    Some(World { cores_per_rank: waiting.size().cores, members })
}

fn departure(parts: &Parts, worker: &Worker) -> Departure {
    if worker.is_at_deadline(parts.now()) { Departure::AtDeadline } else { Departure::Early }
}

/// Ends the attempts that have ranks on a worker which is going.
pub(super) fn end_guests(parts: &mut Parts, id: WorkerId) {
    let how = departure(parts, &parts.workers[id]);
    for (lead, task) in parts.workers[id].guests.clone() {
        if parts.attempts.note_lost_member(lead, task, how) {
            parts.effects.send(lead, ToWorker::Kill(task));
        }
    }
}

/// Whether an attempt's failure is to be laid to one of its other nodes. A launcher may notice the
/// loss of one before we have given it up.
pub(super) fn lost_member(parts: &Parts, attempt: &Attempt) -> Option<Departure> {
    let has_gone = |member: &Member| match parts.workers.get(member.worker) {
        Some(worker) if worker.is_connected() && worker.is_staying() => None,
        Some(worker) => Some(departure(parts, worker)),
        None => Some(Departure::Early),
    };
    attempt.lost_member.or_else(|| attempt.seat.other_members().iter().find_map(has_gone))
}
