//! The service that `coaster slurm` starts. It is a detached copy of that command, so that its death
//! takes nothing with it, and it can be started again.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::num::NonZeroU32;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use coaster_engine::problem::Result;
use coaster_engine::text::quote;
use coaster_service::api::{Run, RunDir, RunState};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::commands::detach::{DetachArgs, spawn_copy};
use crate::commands::reporter::Style;
use crate::commands::run::{Keeping, host_service, open_service};
use crate::commands::start::{CoreArgs, More};
use crate::commands::{Exit, SiteArgs, say};

const PAUSE: Duration = Duration::from_millis(250);

/// After so many deaths, each within `SHORT_LIFE` of the last, it is left dead.
const RESTARTS: u32 = 5;
const SHORT_LIFE: Duration = Duration::from_secs(60);

/// How long a service that has stopped is waited for, since the user may be starting it again.
const GRACE: Duration = Duration::from_secs(20);

/// In the copy.
pub(super) async fn host(
    path: Option<&Path>,
    jobs: Option<NonZeroU32>,
    sites: SiteArgs,
) -> Result<Exit> {
    let mut core = CoreArgs::default();
    core.jobs = jobs;
    core.sites = sites;
    core.detach = DetachArgs { detach: false, is_detached: true };
    // Its end, which comes with the death of the first copy too, is the sign to wind down.
    let mut leash = Receiver::from_owned_fd(io::stdin().as_fd().try_clone_to_owned()?)?;
    let more = More::Jobs(Box::pin(async move { drop(leash.read(&mut [0]).await) }));
    let prepared = open_service(path, &Keeping::USUAL, &mut core).await?;
    host_service(prepared, more, Style { quiet: true, ..Style::default() }, &core).await
}

pub(super) struct OwnService {
    pub(super) dir: RunDir,
    words: Vec<OsString>,
    /// Absent once it has ended. Another process may then have the run.
    core: Option<Child>,
    /// How much of its log has been shown, or was there before.
    shown: u64,
}

/// The inner error is the exit code of a copy that has said why it failed.
async fn spawn(
    mut words: Vec<OsString>,
    run: Option<&RunDir>,
) -> Result<Result<(Child, RunDir), u8>> {
    let mut option = OsString::from("--host");
    option.extend(run.into_iter().flat_map(|run| [OsString::from("="), run.to_string().into()]));
    words.insert(2, option);
    let started = spawn_blocking(move || spawn_copy(&words, Stdio::piped())).await??;
    Ok(match started {
        Ok((core, line)) => {
            Ok((core, RunDir::at(OsStr::from_bytes(&line[..line.len() - 1]).as_ref())?))
        }
        Err(code) => Err(code),
    })
}

impl OwnService {
    pub(super) async fn start(words: Vec<OsString>) -> Result<Result<OwnService, u8>> {
        Ok(spawn(words.clone(), None).await?.map(|(core, dir)| {
            let shown = dir.log().metadata().map_or(0, |log| log.len());
            OwnService { dir, words, core: Some(core), shown }
        }))
    }

    fn show_log(&mut self) {
        if let Ok(mut log) = File::open(self.dir.log())
            && log.seek(SeekFrom::Start(self.shown)).is_ok()
        {
            self.shown += io::copy(&mut log, &mut io::stderr()).unwrap_or(0);
        }
    }

    /// Whether our own copy is alive.
    fn look(&mut self) -> bool {
        self.core.take_if(|core| !matches!(core.try_wait(), Ok(None)));
        self.show_log();
        self.core.is_some()
    }

    /// Shows its log, and starts it again if it dies. Returns if it has stopped for good.
    pub(super) async fn keep_up(&mut self, is_patient: bool) {
        let (mut restarts, mut last_start, mut stopped) = (0, Instant::now(), None);
        loop {
            sleep(PAUSE).await;
            if self.look() {
                continue;
            }
            let status = async { Run::open(self.dir.clone()).await?.status().await };
            let dir = quote(self.dir.to_string());
            match status.await.map(|status| status.state) {
                Ok(RunState::Running | RunState::Finished | RunState::Cancelled) => stopped = None,
                Ok(RunState::Dead) => {
                    restarts = if last_start.elapsed() < SHORT_LIFE { restarts + 1 } else { 1 };
                    if restarts > RESTARTS {
                        return say(format_args!(
                            "error: the core of {dir} keeps dying; `coaster resume {dir}` goes on"
                        ));
                    }
                    say(format_args!("warning: the core of {dir} has died, and is started again"));
                    last_start = Instant::now();
                    let started = spawn(self.words.clone(), Some(&self.dir)).await;
                    self.core = started.ok().and_then(Result::ok).map(|(core, _)| core);
                }
                _ if !is_patient => return,
                _ if stopped.is_some_and(|since: Instant| since.elapsed() > GRACE) => return,
                _ if stopped.is_some() => {}
                _ => {
                    stopped = Some(Instant::now());
                    say(format_args!(
                        "the command is ended in {} s, unless `coaster serve --detach --dir {dir}` goes on",
                        GRACE.as_secs()
                    ));
                }
            }
        }
    }

    /// For a run with nothing left but so many held jobs. Returns when its pilots have gone.
    pub(super) async fn stop(&mut self, held: u64) -> Result<()> {
        match &mut self.core {
            Some(core) => drop(core.stdin.take()),
            None => drop(Run::open(self.dir.clone()).await?.stop(held > 0).await?),
        }
        self.see_out().await;
        Ok(())
    }

    pub(super) async fn cancel(&mut self) -> Result<()> {
        Run::open(self.dir.clone()).await?.cancel().await?;
        self.see_out().await;
        Ok(())
    }

    async fn see_out(&mut self) {
        while self.look() {
            sleep(PAUSE / 25).await;
        }
    }
}
