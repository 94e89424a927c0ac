//! Which sites could ever hold a task, and the refusal when none could.

use std::time::Duration;

use coaster_protocol::Size;

use super::backlog::Needs;
use super::sites::SiteState;
use super::{Engine, SiteId, State};
use crate::problem::Problem;
use crate::site::{Site, SiteCapacity};
use crate::task::Requirements;
use crate::text::count;
use crate::units::{Bytes, Span};

impl SiteCapacity {
    fn holds(&self, size: Size, time: Option<Duration>) -> bool {
        size.fits(self.largest) && self.pilot_time.is_none_or(|longest| time <= Some(longest))
    }
}

impl SiteState {
    pub(super) fn could_hold(&self, id: SiteId, needs: &Needs) -> bool {
        needs.allows(id) && self.offer.as_ref().is_some_and(|o| o.holds(needs.size, needs.time))
    }
}

fn is_named(site: &Site, wants: &Requirements) -> bool {
    wants.sites.iter().any(|name| name.eq_ignore_ascii_case(&site.name))
}

/// Why no site could hold such a task. A site whose offer is unknown might.
pub fn misfit<'a>(
    wants: &Requirements,
    sites: impl Iterator<Item = (&'a Site, Option<&'a SiteCapacity>)> + Clone,
) -> Option<Problem> {
    let allowed = sites.clone().filter(|(site, _)| wants.sites.is_empty() || is_named(site, wants));
    let offers: Vec<_> =
        allowed.map(|(site, offer)| Some((site, offer?))).collect::<Option<_>>()?;
    let size = wants.size();
    if offers.iter().any(|(_, offer)| offer.holds(size, wants.time)) {
        return None;
    }
    let nearness = |SiteCapacity { largest, pilot_time, .. }: &SiteCapacity| {
        (
            size.fits(*largest),
            largest.gpus.min(size.gpus),
            largest.cores,
            largest.memory,
            *pilot_time,
        )
    };
    let Some((site, offer)) = offers.into_iter().max_by_key(|(_, offer)| nearness(offer)) else {
        let names: Vec<&str> = sites.map(|(site, _)| &*site.name).collect();
        return Some(
            Problem::new(format!("the task may run only on {}", wants.sites.join(" or ")))
                .remedy(format!("name one of this run's sites: {}", names.join(", "))),
        );
    };
    let has = offer.largest;
    let (asks, has, key) = match (wants.time, offer.pilot_time) {
        _ if size.gpus > has.gpus => {
            (count(size.gpus, "GPU"), has.gpus.to_string(), "gpus_per_node")
        }
        _ if size.cores > has.cores => {
            let key = if site.is_batch() { "cores_per_node" } else { "-j" };
            (count(size.cores, "core"), has.cores.to_string(), key)
        }
        (Some(time), Some(longest)) if size.memory <= has.memory => {
            (Span(time).to_string(), format!("pilots of {}", Span(longest)), "pilot_time")
        }
        _ => {
            let asks = format!("{} of memory", Bytes(size.memory));
            (asks, Bytes(has.memory).to_string(), "memory_per_node")
        }
    };
    let what = format!("the task asks for {asks}, and the largest site, {}, has {has}", site.name);
    Some(Problem::new(what).remedy(format!("ask for less, raise {key}, or use another site")))
}

impl Engine {
    pub(super) fn needs(&self, wants: &Requirements) -> Needs {
        let bits =
            self.sites.iter().enumerate().map(|(i, s)| u64::from(is_named(&s.site, wants)) << i);
        Needs {
            size: wants.size(),
            time: wants.time,
            named_sites: (!wants.sites.is_empty()).then(|| bits.sum()),
        }
    }

    /// Why no site could hold such a task.
    pub fn misfit(&self, wants: &Requirements) -> Option<Problem> {
        misfit(wants, self.sites.iter().map(|state| (&state.site, state.offer.as_ref())))
    }

    /// Fails tasks that came too late for the check before the run, or that no disk has room for.
    pub(super) fn refuse_misfits(&mut self) {
        for (_, line) in self.backlog.heads.clone() {
            while let Some(first) = self.backlog.lines[&line].window.front()
                && let Some(error) = self
                    .has_room_nowhere(first)
                    .or_else(|| Some(self.misfit(&first.task.wants)?.one_line()))
                && let Some(refused) = self.backlog.pop(line)
            {
                let (id, attempts) = (refused.task.id, refused.task.history.attempts);
                self.settle(id, State::Failed, Some(error), attempts, None);
            }
        }
    }
}
