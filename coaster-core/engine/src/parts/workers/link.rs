//! Each worker's connection: heartbeats, and which of its reports it has been told to forget.

use std::time::Duration;

use coaster_protocol::{HEARTBEAT, Hello, Report, SILENCE, ToWorker, WorkerId};

use super::{Presence, Worker, Workers};
use crate::model::{SiteId, Time};
use crate::parts::effects::{AfterCommit, Effects};

/// How long a worker whose connection broke may take to come back for its tasks.
const RECONNECT_GRACE: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(super) struct Link {
    /// The number of its latest hello.
    hello: u32,
    broken_since: Option<Time>,
    heard: Time,
    /// Its silence counts from then, if that is later.
    forgiven: Time,
    pinged: Option<Time>,
    round_trip: Option<Duration>,
    /// Reports received, and how many of them the worker has been or will be told of.
    reports: u64,
    acknowledged: u64,
    /// An acknowledgement that waits to share a write with the next tasks.
    owed: Option<u64>,
    /// It has sent output or files, and needs their room back soon.
    has_sent_bulk: bool,
    /// Since the last dispatch.
    has_reported: bool,
}

impl Link {
    pub(super) fn broken(now: Time) -> Link {
        Link { broken_since: Some(now), heard: now, ..Link::default() }
    }

    /// Its silence so far was not its own doing.
    fn forgive(&mut self, now: Time) {
        self.forgiven = now;
        self.pinged = None;
        self.broken_since = self.broken_since.and(Some(now));
    }
}

impl Worker {
    pub(crate) fn is_connected(&self) -> bool {
        self.link.broken_since.is_none()
    }

    pub(crate) fn has_spoken_since(&self, hello: &Hello) -> bool {
        hello.number < self.link.hello
    }

    pub(crate) fn last_heard(&self) -> Time {
        self.link.heard
    }

    pub(crate) fn round_trip(&self) -> Option<Duration> {
        self.link.round_trip
    }

    pub(crate) fn reports(&self) -> u64 {
        self.link.reports
    }
}

/// What a heartbeat has found.
#[derive(Default)]
pub(crate) struct Pulse {
    pub(crate) lost: Vec<WorkerId>,
    /// Their tasks were short, and none has ended lately.
    pub(crate) stalled: Vec<WorkerId>,
}

impl Workers {
    /// The caller sends the first ping.
    pub(crate) fn connect(&mut self, hello: &Hello, now: Time) {
        let worker = self.worker(hello.worker);
        worker.recalls = 0;
        worker.is_apart = hello.is_apart;
        worker.context = None;
        worker.link = Link {
            hello: hello.number,
            broken_since: None,
            heard: now,
            pinged: Some(now),
            reports: hello.acknowledged,
            acknowledged: hello.acknowledged,
            owed: None,
            ..worker.link
        };
    }

    pub(crate) fn disconnect(&mut self, id: WorkerId, now: Time) {
        self.worker(id).link.broken_since = Some(now);
        self.request_dispatch(id);
    }

    /// Returns whether there is such a worker.
    pub(crate) fn hear(&mut self, id: WorkerId, now: Time) -> bool {
        self.all.get_mut(&id).map(|worker| worker.link.heard = now).is_some()
    }

    pub(crate) fn note_pong(&mut self, id: WorkerId, now: Time) {
        let link = &mut self.worker(id).link;
        if let Some(sample) = link.pinged.take().map(|sent| now.since(sent)) {
            link.round_trip = Some(link.round_trip.map_or(sample, |old| (old + sample) / 2));
        }
    }

    pub(crate) fn note_report(&mut self, id: WorkerId, report: &Report) {
        let link = &mut self.worker(id).link;
        link.reports += 1;
        link.has_sent_bulk |=
            !matches!(report, Report::Finished(_, outcome) if outcome.outputs.is_empty());
        if !std::mem::replace(&mut link.has_reported, true) {
            self.request_dispatch(id);
        }
    }

    /// Acknowledges the worker's reports, or those `before` one, once they are on disk.
    pub(crate) fn acknowledge(&mut self, id: WorkerId, before: Option<u64>, effects: &mut Effects) {
        let Worker { link, presence, .. } = self.worker(id);
        link.has_reported = false;
        if let Some(count) = link.owed.take() {
            effects.send(id, ToWorker::Ack(count));
        }
        let settled = before.map_or(link.reports, |report| link.reports.min(report - 1));
        if link.acknowledged < settled {
            link.acknowledged = settled;
            effects.after_commit(AfterCommit::Acknowledge(id, settled));
            if *presence != Presence::Staying {
                effects.hurry();
            }
        }
    }

    pub(crate) fn reports_are_stored(&mut self, id: WorkerId, count: u64, effects: &mut Effects) {
        match self.all.get_mut(&id) {
            Some(worker)
                if worker.takes_tasks() && !worker.link.has_sent_bulk && worker.prefetched > 0 =>
            {
                worker.link.owed = Some(count);
            }
            _ => effects.send(id, ToWorker::Ack(count)),
        }
    }

    pub(crate) fn forgive_silence_at(&mut self, site: SiteId, now: Time) {
        for worker in self.all.values_mut().filter(|worker| worker.site == site) {
            worker.link.forgive(now);
        }
    }

    pub(crate) fn next_heartbeat(&self) -> Time {
        self.next_heartbeat
    }

    /// Pings every worker. One that `is_awaited` may not have noticed yet that the last core's
    /// host has died, so it gets longer.
    pub(crate) fn beat(
        &mut self,
        is_out_of_reach: impl Fn(SiteId) -> bool,
        is_awaited: impl Fn(WorkerId) -> bool,
        is_store_behind: bool,
        effects: &mut Effects,
    ) -> Pulse {
        let (now, mut pulse) = (effects.now(), Pulse::default());
        // If the core itself was stopped, the workers' silence says nothing about them.
        let was_asleep = now > self.next_heartbeat + HEARTBEAT;
        self.next_heartbeat = now + HEARTBEAT;
        for (&id, Worker { link, site, pace, last_result, room, .. }) in &mut self.all {
            if was_asleep || is_out_of_reach(*site) {
                link.forgive(now);
            }
            let is_overdue = link.broken_since.is_some_and(|since| now >= since + RECONNECT_GRACE);
            if (is_overdue && !is_awaited(id)) || now >= link.heard.max(link.forgiven) + SILENCE {
                pulse.lost.push(id);
            } else if link.broken_since.is_none() {
                link.pinged.get_or_insert(now);
                effects.send(id, ToWorker::Ping);
                // Its pace still holds if it only waits for its turn.
                if is_store_behind && room.is_empty() {
                    *last_result = now;
                }
                if now >= *last_result + HEARTBEAT && pace.take().is_some() {
                    pulse.stalled.push(id);
                }
            }
        }
        pulse
    }
}
