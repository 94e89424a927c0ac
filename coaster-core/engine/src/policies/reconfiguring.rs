//! A site whose keys change while the run goes on. Its working pilots stay until they end.

use super::pilots::release;
use crate::model::{Problem, Site, SiteCapacity, SiteId};
use crate::parts::{Parts, Pilot, Stage};

/// Why a waiting task would fit no site any more.
pub(crate) fn objection(
    parts: &Parts,
    id: SiteId,
    site: &Site,
    capacity: &SiteCapacity,
) -> Option<Problem> {
    let sites = parts.sites.iter().map(|state| match state.id == id {
        true => (site, Some(capacity)),
        false => (&state.site, state.capacity.as_ref()),
    });
    parts.backlog.firsts().find_map(|first| {
        let problem = crate::model::misfit::misfit(&first.task.requirements, sites.clone())?;
        Some(problem.at(format_args!("task {}", first.task.id)))
    })
}

pub(crate) fn apply(parts: &mut Parts, id: SiteId, site: Site, capacity: SiteCapacity) {
    let old = &parts.sites[id].site;
    let asks_anew =
        (&old.queue, &old.account, old.pilot_time) != (&site.queue, &site.account, site.pilot_time);
    let most = capacity.max_pilots as usize;
    parts.sites.reconfigure(id, site, capacity, &mut parts.effects);
    let most_queued =
        parts.sites[id].site.max_queued_pilots.map_or(usize::MAX, |it| it.get() as usize);
    let is_queued = |pilot: &Pilot| matches!(pilot.stage, Stage::Ordered | Stage::Queued);
    let others = parts
        .sites
        .pilot_ids(id, |it| !is_queued(it) && (it.is_on_order() || it.stage == Stage::Working));
    let kept = if asks_anew { 0 } else { most.saturating_sub(others.len()).min(most_queued) };
    for pilot in parts.sites.pilot_ids(id, is_queued).into_iter().skip(kept).rev() {
        release(parts, pilot);
    }
}
