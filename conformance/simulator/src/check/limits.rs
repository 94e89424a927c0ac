//! What each site and node really uses, against what it may.

use std::ops::RangeInclusive;
use std::time::Duration;

use coaster_engine::{Action, Order, Record};
use coaster_worker::state::Start;
use lrm_mocks::model::{Model, Share, State};

use super::{Check, require};
use crate::agenda::START;
use crate::worker::{Running, Worker, all_cores};
use crate::{Fault, Place, Scenario, SiteOutcome};

#[derive(Clone, Default)]
struct Load {
    nodes: u32,
    tasks: u32,
}

pub(super) struct Usage<'a> {
    scenario: &'a Scenario,
    pub(super) sites: Vec<SiteOutcome>,
    pub(super) starts: Vec<Option<RangeInclusive<Duration>>>,
    loads: Vec<Load>,
    granted_cores: u64,
    busy_cores: u64,
    /// Their integrals over the time in which tasks waited.
    granted_seconds: f64,
    busy_seconds: f64,
    /// What no core can see, it cannot count against a limit.
    is_unseen: bool,
    has_lost_a_worker: bool,
}

fn cores(shares: &[Share]) -> u64 {
    shares.iter().map(|share| share.cores.len() as u64).sum()
}

/// Only an MPI task may raise `max_nodes`, and only where the user has left it alone.
fn most_nodes(scenario: &Scenario, site: usize) -> u32 {
    let Place { site, profile, .. } = &scenario.places[site];
    let has_mpi = scenario.batches.iter().any(|batch| batch.requirements.footprint().is_mpi());
    if has_mpi && !site.given.contains("max_nodes") {
        profile.nodes.count
    } else {
        site.max_nodes.get()
    }
}

impl<'a> Usage<'a> {
    pub(super) fn new(scenario: &'a Scenario) -> Usage<'a> {
        Usage {
            scenario,
            sites: vec![SiteOutcome::default(); scenario.places.len()],
            loads: vec![Load::default(); scenario.places.len()],
            starts: vec![None; scenario.batches.len()],
            granted_cores: 0,
            busy_cores: 0,
            granted_seconds: 0.0,
            busy_seconds: 0.0,
            is_unseen: false,
            has_lost_a_worker: false,
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.busy_cores > 0
    }

    pub(super) fn fill(&self) -> f64 {
        self.busy_seconds / self.granted_seconds.max(f64::MIN_POSITIVE)
    }

    pub(super) fn note_fault(&mut self, fault: &Fault) {
        self.is_unseen |= !matches!(fault, Fault::Reset | Fault::CancelTasks(_) | Fault::CancelRun);
    }

    pub(super) fn time_passes(&mut self, span: Duration, is_any_waiting: bool) -> Check {
        let seconds = span.as_secs_f64();
        if is_any_waiting {
            self.granted_seconds += self.granted_cores as f64 * seconds;
            self.busy_seconds += self.busy_cores as f64 * seconds;
        }
        for (site, load) in self.sites.iter_mut().zip(&self.loads) {
            site.node_seconds += f64::from(load.nodes) * seconds;
        }
        for (index, (place, site)) in self.scenario.places.iter().zip(&self.sites).enumerate() {
            let Some(most) = place.site.max_node_hours else { continue };
            // A pilot's start is known to the second, and by its node's clock.
            let skew = place.defects.node_clocks.iter().map(|skew| skew.abs()).max().unwrap_or(0);
            let nodes = site.pilots_started * most_nodes(self.scenario, index);
            let hours = (site.node_seconds - f64::from(nodes) * (1 + 2 * skew) as f64) / 3600.0;
            let is_within = hours <= most;
            require!(
                Limits,
                is_within || self.is_unseen,
                "{} used {hours} node-hours",
                place.site.name
            );
        }
        Ok(())
    }

    pub(super) fn engine_acts(&mut self, action: &Action, now: Duration) {
        match action {
            Action::Submit(site, _) => self.sites[site.0].submissions.push(now - START),
            Action::Record(Record::Worker(record)) => {
                self.has_lost_a_worker |= record.left.is_some()
            }
            _ => {}
        }
    }

    pub(super) fn order_is_accepted(
        &mut self,
        index: usize,
        order: &Order,
        model: &Model,
    ) -> Check {
        let pilot = (order.nodes, order.walltime.unwrap_or_default());
        self.sites[index].pilots.extend((0..order.count).map(|_| pilot));
        let site = &self.scenario.places[index].site;
        let count = |states: &[State]| {
            model.jobs().filter(|job| states.contains(&job.state)).count() as u32
        };
        let (queued, live) =
            (count(&[State::Pending]), count(&[State::Pending, State::Booting, State::Running]));
        let total = self.sites[index].pilots.len() as u32;
        for (holds, key) in [
            (site.max_total_pilots.is_none_or(|most| total <= most.get()), "max_total_pilots"),
            (live <= site.max_pilots.get(), "max_pilots"),
            (site.max_queued_pilots.is_none_or(|most| queued <= most.get()), "max_queued_pilots"),
            (order.nodes <= most_nodes(self.scenario, index), "max_nodes"),
            (order.nodes.is_multiple_of(site.node_granularity.get()), "node_granularity"),
            (order.walltime <= Some(site.pilot_time.0), "pilot_time"),
            (site.arrays || order.count == 1, "arrays"),
        ] {
            require!(Limits, holds, "{order:?} breaks {key} on site {index}");
        }
        Ok(())
    }

    pub(super) fn job_starts(&mut self, site: usize, shares: &[Share]) {
        self.loads[site].nodes += shares.len() as u32;
        self.granted_cores += cores(shares);
        self.sites[site].pilots_started += 1;
    }

    pub(super) fn job_ends(&mut self, site: usize, shares: &[Share]) {
        self.loads[site].nodes -= shares.len() as u32;
        self.granted_cores -= cores(shares);
    }

    pub(super) fn task_starts(
        &mut self,
        worker: &Worker,
        start: &Start,
        batch: usize,
        time: Duration,
    ) -> Check {
        let task = start.assignment.attempt.task;
        let first = self.starts[batch].as_ref().map_or(time, |times| *times.start());
        self.starts[batch] = Some(first..=time);
        self.loads[worker.site].tasks += 1;
        self.sites[worker.site].tasks_started += 1;
        self.busy_cores += u64::from(all_cores(&start.assignment));

        let site = &self.scenario.places[worker.site].site;
        // A worker that is cut off and given up goes on with its tasks.
        if !(self.is_unseen && self.has_lost_a_worker) {
            let (here, everywhere) =
                (self.loads[worker.site].tasks, self.loads.iter().map(|load| load.tasks).sum());
            let is_within = site.max_tasks.is_none_or(|most| here <= most.get())
                && self.scenario.max_running.is_none_or(|most| most >= everywhere);
            require!(Limits, is_within, "task {task} breaks max_tasks or -j on {}", site.name);
        }
        Ok(())
    }

    pub(super) fn task_ends(&mut self, worker: &Worker, running: &Running) {
        self.loads[worker.site].tasks -= 1;
        self.busy_cores -= u64::from(running.cores);
    }
}
