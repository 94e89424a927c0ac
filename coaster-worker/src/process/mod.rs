//! Starting, watching and ending tasks' processes, and the guardian that outlives the worker.

mod attempt;
mod capture;
mod command;
mod family;
pub(crate) mod guardian;
mod interpreters;
mod launch;
mod launcher;
mod leash;
mod lifeline;
mod memory;
pub(crate) mod ranks;
mod spawners;
mod streams;
mod sys;
mod tree;
pub(crate) mod vitals;

pub(crate) use family::Ends;
pub(crate) use interpreters::Interpreters;
pub(crate) use launch::Order;
pub(crate) use launcher::{Launcher, NoStart, Stop};
pub(crate) use sys::{online_cores, share_one_heap};
pub use tree::descendants;
