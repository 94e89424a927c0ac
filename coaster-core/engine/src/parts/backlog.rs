//! The ready tasks. They wait in the store; for each queue the engine holds a count and a bounded
//! window, so its memory does not grow with the backlog.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use coaster_protocol::{PilotId, TaskId, WorkerId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::effects::Effects;
use super::waiting::{Needs, Waiting};
use super::{Check, require};
use crate::model::{Action, Position, Priority, QueueKey, Ticket, Time, Turn, bucket};

/// Shared among the queues. At the fastest dispatch it outlasts a disk sync.
const WINDOW_TASKS: usize = 16_384;
/// With fewer, a crowd of workers gets its tasks in many small messages.
const WINDOW_PER_WORKER: usize = 32;
const WINDOW_BYTES: usize = 8 << 20;
const SMALLEST_WINDOW: usize = 8;

/// A task that has turned out to differ from its fellows waits apart, so as not to hold them up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    Main,
    /// Its estimate of time was raised into this bucket.
    Longer(u8),
    AvoidsNodes,
    Alone,
}

pub(crate) type QueueId = (QueueKey, Lane);

/// Keeps room for one task: a worker, or for an MPI task a pilot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Keeper {
    Worker(WorkerId),
    Pilot(PilotId),
}

/// The tasks that will be ready when those that are about to end have done so.
pub(crate) struct Outlook {
    pub(crate) since: Time,
    pub(crate) tasks: Vec<(Needs, u64)>,
}

/// Tasks in order of position, boxed since each is moved often. Only the main lane has any in the store.
#[derive(Default)]
struct TaskQueue {
    window: VecDeque<Box<Waiting>>,
    in_store: u64,
    priority: Priority,
    loaded_up_to: Turn,
    is_loading: bool,
    /// Of the tasks that came in the last load.
    mean_bytes: usize,
    /// Those that keep room free for the first of these tasks, and on how many workers.
    keepers: BTreeMap<Keeper, u32>,
}

impl TaskQueue {
    fn len(&self) -> u64 {
        self.window.len() as u64 + self.in_store
    }

    fn is_dry(&self) -> bool {
        self.window.is_empty() && self.in_store > 0
    }
}

#[derive(Default)]
pub(crate) struct Backlog {
    queues: BTreeMap<QueueId, TaskQueue>,
    len: u64,
    /// Tasks that are not ready. Only the store knows more of them.
    held: u64,
    outlook: Option<Outlook>,
    awaits_outlook: bool,
    /// Queues whose first task is on its way from the store.
    dry: BTreeSet<(Priority, QueueKey)>,
    /// Each queue's first task.
    heads: BTreeSet<(Position, QueueId)>,
    reservations: FxHashMap<WorkerId, (QueueId, Keeper)>,
    /// Some worker that was passed over may now find a task.
    needs_dispatch: bool,
    may_need_load: BTreeSet<QueueKey>,
    last_load: Time,
    /// Taken out while they may have been on their way from the store.
    withdrawn: FxHashSet<Turn>,
    /// How long each queue's tasks have taken: a count and a moving mean.
    times: BTreeMap<QueueKey, (u32, Duration)>,
}

impl Backlog {
    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    pub(crate) fn len_of(&self, id: QueueId) -> u64 {
        self.queues[&id].len()
    }

    pub(crate) fn in_store(&self, id: QueueId) -> u64 {
        self.queues[&id].in_store
    }

    pub(crate) fn window(&self, id: QueueId) -> &VecDeque<Box<Waiting>> {
        &self.queues[&id].window
    }

    pub(crate) fn has_heads(&self) -> bool {
        !self.heads.is_empty()
    }

    /// Each queue's first task, in order of position.
    pub(crate) fn heads(&self) -> impl Iterator<Item = (QueueId, &Waiting)> + Clone {
        self.heads.iter().map(|(_, id)| (*id, &*self.queues[id].window[0]))
    }

    pub(crate) fn firsts(&self) -> impl Iterator<Item = &Waiting> {
        self.heads().map(|(_, first)| first)
    }

    /// Whether some queue's demand cannot be judged until the store answers.
    pub(crate) fn awaits_load(&self) -> bool {
        !self.dry.is_empty()
    }

    /// Tasks of a lower priority than this must wait until the store answers.
    pub(crate) fn awaited_priority(&self) -> Option<Priority> {
        self.dry.first().map(|&(priority, _)| priority)
    }

    pub(crate) fn add(&mut self, key: QueueKey, priority: Priority, count: u64) {
        self.change((key, Lane::Main), |queue| {
            queue.priority = priority;
            queue.in_store += count;
        });
    }

    pub(crate) fn held(&self) -> u64 {
        self.held
    }

    pub(crate) fn hold(&mut self, count: u64) {
        self.held = count;
    }

    pub(crate) fn outlook(&self) -> Option<&Outlook> {
        self.outlook.as_ref()
    }

    /// Unless the last request is still out.
    pub(crate) fn request_outlook(
        &mut self,
        ending: Vec<TaskId>,
        horizon: Duration,
        effects: &mut Effects,
    ) {
        if !std::mem::replace(&mut self.awaits_outlook, true) {
            effects.push(Action::Foresee(ending, horizon));
        }
    }

    pub(crate) fn set_outlook(&mut self, outlook: Outlook) {
        self.outlook = Some(outlook);
        self.awaits_outlook = false;
    }

    pub(crate) fn last_load(&self) -> Time {
        self.last_load
    }

    pub(crate) fn request_loads(&mut self, workers: usize, effects: &mut Effects) {
        if self.may_need_load.is_empty() {
            return;
        }
        let shares = self.queues.values().filter(|queue| queue.len() > 0).count().max(1);
        let by_count = WINDOW_TASKS.max(workers * WINDOW_PER_WORKER);
        for key in std::mem::take(&mut self.may_need_load) {
            let Some(queue) = self.queues.get_mut(&(key, Lane::Main)) else { continue };
            // The first load is small, so that the first task starts soon.
            let by_bytes = WINDOW_BYTES.checked_div(queue.mean_bytes).unwrap_or(256 * shares);
            let target = (by_count.min(by_bytes) / shares).max(SMALLEST_WINDOW);
            if !queue.is_loading && queue.in_store > 0 && queue.window.len() <= target / 2 {
                queue.is_loading = true;
                self.last_load = effects.now();
                let limit = (target - queue.window.len()).min(queue.in_store as usize);
                effects.push(Action::Load { queue: key, after: queue.loaded_up_to, limit });
            }
        }
    }

    pub(crate) fn loaded(&mut self, key: QueueKey, tasks: impl Iterator<Item = Waiting>) {
        let mut tasks = Vec::from_iter(tasks.map(Box::new));
        let bytes: usize = tasks.iter().map(|waiting| waiting.weight()).sum();
        let mean_bytes = bytes.checked_div(tasks.len());
        let last = tasks.last().map(|last| last.task.position.turn);
        tasks.retain(|waiting| !self.withdrawn.remove(&waiting.task.position.turn));
        let count = tasks.len() as u64;
        let loners = Vec::from_iter(tasks.extract_if(.., |waiting| waiting.runs_alone()));
        self.change((key, Lane::Main), |queue| {
            queue.is_loading = false;
            queue.mean_bytes = mean_bytes.unwrap_or(queue.mean_bytes);
            queue.loaded_up_to = last.unwrap_or(queue.loaded_up_to);
            queue.in_store = queue.in_store.saturating_sub(count);
            // A task that was adopted from a worker and put back may be ahead of the loads.
            let seam = queue.window.back().zip(tasks.first());
            let is_in_order =
                seam.is_none_or(|(last, next)| last.task.position < next.task.position);
            queue.window.extend(tasks);
            if !is_in_order {
                queue.window.make_contiguous().sort_by_key(|waiting| waiting.task.position);
            }
        });
        loners.into_iter().for_each(|waiting| self.put_back(waiting));
    }

    pub(crate) fn pop(&mut self, id: QueueId) -> Option<Box<Waiting>> {
        self.change(id, |queue| queue.window.pop_front())
    }

    pub(crate) fn put_back(&mut self, waiting: Box<Waiting>) {
        let Waiting { task, needs, .. } = &*waiting;
        let lane = match needs.time {
            _ if waiting.has_lacked_room() => Lane::AvoidsNodes,
            _ if waiting.runs_alone() => Lane::Alone,
            Some(time) if needs.time != task.requirements.time => {
                Lane::Longer(bucket(time.as_secs_f64()))
            }
            _ => Lane::Main,
        };
        let position = task.position;
        self.change((task.queue, lane), |queue| {
            let place = queue.window.partition_point(|other| other.task.position < position);
            queue.window.insert(place, waiting);
        });
    }

    /// Takes a task out, wherever it waits. Returns its attempts so far, if it was waiting.
    pub(crate) fn withdraw(&mut self, Ticket { queue: key, position, .. }: Ticket) -> Option<u32> {
        let main = (key, Lane::Main);
        let found = self.queues.range(main..=(key, Lane::Alone)).find_map(|(&id, queue)| {
            Some((
                id,
                queue.window.binary_search_by_key(&position, |other| other.task.position).ok()?,
            ))
        });
        if let Some((id, place)) = found {
            return Some(
                self.change(id, |queue| queue.window.remove(place))?.task.history.attempts,
            );
        }
        let is_in_store = position.turn > self.queues.get(&main)?.loaded_up_to
            && self.withdrawn.insert(position.turn);
        is_in_store.then(|| {
            self.change(main, |queue| queue.in_store -= 1);
            0
        })
    }

    /// Keeps the count, the heads and the loads in step with a change to one queue.
    fn change<T>(&mut self, id: QueueId, change: impl FnOnce(&mut TaskQueue) -> T) -> T {
        let queue = self.queues.entry(id).or_default();
        let head = |queue: &TaskQueue| {
            queue.window.front().map(|first| (first.task.position, *first.needs))
        };
        let (before, old_len) = (head(queue), queue.len());
        let was_dry = queue.is_dry();
        let result = change(queue);
        let after = head(queue);
        self.len = self.len + queue.len() - old_len;
        if queue.is_dry() && !was_dry {
            self.dry.insert((queue.priority, id.0));
        } else if was_dry && !queue.is_dry() {
            self.dry.remove(&(queue.priority, id.0));
            self.needs_dispatch = true;
        }
        if before != after {
            if let Some((position, _)) = before {
                self.heads.remove(&(position, id));
            }
            if let Some((position, _)) = after {
                self.heads.insert((position, id));
            }
            let has_other_needs = before.map(|head| head.1) != after.map(|head| head.1);
            self.needs_dispatch |= has_other_needs || !queue.keepers.is_empty();
            // It may now come before the task for which a worker keeps room.
            let is_earlier = after.map(|head| head.0) < before.map(|head| head.0);
            self.needs_dispatch |= is_earlier && !self.reservations.is_empty();
        }
        if queue.in_store > 0 && !queue.is_loading {
            self.may_need_load.insert(id.0);
        }
        result
    }

    /// Notes for which queue's first tasks a worker keeps room free, if for any.
    pub(crate) fn reserve(&mut self, worker: WorkerId, kept: Option<(QueueId, Keeper)>) {
        let before = match kept {
            Some(kept) => self.reservations.insert(worker, kept),
            None => self.reservations.remove(&worker),
        };
        if let Some((id, keeper)) = before
            && let Some(queue) = self.queues.get_mut(&id)
        {
            queue.keepers.entry(keeper).and_modify(|workers| *workers -= 1);
            queue.keepers.retain(|_, workers| *workers > 0);
        }
        if let Some((id, keeper)) = kept
            && let Some(queue) = self.queues.get_mut(&id)
        {
            *queue.keepers.entry(keeper).or_default() += 1;
        }
    }

    /// The queue's first task for which nobody else keeps room.
    pub(crate) fn first_unreserved(&self, id: QueueId, keeper: Keeper) -> Option<&Waiting> {
        let TaskQueue { window, keepers, .. } = &self.queues[&id];
        window.get(keepers.len() - usize::from(keepers.contains_key(&keeper))).map(Box::as_ref)
    }

    /// The queue and the position of the task for which the worker keeps room.
    pub(crate) fn reserved_on(&self, worker: WorkerId) -> Option<(QueueId, Position)> {
        let &(id, keeper) = self.reservations.get(&worker)?;
        Some((id, self.first_unreserved(id, keeper)?.task.position))
    }

    pub(crate) fn has_reservations(&self) -> bool {
        !self.reservations.is_empty()
    }

    pub(crate) fn request_dispatch(&mut self) {
        self.needs_dispatch = true;
    }

    pub(crate) fn take_need_of_dispatch(&mut self) -> bool {
        std::mem::take(&mut self.needs_dispatch)
    }

    pub(crate) fn note_time(&mut self, key: QueueKey, time: Duration) {
        let (count, mean) = self.times.entry(key).or_default();
        *count = (*count + 1).min(16);
        // A shorter estimate may let a task onto a worker that is near its end.
        self.needs_dispatch |= time < *mean && *mean > Duration::from_secs(1);
        *mean = (*mean * (*count - 1) + time) / *count;
    }

    pub(crate) fn mean_time(&self, key: QueueKey) -> Option<Duration> {
        self.times.get(&key).map(|&(_, mean)| mean)
    }

    /// The same once it rests on several, since the first to end are the shortest.
    pub(crate) fn proven_time(&self, key: QueueKey) -> Option<Duration> {
        self.times.get(&key).filter(|&&(count, _)| count >= 8).map(|&(_, mean)| mean)
    }

    pub(super) fn loaded_tasks(&self) -> impl Iterator<Item = &Waiting> {
        self.queues.values().flat_map(|queue| &queue.window).map(Box::as_ref)
    }

    pub(super) fn check(&self, is_worker: impl Fn(WorkerId) -> bool) -> Check {
        let (mut heads, mut dry) = (BTreeSet::new(), BTreeSet::new());
        for (&id, queue) in &self.queues {
            heads.extend(queue.window.front().map(|first| (first.task.position, id)));
            let is_sorted =
                queue.window.iter().is_sorted_by(|a, b| a.task.position < b.task.position);
            require!(is_sorted, "queue {id:?} is out of order");
            let reservations = self.reservations.values().filter(|other| other.0 == id).count();
            let kept: u32 = queue.keepers.values().sum();
            require!(reservations == kept as usize, "queue {id:?} miscounts its reservations");
            let is_fed = queue.is_loading || self.may_need_load.contains(&id.0);
            require!(is_fed || !queue.is_dry(), "queue {id:?} is empty, and loads nothing");
            dry.extend(queue.is_dry().then_some((queue.priority, id.0)));
        }
        require!(dry == self.dry, "the dry queues are {dry:?}, not {:?}", self.dry);
        require!(heads == self.heads, "the heads are {heads:?}, not {:?}", self.heads);
        let len: u64 = self.queues.values().map(TaskQueue::len).sum();
        require!(len == self.len, "the backlog holds {len} tasks, not {}", self.len);
        require!(self.reservations.keys().all(|&id| is_worker(id)), "a lost worker keeps room");
        Ok(())
    }
}
