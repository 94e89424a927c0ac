//! Which attempt is on which worker, its number, and how far it has come.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use coaster_protocol::{AttemptId, Layout, Member, Outcome, Size, TaskId, WorkerId, World};
use rustc_hash::{FxHashMap, FxHashSet};

use super::waiting::Waiting;
use super::workers::Claim;
use super::{Check, require};
use crate::model::Time;

pub(crate) enum AttemptState {
    /// Sent ahead. The worker starts these in their order as room appears, so the engine knows
    /// what runs without being told.
    Prefetched {
        is_recalled: bool,
    },
    Running {
        is_start_stored: bool,
    },
    /// Its slot is free, but it has no result until its outputs are back. Its worker is not told
    /// to forget the report, of this number, that announced them.
    Delivering {
        outcome: Box<Outcome>,
        report: u64,
    },
}

/// Where an attempt runs, and what it takes there.
pub(crate) struct Seat {
    /// Of the worker that runs its command.
    pub(crate) claim: Claim,
    pub(crate) world: Option<Arc<World>>,
}

impl Seat {
    pub(crate) fn in_world(world: Arc<World>) -> Seat {
        Seat { claim: Claim::of(world.members[0].size), world: Some(world) }
    }

    pub(crate) fn layout(&self) -> Option<Layout> {
        let shared_gpu = self.claim.shared_gpu.map(|(label, _)| Layout::SharedGpu(label));
        self.world.clone().map(Layout::World).or(shared_gpu)
    }

    pub(crate) fn other_members(&self) -> &[Member] {
        self.world.as_ref().map_or(&[], |world| &world.members[1..])
    }
}

/// How a worker went that had ranks of another's MPI task.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Departure {
    AtDeadline,
    Early,
}

pub(crate) struct Attempt {
    pub(crate) waiting: Box<Waiting>,
    pub(crate) seat: Seat,
    pub(crate) state: AttemptState,
    /// When it started, or until then when it was sent.
    pub(crate) since: Time,
    /// It had all of the pilot's time before it.
    pub(crate) had_whole_pilot: bool,
    /// It should end before the room is needed that is kept for a wider task.
    pub(crate) is_backfill: bool,
    pub(crate) is_cancelled: bool,
    pub(crate) lost_member: Option<Departure>,
}

impl Attempt {
    /// The task's history already counts it.
    pub(crate) fn new(
        waiting: Box<Waiting>,
        seat: Seat,
        since: Time,
        had_whole_pilot: bool,
    ) -> Attempt {
        Attempt {
            waiting,
            seat,
            state: AttemptState::Prefetched { is_recalled: false },
            since,
            had_whole_pilot,
            is_backfill: false,
            is_cancelled: false,
            lost_member: None,
        }
    }

    pub(crate) fn id(&self) -> AttemptId {
        AttemptId { task: self.task(), number: self.waiting.task.history.attempts }
    }

    pub(crate) fn task(&self) -> TaskId {
        self.waiting.task.id
    }

    pub(crate) fn size(&self) -> Size {
        self.seat.claim.size
    }

    /// What it takes of each worker, given the one that runs its command.
    pub(crate) fn claims(&self, lead: WorkerId) -> impl Iterator<Item = (WorkerId, Claim)> {
        let others = self.seat.other_members().iter().map(|it| (it.worker, Claim::of(it.size)));
        [(lead, self.seat.claim)].into_iter().chain(others)
    }
}

/// One worker's attempts, by state.
#[derive(Default)]
pub(crate) struct Holdings {
    pub(crate) prefetched: VecDeque<Attempt>,
    pub(crate) running: FxHashMap<TaskId, Attempt>,
    pub(crate) delivering: BTreeMap<TaskId, Attempt>,
}

impl Holdings {
    /// Those that have yet to end.
    pub(crate) fn unfinished(&self) -> impl Iterator<Item = &Attempt> {
        self.running.values().chain(&self.prefetched)
    }

    pub(crate) fn find(&self, id: AttemptId) -> Option<&Attempt> {
        let running = self.running.get(&id.task).filter(|attempt| attempt.id() == id);
        running.or_else(|| self.prefetched.iter().find(|attempt| attempt.id() == id))
    }

    /// In order of position, so that nothing depends on a hash table's.
    pub(crate) fn tasks_where(&self, filter: impl Fn(&Attempt) -> bool) -> Vec<TaskId> {
        let mut attempts = Vec::from_iter(self.unfinished().filter(|attempt| filter(attempt)));
        attempts.sort_unstable_by_key(|attempt| attempt.waiting.task.position);
        attempts.into_iter().map(Attempt::task).collect()
    }

    /// The first report that must not be acknowledged yet.
    pub(crate) fn first_undelivered(&self) -> Option<u64> {
        let reports = self.delivering.values().filter_map(|attempt| match attempt.state {
            AttemptState::Delivering { report, .. } => Some(report),
            _ => None,
        });
        reports.min()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Counts {
    pub(crate) prefetched: u64,
    pub(crate) running: u64,
    pub(crate) delivering: u64,
}

#[derive(Default)]
pub(crate) struct Attempts {
    by_worker: FxHashMap<WorkerId, Holdings>,
    counts: Counts,
    /// Attempts that earlier cores began, and that no worker has accounted for.
    unaccounted: FxHashMap<TaskId, (WorkerId, u32)>,
}

impl Attempts {
    pub(crate) fn counts(&self) -> Counts {
        self.counts
    }

    pub(crate) fn on(&self, worker: WorkerId) -> &Holdings {
        &self.by_worker[&worker]
    }

    pub(crate) fn all_running(&self) -> impl Iterator<Item = (WorkerId, &Attempt)> {
        self.by_worker.iter().flat_map(|(&worker, holdings)| {
            holdings
                .running
                .values()
                .chain(holdings.delivering.values())
                .map(move |attempt| (worker, attempt))
        })
    }

    /// Gives the task's next attempt a number that no core has used.
    pub(crate) fn number(&mut self, Waiting { task, .. }: &mut Waiting) {
        let unaccounted = self.unaccounted.remove(&task.id).map_or(0, |(_, number)| number);
        task.history.attempts = task.history.attempts.max(unaccounted) + 1;
    }

    pub(crate) fn inherit(&mut self, starts: Vec<(WorkerId, AttemptId)>) {
        let starts = starts.into_iter();
        self.unaccounted =
            starts.map(|(worker, start)| (start.task, (worker, start.number))).collect();
    }

    pub(crate) fn unaccounted_on(&self, worker: WorkerId) -> impl Iterator<Item = AttemptId> {
        let starts = self.unaccounted.iter().filter(move |(_, start)| start.0 == worker);
        starts.map(|(&task, &(_, number))| AttemptId { task, number })
    }

    /// The worker has said what it holds.
    pub(crate) fn account_for(&mut self, worker: WorkerId) {
        self.unaccounted.retain(|_, start| start.0 != worker);
    }

    /// Marks those of `tasks` that are here, and takes them out of the set. Returns those that
    /// have yet to end.
    pub(crate) fn cancel(&mut self, tasks: &mut FxHashSet<TaskId>) -> Vec<(WorkerId, TaskId)> {
        let mut unfinished = Vec::new();
        for (&worker, Holdings { prefetched, running, delivering }) in &mut self.by_worker {
            let all =
                prefetched.iter_mut().chain(running.values_mut()).chain(delivering.values_mut());
            for attempt in all.filter(|attempt| tasks.remove(&attempt.task())) {
                attempt.is_cancelled = true;
                if !matches!(attempt.state, AttemptState::Delivering { .. }) {
                    unfinished.push((worker, attempt.task()));
                }
            }
        }
        unfinished
    }

    pub(crate) fn mark_recalled(&mut self, worker: WorkerId, tasks: &[TaskId]) {
        let tasks: FxHashSet<_> = tasks.iter().collect();
        for attempt in &mut self.holdings(worker).prefetched {
            if tasks.contains(&attempt.task()) {
                attempt.state = AttemptState::Prefetched { is_recalled: true };
            }
        }
    }

    /// Returns whether that is the first that the attempt has lost.
    pub(crate) fn note_lost_member(
        &mut self,
        lead: WorkerId,
        task: TaskId,
        how: Departure,
    ) -> bool {
        let attempt = self.holdings(lead).running.get_mut(&task);
        let first = attempt.filter(|attempt| attempt.lost_member.is_none());
        first.map(|attempt| attempt.lost_member = Some(how)).is_some()
    }

    fn holdings(&mut self, worker: WorkerId) -> &mut Holdings {
        self.by_worker.entry(worker).or_default()
    }

    pub(super) fn add_worker(&mut self, worker: WorkerId) {
        self.holdings(worker);
    }

    pub(super) fn remove_worker(&mut self, worker: WorkerId) {
        self.by_worker.remove(&worker);
    }

    /// Files the attempt by its state.
    pub(super) fn insert(&mut self, worker: WorkerId, attempt: Attempt) {
        let holdings = self.by_worker.entry(worker).or_default();
        match attempt.state {
            AttemptState::Prefetched { .. } => {
                self.counts.prefetched += 1;
                holdings.prefetched.push_back(attempt);
            }
            AttemptState::Running { .. } => {
                self.counts.running += 1;
                holdings.running.insert(attempt.task(), attempt);
            }
            AttemptState::Delivering { .. } => {
                self.counts.delivering += 1;
                holdings.delivering.insert(attempt.task(), attempt);
            }
        }
    }

    pub(super) fn remove_unfinished(&mut self, worker: WorkerId, task: TaskId) -> Option<Attempt> {
        let holdings = self.by_worker.get_mut(&worker)?;
        if let Some(attempt) = holdings.running.remove(&task) {
            self.counts.running -= 1;
            return Some(attempt);
        }
        let place = holdings.prefetched.iter().rposition(|attempt| attempt.task() == task)?;
        self.counts.prefetched -= 1;
        holdings.prefetched.remove(place)
    }

    /// The attempt that the worker starts next, if it has that much room.
    pub(super) fn remove_next(&mut self, worker: WorkerId, room: Size) -> Option<Attempt> {
        let prefetched = &mut self.holdings(worker).prefetched;
        let next = prefetched.pop_front_if(|next| next.size().fits(room))?;
        if prefetched.is_empty() {
            // In a crowd, few hold any at one time.
            prefetched.shrink_to_fit();
        }
        self.counts.prefetched -= 1;
        Some(next)
    }

    pub(super) fn remove_delivering(&mut self, worker: WorkerId, task: TaskId) -> Option<Attempt> {
        let attempt = self.by_worker.get_mut(&worker)?.delivering.remove(&task)?;
        self.counts.delivering -= 1;
        Some(attempt)
    }

    /// Returns every task that is here.
    pub(super) fn check(&self) -> Check<FxHashSet<TaskId>> {
        let (mut counts, mut tasks) = (Counts::default(), FxHashSet::default());
        for holdings in self.by_worker.values() {
            for attempt in holdings.unfinished().chain(holdings.delivering.values()) {
                *match attempt.state {
                    AttemptState::Prefetched { .. } => &mut counts.prefetched,
                    AttemptState::Running { .. } => &mut counts.running,
                    AttemptState::Delivering { .. } => &mut counts.delivering,
                } += 1;
                require!(tasks.insert(attempt.task()), "task {} has two attempts", attempt.task());
            }
        }
        require!(counts == self.counts, "attempts are {counts:?}, not {:?}", self.counts);
        Ok(tasks)
    }
}
