//! The worker's small parent. As a subreaper it inherits the tasks' processes when the worker
//! ends, however it ends, and kills them all.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use coaster_protocol::Exit;
use futures_util::future::select_all;
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::signal::unix::{SignalKind, signal};

use super::{sys, tree};

/// The signals by which schedulers and people announce a pilot's end.
const END_SIGNALS: [i32; 5] =
    [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2];

/// Is set by their very handler, and so before the runtime hears of them.
pub(crate) fn end_flag() -> io::Result<Arc<AtomicBool>> {
    let flag = Arc::default();
    for number in END_SIGNALS {
        signal_hook::flag::register(number, Arc::clone(&flag))?;
    }
    Ok(flag)
}

pub(crate) struct EndSignals(Vec<tokio::signal::unix::Signal>);

impl EndSignals {
    pub(crate) fn new() -> io::Result<Self> {
        let signals = END_SIGNALS.into_iter().map(|number| signal(SignalKind::from_raw(number)));
        signals.collect::<io::Result<_>>().map(EndSignals)
    }

    pub(crate) async fn next(&mut self) {
        select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}

/// Makes this process the guardian, and returns its child. In the child, it returns nothing.
pub(crate) fn split_off(detach: bool) -> io::Result<Option<Pid>> {
    if detach {
        process::setsid()?;
    }
    process::set_child_subreaper(Some(process::getpid()))?;
    let worker = sys::split()?;
    if worker.is_none() {
        // Its own group, so that one KILL to a group cannot take both processes.
        process::setpgid(None, None)?;
        process::set_parent_process_death_signal(Some(Signal::TERM))?;
    }
    Ok(worker)
}

/// Returns the worker's exit code.
pub(crate) async fn guard(worker: Pid) -> io::Result<u8> {
    let mut ending = EndSignals::new()?;
    let mut children = signal(SignalKind::child())?;
    let exit = loop {
        let mut ended = std::iter::from_fn(|| sys::reap(None));
        if let Some((_, reaped)) = ended.find(|(pid, _)| *pid == worker) {
            break reaped.exit;
        }
        tokio::select! {
            () = ending.next() => process::kill_process(worker, Signal::TERM)?,
            _ = children.recv() => {}
        }
    };
    kill_descendants();
    match exit {
        Exit::Code(code) => Ok(code as u8),
        Exit::Signal(number) => Err(io::Error::other(format!("killed by signal {number}"))),
    }
}

/// Each child's death makes its own children ours, until none is left that we may kill.
fn kill_descendants() {
    while process::wait(WaitOptions::NOHANG).is_ok() {
        let mut killed = tree::children(process::getpid());
        killed.retain(|&pid| process::kill_process(pid, Signal::KILL).is_ok());
        if killed.is_empty() {
            return;
        }
        for pid in killed {
            let _ = process::kill_process_group(pid, Signal::KILL);
            let _ = process::waitpid(Some(pid), WaitOptions::empty());
        }
    }
}
