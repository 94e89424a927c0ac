//! What news of a pilot means for its workers. A connected worker is believed before the scheduler,
//! and before the pilot's log.

use std::time::Duration;

use coaster_protocol::PilotId;

use super::membership::{dismiss, remove};
use super::progress::blame_for_no_task;
use crate::model::{Listing, Problem, SiteId, Span, Trace};
use crate::parts::{Listings, Parts, Pilot, Sign, Stage};

/// How long a pilot may run without a worker, be it booting or in a slow `setup`.
const START_LIMIT: Duration = Duration::from_mins(15);

/// A relay may notice the loss of its link later than we did, and then has pilots to cancel.
const RELAY_SLACK: Duration = Duration::from_mins(1);

pub(super) fn release(parts: &mut Parts, id: PilotId) {
    for worker in parts.sites.release_pilot(id, &mut parts.effects) {
        dismiss(parts, worker);
    }
}

/// A job that starts again is not the pilot that it was: its first worker's tasks are lost, and its
/// time was never ordered. So it is let go, and a new pilot takes its place.
pub(super) fn retire_restarted(parts: &mut Parts, id: PilotId) {
    let Some(pilot) = parts.sites.pilot(id) else { return };
    let text =
        format!("pilot {id} was evicted and has started again, so a new one takes its place");
    parts.sites[pilot.site].warn(text, &mut parts.effects);
    release(parts, id);
}

pub(crate) fn expire(parts: &mut Parts, site: SiteId) {
    let is_mute = |p: &Pilot| p.stage == Stage::Starting && parts.now() >= p.since + START_LIMIT;
    for id in parts.sites.pilot_ids(site, is_mute) {
        let what = format!("pilot {id} ran for {} and no worker connected", Span(START_LIMIT));
        let remedy = "look for a `setup` line or a launcher that hangs, in the run's pilots folder";
        parts.sites.pilot_failed(id, Problem::new(what).remedy(remedy), &mut parts.effects);
        release(parts, id);
    }
    let is_spent = |pilot: &Pilot| {
        pilot.stage == Stage::Working
            && pilot.busy == 0
            && pilot.workers.iter().any(|&id| parts.workers[id].is_doomed)
    };
    for id in parts.sites.pilot_ids(site, is_spent) {
        blame_for_no_task(parts, id, Problem::new("it was cancelled as it started"));
        release(parts, id);
    }
}

pub(crate) fn inspected(parts: &mut Parts, site: SiteId, traces: Vec<Trace>) {
    parts.sites.inspection_returned(site);
    for trace in traces {
        let id = trace.pilot;
        if parts.sites.traced(trace, &mut parts.effects) {
            end_unless_connected(parts, id);
        }
    }
}

pub(crate) fn polled(parts: &mut Parts, site: SiteId, answer: Result<Vec<Listing>, String>) {
    parts.sites.poll_returned(site, answer.as_ref().err(), &mut parts.effects);
    if let Ok(rows) = answer {
        let listings = Listings::new(&rows);
        for id in parts.sites.pilot_ids(site, |pilot| pilot.stage != Stage::Ordered) {
            match parts.sites.listed(id, &listings, &mut parts.effects) {
                Some(Sign::Ended) => end_unless_connected(parts, id),
                Some(Sign::Halted) => release(parts, id),
                None => {}
            }
        }
        parts.sites.find_strays(site, &rows);
        parts.effects.review_soon();
    }
    parts.sites.look_up_again(site, parts.effects.now());
}

fn end_unless_connected(parts: &mut Parts, id: PilotId) {
    let workers = parts.sites.pilot(id).map(|pilot| pilot.workers.clone()).unwrap_or_default();
    if workers.iter().all(|&worker| !parts.workers[worker].is_connected()) {
        workers.into_iter().for_each(|worker| remove(parts, worker));
        parts.sites.end_pilot(id, &mut parts.effects);
    }
}

pub(crate) fn link_up(parts: &mut Parts, site: SiteId) {
    if parts.sites.link_up(site, &mut parts.effects) {
        parts.workers.forgive_silence_at(site, parts.effects.now());
    }
}

/// Whether the site can be called at all. If not, its tasks stay its workers' until its relay
/// must have given up.
pub(crate) fn check_link(parts: &mut Parts, site: SiteId) -> bool {
    let state = &parts.sites[site];
    let Some(outage) = &state.link_down else { return true };
    if parts.now() >= outage.since + state.site.orphan_timeout.0 + RELAY_SLACK {
        for id in parts.workers.ids_where(|worker| worker.site == site) {
            remove(parts, id);
        }
        parts.sites.give_link_up(site, &mut parts.effects);
    }
    false
}
