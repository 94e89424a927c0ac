//! What the benchmarks of speed share.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use rustix::process::{WaitOptions, wait};

/// Spawns a second. With a full path and no other settings, `spawn` is one call to `posix_spawn`.
#[expect(clippy::zombie_processes, reason = "`wait` collects whichever ends first")]
pub(crate) fn spawn_rate(count: u32, slots: u32) -> f64 {
    let (mut command, start) = (Command::new("/bin/true"), Instant::now());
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

/// The median, and the range.
pub(crate) fn spread(values: impl IntoIterator<Item = f64>, digits: usize) -> String {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    format!(
        "{:.digits$} ({:.digits$} to {:.digits$})",
        values[values.len() / 2],
        values[0],
        values[values.len() - 1]
    )
}

/// Runs this program again without the library path that Cargo sets, which slows every start.
pub(crate) fn leave_cargo() {
    if std::env::var_os("LD_LIBRARY_PATH").is_some() {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args(std::env::args_os().skip(1)).env_remove("LD_LIBRARY_PATH");
        panic!("{}", std::os::unix::process::CommandExt::exec(&mut again));
    }
}
