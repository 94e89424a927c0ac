//! Judges Coaster from outside: the checks that an operator runs on a site, and the simulator.
//!
//! Every item is internal to the Coaster workspace, and may change in any release.

mod checks;
mod cli;
mod forecast;
mod mock;
pub mod phantom;
mod report;
mod suite;

pub use cli::{command, main};
