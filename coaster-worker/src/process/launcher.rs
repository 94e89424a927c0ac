//! Gives a task its share of the node, hands its start to a thread, and waits for what comes of it.

use std::cell::{Cell, OnceCell, RefCell};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::{Command, KILL_GRACE, Stream, Streams, Trouble};
use rustc_hash::FxHashMap;
use rustix::process::{self, Resource, Signal};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::attempt::Process;
use super::capture::Capture;
use super::family::{Families, Family};
use super::launch::{Launch, Launched, Order};
use super::leash::Leashes;
use super::lifeline::Lifeline;
use super::memory::{Guard, Meter};
use super::spawners::{STANDSTILL, Spawners};
use super::streams::{self, Redirections};
use super::sys::is_shortage;
use crate::clock::until;
use crate::pinning::Pinner;
use crate::state::StartFailure;

/// How long a missing stdin is looked for. Each search in vain halves it, down to a tenth.
const LATENESS: Duration = Duration::from_secs(10);

/// For a task with files to open, which holds its slot meanwhile.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);
const SHORTAGE_LIMIT: Duration = Duration::from_secs(60);

/// Added to the timeout of a task that has yet to start, which may have waited for a thread.
const START_ALLOWANCE: Duration = Duration::from_secs(1);

/// Gets the cause, if the task is to be ended.
pub(crate) type Stop = oneshot::Receiver<Trouble>;

pub(crate) enum NoStart {
    /// The worker's state decides whether to try again.
    Failed(StartFailure),
    Ended(Trouble),
}

/// What a process has in place of the usual.
#[derive(Default)]
pub(super) struct Wiring {
    pub(super) files: Option<Arc<Redirections>>,
    /// For its stdin.
    pub(super) socket: Option<OwnedFd>,
    /// One that outlasts its slot's.
    pub(super) lifeline: Option<Arc<Lifeline>>,
}

pub(crate) struct Launcher {
    pub(crate) families: RefCell<Families>,
    pub(crate) guard: Guard,
    pub(crate) leashes: Leashes,
    spawners: Spawners,
    null: Arc<File>,
    /// By slot.
    lifelines: RefCell<FxHashMap<usize, Arc<Lifeline>>>,
    has_files_for_lifelines: Cell<bool>,
    /// Set where the site pins, and empty if that cannot be done here.
    pinner: OnceCell<Option<Pinner>>,
    /// The next task takes it to the run's summary.
    warning: Cell<Option<String>>,
    patience: Cell<Duration>,
}

impl Launcher {
    pub(crate) fn new(granted_memory: Option<u64>) -> io::Result<Launcher> {
        Ok(Launcher {
            families: RefCell::new(Families::new()?),
            guard: Guard::new(granted_memory),
            leashes: Leashes::default(),
            spawners: Spawners::new(),
            null: Arc::new(File::open("/dev/null")?),
            lifelines: RefCell::default(),
            has_files_for_lifelines: Cell::new(false),
            pinner: OnceCell::new(),
            warning: Cell::new(None),
            patience: Cell::new(LATENESS),
        })
    }

    pub(crate) fn provide_for(&self, slots: u32) {
        // Two pipes for each task, and both ends of a lifeline.
        self.has_files_for_lifelines.set(allow_open_files(4 * u64::from(slots) + 512));
    }

    /// Only the first call counts, since tasks keep their cores when the core changes.
    pub(crate) fn pin_with(&self, make: impl FnOnce() -> Result<Pinner, String>) {
        let warn = |why| self.warning.set(Some(format!("no task on its node is pinned: {why}")));
        self.pinner.get_or_init(|| make().map_err(warn).ok());
    }

    pub(crate) async fn start(
        &self,
        order: &Arc<Order>,
        stop: &mut Stop,
    ) -> Result<Process, NoStart> {
        match &order.assignment.program.streams {
            // Few tasks have any, and the others need not carry its state.
            Some(streams) => Box::pin(self.start_redirected(order, streams, stop)).await,
            None => self.spawn(order, Wiring::default(), stop).await,
        }
    }

    /// Opening the files counts towards the task's timeout.
    async fn start_redirected(
        &self,
        order: &Arc<Order>,
        streams: &Streams,
        stop: &mut Stop,
    ) -> Result<Process, NoStart> {
        let Order { assignment, base, seat } = &**order;
        let (began, patience) = (Instant::now(), self.patience.get());
        let opening = streams::open(&assignment.program, streams, seat, base.umask, patience);
        let opening = timeout(assignment.timeout.unwrap_or(Duration::MAX), opening);
        let opened = unless(stop, opening).await?.or(Err(NoStart::Ended(Trouble::TimedOut)))?;
        match &opened {
            Err(_) if began.elapsed() >= patience => {
                self.patience.set((patience / 2).max(LATENESS / 10));
            }
            Ok(_) if began.elapsed() > SHORTAGE_PAUSE => self.patience.set(LATENESS),
            _ => {}
        }
        let files = Arc::new(opened.map_err(|why| NoStart::Ended(Trouble::Other(why)))?);
        let ready = Instant::now();
        loop {
            match self
                .spawn(order, Wiring { files: Some(files.clone()), ..Wiring::default() }, stop)
                .await
            {
                Ok(mut process) => {
                    process.timeout = process.timeout.map(|it| it.saturating_sub(ready - began));
                    return Ok(process);
                }
                Err(NoStart::Failed(StartFailure::Shortage(_)))
                    if ready.elapsed() < SHORTAGE_LIMIT =>
                {
                    unless(stop, sleep(SHORTAGE_PAUSE)).await?;
                }
                Err(NoStart::Failed(failure)) => return Err(NoStart::Ended(failure.into())),
                Err(ended) => return Err(ended),
            }
        }
    }

    pub(super) async fn spawn(
        &self,
        order: &Arc<Order>,
        Wiring { files, socket, lifeline }: Wiring,
        stop: &mut Stop,
    ) -> Result<Process, NoStart> {
        let Order { assignment, base, seat } = &**order;
        let program = &assignment.program;
        let briefing = program.bundle.clone().map(|bundle| base.briefing(assignment, seat, bundle));
        let leash = briefing.map(|briefing| self.leashes.tie(&briefing));
        let (leash, leash_end) = leash.transpose().map_err(failed)?.unzip();
        let pinner = self.pinner.get().and_then(Option::as_ref);
        let (pin, cpus) = pinner.map(|it| it.take(assignment.size.cores, &seat.gpus)).unzip();
        let share = self.guard.share(assignment.size, base.capacity);
        let (family, mark) = self.families.borrow_mut().found(assignment.attempt.task, share);
        let launch = Launch {
            order: order.clone(),
            birth: family.birth.clone(),
            mark,
            files,
            null: self.null.clone(),
            socket: socket.or(leash_end),
            cpus,
            lifeline: lifeline.or_else(|| self.lifeline(seat.slot)),
        };
        let (answer, mut answered) = oneshot::channel();
        self.spawners.run(|spawner| drop(answer.send(launch.run(spawner)))).map_err(failed)?;
        // The answer is first looked at when the task has ended or run for a while. So a short task
        // wakes this thread only once, and its pipes are never watched.
        tokio::select! {
            biased;
            // Whoever watches the family next must hear of it too.
            () = family.changed.notified() => family.changed.notify_one(),
            () = sleep(STANDSTILL) => {}
        }
        let Launched { pipes: [stdout, stderr], started, clock, world } = match answered.try_recv()
        {
            Ok(Ok(launched)) => launched,
            Ok(Err(error)) => return Err(stop.try_recv().map_or(failed(error), NoStart::Ended)),
            Err(_) => {
                Box::pin(self.await_launch(answered, &family, assignment.timeout, stop)).await?
            }
        };
        if family.exit.get().is_none() {
            self.families.borrow_mut().note_births();
        }
        Ok(Process {
            family,
            captures: [(Stream::Stdout, stdout), (Stream::Stderr, stderr)]
                .map(|(stream, pipe)| Capture::new(assignment.attempt, stream, pipe)),
            started,
            clock,
            timeout: assignment.timeout,
            meter: Meter::new(assignment, clock),
            is_all_background: matches!(&program.command, Command::Shell(line) if line.trim_ascii().ends_with(b"&")),
            warning: self.warning.take(),
            leash: leash.map(Box::new),
            held: (pin, world),
        })
    }

    /// A start that hangs can be stopped, and times out.
    async fn await_launch(
        &self,
        mut answer: oneshot::Receiver<io::Result<Launched>>,
        family: &Family,
        limit: Option<Duration>,
        stop: &mut Stop,
    ) -> Result<Launched, NoStart> {
        let deadline =
            limit.and_then(|limit| (Instant::now() + START_ALLOWANCE).checked_add(limit));
        let mut answered = std::pin::pin!(async {
            while self.spawners.relieve() {
                if let Ok(answer) = timeout(STANDSTILL, &mut answer).await {
                    return answer;
                }
            }
            answer.await
        });
        let cause = tokio::select! {
            biased;
            cause = &mut *stop => cause.unwrap_or(Trouble::Killed),
            answer = &mut answered => {
                return answer.unwrap_or_else(|gone| Err(io::Error::other(gone))).map_err(failed);
            }
            () = until(deadline) => Trouble::TimedOut,
        };
        family.birth.call_off();
        if family.birth.pid().is_some()
            && let Ok(Ok(Ok(launched))) = timeout(KILL_GRACE, answered).await
        {
            // It runs, so it is ended like any other.
            let (again, stopped) = oneshot::channel();
            let _ = again.send(cause);
            *stop = stopped;
            return Ok(launched);
        }
        self.families.borrow_mut().note_births();
        family.signal(Signal::KILL);
        Err(NoStart::Ended(cause))
    }

    fn lifeline(&self, slot: usize) -> Option<Arc<Lifeline>> {
        let mut lifelines = self.lifelines.borrow_mut();
        if self.has_files_for_lifelines.get() && !lifelines.contains_key(&slot) {
            lifelines.extend(Lifeline::new().map(|lifeline| (slot, Arc::new(lifeline))));
        }
        lifelines.get(&slot).cloned()
    }
}

pub(super) fn failed(error: io::Error) -> NoStart {
    let kind = if is_shortage(&error) { StartFailure::Shortage } else { StartFailure::Other };
    NoStart::Failed(kind(error.to_string()))
}

async fn unless<T>(stop: &mut Stop, work: impl Future<Output = T>) -> Result<T, NoStart> {
    tokio::select! {
        biased;
        cause = stop => Err(NoStart::Ended(cause.unwrap_or(Trouble::Killed))),
        done = work => Ok(done),
    }
}

/// Tasks inherit the limit, so it is raised only as far as needed. Returns whether it is enough.
pub(super) fn allow_open_files(needed: u64) -> bool {
    let mut limit = process::getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < needed) {
        limit.current = Some(limit.maximum.map_or(needed, |maximum| maximum.min(needed)));
        let _ = process::setrlimit(Resource::Nofile, limit);
    }
    limit.current.is_none_or(|current| current >= needed)
}
