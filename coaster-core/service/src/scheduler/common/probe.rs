//! Limits that no command lists, found by asking a scheduler whether it would take a job.

use coaster_engine::Order;
use coaster_engine::site::{Site, SiteCapacity};
use coaster_protocol::PilotId;

use super::{Asking, Queue, Replies, Reply, Request, Scheduler};

/// Memory is found to within so many parts of a node's.
const MEMORY_STEPS: u64 = 64;

pub(crate) struct Probe<'a> {
    pub(crate) scheduler: &'a dyn Scheduler,
    /// The words before a job's options, and after them.
    pub(crate) command: [&'a [&'a str]; 2],
    pub(crate) replies: &'a Replies,
}

impl Probe<'_> {
    /// Tries the smallest pilot that the site allows.
    pub(crate) fn ask(
        &self,
        site: &Site,
        capacity: &SiteCapacity,
        memory: Option<u64>,
    ) -> Asking<&Reply> {
        let (name, nodes, walltime) =
            ("coaster".to_owned(), capacity.min_nodes, capacity.pilot_time);
        let order =
            Order { name, first: PilotId(0), count: 1, nodes, cores: None, walltime, memory };
        let (cores, walltime) = (capacity.cores.unwrap_or(1), walltime.unwrap_or_default());
        let lines =
            self.scheduler.all_directives(&Request { site, order: &order, cores, walltime });
        let options: Vec<String> =
            lines.iter().filter_map(|line| shlex::split(line)).flatten().collect();
        let options: Vec<&str> = options.iter().map(String::as_str).collect();
        self.replies.to(&[self.command[0], &options, self.command[1]].concat())
    }

    /// Lowers the queue's limits to the cores and the memory that a node can really be asked for.
    /// If no size is taken, nothing changes, and the first submission tells why.
    pub(crate) fn narrow(&self, site: &Site, queue: &mut Queue) -> Asking<()> {
        let Ok(mut capacity) = site.capacity(&queue.facts) else { return Ok(()) };
        let Some(cores) = capacity.cores else { return Ok(()) };
        let takes_cores = |cores| {
            let capacity = SiteCapacity { cores: Some(cores as u32), ..capacity.clone() };
            self.ask(site, &capacity, None)
        };
        if site.cores_per_node.is_none() {
            let Some(most) = largest(cores.into(), takes_cores)? else { return Ok(()) };
            capacity.cores = Some(most as u32);
            if most < cores.into() {
                queue.facts.limits.cores_per_node = capacity.cores;
            }
        }
        let whole = capacity.largest.memory;
        if capacity.default_memory.is_some() && whole < u64::MAX {
            let amount = |steps| ((whole >> 20) * steps / MEMORY_STEPS) << 20;
            let most =
                largest(MEMORY_STEPS, |steps| self.ask(site, &capacity, Some(amount(steps))))?;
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
