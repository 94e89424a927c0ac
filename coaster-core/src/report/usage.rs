//! Where a run's allocation went, summed in one pass and in memory that does not grow with tasks.

use std::collections::BTreeMap;

use coaster_worker::protocol::PilotId;
use rustc_hash::FxHashMap;

use super::chart::Curve;
use crate::problem::Result;
use crate::store::{Stint, Store};
use crate::units::Time;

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
    pub(super) pilots: BTreeMap<PilotId, Use>,
    pub(super) times: [u64; CLASSES.len()],
    pub(super) longest: f64,
}

impl Usage {
    /// `running` is present if the run is live.
    pub(super) fn of(store: &Store, running: Option<Vec<Stint>>) -> Result<Usage> {
        let (start, mut workers) = (store.run()?.created, store.workers()?);
        // A worker that ended while there was no core was missed only by the next one.
        let pilots = store.pilots()?.into_iter();
        let last_moments: FxHashMap<_, _> =
            pilots.filter_map(|pilot| Some((pilot.id, pilot.started? + pilot.walltime?))).collect();
        for worker in &mut workers {
            if let Some(&last) = worker.pilot.and_then(|pilot| last_moments.get(&pilot)) {
                worker.left = worker.left.map(|left| left.min(last).max(worker.joined));
            }
        }
        let known = workers.iter().map(|worker| worker.left.unwrap_or(worker.joined).seconds());
        let end = known
            .chain(store.last_end()?)
            .chain(running.is_some().then(|| Time::now().seconds()))
            .fold(start, f64::max);
        let curve = || Curve::new(start, end);
        let mut usage = Usage {
            start,
            end,
            granted: curve(),
            used: curve(),
            failed: curve(),
            total: Use::default(),
            failed_seconds: 0.0,
            pilots: BTreeMap::new(),
            times: Default::default(),
            longest: 0.0,
        };
        let mut uses: FxHashMap<_, _> =
            workers.iter().map(|worker| (worker.id, (worker, Use::default()))).collect();
        let mut add = |usage: &mut Usage, stint: &Stint| {
            let Some((worker, own)) = uses.get_mut(&stint.worker) else { return };
            let slots = (f64::from(stint.cores) * f64::from(worker.capacity.slots)
                / f64::from(worker.capacity.cores.max(1)))
            .max(1.0);
            let seconds = slots * (stint.ended - stint.started);
            usage.used.add(stint.started, stint.ended, slots);
            (own.used, own.tasks) = (own.used + seconds, own.tasks + 1);
            if stint.has_failed {
                usage.failed.add(stint.started, stint.ended, slots);
                usage.failed_seconds += seconds;
            }
        };
        running.iter().flatten().for_each(|stint| add(&mut usage, stint));
        store.each_stint(|stint| {
            add(&mut usage, &stint);
            let time = stint.ended - stint.started;
            usage.times[CLASSES.partition_point(|&limit| limit <= time).min(CLASSES.len() - 1)] +=
                1;
            usage.longest = usage.longest.max(time);
        })?;
        for (worker, own) in uses.into_values() {
            let (from, to, slots) = (
                worker.joined.seconds(),
                worker.left.map_or(end, Time::seconds),
                f64::from(worker.capacity.slots),
            );
            usage.granted.add(from, to, slots);
            for sum in [
                Some(&mut usage.total),
                worker.pilot.map(|pilot| usage.pilots.entry(pilot).or_default()),
            ]
            .into_iter()
            .flatten()
            {
                *sum = Use {
                    granted: sum.granted + slots * (to - from),
                    used: sum.used + own.used,
                    tasks: sum.tasks + own.tasks,
                };
            }
        }
        Ok(usage)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use coaster_worker::protocol::{Size, WorkerId};

    use super::*;
    use crate::engine::{PilotRecord, Record, WorkerRecord};
    use crate::store::{RunDir, RunRecord};

    #[test]
    fn days_without_a_core_do_not_count_as_granted() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = RunDir::create(Some(&scratch.path().join("run"))).unwrap();
        let mut store = Store::create(&dir, &RunRecord::default()).unwrap();
        let (id, start, resumed) = (PilotId(1), Time::default(), Time(Duration::from_hours(72)));
        let pilot = PilotRecord {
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
        store.record(Record::Pilot(pilot)).unwrap();
        store.record(Record::Worker(worker)).unwrap();
        let usage = Usage::of(&store, None).unwrap();
        assert_eq!((usage.end, usage.total.granted), (3600.0, 7200.0));
    }
}
