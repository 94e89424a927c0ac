//! Coaster's commands, end to end, without Docker.
#![allow(clippy::unwrap_used)]

mod allocation;
mod api;
mod condor;
mod control;
mod daily_use;
mod descendants;
mod environment;
mod faults;
mod field_cases;
mod following;
mod gnu_parallel;
mod gram;
mod input;
mod interface;
mod invitations;
mod limits;
mod listings;
mod look_alikes;
mod look_alikes_clients;
mod lsf_and_cobalt;
mod manual;
mod mending;
mod mpi;
mod ordinary_sites;
mod other_tools;
mod output;
mod ownership;
mod pipelines;
mod planted_faults;
mod policy;
mod privacy;
mod progress;
mod recovery;
mod relays;
mod remote;
mod reports;
mod requests;
mod resources;
mod resuming;
mod schedulers;
mod service;
mod sign_off;
mod signals;
mod site_files;
mod staging;
mod starts;
mod store;
mod streams;
mod suite;
#[path = "../support/mod.rs"]
mod support;
mod swift;
#[path = "../look_alikes/mod.rs"]
mod table;
mod tables;
mod tasks;
mod templates;
mod top;
mod worked_examples;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples");
