//! A job's first process. It runs the script, and ends as that did. The worker enforces the time
//! limit and cancels, by TERM and then KILL to all of the job's processes.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::Duration;

use bstr::BString;
use coaster_engine::problem::At;
use coaster_engine::text::{brief, quote_bytes};
use coaster_protocol::files::as_path;
use coaster_protocol::link::{self, Reader};
use coaster_protocol::shepherd::Briefing;
use coaster_protocol::variables::LOOK_ALIKE_JOB;
use coaster_protocol::{Exit, KILL_GRACE, Trouble};
use coaster_service::driver::block_on;
use coaster_service::place;
use coaster_worker::descendants;
use rustix::process::{self, DumpableBehavior, Pid, Signal, WaitOptions};
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedReadHalf;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, sleep_until};

use super::allocation::Allocation;
use super::desk::Desk;
use super::tasks::LINGER;
use super::trampoline::{self, exit_of};
use super::transcript::open_output;
use super::variables::Environment;
use crate::slurm::failure::{Failure, Result, tell};
use crate::slurm::job::{Body, Spec};
use crate::slurm::syntax::time::{now, show_moment};
use crate::slurm::syntax::{pattern, script};

/// When a warning comes that was due before the start. Slurm looks this often.
const OVERDUE_WARNING: u64 = 30;

/// What a client has for a job that runs.
#[derive(Serialize, Deserialize)]
pub(in crate::slurm) enum Notice {
    Signal(i32, Scope),
    Requeue,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(in crate::slurm) enum Scope {
    Steps,
    Script,
    All,
}

impl Notice {
    pub(in crate::slurm) fn to_bytes(&self) -> BString {
        link::frame(self).into()
    }
}

pub(super) fn main() -> Result<()> {
    let socket = std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let exit = block_on(async {
        let (reader, mut writer) = UnixStream::from_std(socket)?.into_split();
        let failed = |failure: Failure| Some(Trouble::Other(brief(&failure.text(), 1000)));
        let ended = run(&mut Reader::new(reader)).await;
        let (exit, trouble) = ended.unwrap_or_else(|failure| (Exit::Code(1), failed(failure)));
        if let Some(trouble) = trouble {
            link::send(&mut writer, &trouble).await?;
        }
        Ok(exit)
    })?;
    Err(Failure::silent(match exit {
        Exit::Code(code) => code as u8,
        Exit::Signal(number) => {
            // The script's core file is the one that is wanted.
            let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
            let _ = signal_hook::low_level::emulate_default_handler(number);
            128 + number as u8
        }
    }))
}

/// Also returns why the job was ended, if it was.
async fn run(worker: &mut Reader<OwnedReadHalf>) -> Result<(Exit, Option<Trouble>)> {
    let briefing: Briefing = worker.receive().await?;
    let spec: Spec = serde_json::from_str(&briefing.bundle.label)?;
    let body = Body::from_bytes(&briefing.bundle.body)?;
    let scratch = as_path(&briefing.scratch);
    fs::DirBuilder::new().recursive(true).mode(0o700).create(scratch).at(scratch.display())?;
    let folder = tempfile::tempdir_in(scratch).at(scratch.display())?;
    let desk = Desk::open(folder.path(), Allocation::new(&briefing, spec).at(scratch.display())?)?;
    let (mut command, mut log, log_name) =
        script_command(&desk.job, &body, &briefing, folder.path())?;

    process::set_child_subreaper(Some(process::getpid()))?;
    let (mut terminate, mut children) =
        (signal(SignalKind::terminate())?, signal(SignalKind::child())?);
    // A scheduler may send these to all of a pilot's processes.
    for deadly in [Signal::HUP, Signal::INT, Signal::QUIT, Signal::USR1, Signal::USR2] {
        let _ = signal(SignalKind::from_raw(deadly.as_raw()))?;
    }
    let (began, spec) = (Instant::now(), &desk.job.spec);
    let mut script = Script { pid: Pid::from_child(&command.spawn()?), exit: None };
    let limit = spec.limit();
    let mut warning = spec.warning.zip(limit).map(|(warning, limit)| {
        let due = limit.checked_sub(warning.seconds.into()).filter(|&due| due > 0);
        (warning, began + Duration::from_secs(due.unwrap_or(OVERDUE_WARNING)))
    });
    let mut is_announced = false;
    let mut announce = |why: &str| {
        if std::mem::replace(&mut is_announced, true) {
            return;
        }
        let (id, node, time) = (desk.job.id, &desk.job.nodes[0].name, show_moment(now()));
        let line = format!(
            "slurmstepd-{node}: error: *** JOB {id} ON {node} CANCELLED AT {time}{why} ***\n"
        );
        let _ = log.write_all(line.as_bytes());
    };
    let mut has_worker = true;
    while script.exit.is_none() && desk.verdict.borrow().is_none() {
        tokio::select! {
            biased;
            _ = terminate.recv() => {
                // The worker's clock started a little before ours.
                let is_late = limit.is_some_and(|limit| began.elapsed().as_secs() + 2 >= limit);
                announce(if is_late { " DUE TO TIME LIMIT" } else { "" });
            }
            _ = children.recv() => drop(script.reap()),
            () = desk.has_verdict.notified() => {}
            () = sleep_until(warning.map_or(began, |(_, due)| due)), if warning.is_some() => {
                if let Some((it, _)) = warning.take() {
                    script.signal(it.signal, if it.is_for_script { Scope::Script } else { Scope::Steps }, &desk);
                }
            }
            notice = worker.receive::<BString>(), if has_worker => {
                match notice.and_then(|bytes| link::decode(&mut &bytes[..])) {
                    Ok(Notice::Signal(number, scope)) => script.signal(number, scope, &desk),
                    Ok(Notice::Requeue) => drop(desk.requeue()),
                    Err(_) => has_worker = false,
                }
            }
        }
    }
    match *desk.verdict.borrow() {
        Some(Trouble::Requeued) => announce(" DUE TO JOB REQUEUE"),
        Some(_) => announce(" DUE TO NODE FAILURE"),
        None => {}
    }
    script.end_all(if script.exit.is_some() { LINGER } else { Duration::ZERO }).await;
    if script.exit != Some(Exit::Code(0)) {
        // For `coaster output`, to which a run's summary points.
        tell(format_args!("the stderr of job {} is in {}", desk.job.id, log_name.display()));
    }
    Ok((script.exit.unwrap_or(Exit::Signal(Signal::KILL.as_raw())), desk.verdict.take()))
}

/// Also returns its stderr, and the name of that.
fn script_command(
    job: &Allocation,
    body: &Body,
    briefing: &Briefing,
    folder: &Path,
) -> Result<(std::process::Command, File, PathBuf)> {
    // Slurm would go on in /tmp, and the work might seem to succeed there.
    if let Some(directory) = &body.chdir {
        place::enter(&place::absolute(directory.as_ref())?)
            .at(format_args!("--chdir {directory}"))?;
    }
    let spec = &job.spec;
    let named =
        |name: &str| pattern::fill(name, spec.facts(job.id, job.element, &job.nodes[0].name));
    let output = open_output(&named(&spec.output), spec.appends)?;
    let error = match &spec.error {
        Some(name) => open_output(&named(name), spec.appends)?,
        None => output.try_clone()?,
    };
    let input = spec.input.as_deref().map_or("/dev/null".to_owned(), named);
    let path = folder.join("slurm_script");
    let file = File::options().write(true).create_new(true).mode(0o700).open(&path);
    file.and_then(|mut file| file.write_all(&body.script)).at(path.display())?;

    let mut variables = job.variables(body, briefing.attempt.number - 1)?;
    variables.put(LOOK_ALIKE_JOB, folder);
    variables.put("PWD", place::directory()?);
    let interpreter = script::interpreter(&body.script);
    if script::is_login_bash(&interpreter) {
        outlast_profile(&mut variables, &job.look_alikes, folder)?;
    }
    body.limits.adopt();
    let arguments = body.arguments.iter().map(|word| OsStr::from_bytes(word).to_owned());
    // The node may allow no programs in $TMPDIR.
    let words = interpreter.into_iter().chain([OsString::from(path)]);
    let mut command = trampoline::command(words.chain(arguments), &variables);
    command.stdin(File::open(&input).at(&input)?).stdout(output).stderr(error.try_clone()?);
    let error_name = named(spec.error.as_ref().unwrap_or(&spec.output));
    Ok((command, error, place::absolute(error_name.as_ref())?))
}

/// A profile may set `PATH` afresh, and the script would find the real commands. Bash reads
/// `BASH_ENV` after it.
fn outlast_profile(variables: &mut Environment, look_alikes: &Path, folder: &Path) -> Result<()> {
    let quoted = |text: &OsStr| quote_bytes(text.as_bytes());
    let users = match variables.get("BASH_ENV").map(quoted) {
        Some(file) => {
            [&b"BASH_ENV="[..], &file, b"; [ ! -f \"$BASH_ENV\" ] || . \"$BASH_ENV\""].concat()
        }
        None => b"[ \"$BASH_ENV\" != \"${BASH_SOURCE[0]}\" ] || unset BASH_ENV".to_vec(),
    };
    let file = folder.join("after_profile");
    fs::write(
        &file,
        [&users[..], b"\nPATH=", &quoted(look_alikes.as_os_str()), b":$PATH\n"].concat(),
    )?;
    variables.put("BASH_ENV", file);
    Ok(())
}

struct Script {
    pid: Pid,
    exit: Option<Exit>,
}

impl Script {
    /// Returns whether any process of the job is left.
    fn reap(&mut self) -> bool {
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.pid => {
                    self.exit.get_or_insert(exit_of(ExitStatus::from_raw(status.as_raw())));
                }
                Ok(Some(_)) => {}
                left => return left.is_ok(),
            }
        }
    }

    fn signal(&self, number: i32, scope: Scope, desk: &Desk) {
        let mut processes = match scope {
            Scope::Steps => Vec::new(),
            Scope::Script => vec![self.pid],
            Scope::All => descendants(process::getpid()),
        };
        // Each `srun` passes it on, to other nodes too.
        for &srun in desk.sruns.borrow().iter() {
            let tasks = descendants(srun);
            processes.retain(|pid| *pid == self.pid || (*pid != srun && !tasks.contains(pid)));
        }
        send(&processes, Signal::from_named_raw(number));
        if scope != Scope::Script {
            desk.signal_steps(number);
        }
    }

    async fn end_all(&mut self, linger: Duration) {
        let (began, mut has_warned) = (Instant::now(), false);
        // What outlives KILL is the worker's to give up on.
        while self.reap() && began.elapsed() < linger + 2 * KILL_GRACE {
            let signal = match began.elapsed().checked_sub(linger) {
                Some(since) if since >= KILL_GRACE => Some(Signal::KILL),
                Some(_) if !std::mem::replace(&mut has_warned, true) => Some(Signal::TERM),
                _ => None,
            };
            if signal.is_some() {
                send(&descendants(process::getpid()), signal);
            }
            sleep(Duration::from_millis(20)).await;
        }
    }
}

fn send(processes: &[Pid], signal: Option<Signal>) {
    if let Some(signal) = signal {
        processes.iter().for_each(|&pid| _ = process::kill_process(pid, signal));
    }
}
