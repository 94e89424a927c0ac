//! Coaster's commands, end to end, without Docker.
#![allow(clippy::unwrap_used)]

mod allocation;
mod control;
mod field_cases;
mod input;
mod output;
mod requests;
mod schedulers;
mod site_files;
#[path = "../support/mod.rs"]
mod support;
mod swift;
mod tasks;
