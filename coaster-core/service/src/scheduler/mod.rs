//! Batch schedulers, one module each, written with what is in [`common`]. To add one, implement
//! [`Scheduler`] and put it in [`list`]. Nothing here runs a command.

mod cobalt;
mod common;
mod condor;
mod custom;
mod environment;
mod gram;
mod invitation;
mod keys;
mod launch;
mod list;
mod lsf;
mod pbs;
mod refusal;
mod script;
mod sge;
mod slurm;
#[cfg(test)]
mod tests;

pub(crate) use common::launchers::SSH_OVERRIDES;
pub use common::{Argv, Asking, Pending, Queue, Replies, Reply, Request, Scheduler, Submission};
pub(crate) use common::{CARRIED_PROGRAM, Directives};
pub use environment::{Surroundings, is_a_jobs, without_look_alikes};
pub(crate) use environment::{real_path, without_variables};
pub use invitation::invitation;
pub(crate) use invitation::unpack_access;
pub(crate) use keys::{complete, problems, takes_key, words_for};
pub(crate) use launch::read_grant;
pub(crate) use list::installed;
pub use list::{current_job, families, named, names, programs};
pub use refusal::submitted;
pub use script::{Paths, job_script, parse_log};
pub(crate) use script::{here_script, node_script, note_names};
