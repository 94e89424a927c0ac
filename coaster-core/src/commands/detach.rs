//! Going on without a terminal. For `--detach` the command starts itself again, and returns once
//! that copy has checked the input and logged in, so that errors and prompts still reach the user.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};

use coaster_engine::problem::{At, Result};
use coaster_service::api::RunDir;
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use super::{print, say};

#[derive(Clone, Copy, Default, clap::Args)]
pub(super) struct DetachArgs {
    /// Go on in the background, and print the run's directory. Messages go to coaster.log there
    #[arg(long)]
    pub(super) detach: bool,
    #[arg(long, hide = true)]
    pub(super) is_detached: bool,
}

pub(super) fn start_copy(mut words: Vec<OsString>) -> Result<ExitCode> {
    if let Some(word) = words.iter_mut().find(|word| *word == "--detach") {
        *word = "--is-detached".into();
    }
    match spawn_copy(&words, Stdio::inherit())? {
        Ok((_, dir)) => print(dir).map(|_| ExitCode::SUCCESS),
        Err(code) => Ok(ExitCode::from(code)),
    }
}

/// Returns it once it has let go, with the line that names its run, or else its exit code.
pub(super) fn spawn_copy(words: &[OsString], stdin: Stdio) -> Result<Result<(Child, Vec<u8>), u8>> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg0(&words[0]).args(&words[1..]).stdin(stdin).stdout(Stdio::piped());
    let (mut copy, mut dir) = (command.spawn()?, Vec::new());
    if let Some(stdout) = copy.stdout.take() {
        BufReader::new(stdout).read_until(b'\n', &mut dir)?;
    }
    Ok(if dir.is_empty() { Err(copy.wait()?.code().unwrap_or(2) as u8) } else { Ok((copy, dir)) })
}

impl DetachArgs {
    /// In the copy, this lets the command return.
    pub(super) fn let_go(self, dir: &RunDir, is_quiet: bool) -> Result<()> {
        if self.is_detached {
            rustix::process::setsid()?;
            if !is_quiet {
                say(format_args!(
                    "it goes on in the background; see `coaster status {0}` or `coaster top {0}`",
                    dir.word()
                ));
            }
            log_to_run(dir)?;
            let _ = writeln!(io::stdout(), "{dir}");
            let null = File::options().read(true).write(true).open("/dev/null")?;
            dup2_stdin(&null).and(dup2_stdout(&null))?;
        }
        Ok(())
    }
}

pub(super) fn log_to_run(dir: &RunDir) -> Result<()> {
    let path = dir.log();
    Ok(dup2_stderr(File::options().append(true).create(true).open(&path).at(path.display())?)?)
}
