//! The one queue. Tasks wait in the store; for each shape the engine holds a count and a bounded
//! window, so its memory does not grow with the backlog.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use coaster_protocol::{Command, Size, TaskId};
use rustc_hash::FxHashSet;

use super::mishaps::Mishaps;
use super::outbox::Outbox;
use super::{Action, SiteId, Task};
use crate::task::{ShapeId, bucket};

/// Shared among the shapes. At the fastest dispatch it outlasts a disk sync.
const WINDOW_TASKS: usize = 16_384;
const WINDOW_BYTES: usize = 8 << 20;
const SMALLEST_WINDOW: usize = 8;

/// What decides where a task can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Needs {
    pub(super) size: Size,
    pub(super) time: Option<Duration>,
    /// A bit for each site that the task names.
    pub(super) named_sites: Option<u64>,
}

impl Needs {
    pub(super) fn allows(&self, site: SiteId) -> bool {
        self.named_sites.is_none_or(|sites| sites >> site.0 & 1 == 1)
    }
}

#[derive(Debug)]
pub(super) struct Waiting {
    pub(super) task: Task,
    pub(super) needs: Needs,
    pub(super) mishaps: Option<Box<Mishaps>>,
}

impl Waiting {
    pub(super) fn new(needs: Needs, task: Task) -> Waiting {
        Waiting { task, needs, mishaps: None }
    }

    pub(super) fn size_on(&self, capacity: Size) -> Size {
        Size { slots: if self.runs_alone() { capacity.slots } else { 1 }, ..self.needs.size }
    }
}

/// A shape, and for tasks whose estimate was raised, the new estimate's bucket. Tasks that run
/// alone have the last, and those that must avoid some nodes the one before it.
pub(super) type LineId = (ShapeId, Option<u8>);

/// Tasks of one shape, in id order.
#[derive(Default)]
pub(super) struct Line {
    pub(super) window: VecDeque<Waiting>,
    in_store: u64,
    loaded_up_to: u32,
    is_loading: bool,
    /// Of the tasks that came in the last load.
    mean_bytes: usize,
    /// Workers that keep room free for the first of these tasks.
    pub(super) holders: usize,
}

impl Line {
    pub(super) fn len(&self) -> u64 {
        self.window.len() as u64 + self.in_store
    }
}

#[derive(Default)]
pub(super) struct Backlog {
    pub(super) lines: BTreeMap<LineId, Line>,
    /// Each line's first task, so that tasks start in input order.
    pub(super) heads: BTreeSet<(TaskId, LineId)>,
    /// Some worker that was passed over may now find a task.
    pub(super) has_news: bool,
    hungry: BTreeSet<ShapeId>,
    /// Cancelled while they may have been on their way from the store.
    withdrawn: FxHashSet<TaskId>,
    /// How long each shape's tasks have taken: a count and a moving mean.
    times: BTreeMap<ShapeId, (u32, Duration)>,
}

impl Backlog {
    pub(super) fn add(&mut self, shape: ShapeId, count: u64) {
        self.lines.entry((shape, None)).or_default().in_store += count;
        self.hungry.insert(shape);
    }

    pub(super) fn request_loads(&mut self, out: &mut Outbox) {
        if self.hungry.is_empty() {
            return;
        }
        let shares = self.lines.values().filter(|line| line.len() > 0).count().max(1);
        for shape in std::mem::take(&mut self.hungry) {
            let Some(line) = self.lines.get_mut(&(shape, None)) else { continue };
            // The first load is small, so that the first task starts soon.
            let by_bytes = WINDOW_BYTES.checked_div(line.mean_bytes).unwrap_or(256 * shares);
            let target = (WINDOW_TASKS.min(by_bytes) / shares).max(SMALLEST_WINDOW);
            if !line.is_loading && line.in_store > 0 && line.window.len() <= target / 2 {
                line.is_loading = true;
                let limit = (target - line.window.len()).min(line.in_store as usize);
                out.push(Action::Load { shape, after: TaskId(line.loaded_up_to), limit });
            }
        }
    }

    pub(super) fn loaded(&mut self, shape: ShapeId, tasks: Vec<Waiting>) {
        let line = self.lines.entry((shape, None)).or_default();
        line.is_loading = false;
        let bytes: usize = tasks.iter().map(|waiting| weight(&waiting.task)).sum();
        line.mean_bytes = bytes.checked_div(tasks.len()).unwrap_or(line.mean_bytes);
        line.loaded_up_to = tasks.last().map_or(line.loaded_up_to, |last| last.task.id.0);
        let wanted = tasks.into_iter().filter(|waiting| !self.withdrawn.remove(&waiting.task.id));
        let mut wanted: Vec<Waiting> = wanted.collect();
        let count = wanted.len() as u64;
        let loners: Vec<Waiting> = wanted.extract_if(.., |waiting| waiting.runs_alone()).collect();
        self.change((shape, None), |line| {
            line.in_store = line.in_store.saturating_sub(count);
            // A task that was adopted from a worker and put back may be ahead of the loads.
            let last = line.window.back().zip(wanted.first());
            let is_in_order = last.is_none_or(|(last, next)| last.task.id < next.task.id);
            line.window.extend(wanted);
            if !is_in_order {
                line.window.make_contiguous().sort_by_key(|waiting| waiting.task.id);
            }
        });
        loners.into_iter().for_each(|waiting| self.put_back(waiting));
    }

    /// Whether some line's demand cannot be judged until the store answers.
    pub(super) fn is_blind(&self) -> bool {
        self.lines.values().any(|line| line.window.is_empty() && line.in_store > 0)
    }

    /// Each line's first task, in input order.
    pub(super) fn firsts(&self) -> impl Iterator<Item = &Waiting> {
        self.heads.iter().map(|(_, id)| &self.lines[id].window[0])
    }

    pub(super) fn pop(&mut self, id: LineId) -> Option<Waiting> {
        self.change(id, |line| line.window.pop_front())
    }

    pub(super) fn put_back(&mut self, mut waiting: Waiting) {
        waiting.needs.size.slots = 1;
        let raised = waiting.needs.time.filter(|&time| Some(time) != waiting.task.wants.time);
        let raised = raised.map(|time| bucket(time.as_secs_f64()));
        let apart = match () {
            () if waiting.has_lacked_room() => Some(u8::MAX - 1),
            () if waiting.runs_alone() => Some(u8::MAX),
            () => raised,
        };
        let id = (waiting.task.shape, apart);
        self.change(id, |line| {
            let place = line.window.partition_point(|other| other.task.id < waiting.task.id);
            line.window.insert(place, waiting);
        });
    }

    /// Takes a task out, wherever it waits. Returns its attempts so far, if it was waiting.
    pub(super) fn withdraw(&mut self, task: TaskId, shape: ShapeId) -> Option<u32> {
        let lines = self.lines.range((shape, None)..=(shape, Some(u8::MAX)));
        let found = lines.into_iter().find_map(|(&id, line)| {
            Some((id, line.window.binary_search_by_key(&task, |other| other.task.id).ok()?))
        });
        if let Some((id, place)) = found {
            return Some(self.change(id, |line| line.window.remove(place))?.task.history.attempts);
        }
        let line = self.lines.get_mut(&(shape, None))?;
        (task.0 > line.loaded_up_to && self.withdrawn.insert(task)).then(|| {
            line.in_store -= 1;
            0
        })
    }

    /// Keeps the heads and the loads in step with a change to one line.
    fn change<T>(&mut self, id: LineId, change: impl FnOnce(&mut Line) -> T) -> T {
        let line = self.lines.entry(id).or_default();
        let head = |line: &Line| line.window.front().map(|first| (first.task.id, first.needs));
        let before = head(line);
        let result = change(line);
        let after = head(line);
        if before != after {
            before.map(|(task, _)| self.heads.remove(&(task, id)));
            after.map(|(task, _)| self.heads.insert((task, id)));
            let needs = |head: Option<(TaskId, Needs)>| head.map(|(_, needs)| needs);
            self.has_news |= needs(before) != needs(after) || line.holders > 0;
        }
        if line.in_store > 0 && !line.is_loading {
            self.hungry.insert(id.0);
        }
        result
    }

    pub(super) fn note_time(&mut self, shape: ShapeId, time: Duration) {
        let (count, mean) = self.times.entry(shape).or_default();
        *count = (*count + 1).min(16);
        // A shorter estimate may let a task onto a worker that is near its end.
        self.has_news |= time < *mean && *mean > Duration::from_secs(1);
        *mean = (*mean * (*count - 1) + time) / *count;
    }

    pub(super) fn mean_time(&self, shape: ShapeId) -> Option<Duration> {
        self.times.get(&shape).map(|&(_, mean)| mean)
    }
}

/// Roughly the bytes that a task takes in memory.
fn weight(task: &Task) -> usize {
    let command = match &task.program.command {
        Command::Shell(line) => line.len(),
        Command::Argv(argv) => argv.iter().map(|word| word.len() + 48).sum(),
    };
    let env = task.program.env.iter().map(|(name, value)| name.len() + value.len() + 96);
    let paths =
        task.program.files.iter().flat_map(|files| files.inputs.iter().chain(&files.outputs));
    300 + command + env.sum::<usize>() + paths.map(|path| path.len() + 48).sum::<usize>()
}
