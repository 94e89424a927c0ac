//! Runs Coaster's tasks on one node, and defines the link to the core.
//!
//! Every item is internal to the Coaster workspace: neither this API nor the wire protocol is
//! stable between releases.

pub mod access;
mod attempt;
mod command;
pub mod dial;
mod environment;
pub mod files;
mod guardian;
pub mod link;
mod options;
mod outbox;
pub mod protocol;
mod queue;
mod runner;
mod session;
mod staging;
mod sys;

use std::process::ExitCode;

use clap::Parser;
pub use options::Options;

/// The whole of `coaster-worker`.
pub fn main() -> ExitCode {
    run(Options::parse())
}

/// Serves a core until it dismisses the worker, the pilot ends, or the core stays away too long.
/// It must be called before any thread is started.
pub fn run(options: Options) -> ExitCode {
    // Made only if files are staged, and named now so that the guardian can remove it.
    let scratch = std::env::temp_dir().join(format!("coaster-{:016x}", fastrand::u64(..)));
    let outcome = guardian::split_off(options.detach).and_then(|child| {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(4)
            .build()?;
        match child {
            Some(worker) => {
                let exit = runtime.block_on(guardian::guard(worker));
                let _ = std::fs::remove_dir_all(&scratch);
                exit
            }
            None => tokio::task::LocalSet::new()
                .block_on(&runtime, session::serve(&options, &scratch))
                .map(|()| ExitCode::SUCCESS),
        }
    });
    outcome.unwrap_or_else(|error| {
        eprintln!("coaster worker on {}: {error}", access::host_name());
        ExitCode::FAILURE
    })
}
