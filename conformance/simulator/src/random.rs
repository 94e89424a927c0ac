//! A scenario from a seed: a few sites and kinds of task, small enough to run in milliseconds.

use std::num::NonZeroU32;
use std::time::Duration;

use coaster_engine::misfit;
use coaster_engine::site::{Allocation, SchedulerKind, Site};
use coaster_engine::task::Requirements;
use coaster_engine::units::{Gpus, Span};
use fastrand::Rng;
use lrm_mocks::{Profile, profile};

use crate::{After, Batch, Defects, Fault, FileUse, Place, Scenario};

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
        nodes.count = self.one_of(&[2, 4, 8, 12]);
        nodes.cores = self.one_of(&[1, 2, 4, 8]);
        nodes.memory_mb = 16 << 10;
        nodes.gpus = self.rarely(5, &[1, 2]).unwrap_or(0);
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
            given: self.rarely(4, &["max_nodes"]).map(str::to_owned).into_iter().collect(),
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
            ssh: self.rarely(3, &["login"]).map(str::to_owned),
            orphan_timeout: Span(self.millis(&[20_000, 900_000, 900_000])),
            ..Site::default()
        };
        let outages = self
            .moments(4)
            .into_iter()
            .map(|start| start..=start + self.millis(&[500, 10_000, 90_000]))
            .collect();
        let defects = Defects {
            unlisted_nodes: 0,
            refuses_all: self.rarely(12, &[()]).is_some(),
            bad_start: self.rarely(8, &[0.2, 1.0]).unwrap_or(0.0),
            unclear_submission: self.rarely(5, &[0.3, 1.0]).unwrap_or(0.0),
            short_grant: self.rarely(10, &[1, 3]).unwrap_or(0),
            kills_unannounced: self.0.bool(),
            outages,
            node_losses: self.moments(4),
            memory_cap: self.rarely(8, &[512 << 20, 4 << 30]),
            slow_setup: Duration::from_secs(self.rarely(12, &[20, 260, 4000]).unwrap_or(0)),
            full_disks: self
                .rarely(5, &[1, 2, 12])
                .map_or(Vec::new(), |count| (0..count).collect()),
            node_clocks: self.clocks(profile.nodes.count, &[1, 20]),
        };
        Place {
            site,
            profile,
            latency: self.millis(&[1, 4, 100]),
            queue_jitter: self.millis(&[0, 3000, 120_000]),
            default_memory: self.rarely(5, &[256 << 20, 1 << 30]),
            defects,
        }
    }

    /// How many seconds each of so many clocks is ahead.
    fn clocks(&mut self, count: u32, errors: &[i64]) -> Vec<i64> {
        let most = self.rarely(3, errors).unwrap_or(0);
        (0..count).map(|_| self.0.i64(-most..=most)).collect()
    }

    fn faults(&mut self, places: &[Place], tasks: u32) -> Vec<(Duration, Fault)> {
        let remote = Vec::from_iter((0..places.len()).filter(|&i| places[i].site.ssh.is_some()));
        let mut faults = Vec::new();
        for first in self.moments(2) {
            // One often follows hard on another.
            for time in [first, first + self.millis(&[2, 30, 400, 5000])] {
                let length = self.millis(&[10, 300, 5000, 30_000, 200_000]);
                let task = self.0.u32(1..=tasks);
                let fault = match (self.0.u32(..20), self.0.choice(&remote)) {
                    (0..5, Some(&site)) => Fault::LinkDown(site, length),
                    (0..8, _) => Fault::Crash(length),
                    (8, _) => Fault::Terminate(length),
                    (9, _) => Fault::FullDisk(length),
                    (10..12, _) => Fault::Drain(length),
                    (12, _) if self.0.bool() => Fault::CancelRun,
                    (12..15, _) => Fault::CancelTasks(task..=task + self.one_of(&[0, 20, 500])),
                    (15..18, _) => Fault::Partition(length),
                    _ => Fault::Reset,
                };
                faults.push((time, fault));
            }
        }
        faults
    }

    fn batch(&mut self, sites: usize) -> Batch {
        let longest = self.millis(&[2, 40, 1000, 20_000, 120_000]);
        let count = if longest.as_secs() < 2 {
            self.one_of(&[1, 30, 200, 1000])
        } else {
            self.one_of(&[1, 10, 60])
        };
        let requirements = Requirements {
            cores: self.rarely(3, &[2, 4]),
            memory: self.rarely(5, &[1 << 30, 8 << 30]),
            gpus: self.rarely(10, &[Gpus::Whole(1)]),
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
            requirements,
            duration: shortest..=longest,
            failure: self.rarely(4, &[0.05, 0.3]).unwrap_or(0.0),
            files: self.rarely(3, &[2, 200, 10_000]).map(|millis| FileUse {
                copy_time: Duration::from_millis(millis),
                input_failure: self.rarely(3, &[0.1]).unwrap_or(0.0),
                output_failure: self.rarely(3, &[0.1]).unwrap_or(0.0),
            }),
            after: None,
        }
    }

    /// Makes a workload of independent batches: stages, priorities, shared GPUs and MPI.
    fn shape(&mut self, batches: &mut [Batch]) {
        for index in 0..batches.len() {
            // Priorities tell most among tasks that are otherwise alike.
            if index > 0 && self.rarely(3, &[()]).is_some() {
                batches[index].requirements = batches[index - 1].requirements.clone();
            }
            let Batch { count, requirements: wanted, files, after, .. } = &mut batches[index];
            wanted.priority = self.rarely(2, &[-1, 1, 5]);
            let parts = [250, 333, 600].map(|thousandths| Gpus::Part { thousandths });
            wanted.gpus = self.rarely(3, &parts).or(wanted.gpus);
            let worlds = [
                (Some(2), None),
                (Some(5), None),
                (Some(12), None),
                (None, Some(1)),
                (None, Some(2)),
                (None, Some(3)),
                (Some(3), Some(2)),
            ];
            (wanted.ranks, wanted.nodes) =
                self.rarely(3, &worlds).unwrap_or((wanted.ranks, wanted.nodes));
            if wanted.footprint().is_mpi() {
                (*count, *files) = (30.min(*count), None);
            }
            if index > 0 && self.0.bool() {
                let batch = self.0.usize(..index);
                *after =
                    Some(After { batch, is_paired: self.0.bool(), must_succeed: self.0.bool() });
            }
        }
    }
}

impl Scenario {
    pub fn random(seed: u64) -> Scenario {
        let mut dice = Dice(Rng::with_seed(seed));
        let places: Vec<Place> =
            (0..dice.one_of(&[1, 1, 2, 3])).map(|number| dice.place(number)).collect();
        let mut batches: Vec<Batch> =
            (0..dice.one_of(&[1, 1, 2, 4])).map(|_| dice.batch(places.len())).collect();
        if dice.0.bool() {
            batches.push(dice.batch(places.len()));
            dice.shape(&mut batches);
        }
        // A run refuses these before it starts.
        let capacities: Vec<_> = places.iter().map(|place| place.capacity().ok()).collect();
        let sites =
            places.iter().map(|place| &place.site).zip(capacities.iter().map(Option::as_ref));
        for Batch { requirements: wanted, .. } in &mut batches {
            wanted.gpus.take_if(|_| places.iter().all(|place| place.profile.nodes.gpus == 0));
            if misfit(wanted, sites.clone()).is_some() {
                *wanted = Requirements { priority: wanted.priority, ..Requirements::default() };
            }
        }
        let mut scenario = Scenario {
            seed,
            faults: dice.faults(&places, batches.iter().map(|batch| batch.count).sum()),
            core_clocks: dice.clocks(7, &[2, 100, 7200]),
            places,
            batches,
            is_shuffled: dice.0.bool(),
            max_running: dice.rarely(10, &[1, 7]),
            ..Scenario::default()
        };
        for place in &mut scenario.places {
            place.site.max_total_pilots = dice.rarely(12, &[1, 3, 8]).and_then(NonZeroU32::new);
        }
        scenario
    }
}
