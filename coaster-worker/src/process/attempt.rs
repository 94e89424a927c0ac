//! One attempt at one task: its start, its timeout and its end.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use coaster_protocol::access::at;
use coaster_protocol::{
    Assignment, AttemptId, Command, Exit, KILL_GRACE, Outcome, Stream, Trouble,
};
use rustix::fs::Mode;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Signal;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::capture::Capture;
use super::family::{Families, Family};
use super::{command, tree};
use crate::clock::{unix_time, until};
use crate::environment::{Base, Environment, Seat};
use crate::shared::Shared;

/// A scheduler signals a whole job at once, and a task may die before the worker hears of it.
const SIGNAL_DOUBT: Duration = Duration::from_millis(500);

/// A task's memory is first added up at this age, and then ever more rarely.
const FIRST_SAMPLE: Duration = Duration::from_millis(250);
const RAREST_SAMPLES: Duration = Duration::from_secs(10);

/// Long enough for a failed task's `tee` to write why.
const AFTER_FAILURE: Duration = Duration::from_secs(2);

/// KILL is repeated, since a process may start another between our look and our signal.
const KILL_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Process {
    pub(super) family: Rc<Family>,
    attempt: AttemptId,
    pipes: [OwnedFd; 2],
    started: Duration,
    clock: Instant,
    timeout: Option<Duration>,
    /// The line ends in `&`, so what it leaves running is its work.
    is_all_background: bool,
}

pub(super) fn start(
    assignment: &Assignment,
    base: &Base,
    seat: &Seat,
    null: &File,
    families: &mut Families,
) -> io::Result<Process> {
    let Assignment { attempt, timeout, program, .. } = assignment;
    // Old C libraries cannot give a child its own directory, and only this thread starts any.
    std::env::set_current_dir(&seat.directory).map_err(|error| at(&seat.directory, &error))?;
    let resolved = program.cwd.as_ref().map(|_| std::env::current_dir()).transpose()?;
    if let Some(umask) = base.umask {
        rustix::process::umask(Mode::from_bits_truncate(umask));
    }
    let directory = resolved.as_deref().unwrap_or(&seat.directory);
    let mut env = Environment::new(base, assignment, seat, directory);

    let ((stdout, stdout_end), (stderr, stderr_end)) =
        (pipe_with(PipeFlags::CLOEXEC)?, pipe_with(PipeFlags::CLOEXEC)?);
    let (started, clock) = (unix_time(), Instant::now());
    let stdio = [null.as_fd(), stdout_end.as_fd(), stderr_end.as_fd()];
    Ok(Process {
        family: families.found(|| command::start(&program.command, &mut env, stdio))?,
        attempt: *attempt,
        pipes: [stdout, stderr],
        started,
        clock,
        timeout: *timeout,
        is_all_background: matches!(&program.command, Command::Shell(line) if line.trim_ascii().ends_with(b"&")),
    })
}

/// How an attempt's processes came to end.
#[derive(Default)]
struct End {
    trouble: Option<Trouble>,
    /// The names of those that outlasted the first for too long.
    leftovers: Option<BTreeSet<String>>,
}

impl Process {
    /// Passes the output on until the last of its processes has ended.
    pub(crate) async fn attend(
        self,
        stop: &mut oneshot::Receiver<Trouble>,
        background_timeout: Duration,
        families: &RefCell<Families>,
        shared: &Shared,
    ) -> Outcome {
        let Process { family, clock, pipes: [stdout, stderr], .. } = self;
        let mut stdout = Capture::new(self.attempt, Stream::Stdout, stdout);
        let mut stderr = Capture::new(self.attempt, Stream::Stderr, stderr);
        let pumps = async {
            tokio::join!(stdout.pump(shared), stderr.pump(shared));
            std::future::pending().await
        };
        let alarm = self.timeout.and_then(|timeout| clock.checked_add(timeout));
        let End { mut trouble, leftovers } = tokio::select! {
            biased;
            end = watch(&family, families, stop, alarm, background_timeout) => end,
            never = pumps => never,
        };
        let leftovers = leftovers.filter(|_| family.exit.get() == Some(Exit::Code(0)));
        let mut warning = leftovers.map(|names| {
            format!(
                "it left {} running, which had to be killed; end the command with `wait`, or raise \
                 background_timeout (now {background_timeout:?})",
                Vec::from_iter(names).join(", ")
            )
        });
        if self.is_all_background {
            trouble = trouble.or(warning.take().map(Trouble::Other));
        }
        let mut outcome = Outcome {
            exit: family.exit.get(),
            trouble,
            warning,
            started: self.started,
            wall: clock.elapsed(),
            cpu: family.cpu.get(),
            max_rss: family.max_rss.get(),
            has_output: stdout.drain(shared) | stderr.drain(shared),
            ..Outcome::default()
        };
        if outcome.trouble.is_none() && outcome.exit.is_some_and(could_be_the_scheduler) {
            outcome.trouble =
                tokio::time::timeout(SIGNAL_DOUBT, stop).await.ok().and_then(Result::ok);
        }
        outcome
    }
}

/// Waits for the family to end, and ends it when it is stopped or its time is up.
async fn watch(
    family: &Family,
    families: &RefCell<Families>,
    stop: &mut oneshot::Receiver<Trouble>,
    deadline: Option<Instant>,
    background_timeout: Duration,
) -> End {
    let mut alarm = deadline;
    let (mut end, began) = (End::default(), Instant::now());
    let mut sample = began + FIRST_SAMPLE;
    let mut termed: Option<Instant> = None;
    loop {
        let is_due = tokio::select! {
            biased;
            cause = &mut *stop, if !stop.is_terminated() => {
                end.trouble.get_or_insert(cause.unwrap_or(Trouble::Killed));
                termed.is_none()
            }
            () = family.changed.notified() => false,
            () = until(Some(alarm.map_or(sample, |alarm| alarm.min(sample)))) => {
                alarm.is_some_and(|alarm| alarm <= Instant::now())
            }
        };
        let (now, has_exited) = (Instant::now(), family.exit.get().is_some());
        // What outlives KILL is stuck in the kernel, or is another user's.
        if family.is_over() || (has_exited && termed.is_some_and(|at| now > at + 2 * KILL_GRACE)) {
            return end;
        }
        if is_due || now >= sample {
            families.borrow_mut().adopt_orphans();
        }
        if is_due && termed.is_some() {
            family.signal(Signal::KILL);
            alarm = Some(now + KILL_PAUSE);
        } else if is_due {
            if !has_exited || deadline.is_some_and(|deadline| deadline <= now) {
                end.trouble.get_or_insert(Trouble::TimedOut);
            } else if end.trouble.is_none() {
                end.leftovers = Some(family.members().into_iter().filter_map(tree::name).collect());
            }
            family.signal(Signal::TERM);
            termed = Some(now);
            alarm = Some(now + KILL_GRACE);
        } else if has_exited && termed.is_none() {
            let wait = match family.exit.get() {
                Some(Exit::Code(0)) => background_timeout,
                _ => background_timeout.min(AFTER_FAILURE),
            };
            alarm = alarm.into_iter().chain(now.checked_add(wait)).min();
        }
        if now >= sample {
            family.sample_memory();
            sample = now + ((now - began) / 4).clamp(FIRST_SAMPLE, RAREST_SAMPLES);
        }
    }
}

fn could_be_the_scheduler(exit: Exit) -> bool {
    let signal = match exit {
        Exit::Signal(signal) => signal,
        Exit::Code(code) => code - 128,
    };
    [libc::SIGTERM, libc::SIGKILL, libc::SIGUSR1, libc::SIGUSR2].contains(&signal)
}
