//! One attempt at one task: its start, its output, its timeout and its end.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::OFlags;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::net::unix::pipe::Receiver;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};

use crate::access::at;
use crate::command;
use crate::environment::{Base, Environment};
use crate::options::unix_time;
use crate::outbox::Outbox;
use crate::protocol::{
    Assignment, AttemptId, Chunk, Exit, KILL_GRACE, Outcome, Report, Stream, Trouble,
};
use crate::sys::Reaped;

const CHUNK_SIZE: usize = 64 << 10;

/// How long a little output waits for more, so that a chatty task does not make a row per line.
const OUTPUT_DELAY: Duration = Duration::from_secs(2);

/// A task's pipes are watched only after this long. Most that end sooner fit their output into them,
/// and cost several system calls and wake-ups less.
const UNWATCHED: Duration = Duration::from_millis(8);
/// A scheduler signals a whole job at once, and a task may die before the worker hears of it.
const SIGNAL_DOUBT: Duration = Duration::from_millis(500);

pub(crate) struct Process {
    pub(crate) pid: Pid,
    attempt: AttemptId,
    pipes: [OwnedFd; 2],
    started: Duration,
    clock: Instant,
    timeout: Option<Duration>,
}

/// `gpus` is the task's `CUDA_VISIBLE_DEVICES`, on a node where GPUs are shared out.
pub(crate) fn start(
    assignment: &Assignment,
    base: &Base,
    directory: &Path,
    gpus: Option<String>,
    null: &File,
) -> io::Result<Process> {
    let Assignment { attempt, size, timeout, program } = assignment;
    // Old C libraries cannot give a child its own directory, and only this thread starts any.
    std::env::set_current_dir(directory).map_err(|error| at(directory, &error))?;
    let resolved = program.cwd.as_ref().map(|_| std::env::current_dir()).transpose()?;
    let directory = resolved.as_deref().unwrap_or(directory);

    let mut env = Environment::new(base);
    env.set(b"PWD", directory.as_os_str().as_bytes());
    if env.get(b"OMP_NUM_THREADS").is_none() {
        env.set(b"OMP_NUM_THREADS", size.cores.to_string());
    }
    if let Some(gpus) = gpus {
        env.set(b"CUDA_VISIBLE_DEVICES", gpus);
    }
    program.env.iter().for_each(|(name, value)| env.set(name, value));
    env.set(b"COASTER_TASK_ID", attempt.task.to_string());
    env.set(b"COASTER_ATTEMPT", attempt.number.to_string());
    env.set(b"COASTER_CORES", size.cores.to_string());

    let ((stdout, stdout_end), (stderr, stderr_end)) =
        (pipe_with(PipeFlags::CLOEXEC)?, pipe_with(PipeFlags::CLOEXEC)?);
    let (started, clock) = (unix_time(), Instant::now());
    let stdio = [null.as_fd(), stdout_end.as_fd(), stderr_end.as_fd()];
    let pid = command::start(&program.command, &mut env, stdio)?;
    let pipes = [stdout, stderr];
    Ok(Process { pid, attempt: *attempt, pipes, started, clock, timeout: *timeout })
}

impl Process {
    /// Passes the output on until the process ends, whoever still holds its pipes.
    pub(crate) async fn attend(
        self,
        mut reaped: oneshot::Receiver<Reaped>,
        mut stop: oneshot::Receiver<Trouble>,
        outbox: &Outbox,
    ) -> Outcome {
        let [stdout, stderr] = self.pipes;
        let mut stdout = Capture::new(self.attempt, Stream::Stdout, stdout);
        let mut stderr = Capture::new(self.attempt, Stream::Stderr, stderr);
        let mut trouble = None;
        let mut alarm = self.timeout.and_then(|timeout| self.clock.checked_add(timeout));
        let reaped = {
            let pumps = async {
                tokio::join!(stdout.pump(outbox), stderr.pump(outbox));
                std::future::pending::<()>().await;
            };
            tokio::pin!(pumps);
            loop {
                let cause = tokio::select! {
                    biased;
                    reaped = &mut reaped => break reaped.ok(),
                    cause = &mut stop, if !stop.is_terminated() => cause.unwrap_or(Trouble::Killed),
                    () = until(alarm) => Trouble::TimedOut,
                    () = &mut pumps => continue,
                };
                let is_first = trouble.is_none();
                trouble.get_or_insert(cause);
                alarm = is_first.then(|| Instant::now() + KILL_GRACE);
                let _ = kill_process_group(
                    self.pid,
                    if is_first { Signal::TERM } else { Signal::KILL },
                );
            }
        };
        let wall = self.clock.elapsed();
        stdout.drain(outbox);
        stderr.drain(outbox);
        let has_output = stdout.pending.position + stderr.pending.position > 0;
        let mut outcome =
            Outcome { trouble, started: self.started, wall, has_output, ..Outcome::default() };
        if let Some(Reaped { exit, cpu, max_rss }) = reaped {
            outcome = Outcome { exit: Some(exit), cpu, max_rss, ..outcome };
        }
        if outcome.trouble.is_none() && outcome.exit.is_some_and(could_be_the_scheduler) {
            outcome.trouble =
                tokio::time::timeout(SIGNAL_DOUBT, stop).await.ok().and_then(Result::ok);
        }
        outcome
    }
}

fn could_be_the_scheduler(exit: Exit) -> bool {
    let signal = match exit {
        Exit::Signal(signal) => signal,
        Exit::Code(code) => code - 128,
    };
    [libc::SIGTERM, libc::SIGKILL, libc::SIGUSR1, libc::SIGUSR2].contains(&signal)
}

/// Waits for ever if there is no such time.
pub(crate) async fn until(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}

struct Capture {
    attempt: AttemptId,
    stream: Stream,
    unwatched: Option<OwnedFd>,
    watched: Option<Receiver>,
    pending: Pending,
}

#[derive(Default)]
struct Pending {
    position: u64,
    bytes: Vec<u8>,
}

impl Capture {
    fn new(attempt: AttemptId, stream: Stream, pipe: OwnedFd) -> Capture {
        Capture {
            attempt,
            stream,
            unwatched: Some(pipe),
            watched: None,
            pending: Pending::default(),
        }
    }

    async fn pump(&mut self, outbox: &Outbox) {
        sleep(UNWATCHED).await;
        // If this fails the pipe closes, and the task fails at its next write.
        self.watched = self.unwatched.take().and_then(|pipe| {
            rustix::fs::fcntl_setfl(&pipe, OFlags::NONBLOCK).ok()?;
            Receiver::from_owned_fd_unchecked(pipe).ok()
        });
        let Some(pipe) = &self.watched else { return };
        let mut due = None;
        loop {
            outbox.room().await;
            let is_due = tokio::select! {
                Ok(()) = pipe.readable() => match pipe.try_io(|| self.pending.read(pipe)) {
                    Ok(1..) => self.pending.bytes.len() >= CHUNK_SIZE,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                    _ => return,
                },
                () = until(due) => true,
            };
            if is_due {
                self.pending.flush(self.attempt, self.stream, outbox);
                due = None;
            } else {
                due.get_or_insert_with(|| Instant::now() + OUTPUT_DELAY);
            }
        }
    }

    /// Takes what the pipe holds now, and nothing that a leftover child adds.
    fn drain(&mut self, outbox: &Outbox) {
        let pipe =
            self.unwatched.as_ref().map(AsFd::as_fd).or(self.watched.as_ref().map(AsFd::as_fd));
        let mut left =
            pipe.and_then(|pipe| rustix::io::ioctl_fionread(pipe).ok()).unwrap_or(0) as usize;
        while left > 0
            && let Some(Ok(count @ 1..)) = pipe.map(|pipe| self.pending.read(pipe))
        {
            left = left.saturating_sub(count);
        }
        self.pending.flush(self.attempt, self.stream, outbox);
    }
}

impl Pending {
    fn read(&mut self, pipe: impl AsFd) -> io::Result<usize> {
        // Most tasks print little, and a chatty one soon earns a large buffer.
        let wanted = (self.position as usize + self.bytes.len()).clamp(512, CHUNK_SIZE);
        self.bytes.reserve(wanted);
        Ok(rustix::io::read(pipe, rustix::buffer::spare_capacity(&mut self.bytes))?)
    }

    fn flush(&mut self, attempt: AttemptId, stream: Stream, outbox: &Outbox) {
        if !self.bytes.is_empty() {
            let (position, bytes) = (self.position, std::mem::take(&mut self.bytes));
            self.position += bytes.len() as u64;
            outbox.report(Report::Output(Chunk { attempt, stream, position, bytes: bytes.into() }));
        }
    }
}
