//! Which idle pilots to keep for a stage that is about to begin. One that is further off than it
//! takes to get new pilots is not waited for.

use std::time::Duration;

use crate::model::{Requirements, SiteId};
use crate::parts::{Attempt, Outlook, Parts, Stage};

/// No pilot is replaced in less.
const LEAST_HORIZON: Duration = Duration::from_secs(10);

/// The store's answer holds for this long.
const FRESH: Duration = Duration::from_secs(3);

/// How many nodes the next stage will need beyond those that are busy. All are kept for the moment
/// in which the store is asked.
pub(super) fn nodes_to_keep(parts: &mut Parts, site: SiteId) -> u32 {
    let (state, now) = (&parts.sites[site], parts.now());
    let Some(capacity) = state.capacity.as_ref().filter(|_| parts.backlog.held() > 0) else {
        return 0;
    };
    let Some(outlook) = parts.backlog.outlook().filter(|it| now < it.since + FRESH) else {
        let patience = state.site.idle_timeout.0;
        let horizon = patience.max(state.queue_wait).max(LEAST_HORIZON);
        // One that is long overdue may take any time.
        let ends_soon = |attempt: &Attempt| {
            let end = attempt.since + attempt.waiting.needs.time.unwrap_or(patience);
            end.0.abs_diff(now.0) <= horizon
        };
        let ending = parts.attempts.all_running().filter(|(_, attempt)| ends_soon(attempt));
        let mut ending = Vec::from_iter(ending.map(|(_, attempt)| attempt.task()));
        ending.sort_unstable();
        parts.backlog.request_outlook(ending, horizon, &mut parts.effects);
        return u32::MAX;
    };
    let ours = outlook.tasks.iter().filter(|(needs, _)| state.could_hold(needs));
    let nodes =
        ours.map(|(needs, count)| *count as f64 * needs.footprint.nodes_filled(capacity.node));
    let busy = parts.sites.pilots_of(site).filter(|it| it.stage == Stage::Working && it.busy > 0);
    (nodes.sum::<f64>().ceil() as u32).saturating_sub(busy.map(|pilot| pilot.record.nodes).sum())
}

pub(crate) fn foreseen(parts: &mut Parts, tasks: &[(Requirements, u64)]) {
    let tasks = tasks.iter().map(|(wanted, count)| (parts.sites.needs(wanted), *count)).collect();
    parts.backlog.set_outlook(Outlook { since: parts.now(), tasks });
    parts.effects.review_soon();
}
