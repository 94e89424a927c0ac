//! Coaster's core: takes tasks, orders pilots, feeds their workers and records the results.
//!
//! Data flows one way: input ([`task`], [`site`]) → [`store`] → [`engine`] → worker → [`engine`] →
//! [`store`] → [`cli`]. The engine makes every decision, and [`service`] does the I/O for it.
//!
//! Every item is internal to the Coaster workspace, and may change in any release.
// These macros panic where the disk is full or the pipe closed.
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr))]

pub mod cli;
pub mod engine;
mod messages;
mod place;
pub mod problem;
pub mod report;
pub mod scheduler;
pub mod service;
pub mod site;
pub mod store;
pub mod task;
pub mod text;
pub mod units;
