//! `coaster slurm`: a command, with the look-alikes of Slurm's on its `PATH`.

mod own_service;

use std::ffi::OsString;
use std::io;
use std::num::NonZeroU32;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::text::quote;
use coaster_service::api::{Run, RunDir, is_live};
use coaster_service::intake::Demands;
use coaster_service::place;
use own_service::OwnService;
use rustix::process::{Pid, Signal, getpgrp, kill_process};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

use super::{Exit, SiteArgs, say};
use crate::slurm::winding_down::all_ended;
use crate::slurm::{TRUST_TIME, folder};

const SILENCE: Duration = Duration::from_secs(5);

pub(super) const EXAMPLES: &str = "\
Examples:
  coaster slurm --scheduler slurm -- sbatch --array=1-1000 job.sh
  coaster slurm --scheduler pbs -- snakemake --executor slurm --jobs 500
  coaster slurm -j 4 -- bash";

#[derive(clap::Args)]
pub(super) struct SlurmArgs {
    /// Use the live service there, or else keep a new one there [default: a new directory under ./coaster-runs]
    run: Option<PathBuf>,
    /// The same, as an option
    #[arg(long, value_name = "RUN", conflicts_with = "run")]
    dir: Option<PathBuf>,
    /// Start a job only in a pilot that has the whole of its --time left
    #[arg(long)]
    trust_time: bool,
    /// Run at most N jobs at once. On this machine, N is the number of CPUs
    #[arg(short = 'j', long, value_name = "N")]
    jobs: Option<NonZeroU32>,
    /// This is the copy that hosts the service, perhaps of a run that has been started.
    #[arg(long, hide = true, require_equals = true, num_args = 0..=1)]
    host: Option<Option<PathBuf>>,
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    sites: SiteArgs,
}

/// `words` are all of this command's. Returns its exit code.
pub(super) async fn slurm(mut arguments: SlurmArgs, words: Vec<OsString>) -> Result<u8> {
    arguments.dir = arguments.dir.or(arguments.run.take());
    if let Some(run) = &arguments.host {
        let path = run.as_deref().or(arguments.dir.as_deref());
        return own_service::host(path, arguments.jobs, arguments.sites.clone())
            .await
            .map(|exit| exit as u8);
    }
    if let Some(Ok(dir)) = arguments.dir.as_deref().map(|path| RunDir::find(Some(path)))
        && is_live(&dir).await
    {
        Run::open(dir.clone()).await?.propose(Demands::default()).await?;
        if arguments.jobs.is_some() || arguments.sites != SiteArgs::default() {
            say(format_args!("warning: {dir} is running, and keeps the sites that it has"));
        }
        let mut signals = Signals::catch()?;
        return Ok(attend(&mut start(&arguments, &dir)?, &mut signals).await?.0);
    }
    let mut service = match OwnService::start(words).await? {
        Ok(service) => service,
        Err(code) => return Ok(code),
    };
    let (dir, mut signals) = (service.dir.clone(), Signals::catch()?);
    say(format_args!("jobs run as the tasks of {dir}"));
    let mut command = match start(&arguments, &dir) {
        Ok(command) => command,
        Err(problem) => return service.cancel().await.and(Err(problem)),
    };
    let ended = tokio::select! {
        ended = attend(&mut command, &mut signals) => Some(ended?),
        () = service.keep_up(true) => None,
    };
    let Some((code, signalled)) = ended else {
        say("error: no job can run, so the command is ended");
        pass_on(&command, Signal::TERM);
        attend(&mut command, &mut signals).await?;
        return Ok(Exit::Unfinished as u8);
    };
    let unless_failed = |exit: Exit| if code == 0 { exit as u8 } else { code };
    // A command that has got over a Ctrl-C, as an interpreter does, still wants its jobs.
    let signal = match signalled.filter(|&signal| signal == Signal::TERM || code != 0) {
        Some(signal) => signal,
        None => tokio::select! {
            signal = signals.next() => signal,
            ended = see_jobs_out(&mut service) => {
                return Ok(if ended? { code } else { unless_failed(Exit::Unfinished) });
            }
        },
    };
    if signal == Signal::TERM {
        let dir = quote(dir.to_string());
        say(format_args!("the jobs go on; `coaster cancel {dir}` ends them"));
        return Ok(Exit::Terminated as u8);
    }
    tokio::select! {
        cancelled = service.cancel() => cancelled?,
        _ = signals.next() => {}
    }
    Ok(unless_failed(Exit::Interrupted))
}

/// Stops the service once they have ended. Returns whether it lasted until then.
async fn see_jobs_out(service: &mut OwnService) -> Result<bool> {
    let dir = service.dir.clone();
    let explain = async {
        tokio::time::sleep(SILENCE).await;
        let dir = quote(dir.to_string());
        say(format_args!(
            "the command has ended, and its jobs are awaited; see `coaster status {dir}`"
        ));
        std::future::pending().await
    };
    tokio::select! {
        held = all_ended(&dir) => service.stop(held).await.map(|()| true),
        () = service.keep_up(false) => Ok(false),
        never = explain => never,
    }
}

fn start(arguments: &SlurmArgs, dir: &RunDir) -> Result<Child> {
    let look_alikes = folder::make(dir.path(), &place::program()?, Path::new("..")).at(dir)?;
    let path = folder::first_on(&look_alikes, std::env::var_os("PATH").as_deref())
        .map_err(|error| Problem::new(error).remedy("choose another --dir"))?;
    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]).env("PATH", path);
    // Within a real job too, the command is outside any of ours, and clients act on that.
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_of_a_job_around_us(name)) {
        command.env_remove(name);
    }
    command.envs(arguments.trust_time.then_some((TRUST_TIME, "1")));
    command.spawn().at(arguments.command[0].display())
}

fn is_of_a_job_around_us(name: &OsString) -> bool {
    let is_slurms = name.as_encoded_bytes().starts_with(b"SLURM")
        && coaster_service::scheduler::is_a_jobs(name);
    name == coaster_protocol::variables::LOOK_ALIKE_JOB
        || (is_slurms && std::env::var_os("SLURM_JOB_ID").is_some())
}

/// Returns the command's exit code, and the last signal that came meanwhile.
async fn attend(command: &mut Child, signals: &mut Signals) -> Result<(u8, Option<Signal>)> {
    let mut last = None;
    loop {
        tokio::select! {
            biased;
            signal = signals.next() => {
                last = Some(signal);
                // A terminal sends its Ctrl-C to the command too.
                let group = std::fs::File::open("/dev/tty").and_then(|tty| Ok(rustix::termios::tcgetpgrp(tty)?));
                if signal != Signal::INT || group.ok() != Some(getpgrp()) {
                    pass_on(command, signal);
                }
            }
            status = command.wait() => {
                let status = status?;
                let code = status.code().or(status.signal().map(|number| 128 + number));
                // Ours may come a moment after the command's.
                let own = (status.signal() == Some(Signal::INT.as_raw())).then_some(Signal::INT);
                return Ok((code.unwrap_or(1) as u8, last.or(own)));
            }
        }
    }
}

fn pass_on(command: &Child, signal: Signal) {
    if let Some(pid) = command.id().and_then(|pid| Pid::from_raw(pid as i32)) {
        let _ = kill_process(pid, signal);
    }
}

struct Signals([tokio::signal::unix::Signal; 2]);

impl Signals {
    /// A run outlives its terminal, and so does what waits to stop it.
    fn catch() -> io::Result<Signals> {
        // Under `nohup`, the command must inherit that it is ignored.
        if !std::fs::read_to_string("/proc/self/status")
            .is_ok_and(|status| ignores_hang_up(&status))
        {
            let _ = signal(SignalKind::hangup())?;
        }
        Ok(Signals([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    async fn next(&mut self) -> Signal {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => Signal::INT,
            _ = terminate.recv() => Signal::TERM,
        }
    }
}

fn ignores_hang_up(status: &str) -> bool {
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & 1 == 1)
}
