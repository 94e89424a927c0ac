//! Gives a task its directory, variables, streams and cores, and starts its first process.

use std::cell::{Cell, OnceCell, RefCell};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use coaster_protocol::access::at;
use coaster_protocol::{Assignment, Command, Streams, Trouble};
use rustc_hash::FxHashMap;
use rustix::fs::Mode;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{self, Resource};
use tokio::time::{Instant, sleep};

use super::attempt::Process;
use super::command;
use super::family::Families;
use super::leash::{self, Leashes};
use super::lifeline::Lifeline;
use super::memory::{Guard, Meter};
use super::streams::{self, Redirections, Sink};
use crate::clock::unix_time;
use crate::environment::{Base, Environment, Seat};
use crate::pinning::Pinner;
use crate::state::StartFailure;

/// How long a missing stdin is looked for. Each search in vain halves it, down to a tenth.
const LATENESS: Duration = Duration::from_secs(10);

/// For a task with files to open, which holds its slot meanwhile.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);
const SHORTAGE_LIMIT: Duration = Duration::from_secs(60);

pub(crate) struct Launcher {
    pub(crate) families: RefCell<Families>,
    pub(crate) guard: Guard,
    pub(crate) leashes: Leashes,
    null: File,
    /// By slot.
    lifelines: RefCell<FxHashMap<usize, Lifeline>>,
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
            null: File::open("/dev/null")?,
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

    /// For a task that names no files for its streams.
    pub(crate) fn start(
        &self,
        assignment: &Assignment,
        base: &Base,
        seat: &Seat,
    ) -> Result<Process, StartFailure> {
        self.spawn(assignment, base, seat, &Redirections::default()).map_err(|error| {
            match command::is_shortage(&error) {
                true => StartFailure::Shortage(error.to_string()),
                false => StartFailure::Other(error.to_string()),
            }
        })
    }

    /// Opening the files counts towards the task's timeout.
    pub(crate) async fn start_redirected(
        &self,
        assignment: &Assignment,
        streams: &Streams,
        base: &Base,
        seat: &Seat,
    ) -> Result<Process, Trouble> {
        let (began, patience) = (Instant::now(), self.patience.get());
        adopt_umask(base);
        let opening = streams::open(&assignment.program, streams, seat, base.umask, patience);
        let opened = tokio::time::timeout(assignment.timeout.unwrap_or(Duration::MAX), opening);
        let opened = opened.await.map_err(|_| Trouble::TimedOut)?;
        match &opened {
            Err(_) if began.elapsed() >= patience => {
                self.patience.set((patience / 2).max(LATENESS / 10));
            }
            Ok(_) if began.elapsed() > SHORTAGE_PAUSE => self.patience.set(LATENESS),
            _ => {}
        }
        let (files, ready) = (opened.map_err(Trouble::Other)?, Instant::now());
        loop {
            match self.spawn(assignment, base, seat, &files) {
                Ok(mut process) => {
                    process.timeout = process.timeout.map(|it| it.saturating_sub(ready - began));
                    return Ok(process);
                }
                Err(error) if command::is_shortage(&error) && ready.elapsed() < SHORTAGE_LIMIT => {
                    sleep(SHORTAGE_PAUSE).await;
                }
                Err(error) => return Err(Trouble::Other(format!("could not start: {error}"))),
            }
        }
    }

    fn spawn(
        &self,
        assignment: &Assignment,
        base: &Base,
        seat: &Seat,
        files: &Redirections,
    ) -> io::Result<Process> {
        let Assignment { attempt, size, timeout, program, .. } = assignment;
        // Old C libraries cannot give a child its own directory, and only this thread starts any.
        std::env::set_current_dir(&seat.directory).map_err(|error| at(&seat.directory, &error))?;
        let resolved = program.cwd.as_ref().map(|_| std::env::current_dir()).transpose()?;
        adopt_umask(base);
        let directory = resolved.as_deref().unwrap_or(&seat.directory);
        let world = assignment.world().map(|it| base.write_world(it, *attempt)).transpose()?;
        let mut env = Environment::new(base, assignment, seat, directory, world.as_ref());

        let ((stdout, stdout_end), (stderr, stderr_end)) =
            (pipe_for(&files.stdout)?, pipe_for(&files.stderr)?);
        let ends = [end_of(&files.stdout, &stdout_end), end_of(&files.stderr, &stderr_end)];
        let [Some(out), Some(err)] = [ends[0].or(ends[1]), ends[1].or(ends[0])] else {
            return Err(io::Error::other("its stdout and its stderr only name each other"));
        };
        let briefing = program.bundle.clone().map(|bundle| base.briefing(assignment, seat, bundle));
        let (leash, leash_end) = briefing.map(|it| self.leashes.tie(&it)).transpose()?.unzip();
        let shepherd = leash.as_ref().map(|_| leash::command());
        let stdin = files.stdin.as_ref().unwrap_or(&self.null).as_fd();
        let stdio = [leash_end.as_ref().map_or(stdin, AsFd::as_fd), out, err];

        let (started, clock) = (unix_time(), Instant::now());
        let share = self.guard.share(*size, base.capacity);
        let mut found = || {
            let command = shepherd.as_ref().unwrap_or(&program.command);
            let start = || command::start(command, &mut env, stdio);
            self.families.borrow_mut().found(share, start)
        };
        let (family, pin) = match self.pinner.get() {
            Some(Some(pinner)) => {
                pinner.start(size.cores, &seat.gpus, found).map(|(it, pin)| (it, Some(pin)))?
            }
            _ => (found()?, None),
        };
        self.tie_lifeline(seat.slot, family.root);
        Ok(Process {
            family,
            attempt: *attempt,
            pipes: [stdout, stderr],
            started,
            clock,
            timeout: *timeout,
            meter: Meter::new(assignment, clock),
            is_all_background: matches!(&program.command, Command::Shell(line) if line.trim_ascii().ends_with(b"&")),
            warning: self.warning.take(),
            leash: leash.map(Box::new),
            _held: (pin, world.map(Box::new)),
        })
    }

    fn tie_lifeline(&self, slot: usize, group: process::Pid) {
        let mut lifelines = self.lifelines.borrow_mut();
        if self.has_files_for_lifelines.get() && !lifelines.contains_key(&slot) {
            lifelines.extend(Lifeline::new().map(|lifeline| (slot, lifeline)));
        }
        if let Some(lifeline) = lifelines.get(&slot) {
            lifeline.tie(group);
        }
    }
}

fn adopt_umask(base: &Base) {
    if let Some(umask) = base.umask {
        process::umask(Mode::from_bits_truncate(umask));
    }
}

/// Our end and the task's, if the stream is captured.
fn pipe_for(sink: &Sink) -> io::Result<(Option<OwnedFd>, Option<OwnedFd>)> {
    let pipe = matches!(sink, Sink::Captured).then(|| pipe_with(PipeFlags::CLOEXEC));
    Ok(pipe.transpose()?.unzip())
}

fn end_of<'a>(sink: &'a Sink, pipe: &'a Option<OwnedFd>) -> Option<BorrowedFd<'a>> {
    if let Sink::File(file) = sink { Some(file.as_fd()) } else { pipe.as_ref().map(AsFd::as_fd) }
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
