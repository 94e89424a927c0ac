//! A job on its nodes. Its `shepherd` is the task's first process: it runs the script, and shares
//! the job's CPUs out among its steps. `srun` runs a `step`, with a `deputy` on each other node.

mod allocation;
mod deputy;
pub(super) mod desk;
pub(super) mod seating;
mod shepherd;
pub(super) mod step;
mod tasks;
mod trampoline;
mod transcript;
pub(super) mod variables;

use std::ffi::OsString;

pub(super) use shepherd::{Notice, Scope};
pub(super) use tasks::Input;
pub(super) use transcript::Streams;

use super::failure::{Failure, Result};

/// Of the words after `coaster shepherd`.
pub(super) fn main(words: &[OsString]) -> Result<()> {
    match words {
        [] => shepherd::main(),
        [role, command @ ..] if role == trampoline::ROLE => Err(trampoline::main(command)),
        [role, rest @ ..] if role == deputy::ROLE => super::to_the_end(deputy::main(rest)),
        _ => Err(Failure::error("only a worker starts this")),
    }
}
