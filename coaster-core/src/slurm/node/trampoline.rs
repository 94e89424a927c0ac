//! What a script or a step's task does to itself before it starts. Between `fork` and `exec` it
//! would take `unsafe` code.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use coaster_protocol::Exit;
use coaster_protocol::shepherd::SUBCOMMAND;
use rustix::process::{Signal, set_parent_process_death_signal};

use super::variables::Environment;
use crate::slurm::failure::Failure;

pub(super) const ROLE: &str = "task";

/// It leads a process group, and dies with the thread that starts it.
pub(super) fn command(
    words: impl IntoIterator<Item = OsString>,
    variables: &Environment,
) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("coaster").args([SUBCOMMAND, ROLE]).args(words);
    command.env_clear().envs(variables.iter()).process_group(0);
    command
}

pub(super) fn main(words: &[OsString]) -> Failure {
    let Some((program, arguments)) = words.split_first() else {
        return Failure::error("no command");
    };
    let _ = set_parent_process_death_signal(Some(Signal::KILL));
    let pid = std::process::id().to_string();
    let error = Command::new(program).args(arguments).env("SLURM_TASK_PID", pid).exec();
    let code = error.raw_os_error().map_or(1, |errno| errno as u8);
    Failure::error(format_args!("execve(): {}: {error}", program.display())).with_code(code)
}

pub(super) fn exit_of(status: ExitStatus) -> Exit {
    status.signal().map_or(Exit::Code(status.code().unwrap_or(1)), Exit::Signal)
}
