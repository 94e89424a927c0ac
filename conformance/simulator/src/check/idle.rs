//! Finds a slot that idles while a task that fits it waits, in the backlog or on another worker.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use coaster_engine::site::Staging;
use coaster_engine::units::Gpus;
use coaster_engine::{Action, Engine, Footprint, Past, Record};
use coaster_protocol::{HEARTBEAT, LINGER, SILENCE, Size, ToWorker, WorkerId};

use super::waiting::{Demand, Waiting};
use super::{Check, require};
use crate::agenda::START;
use crate::worker::Worker;
use crate::{Scenario, store};

/// The room for one batch's tasks.
#[derive(Clone, Default)]
struct Supply {
    /// For each worker, when each place for one more such task became free, the oldest first.
    places: Vec<VecDeque<Duration>>,
    /// The oldest place of each worker that has one.
    oldest: BTreeSet<(Duration, usize)>,
}

pub(super) struct Idleness<'a> {
    scenario: &'a Scenario,
    /// One for each batch.
    supplies: Vec<Supply>,
    /// When a cap on tasks at once last held each site back.
    capped: Vec<Duration>,
    /// When the run last had a reason to start nothing anywhere.
    halted: Duration,
    /// The stored workers that a new core has neither welcomed nor given up.
    awaited: BTreeSet<WorkerId>,
    recovering_since: Duration,
    /// The longest pilot that a task has had from its start, and found too short.
    outlasted: Duration,
    /// Two round trips, and the time that results linger and that the store takes.
    allowance: Duration,
}

impl<'a> Idleness<'a> {
    pub(super) fn new(scenario: &'a Scenario) -> Idleness<'a> {
        let latency = scenario.places.iter().map(|place| place.latency).max().unwrap_or_default();
        Idleness {
            scenario,
            supplies: vec![Supply::default(); scenario.batches.len()],
            capped: vec![START; scenario.places.len()],
            halted: START,
            awaited: BTreeSet::new(),
            recovering_since: START,
            outlasted: Duration::ZERO,
            allowance: 4 * latency + LINGER + 4 * store::DELAY,
        }
    }

    pub(super) fn core_starts(&mut self, past: &Past, now: Duration) {
        let stayed = past.workers.iter().filter(|worker| worker.left.is_none());
        self.awaited = stayed.map(|worker| worker.id).collect();
        self.recovering_since = now;
    }

    pub(super) fn engine_acts(&mut self, action: &Action) {
        match action {
            Action::Send(worker, ToWorker::Welcome { .. }) => self.awaited.remove(worker),
            Action::Record(Record::Worker(worker)) => self.awaited.remove(&worker.id),
            _ => false,
        };
    }

    pub(super) fn note_outlasted(&mut self, walltime: Duration) {
        self.outlasted = self.outlasted.max(walltime);
    }

    fn footprint_on(&self, batch: usize, worker: &Worker) -> Option<Footprint> {
        let (batch, place) = (&self.scenario.batches[batch], &self.scenario.places[worker.site]);
        let sites = &batch.requirements.sites;
        let may_run = sites.is_empty() || sites.contains(&place.site.name);
        may_run.then(|| batch.requirements.footprint())
    }

    fn lacks_room_on(&self, batch: usize, worker: &Worker) -> bool {
        let place = &self.scenario.places[worker.site];
        self.scenario.batches[batch].files.is_some()
            && place.site.staging() == Staging::Copy
            && place.defects.full_disks.contains(&worker.node)
    }

    pub(super) fn update(&mut self, index: usize, worker: &Worker, waiting: &Waiting) {
        // One whose tasks keep failing at once may be in quarantine.
        let takes_tasks =
            worker.link.is_up(waiting.now) && !worker.is_leaving && worker.streak < 10;
        let room = worker.capacity.minus(worker.used).minus(waiting.room_kept_on(index));
        let room = worker.guests.iter().fold(room, |room, guest| room.minus(guest.size));
        let mut shared = BTreeMap::<usize, u16>::new();
        for running in worker.running.values().filter(|it| it.gpu_part < Gpus::ONE) {
            *shared.entry(running.gpus[0]).or_default() += running.gpu_part;
        }
        let room = room.minus(Size { gpus: shared.len() as u32, ..Size::default() });
        for batch in 0..self.supplies.len() {
            let count = match self.footprint_on(batch, worker).filter(|_| takes_tasks) {
                Some(Footprint { size, gpu_part: Some(part), ranks: None, nodes: None }) => {
                    let on_shared =
                        shared.values().map(|taken| u32::from((Gpus::ONE - taken) / part));
                    let places = room.gpus * u32::from(Gpus::ONE / part) + on_shared.sum::<u32>();
                    // One that waits for its files keeps a part that is not known here.
                    if waiting.room_kept_on(index).slots > 0 {
                        0
                    } else {
                        size.count_in(Size { gpus: places, ..room })
                    }
                }
                Some(footprint) if footprint.is_mpi() => {
                    let may_share_gpu = waiting.room_kept_on(index).slots > 0;
                    let is_barred = (footprint.nodes.is_some()
                        && room.slots < worker.capacity.slots)
                        || (footprint.size.gpus > 0
                            && (may_share_gpu || room.gpus < worker.capacity.gpus));
                    let ranks = footprint.count_in(room);
                    if is_barred || ranks < footprint.least_per_node() { 0 } else { ranks }
                }
                footprint => footprint.map_or(0, |footprint| footprint.count_in(room)),
            } as usize;
            let Supply { places, oldest } = &mut self.supplies[batch];
            places.resize_with(places.len().max(index + 1), VecDeque::new);
            let places = &mut places[index];
            if places.len() != count {
                if let Some(&time) = places.front() {
                    oldest.remove(&(time, index));
                }
                places.drain(..places.len().saturating_sub(count));
                places.resize(count, waiting.now);
                oldest.extend(places.front().map(|&time| (time, index)));
            }
        }
    }

    /// `engine` is absent unless a core is up and takes tasks.
    pub(super) fn check(
        &mut self,
        waiting: &Waiting,
        engine: Option<&Engine>,
        workers: &[Worker],
        is_any_link_down: bool,
    ) -> Check {
        let now = waiting.now;
        if is_any_link_down || engine.is_none() {
            self.recovering_since = now;
        }
        let Some(engine) = engine.filter(|_| self.awaited.is_empty() && !waiting.is_any_a_loner())
        else {
            self.halted = now;
            let is_late = now > self.recovering_since + SILENCE + 2 * HEARTBEAT;
            require!(
                Idle,
                self.awaited.is_empty() || !is_late,
                "it still awaits {:?}",
                self.awaited
            );
            return Ok(());
        };
        self.note_caps(now, engine);
        let limit = now - self.allowance;
        let demands = waiting.demands.iter().zip(&self.supplies).enumerate();
        for (batch, (demand, supply)) in demands.clone() {
            if demand.count == 0 || demand.since.max(self.halted) >= limit {
                continue;
            }
            for &(since, index) in supply.oldest.range(..(limit, 0)) {
                let worker = &workers[index];
                let is_held_for_wider = |(other, (wider, _)): (usize, (&Demand, &Supply))| {
                    // One is wider if the room that has been free all this time does not hold it.
                    (wider.count > 0 || wider.since >= limit)
                        && self
                            .footprint_on(other, worker)
                            .is_some_and(|it| it.size.fits(worker.capacity))
                        && !self.has_had_room(other, index, workers, limit, now)
                };
                let is_excused = !self.has_had_room(batch, index, workers, limit, now)
                    || self.capped[worker.site] >= limit
                    || demands.clone().any(is_held_for_wider);
                require!(
                    Idle,
                    is_excused,
                    "worker {} has had room for {:?} while {} of batch {batch} wait",
                    index + 1,
                    now - since.max(demand.since).max(self.halted),
                    demand.count
                );
            }
        }
        Ok(())
    }

    /// Whether a task of the batch could have started on the worker ever since `limit`, and for an
    /// MPI task on enough of its pilot's.
    fn has_had_room(
        &self,
        batch: usize,
        index: usize,
        workers: &[Worker],
        limit: Duration,
        now: Duration,
    ) -> bool {
        let wanted = self.scenario.batches[batch].requirements.footprint();
        let places = |(other, worker): (usize, &Worker)| {
            let is_usable = worker.link.incoming == 0
                && !self.lacks_room_on(batch, worker)
                && now + self.time_needed(batch, worker) < worker.deadline;
            let places = self.supplies[batch].places.get(other).filter(|_| is_usable);
            places.map_or(0, |places| places.partition_point(|&time| time < limit) as u32)
        };
        if !wanted.is_mpi() {
            return places((index, &workers[index])) > 0;
        }
        let pilot = |worker: &Worker| (worker.site, worker.job);
        let crew =
            workers.iter().enumerate().filter(|(_, other)| pilot(other) == pilot(&workers[index]));
        match wanted.nodes {
            Some(nodes) => {
                crew.filter(|&it| places(it) >= wanted.least_per_node()).count() >= nodes as usize
            }
            None => Some(crew.map(places).sum()) >= wanted.ranks,
        }
    }

    /// Tasks that a lost worker holds count against a cap, so only the engine knows if one is reached.
    fn note_caps(&mut self, now: Duration, engine: &Engine) {
        let Scenario { places, max_running, .. } = self.scenario;
        if max_running.is_some() || places.iter().any(|place| place.site.max_tasks.is_some()) {
            let sites = engine.status().sites;
            let running: u32 = sites.iter().map(|site| site.running).sum();
            for ((place, site), capped) in places.iter().zip(&sites).zip(&mut self.capped) {
                if max_running.is_some_and(|most| running >= most)
                    || place.site.max_tasks.is_some_and(|most| site.running >= most.get())
                {
                    *capped = now;
                }
            }
        }
    }

    /// The most that the engine may believe a task of the batch's shape to need.
    fn time_needed(&self, batch: usize, worker: &Worker) -> Duration {
        let shape = self.scenario.batches[batch].requirements.shape();
        let alike =
            self.scenario.batches.iter().filter(|other| other.requirements.shape() == shape);
        let longest = alike
            .map(|other| other.requirements.time.unwrap_or_default().max(*other.duration.end()))
            .max()
            .unwrap_or_default();
        // One that was cut off has its estimate doubled.
        let guess =
            self.scenario.places[worker.site].site.task_time.map_or(Duration::ZERO, |time| time.0);
        2 * (longest.max(guess).max(self.outlasted) + HEARTBEAT)
    }
}
