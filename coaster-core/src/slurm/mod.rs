//! Slurm's commands, for programs that know no other: each job becomes a task.
//!
//! `tools` has the look-alikes, which are names of `coaster` and plain clients of its service.
//! `node` has what runs a job and its steps, and `gatekeeper` lets held jobs go. All share `job`,
//! the record of a job, and `syntax`. The core knows nothing of Slurm's rules.

mod failure;
pub(crate) mod folder;
pub(crate) mod gatekeeper;
mod job;
mod limits;
mod node;
mod service;
mod syntax;
mod tools;
mod user;
pub(crate) mod winding_down;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use coaster_protocol::shepherd;
use coaster_service::driver::block_on;
use failure::Failure;
pub(crate) use tools::TRUST_TIME;

/// Whether this process was started as one of a run's look-alikes.
pub fn is_look_alike() -> bool {
    folder::own().is_some()
}

/// Runs a look-alike or a shepherd, if that is what these words ask for.
pub(crate) fn main(words: &[OsString]) -> Option<ExitCode> {
    let called = Path::new(words.first()?).file_name()?;
    let (tool, outcome) = match folder::NAMES.into_iter().find(|name| called == *name) {
        Some(tool) => (tool, to_the_end(tools::run(tool, words[1..].to_vec()))),
        None if words.get(1)? == shepherd::SUBCOMMAND => ("slurmstepd", node::main(&words[2..])),
        None => return None,
    };
    Some(outcome.map_or_else(
        |failure| {
            failure.tell(tool);
            ExitCode::from(failure.code)
        },
        |()| ExitCode::SUCCESS,
    ))
}

fn to_the_end(work: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    block_on(async { Ok(work.await) })?
}
