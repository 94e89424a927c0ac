//! The node's slots: starts assignments in their order as room appears, and reports their ends.

use std::cell::{OnceCell, RefCell};
use std::path::{Path, PathBuf};

use std::fs::File;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustc_hash::FxHashMap;
use rustix::process::{self, Pid, Resource, Signal};
use tempfile::TempDir;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep};

use crate::attempt::{self, Process, until};
use crate::command::is_shortage;
use crate::environment::Base;
use crate::files::{self, Entry, Fetcher, as_path, total_size};
use crate::options::{unix_time, visible_gpus};
use crate::outbox::Outbox;
use crate::protocol::{
    Assignment, AttemptId, Context, FromWorker, KILL_GRACE, Outcome, Program, Report, SiteEnv,
    Size, TaskId, Trouble,
};
use crate::queue::{Queue, Stage, Waiting};
use crate::staging::{Staging, check_present};
use crate::sys::{self, Reaped};

const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);

/// With nothing of ours running that could end it, a shortage this long fails the task.
const SHORTAGE_LIMIT: Duration = Duration::from_secs(60);

/// Starts block the thread, so the link gets a turn after this many.
const STARTS_IN_A_ROW: usize = 16;

pub(crate) struct Runner {
    slots: RefCell<Slots>,
    changed: Rc<Notify>,
    pub(crate) outbox: Rc<Outbox>,
    /// Where the worker started.
    home: PathBuf,
    scratch: PathBuf,
    pub(crate) staging: OnceCell<Rc<Staging>>,
}

#[derive(Default)]
struct Slots {
    capacity: Size,
    used: Size,
    site_env: SiteEnv,
    base: Option<Rc<Base>>,
    waiting: Queue,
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
    files: Option<Declared>,
}

/// A running task's files, and where they are.
struct Declared {
    program: Arc<Program>,
    directory: PathBuf,
    private: Option<TempDir>,
}

impl Running {
    fn stop(&mut self, cause: Trouble) {
        self.stop.take().map(|stop| stop.send(cause));
    }
}

type Started = (Process, oneshot::Receiver<Reaped>, oneshot::Receiver<Trouble>);

impl Runner {
    pub(crate) fn new(scratch: &Path) -> Runner {
        let home = std::env::current_dir().unwrap_or_default();
        Runner {
            slots: RefCell::default(),
            changed: Rc::default(),
            outbox: Rc::default(),
            home,
            scratch: scratch.to_owned(),
            staging: OnceCell::new(),
        }
    }

    pub(crate) fn configure(
        &self,
        capacity: Size,
        site_env: Arc<SiteEnv>,
        cache_size: Option<u64>,
    ) -> io::Result<()> {
        if let Some(staging) = self.staging.get() {
            staging.fetcher.ask_again(());
        } else if let Some(limit) = cache_size {
            let outbox = self.outbox.clone();
            let fetcher =
                Fetcher::new(move |(), transfer| outbox.say(&FromWorker::Transfer(transfer)));
            let _ = self.staging.set(Rc::new(Staging::new(&self.scratch, limit, fetcher)?));
        }
        let mut slots = self.slots.borrow_mut();
        let granted = visible_gpus()
            .unwrap_or_else(|| (0..capacity.gpus).map(|index| index.to_string()).collect());
        let is_free = |gpu: &String| !slots.running.values().any(|task| task.gpus.contains(gpu));
        slots.free_gpus =
            granted.into_iter().take(capacity.gpus as usize).filter(is_free).collect();
        (slots.capacity, slots.site_env) = (capacity, Arc::unwrap_or_clone(site_env));
        allow_open_files(2 * u64::from(capacity.slots) + 512);
        Ok(())
    }

    pub(crate) fn enter(&self, context: &Context) {
        let mut slots = self.slots.borrow_mut();
        slots.base = Some(Rc::new(Base::new(context, &slots.site_env, &self.home)));
    }

    pub(crate) fn assign(&self, assignment: Assignment) {
        let mut slots = self.slots.borrow_mut();
        if let (Some(base), false) = (slots.base.clone(), slots.is_closed) {
            let is_staged = self.staging.get().is_some() && assignment.program.files.is_some();
            let stage = if is_staged { Stage::Unlisted } else { Stage::Ready(Ok(None)) };
            slots.waiting.tasks.push_back(Waiting { assignment, base, stage });
            slots.low_water = slots.waiting.tasks.len() / 2;
            self.changed.notify_one();
        }
    }

    pub(crate) fn list_inputs(&self, attempt: AttemptId, inputs: files::Result<Vec<Entry>>) {
        self.slots.borrow_mut().waiting.list(attempt, inputs);
        self.changed.notify_one();
    }

    pub(crate) fn acknowledge(&self, count: u64) {
        let had_outputs = self.outbox.kept_bytes() > 0;
        self.outbox.acknowledge(count);
        if had_outputs {
            self.changed.notify_one();
        }
    }

    /// Gives up those of `tasks` that have not started, and returns them.
    pub(crate) fn recall(&self, mut tasks: Vec<TaskId>) -> Vec<TaskId> {
        tasks.sort_unstable();
        self.changed.notify_one();
        self.slots.borrow_mut().waiting.give_up(|task| tasks.binary_search(&task).is_ok())
    }

    pub(crate) fn kill(&self, task: TaskId) {
        let mut slots = self.slots.borrow_mut();
        let found = slots.running.values_mut().find(|running| running.attempt.task == task);
        found.into_iter().for_each(|running| running.stop(Trouble::Killed));
    }

    /// Drops the tasks that have not started, which the core will place anew, and lists the rest.
    pub(crate) fn keep_only_running(&self) -> Vec<AttemptId> {
        let mut slots = self.slots.borrow_mut();
        slots.waiting.tasks.clear();
        slots.running.values().map(|running| running.attempt).collect()
    }

    /// Cuts every task off, after which [`Runner::run`] returns.
    pub(crate) fn close(&self) {
        let mut slots = self.slots.borrow_mut();
        slots.is_closed = true;
        let unstarted = FromWorker::Returned(slots.waiting.give_up(|_| true));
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
            if let Some(staging) = self.staging.get() {
                slots.waiting.prepare(staging, room, &self.changed);
                // Tasks must not fill the disk with outputs faster than the link takes them away.
                if self.outbox.kept_bytes() > staging.limit {
                    return None;
                }
            }
            let (assignment, base, private) =
                self.outbox.has_room().then(|| slots.waiting.pop(room))??;
            let program = &assignment.program;
            let mut directory = base.directory.clone();
            directory.extend(program.cwd.iter().map(|cwd| as_path(cwd)));
            let private = private.map_err(|why| format!("input {why}")).and_then(|private| {
                match (&private, &program.files) {
                    (Some(private), _) => directory = private.path().to_owned(),
                    (None, Some(files)) => check_present(&directory, files, false)?,
                    (None, None) => {}
                }
                Ok(private)
            });
            let private = match private {
                Ok(private) => private,
                Err(why) => {
                    self.refuse(assignment.attempt, why);
                    continue;
                }
            };
            let gpu_count = (assignment.size.gpus as usize).min(slots.free_gpus.len());
            let visible = (slots.capacity.gpus > 0).then(|| slots.free_gpus[..gpu_count].join(","));
            let error = match attempt::start(&assignment, &base, &directory, visible, null) {
                Ok(process) => {
                    let (reaped, stop) = (oneshot::channel(), oneshot::channel());
                    let running = Running {
                        attempt: assignment.attempt,
                        size: assignment.size,
                        gpus: slots.free_gpus.drain(..gpu_count).collect(),
                        reaped: Some(reaped.0),
                        stop: Some(stop.0),
                        files: program.files.as_ref().map(|_| Declared {
                            program: program.clone(),
                            directory,
                            private,
                        }),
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
                    slots.waiting.tasks.push_front(Waiting {
                        assignment,
                        base,
                        stage: Stage::Ready(Ok(private)),
                    });
                    return None;
                }
            }
            slots.short_since = None;
            self.refuse(assignment.attempt, format!("could not start: {error}"));
        }
    }

    fn refuse(&self, attempt: AttemptId, why: String) {
        let outcome = Outcome {
            trouble: Some(Trouble::Other(why)),
            started: unix_time(),
            ..Outcome::default()
        };
        self.outbox.report(Report::Finished(attempt, outcome));
        self.outbox.hurry.notify_one();
    }

    fn reap(&self) {
        let mut slots = self.slots.borrow_mut();
        while let Some((pid, reaped)) = sys::reap() {
            let sender = slots.running.get_mut(&pid).and_then(|running| running.reaped.take());
            sender.map(|sender| sender.send(reaped));
        }
    }

    fn finish(&self, pid: Pid, mut outcome: Outcome) {
        let mut slots = self.slots.borrow_mut();
        let Some(running) = slots.running.remove(&pid) else { return };
        slots.used = slots.used.minus(running.size);
        slots.free_gpus.extend(running.gpus);
        let kept = running
            .files
            .filter(|_| outcome.succeeded())
            .and_then(|files| self.collect(files, &mut outcome));
        if slots.waiting.tasks.len() <= slots.low_water || !outcome.succeeded() {
            // Once per refill is enough, until the slots are about to run dry.
            slots.low_water = 0;
            self.outbox.hurry.notify_one();
        }
        self.outbox.report_keeping(Report::Finished(running.attempt, outcome), kept);
    }

    /// Lists or checks the outputs. Returns the directory to keep, and their size.
    fn collect(&self, declared: Declared, outcome: &mut Outcome) -> Option<(TempDir, u64)> {
        let (Declared { program, directory, private }, staging) = (declared, self.staging.get());
        let files = program.files.as_ref()?;
        let outputs = match staging {
            Some(staging) => staging
                .shelf
                .list(&directory, &files.outputs)
                .map_err(|why| format!("output {why}")),
            None => check_present(&directory, files, true).map(|()| Vec::new()),
        };
        match outputs {
            Ok(outputs) => outcome.outputs = outputs,
            Err(why) => outcome.trouble = Some(Trouble::Other(why)),
        }
        private.filter(|_| !outcome.outputs.is_empty()).zip(Some(total_size(&outcome.outputs)))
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
