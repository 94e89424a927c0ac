//! Ends the ranks that an MPI task has left on this node.
//!
//! They are the children of a launcher's daemon or of the scheduler, and a launcher that was killed
//! or cut off cannot end them. So they are found by the mark in their environment.

use std::fs;

use coaster_protocol::KILL_GRACE;
use rustix::process::{Pid, Signal, kill_process};

use crate::mpi::MARK_VARIABLE;
use crate::threads::off_thread;

/// Reading another process's environment can hang with that process's file system.
pub(crate) async fn end(mark: String) {
    let send = |signal| {
        let marks = [mark.clone()];
        off_thread(move || signal_marked(&marks, signal))
    };
    if send(Signal::TERM).await {
        tokio::time::sleep(KILL_GRACE).await;
        send(Signal::KILL).await;
    }
}

/// Returns whether there was any.
pub(crate) fn signal_marked(marks: &[String], signal: Signal) -> bool {
    let entries = Vec::from_iter(marks.iter().map(|mark| format!("{MARK_VARIABLE}={mark}")));
    let is_mark = |variable: &[u8]| entries.iter().any(|entry| entry.as_bytes() == variable);
    let marked = fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|process| {
        let pid = Pid::from_raw(process.file_name().to_str()?.parse().ok()?)?;
        let variables = fs::read(process.path().join("environ")).ok()?;
        variables.split(|&byte| byte == 0).any(is_mark).then_some(pid)
    });
    marked.filter(|&pid| kill_process(pid, signal).is_ok()).count() > 0
}
