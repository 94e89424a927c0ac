//! A worker's hello: whether it is wanted, what it may run, and where it stands after a break.

use coaster_protocol::{Hello, ToWorker, WorkerId};
use rustc_hash::FxHashSet;

use super::pilots::retire_restarted;
use super::results::take_back;
use crate::model::{Action, Problem, Record, SchedulerKind, SiteId, WorkerRecord, count};
use crate::parts::{AfterCommit, Attempt, Parts, Pilot, Presence, SiteState, Worker};

pub(crate) fn connected(parts: &mut Parts, hello: &Hello) {
    let id = hello.worker;
    if parts.workers.get(id).is_none() {
        if parts
            .sites
            .pilot(hello.pilot)
            .is_some_and(|pilot| parts.sites[pilot.site].awaits_survey())
        {
            // It will dial again.
            return parts.effects.push(Action::Hangup(id));
        } else if enrol(parts, hello).is_none() {
            parts.effects.send(id, ToWorker::Dismiss);
            return parts.effects.push(Action::Hangup(id));
        }
    }
    parts.workers.connect(hello, parts.effects.now());
    let worker = &parts.workers[id];
    let SiteState { site, env, .. } = &parts.sites[worker.site];
    let welcome = ToWorker::Welcome {
        capacity: worker.record.capacity,
        env: env.clone(),
        cache_size: worker.gets_copies(site).then_some(site.cache_size.0),
        background_timeout: site.background_timeout.0,
    };
    parts.effects.send(id, welcome);
    parts.effects.send(id, ToWorker::Ping);
    if worker.presence != Presence::Staying {
        parts.effects.send(id, ToWorker::Dismiss);
    }
    let (ours, theirs) = (parts.attempts.on(id), FxHashSet::from_iter(&hello.holding));
    let must_end = |attempt: &Attempt| attempt.is_cancelled || attempt.lost_member.is_some();
    for task in ours.tasks_where(|attempt| must_end(attempt) && theirs.contains(&attempt.id())) {
        parts.effects.send(id, ToWorker::Kill(task));
    }
    take_back(parts, id, ours.tasks_where(|attempt| !theirs.contains(&attempt.id())));
    if let Some(pilot) = parts.sites.pilot(hello.pilot).filter(|pilot| pilot.has_broken_link) {
        let is_any_broken = pilot.workers.iter().any(|&id| !parts.workers[id].is_connected());
        parts.sites.note_broken_link(hello.pilot, is_any_broken);
    }
}

/// Absent if the worker is not wanted.
fn enrol(parts: &mut Parts, hello: &Hello) -> Option<()> {
    // One that holds tasks was given up for lost, and they have gone elsewhere.
    if !parts.lifecycle.is_open() || !hello.holding.is_empty() {
        return None;
    }
    let (site, walltime, memory) = match hello.pilot {
        None => (manual_site(parts, hello)?, None, None),
        Some(id) => {
            let site = parts.sites.pilot(id)?.site;
            parts.sites[site].capacity.as_ref()?;
            if parts.sites.has_restarted(id) {
                retire_restarted(parts, id);
                return None;
            }
            if guesses_gpus(&parts.sites[site], hello) {
                stop_for_unnamed_gpus(parts, site, hello);
                return None;
            }
            let pilot = parts.sites.join_pilot(id, hello, &mut parts.effects)?;
            (site, pilot.record.walltime, pilot.memory)
        }
    };
    let (state, now) = (&parts.sites[site], parts.now());
    let capacity = state.capacity.as_ref()?;
    let record = WorkerRecord {
        id: hello.worker,
        site: state.site.name.clone(),
        pilot: hello.pilot,
        node: hello.node.clone(),
        capacity: state.site.worker_capacity(capacity, &hello.grant, memory),
        joined: now,
        left: None,
    };
    // A submit filter may set a default that no command shows.
    let is_default =
        |&bytes: &u64| capacity.may_ask_memory && memory.is_none() && bytes < capacity.node.memory;
    let is_small = parts.sites.pilot(hello.pilot).is_some_and(|it| it.record.cores.is_some());
    if let Some(granted) = hello.grant.memory.filter(is_default).filter(|_| !is_small) {
        parts.sites.note_default_memory(site, granted);
    }
    if let Some(warning) = doubt_grant(parts, site, hello) {
        parts.sites.warn_of_grant(site, warning, &mut parts.effects);
    }
    parts.effects.record(Record::Worker(record.clone()));
    parts.effects.after_commit(AfterCommit::Admit(hello.worker));
    parts.add_worker(Worker::new(
        record,
        site,
        walltime,
        hello.time_left.map(|left| now + left),
        now,
    ));
    Some(())
}

/// The worker's record is on disk, so a later core would wait for it.
pub(crate) fn admit(parts: &mut Parts, id: WorkerId) {
    if let Some(worker) = parts.workers.get(id) {
        parts.sites.node_is_admitted(worker.record.pilot);
        parts.workers.admit(id, parts.effects.now());
        parts.workers.request_dispatch(id);
    }
}

pub(super) fn manual_site(parts: &Parts, hello: &Hello) -> Option<SiteId> {
    let is_it = |SiteState { site, .. }: &&SiteState| {
        site.scheduler == SchedulerKind::Manual
            && hello.site.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(&site.name))
    };
    parts.sites.iter().find(is_it).map(|state| state.id)
}

/// Whether devices counted from 0 could be another job's.
fn guesses_gpus(state: &SiteState, Hello { grant, .. }: &Hello) -> bool {
    let SiteState { site, capacity: Some(capacity), .. } = state else { return false };
    let whole = capacity.facts.most_cores.unwrap_or(grant.machine_cores);
    let is_part =
        !site.exclusive && grant.cores.or(capacity.cores).is_some_and(|cores| cores < whole);
    site.is_batch() && capacity.node.gpus > 0 && grant.visible_gpus.is_none() && is_part
}

fn stop_for_unnamed_gpus(parts: &mut Parts, site: SiteId, Hello { node, .. }: &Hello) {
    let what =
        format!("the job on {node} has part of the node, and does not say which GPUs are its own");
    let remedy = "set exclusive = true, or have `setup` export the job's CUDA_VISIBLE_DEVICES";
    parts.sites.stop(site, Problem::new(what).remedy(remedy), &mut parts.effects);
    for id in parts.sites.pilot_ids(site, Pilot::is_on_order) {
        parts.sites.release_pilot(id, &mut parts.effects);
    }
}

/// A warning, if the worker gets less than was meant.
fn doubt_grant(
    parts: &Parts,
    site: SiteId,
    Hello { node, grant, pilot, .. }: &Hello,
) -> Option<String> {
    let state = &parts.sites[site];
    let fewer = parts.sites.pilot(*pilot).and_then(|pilot| pilot.record.cores);
    let asked = fewer.or(state.capacity.as_ref().and_then(|capacity| capacity.cores));
    // Some schedulers spread a job's cores unevenly, so their sum is what counts.
    let (granted, nodes) = match (grant.pilot_cores, parts.sites.pilot(*pilot)) {
        (Some(total), Some(pilot)) => (Some(total), pilot.record.nodes),
        _ => (grant.cores, 1),
    };
    match (granted, asked.map(|cores| cores.saturating_mul(nodes))) {
        _ if !state.site.is_batch() => None,
        (Some(granted), Some(asked)) if granted < asked => Some(format!(
            "short grant: a pilot asked for {asked} cores and was granted {granted} (on \
             {node}), so it runs no more than that\n  help: {}",
            state.site.short_grant_cure()
        )),
        _ if grant.affinity < grant.cores.or(asked).unwrap_or(0).min(grant.machine_cores) => {
            Some(format!(
                "the worker on {node} is pinned to {}, fewer than it was granted, and its \
             tasks will share them; try another `launcher`, or remove the CPU binding",
                count(grant.affinity, "CPU")
            ))
        }
        _ => None,
    }
}
