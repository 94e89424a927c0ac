//! Starting, watching and ending tasks' processes, and the guardian that outlives the worker.

mod attempt;
mod capture;
mod command;
mod family;
pub(crate) mod guardian;
mod launcher;
mod leash;
mod lifeline;
mod memory;
pub(crate) mod ranks;
mod streams;
mod sys;
mod tree;

pub(crate) use attempt::Process;
pub(crate) use launcher::Launcher;
pub(crate) use sys::online_cores;
pub use tree::descendants;
