//! The `coaster` program: arguments, the files that users write, and presentation. Whatever it
//! does to a run, it does as a client of `coaster_service`.
//!
//! Every item is internal to the Coaster workspace, and may change in any release.
// These macros panic where the disk is full or the pipe closed.
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr))]

pub mod commands;
mod context;
pub mod decoding;
pub mod input;
mod pace;
mod phrases;
pub mod report;
pub mod site_file;
pub mod slurm;
mod swift;
mod top;
