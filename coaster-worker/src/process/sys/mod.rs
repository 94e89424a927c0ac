//! The workspace's only `unsafe` code: system calls that no safe library offers as we need them.
#![allow(unsafe_code)]

mod spawn;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

use coaster_protocol::Exit;
use rustix::process::Pid;
pub(crate) use spawn::{Birth, Failure, Plan, Spawner, Strings, is_shortage};

pub(crate) struct Reaped {
    pub(crate) exit: Exit,
    pub(crate) cpu: Duration,
    pub(crate) max_rss: u64,
}

/// A file that can be read once a child has ended, in fewer system calls than a handler. It must be
/// made before any thread, so that all have the signal blocked.
pub(crate) fn child_signals() -> io::Result<OwnedFd> {
    // SAFETY: the set is initialised before use, and nothing else owns the new file.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        libc::sigaddset(&mut set, libc::SIGCHLD);
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
        // Were it ignored, as it may be by inheritance, children would vanish with their exit codes.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        match libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
            -1 => Err(io::Error::last_os_error()),
            file => Ok(OwnedFd::from_raw_fd(file)),
        }
    }
}

/// A child that has ended, which is left to be collected.
pub(crate) fn next_ended() -> Option<Pid> {
    // SAFETY: siginfo_t is plain integers, and its pid stays zero if no child has ended.
    Pid::from_raw(unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
        info.si_pid()
    })
}

/// Collects this child or any, if it has ended.
pub(crate) fn reap(child: Option<Pid>) -> Option<(Pid, Reaped)> {
    let (child, mut status) = (child.map_or(-1, |pid| pid.as_raw_nonzero().get()), 0);
    // SAFETY: rusage is plain integers, and both pointers are to live locals.
    let (pid, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::wait4(child, &mut status, libc::WNOHANG, &mut usage), usage)
    };
    let pid = Pid::from_raw(pid.max(0))?;
    let exit = if libc::WIFSIGNALED(status) {
        Exit::Signal(libc::WTERMSIG(status))
    } else {
        Exit::Code(libc::WEXITSTATUS(status))
    };
    let time = |t: libc::timeval| Duration::new(t.tv_sec as u64, t.tv_usec as u32 * 1000);
    let cpu = time(usage.ru_utime) + time(usage.ru_stime);
    Some((pid, Reaped { exit, cpu, max_rss: usage.ru_maxrss as u64 * 1024 }))
}

/// Makes the kernel send KILL to the file's owner when it can be read or written, or loses its peer.
pub(crate) fn kill_owner_on_news(file: BorrowedFd) -> io::Result<()> {
    const F_SETSIG: libc::c_int = 10;
    // SAFETY: these commands take integers, and the file is open.
    let has_failed = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGKILL) < 0
            || libc::fcntl(file.as_raw_fd(), libc::F_SETFL, libc::O_ASYNC) < 0
    };
    if has_failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn set_owning_group(file: BorrowedFd, group: Pid) {
    // SAFETY: the command takes an integer, and the file is open.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETOWN, -group.as_raw_nonzero().get()) };
}

pub(crate) fn online_cores() -> u32 {
    // SAFETY: sysconf takes no pointers.
    u32::try_from(unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }).unwrap_or(1)
}

/// Or each thread would reserve 64 MB of addresses, which some schedulers count as memory.
pub(crate) fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes integers.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}

/// Splits the process in two, and gives the parent the child's id. For the start of `main` only.
pub(crate) fn split() -> io::Result<Option<Pid>> {
    // SAFETY: no other thread has been started yet, so the child inherits no lock that is held.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        child => Ok(Pid::from_raw(child)),
    }
}
