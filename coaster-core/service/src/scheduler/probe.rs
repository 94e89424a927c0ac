//! Limits that no command lists, found by asking a scheduler whether it would take a job.

use coaster_engine::Order;
use coaster_engine::site::{Site, SiteCapacity};
use coaster_protocol::PilotId;

use super::script::directives;
use super::{Asking, Queue, Replies, Reply, Request, Scheduler};

/// Memory is found to within so many parts of a node's.
const MEMORY_STEPS: u64 = 64;

pub(super) struct Probe<'a> {
    pub(super) scheduler: &'a dyn Scheduler,
    /// The words before a job's options, and after them.
    pub(super) command: [&'a [&'a str]; 2],
    pub(super) replies: &'a Replies,
}

impl Probe<'_> {
    /// Tries the smallest pilot of the offer.
    pub(super) fn ask(
        &self,
        site: &Site,
        offer: &SiteCapacity,
        memory: Option<u64>,
    ) -> Asking<&Reply> {
        let (name, nodes, walltime) = ("coaster".to_owned(), offer.min_nodes, offer.pilot_time);
        let order = Order { name, first: PilotId(0), count: 1, nodes, walltime, memory };
        let (cores, walltime) = (offer.cores.unwrap_or(1), walltime.unwrap_or_default());
        let lines = directives(self.scheduler, &Request { site, order: &order, cores, walltime });
        let options: Vec<String> =
            lines.iter().filter_map(|line| shlex::split(line)).flatten().collect();
        let options: Vec<&str> = options.iter().map(String::as_str).collect();
        self.replies.to(&[self.command[0], &options, self.command[1]].concat())
    }

    /// Lowers the queue's limits to the cores and the memory that a node can really be asked for.
    /// If no size is taken, nothing changes, and the first submission tells why.
    pub(super) fn narrow(&self, site: &Site, queue: &mut Queue) -> Asking<()> {
        let Ok(mut offer) = site.offer(&queue.facts) else { return Ok(()) };
        let Some(cores) = offer.cores else { return Ok(()) };
        let takes_cores = |cores| {
            let offer = SiteCapacity { cores: Some(cores as u32), ..offer.clone() };
            self.ask(site, &offer, None)
        };
        if site.cores_per_node.is_none() {
            let Some(most) = largest(cores.into(), takes_cores)? else { return Ok(()) };
            offer.cores = Some(most as u32);
            if most < cores.into() {
                queue.facts.limits.cores_per_node = offer.cores;
            }
        }
        let whole = offer.largest.memory;
        if offer.default_memory.is_some() && whole < u64::MAX {
            let amount = |steps| ((whole >> 20) * steps / MEMORY_STEPS) << 20;
            let most = largest(MEMORY_STEPS, |steps| self.ask(site, &offer, Some(amount(steps))))?;
            queue.facts.limits.memory_per_node = most.map(amount).or(Some(whole));
        }
        Ok(())
    }
}

/// The largest size up to `most` that is taken. A scheduler that does not answer is asked no more.
fn largest<'a>(most: u64, ask: impl Fn(u64) -> Asking<&'a Reply>) -> Asking<Option<u64>> {
    let (mut taken, mut refused, mut next) = (0, most + 1, most);
    while taken < next && next < refused {
        let reply = ask(next)?;
        let is_out_of_reach = ["timed out", "unable to contact", "unable to send"]
            .iter()
            .any(|words| reply.stderr.to_lowercase().contains(words));
        if reply.code.is_none() || is_out_of_reach {
            return Ok(None);
        } else if reply.succeeded() {
            taken = next;
        } else {
            refused = next;
        }
        next = if taken == 0 { 1 } else { taken.midpoint(refused) };
    }
    Ok((taken > 0).then_some(taken))
}
