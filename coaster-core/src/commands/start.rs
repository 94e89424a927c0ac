//! What `run`, `resume` and `serve` share: hosting a core, from its start to its exit code.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::time::Duration;

use coaster_engine::problem::Result;
use coaster_engine::units::Span;
use coaster_engine::{Ending, Event};
use coaster_service::driver::{Note, Opening, Prepared, Signals};
use coaster_service::messages::say_in_parting;
use coaster_service::relay::prompts;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use serde::{Deserialize, Serialize};

use super::detach::DetachArgs;
use super::halt::{Halt, Watch};
use super::intake::Stdin;
use super::joblog::JoblogPath;
use super::reporter::{Reporter, Style};
use super::{Exit, SiteArgs, abandoned, say};
use crate::slurm::{gatekeeper, winding_down};

/// How long output may hold up a core that has been told to go.
const PRINTING_PATIENCE: Duration = Duration::from_secs(2);

#[derive(clap::Args, Default)]
pub(super) struct CoreArgs {
    /// Run at most N tasks at once. On this machine, N is the number of slots
    #[arg(short = 'j', long, value_name = "N")]
    pub(super) jobs: Option<NonZeroU32>,
    /// Start no more tasks once N have failed [default: stop if a run's first 100 all fail]
    #[arg(long, value_name = "N")]
    pub(super) max_failures: Option<NonZeroU64>,
    /// End the run early, as with now,fail=1 or soon,success=5 or soon,fail=20%
    #[arg(long, value_name = "WHEN,WHAT", conflicts_with = "max_failures")]
    halt: Option<Halt>,
    /// Leave so long between the starts of two tasks, in seconds or such as 2m
    #[arg(long, value_name = "D", value_parser = parse_delay)]
    delay: Option<Duration>,
    /// Write a line for each task as it ends, in GNU parallel's columns; +FILE appends
    #[arg(long, value_name = "FILE", value_parser = JoblogPath::parse)]
    joblog: Option<JoblogPath>,
    #[command(flatten)]
    pub(super) detach: DetachArgs,
    #[command(flatten)]
    pub(super) sites: SiteArgs,
    /// What started the run, if not this command.
    #[arg(skip)]
    pub(super) client: Option<String>,
}

impl CoreArgs {
    /// Whether they change nothing of a run.
    pub(super) fn is_default(&self) -> bool {
        self.jobs.is_none()
            && self.failure_limit().is_none()
            && self.delay.is_none()
            && self.joblog.is_none()
            && self.sites == SiteArgs::default()
    }

    pub(super) fn failure_limit(&self) -> Option<u64> {
        self.halt.map(Halt::max_failures).or(self.max_failures).map(NonZeroU64::get)
    }

    /// `--delay 0` lifts an earlier one.
    pub(super) fn start_delay(&self, earlier: Option<Duration>) -> Option<Duration> {
        self.delay.or(earlier).filter(|delay| !delay.is_zero())
    }

    /// Whether tasks may start before stdin ends. A detached run gives its stdin up.
    pub(super) fn may_stream(&self) -> bool {
        !self.detach.is_detached && !self.halt.is_some_and(Halt::needs_total)
    }
}

/// No scheduler has this option, so a bare number can only mean what it does to GNU parallel.
fn parse_delay(text: &str) -> Result<Duration, String> {
    let unit = if text.parse::<f64>().is_ok() { "s" } else { "" };
    let zero = if text.starts_with('.') { "0" } else { "" };
    format!("{zero}{text}{unit}").parse().map(|Span(delay)| delay)
}

/// Kept in the store, so that a later core reads the site file as this one did.
#[derive(Serialize, Deserialize)]
pub(super) struct Invocation {
    pub(super) directory: PathBuf,
    pub(super) sites: SiteArgs,
}

/// What comes after the tasks that are in the store.
pub(super) enum More {
    Nothing,
    Stdin(Stdin),
    Submissions,
    /// Submissions, until this has come and no job is left.
    Jobs(LocalBoxFuture<'static, ()>),
    /// The core only clears the pilots away.
    Cancellation,
}

pub(super) async fn prepare(opening: Opening) -> Result<Prepared> {
    opening.prepare(crate::context::context()?.env).await
}

/// An ssh ignores Ctrl-C, so one that is still logging in must be ended from here.
pub(super) async fn unless_interrupted<T>(
    work: impl Future<Output = Result<T>>,
    undo: impl FnOnce(),
) -> Result<T> {
    let signals = Signals::catch()?;
    let exit = tokio::select! {
        biased;
        () = signals.interrupt.cancelled() => Exit::Interrupted,
        () = signals.terminate.cancelled() => Exit::Terminated,
        done = work => return done,
    };
    undo();
    std::process::exit(exit as i32)
}

pub(super) async fn host(
    prepared: Prepared,
    more: More,
    mut style: Style,
    &CoreArgs { detach, halt, ref joblog, .. }: &CoreArgs,
) -> Result<Exit> {
    let joblog = joblog.as_ref().map(JoblogPath::open).transpose()?;
    prepared.manual_hints().for_each(say);
    if detach.is_detached {
        Signals::catch()?.interrupt.run_until_cancelled(prompts::answered()).await;
    }
    style.hides_output |= detach.is_detached;
    let (dir, retired) = (prepared.dir().clone(), prepared.note(Note::Retired)?);
    let neighbours = if style.is_silent { Vec::new() } else { dir.neighbours() };
    let event = match more {
        More::Nothing => Some(Event::InputClosed),
        More::Cancellation => Some(Event::End(Ending::Cancelled)),
        More::Stdin(_) | More::Submissions | More::Jobs(_) => None,
    };
    let (mut core, handle, feed) = prepared.start(style.prints(), event)?;
    abandoned::warn_of(neighbours, handle.clone())?;
    detach.let_go(&dir, style.quiet)?;
    let watch = Watch::start(halt.unwrap_or(Halt::Never), feed.snapshots.clone(), handle.clone());
    if !matches!(more, More::Cancellation) {
        let takes_jobs = matches!(more, More::Submissions | More::Jobs(_));
        gatekeeper::start(handle.clone(), feed.snapshots.clone(), takes_jobs);
    }
    let reporter = Reporter::start(style, feed, handle.clone(), joblog, watch)?;
    let mut feeder = None;
    match more {
        More::Nothing => handle.close_input().await,
        More::Stdin(stdin) => feeder = Some(tokio::task::spawn_local(stdin.feed(handle))),
        More::Jobs(last_call) => {
            tokio::task::spawn_local(last_call.then(|()| winding_down::end_with_jobs(handle)));
        }
        More::Submissions | More::Cancellation => {}
    }

    let (ending, status) = core.run().await;
    let signals = Signals::catch()?;
    let patience = || async {
        // The pilots that were left can get no new core until this one has gone.
        if !matches!(ending, Ending::Left(_)) {
            signals.any().await;
        }
        tokio::time::sleep(PRINTING_PATIENCE).await;
    };
    let printing = async {
        tokio::select! {
            was_printed = reporter.finished() => Some(was_printed),
            () = patience() => None,
        }
    };
    let printed = core.linger(printing).await;
    let closed = core.close().await;
    let bad_line = feeder.and_then(FutureExt::now_or_never).and_then(|fed| fed.ok()?.err());
    let mut last_words = Vec::from_iter(closed.err().map(|problem| format!("warning: {problem}")));
    if let Some(problem) = &bad_line {
        last_words.push(format!(
            "error: {problem}\n  the tasks before that line were taken, and no others"
        ));
    }
    if printed.is_none() {
        let dir = dir.word();
        last_words
            .push(format!("not all output was printed; `coaster output {dir}` has what was kept"));
        last_words.into_iter().for_each(say_in_parting);
    } else if !last_words.is_empty() {
        tokio::select! {
            _ = tokio::task::spawn_blocking(|| last_words.into_iter().for_each(say)) => {}
            () = patience() => {}
        }
    }
    Ok(match ending {
        _ if printed == Some(true)
            && bad_line.is_none()
            && watch.has_succeeded(&ending, status.tasks) =>
        {
            Exit::Success
        }
        Ending::Interrupted | Ending::Cancelled => Exit::Interrupted,
        Ending::Stopped(_) | Ending::Left(_) => Exit::Unfinished,
        Ending::Complete if bad_line.is_some() => Exit::BadInput,
        Ending::Complete if printed.is_none() && signals.interrupt.is_cancelled() => {
            Exit::Interrupted
        }
        Ending::Complete if printed != Some(true) => Exit::Unfinished,
        Ending::Complete => Exit::without(retired, status.tasks),
    })
}
