//! A remote site whose link is down. Its relay and workers carry on unseen, so their tasks stay
//! theirs until the relay must have given up.

use std::time::Duration;

use super::{Engine, SiteId};
use crate::problem::Problem;

/// The relay may notice the loss later than we did, and then has pilots to cancel.
const RELAY_SLACK: Duration = Duration::from_mins(1);

const OUT_OF_REACH: &str = "out of reach for longer than orphan_timeout";

impl Engine {
    pub(super) fn link_down(&mut self, site: SiteId, why: Problem) {
        let state = &mut self.sites[site.0];
        let earlier = state.link_down.take();
        state.link_down =
            Some((earlier.as_ref().map_or(self.now, |(since, _)| *since), why.clone()));
        if earlier.is_none_or(|(_, said)| said.remedy != why.remedy) {
            self.warn(site, why);
        }
    }

    pub(super) fn link_up(&mut self, site: SiteId) {
        let state = &mut self.sites[site.0];
        if state.link_down.take().is_some() {
            state.stopped.take_if(|reason| reason.what.starts_with(OUT_OF_REACH));
            state.poll_early(self.now);
            self.workers
                .values_mut()
                .filter(|worker| worker.site == site)
                .for_each(|worker| worker.forgive(self.now));
            self.out
                .push(super::Action::Tell(format!("site {}: connected again", state.site.name)));
            self.review_soon();
        }
    }

    /// Whether the site can be called at all.
    pub(super) fn check_link(&mut self, site: SiteId) -> bool {
        let state = &self.sites[site.0];
        let Some((since, why)) = state.link_down.clone() else { return true };
        if self.now >= since + state.site.orphan_timeout.0 + RELAY_SLACK {
            let mut workers: Vec<_> = self
                .workers
                .iter()
                .filter(|(_, worker)| worker.site == site)
                .map(|(&id, _)| id)
                .collect();
            workers.sort_unstable();
            workers.into_iter().for_each(|id| self.remove_worker(id));
            self.pilot_ids(site, |_| true).into_iter().for_each(|id| self.forget_pilot(id));
            if self.sites[site.0].stopped.is_none() {
                self.stop_site(site, why.at(OUT_OF_REACH));
            }
        }
        false
    }
}
