//! A scenario from a seed: a few sites and kinds of task, small enough to run in milliseconds.

use std::num::NonZeroU32;
use std::time::Duration;

use coaster_engine::misfit;
use coaster_engine::site::{Allocation, SchedulerKind, Site};
use coaster_engine::task::Requirements;
use coaster_engine::units::Span;
use fastrand::Rng;
use lrm_mocks::{Profile, profile};

use super::Upset::{Crash, Partition, Reset};
use super::{Batch, Faults, Place, Scenario};

struct Dice(Rng);

impl Dice {
    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())]
    }

    /// One time in `odds`, one of the choices.
    fn rarely<T: Copy>(&mut self, odds: u32, choices: &[T]) -> Option<T> {
        (self.0.u32(..odds) == 0).then(|| self.one_of(choices))
    }

    fn millis(&mut self, choices: &[u64]) -> Duration {
        Duration::from_millis(self.one_of(choices))
    }

    /// Up to three moments in the first minutes, one time in `odds`.
    fn moments(&mut self, odds: u32) -> Vec<Duration> {
        let count = self.rarely(odds, &[1, 2, 3]).unwrap_or(0);
        let span = self.one_of(&[5_000, 60_000, 600_000]);
        (0..count).map(|_| Duration::from_millis(self.0.u64(..span))).collect()
    }

    fn place(&mut self, number: usize) -> Place {
        let mut profile = Profile::load("slurm", &[]).expect("it is built in");
        let nodes = &mut profile.nodes;
        (nodes.count, nodes.cores) = (self.one_of(&[2, 4, 8, 12]), self.one_of(&[1, 2, 4, 8]));
        (nodes.memory_mb, nodes.gpus) = (16 << 10, self.rarely(5, &[1, 2]).unwrap_or(0));
        profile.limits.max_jobs = self.rarely(6, &[1, 2, 5]);
        profile.delays.submit = profile::Span(self.millis(&[10, 100, 2000]));
        profile.delays.status = profile::Span(self.millis(&[10, 1500]));
        profile.delays.cycle = profile::Span(self.millis(&[0, 1000, 30_000]));
        profile.delays.queue_wait = profile::Span(self.millis(&[0, 0, 5000, 200_000]));
        profile.delays.boot = profile::Span(self.millis(&[0, 0, 20_000]));
        let positive = |count: u32| NonZeroU32::new(count).unwrap_or(NonZeroU32::MIN);
        let step = self.one_of(&[1, 1, 2]);
        let is_static = self.rarely(6, &[()]).is_some();
        let site = Site {
            name: format!("s{number}"),
            scheduler: SchedulerKind::Batch("slurm".into()),
            cores_per_node: self.rarely(4, &[1, profile.nodes.cores / 2]).map(positive),
            tasks_per_node: self.rarely(6, &[1, 3, 16]).map(positive),
            gpus_per_node: Some(profile.nodes.gpus).filter(|&gpus| gpus > 0),
            max_pilots: positive(self.one_of(&[1, 3, 20])),
            pilot_time: Span(self.millis(&[300_000, 600_000, 3_600_000])),
            max_nodes: positive(step * self.one_of(&[1, 1, 2, 4])),
            node_granularity: positive(step),
            max_tasks: self.rarely(6, &[1, 5, 20]).map(positive),
            allocation: if is_static { Allocation::Static } else { Allocation::Dynamic },
            arrays: self.0.bool(),
            max_submit_rate: self.rarely(8, &[0.5, 5.0]),
            max_queued_pilots: self.rarely(6, &[1, 2]).filter(|_| !is_static).map(positive),
            max_node_hours: self.rarely(8, &[0.2, 2.0]),
            ..Site::default()
        };
        let outages = self
            .moments(4)
            .into_iter()
            .map(|start| start..=start + self.millis(&[500, 10_000, 90_000]))
            .collect();
        let faults = Faults {
            refuses_all: self.rarely(12, &[()]).is_some(),
            bad_start: self.rarely(8, &[0.2, 1.0]).unwrap_or(0.0),
            unclear_submission: self.rarely(5, &[0.3, 1.0]).unwrap_or(0.0),
            short_grant: self.rarely(10, &[1, 3]).unwrap_or(0),
            kills_unannounced: self.0.bool(),
            outages,
            node_losses: self.moments(4),
            ..Faults::default()
        };
        Place {
            site,
            profile,
            latency: self.millis(&[1, 4, 100]),
            queue_jitter: self.millis(&[0, 3000, 120_000]),
            default_memory: None,
            faults,
        }
    }

    /// Ways in which pilots start and are of little use, or of none.
    fn stint(&mut self, place: &mut Place) {
        place.default_memory = self.rarely(5, &[256 << 20, 1 << 30]);
        place.faults.memory_cap = self.rarely(8, &[512 << 20, 4 << 30]);
        place.faults.slow_setup =
            self.rarely(12, &[20, 260, 4000]).map_or(Duration::ZERO, Duration::from_secs);
    }

    fn upsets(&mut self) -> Vec<(Duration, super::Upset)> {
        let mut upsets = Vec::new();
        for first in self.moments(2) {
            // One often follows hard on another.
            for time in [first, first + self.millis(&[30, 400, 5000])] {
                let length = self.millis(&[10, 300, 5000, 30_000, 200_000]);
                let kinds = [Crash(length), Crash(length), Partition(length), Reset];
                upsets.push((time, self.one_of(&kinds)));
            }
        }
        upsets
    }

    fn batch(&mut self, sites: usize) -> Batch {
        let longest = self.millis(&[2, 40, 1000, 20_000, 120_000]);
        let count = if longest.as_secs() < 2 {
            self.one_of(&[1, 30, 200, 1000])
        } else {
            self.one_of(&[1, 10, 60])
        };
        let wants = Requirements {
            cores: self.rarely(3, &[2, 4]),
            memory: self.rarely(5, &[1 << 30, 8 << 30]),
            gpus: self.rarely(10, &[1]),
            time: self.rarely(3, &[longest / 4, longest]).filter(|time| time.as_secs() > 0),
            retries: self.rarely(3, &[1, 3]),
            sites: self
                .rarely(6, &[()])
                .map(|()| format!("s{}", self.0.usize(..sites)))
                .into_iter()
                .collect(),
            ..Requirements::default()
        };
        let shortest = longest / self.one_of(&[1, 2, 20]);
        Batch {
            count,
            wants,
            duration: shortest..=longest,
            failure: self.rarely(4, &[0.05, 0.3]).unwrap_or(0.0),
        }
    }
}

impl Scenario {
    pub fn random(seed: u64) -> Scenario {
        let mut dice = Dice(Rng::with_seed(seed));
        let mut places: Vec<Place> =
            (0..dice.one_of(&[1, 1, 2, 3])).map(|number| dice.place(number)).collect();
        let mut other_dice = Dice(Rng::with_seed(!seed));
        places.iter_mut().for_each(|place| other_dice.stint(place));
        let mut batches: Vec<Batch> =
            (0..dice.one_of(&[1, 1, 2, 4])).map(|_| dice.batch(places.len())).collect();
        // A run refuses these before it starts.
        let offers: Vec<_> = places.iter().map(|place| place.offer().ok()).collect();
        let sites = places.iter().map(|place| &place.site).zip(offers.iter().map(Option::as_ref));
        for batch in
            batches.iter_mut().filter(|batch| misfit(&batch.wants, sites.clone()).is_some())
        {
            batch.wants = Requirements::default();
        }
        Scenario {
            seed,
            places,
            batches,
            is_shuffled: dice.0.bool(),
            max_running: dice.rarely(10, &[1, 7]),
            upsets: dice.upsets(),
            ..Scenario::default()
        }
    }
}
