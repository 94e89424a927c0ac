//! The worker's two processes: the guardian, and below it the one that serves the core.

use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use coaster_protocol::{EXIT_MARKER, shepherd};
use rustix::process::Signal;

use crate::log::log;
use crate::process::{guardian, ranks, share_one_heap};
use crate::{Options, driver, mpi};

/// The whole of `coaster-worker`.
pub fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|word| word == shepherd::SUBCOMMAND) {
        log("a job of `coaster slurm` needs `coaster worker`, and not `coaster-worker`");
        return ExitCode::from(126);
    }
    run(Options::parse())
}

/// Serves a core until it dismisses the worker, the pilot ends, or the core stays away too long.
/// It must be called before any thread is started.
pub fn run(options: Options) -> ExitCode {
    // Made only at need, and named now so that the guardian can remove it.
    let scratch = std::env::temp_dir().join(format!("coaster-{:016x}", fastrand::u64(..)));
    let (began, mut pilot_age) = (Instant::now(), options.pilot_age);
    share_one_heap();
    let outcome = guardian::split_off(options.detach).and_then(|child| {
        pilot_age.take_if(|_| child.is_none());
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(4)
            .build()?;
        let exit = match child {
            Some(worker) => {
                let exit = runtime.block_on(guardian::guard(worker));
                let worlds = mpi::marks_in(&scratch);
                if !worlds.is_empty() {
                    ranks::signal_marked(&worlds, Signal::KILL);
                }
                let _ = std::fs::remove_dir_all(&scratch);
                exit
            }
            None => tokio::task::LocalSet::new()
                .block_on(&runtime, driver::serve(&options, &scratch))
                .map(|()| 0),
        };
        // A thread may hang on a file.
        runtime.shutdown_background();
        exit
    });
    let code = outcome.unwrap_or_else(|error| {
        log(error);
        1
    });
    if let Some(age) = pilot_age.map(|age| age + began.elapsed().as_secs()) {
        let _ = writeln!(std::io::stderr(), "{EXIT_MARKER}{code} after {age} s");
    }
    ExitCode::from(code)
}
