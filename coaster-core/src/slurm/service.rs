//! The service, as the look-alikes ask it. While it restarts they wait, and then fail as with a
//! busy Slurm. A dead core's record cannot say which jobs run, so it answers only for ended ones.

use std::time::{Duration, Instant};

use coaster_protocol::TaskId;
use coaster_service::api::{self, Bundles, ErrorKind, Run, RunDir, RunState};
use coaster_service::messages::say;
use tokio::time::{sleep, timeout};

use super::failure::{Failure, Result};
use super::folder;
use super::job::{Job, Spec, id_offset};
use super::syntax::array::JobRef;

/// Slurm's own, and less than the 10 s that Parsl and Nextflow allow a command.
pub(super) const FOR_QUESTIONS: Duration = Duration::from_secs(9);
/// Few clients try a change again.
pub(super) const FOR_CHANGES: Duration = Duration::from_secs(60);

const PAUSE: Duration = Duration::from_millis(200);

pub(super) struct Service {
    dir: RunDir,
    run: Option<Run>,
}

impl Service {
    pub(super) fn find() -> Result<Service> {
        Ok(Service { dir: folder::run()?, run: None })
    }

    /// Repeats `work` until it gives a value, or is refused. It is told when patience has run out.
    pub(super) async fn ask<T>(
        &mut self,
        patience: Duration,
        mut work: impl AsyncFnMut(&mut Run, bool) -> Result<Option<T>, api::Error>,
    ) -> Result<T> {
        let (began, mut has_warned) = (Instant::now(), false);
        loop {
            let is_last = began.elapsed() >= patience;
            let attempt = async {
                let run = match self.run.take() {
                    Some(run) => run,
                    None => Run::open(self.dir.clone()).await?,
                };
                work(self.run.insert(run), is_last).await
            };
            let why = match timeout(FOR_CHANGES, attempt).await {
                Ok(Ok(Some(value))) => return Ok(value),
                Ok(Err(error)) if error.kind == ErrorKind::Refused => return Err(error.into()),
                Ok(Err(error)) => error.problem.what,
                Ok(Ok(None)) => format!("{} is not running", self.dir),
                Err(_) => format!("{} does not answer", self.dir),
            };
            let is_over = match self.run.take().filter(|run| !run.is_live()) {
                Some(mut run) => run.status().await.is_ok_and(|status| {
                    matches!(status.state, RunState::Finished | RunState::Cancelled)
                }),
                None => false,
            };
            let is_long = began.elapsed() > FOR_QUESTIONS;
            if is_last || (is_over && is_long) || began.elapsed() > patience + FOR_CHANGES / 2 {
                let dir = &self.dir;
                return Err(Failure::error(format_args!(
                    "{why}; see `coaster status {dir}`\nSocket timed out on send/recv operation"
                )));
            }
            if is_long && patience > FOR_QUESTIONS && !std::mem::replace(&mut has_warned, true) {
                say(format_args!("{why}; waiting for it"));
            }
            sleep(PAUSE).await;
        }
    }

    /// Whether its directory is still there.
    pub(super) fn exists(&self) -> bool {
        RunDir::find(Some(self.dir.path())).is_ok()
    }

    /// Lets the connection go.
    pub(super) fn rest(&mut self) {
        self.run = None;
    }

    /// Those of `wanted`, and perhaps others. With nothing wanted, those of `otherwise`.
    pub(super) async fn jobs(
        &mut self,
        wanted: &[JobRef],
        otherwise: Bundles,
        patience: Duration,
    ) -> Result<Vec<Job>> {
        self.ask(patience, async |run, is_last| {
            // Or a job that has just started could be told that it is pending.
            run.settle().await?;
            let mut which = otherwise.clone();
            if !wanted.is_empty() {
                let offset = id_offset(&run.status().await?.job_prefix);
                let tasks = wanted.iter().filter_map(|job| job.id.checked_sub(offset));
                which = Bundles::Around(tasks.map(TaskId).collect());
            }
            let roster = run.roster(&which).await?;
            let jobs = Job::all_of(roster.bundles);
            let have_ended =
                || jobs.iter().flat_map(Job::elements).all(|it| it.state().has_ended());
            // A new core may wait long for a worker that has gone.
            let is_sure = roster.knows_what_runs || have_ended() || (is_last && run.is_live());
            Ok(is_sure.then_some(jobs))
        })
        .await
    }

    /// If the core dies before it answers, the next is asked for the change too.
    pub(super) async fn change(
        &mut self,
        mut work: impl AsyncFnMut(&mut Run) -> Result<(), api::Error>,
    ) -> Result<()> {
        let change =
            async |run: &mut Run, _| Ok(work(run).await.map(|()| run.is_live())?.then_some(()));
        self.ask(FOR_CHANGES, change).await
    }
}

/// The least that has the jobs of these names. With none, that is all.
pub(super) fn named(names: &[&str]) -> Bundles {
    match names {
        [] => Bundles::All,
        _ => Bundles::Labelled(names.iter().map(|name| Spec::mark_of_name(name)).collect()),
    }
}
