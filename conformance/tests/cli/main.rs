//! Coaster's commands, end to end, without Docker.
#![allow(clippy::unwrap_used)]

mod control;
mod input;
mod output;
#[path = "../support/mod.rs"]
mod support;
mod tasks;
