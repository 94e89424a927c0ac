//! The look-alikes, one module each.

mod columns;
mod listing;
mod sacct;
mod sbatch;
mod scancel;
mod scontrol;
mod sinfo;
mod squeue;
mod srun;

use std::ffi::OsString;

pub(crate) use sbatch::TRUST_TIME;

use super::failure::{Failure, Result, print};
use super::syntax::options::version_line;

pub(super) async fn run(tool: &str, words: Vec<OsString>) -> Result<()> {
    match tool {
        "sbatch" => sbatch::main(words).await,
        "squeue" => squeue::main(words).await,
        "sacct" => sacct::main(words).await,
        "scancel" => scancel::main(words).await,
        "scontrol" => scontrol::main(words).await,
        "sinfo" => sinfo::main(words).await,
        "srun" => srun::main(words).await,
        "sacctmgr" | "sshare" => accounts(tool, &words),
        _ => Err(Failure::unsupported(tool)),
    }
}

/// Jobs are charged to their pilots' account, so there are none to list. Snakemake then takes any.
fn accounts(tool: &str, words: &[OsString]) -> Result<()> {
    let command = words
        .iter()
        .map(|word| word.to_string_lossy().to_lowercase())
        .find(|it| !it.starts_with('-'));
    match command {
        _ if words.iter().any(|word| word == "-V" || word == "--version") => print(version_line()),
        Some(command) if tool == "sacctmgr" && !["list", "show"].contains(&&*command) => {
            Err(Failure::unsupported(format_args!("`sacctmgr {command}`")))
        }
        _ => Ok(()),
    }
}
