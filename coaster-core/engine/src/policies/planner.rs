//! How many pilots a site should have. There is no slow start: each site orders for all the
//! waiting work that it could run, so none that is slow or full holds a task back, and whatever
//! proves surplus is cancelled.

use std::num::NonZeroU32;
use std::time::Duration;

use super::demand::{Demand, demand};
use super::outlook::nodes_to_keep;
use super::pilots::release;
use super::progress::blame_for_no_task;
use super::status::{first_for, why_unsuited};
use crate::model::{Allocation, Problem, SchedulerKind, SiteCapacity, SiteId};
use crate::parts::{Parts, Pilot, PilotSize, Stage};

/// Demand often returns within moments, and a place in the queue is worth keeping that long.
const SURPLUS_GRACE: Duration = Duration::from_secs(10);

/// Time for a pilot to start and to stop.
const OVERHEAD: Duration = Duration::from_mins(1);

pub(crate) fn plan(parts: &mut Parts, site: SiteId) {
    let Some(capacity) = parts.sites[site].capacity.clone() else { return };
    let demand = demand(parts, site, &capacity);
    release_idle(parts, site, &demand);
    let state = &parts.sites[site];
    let on_order: u32 =
        parts.sites.pilots_of(site).map(|pilot| pilot.nodes_to_come(parts.now())).sum();
    let mut is_queue_full = false;
    let wanted = if state.site.allocation == Allocation::Static {
        let has_work = demand.tasks > 0.0
            || (parts.lifecycle.is_input_open()
                && parts.sites.pilots_of(site).count() == 0
                && state.node_seconds == 0.0);
        if has_work { capacity.max_pilots.saturating_mul(capacity.max_nodes) } else { 0 }
    } else {
        let useful = nodes_within_caps(parts, site, &demand, 1.0);
        // Smaller pilots, on order or at work, do nothing for a task of several nodes.
        let wide = useful.min(demand.wide_nodes.ceil() as u32);
        let wide_on_order =
            parts.sites.pilots_of(site).map(|pilot| wide_to_come(parts, pilot, &demand)).sum();
        let surplus = (on_order.saturating_sub(useful), u32::saturating_sub(wide_on_order, wide));
        cancel_surplus(parts, site, &demand, surplus);
        let lacking = nodes_within_caps(parts, site, &demand, share_left(parts, site, &demand))
            .saturating_sub(on_order);
        let room = room_in_queue(parts, site, &capacity).unwrap_or(u32::MAX);
        is_queue_full = lacking > room;
        lacking.min(room).max(wide.saturating_sub(wide_on_order))
    };
    let held_back = order_nodes(parts, site, &capacity, &demand, wanted).err();
    let is_full = is_queue_full.then(|| "at the size of the queue".to_owned());
    parts.sites.note_held_back(site, held_back.or(is_full));
}

/// How many more nodes could start beside ours, and one to spare. Should that start too, the queue
/// is larger than its listing says, and no limit is known. A user's `max_pilots` is taken as meant.
fn room_in_queue(parts: &Parts, site: SiteId, capacity: &SiteCapacity) -> Option<u32> {
    let keys = &parts.sites[site].site;
    let each = capacity.cores.filter(|_| keys.is_batch() && !keys.given.contains("max_pilots"))?;
    let all = u64::from(capacity.facts.nodes?) * u64::from(capacity.facts.most_cores?);
    let cores = |filter: &dyn Fn(&Pilot) -> bool| -> u64 {
        let records = parts.sites.pilots_of(site).filter(|it| filter(it)).map(|it| &it.record);
        records.map(|it| u64::from(it.nodes) * u64::from(it.cores.unwrap_or(each))).sum()
    };
    if cores(&|pilot| pilot.stage == Stage::Working) > all {
        return None;
    }
    let held = cores(&|pilot| {
        pilot.is_on_order() || (pilot.stage == Stage::Working && lasts(parts, site, pilot))
    });
    ((all + u64::from(each)).saturating_sub(held) / u64::from(each)).try_into().ok()
}

/// Whether it will still run when a pilot that the site orders now could start.
fn lasts(parts: &Parts, site: SiteId, pilot: &Pilot) -> bool {
    pilot.deadline.is_none_or(|end| end > parts.now() + parts.sites[site].queue_wait)
}

/// The pilot's nodes, if all are yet to be used, and it could hold the widest task.
fn wide_to_come(parts: &Parts, pilot: &Pilot, demand: &Demand) -> u32 {
    let is_wide = demand.width > 1 && pilot.record.nodes >= demand.width;
    if is_wide && pilot.nodes_to_come(parts.now()) > 0 { pilot.record.nodes } else { 0 }
}

/// The share of the demand that running pilots will not have started when a new one arrives.
fn share_left(parts: &Parts, site: SiteId, demand: &Demand) -> f64 {
    let Some(core_seconds) = demand.core_seconds.filter(|&seconds| seconds > 0.0) else {
        return 1.0;
    };
    let task_seconds = core_seconds / demand.cores;
    let wait = parts.sites[site].queue_wait;
    let helpers = parts.sites.pilots().filter(|pilot| demand.helpers >> pilot.site.0 & 1 == 1);
    let started = helpers.filter(|pilot| pilot.stage == Stage::Working).map(|pilot| {
        let time = pilot.deadline.map_or(wait, |deadline| deadline.since(parts.now()).min(wait));
        f64::from(pilot.cores) * (time.as_secs_f64() / task_seconds).floor()
    });
    (1.0 - started.sum::<f64>() / demand.cores).max(0.0)
}

/// Nodes for a share of the demand, as far as the caps on tasks at once could use them.
/// Pilots that end before a successor could start do not count, so it is ordered in time.
fn nodes_within_caps(parts: &Parts, site: SiteId, demand: &Demand, share: f64) -> u32 {
    let state = &parts.sites[site];
    let lasting = parts.sites.pilots().filter(|pilot| lasts(parts, site, pilot));
    let running_here: u32 = lasting.clone().filter(|p| p.site == site).map(|p| p.busy).sum();
    let running: u32 = lasting.map(|pilot| pilot.busy).sum();
    let room = [
        state.site.max_tasks.map(|cap| cap.get().saturating_sub(running_here)),
        parts.sites.max_running().map(|cap| cap.saturating_sub(running)),
    ];
    let tasks = room.into_iter().flatten().map(f64::from).fold(demand.tasks * share, f64::min);
    if tasks > 0.0 { (demand.nodes * tasks / demand.tasks - 1e-9).ceil() as u32 } else { 0 }
}

/// Orders what the site's limits allow. The error names the limit that held the rest back.
fn order_nodes(
    parts: &mut Parts,
    site: SiteId,
    capacity: &SiteCapacity,
    demand: &Demand,
    mut nodes: u32,
) -> Result<(), String> {
    let step = parts.sites[site].site.node_granularity.get().min(capacity.max_nodes);
    while nodes > 0 {
        let (room, limit) = parts.sites.room_for_pilots(site, capacity.max_pilots, parts.now());
        let width = if parts.sites[site].site.is_batch() { demand.width } else { 1 };
        let size = (nodes.min(capacity.max_nodes) / width).max(1) * width;
        let size = capacity.facts.size_from(size.max(capacity.min_nodes).next_multiple_of(step));
        let mut count = (nodes / size).clamp(1, room.max(1));
        if room == 0 {
            if parts.sites.pilots_left(site) == Some(0) {
                let most = parts.sites[site].site.max_total_pilots.map_or(0, NonZeroU32::get);
                let problem = Problem::new(format!("max_total_pilots ({most}) is used up"));
                stop_once_empty(parts, site, problem.remedy("raise max_total_pilots"));
            }
            return Err(limit);
        }
        let mut walltime = walltime(parts, site, capacity, demand, count * size);
        if let (Some(time), Some(budget)) = (&mut walltime, node_seconds_left(parts, site)) {
            let affordable = Duration::from_secs((budget / f64::from(size)) as u64);
            if affordable < demand.longest.max(OVERHEAD).max(capacity.min_time).min(*time) {
                return Err(out_of_budget(parts, site));
            }
            *time = affordable.min(*time);
            count = count.min(affordable.div_duration_f64(*time) as u32);
        }
        let cores = fewer_cores(parts, capacity, demand).filter(|_| size == 1);
        let memory = memory(parts, site, capacity, demand, cores);
        let each = PilotSize { nodes: size, cores, walltime, memory };
        parts.sites.order(site, count, each, &mut parts.effects);
        nodes = nodes.saturating_sub(count * size);
    }
    Ok(())
}

/// Whether more tasks may come than are ready now.
fn expects_more(parts: &Parts) -> bool {
    parts.lifecycle.is_input_open() || parts.backlog.held() > 0
}

/// Just enough for the last few tasks, if that is no more than half a node.
fn fewer_cores(parts: &Parts, capacity: &SiteCapacity, demand: &Demand) -> Option<u32> {
    let all = capacity.cores.filter(|_| capacity.may_shrink && !expects_more(parts))?;
    // Memory may come with cores.
    let for_memory = demand.memory / capacity.node.memory as f64 * f64::from(all);
    let cores = demand.cores.max(for_memory).ceil() as u32;
    (demand.nodes < 1.0 && cores <= all / 2).then_some(cores)
}

/// For each node, if the waiting tasks need more than the site gives unasked.
fn memory(
    parts: &Parts,
    site: SiteId,
    capacity: &SiteCapacity,
    demand: &Demand,
    cores: Option<u32>,
) -> Option<u64> {
    let all = if expects_more(parts) { u64::MAX } else { demand.memory.ceil() as u64 };
    let needed = demand.node_memory.min(all).min(capacity.largest.memory);
    let default = parts.sites[site].default_memory?;
    let of_node =
        cores.zip(capacity.cores).map_or(1.0, |(few, all)| f64::from(few) / f64::from(all));
    (needed as f64 > default as f64 * of_node).then_some(needed)
}

/// No longer than the backlog can use, since short requests start sooner.
fn walltime(
    parts: &Parts,
    site: SiteId,
    capacity: &SiteCapacity,
    demand: &Demand,
    new_nodes: u32,
) -> Option<Duration> {
    let longest_pilot = capacity.pilot_time?;
    let is_dynamic = parts.sites[site].site.allocation == Allocation::Dynamic;
    let Some(node_seconds) = demand.node_seconds.filter(|_| is_dynamic && !expects_more(parts))
    else {
        return Some(longest_pilot);
    };
    let others = parts
        .sites
        .pilots_of(site)
        .filter(|pilot| pilot.is_on_order() || pilot.stage == Stage::Working);
    let nodes = f64::from(new_nodes + others.map(|pilot| pilot.record.nodes).sum::<u32>());
    let longest = demand.longest.as_secs_f64();
    let last_wave = if demand.nodes > nodes { longest } else { 0.0 };
    // Estimates are rough, and a shape's later tasks may be 1.4 times its first.
    let seconds = (1.2 * node_seconds / nodes + last_wave).max(1.5 * longest);
    let minutes = (seconds / 60.0).ceil().min(1e9) as u64;
    Some((Duration::from_mins(minutes) + OVERHEAD).clamp(capacity.min_time, longest_pilot))
}

/// What is left of `max_node_hours` if every live pilot runs to its end.
fn node_seconds_left(parts: &Parts, site: SiteId) -> Option<f64> {
    let state = &parts.sites[site];
    let live =
        parts.sites.pilots_of(site).filter(|pilot| pilot.stage != Stage::Gone).map(|pilot| {
            f64::from(pilot.record.nodes) * pilot.record.walltime.unwrap_or_default().as_secs_f64()
        });
    Some((state.site.max_node_hours? * 3600.0 - state.node_seconds - live.sum::<f64>()).max(0.0))
}

fn out_of_budget(parts: &mut Parts, site: SiteId) -> String {
    let hours = parts.sites[site].site.max_node_hours.unwrap_or_default();
    let problem =
        Problem::new(format!("too little is left of max_node_hours ({hours}) for a pilot"));
    stop_once_empty(parts, site, problem.remedy("raise max_node_hours"));
    "at max_node_hours".to_owned()
}

/// A live pilot may yet do the work, or leave early and give time back.
fn stop_once_empty(parts: &mut Parts, site: SiteId, problem: Problem) {
    if parts.sites.pilots_of(site).all(|pilot| pilot.stage == Stage::Gone) {
        parts.sites.stop(site, problem, &mut parts.effects);
    }
}

/// Cancels the youngest queued pilots, as far as they fit into the surplus of all nodes, and into
/// that of the nodes in wide pilots.
fn cancel_surplus(
    parts: &mut Parts,
    site: SiteId,
    demand: &Demand,
    (mut surplus, mut wide): (u32, u32),
) {
    let since = parts.sites.note_surplus(site, surplus > 0, parts.effects.now());
    let is_overdue = since.is_some_and(|since| parts.now() >= since + SURPLUS_GRACE);
    if is_overdue {
        surplus = surplus.saturating_sub(nodes_to_keep(parts, site));
    }
    let is_spare =
        |p: &Pilot| p.stage == Stage::Ordered || (is_overdue && p.stage == Stage::Queued);
    for id in parts.sites.pilot_ids(site, is_spare).into_iter().rev() {
        if let Some(pilot) = parts.sites.pilot(id)
            && let Some(rest) = surplus.checked_sub(pilot.record.nodes)
            && let Some(wide_rest) = wide.checked_sub(wide_to_come(parts, pilot, demand))
        {
            surplus = rest;
            wide = wide_rest;
            release(parts, id);
        }
    }
}

fn release_idle(parts: &mut Parts, site: SiteId, demand: &Demand) {
    let state = &parts.sites[site];
    let is_capped = parts.is_capped(site);
    // No other pilot would do better than these, but later tasks may suit them.
    let is_all_there_is = !state.site.is_batch();
    if state.site.scheduler == SchedulerKind::Manual
        || (is_all_there_is && parts.lifecycle.is_input_open())
        || (is_all_there_is && parts.backlog.held() > 0 && parts.under_way() > 0)
    {
        return;
    }
    // Idle beside waiting work, it lacks the time or the size, and its place is needed.
    let is_useless = demand.tasks > 0.0 && !is_capped;
    let patience = match state.site.allocation {
        _ if is_useless => Duration::from_secs(2),
        _ if is_all_there_is => return,
        Allocation::Dynamic => state.site.idle_timeout.0,
        Allocation::Static => return,
    };
    let is_idle = |pilot: &Pilot| {
        pilot.stage == Stage::Working
                && pilot.busy == 0
                && parts.now() >= pilot.last_busy + patience
                && !(demand.width > 1 && pilot.nodes_to_join(state, parts.now()) > 0)
                && pilot.workers.iter().all(|&id| parts.workers[id].takes_tasks())
                // A new pilot would most likely get the same bad node.
                && (demand.tasks == 0.0 || pilot.workers.is_disjoint(parts.workers.quarantined()))
    };
    let idle = parts.sites.pilot_ids(site, is_idle);
    let mut kept = if idle.is_empty() || is_useless { 0 } else { nodes_to_keep(parts, site) };
    // The youngest have the most time left.
    for id in idle.into_iter().rev() {
        let Some(pilot) = parts.sites.pilot(id) else { continue };
        if kept > 0 {
            kept = kept.saturating_sub(pilot.record.nodes);
            continue;
        }
        let usual = parts.sites[site].capacity.as_ref().map_or(0, |capacity| capacity.node.cores);
        let asked = pilot.record.cores.unwrap_or(usual);
        // Nodes that have left say nothing of the grant.
        let is_short = pilot.cores < pilot.workers.len() as u32 * asked;
        if is_useless && !pilot.has_run_task && is_short && !pilot.is_inherited && !is_all_there_is
        {
            let problem =
                Problem::new(format!("pilot {id} was granted too little for any waiting task"));
            let cure = parts.sites[site].site.short_grant_cure();
            parts.sites.stop(site, problem.remedy(cure), &mut parts.effects);
        } else if let Some((&worker, first)) = pilot.workers.first().zip(first_for(parts, site))
            && is_useless
        {
            let why = why_unsuited(parts, &parts.workers[worker], first);
            if is_all_there_is {
                parts.sites.stop(site, why, &mut parts.effects)
            } else {
                blame_for_no_task(parts, id, why)
            }
        }
        release(parts, id);
    }
}
