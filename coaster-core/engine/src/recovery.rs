//! Taking a run over from a core that has gone.
//!
//! Dispatches do not wait for the store, so only the workers know which tasks have started. Nothing is
//! dispatched or ordered until each stored worker has said what it holds, or is lost.

use std::collections::BTreeMap;

use coaster_protocol::{Hello, TaskId, ToWorker, WorkerId};
use rustc_hash::FxHashMap;

use super::backlog::Waiting;
use super::pilots::{Pilot, Stage};
use super::workers::{Held, Worker};
use super::{Action, Engine, Past, Refusal, RefusalKind, SiteId, Task};
use crate::problem::Problem;

#[derive(Default)]
pub(super) struct Recovery {
    /// Each with its hello, while the store looks its tasks up.
    pub(super) awaited: BTreeMap<WorkerId, Option<Hello>>,
    /// The latest attempt at each task that some worker has owned to.
    adopted: FxHashMap<TaskId, (WorkerId, u32)>,
}

impl Engine {
    pub(super) fn is_recovering(&self) -> bool {
        !self.recovery.awaited.is_empty()
    }

    pub(super) fn inherit(&mut self, Past { tally, pilots, workers, starts }: Past) {
        let starts = starts.into_iter();
        self.unaccounted =
            starts.map(|(worker, start)| (start.task, (worker, start.number))).collect();
        (self.tally.done, self.tally.failed) = (tally.done, tally.failed);
        (self.tally.cancelled, self.failed_before) = (tally.cancelled, tally.failed);
        for record in pilots {
            self.next_pilot = self.next_pilot.max(record.id.0 + 1);
            let Some(site) = self.site_named(&record.site) else { continue };
            let state = &mut self.sites[site.0];
            if record.ended.is_some() {
                state.note_end(&record);
                continue;
            }
            let stage = match (&record.job, record.started) {
                // Until a worker is found for it below.
                (_, Some(_)) => Stage::Unwanted,
                (Some(_), None) => Stage::Queued,
                (None, None) => {
                    let problem = Problem::new("the last core died during the submission");
                    Stage::Unclear(Refusal { kind: RefusalKind::Outage, problem }, 0)
                }
            };
            state.extra_polls = [self.now].into();
            let mut pilot = Pilot::new(record, site, stage, self.now);
            pilot.is_inherited = true;
            self.pilots.insert(pilot.record.id, pilot);
        }
        for record in workers.into_iter().filter(|record| record.left.is_none()) {
            let Some(site) = self.site_named(&record.site) else { continue };
            let mut walltime = None;
            if let Some(pilot) = record.pilot.and_then(|id| self.pilots.get_mut(&id)) {
                (pilot.stage, pilot.has_run_task, pilot.is_suspect) = (Stage::Working, true, true);
                pilot.workers.insert(record.id);
                pilot.node_names.insert(record.node.clone());
                pilot.nodes_joined += 1;
                pilot.cores += record.capacity.cores;
                walltime = pilot.record.walltime;
            }
            self.sites[site.0].slots += record.capacity.slots;
            self.recovery.awaited.insert(record.id, None);
            let mut worker = Worker::new(record, site, walltime, self.now);
            (worker.is_stored, worker.disconnected) = (true, Some(self.now));
            self.workers.insert(worker.record.id, worker);
        }
    }

    fn site_named(&self, name: &str) -> Option<SiteId> {
        self.sites.iter().position(|state| state.site.name == name).map(SiteId)
    }

    /// An awaited worker has come. It reports nothing until it is welcomed.
    pub(super) fn look_up(&mut self, hello: Hello) {
        let mut tasks: Vec<TaskId> = hello.holding.iter().map(|attempt| attempt.task).collect();
        tasks.sort_unstable();
        tasks.dedup();
        self.out.push(Action::Find(hello.worker, tasks));
        self.recovery.awaited.insert(hello.worker, Some(hello));
    }

    pub(super) fn found(&mut self, id: WorkerId, tasks: Vec<Task>) {
        let Some(hello) = self.recovery.awaited.get_mut(&id).and_then(Option::take) else { return };
        self.refresh(&hello);
        self.unaccounted.retain(|_, (worker, _)| *worker != id);
        let mut numbers = BTreeMap::<TaskId, Vec<u32>>::new();
        for attempt in &hello.holding {
            numbers.entry(attempt.task).or_default().push(attempt.number);
        }
        for task in tasks {
            let task_id = task.id;
            if numbers.get(&task_id).is_some_and(|numbers| self.adopt(id, task, numbers)) {
                numbers.remove(&task_id);
            }
        }
        // These have a result, or a later attempt elsewhere.
        numbers.into_keys().for_each(|task| self.out.send(id, ToWorker::Kill(task)));
        self.stop_awaiting(id);
        self.connected(hello);
    }

    /// Takes from the hello what the store does not keep, or what new options have changed.
    fn refresh(&mut self, hello: &Hello) {
        let Some(worker) = self.workers.get_mut(&hello.worker) else { return };
        let state = &mut self.sites[worker.site.0];
        let old = worker.record.capacity;
        if let Some(offer) = state.offer.as_ref().filter(|_| !state.site.is_batch()) {
            worker.record.capacity = state.site.capacity(offer, &hello.grant, None);
        }
        worker.deadline = hello.time_left.map(|left| self.now + left);
        state.slots = state.slots - old.slots + worker.record.capacity.slots;
        if let Some(pilot) = worker.record.pilot.and_then(|id| self.pilots.get_mut(&id)) {
            pilot.deadline = worker.deadline;
            pilot.cores = pilot.cores - old.cores + worker.record.capacity.cores;
        }
    }

    /// Makes the worker's latest attempt at the task the one that counts, if it is news.
    fn adopt(&mut self, id: WorkerId, mut task: Task, numbers: &[u32]) -> bool {
        let unrecorded = numbers.iter().filter(|&&number| number > task.history.attempts);
        let Some(&number) = unrecorded.clone().max() else { return false };
        let rival = self.recovery.adopted.get(&task.id).copied();
        if rival.is_some_and(|(_, theirs)| theirs >= number) {
            return false;
        }
        let was_held = rival.is_some_and(|(other, _)| {
            self.out.send(other, ToWorker::Kill(task.id));
            self.release(other, task.id).is_some()
        });
        if !was_held && self.backlog.withdraw(task.id, task.shape).is_none() {
            return false;
        }
        self.recovery.adopted.insert(task.id, (id, number));
        // The worker had further attempts only because the earlier ones failed.
        task.history.failures += unrecorded.count() as u32 - 1;
        task.history.attempts = number;
        let waiting = Waiting::new(self.needs(&task.wants), task);
        let held = Held::new(waiting, &self.workers[&id], self.now, false);
        self.start(id, held);
        true
    }

    /// Returns whether the worker was awaited.
    pub(super) fn stop_awaiting(&mut self, id: WorkerId) -> bool {
        let was_awaited = self.recovery.awaited.remove(&id).is_some();
        if was_awaited && !self.is_recovering() {
            self.recovery = Recovery::default();
            let mut workers: Vec<WorkerId> = self.workers.keys().copied().collect();
            workers.sort_unstable();
            self.stirred.extend(workers);
            self.pilots.values_mut().for_each(|pilot| pilot.last_busy = self.now);
            self.review_soon();
        }
        was_awaited
    }
}
