//! Mock batch schedulers that really run their jobs.
//!
//! `model` schedules, a dialect words the replies, and `Cluster` joins the two; none of them has
//! processes or a clock. `live` adds those.

mod cluster;
mod cobalt;
mod condor;
mod dialect;
mod dialects;
mod getopt;
mod gram;
mod live;
mod lsf;
pub mod model;
mod pbs;
pub mod profile;
mod sge;
mod slurm;
mod ssh;
mod verdict;

use std::path::PathBuf;
use std::process::ExitCode;

pub use cluster::{Cluster, Host, NodeGrant};
pub use dialect::{Call, Env, Reply};
pub use profile::Profile;
pub use verdict::{Grant, Verdict, verdict};

/// Whether `main` acts as the program of this name.
pub fn answers_to(name: &str) -> bool {
    let mut commands = dialects::ALL.into_iter().flat_map(|name| dialects::of(name).commands());
    matches!(name, "lrm-mock" | "ssh") || commands.any(|(command, _)| *command == name)
}

/// Acts as the mock command that `argv[0]` names, else as `lrm-mock`.
pub fn main() -> ExitCode {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let name = program.file_name().and_then(|name| name.to_str()).filter(|name| answers_to(name));
    let name = name.unwrap_or("lrm-mock");
    match if name == "lrm-mock" { live::cli::run() } else { live::client::run(name) } {
        Ok(code) => ExitCode::from(code as u8),
        Err(error) => {
            eprintln!("{name}: {error}");
            ExitCode::from(2)
        }
    }
}
