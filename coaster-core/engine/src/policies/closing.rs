//! The end of a run: dismissing workers, and seeing every job out of the queue.

use std::time::Duration;

use coaster_protocol::KILL_GRACE;

use super::membership::{dismiss, remove};
use super::pilots::release;
use crate::model::{Action, Ending, Problem};
use crate::parts::{Parts, Phase, Pilot, Presence, SiteState, Stage};

/// Enough for a worker to stop its tasks and report them.
const WORKER_LIMIT: Duration = KILL_GRACE.saturating_add(Duration::from_secs(2));

/// After this long, jobs that are still listed are named and left.
const CLOSING_LIMIT: Duration = Duration::from_secs(45);

fn ending_for(parts: &Parts, reason: Problem) -> Ending {
    let has_pilots = parts.sites.pilots().next().is_some() || parts.workers.len() > 0;
    if has_pilots { Ending::Left(reason) } else { Ending::Stopped(reason) }
}

pub(crate) fn leave(parts: &mut Parts, reason: Problem) {
    if parts.lifecycle.is_open() {
        parts.lifecycle.exit(ending_for(parts, reason), &mut parts.effects);
    }
}

/// Workers still hold every result that did not reach the disk, so they are left as they are.
pub(crate) fn store_failed(parts: &mut Parts, problem: Problem) {
    let ending = match parts.lifecycle.phase() {
        Phase::Closing { .. } => Ending::Stopped(problem.clone()),
        _ => ending_for(parts, problem.clone()),
    };
    leave(parts, problem);
    parts.lifecycle.note_store_failure(ending);
}

/// Stops the run when tasks wait that no site is left to run.
pub(crate) fn stop_if_stranded(parts: &mut Parts) {
    let is_hopeful = |state: &SiteState| {
        let has_pilots =
            parts.sites.pilots_of(state.id).any(|p| p.is_on_order() || p.stage == Stage::Working);
        (state.stopped.is_none() || has_pilots)
            && parts
                .backlog
                .firsts()
                .any(|first| state.capacity.is_none() || state.could_hold(&first.needs))
    };
    if !parts.lifecycle.starts_tasks()
        || parts.under_way() > 0
        || parts.backlog.awaits_load()
        || !parts.backlog.has_heads()
        || parts.sites.iter().any(is_hopeful)
    {
        return;
    }
    let reasons = (parts.sites.iter()).filter_map(|state| {
        Some(state.stopped.clone()?.at(format_args!("site {}", state.site.name)))
    });
    let reason =
        reasons.reduce(Problem::and).unwrap_or(Problem::new("no site can run the waiting tasks"));
    parts.lifecycle.close(Ending::Stopped(reason), &mut parts.effects);
}

pub(crate) fn close_if_finished(parts: &mut Parts) {
    let is_idle = parts.under_way() + parts.attempts.counts().prefetched == 0
        && !parts.lifecycle.is_recovering();
    if is_idle && parts.queued() == 0 && !parts.lifecycle.is_input_open() {
        parts.lifecycle.close(Ending::Complete, &mut parts.effects);
    }
    match parts.lifecycle.phase() {
        Phase::Draining(reason) if is_idle => {
            parts.lifecycle.close(Ending::Stopped(reason.clone()), &mut parts.effects);
        }
        Phase::Closing { ending, since }
            if (parts.workers.len() == 0 && parts.sites.are_cleared())
                || parts.now() >= *since + CLOSING_LIMIT =>
        {
            let ending = ending.clone();
            name_jobs_that_are_left(parts);
            parts.lifecycle.exit(ending, &mut parts.effects);
        }
        _ => {}
    }
    parts.lifecycle.exit_if_store_failed(&mut parts.effects);
}

/// Lets go of what a run that is ending does not need.
pub(crate) fn wind_down(parts: &mut Parts) {
    let is_draining = parts.lifecycle.is_open();
    let spare = parts.sites.pilots().filter(|pilot| !is_draining || pilot.busy == 0);
    for id in Vec::from_iter(spare.map(|pilot| pilot.record.id)) {
        release(parts, id);
    }
    let &Phase::Closing { since, .. } = parts.lifecycle.phase() else { return };
    let is_overdue = parts.now() >= since + WORKER_LIMIT;
    let due =
        parts.workers.iter().filter(|worker| is_overdue || worker.presence == Presence::Staying);
    for id in Vec::from_iter(due.map(|worker| worker.id())) {
        dismiss(parts, id);
        if is_overdue {
            parts.effects.push(Action::Hangup(id));
            remove(parts, id);
        }
    }
    for site in parts.sites.ids() {
        parts.sites.confirm_cancels(site, since, parts.effects.now());
    }
}

fn name_jobs_that_are_left(Parts { sites, effects, .. }: &mut Parts) {
    for state in sites.iter() {
        let name = |Pilot { record, .. }: &Pilot| {
            record.job.clone().unwrap_or_else(|| sites.job_name(record.first))
        };
        let mut jobs = Vec::from_iter(sites.pilots_of(state.id).map(name));
        jobs.dedup();
        if !jobs.is_empty() {
            let jobs = jobs.join(" ");
            state.warn(
                format_args!("these jobs may still be in the queue; cancel them by hand: {jobs}"),
                effects,
            );
        }
    }
}
