//! The I/O around Coaster's engine.
//!
//! Clients use `api` to ask or change a run, `driver` to host its core, and `config` and `intake`
//! to describe its sites and tasks. Each folder imports only those before it here: `intake`,
//! `scheduler`, `config`, `store`, `net`, `agent`, `relay`, `api`, `driver`.
//!
//! Every item is internal to the Coaster workspace, and may change in any release.
// These macros panic where the disk is full or the pipe closed.
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr))]

pub mod agent;
pub mod api;
pub mod clock;
pub mod config;
pub mod driver;
pub mod intake;
pub mod messages;
mod net;
pub mod place;
pub mod relay;
pub mod scheduler;
pub mod store;

pub use net::socket::listen;
