//! The node's slots: starts assignments in their order as room appears, and reports their ends.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustc_hash::FxHashMap;
use rustix::process::{self, Pid, Resource, Signal};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep};

use crate::attempt::{self, Process, until};
use crate::command::is_shortage;
use crate::environment::Base;
use crate::options::{unix_time, visible_gpus};
use crate::outbox::Outbox;
use crate::protocol::{
    Assignment, AttemptId, Context, FromWorker, KILL_GRACE, Outcome, Report, Size, TaskId, Trouble,
    Variables,
};
use crate::sys::{self, Reaped};

const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);

/// With nothing of ours running that could end it, a shortage this long fails the task.
const SHORTAGE_LIMIT: Duration = Duration::from_secs(60);

/// Starts block the thread, so the link gets a turn after this many.
const STARTS_IN_A_ROW: usize = 16;

#[derive(Default)]
pub(crate) struct Runner {
    slots: RefCell<Slots>,
    changed: Notify,
    pub(crate) outbox: Outbox,
}

#[derive(Default)]
struct Slots {
    capacity: Size,
    used: Size,
    site_env: Arc<Variables>,
    base: Option<Rc<Base>>,
    waiting: VecDeque<(Assignment, Rc<Base>)>,
    /// Results go out at once when this few wait, so that the core refills in time.
    low_water: usize,
    running: FxHashMap<Pid, Running>,
    free_gpus: Vec<String>,
    short_since: Option<Instant>,
    is_closed: bool,
}

struct Running {
    attempt: AttemptId,
    size: Size,
    gpus: Vec<String>,
    reaped: Option<oneshot::Sender<Reaped>>,
    stop: Option<oneshot::Sender<Trouble>>,
}

impl Running {
    fn stop(&mut self, cause: Trouble) {
        self.stop.take().map(|stop| stop.send(cause));
    }
}

type Started = (Process, oneshot::Receiver<Reaped>, oneshot::Receiver<Trouble>);

impl Runner {
    pub(crate) fn configure(&self, capacity: Size, site_env: Arc<Variables>) {
        let mut slots = self.slots.borrow_mut();
        let granted = visible_gpus()
            .unwrap_or_else(|| (0..capacity.gpus).map(|index| index.to_string()).collect());
        let is_free = |gpu: &String| !slots.running.values().any(|task| task.gpus.contains(gpu));
        slots.free_gpus =
            granted.into_iter().take(capacity.gpus as usize).filter(is_free).collect();
        (slots.capacity, slots.site_env) = (capacity, site_env);
        allow_open_files(2 * u64::from(capacity.slots) + 64);
    }

    pub(crate) fn enter(&self, context: &Context) {
        let mut slots = self.slots.borrow_mut();
        slots.base = Some(Rc::new(Base::new(context, &slots.site_env)));
    }

    pub(crate) fn assign(&self, assignment: Assignment) {
        let mut slots = self.slots.borrow_mut();
        if let (Some(base), false) = (slots.base.clone(), slots.is_closed) {
            slots.waiting.push_back((assignment, base));
            slots.low_water = slots.waiting.len() / 2;
            self.changed.notify_one();
        }
    }

    /// Gives up those of `tasks` that have not started, and returns them.
    pub(crate) fn recall(&self, mut tasks: Vec<TaskId>) -> Vec<TaskId> {
        tasks.sort_unstable();
        let mut returned = Vec::new();
        self.slots.borrow_mut().waiting.retain(|(assignment, _)| {
            let found = tasks.binary_search(&assignment.attempt.task);
            returned.extend(found.map(|index| tasks[index]));
            found.is_err()
        });
        returned
    }

    pub(crate) fn kill(&self, task: TaskId) {
        let mut slots = self.slots.borrow_mut();
        let found = slots.running.values_mut().find(|running| running.attempt.task == task);
        found.into_iter().for_each(|running| running.stop(Trouble::Killed));
    }

    /// Drops the tasks that have not started, which the core will place anew, and lists the rest.
    pub(crate) fn keep_only_running(&self) -> Vec<AttemptId> {
        let mut slots = self.slots.borrow_mut();
        slots.waiting.clear();
        slots.running.values().map(|running| running.attempt).collect()
    }

    /// Cuts every task off, after which [`Runner::run`] returns.
    pub(crate) fn close(&self) {
        let mut slots = self.slots.borrow_mut();
        slots.is_closed = true;
        let unstarted = slots.waiting.drain(..).map(|(assignment, _)| assignment.attempt.task);
        let unstarted = FromWorker::Returned(unstarted.collect());
        self.outbox.say(&FromWorker::Leaving);
        self.outbox.say(&unstarted);
        slots.running.values_mut().for_each(|running| running.stop(Trouble::CutOff));
        self.changed.notify_one();
    }

    pub(crate) async fn run(&self) -> io::Result<()> {
        let null = File::open("/dev/null")?;
        let mut children = signal(SignalKind::child())?;
        let mut attempts = FuturesUnordered::new();
        let mut sweeps = FuturesUnordered::new();
        loop {
            let mut starts = 0;
            while starts < STARTS_IN_A_ROW
                && let Some((process, reaped, stop)) = self.start_next(&null)
            {
                let pid = process.pid;
                attempts
                    .push(async move { (pid, process.attend(reaped, stop, &self.outbox).await) });
                starts += 1;
            }
            let (is_closed, is_short) = {
                let slots = self.slots.borrow();
                (slots.is_closed, slots.short_since.is_some())
            };
            if is_closed && attempts.is_empty() {
                return Ok(());
            }
            tokio::select! {
                biased;
                _ = children.recv() => self.reap(),
                Some((pid, outcome)) = attempts.next() => {
                    self.finish(pid, outcome);
                    if process::kill_process_group(pid, Signal::TERM).is_ok() {
                        sweeps.push(sweep(pid));
                    }
                }
                Some(()) = sweeps.next() => {}
                () = self.changed.notified() => {}
                () = self.outbox.room(), if !self.outbox.has_room() => {}
                () = tokio::task::yield_now(), if starts == STARTS_IN_A_ROW => {}
                () = until(is_short.then(|| Instant::now() + SHORTAGE_PAUSE)) => {}
            }
        }
    }

    fn start_next(&self, null: &File) -> Option<Started> {
        let slots = &mut *self.slots.borrow_mut();
        loop {
            let room = slots.capacity.minus(slots.used);
            let (assignment, base) = slots
                .waiting
                .pop_front_if(|(next, _)| next.size.fits(room) && self.outbox.has_room())?;
            let gpu_count = (assignment.size.gpus as usize).min(slots.free_gpus.len());
            let visible = (slots.capacity.gpus > 0).then(|| slots.free_gpus[..gpu_count].join(","));
            let error = match attempt::start(&assignment, &base, visible, null) {
                Ok(process) => {
                    let (reaped, stop) = (oneshot::channel(), oneshot::channel());
                    let running = Running {
                        attempt: assignment.attempt,
                        size: assignment.size,
                        gpus: slots.free_gpus.drain(..gpu_count).collect(),
                        reaped: Some(reaped.0),
                        stop: Some(stop.0),
                    };
                    slots.running.insert(process.pid, running);
                    slots.used = slots.used.plus(assignment.size);
                    slots.short_since = None;
                    return Some((process, reaped.1, stop.1));
                }
                Err(error) => error,
            };
            if is_shortage(&error) {
                let since = slots.short_since.get_or_insert_with(Instant::now);
                if !slots.running.is_empty() || since.elapsed() < SHORTAGE_LIMIT {
                    slots.waiting.push_front((assignment, base));
                    return None;
                }
            }
            slots.short_since = None;
            let trouble = Some(Trouble::Other(format!("could not start: {error}")));
            let outcome = Outcome { trouble, started: unix_time(), ..Outcome::default() };
            self.outbox.report(Report::Finished(assignment.attempt, outcome));
            self.outbox.hurry.notify_one();
        }
    }

    fn reap(&self) {
        let mut slots = self.slots.borrow_mut();
        while let Some((pid, reaped)) = sys::reap() {
            let sender = slots.running.get_mut(&pid).and_then(|running| running.reaped.take());
            sender.map(|sender| sender.send(reaped));
        }
    }

    fn finish(&self, pid: Pid, outcome: Outcome) {
        let mut slots = self.slots.borrow_mut();
        let Some(running) = slots.running.remove(&pid) else { return };
        slots.used = slots.used.minus(running.size);
        slots.free_gpus.extend(running.gpus);
        if slots.waiting.len() <= slots.low_water || !outcome.succeeded() {
            // Once per refill is enough, until the slots are about to run dry.
            slots.low_water = 0;
            self.outbox.hurry.notify_one();
        }
        self.outbox.report(Report::Finished(running.attempt, outcome));
    }
}

/// Kills a group that outlasts its TERM. Watching it keeps the KILL from a reused id.
async fn sweep(group: Pid) {
    let deadline = Instant::now() + KILL_GRACE;
    while process::test_kill_process_group(group).is_ok() {
        if Instant::now() >= deadline {
            let _ = process::kill_process_group(group, Signal::KILL);
            return;
        }
        sleep(Duration::from_millis(100)).await;
    }
}

/// Tasks inherit the limit, so it is raised only as far as needed.
fn allow_open_files(needed: u64) {
    let mut limit = process::getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < needed) {
        limit.current = Some(limit.maximum.map_or(needed, |maximum| maximum.min(needed)));
        let _ = process::setrlimit(Resource::Nofile, limit);
    }
}
