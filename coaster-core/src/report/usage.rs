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
    workers: FxHashMap<WorkerId, (Option<PilotId>, Size)>,
}

impl Usage {
    /// With the time that was granted, and none used yet. `last` is the latest moment that is known.
    pub(super) fn new(
        start: f64,
        last: f64,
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
            workers: FxHashMap::default(),
        };
        for worker in workers {
            let (from, to) = (worker.joined.seconds(), worker.left.map_or(end, Time::seconds));
            let slots = f64::from(worker.capacity.slots);
            usage.granted.add(from, to, slots);
            usage.charge(worker.pilot, |sum| sum.granted += slots * (to - from));
            usage.workers.insert(worker.id, (worker.pilot, worker.capacity));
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
        let Some(&(pilot, capacity)) = self.workers.get(&stint.worker) else { return };
        let share = f64::from(stint.cores) / f64::from(capacity.cores.max(1));
        let slots = (share * f64::from(capacity.slots)).max(1.0);
        let seconds = slots * (stint.ended - stint.started);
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
        let usage = Usage::new(0.0, 0.0, &[pilot], vec![worker]);
        assert_eq!((usage.end, usage.total.granted), (3600.0, 7200.0));
    }
}
