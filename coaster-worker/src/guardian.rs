//! The worker's small parent. As a subreaper it inherits whatever tasks leave behind, and kills
//! all of it when the worker ends, however it ends.

use std::process::ExitCode;
use std::{fs, io};

use futures_util::future::select_all;
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::signal::unix::{SignalKind, signal};

use crate::protocol::Exit;
use crate::sys;

/// The signals by which schedulers and people announce a pilot's end.
pub(crate) struct EndSignals([tokio::signal::unix::Signal; 5]);

impl EndSignals {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(EndSignals([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
            signal(SignalKind::hangup())?,
            signal(SignalKind::user_defined1())?,
            signal(SignalKind::user_defined2())?,
        ]))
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

pub(crate) async fn guard(worker: Pid) -> io::Result<ExitCode> {
    let mut ending = EndSignals::new()?;
    let mut children = signal(SignalKind::child())?;
    let exit = loop {
        if let Some((_, reaped)) = std::iter::from_fn(sys::reap).find(|(pid, _)| *pid == worker) {
            break reaped.exit;
        }
        tokio::select! {
            () = ending.next() => process::kill_process(worker, Signal::TERM)?,
            _ = children.recv() => {}
        }
    };
    kill_descendants();
    match exit {
        Exit::Code(code) => Ok(ExitCode::from(code as u8)),
        Exit::Signal(number) => Err(io::Error::other(format!("killed by signal {number}"))),
    }
}

/// Each child's death makes its own children ours, until none is left that we may kill.
fn kill_descendants() {
    while process::wait(WaitOptions::NOHANG).is_ok() {
        let killed: Vec<Pid> =
            children().filter(|&pid| process::kill_process(pid, Signal::KILL).is_ok()).collect();
        if killed.is_empty() {
            return;
        }
        for pid in killed {
            let _ = process::kill_process_group(pid, Signal::KILL);
            let _ = process::waitpid(Some(pid), WaitOptions::empty());
        }
    }
}

fn children() -> impl Iterator<Item = Pid> {
    let parent_line = format!("\nPPid:\t{}\n", std::process::id());
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let status = fs::read(entry.path().join("status")).ok()?;
        String::from_utf8_lossy(&status).contains(&parent_line).then_some(pid)
    })
}
