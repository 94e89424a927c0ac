//! All of one start that may block, or that a fat node needs done on several cores. It runs on one of
//! the [spawners](super::spawners), and changes nothing in the worker's own process.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::Assignment;
use coaster_protocol::access::at;
use rustix::fs::Mode;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Rlimit;
use rustix::thread::CpuSet;
use tokio::time::Instant;

use super::lifeline::Lifeline;
use super::streams::{Redirections, Sink};
use super::sys::{Birth, Failure, Plan, Spawner};
use super::{command, leash};
use crate::clock::unix_time;
use crate::environment::{Base, Environment, Seat};
use crate::mpi::WorldFiles;

/// What is to run, and where.
pub(crate) struct Order {
    pub(crate) assignment: Assignment,
    pub(crate) base: Arc<Base>,
    pub(crate) seat: Seat,
}

/// One try at an order.
pub(super) struct Launch {
    pub(super) order: Arc<Order>,
    pub(super) birth: Arc<Birth>,
    pub(super) mark: Rlimit,
    pub(super) files: Option<Arc<Redirections>>,
    pub(super) null: Arc<File>,
    /// The stdin of a shepherd or an interpreter.
    pub(super) socket: Option<OwnedFd>,
    pub(super) cpus: Option<Box<CpuSet>>,
    pub(super) lifeline: Option<Arc<Lifeline>>,
}

pub(super) struct Launched {
    /// Our ends, for stdout and stderr.
    pub(super) pipes: [Option<OwnedFd>; 2],
    pub(super) started: Duration,
    pub(super) clock: Instant,
    pub(super) world: Option<Box<WorldFiles>>,
}

impl Launch {
    pub(super) fn run(self, spawner: &Spawner) -> io::Result<Launched> {
        let Order { assignment, base, seat } = &*self.order;
        let in_directory = |error| at(&seat.directory, &error);
        let resolved = assignment.program.cwd.as_ref().map(|_| seat.directory.canonicalize());
        let resolved: Option<PathBuf> = resolved.transpose().map_err(in_directory)?;
        let directory = resolved.as_deref().unwrap_or(&seat.directory);
        let world = assignment.world().map(|world| base.write_world(world, assignment.attempt));
        let world = world.transpose()?;
        let mut env = Environment::new(base, assignment, seat, directory, world.as_ref());

        let captured = Redirections::default();
        let files = self.files.as_deref().unwrap_or(&captured);
        let ((stdout, stdout_end), (stderr, stderr_end)) =
            (pipe_for(&files.stdout)?, pipe_for(&files.stderr)?);
        let ends = [end_of(&files.stdout, &stdout_end), end_of(&files.stderr, &stderr_end)];
        let [Some(out), Some(err)] = [ends[0].or(ends[1]), ends[1].or(ends[0])] else {
            return Err(io::Error::other("its stdout and its stderr only name each other"));
        };
        let stdin = files.stdin.as_ref().unwrap_or(&self.null).as_fd();
        let plan = Plan {
            birth: &self.birth,
            directory: &CString::new(directory.as_os_str().as_bytes())?,
            umask: Mode::from_bits_truncate(base.umask),
            file_locks: self.mark,
            cpus: self.cpus.as_deref(),
            stdio: [self.socket.as_ref().map_or(stdin, AsFd::as_fd), out, err],
            owned: self.lifeline.as_ref().map_or(&[], |lifeline| lifeline.ends()),
        };
        let shepherd = assignment.program.bundle.as_ref().map(|_| leash::command());
        let command = shepherd.as_ref().unwrap_or(&assignment.program.command);
        let (started, clock) = (unix_time(), Instant::now());
        command::start(spawner, command, &mut env, &plan).map_err(|failure| match failure {
            Failure::Directory(error) => in_directory(error),
            Failure::Cores(error) => {
                io::Error::other(format!("cannot pin it to its cores: {error}"))
            }
            Failure::Other(error) => error,
        })?;
        Ok(Launched { pipes: [stdout, stderr], started, clock, world: world.map(Box::new) })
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
