//! The node's slots: starts assignments in their order as room appears, and reports their ends.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::files::{self, Entry, as_path, total_size};
use coaster_protocol::transfer::Fetcher;
use coaster_protocol::{
    Assignment, AttemptId, Context, FromWorker, Outcome, Report, SiteEnv, Size, TaskId, Trouble,
};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustc_hash::FxHashMap;
use rustix::process::{self, Resource};
use tempfile::TempDir;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use crate::attempt::{self, Process};
use crate::command::is_shortage;
use crate::declared::{self, LATENESS, Versions};
use crate::environment::{Base, Gpus, Node, Seat};
use crate::family::Families;
use crate::lifeline::Lifeline;
use crate::options::unix_time;
use crate::outbox::Outbox;
use crate::queue::{Queue, Stage, Waiting};
use crate::staging::{Staging, is_about_room};
use crate::until;

const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);

/// With nothing of ours running that could end it, a shortage this long fails the task.
const SHORTAGE_LIMIT: Duration = Duration::from_secs(60);

/// Starts block the thread, so the link gets a turn after this many.
const STARTS_IN_A_ROW: usize = 16;

pub(crate) struct Runner {
    slots: RefCell<Slots>,
    changed: Rc<Notify>,
    pub(crate) outbox: Rc<Outbox>,
    node: Rc<Node>,
    families: RefCell<Families>,
    /// How long an input that is missing is looked for. Each search in vain halves it.
    patience: Rc<Cell<Duration>>,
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
    /// By slot number.
    running: FxHashMap<usize, Running>,
    free_slots: BTreeSet<usize>,
    /// Places among the node's GPUs.
    free_gpus: Vec<usize>,
    lifelines: FxHashMap<usize, Lifeline>,
    has_files_for_lifelines: bool,
    background_timeout: Duration,
    short_since: Option<Instant>,
    is_closed: bool,
}

struct Running {
    assignment: Assignment,
    seat: Seat,
    stop: Option<oneshot::Sender<Trouble>>,
    /// Its directory, where its files are copied.
    private: Option<TempDir>,
    /// Its outputs as they were before it, where they are not.
    outputs: Option<Versions>,
}

impl Running {
    fn stop(&mut self, cause: Trouble) {
        self.stop.take().map(|stop| stop.send(cause));
    }
}

type Started = (usize, Process, oneshot::Receiver<Trouble>);

impl Runner {
    pub(crate) fn new(name: String, scratch: &Path) -> io::Result<Runner> {
        let home = std::env::current_dir().unwrap_or_default();
        let gpus = Gpus::granted(&name);
        Ok(Runner {
            slots: RefCell::default(),
            changed: Rc::default(),
            outbox: Rc::default(),
            node: Rc::new(Node { name, home, scratch: scratch.to_owned(), gpus }),
            families: RefCell::new(Families::new()?),
            patience: Rc::new(Cell::new(LATENESS)),
            staging: OnceCell::new(),
        })
    }

    pub(crate) fn configure(
        &self,
        capacity: Size,
        site_env: Arc<SiteEnv>,
        cache_size: Option<u64>,
        background_timeout: Duration,
    ) -> io::Result<()> {
        if let Some(staging) = self.staging.get() {
            staging.fetcher.ask_again(());
        } else if let Some(limit) = cache_size {
            let outbox = self.outbox.clone();
            let fetcher =
                Fetcher::new(move |(), transfer| outbox.say(&FromWorker::Transfer(transfer)));
            let _ = self.staging.set(Rc::new(Staging::new(&self.node.scratch, limit, fetcher)?));
        }
        let mut slots = self.slots.borrow_mut();
        let is_free =
            |gpu: &usize| !slots.running.values().any(|task| task.seat.gpus.contains(gpu));
        slots.free_gpus = (0..capacity.gpus as usize).filter(is_free).collect();
        slots.capacity = capacity;
        slots.site_env = Arc::unwrap_or_clone(site_env);
        slots.background_timeout = background_timeout;
        // Two pipes for each task, and both ends of a lifeline.
        slots.has_files_for_lifelines = allow_open_files(4 * u64::from(capacity.slots) + 512);
        Ok(())
    }

    pub(crate) fn enter(&self, context: &Context) {
        let mut slots = self.slots.borrow_mut();
        slots.base = Some(Rc::new(Base::new(context, &slots.site_env, &self.node, slots.capacity)));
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
        let is_it = |running: &&mut Running| running.assignment.attempt.task == task;
        if let Some(running) = slots.running.values_mut().find(is_it) {
            running.stop(Trouble::Killed);
        }
    }

    /// Drops the tasks that have not started, which the core will place anew, and lists the rest.
    pub(crate) fn keep_only_running(&self) -> Vec<AttemptId> {
        let mut slots = self.slots.borrow_mut();
        slots.waiting.tasks.clear();
        slots.running.values().map(|running| running.assignment.attempt).collect()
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
        loop {
            let mut starts = 0;
            while starts < STARTS_IN_A_ROW
                && let Some((slot, process, stop)) = self.start_next(&null)
            {
                let patience = self.slots.borrow().background_timeout;
                let end = process.attend(stop, patience, &self.families, &self.outbox);
                attempts.push(async move { (slot, end.await) });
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
                _ = children.recv() => self.families.borrow_mut().reap(),
                Some((slot, outcome)) = attempts.next() => self.finish(slot, outcome),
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
            let private = match private {
                Ok(private) => private,
                Err(why) => {
                    let trouble =
                        if is_about_room(&why) { Trouble::NoRoom } else { Trouble::Other };
                    self.refuse(assignment.attempt, trouble(why));
                    continue;
                }
            };
            let seat = slots.next_seat(&assignment, &base, private.as_ref());
            let program = &assignment.program;
            if private.is_none() && declared::check_inputs(&seat.directory, program).is_err() {
                let stage = self.look_again(&assignment, seat);
                slots.waiting.tasks.push_front(Waiting { assignment, base, stage });
                continue;
            }
            let shared = program.files.as_ref().filter(|_| private.is_none());
            let outputs = shared.map(|files| Versions::of(&seat.directory, &files.outputs));
            let families = &mut self.families.borrow_mut();
            let error = match attempt::start(&assignment, &base, &seat, null, families) {
                Ok(process) => {
                    let (slot, (stop, stopped)) = (seat.slot, oneshot::channel());
                    let running = Running { assignment, seat, stop: Some(stop), private, outputs };
                    slots.occupy(running, &process);
                    return Some((slot, process, stopped));
                }
                Err(error) => error,
            };
            if is_shortage(&error) {
                let since = slots.short_since.get_or_insert_with(Instant::now);
                if !slots.running.is_empty() || since.elapsed() < SHORTAGE_LIMIT {
                    let stage = Stage::Ready(Ok(private));
                    slots.waiting.tasks.push_front(Waiting { assignment, base, stage });
                    return None;
                }
            }
            slots.short_since = None;
            self.refuse(assignment.attempt, Trouble::Other(format!("could not start: {error}")));
        }
    }

    /// Keeps the task's room while its inputs may yet appear.
    fn look_again(&self, assignment: &Assignment, seat: Seat) -> Stage {
        let (program, patience) = (assignment.program.clone(), self.patience.clone());
        Stage::preparing(0, &self.changed, async move {
            let waited = patience.get();
            let found = declared::await_inputs(seat.directory, &program, waited).await;
            patience.set(if found.is_ok() { LATENESS } else { (waited / 2).max(LATENESS / 10) });
            found.map(|()| None)
        })
    }

    fn refuse(&self, attempt: AttemptId, trouble: Trouble) {
        let outcome =
            Outcome { trouble: Some(trouble), started: unix_time(), ..Outcome::default() };
        self.outbox.report(Report::Finished(attempt, outcome));
        self.outbox.hurry.notify_one();
    }

    fn finish(&self, slot: usize, mut outcome: Outcome) {
        let mut slots = self.slots.borrow_mut();
        let Some(running) = slots.running.remove(&slot) else { return };
        slots.used = slots.used.minus(running.assignment.size);
        slots.free_slots.insert(slot);
        slots.free_gpus.extend(&running.seat.gpus);
        if outcome.succeeded()
            && let Err(why) = self.collect(&running, &mut outcome)
        {
            outcome.trouble = Some(Trouble::Other(why));
        }
        if slots.waiting.tasks.len() <= slots.low_water || !outcome.succeeded() {
            // Once per refill is enough, until the slots are about to run dry.
            slots.low_water = 0;
            self.outbox.hurry.notify_one();
        }
        let kept = running.private.filter(|_| !outcome.outputs.is_empty());
        let kept = kept.zip(Some(total_size(&outcome.outputs)));
        self.outbox.report_keeping(Report::Finished(running.assignment.attempt, outcome), kept);
    }

    /// Lists the outputs where they are copied, and checks them where they are not.
    fn collect(&self, running: &Running, outcome: &mut Outcome) -> files::Result<()> {
        let (program, directory) = (&running.assignment.program, &running.seat.directory);
        let Some(files) = &program.files else { return Ok(()) };
        if let Some(before) = &running.outputs {
            declared::check_present(directory, "output", &files.outputs)?;
            outcome.warning = outcome.warning.take().or_else(|| before.doubt(directory, program));
        } else if let Some(staging) = self.staging.get() {
            let listed = staging.shelf.list(directory, &files.outputs);
            outcome.outputs = listed.map_err(|why| format!("output {why}"))?;
        }
        Ok(())
    }
}

impl Slots {
    /// What the task would get if it started now.
    fn next_seat(&self, assignment: &Assignment, base: &Base, private: Option<&TempDir>) -> Seat {
        let mut directory = base.directory.clone();
        directory.extend(assignment.program.cwd.iter().map(|cwd| as_path(cwd)));
        Seat {
            slot: self.free_slots.first().copied().unwrap_or(self.running.len() + 1),
            gpus: self.free_gpus.iter().copied().take(assignment.size.gpus as usize).collect(),
            directory: private.map_or(directory, |private| private.path().to_owned()),
            is_private: private.is_some(),
        }
    }

    fn occupy(&mut self, running: Running, process: &Process) {
        let slot = running.seat.slot;
        self.free_slots.remove(&slot);
        self.free_gpus.drain(..running.seat.gpus.len());
        self.used = self.used.plus(running.assignment.size);
        self.short_since = None;
        self.running.insert(slot, running);
        if self.has_files_for_lifelines && !self.lifelines.contains_key(&slot) {
            self.lifelines.extend(Lifeline::new().map(|lifeline| (slot, lifeline)));
        }
        if let Some(lifeline) = self.lifelines.get(&slot) {
            lifeline.tie(process.family.root);
        }
    }
}

/// Tasks inherit the limit, so it is raised only as far as needed. Returns whether it is enough.
fn allow_open_files(needed: u64) -> bool {
    let mut limit = process::getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < needed) {
        limit.current = Some(limit.maximum.map_or(needed, |maximum| maximum.min(needed)));
        let _ = process::setrlimit(Resource::Nofile, limit);
    }
    limit.current.is_none_or(|current| current >= needed)
}
