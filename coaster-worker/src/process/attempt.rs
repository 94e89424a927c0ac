//! One attempt at one task, once it has started: its timeout and its end.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use coaster_protocol::{Exit, KILL_GRACE, Killer, Outcome, Trouble};
use rustix::process::Signal;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::capture::Capture;
use super::family::{Families, Family};
use super::leash::Leash;
use super::memory::{Guard, Meter};
use super::tree;
use crate::clock::until;
use crate::mpi::WorldFiles;
use crate::pinning::Pin;
use crate::shared::Shared;

/// A scheduler signals a whole job at once, and a task may die before the worker hears of it.
const SIGNAL_DOUBT: Duration = Duration::from_millis(500);

/// Long enough for a failed task's `tee` to write why.
const AFTER_FAILURE: Duration = Duration::from_secs(2);

/// KILL is repeated, since a process may start another between our look and our signal.
const KILL_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Process {
    pub(super) family: Rc<Family>,
    /// Of stdout and stderr.
    pub(super) captures: [Capture; 2],
    pub(super) started: Duration,
    pub(super) clock: Instant,
    pub(super) timeout: Option<Duration>,
    pub(super) meter: Meter,
    /// The line ends in `&`, so what it leaves running is its work.
    pub(super) is_all_background: bool,
    /// About the node, and not about this task.
    pub(super) warning: Option<String>,
    pub(super) leash: Option<Box<Leash>>,
    /// Given back when it has ended.
    pub(super) held: (Option<Pin>, Option<Box<WorldFiles>>),
}

/// How an attempt's processes came to end.
#[derive(Default)]
pub(super) struct End {
    trouble: Option<Trouble>,
    /// The names of those that outlasted the first for too long.
    leftovers: Option<BTreeSet<String>>,
}

impl Process {
    /// Passes the output on until the last of its processes has ended.
    pub(crate) async fn attend(
        mut self,
        stop: &mut oneshot::Receiver<Trouble>,
        background_timeout: Duration,
        families: &RefCell<Families>,
        guard: &Guard,
        shared: &Shared,
    ) -> Outcome {
        let end = match self.end_at_first_sight(stop) {
            Some(end) => end,
            // Boxed, so that a task that is over at first sight carries none of this.
            None => Box::pin(self.follow(stop, background_timeout, families, shared)).await,
        };
        self.conclude(end, stop, background_timeout, guard, shared).await
    }

    pub(super) fn end_at_first_sight(&self, stop: &mut oneshot::Receiver<Trouble>) -> Option<End> {
        self.family.is_over().then(|| {
            let out_of_memory = self.family.out_of_memory.take().map(Trouble::OutOfMemory);
            End { trouble: stop.try_recv().ok().or(out_of_memory), leftovers: None }
        })
    }

    pub(super) async fn follow(
        &mut self,
        stop: &mut oneshot::Receiver<Trouble>,
        background_timeout: Duration,
        families: &RefCell<Families>,
        shared: &Shared,
    ) -> End {
        let alarm = self.timeout.and_then(|timeout| self.clock.checked_add(timeout));
        let Process { family, meter, captures: [stdout, stderr], .. } = self;
        let pumps = async {
            let last_output = &family.last_output;
            tokio::join!(stdout.pump(shared, last_output), stderr.pump(shared, last_output));
            std::future::pending().await
        };
        tokio::select! {
            biased;
            end = watch(family, meter, families, stop, alarm, background_timeout) => end,
            never = pumps => never,
        }
    }

    pub(super) async fn conclude(
        &mut self,
        End { mut trouble, leftovers }: End,
        stop: &mut oneshot::Receiver<Trouble>,
        background_timeout: Duration,
        guard: &Guard,
        shared: &Shared,
    ) -> Outcome {
        let Process {
            ref family,
            clock,
            ref meter,
            captures: [ref mut stdout, ref mut stderr],
            ..
        } = *self;
        // A job may answer the end of its time by asking for another go.
        if matches!(trouble, None | Some(Trouble::TimedOut)) {
            trouble = self.leash.take().and_then(|leash| leash.last_word()).or(trouble);
        }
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
        if trouble.is_none()
            && family.exit.get().is_some_and(is_kill)
            && guard.blames_the_kernel(clock)
        {
            trouble = Some(Trouble::OutOfMemory(Killer::System));
        }
        if !matches!(trouble, Some(Trouble::OutOfMemory(_))) {
            warning =
                warning.or_else(|| meter.warning(family.max_rss.get())).or(self.warning.take());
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
            let stopped = Box::pin(tokio::time::timeout(SIGNAL_DOUBT, stop));
            outcome.trouble = stopped.await.ok().and_then(Result::ok);
        }
        outcome
    }
}

/// Waits for the family to end, and ends it when it is stopped, or beyond its time or memory.
async fn watch(
    family: &Family,
    meter: &mut Meter,
    families: &RefCell<Families>,
    stop: &mut oneshot::Receiver<Trouble>,
    deadline: Option<Instant>,
    background_timeout: Duration,
) -> End {
    let mut alarm = deadline;
    let mut end = End::default();
    let mut termed: Option<Instant> = None;
    loop {
        let sample = meter.next_sample;
        let mut is_due = tokio::select! {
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
        let is_sampled = now >= sample && !family.is_over();
        if is_due || is_sampled {
            families.borrow_mut().adopt_orphans();
        }
        let beyond_limit = if is_sampled { meter.sample(family) } else { None };
        if let Some(killer) = family.out_of_memory.take().or(beyond_limit) {
            end.trouble.get_or_insert(Trouble::OutOfMemory(killer));
            // It would go on growing while it had time for TERM.
            termed.get_or_insert(now);
            is_due = true;
        }
        // What outlives KILL is stuck in the kernel, or is another user's.
        if family.is_over() || (has_exited && termed.is_some_and(|at| now > at + 2 * KILL_GRACE)) {
            return end;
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
    }
}

/// The signal that ended the process, or by a shell's code its child.
fn signal_of(exit: Exit) -> i32 {
    match exit {
        Exit::Signal(signal) => signal,
        Exit::Code(code) => code - 128,
    }
}

fn is_kill(exit: Exit) -> bool {
    signal_of(exit) == libc::SIGKILL
}

fn could_be_the_scheduler(exit: Exit) -> bool {
    [libc::SIGINT, libc::SIGTERM, libc::SIGKILL, libc::SIGUSR1, libc::SIGUSR2]
        .contains(&signal_of(exit))
}
