//! Running a scheduler's commands: in a clean environment, and never for long.

use std::process::Stdio;
use std::time::Duration;
use std::{env, io};

use coaster_protocol::variables::INHERITED;
use rustix::fs::{Access, access};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;

use crate::scheduler::{Asking, Pending, Replies, Reply, Surroundings};

const COMMAND_LIMIT: Duration = Duration::from_secs(40);

pub fn is_on_path(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders =
        if program.contains('/') { vec![".".into()] } else { env::split_paths(&path).collect() };
    folders.iter().any(|folder| access(folder.join(program), Access::EXEC_OK).is_ok())
}

/// A command that cannot be started replies as a shell would, with code 127.
pub(super) async fn run(argv: &[String], directory: Option<&str>) -> Reply {
    let failed =
        |code, what| Reply { code, stdout: String::new(), stderr: format!("{}: {what}", argv[0]) };
    let mut command = Command::new(&argv[0]);
    command.env_clear().envs(Surroundings::now().for_scheduler()).env(INHERITED, "1");
    if let Some(directory) = directory {
        command.current_dir(directory);
    }
    command.args(&argv[1..]).env("LC_ALL", "C");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // In its own group, Ctrl-C cannot cut a submission off before we learn its job's id.
    let child = match command.process_group(0).spawn() {
        Ok(child) => child,
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return failed(Some(127), "command not found".to_owned());
        }
        Err(error) => return failed(Some(126), error.to_string()),
    };
    let group = child.id().and_then(|pid| Pid::from_raw(pid as i32));
    let mut guard = KillGroup(group);
    match tokio::time::timeout(COMMAND_LIMIT, child.wait_with_output()).await {
        Ok(Ok(output)) => {
            guard.0 = None;
            let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
            Reply {
                code: output.status.code(),
                stdout: text(&output.stdout),
                stderr: text(&output.stderr),
            }
        }
        Ok(Err(error)) => failed(None, error.to_string()),
        Err(_) => failed(None, format!("no answer within {} s", COMMAND_LIMIT.as_secs())),
    }
}

/// Ends a command that timed out, or that is still hanging when the run ends.
struct KillGroup(Option<Pid>);

impl Drop for KillGroup {
    fn drop(&mut self) {
        self.0.map(|group| kill_process_group(group, Signal::KILL));
    }
}

/// Runs whatever commands `question` turns out to need.
pub(super) async fn ask<T>(question: impl Fn(&Replies) -> Asking<T>) -> Result<T, String> {
    let mut replies = Replies::default();
    loop {
        match question(&replies) {
            Ok(answer) => return Ok(answer),
            Err(Pending::Failed(words)) => return Err(words),
            Err(Pending::Needs(argv)) => {
                let reply = run(&argv, None).await;
                replies.0.insert(argv, reply);
            }
        }
    }
}
