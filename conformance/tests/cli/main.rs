//! Coaster's commands, end to end, without Docker.
#![allow(clippy::unwrap_used)]

mod allocation;
mod control;
mod descendants;
mod environment;
mod faults;
mod field_cases;
mod input;
mod interface;
mod limits;
mod manual;
mod other_tools;
mod output;
mod ownership;
mod privacy;
mod progress;
mod recovery;
mod remote;
mod reports;
mod requests;
mod resuming;
mod schedulers;
mod service;
mod signals;
mod site_files;
mod staging;
mod store;
mod suite;
#[path = "../support/mod.rs"]
mod support;
mod swift;
mod tasks;
mod templates;
