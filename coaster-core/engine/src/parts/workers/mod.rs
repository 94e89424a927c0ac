//! Who is connected, their free resources, and the indexes over them.

mod link;
mod quarantine;
mod room;

use std::collections::BTreeSet;
use std::ops::{Bound, Index};
use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::{Context, Member, Size, TaskId, WorkerId};
use link::Link;
pub(crate) use quarantine::Quarantine;
pub(crate) use room::{Claim, Room};
use rustc_hash::FxHashMap;

use super::{Check, require};
use crate::model::{Site, SiteId, Staging, Time, WorkerRecord};

/// A worker that leaves this near its deadline has reached it.
const DEADLINE_SLACK: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Presence {
    Staying,
    Dismissed,
    /// It has said so, and so which tasks it has not started.
    Leaving,
}

pub(crate) struct Worker {
    pub(crate) record: WorkerRecord,
    pub(crate) site: SiteId,
    pub(crate) deadline: Option<Time>,
    pub(crate) walltime: Option<Duration>,
    /// When its record was on disk, so that it could be given a task.
    pub(crate) admitted: Option<Time>,
    pub(crate) presence: Presence,
    /// Its pilot is being ended by a signal, which may not reach it.
    pub(crate) is_doomed: bool,
    /// As its hello says.
    pub(crate) is_apart: bool,
    pub(crate) room: Room,
    /// The MPI tasks of other workers that have ranks here. It does not know of them.
    pub(crate) guests: Vec<(WorkerId, TaskId)>,
    /// How many attempts it holds ahead.
    pub(crate) prefetched: usize,
    /// Those may differ in size from the ones that run.
    pub(crate) has_mixed_prefetch: bool,
    /// Recalls that it has yet to answer.
    pub(crate) recalls: u32,
    /// A moving mean of its tasks' times, while they keep ending.
    pub(crate) pace: Option<Duration>,
    /// Its latest tasks that all failed at once.
    pub(crate) streak: u32,
    pub(crate) quarantine: Option<Quarantine>,
    last_result: Time,
    context: Option<Arc<Context>>,
    link: Link,
}

impl Worker {
    pub(crate) fn new(
        record: WorkerRecord,
        site: SiteId,
        walltime: Option<Duration>,
        deadline: Option<Time>,
        now: Time,
    ) -> Worker {
        Worker {
            room: Room::empty(record.capacity),
            guests: Vec::new(),
            record,
            site,
            deadline,
            walltime,
            admitted: None,
            presence: Presence::Staying,
            is_doomed: false,
            is_apart: false,
            prefetched: 0,
            has_mixed_prefetch: false,
            recalls: 0,
            pace: None,
            streak: 0,
            quarantine: None,
            last_result: now,
            context: None,
            link: Link::broken(now),
        }
    }

    pub(crate) fn id(&self) -> WorkerId {
        self.record.id
    }

    /// Whether its tasks' files are copied to it and back.
    pub(crate) fn gets_copies(&self, site: &Site) -> bool {
        self.is_apart || site.staging() == Staging::Copy
    }

    /// A task of several cores takes as many.
    pub(crate) fn used_slots(&self) -> u32 {
        self.record.capacity.slots - self.free().slots.min(self.free().cores)
    }

    pub(crate) fn free(&self) -> Size {
        self.room.free()
    }

    pub(crate) fn has_room(&self) -> bool {
        let free = self.free();
        free.slots > 0 && free.cores > 0
    }

    pub(crate) fn is_staying(&self) -> bool {
        self.presence == Presence::Staying && !self.is_doomed
    }

    pub(crate) fn takes_tasks(&self) -> bool {
        self.admitted.is_some() && self.is_staying() && self.is_connected()
    }

    /// Whether a task that it is sent would start at once.
    pub(crate) fn is_open(&self) -> bool {
        self.takes_tasks() && self.prefetched == 0 && self.has_room()
    }

    pub(crate) fn is_at_deadline(&self, now: Time) -> bool {
        self.deadline.is_some_and(|deadline| now + DEADLINE_SLACK >= deadline)
    }

    /// Whether a task that starts now has all of the pilot's time.
    pub(crate) fn is_fresh(&self, now: Time) -> bool {
        let youth = self.walltime.unwrap_or_default() / 50;
        now <= self.admitted.unwrap_or(self.record.joined) + youth.max(Duration::from_secs(1))
    }
}

#[derive(Default)]
pub(crate) struct Workers {
    all: FxHashMap<WorkerId, Worker>,
    /// As of the last dispatch to each.
    open: BTreeSet<WorkerId>,
    prefetching: BTreeSet<WorkerId>,
    quarantined: BTreeSet<WorkerId>,
    /// Those that something has happened to since the last dispatch.
    needs_dispatch: Vec<WorkerId>,
    /// The last that got tasks before the window ran dry.
    last_served: Option<WorkerId>,
    last_result: Time,
    next_heartbeat: Time,
}

impl Index<WorkerId> for Workers {
    type Output = Worker;

    fn index(&self, id: WorkerId) -> &Worker {
        &self.all[&id]
    }
}

impl Workers {
    pub(crate) fn new(now: Time) -> Workers {
        Workers { next_heartbeat: now, ..Workers::default() }
    }

    pub(crate) fn get(&self, id: WorkerId) -> Option<&Worker> {
        self.all.get(&id)
    }

    pub(crate) fn len(&self) -> usize {
        self.all.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Worker> + Clone {
        self.all.values()
    }

    /// In order, so that nothing depends on a hash table's.
    pub(crate) fn ids_where(&self, filter: impl Fn(&Worker) -> bool) -> Vec<WorkerId> {
        let mut ids = Vec::from_iter(self.iter().filter(|worker| filter(worker)).map(Worker::id));
        ids.sort_unstable();
        ids
    }

    pub(crate) fn open(&self) -> impl Iterator<Item = &Worker> {
        self.open.iter().map(|&id| &self[id])
    }

    pub(crate) fn next_open(&self, after: Bound<WorkerId>) -> Option<WorkerId> {
        self.open.range((after, Bound::Unbounded)).next().copied()
    }

    /// Where a round of the open workers broke off, if the last one did.
    pub(crate) fn take_last_served(&mut self) -> Option<WorkerId> {
        self.last_served.take()
    }

    pub(crate) fn note_last_served(&mut self, id: WorkerId) {
        self.last_served = Some(id);
    }

    /// Ends a dispatch to the worker, and returns whether it is still open.
    pub(crate) fn index_if_open(&mut self, id: WorkerId) -> bool {
        let is_open = self.get(id).is_some_and(Worker::is_open);
        if is_open {
            self.open.insert(id)
        } else {
            self.open.remove(&id)
        };
        is_open
    }

    pub(crate) fn prefetching(&self) -> &BTreeSet<WorkerId> {
        &self.prefetching
    }

    pub(crate) fn request_dispatch(&mut self, id: WorkerId) {
        self.needs_dispatch.push(id);
    }

    pub(crate) fn take_those_needing_dispatch(&mut self) -> Vec<WorkerId> {
        std::mem::take(&mut self.needs_dispatch)
    }

    fn worker(&mut self, id: WorkerId) -> &mut Worker {
        self.all.get_mut(&id).expect("policies change only workers that they have found")
    }

    pub(crate) fn admit(&mut self, id: WorkerId, time: Time) {
        self.worker(id).admitted = Some(time);
    }

    pub(crate) fn set_presence(&mut self, id: WorkerId, presence: Presence) {
        self.worker(id).presence = presence;
        self.request_dispatch(id);
    }

    pub(crate) fn doom(&mut self, id: WorkerId) {
        self.worker(id).is_doomed = true;
        self.request_dispatch(id);
    }

    /// Returns whether the worker has yet to be told of it.
    pub(crate) fn enter_context(&mut self, id: WorkerId, context: &Arc<Context>) -> bool {
        let known = &mut self.worker(id).context;
        let is_new = !known.as_ref().is_some_and(|known| Arc::ptr_eq(known, context));
        if is_new {
            *known = Some(context.clone());
        }
        is_new
    }

    pub(crate) fn count_recall(&mut self, id: WorkerId, change: i32) {
        let recalls = &mut self.worker(id).recalls;
        *recalls = recalls.saturating_add_signed(change);
    }

    pub(crate) fn note_result(&mut self, id: WorkerId, wall: Duration, now: Time) {
        let worker = self.worker(id);
        worker.pace = Some(worker.pace.map_or(wall, |pace| (pace * 7 + wall) / 8));
        worker.last_result = now;
        self.last_result = now;
    }

    /// Of any worker.
    pub(crate) fn last_result(&self) -> Time {
        self.last_result
    }

    pub(super) fn insert(&mut self, worker: Worker) {
        self.all.insert(worker.id(), worker);
    }

    pub(super) fn remove(&mut self, id: WorkerId) -> Option<Worker> {
        for index in [&mut self.open, &mut self.prefetching, &mut self.quarantined] {
            index.remove(&id);
        }
        self.all.remove(&id)
    }

    pub(super) fn resize(&mut self, id: WorkerId, capacity: Size, deadline: Option<Time>) {
        let worker = self.worker(id);
        worker.record.capacity = capacity;
        worker.room.capacity = capacity;
        worker.deadline = deadline;
    }

    pub(super) fn occupy(&mut self, id: WorkerId, claim: Claim) -> &Worker {
        let worker = self.worker(id);
        worker.room.occupy(claim);
        worker
    }

    pub(super) fn vacate(&mut self, id: WorkerId, claim: Claim) -> &Worker {
        let worker = self.worker(id);
        worker.room.vacate(claim);
        worker
    }

    /// Keeps room on the other nodes of an MPI task that `lead` runs. One may be lost already.
    pub(super) fn add_guest(&mut self, lead: WorkerId, task: TaskId, members: &[Member]) {
        for member in members {
            let Some(worker) = self.all.get_mut(&member.worker) else { continue };
            worker.room.occupy(Claim::of(member.size));
            worker.guests.push((lead, task));
            self.index_if_open(member.worker);
        }
    }

    pub(super) fn remove_guest(&mut self, lead: WorkerId, task: TaskId, members: &[Member]) {
        for member in members {
            let Some(worker) = self.all.get_mut(&member.worker) else { continue };
            if worker.guests.extract_if(.., |guest| *guest == (lead, task)).count() > 0 {
                worker.room.vacate(Claim::of(member.size));
                self.request_dispatch(member.worker);
            }
        }
    }

    pub(super) fn note_mixed_prefetch(&mut self, id: WorkerId) {
        self.worker(id).has_mixed_prefetch = true;
    }

    pub(super) fn count_prefetched(&mut self, id: WorkerId, change: isize) {
        let Worker { prefetched, has_mixed_prefetch, .. } = self.worker(id);
        let before = std::mem::replace(prefetched, prefetched.saturating_add_signed(change));
        if *prefetched == 0 {
            *has_mixed_prefetch = false;
            self.prefetching.remove(&id);
        } else if before == 0 {
            self.prefetching.insert(id);
            self.open.remove(&id);
        }
    }

    /// While a run recovers, `open` is let fall behind.
    pub(super) fn check(&self, is_recovering: bool) -> Check {
        for (&id, worker) in &self.all {
            let may_lag = is_recovering || self.needs_dispatch.contains(&id);
            let is_open = self.open.contains(&id);
            require!(may_lag || worker.is_open() == is_open, "worker {id}: open is not {is_open}");
            let is_listed = self.prefetching.contains(&id);
            require!(
                is_listed == (worker.prefetched > 0),
                "worker {id}: prefetching is not {is_listed}"
            );
            let is_listed = self.quarantined.contains(&id);
            require!(
                is_listed == worker.quarantine.is_some(),
                "worker {id}: quarantined is not {is_listed}"
            );
        }
        let mut indexed = self.open.iter().chain(&self.prefetching).chain(&self.quarantined);
        require!(indexed.all(|id| self.all.contains_key(id)), "a lost worker is in an index");
        Ok(())
    }
}
