//! Runs Coaster's tasks on one node, and defines the link to the core.
//!
//! Every item is internal to the Coaster workspace: neither this API nor the wire protocol is
//! stable between releases.

pub mod access;
mod attempt;
mod command;
pub mod dial;
mod environment;
mod guardian;
pub mod link;
mod options;
mod outbox;
pub mod protocol;
mod runner;
mod session;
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
    let outcome = guardian::split_off(options.detach).and_then(|child| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        match child {
            Some(worker) => runtime.block_on(guardian::guard(worker)),
            None => runtime.block_on(session::serve(&options)).map(|()| ExitCode::SUCCESS),
        }
    });
    outcome.unwrap_or_else(|error| {
        eprintln!("coaster worker on {}: {error}", access::host_name());
        ExitCode::FAILURE
    })
}
