//! Where a run's allocation went, summed in one pass and in memory that does not grow with tasks.

use std::collections::BTreeMap;

use coaster_engine::units::Time;
use coaster_engine::{PilotRecord, WorkerRecord};
use coaster_protocol::{PilotId, Size, WorkerId};
use coaster_service::api::{Fate, Stint};
use rustc_hash::FxHashMap;

use super::chart::Curve;

/// The upper ends of the classes of task times, in seconds.
pub(super) const CLASSES: [f64; 14] = [
    0.01,
    0.03,
    0.1,
    0.3,
    1.0,
    3.0,
    10.0,
    30.0,
    120.0,
    600.0,
    1800.0,
    7200.0,
    28_800.0,
    f64::INFINITY,
];

/// In slot-seconds. A wide task counts as the slots that it keeps others from.
#[derive(Clone, Copy, Default)]
pub(super) struct Use {
    pub(super) granted: f64,
    pub(super) used: f64,
    pub(super) tasks: u64,
}

pub(super) struct Usage {
    pub(super) start: f64,
    pub(super) end: f64,
    pub(super) granted: Curve,
    pub(super) used: Curve,
    pub(super) failed: Curve,
    pub(super) total: Use,
    pub(super) failed_seconds: f64,
    /// Attempts that were not their task's last.
    pub(super) repeated: Curve,
    pub(super) repeats: Use,
    pub(super) pilots: BTreeMap<PilotId, Use>,
    pub(super) times: [u64; CLASSES.len()],
    pub(super) longest: f64,
    /// The processor time of the attempts that have one, and their core-seconds.
    pub(super) cpu: (f64, f64),
    /// From then on no task was left to start.
    tail: f64,
    used_in_tail: f64,
    workers: FxHashMap<WorkerId, Node>,
}

struct Node {
    pilot: Option<PilotId>,
    capacity: Size,
    stay: (f64, f64),
    /// From its first task's start to its last one's end.
    work: Option<(f64, f64)>,
}

impl Usage {
    /// With the time that was granted, and none used yet. `last` is the latest moment that is known.
    pub(super) fn new(
        (start, tail, last): (f64, f64, f64),
        pilots: &[PilotRecord],
        mut workers: Vec<WorkerRecord>,
    ) -> Usage {
        // A worker that ended while there was no core was missed only by the next one.
        let last_moments: FxHashMap<_, _> = pilots
            .iter()
            .filter_map(|pilot| Some((pilot.id, pilot.started? + pilot.walltime?)))
            .collect();
        for worker in &mut workers {
            if let Some(&last) = worker.pilot.and_then(|pilot| last_moments.get(&pilot)) {
                worker.left = worker.left.map(|left| left.min(last).max(worker.joined));
            }
        }
        let known = workers.iter().map(|worker| worker.left.unwrap_or(worker.joined).seconds());
        let end = known.fold(start.max(last), f64::max);
        let curve = || Curve::new(start, end);
        let mut usage = Usage {
            start,
            end,
            granted: curve(),
            used: curve(),
            failed: curve(),
            total: Use::default(),
            failed_seconds: 0.0,
            repeated: curve(),
            repeats: Use::default(),
            pilots: BTreeMap::new(),
            times: Default::default(),
            longest: 0.0,
            cpu: (0.0, 0.0),
            tail,
            used_in_tail: 0.0,
            workers: FxHashMap::default(),
        };
        for worker in workers {
            let (from, to) = (worker.joined.seconds(), worker.left.map_or(end, Time::seconds));
            let slots = f64::from(worker.capacity.slots);
            usage.granted.add(from, to, slots);
            usage.charge(worker.pilot, |sum| sum.granted += slots * (to - from));
            usage.workers.insert(
                worker.id,
                Node {
                    pilot: worker.pilot,
                    capacity: worker.capacity,
                    stay: (from, to),
                    work: None,
                },
            );
        }
        usage
    }

    fn charge(&mut self, pilot: Option<PilotId>, add: impl Fn(&mut Use)) {
        add(&mut self.total);
        if let Some(pilot) = pilot {
            add(self.pilots.entry(pilot).or_default());
        }
    }

    pub(super) fn add(&mut self, stint: &Stint) {
        let Some(node) = self.workers.get_mut(&stint.worker) else { return };
        let (first, last) = node.work.unwrap_or((stint.started, stint.ended));
        node.work = Some((first.min(stint.started), last.max(stint.ended)));
        let Node { pilot, capacity, .. } = *node;
        let share = f64::from(stint.cores) / f64::from(capacity.cores.max(1));
        let slots = (share * f64::from(capacity.slots)).max(1.0);
        let seconds = slots * (stint.ended - stint.started);
        self.used_in_tail += slots * (stint.ended - stint.started.max(self.tail)).max(0.0);
        if let Some(cpu) = stint.cpu_seconds {
            self.cpu.0 += cpu;
            self.cpu.1 += f64::from(stint.cores) * (stint.ended - stint.started);
        }
        self.used.add(stint.started, stint.ended, slots);
        self.charge(pilot, |sum| {
            sum.used += seconds;
            sum.tasks += u64::from(stint.fate != Fate::Repeated);
        });
        match stint.fate {
            Fate::Running => return,
            Fate::Repeated => {
                self.repeated.add(stint.started, stint.ended, slots);
                self.repeats.used += seconds;
                self.repeats.tasks += 1;
                return;
            }
            Fate::Failed => {
                self.failed.add(stint.started, stint.ended, slots);
                self.failed_seconds += seconds;
            }
            Fate::Done => {}
        }
        let time = stint.ended - stint.started;
        self.times[CLASSES.partition_point(|&limit| limit <= time).min(CLASSES.len() - 1)] += 1;
        self.longest = self.longest.max(time);
    }

    /// The idle slot-seconds before each node's first task, between tasks, after its last one, and
    /// on any node once no task was left to start.
    pub(super) fn idle(&self) -> [f64; 4] {
        let (mut before, mut after, mut tail) = (0.0, 0.0, -self.used_in_tail);
        for &Node { capacity, stay: (joined, left), work, .. } in self.workers.values() {
            let span = |from: f64, to: f64| f64::from(capacity.slots) * (to - from).max(0.0);
            let (first, last) = work.unwrap_or((left, left));
            before += span(joined, first.min(self.tail));
            after += span(last, left.min(self.tail));
            tail += span(joined.max(self.tail), left);
        }
        let between = self.total.granted - self.total.used - before - after - tail.max(0.0);
        [before, between.max(0.0), after, tail.max(0.0)]
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn days_without_a_core_do_not_count_as_granted() {
        let (id, start, resumed) = (PilotId(1), Time::default(), Time(Duration::from_hours(72)));
        let pilot = PilotRecord {
            cores: None,
            id,
            site: "s".to_owned(),
            first: id,
            element: None,
            job: None,
            nodes: 1,
            walltime: Some(Duration::from_hours(1)),
            ordered: start,
            submitted: Some(start),
            started: Some(start),
            ended: Some(resumed),
        };
        let worker = WorkerRecord {
            id: WorkerId(1),
            site: "s".to_owned(),
            pilot: Some(id),
            node: "n".to_owned(),
            capacity: Size { slots: 2, ..Size::default() },
            joined: start,
            left: Some(resumed),
        };
        let usage = Usage::new((0.0, 0.0, 0.0), &[pilot], vec![worker]);
        assert_eq!((usage.end, usage.total.granted), (3600.0, 7200.0));
    }

    #[test]
    fn each_idle_second_has_one_cause() {
        let worker = |id| WorkerRecord {
            id: WorkerId(id),
            site: "s".to_owned(),
            pilot: None,
            node: "n".to_owned(),
            capacity: Size { slots: 1, cores: 1, ..Size::default() },
            joined: Time::default(),
            left: Some(Time(Duration::from_secs(100))),
        };
        let mut usage = Usage::new((0.0, 60.0, 100.0), &[], vec![worker(1), worker(2)]);
        for (worker, started, ended) in [(1, 1.0, 50.0), (1, 60.0, 100.0), (2, 2.0, 40.0)] {
            let attempt =
                coaster_protocol::AttemptId { task: coaster_protocol::TaskId(1), number: 1 };
            let (worker, cpu_seconds) = (WorkerId(worker), Some(10.0));
            usage.add(&Stint {
                attempt,
                worker,
                cores: 1,
                started,
                ended,
                cpu_seconds,
                fate: Fate::Done,
            });
        }
        assert_eq!((usage.idle(), usage.cpu), ([3.0, 10.0, 20.0, 40.0], (30.0, 127.0)));
    }
}
