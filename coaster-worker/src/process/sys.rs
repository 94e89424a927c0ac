//! The workspace's only `unsafe` code.
//!
//! `std::process::Command` falls back to `fork` on the old C libraries that clusters run, copies
//! the whole environment for each start, and hides the resource use that `wait4` reports.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use coaster_protocol::Exit;
use rustix::process::Pid;

/// Starts `path` in a new process group, with every signal at its default and none blocked.
pub(crate) fn spawn<'a>(
    path: &CStr,
    argv: impl Iterator<Item = &'a CStr>,
    env: impl Iterator<Item = &'a CStr>,
    stdio: [BorrowedFd; 3],
) -> io::Result<Pid> {
    let (argv, env) = (null_terminated(argv), null_terminated(env));
    let mut actions = MaybeUninit::uninit();
    let mut attributes = MaybeUninit::uninit();
    let mut signals = MaybeUninit::<libc::sigset_t>::zeroed();
    let flags = libc::POSIX_SPAWN_SETPGROUP
        | libc::POSIX_SPAWN_SETSIGDEF
        | libc::POSIX_SPAWN_SETSIGMASK
        | libc::POSIX_SPAWN_USEVFORK as libc::c_int;
    let mut pid = 0;
    // SAFETY: both structures are initialised before use, stay in place and are destroyed once.
    // Every bit pattern is a valid signal set. The strings outlive the call, both arrays end in
    // null, and posix_spawn writes through neither.
    let error = unsafe {
        libc::posix_spawn_file_actions_init(actions.as_mut_ptr());
        libc::posix_spawnattr_init(attributes.as_mut_ptr());
        libc::posix_spawnattr_setflags(attributes.as_mut_ptr(), flags as libc::c_short);
        libc::posix_spawnattr_setsigmask(attributes.as_mut_ptr(), signals.as_ptr());
        // sigfillset leaves out two signals of glibc's own, which the task would find ignored.
        signals.as_mut_ptr().write_bytes(0xff, 1);
        libc::posix_spawnattr_setsigdefault(attributes.as_mut_ptr(), signals.as_ptr());
        let mut error = 0;
        for (target, source) in (0..).zip(stdio) {
            if error == 0 {
                let source = source.as_raw_fd();
                error =
                    libc::posix_spawn_file_actions_adddup2(actions.as_mut_ptr(), source, target);
            }
        }
        if error == 0 {
            let (actions, attributes) = (actions.as_ptr(), attributes.as_ptr());
            let (argv, env) = (argv.as_ptr(), env.as_ptr());
            error = libc::posix_spawn(&mut pid, path.as_ptr(), actions, attributes, argv, env);
        }
        libc::posix_spawnattr_destroy(attributes.as_mut_ptr());
        libc::posix_spawn_file_actions_destroy(actions.as_mut_ptr());
        error
    };
    Pid::from_raw(pid).filter(|_| error == 0).ok_or_else(|| io::Error::from_raw_os_error(error))
}

fn null_terminated<'a>(strings: impl Iterator<Item = &'a CStr>) -> Vec<*mut c_char> {
    strings.map(|string| string.as_ptr().cast_mut()).chain([std::ptr::null_mut()]).collect()
}

pub(crate) struct Reaped {
    pub(crate) exit: Exit,
    pub(crate) cpu: Duration,
    pub(crate) max_rss: u64,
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

pub(crate) fn set_owning_group(file: BorrowedFd, group: Pid) {
    // SAFETY: the command takes an integer, and the file is open.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETOWN, -group.as_raw_nonzero().get()) };
}

pub(crate) fn online_cores() -> u32 {
    // SAFETY: sysconf takes no pointers.
    u32::try_from(unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }).unwrap_or(1)
}

/// Splits the process in two, and gives the parent the child's id. For the start of `main` only.
pub(crate) fn split() -> io::Result<Option<Pid>> {
    // SAFETY: no other thread has been started yet, so the child inherits no lock that is held.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        child => Ok(Pid::from_raw(child)),
    }
}
