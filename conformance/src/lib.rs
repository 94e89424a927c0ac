//! Judges Coaster from outside, by the checks that an operator runs on a site.
//!
//! `suite` runs trials and gathers evidence, `checks` judge it, and `report` shows their findings.
//! Each imports only those before it.
//!
//! Every item is internal to the Coaster workspace, and may change in any release.

mod checks;
mod cli;
pub mod fake_worker;
mod forecast;
mod mock;
mod record;
mod report;
mod suite;

pub use cli::{command, main};
