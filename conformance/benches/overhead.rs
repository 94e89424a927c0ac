//! Whole runs of `/bin/true` beside a bare `posix_spawn` loop, interleaved. See docs/performance.md.
#![allow(clippy::unwrap_used)]

use std::process::Command;
use std::time::Instant;

use rustix::process::{WaitOptions, wait};

const TASKS: u32 = 10_000;
const ROUNDS: usize = 5;

/// With a full path and no other settings, `spawn` is one call to `posix_spawn`.
#[expect(clippy::zombie_processes, reason = "`wait` collects whichever ends first")]
fn spawn_loop(slots: u32) {
    let mut command = Command::new("/bin/true");
    for started in 0..TASKS {
        if started >= slots {
            wait(WaitOptions::empty()).unwrap();
        }
        command.spawn().unwrap();
    }
    while wait(WaitOptions::empty()).is_ok() {}
}

fn coaster(slots: u32) -> impl FnOnce() {
    let scratch = tempfile::tempdir().unwrap();
    std::fs::write(scratch.path().join("tasks"), "/bin/true\n".repeat(TASKS as usize)).unwrap();
    let program = scratch.path().join("coaster");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_coaster-conformance"), &program).unwrap();
    move || {
        let mut command = Command::new(program);
        command.args(["run", "-j", &slots.to_string(), "tasks"]).current_dir(&scratch);
        assert!(command.output().unwrap().status.success());
    }
}

fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

fn main() {
    for slots in [2, 64] {
        let mut rounds = [(); ROUNDS].map(|()| {
            let (bare, ours) = (seconds(|| spawn_loop(slots)), seconds(coaster(slots)));
            (bare / ours, f64::from(TASKS) / bare)
        });
        rounds.sort_by(|a, b| a.0.total_cmp(&b.0));
        let [(low, _), _, (median, rate), _, (high, _)] = rounds;
        println!(
            "{slots:2} slots: {median:.2} of the spawn loop ({low:.2} to {high:.2}), which made {rate:.0}/s"
        );
    }
}
