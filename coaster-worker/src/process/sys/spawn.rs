//! Starting a process with a directory, a umask, limits and cores of its own.
//!
//! `posix_spawn` can give a child none of these, so its parent would have to take them on, and only
//! one thread could start tasks. `std::process::Command` would `fork`, which copies our page tables.
//! So this does what `posix_spawn` does inside: the child borrows our memory until its `exec`, and
//! the calling thread sleeps meanwhile. The child must therefore neither allocate nor lock.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};

use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::{self, Pid, Resource, Rlimit};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::thread::{CpuSet, sched_setaffinity};

/// What other threads can know of a start, and do about it, while it is under way.
#[derive(Default)]
pub(crate) struct Birth {
    /// The kernel writes it before the child can run.
    pid: AtomicI32,
    is_called_off: AtomicBool,
}

impl Birth {
    pub(crate) fn pid(&self) -> Option<Pid> {
        Pid::from_raw(self.pid.load(SeqCst))
    }

    /// If there is no pid after this, no program will be run.
    pub(crate) fn call_off(&self) {
        self.is_called_off.store(true, SeqCst);
    }
}

/// A process to be. It gets a new group, with every signal at its default and none blocked.
pub(crate) struct Plan<'a> {
    pub(crate) birth: &'a Birth,
    pub(crate) directory: &'a CStr,
    pub(crate) umask: Mode,
    pub(crate) file_locks: Rlimit,
    pub(crate) cpus: Option<&'a CpuSet>,
    pub(crate) stdio: [BorrowedFd<'a>; 3],
    /// Its group becomes the owner of these, which gets their signals.
    pub(crate) owned: &'a [OwnedFd],
}

pub(crate) enum Failure {
    Directory(io::Error),
    Cores(io::Error),
    Other(io::Error),
}

/// A list of strings as `execve` takes it.
pub(crate) struct Strings<'a>(Vec<*const c_char>, PhantomData<&'a CStr>);

impl<'a> Strings<'a> {
    pub(crate) fn new(strings: impl Iterator<Item = &'a CStr>) -> Strings<'a> {
        let mut pointers = Vec::with_capacity(strings.size_hint().1.unwrap_or(0) + 1);
        pointers.extend(strings.map(CStr::as_ptr).chain([std::ptr::null()]));
        Strings(pointers, PhantomData)
    }
}

/// The right of one thread to start processes.
pub(crate) struct Spawner {
    /// Those that this process catches or ignores.
    changed_signals: Vec<c_int>,
    _stays_on_its_thread: PhantomData<*const ()>,
}

struct Child<'a> {
    plan: &'a Plan<'a>,
    programs: &'a [(&'a CStr, Strings<'a>)],
    env: &'a Strings<'a>,
    changed_signals: &'a [c_int],
    failure: Option<Failure>,
}

/// The kernel's `struct sigaction`. Its first word is the handler, and all zeros mean the default.
type Disposition = [usize; 4];

impl Spawner {
    /// Blocks all signals on this thread, since a handler must never run in a child.
    pub(crate) fn new() -> Spawner {
        set_signal_mask(u64::MAX);
        let is_changed = |&signal: &c_int| {
            let mut old = Disposition::default();
            // SAFETY: the kernel writes one disposition. The C library would hide two signals of its own.
            unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, 0_usize, &mut old, 8_usize) };
            old[0] != libc::SIG_DFL
        };
        let changed_signals = (1..=64).filter(is_changed).collect();
        Spawner { changed_signals, _stays_on_its_thread: PhantomData }
    }

    /// Runs the first of the `programs` that the kernel takes. A child that fails has exited, and is
    /// left to be collected like any other.
    pub(crate) fn spawn(
        &self,
        plan: &Plan,
        programs: &[(&CStr, Strings)],
        env: &Strings,
    ) -> Result<(), Failure> {
        let changed_signals = &self.changed_signals;
        let mut child = Child { plan, programs, env, changed_signals, failure: None };
        let mut stack = [MaybeUninit::<u128>::uninit(); 2048];
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PARENT_SETTID | libc::SIGCHLD;
        // SAFETY: this thread sleeps until the child has left our memory, so the child has the stack,
        // `child` and this thread's `errno` to itself. No signal reaches it while it has our handlers.
        let pid = unsafe {
            let top = stack.as_mut_ptr_range().end.cast();
            libc::clone(begin, top, flags, (&raw mut child).cast(), plan.birth.pid.as_ptr())
        };
        if pid < 0 {
            return Err(Failure::Other(io::Error::last_os_error()));
        }
        child.failure.map_or(Ok(()), Err)
    }
}

extern "C" fn begin(child: *mut c_void) -> c_int {
    // SAFETY: it is the `Child` that `spawn` passed.
    let child = unsafe { &mut *child.cast::<Child>() };
    child.failure = Some(child.settle_in().err().unwrap_or_else(|| child.exec()));
    127
}

impl Child<'_> {
    fn settle_in(&self) -> Result<(), Failure> {
        let Plan { birth, directory, umask, file_locks, cpus, stdio, owned } = *self.plan;
        let other = |error: Errno| Failure::Other(error.into());
        process::setrlimit(Resource::Locks, file_locks).map_err(other)?;
        process::setpgid(None, None).map_err(other)?;
        process::chdir(directory).map_err(|error| Failure::Directory(error.into()))?;
        if birth.is_called_off.load(SeqCst) {
            return Err(other(Errno::CANCELED));
        }
        for file in owned {
            super::set_owning_group(file.as_fd(), process::getpid());
        }
        process::umask(umask);
        if let Some(cpus) = cpus {
            sched_setaffinity(None, cpus).map_err(|error| Failure::Cores(error.into()))?;
        }
        let [stdin, stdout, stderr] = stdio;
        dup2_stdin(stdin).and(dup2_stdout(stdout)).and(dup2_stderr(stderr)).map_err(other)?;
        for &signal in self.changed_signals {
            let default = Disposition::default();
            // SAFETY: the kernel reads one disposition.
            unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &default, 0_usize, 8_usize) };
        }
        set_signal_mask(0);
        Ok(())
    }

    /// Returns only if it fails.
    fn exec(&self) -> Failure {
        for (path, argv) in self.programs {
            // SAFETY: the strings are alive, and both lists end in null.
            unsafe { libc::execve(path.as_ptr(), argv.0.as_ptr(), self.env.0.as_ptr()) };
            if is_shortage(&io::Error::last_os_error()) {
                break;
            }
        }
        Failure::Other(io::Error::last_os_error())
    }
}

fn set_signal_mask(mask: u64) {
    // SAFETY: the kernel reads eight bytes.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &mask, 0_usize, 8_usize) };
}

/// Whether a start failed for want of processes, files or memory, which may pass.
pub(crate) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}
