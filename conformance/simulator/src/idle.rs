//! Finds a slot that idles while a task that fits it waits, in the backlog or on another worker.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use coaster_engine::Engine;
use coaster_protocol::{LINGER, SILENCE, Size};

use super::worker::Worker;
use super::{START, Scenario, store};

#[derive(Clone, Default)]
struct Demand {
    waiting: u32,
    /// When tasks began to wait, or ceased to.
    since: Duration,
    /// For each worker, when each place for one more such task became free, the oldest first.
    places: Vec<VecDeque<Duration>>,
    /// The oldest place of each worker that has one.
    oldest: BTreeSet<(Duration, usize)>,
}

pub(super) struct Idleness<'a> {
    scenario: &'a Scenario,
    /// One for each batch.
    demands: Vec<Demand>,
    /// When a cap on tasks at once last held each site back.
    capped: Vec<Duration>,

    /// Two round trips, and the time that results linger and that the store takes.
    allowance: Duration,
}

impl<'a> Idleness<'a> {
    pub(super) fn new(scenario: &'a Scenario) -> Idleness<'a> {
        let latency = scenario.places.iter().map(|place| place.latency).max().unwrap_or_default();
        Idleness {
            scenario,
            demands: scenario
                .batches
                .iter()
                .map(|batch| Demand { waiting: batch.count, since: START, ..Demand::default() })
                .collect(),
            capped: vec![START; scenario.places.len()],

            allowance: 4 * latency + LINGER + 4 * store::DELAY,
        }
    }

    pub(super) fn is_any_waiting(&self) -> bool {
        self.demands.iter().any(|demand| demand.waiting > 0)
    }

    pub(super) fn count(&mut self, batch: usize, one_more: bool, now: Duration) {
        let demand = &mut self.demands[batch];
        let had_some = demand.waiting > 0;
        demand.waiting = if one_more { demand.waiting + 1 } else { demand.waiting - 1 };
        if had_some != (demand.waiting > 0) {
            demand.since = now;
        }
    }

    fn size_on(&self, batch: usize, worker: &Worker) -> Option<Size> {
        let (wants, site) =
            (&self.scenario.batches[batch].wants, &self.scenario.places[worker.site].site);
        (wants.sites.is_empty() || wants.sites.contains(&site.name)).then(|| wants.size())
    }

    pub(super) fn update(&mut self, index: usize, worker: &Worker, now: Duration) {
        for batch in 0..self.demands.len() {
            // One whose tasks keep failing at once may be set aside.
            let size = self
                .size_on(batch, worker)
                .filter(|_| !worker.is_leaving && !worker.is_gone && worker.streak < 10);
            let count =
                size.map_or(0, |size| size.count_in(worker.capacity.minus(worker.used))) as usize;
            let Demand { places, oldest, .. } = &mut self.demands[batch];
            places.resize_with(places.len().max(index + 1), VecDeque::new);
            let places = &mut places[index];

            if places.len() != count {
                places.front().map(|&time| oldest.remove(&(time, index)));
                places.drain(..places.len().saturating_sub(count));
                places.resize(count, now);
                oldest.extend(places.front().map(|&time| (time, index)));
            }
        }
    }

    pub(super) fn overdue(
        &mut self,
        now: Duration,
        engine: &Engine,
        workers: &[Worker],
    ) -> Option<String> {
        self.note_caps(now, engine);
        let limit = now - self.allowance;
        for (batch, demand) in self
            .demands
            .iter()
            .enumerate()
            .filter(|(_, demand)| demand.waiting > 0 && demand.since < limit)
        {
            for &(since, index) in demand.oldest.range(..(limit, 0)) {
                let worker = &workers[index];
                let is_held_for_wider = |(other, wider): (usize, &Demand)| {
                    // One is wider if the room that has been free all this time does not hold it.
                    (wider.waiting > 0 || wider.since >= limit)
                        && self
                            .size_on(other, worker)
                            .is_some_and(|size| size.fits(worker.capacity))
                        && wider.places[index].front().is_none_or(|&time| time >= limit)
                };
                let is_excused = worker.incoming > 0
                    || self.capped[worker.site] >= limit
                    || now + self.time_needed(batch, worker) >= worker.deadline
                    || self.demands.iter().enumerate().any(is_held_for_wider);
                if !is_excused {
                    let (idle, waiting) = (now - since.max(demand.since), demand.waiting);
                    return Some(format!(
                        "worker {index} has had room for {idle:?} while {waiting} of batch {batch} wait"
                    ));
                }
            }
        }
        None
    }

    /// Tasks that a lost worker holds count against a cap, so only the engine knows if one is reached.
    fn note_caps(&mut self, now: Duration, engine: &Engine) {
        let Scenario { places, max_running, .. } = self.scenario;
        if max_running.is_some() || places.iter().any(|place| place.site.max_tasks.is_some()) {
            let status = engine.status();
            for ((place, site), capped) in places.iter().zip(&status.sites).zip(&mut self.capped) {
                let is_capped = max_running.is_some_and(|most| status.tasks.running >= most.into())
                    || place.site.max_tasks.is_some_and(|most| site.running >= most.get());
                *capped = if is_capped { now } else { *capped };
            }
        }
    }

    /// The most that the engine may believe a task of the batch's shape to need.
    fn time_needed(&self, batch: usize, worker: &Worker) -> Duration {
        let shape = self.scenario.batches[batch].wants.shape();
        let alike = self.scenario.batches.iter().filter(|other| other.wants.shape() == shape);
        let longest = alike
            .map(|other| other.wants.time.unwrap_or_default().max(*other.duration.end()))
            .max()
            .unwrap_or_default();
        // One that was cut off has its estimate doubled, and a lost one seems to have run on.
        let loses_nodes =
            self.scenario.places.iter().any(|place| !place.faults.node_losses.is_empty());
        let unseen = if loses_nodes { SILENCE } else { Duration::from_secs(1) };
        let guess =
            self.scenario.places[worker.site].site.task_time.map_or(Duration::ZERO, |time| time.0);
        2 * (longest.max(guess) + unseen)
    }
}
