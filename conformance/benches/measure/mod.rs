//! What the benchmarks of speed share.

pub(crate) mod limits;

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use rustix::process::{WaitOptions, wait};

pub(crate) fn spawn_rate(count: u32, slots: u32) -> f64 {
    rate_of(&mut Command::new("/bin/true"), count, slots)
}

/// Spawns a second. With a full path and no other settings, `spawn` is one call to `posix_spawn`.
#[expect(clippy::zombie_processes, reason = "`wait` collects whichever ends first")]
pub(crate) fn rate_of(command: &mut Command, count: u32, slots: u32) -> f64 {
    let start = Instant::now();
    for started in 0..count {
        if started >= slots {
            wait(WaitOptions::empty()).unwrap();
        }
        command.spawn().unwrap();
    }
    while wait(WaitOptions::empty()).is_ok() {}
    f64::from(count) / start.elapsed().as_secs_f64()
}

pub(crate) fn coaster(directory: &Path, words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_coaster-conformance"));
    std::os::unix::process::CommandExt::arg0(&mut command, "coaster")
        .args(words.split(' '))
        .current_dir(directory);
    command
}

/// The seconds that a command takes to succeed.
pub(crate) fn seconds(command: &mut Command) -> f64 {
    let start = Instant::now();
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    start.elapsed().as_secs_f64()
}

/// Of a process and its children that have ended, or zero if it has gone.
pub(crate) fn processor_seconds(pid: impl std::fmt::Display) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let ticks = stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(4);
    ticks.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>()
        / rustix::param::clock_ticks_per_second() as f64
}

/// The arguments, or else `all`. It first runs this program again without the library path that
/// Cargo sets, which slows every start.
pub(crate) fn cases(all: &str) -> Vec<String> {
    if std::env::var_os("LD_LIBRARY_PATH").is_some() {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args(std::env::args_os().skip(1)).env_remove("LD_LIBRARY_PATH");
        panic!("{}", std::os::unix::process::CommandExt::exec(&mut again));
    }
    let given = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    if given.is_empty() { all.split(' ').map(String::from).collect() } else { given }
}
