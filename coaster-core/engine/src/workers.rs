//! Workers as the engine sees them: joining, what each holds, heartbeats, and leaving.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::{
    AttemptId, Context, FromWorker, HEARTBEAT, Hello, Report, SILENCE, Size, TaskId, ToWorker,
    WorkerId,
};
use rustc_hash::FxHashMap;

use super::backlog::{LineId, Waiting};
use super::delivery::Delivery;
use super::outbox::AfterCommit;
use super::pilots::Pilot;
use super::sites::SiteState;
use super::{Action, Engine, Phase, Record, SiteId, WorkerRecord};
use crate::problem::Problem;
use crate::site::Staging;
use crate::text::count;
use crate::units::Time;

/// How long a worker whose connection broke may take to come back for its tasks.
const RECONNECT_GRACE: Duration = Duration::from_secs(20);

pub(super) struct Worker {
    pub(super) record: WorkerRecord,
    pub(super) site: SiteId,
    pub(super) deadline: Option<Time>,
    pub(super) walltime: Option<Duration>,
    pub(super) is_stored: bool,
    /// When it could first be given a task, which on a slow disk is well after it joined.
    pub(super) admitted: Time,
    pub(super) is_leaving: bool,
    /// It has said that it leaves, and so which tasks it has not started.
    has_said_so: bool,
    /// Its pilot is being ended by a signal, which may not reach it.
    pub(super) is_doomed: bool,
    pub(super) disconnected: Option<Time>,
    heard: Time,
    pinged: Option<Time>,
    pub(super) round_trip: Option<Duration>,
    /// Reports received, and how many of them the worker has been or will be told of.
    pub(super) reports: u64,
    acknowledged: u64,
    /// An acknowledgement that waits to share a write with the next tasks.
    owed: Option<u64>,
    /// It has sent output or files, and needs their room back soon.
    is_laden: bool,
    /// It has reported since the last dispatch.
    has_news: bool,

    pub(super) running: FxHashMap<TaskId, Held>,
    pub(super) deliveries: BTreeMap<TaskId, Delivery>,
    pub(super) used: Size,
    /// Sent but not started. The worker starts them in this order as room appears, so the
    /// engine knows what runs without being told.
    pub(super) ahead: VecDeque<Held>,
    /// Recalls that it has yet to answer.
    pub(super) recalls: u32,
    pub(super) holds_for: Option<LineId>,
    /// A moving mean of its tasks' times, while they keep ending.
    pub(super) pace: Option<Duration>,
    pub(super) last_result: Time,
    pub(super) context: Option<Arc<Context>>,
    /// Its latest tasks that all failed at once.
    pub(super) streak: u32,
    pub(super) aside: Option<super::suspects::Aside>,
}

pub(super) struct Held {
    pub(super) waiting: Waiting,
    pub(super) since: Time,
    /// It had all of the pilot's time before it.
    pub(super) had_whole_pilot: bool,
    pub(super) is_cancelled: bool,
    pub(super) is_recalled: bool,
    /// Its start is in the store.
    pub(super) is_noted: bool,
}

impl Held {
    pub(super) fn new(
        mut waiting: Waiting,
        worker: &Worker,
        since: Time,
        had_whole_pilot: bool,
    ) -> Held {
        waiting.needs.size = waiting.size_on(worker.record.capacity);
        Held {
            waiting,
            since,
            had_whole_pilot,
            is_cancelled: false,
            is_recalled: false,
            is_noted: false,
        }
    }

    pub(super) fn attempt(&self) -> AttemptId {
        AttemptId { task: self.waiting.task.id, number: self.waiting.task.history.attempts }
    }
}

impl Worker {
    pub(super) fn new(
        record: WorkerRecord,
        site: SiteId,
        walltime: Option<Duration>,
        now: Time,
    ) -> Worker {
        Worker {
            admitted: record.joined,
            record,
            site,
            deadline: None,
            walltime,
            is_stored: false,
            is_leaving: false,
            has_said_so: false,
            is_doomed: false,
            disconnected: None,
            heard: now,
            pinged: None,
            round_trip: None,
            reports: 0,
            acknowledged: 0,
            owed: None,
            is_laden: false,
            has_news: false,
            deliveries: BTreeMap::new(),
            running: FxHashMap::default(),
            used: Size::default(),
            ahead: VecDeque::new(),
            recalls: 0,
            holds_for: None,
            pace: None,
            last_result: now,
            context: None,
            streak: 0,
            aside: None,
        }
    }

    pub(super) fn free(&self) -> Size {
        self.record.capacity.minus(self.used)
    }

    /// Its silence so far was not its own doing.
    pub(super) fn forgive(&mut self, now: Time) {
        (self.heard, self.pinged, self.disconnected) =
            (now, None, self.disconnected.and(Some(now)));
    }

    pub(super) fn takes_tasks(&self) -> bool {
        self.is_stored && !self.is_leaving && !self.is_doomed && self.disconnected.is_none()
    }

    pub(super) fn held(&self) -> impl Iterator<Item = &Held> {
        self.running.values().chain(&self.ahead)
    }

    fn holds(&self, attempt: AttemptId) -> bool {
        let is_it = |held: &Held| held.attempt() == attempt;
        self.running.get(&attempt.task).is_some_and(is_it) || self.ahead.iter().any(is_it)
    }

    /// In id order, so that nothing depends on a hash table's.
    fn held_ids(&self, filter: impl Fn(&Held) -> bool) -> Vec<TaskId> {
        let held = self.held().filter(|held| filter(held));
        let mut ids: Vec<_> = held.map(|held| held.waiting.task.id).collect();
        ids.sort_unstable();
        ids
    }
}

impl Engine {
    pub(super) fn connected(&mut self, hello: Hello) {
        let id = hello.worker;
        let pilot = hello.pilot.and_then(|pilot| self.pilots.get(&pilot));
        if self.recovery.awaited.contains_key(&id) {
            return self.look_up(hello);
        } else if !self.workers.contains_key(&id)
            && pilot.is_some_and(|pilot| self.sites[pilot.site.0].awaits_survey())
        {
            // It will dial again.
            return self.out.push(Action::Hangup(id));
        } else if !self.workers.contains_key(&id) && !self.enrol(&hello) {
            self.out.send(id, ToWorker::Dismiss);
            return self.out.push(Action::Hangup(id));
        }
        let Some(worker) = self.workers.get_mut(&id) else { return };
        (worker.disconnected, worker.heard, worker.pinged) = (None, self.now, Some(self.now));
        (worker.reports, worker.acknowledged) = (hello.acknowledged, hello.acknowledged);
        (worker.recalls, worker.context, worker.owed) = (0, None, None);
        let SiteState { site, env, .. } = &self.sites[worker.site.0];
        let cache_size = (site.staging() == Staging::Copy).then_some(site.cache_size.0);
        self.out.send(
            id,
            ToWorker::Welcome {
                capacity: worker.record.capacity,
                env: env.clone(),
                cache_size,
                background_timeout: site.background_timeout.0,
            },
        );
        self.out.send(id, ToWorker::Ping);
        if worker.is_leaving {
            self.out.send(id, ToWorker::Dismiss);
        }
        let holding: rustc_hash::FxHashSet<_> = hello.holding.iter().collect();
        for task in worker.held_ids(|held| held.is_cancelled && holding.contains(&held.attempt())) {
            self.out.send(id, ToWorker::Kill(task));
        }
        let never_started = worker.held_ids(|held| !holding.contains(&held.attempt()));
        self.take_back(id, never_started);
        if let Some(pilot) =
            hello.pilot.and_then(|pilot| self.pilots.get_mut(&pilot)).filter(|p| p.is_suspect)
        {
            pilot.is_suspect =
                pilot.workers.iter().any(|id| self.workers[id].disconnected.is_some());
        }
    }

    /// Returns whether the worker is wanted.
    fn enrol(&mut self, hello: &Hello) -> bool {
        let is_open = matches!(self.phase, Phase::Running | Phase::Draining(_));
        // One that holds tasks was given up for lost, and they have gone elsewhere.
        let pilot = hello.pilot.and_then(|pilot| self.pilots.get(&pilot));
        let is_unsurveyed = pilot.is_some_and(|pilot| self.sites[pilot.site.0].offer.is_none());
        if !is_open || is_unsurveyed || !hello.holding.is_empty() {
            return false;
        }
        if let Some(site) =
            pilot.map(|pilot| pilot.site).filter(|&site| self.guesses_gpus(site, hello))
        {
            let what = format!(
                "the job on {} has part of the node, and does not say which GPUs are its own",
                hello.node
            );
            let remedy =
                "set exclusive = true, or have `setup` export the job's CUDA_VISIBLE_DEVICES";
            self.stop_site(site, Problem::new(what).remedy(remedy));
            self.pilot_ids(site, Pilot::is_on_order)
                .into_iter()
                .for_each(|id| self.release_pilot(id));
            return false;
        }
        let memory = pilot.and_then(|pilot| pilot.memory);
        let Some((site, walltime)) = self.join_pilot(hello) else { return false };
        let state = &self.sites[site.0];
        let Some(offer) = &state.offer else { return false };
        let record = WorkerRecord {
            id: hello.worker,
            site: state.site.name.clone(),
            pilot: hello.pilot,
            node: hello.node.clone(),
            capacity: state.site.capacity(offer, &hello.grant, memory),
            joined: self.now,
            left: None,
        };
        // A submit filter may set a default that no command shows.
        let granted =
            hello.grant.memory.filter(|&bytes| memory.is_none() && bytes < offer.node.memory);
        if offer.may_ask_memory && granted.is_some() {
            self.sites[site.0].default_memory = granted;
        }
        self.check_grant(site, hello);
        self.sites[site.0].slots += record.capacity.slots;
        if let Some(pilot) = hello.pilot.and_then(|pilot| self.pilots.get_mut(&pilot)) {
            pilot.cores += record.capacity.cores;
        }
        self.out.record(Record::Worker(record.clone()));
        self.out.after_commit(AfterCommit::Admit(hello.worker));
        let mut worker = Worker::new(record, site, walltime, self.now);
        worker.deadline = hello.time_left.map(|left| self.now + left);
        self.workers.insert(hello.worker, worker);
        true
    }

    /// Whether devices counted from 0 could be another job's.
    fn guesses_gpus(&self, site: SiteId, Hello { grant, .. }: &Hello) -> bool {
        let SiteState { site, offer: Some(offer), .. } = &self.sites[site.0] else { return false };
        let whole = offer.facts.most_cores.unwrap_or(grant.machine_cores);
        let is_part =
            !site.exclusive && grant.cores.or(offer.cores).is_some_and(|cores| cores < whole);
        site.is_batch() && offer.node.gpus > 0 && grant.visible_gpus.is_none() && is_part
    }

    /// Says once per site that workers get less than was meant.
    fn check_grant(&mut self, site: SiteId, Hello { node, grant, pilot, .. }: &Hello) {
        let state = &mut self.sites[site.0];
        let asked = state.offer.as_ref().and_then(|offer| offer.cores);
        // Some schedulers spread a job's cores unevenly, so their sum is what counts.
        let (granted, nodes) = match (grant.pilot_cores, pilot.and_then(|id| self.pilots.get(&id)))
        {
            (Some(total), Some(pilot)) => (Some(total), pilot.record.nodes),
            _ => (grant.cores, 1),
        };
        let warning = match (granted, asked.map(|cores| cores.saturating_mul(nodes))) {
            _ if state.has_warned_of_grant || !state.site.is_batch() => return,
            (Some(granted), Some(asked)) if granted < asked => format!(
                "short grant: a pilot asked for {asked} cores and was granted {granted} (on \
                 {node}), so it runs no more than that\n  help: {}",
                state.site.short_grant_cure()
            ),
            _ if grant.affinity < grant.cores.or(asked).unwrap_or(0).min(grant.machine_cores) => {
                format!(
                    "the worker on {node} is pinned to {}, fewer than it was granted, and its \
                     tasks will share them; try another `launcher`, or remove the CPU binding",
                    count(grant.affinity, "CPU")
                )
            }
            _ => return,
        };
        state.has_warned_of_grant = true;
        self.warn(site, warning);
    }

    pub(super) fn admit(&mut self, id: WorkerId) {
        if let Some(worker) = self.workers.get_mut(&id) {
            (worker.is_stored, worker.admitted) = (true, self.now);
            if let Some(pilot) = worker.record.pilot.and_then(|pilot| self.pilots.get_mut(&pilot)) {
                pilot.nodes_joined += 1;
            }
            self.stirred.push(id);
        }
    }

    pub(super) fn received(&mut self, id: WorkerId, message: FromWorker) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        worker.heard = self.now;
        match message {
            FromWorker::Report(report) => {
                worker.reports += 1;
                if !std::mem::replace(&mut worker.has_news, true) {
                    self.stirred.push(id);
                }
                worker.is_laden |=
                    !matches!(&report, Report::Finished(_, outcome) if outcome.outputs.is_empty());
                // A report that is not for a held attempt is a repeat.
                match report {
                    Report::Output(chunk) if worker.holds(chunk.attempt) => {
                        self.out.record(Record::Output(id, chunk));
                    }
                    Report::Finished(attempt, outcome) if worker.holds(attempt) => {
                        self.finished(id, attempt.task, outcome);
                    }
                    _ => {}
                }
            }
            FromWorker::Returned(tasks) => {
                worker.recalls = worker.recalls.saturating_sub(1);
                self.take_back(id, tasks);
            }
            FromWorker::Transfer(_) => {}
            FromWorker::Pong => {
                if let Some(sample) = worker.pinged.take().map(|sent| self.now.since(sent)) {
                    worker.round_trip =
                        Some(worker.round_trip.map_or(sample, |old| (old + sample) / 2));
                }
            }
            FromWorker::Leaving => {
                worker.has_said_so = true;
                let was_dismissed = std::mem::replace(&mut worker.is_leaving, true);
                self.stirred.push(id);
                if !was_dismissed && !worker.is_at_deadline(self.now) {
                    self.doom_pilot_of(id);
                }
            }
        }
    }

    /// A signal has ended the worker, and what sent it will end its fellows, perhaps unannounced.
    fn doom_pilot_of(&mut self, id: WorkerId) {
        let Worker { record, site, is_doomed, running, .. } = &self.workers[&id];
        let pilot = record.pilot.and_then(|pilot| self.pilots.get(&pilot));
        let fellows = pilot.map_or([id].into(), |pilot| pilot.workers.clone());
        if let Some(pilot) = record.pilot.filter(|_| !is_doomed && !running.is_empty()) {
            self.warn(*site, format_args!(
                "pilot {pilot} was cancelled before its time, by the scheduler, by you or by one of \
                 its tasks, which run again"
            ));
        }
        for id in fellows {
            if let Some(worker) = self.workers.get_mut(&id) {
                worker.is_doomed = true;
            }
            self.stirred.push(id);
            self.recall_all(id);
        }
    }

    /// Acknowledges the worker's reports so far, once they are on disk.
    pub(super) fn acknowledge(&mut self, id: WorkerId) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        worker.has_news = false;
        worker.owed.take().into_iter().for_each(|count| self.out.send(id, ToWorker::Ack(count)));
        let settled = worker
            .deliveries
            .values()
            .map(|delivery| delivery.report - 1)
            .fold(worker.reports, u64::min);
        if worker.acknowledged < settled {
            worker.acknowledged = settled;
            self.out.after_commit(AfterCommit::Acknowledge(id, settled));
            if worker.is_leaving {
                self.out.hurry();
            }
        }
    }

    pub(super) fn reports_are_stored(&mut self, id: WorkerId, count: u64) {
        match self.workers.get_mut(&id) {
            Some(worker)
                if worker.takes_tasks() && !worker.is_laden && !worker.ahead.is_empty() =>
            {
                worker.owed = Some(count)
            }
            _ => self.out.send(id, ToWorker::Ack(count)),
        }
    }

    pub(super) fn disconnected(&mut self, id: WorkerId) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        self.recovery.awaited.entry(id).and_modify(|hello| *hello = None);
        let is_past_deadline = worker.deadline.is_some_and(|deadline| self.now >= deadline);
        if (worker.is_leaving || worker.is_doomed || is_past_deadline)
            && self.sites[worker.site.0].link_down.is_none()
        {
            return self.remove_worker(id);
        }
        worker.disconnected = Some(self.now);
        self.stirred.push(id);
        if let Some(pilot) = worker.record.pilot.and_then(|pilot| self.pilots.get_mut(&pilot)) {
            pilot.is_suspect = true;
        }
        self.review_soon();
    }

    pub(super) fn dismiss(&mut self, id: WorkerId) {
        match self.workers.get_mut(&id) {
            Some(worker) if worker.disconnected.is_some() => self.remove_worker(id),
            Some(worker) if !worker.is_leaving => {
                worker.is_leaving = true;
                self.out.send(id, ToWorker::Dismiss);
                self.stirred.push(id);
            }
            _ => {}
        }
    }

    pub(super) fn heartbeat(&mut self) {
        // If the core itself was stopped, the workers' silence says nothing about them.
        let was_asleep = self.now > self.next_heartbeat + HEARTBEAT;
        self.next_heartbeat = self.now + HEARTBEAT;
        let mut lost = Vec::new();
        let mut stalled = Vec::new();
        for (&id, worker) in &mut self.workers {
            if was_asleep || self.sites[worker.site.0].link_down.is_some() {
                worker.forgive(self.now);
            }
            // An awaited one may not have noticed yet that the last core's host has died.
            let is_overdue = worker.disconnected.is_some_and(|t| self.now >= t + RECONNECT_GRACE)
                && !self.recovery.awaited.contains_key(&id);
            if is_overdue || self.now >= worker.heard + SILENCE {
                lost.push(id);
            } else if worker.disconnected.is_none() {
                worker.pinged.get_or_insert(self.now);
                self.out.send(id, ToWorker::Ping);
                if self.now >= worker.last_result + HEARTBEAT && worker.pace.take().is_some() {
                    stalled.push(id);
                }
            }
        }
        // Tasks held behind a long one should count as demand again.
        stalled.into_iter().for_each(|id| self.recall_all(id));
        for id in lost {
            self.out.push(Action::Hangup(id));
            self.remove_worker(id);
        }
    }

    /// Forgets a worker, and queues whatever it still held.
    pub(super) fn remove_worker(&mut self, id: WorkerId) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        let was_expected = std::mem::replace(&mut worker.is_leaving, true) || worker.is_doomed;
        let (site, node) = (worker.site, worker.record.node.clone());
        let ahead: Vec<_> = worker.ahead.iter().map(|held| held.waiting.task.id).collect();
        if worker.has_said_so {
            self.take_back(id, ahead);
        } else {
            // It may have started these unheard, so their attempts' numbers are spent.
            for task in ahead.into_iter().rev() {
                let Some(held) = self.release(id, task) else { continue };
                self.out.record(Record::Requeued(task, held.waiting.task.history));
                self.requeue(held);
            }
        }
        let running = self.workers[&id].held_ids(|_| true);
        if self.stop_awaiting(id) {
            self.out.push(Action::Hangup(id));
            if self.is_running() {
                self.warn(
                    site,
                    format_args!("the worker on {node} has gone, so its tasks run again"),
                );
            }
        } else if !was_expected {
            let tasks = count(running.len() as u64, "running task");
            self.warn(site, format_args!("lost the worker on {node}, with {tasks}"));
        }
        running.into_iter().for_each(|task| self.interrupted(id, task, None));
        self.abandon_deliveries(id);
        self.hold_for(id, None);
        self.open.remove(&id);
        self.stocked.remove(&id);
        self.suspects.remove(&id);
        let Some(Worker { mut record, .. }) = self.workers.remove(&id) else { return };
        self.sites[site.0].slots -= record.capacity.slots;
        record.left = Some(self.now);
        record.pilot.into_iter().for_each(|pilot| self.leave_pilot(pilot, &record));
        self.out.record(Record::Worker(record));
        self.review_soon();
    }
}
