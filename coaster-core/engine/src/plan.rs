//! How many pilots a site should have. There is no slow start: each site orders for all the
//! waiting work that it could run, so none that is slow or full holds a task back, and whatever
//! proves surplus is cancelled.

use std::time::Duration;

use super::pilots::{Pilot, Stage};
use super::{Engine, SiteId};
use crate::problem::Problem;
use crate::site::{Allocation, SchedulerKind, SiteCapacity};
use crate::text::brief;

/// Demand often returns within moments, and a place in the queue is worth keeping that long.
const SURPLUS_GRACE: Duration = Duration::from_secs(10);

/// A running pilot's further nodes are expected for this long.
const JOIN_WINDOW: Duration = Duration::from_mins(2);

/// Time for a pilot to start and to stop.
const OVERHEAD: Duration = Duration::from_mins(1);

/// The waiting work that one site could run.
#[derive(Default)]
struct Demand {
    tasks: f64,
    cores: f64,
    nodes: f64,
    /// By declared times or, failing those, observed ones. Absent if any is unknown.
    core_seconds: Option<f64>,
    /// By declared times alone.
    node_seconds: Option<f64>,
    longest: Duration,
    /// The memory of all of it, and what a node needs to be full of the most demanding kind.
    memory: f64,
    node_memory: u64,
    /// A bit for each site that could run all of it.
    helpers: u64,
}

impl Engine {
    pub(super) fn plan(&mut self, site: SiteId) {
        let Some(offer) = self.sites[site.0].offer.clone() else { return };
        let demand = self.demand(site, &offer);
        self.release_idle(site, &demand);
        let state = &self.sites[site.0];
        let on_order: u32 = self.pilots_of(site).map(|pilot| self.nodes_to_come(pilot)).sum();
        let wanted = if state.site.allocation == Allocation::Static {
            let has_work = demand.tasks > 0.0
                || (self.is_input_open
                    && self.pilots_of(site).count() == 0
                    && state.node_seconds == 0.0);
            if has_work { offer.max_pilots.saturating_mul(offer.max_nodes) } else { 0 }
        } else {
            let useful = self.nodes_within_caps(site, &demand, 1.0);
            self.cancel_surplus(site, on_order.saturating_sub(useful));
            self.nodes_within_caps(site, &demand, self.share_left(site, &demand))
                .saturating_sub(on_order)
        };
        self.sites[site.0].held_back = self.order_nodes(site, &offer, &demand, wanted).err();
    }

    fn demand(&self, site: SiteId, offer: &SiteCapacity) -> Demand {
        let state = &self.sites[site.0];
        let mut demand = Demand {
            core_seconds: Some(0.0),
            node_seconds: Some(0.0),
            helpers: u64::MAX,
            ..Demand::default()
        };
        for (_, id) in &self.backlog.heads {
            let line = &self.backlog.lines[id];
            let needs = line.window[0].needs;
            let holders =
                self.sites.iter().enumerate().filter(|(i, s)| s.could_hold(SiteId(*i), &needs));
            let has_plainer_site = holders.clone().any(|(_, other)| {
                other.stopped.is_none() && other.site.gpus_per_node.unwrap_or(0) == 0
            });
            // GPU hours are dear. They go to other tasks only where nothing else can run those.
            let would_waste_gpus =
                offer.node.gpus > 0 && needs.size.gpus == 0 && needs.named_sites.is_none();
            if !state.could_hold(site, &needs)
                || (would_waste_gpus && has_plainer_site)
                || line.window[0].has_lacked_room_at(site)
            {
                continue;
            }
            let tasks = line.len() as f64;
            let cores = tasks * f64::from(needs.size.cores);
            let nodes = tasks / f64::from(needs.size.count_in(offer.node).max(1));
            let declared = needs.time.or(state.site.task_time.map(|time| time.0));
            let known = self.backlog.mean_time(id.0).filter(|_| id.1.is_none()).or(declared);
            let add = |sum: Option<f64>, n: f64, time: Option<Duration>| {
                Some(sum? + n * time?.as_secs_f64())
            };
            // A line's tasks differ a little.
            let sizes = line.window.iter().take(64).map(|waiting| waiting.needs.size);
            let largest = sizes.max_by_key(|size| size.memory).unwrap_or(needs.size);
            let at_once = u64::from(largest.count_in(offer.node).max(1));
            demand.memory += tasks * largest.memory as f64;
            demand.node_memory = demand.node_memory.max(largest.memory.saturating_mul(at_once));
            demand.tasks += tasks;
            demand.cores += cores;
            demand.nodes += nodes;
            demand.core_seconds = add(demand.core_seconds, cores, known);
            demand.node_seconds = add(demand.node_seconds, nodes, declared);
            demand.longest = demand.longest.max(declared.unwrap_or_default());
            demand.helpers &= holders.map(|(i, _)| 1 << i).sum::<u64>();
        }
        demand
    }

    pub(super) fn nodes_to_come(&self, pilot: &Pilot) -> u32 {
        let is_joining = pilot.stage == Stage::Working && self.now < pilot.since + JOIN_WINDOW;
        if pilot.is_untried() {
            // Until it proves useless, which takes moments, another would be as useless.
            pilot.record.nodes
        } else if pilot.is_on_order() || is_joining {
            pilot.record.nodes.saturating_sub(pilot.nodes_joined)
        } else {
            0
        }
    }

    /// The share of the demand that running pilots will not have started when a new one arrives.
    fn share_left(&self, site: SiteId, demand: &Demand) -> f64 {
        let Some(core_seconds) = demand.core_seconds.filter(|&seconds| seconds > 0.0) else {
            return 1.0;
        };
        let task_seconds = core_seconds / demand.cores;
        let wait = self.sites[site.0].queue_wait;
        let helpers = self.pilots.values().filter(|pilot| demand.helpers >> pilot.site.0 & 1 == 1);
        let started = helpers.filter(|pilot| pilot.stage == Stage::Working).map(|pilot| {
            let time = pilot.deadline.map_or(wait, |deadline| deadline.since(self.now).min(wait));
            f64::from(pilot.cores) * (time.as_secs_f64() / task_seconds).floor()
        });
        (1.0 - started.sum::<f64>() / demand.cores).max(0.0)
    }

    /// Nodes for a share of the demand, as far as the caps on tasks at once could use them.
    /// Pilots that end before a successor could start do not count, so it is ordered in time.
    fn nodes_within_caps(&self, site: SiteId, demand: &Demand, share: f64) -> u32 {
        let state = &self.sites[site.0];
        let lasts =
            |pilot: &&Pilot| pilot.deadline.is_none_or(|end| end > self.now + state.queue_wait);
        let lasting = self.pilots.values().filter(lasts);
        let running_here: u32 = lasting.clone().filter(|p| p.site == site).map(|p| p.running).sum();
        let running: u32 = lasting.map(|pilot| pilot.running).sum();
        let room = [
            state.site.max_tasks.map(|cap| cap.get().saturating_sub(running_here)),
            self.config.max_running.map(|cap| cap.saturating_sub(running)),
        ];
        let tasks = room.into_iter().flatten().map(f64::from).fold(demand.tasks * share, f64::min);
        if tasks > 0.0 { (demand.nodes * tasks / demand.tasks - 1e-9).ceil() as u32 } else { 0 }
    }

    /// Orders what the site's limits allow. The error names the limit that held the rest back.
    fn order_nodes(
        &mut self,
        site: SiteId,
        offer: &SiteCapacity,
        demand: &Demand,
        mut nodes: u32,
    ) -> Result<(), String> {
        let step = self.sites[site.0].site.node_granularity.get().min(offer.max_nodes);
        while nodes > 0 {
            let (room, limit) = self.room_for_pilots(site, offer);
            let size = nodes.clamp(offer.min_nodes, offer.max_nodes).next_multiple_of(step);
            let mut count = (nodes / size).clamp(1, room.max(1));
            if room == 0 {
                return Err(limit);
            }
            let mut walltime = self.walltime(site, offer, demand, count * size);
            if let (Some(time), Some(budget)) = (&mut walltime, self.node_seconds_left(site)) {
                let affordable = Duration::from_secs((budget / f64::from(size)) as u64);
                if affordable < demand.longest.max(OVERHEAD).max(offer.min_time).min(*time) {
                    return Err(self.out_of_budget(site));
                }
                *time = affordable.min(*time);
                count = count.min(affordable.div_duration_f64(*time) as u32);
            }
            self.order(site, count, size, walltime, self.memory(site, offer, demand));
            nodes = nodes.saturating_sub(count * size);
        }
        Ok(())
    }

    /// How many more pilots the site may have now, and the limit that says so.
    fn room_for_pilots(&self, site: SiteId, offer: &SiteCapacity) -> (u32, String) {
        let state = &self.sites[site.0];
        let submitter = &state.submitter;
        let count =
            |filter: fn(&Pilot) -> bool| self.pilots_of(site).filter(|p| filter(p)).count() as u32;
        let live = count(|pilot| pilot.stage != Stage::Gone);
        let on_order = count(Pilot::is_on_order);
        let unanswered =
            count(|p| matches!(p.stage, Stage::Ordered | Stage::Submitting | Stage::Unclear(..)));
        let ceiling = submitter.ceiling.filter(|&(_, until)| self.now < until);
        let queued_cap = state.site.max_queued_pilots.map(|cap| cap.get());
        let at_limit = format!("at the scheduler's limit on jobs ({})", submitter.limit_words);
        let failure = brief(submitter.last_told.as_deref().unwrap_or_default(), 200);
        let backing_off = format!("backing off after a failure ({failure})");
        let limits = [
            (state.stopped.is_some().then_some(0), "the site has stopped"),
            ((self.now < submitter.resume_at).then_some(0), &*backing_off),
            (self.awaits_turn(site).then_some(0), "at max_submit_rate"),
            (Some(offer.max_pilots.saturating_sub(live)), "at max_pilots"),
            (queued_cap.map(|cap| cap.saturating_sub(on_order)), "at max_queued_pilots"),
            (ceiling.map(|(most, _)| most.saturating_sub(live)), &*at_limit),
            (
                (submitter.failures > 0)
                    .then(|| 1u32.saturating_sub(on_order + count(Pilot::is_untried))),
                "trying one pilot after a failure",
            ),
            (
                submitter.is_probing.then(|| 1u32.saturating_sub(unanswered)),
                "trying one submission",
            ),
            (
                Some(submitter.batch.saturating_sub(unanswered)),
                "finding the scheduler's limit on jobs",
            ),
        ];
        let limits = limits.into_iter().filter_map(|(room, name)| Some((room?, name)));
        limits
            .min_by_key(|&(room, _)| room)
            .map_or((0, String::new()), |(room, name)| (room, name.to_owned()))
    }

    /// For each node, if the waiting tasks need more than the site gives unasked.
    fn memory(&self, site: SiteId, offer: &SiteCapacity, demand: &Demand) -> Option<u64> {
        let all = if self.is_input_open { u64::MAX } else { demand.memory.ceil() as u64 };
        let needed = demand.node_memory.min(all).min(offer.largest.memory);
        (needed > self.sites[site.0].default_memory?).then_some(needed)
    }

    /// No longer than the backlog can use, since short requests start sooner.
    fn walltime(
        &self,
        site: SiteId,
        offer: &SiteCapacity,
        demand: &Demand,
        new_nodes: u32,
    ) -> Option<Duration> {
        let longest_pilot = offer.pilot_time?;
        let is_dynamic = self.sites[site.0].site.allocation == Allocation::Dynamic;
        let Some(node_seconds) = demand.node_seconds.filter(|_| is_dynamic && !self.is_input_open)
        else {
            return Some(longest_pilot);
        };
        let others = self
            .pilots_of(site)
            .filter(|pilot| pilot.is_on_order() || pilot.stage == Stage::Working);
        let nodes = f64::from(new_nodes + others.map(|pilot| pilot.record.nodes).sum::<u32>());
        let longest = demand.longest.as_secs_f64();
        let last_wave = if demand.nodes > nodes { longest } else { 0.0 };
        // Estimates are rough, and a shape's later tasks may be 1.4 times its first.
        let seconds = (1.2 * node_seconds / nodes + last_wave).max(1.5 * longest);
        let minutes = (seconds / 60.0).ceil().min(1e9) as u64;
        Some((Duration::from_mins(minutes) + OVERHEAD).clamp(offer.min_time, longest_pilot))
    }

    /// What is left of `max_node_hours` if every live pilot runs to its end.
    fn node_seconds_left(&self, site: SiteId) -> Option<f64> {
        let state = &self.sites[site.0];
        let live = self.pilots_of(site).filter(|pilot| pilot.stage != Stage::Gone).map(|pilot| {
            f64::from(pilot.record.nodes) * pilot.record.walltime.unwrap_or_default().as_secs_f64()
        });
        Some(
            (state.site.max_node_hours? * 3600.0 - state.node_seconds - live.sum::<f64>()).max(0.0),
        )
    }

    fn out_of_budget(&mut self, site: SiteId) -> String {
        // A live pilot may yet leave early and give time back.
        if self.pilots_of(site).all(|pilot| pilot.stage == Stage::Gone) {
            let hours = self.sites[site.0].site.max_node_hours.unwrap_or_default();
            let problem =
                Problem::new(format!("too little is left of max_node_hours ({hours}) for a pilot"));
            self.stop_site(site, problem.remedy("raise max_node_hours"));
        }
        "at max_node_hours".to_owned()
    }

    /// Cancels the youngest queued pilots, as far as they fit into `surplus` nodes.
    fn cancel_surplus(&mut self, site: SiteId, mut surplus: u32) {
        let state = &mut self.sites[site.0];
        state.surplus_since = (surplus > 0).then(|| state.surplus_since.unwrap_or(self.now));
        let is_overdue = state.surplus_since.is_some_and(|since| self.now >= since + SURPLUS_GRACE);
        let is_spare =
            |p: &Pilot| p.stage == Stage::Ordered || (is_overdue && p.stage == Stage::Queued);
        for id in self.pilot_ids(site, is_spare).into_iter().rev() {
            if let Some(rest) = surplus.checked_sub(self.pilots[&id].record.nodes) {
                surplus = rest;
                self.release_pilot(id);
            }
        }
    }

    fn release_idle(&mut self, site: SiteId, demand: &Demand) {
        let state = &self.sites[site.0];
        let is_capped = self.is_capped(site);
        // No other pilot would do better than these, but a service may get tasks that suit them.
        let is_all_there_is = !state.site.is_batch();
        if state.site.scheduler == SchedulerKind::Manual || (is_all_there_is && self.is_input_open)
        {
            return;
        }
        // Idle beside waiting work, it lacks the time or the size, and its place is needed.
        let is_useless = demand.tasks > 0.0 && !is_capped;
        let patience = match state.site.allocation {
            _ if is_useless => Duration::from_secs(2),
            _ if is_all_there_is => return,
            Allocation::Dynamic => state.site.idle_timeout.0,
            Allocation::Static => return,
        };
        let is_idle = |pilot: &Pilot| {
            pilot.stage == Stage::Working
                && pilot.running == 0
                && self.now >= pilot.last_busy + patience
                && pilot.workers.iter().all(|worker| self.workers[worker].takes_tasks())
                // A new pilot would most likely get the same bad node.
                && (demand.tasks == 0.0 || pilot.workers.is_disjoint(&self.suspects))
        };
        for id in self.pilot_ids(site, is_idle) {
            let pilot = &self.pilots[&id];
            let asked = self.sites[site.0].offer.as_ref().map_or(0, |offer| offer.node.cores);
            // Nodes that have left say nothing of the grant.
            let is_short = pilot.cores < pilot.workers.len() as u32 * asked;
            if is_useless
                && !pilot.has_run_task
                && is_short
                && !pilot.is_inherited
                && !is_all_there_is
            {
                let problem =
                    Problem::new(format!("pilot {id} was granted too little for any waiting task"));
                let cure = self.sites[site.0].site.short_grant_cure();
                self.stop_site(site, problem.remedy(cure));
            } else if let Some((worker, first)) = pilot.workers.first().zip(self.first_for(site))
                && is_useless
            {
                let why = self.why_unsuited(&self.workers[worker], first);
                if is_all_there_is { self.stop_site(site, why) } else { self.note_barren(id, why) }
            }
            self.release_pilot(id);
        }
    }
}
