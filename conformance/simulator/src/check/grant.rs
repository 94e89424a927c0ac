//! What a task takes of each node as it starts, against what the node was granted.

use std::collections::BTreeSet;

use coaster_engine::Footprint;
use coaster_engine::units::Gpus;
use coaster_protocol::{Size, World};
use coaster_worker::state::Start;

use super::{Check, require};
use crate::Scenario;
use crate::link::index_of;
use crate::worker::{Worker, gpu_part};

/// A worker that `is_lost` goes on with its tasks, and their ranks' room has gone to others.
pub(super) fn check(
    scenario: &Scenario,
    (workers, index): (&[Worker], usize),
    start: &Start,
    batch: usize,
    is_lost: impl Fn(usize) -> bool,
) -> Check {
    let (worker, assignment) = (&workers[index], &start.assignment);
    let (task, wanted) =
        (assignment.attempt.task, scenario.batches[batch].requirements.footprint());
    let others = assignment.world().into_iter().flat_map(|world| &world.members[1..]);
    let others = others.map(|member| (index_of(member.worker), member.size));
    for (place, size) in [(index, assignment.size)].into_iter().chain(others) {
        let (host, site) = (&workers[place], &scenario.places[worker.site].site);
        let slots = site.tasks_per_node.map_or(host.grant.slots, |tasks| tasks.get());
        let cores = host.grant.cores.max(if site.oversubscribe { slots } else { 0 });
        let guests = host.guests.iter().filter(|guest| !is_lost(guest.lead));
        let used = guests.fold(host.used.plus(size), |sum, guest| sum.plus(guest.size));
        let allowed = Size { slots, cores, ..host.grant };
        let is_moot = is_lost(index) || is_lost(place) || host.is_gone;
        require!(
            Grant,
            used.fits(allowed) || (is_moot && host.used.fits(allowed)),
            "task {task} makes it {used:?} of {allowed:?}"
        );
    }
    require!(Grant, !worker.running.contains_key(&start.slot), "task {task} shares its slot");

    let is_free = |gpu: &&usize| {
        let sharers = worker.running.values().filter(|it| it.gpus.contains(gpu));
        let parts = sharers.map(|it| it.gpu_part).chain([gpu_part(&wanted)]);
        **gpu < worker.grant.gpus as usize && parts.sum::<u16>() <= Gpus::ONE
    };
    let gpus = BTreeSet::from_iter(start.gpus.iter().filter(is_free)).len() as u32;
    let due = if wanted.is_mpi() { assignment.size.gpus } else { wanted.size.gpus };
    require!(Grant, gpus == due, "task {task} gets the GPUs {:?}", start.gpus);
    let is_whole =
        assignment.world().map_or(!wanted.is_mpi(), |world| has_its_ranks(world, &wanted, workers));
    require!(Grant, is_whole, "task {task} gets {:?}", assignment.layout);
    Ok(())
}

fn has_its_ranks(World { members, .. }: &World, wanted: &Footprint, workers: &[Worker]) -> bool {
    let hosts = || members.iter().map(|member| (member, &workers[index_of(member.worker)]));
    let nodes = BTreeSet::from_iter(hosts().map(|(_, host)| host.node)).len();
    BTreeSet::from_iter(hosts().map(|(_, host)| (host.site, host.job))).len() == 1
        && nodes == members.len()
        && wanted.nodes.is_none_or(|due| nodes == due as usize)
        && wanted.ranks.is_none_or(|due| members.iter().map(|it| it.ranks).sum::<u32>() == due)
        && members.iter().all(|it| (1..=wanted.count_in(it.size)).contains(&it.ranks))
        && (wanted.nodes.is_none()
            || hosts().all(|(it, host)| it.size.cores >= host.capacity.cores))
}
