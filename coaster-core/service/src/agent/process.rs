//! Running a scheduler's commands: in a clean environment, and never for long.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use coaster_engine::text::quote_all;
use coaster_protocol::variables::INHERITED;
use futures_util::future::try_join;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::scheduler::{Asking, Pending, Replies, Reply, Surroundings, without_variables};

const COMMAND_LIMIT: Duration = Duration::from_secs(40);

pub(super) async fn run(argv: &[String]) -> Reply {
    run_with(argv, None, Stdio::null()).await
}

pub(super) async fn run_with(argv: &[String], directory: Option<&str>, stdin: Stdio) -> Reply {
    let command = quote_all(argv);
    tracing::info!(command, "asking the scheduler");
    let reply = execute(argv, directory, stdin).await;
    let Reply { code, stdout, stderr } = &reply;
    tracing::debug!(command, code, stdout = without_variables(stdout), stderr, "it replied");
    reply
}

/// A command that cannot be started replies as a shell would, with code 127.
async fn execute(argv: &[String], directory: Option<&str>, stdin: Stdio) -> Reply {
    let failed =
        |code, what| Reply { code, stdout: String::new(), stderr: format!("{}: {what}", argv[0]) };
    let mut command = Command::new(&argv[0]);
    command.env_clear().envs(Surroundings::now().for_scheduler()).env(INHERITED, "1");
    if let Some(directory) = directory {
        command.current_dir(directory);
    }
    command.args(&argv[1..]).env("LC_ALL", "C");
    command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
    let start = blocking(move || {
        // In its own group, Ctrl-C cannot cut a submission off before we learn its job's id.
        let child = command.process_group(0).spawn()?;
        Ok((KillGroup(child.id().and_then(|pid| Pid::from_raw(pid as i32))), child))
    });
    let (mut guard, mut child) = match start.await {
        Ok(started) => started,
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return failed(Some(127), "command not found".to_owned());
        }
        Err(error) => return failed(Some(126), error.to_string()),
    };
    // Read apart from the rest, since one that hangs may have said why.
    let (pipe, mut stderr) = (child.stderr.take(), Vec::new());
    let complaints = async {
        match pipe {
            Some(mut pipe) => pipe.read_to_end(&mut stderr).await,
            None => Ok(0),
        }
    };
    let outcome = timeout(COMMAND_LIMIT, try_join(child.wait_with_output(), complaints)).await;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    match outcome {
        Ok(Ok((output, _))) => {
            guard.0 = None;
            Reply {
                code: output.status.code(),
                stdout: text(&output.stdout),
                stderr: text(&stderr),
            }
        }
        Ok(Err(error)) => failed(None, error.to_string()),
        Err(_) => failed(
            None,
            format!("no answer within {} s\n{}", COMMAND_LIMIT.as_secs(), text(&stderr)),
        ),
    }
}

/// For what waits on a file system, as starting a program does. This thread sends the heartbeats.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    spawn_blocking(work).await?
}

/// Ends a command that timed out, or that is still hanging when the run ends.
struct KillGroup(Option<Pid>);

impl Drop for KillGroup {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            let _ = kill_process_group(group, Signal::KILL);
        }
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
                let reply = run(&argv).await;
                replies.0.insert(argv, reply);
            }
        }
    }
}
