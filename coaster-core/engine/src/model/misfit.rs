//! The refusal of a task that no site could ever hold.

use std::time::Duration;

use coaster_protocol::Size;

use super::problem::Problem;
use super::site::{Site, SiteCapacity};
use super::task::Requirements;
use super::text::count;
use super::units::{Bytes, Span};

impl SiteCapacity {
    pub(crate) fn holds(&self, size: Size, time: Option<Duration>) -> bool {
        size.fits(self.largest) && self.pilot_time.is_none_or(|longest| time <= Some(longest))
    }
}

/// Why no site could hold such a task. A site whose capacity is unknown might.
pub fn misfit<'a>(
    wanted: &Requirements,
    sites: impl Iterator<Item = (&'a Site, Option<&'a SiteCapacity>)> + Clone,
) -> Option<Problem> {
    let allowed =
        sites.clone().filter(|(site, _)| wanted.sites.is_empty() || wanted.names(&site.name));
    let capacities: Vec<_> =
        allowed.map(|(site, capacity)| Some((site, capacity?))).collect::<Option<_>>()?;
    let size = wanted.size();
    if capacities.iter().any(|(_, capacity)| capacity.holds(size, wanted.time)) {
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
    let Some((site, capacity)) =
        capacities.into_iter().max_by_key(|(_, capacity)| nearness(capacity))
    else {
        let names: Vec<&str> = sites.map(|(site, _)| &*site.name).collect();
        return Some(
            Problem::new(format!("the task may run only on {}", wanted.sites.join(" or ")))
                .remedy(format!("name one of this run's sites: {}", names.join(", "))),
        );
    };
    let has = capacity.largest;
    let (asks, has, key) = match (wanted.time, capacity.pilot_time) {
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
