//! Runs Coaster's tasks on one node.
//!
//! Every item is internal to the Coaster workspace: neither this API nor the wire protocol is
//! stable between releases.

mod attempt;
mod capture;
mod command;
mod declared;
mod environment;
mod family;
mod guardian;
mod lifeline;
mod options;
mod outbox;
mod queue;
mod runner;
mod session;
mod staging;
mod sys;
mod tree;

use std::io::Write;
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
    // Made only at need, and named now so that the guardian can remove it.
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
        log(error);
        ExitCode::FAILURE
    })
}

/// Writes to the pilot's log, whose disk may be full.
fn log(message: impl std::fmt::Display) {
    let line = format!("coaster worker on {}: {message}\n", coaster_protocol::access::host_name());
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Waits for ever if there is no such time.
async fn until(time: Option<tokio::time::Instant>) {
    match time {
        Some(time) => tokio::time::sleep_until(time).await,
        None => std::future::pending().await,
    }
}
