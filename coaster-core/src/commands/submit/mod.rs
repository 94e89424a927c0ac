//! `coaster submit`: tasks for a standing service.

mod sending;
mod waiting;

use std::io::{BufWriter, Write};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use coaster_engine::problem::{Problem, Result};
use coaster_engine::text::quote;
use coaster_protocol::TaskId;
use coaster_service::api::{Error, ErrorKind, Run, RunDir};
use coaster_service::driver::catch_interrupt;
use coaster_service::intake::{Demands, Origin};
use coaster_service::messages::say_in_parting;
use sending::Submission;
use tokio::sync::mpsc::{self, Receiver};
use waiting::Waiter;

use super::reporter::Style;
use super::task_args::{TaskArgs, WantsArgs};
use super::which::Which;
use super::{Exit, chosen, intake, printed, say};

pub(super) const USAGE: &str = "coaster submit [OPTIONS] [RUN] [FILE] [-- <COMMAND>...]";

#[derive(clap::Args)]
pub(super) struct SubmitArgs {
    #[command(flatten)]
    tasks: TaskArgs,
    /// The service's directory, which may also come first [default: the live run under ./coaster-runs]
    #[arg(long, value_name = "RUN")]
    dir: Option<PathBuf>,
    /// Print the tasks' output instead of their ids, and exit as `run` would
    #[arg(long)]
    wait: bool,
    /// With --wait, print a JSON line for each task as it ends, with its id, stdout and stderr
    #[arg(long, requires = "wait", conflicts_with_all = ["keep_order", "tag"])]
    json: bool,
    #[command(flatten)]
    style: Style,
    #[command(flatten, next_help_heading = "For tasks that do not say")]
    requirements: WantsArgs,
}

pub(super) async fn submit(
    SubmitArgs { mut tasks, dir, wait, json, style, requirements }: SubmitArgs,
) -> Result<Exit> {
    let path = dir.or_else(|| tasks.take_run());
    let option = path.as_ref().map(|path| format!(" --dir {}", quote(path.to_string_lossy())));
    let remedy = format!("start it with `coaster serve{} --detach`", option.unwrap_or_default());
    let dir = match &path {
        Some(path) => RunDir::find(Some(path)).map_err(|problem| problem.remedy(&remedy))?,
        None if RunDir::all().is_empty() => {
            return Err(Problem::new("no service is named").remedy(remedy));
        }
        None => Which::default().only_live().await?,
    };
    let is_streamed = tasks.is_stdin();
    let tasks = tasks.source(style.tag)?.open(&intake::reading(Some(dir.path()), is_streamed))?;
    let (source, defaults) = (tasks.origin.clone(), requirements.requirements());
    let origin = Origin { source, context: crate::context::context()?, defaults };
    let (whole, tasks) = match is_streamed {
        true => (None, Some(tasks)),
        false => (Some(Submission::of(tasks.stream, &origin)?), None),
    };
    let mut run = Run::open_as(dir, wait).await?;
    if !run.is_live() {
        return Err(Problem::new(format!("{} is not running", run.dir)).remedy(remedy));
    }
    let since = run.propose(Demands::default()).await?;
    let submissions = match tasks {
        Some(tasks) => {
            sending::stream(tasks, origin.clone(), run.status().await?.status.tasks.total() as u32)?
        }
        None => {
            let (only, submissions) = mpsc::channel(1);
            let _ = whole.map(|whole| only.try_send(Ok(whole)));
            submissions
        }
    };
    let mut feeder = Feeder { origin, submissions, is_open: true, taken: None, failure: None };
    let exit = match wait {
        true => feed_and_wait(&mut run, &mut feeder, Waiter::new(style, json, since)).await,
        false => feed(&mut run, &mut feeder).await,
    };
    let exit = exit.unwrap_or_else(|problem| {
        say_in_parting(format_args!(
            "error: {problem}\n  the tasks were submitted; see `coaster results {}`",
            run.dir.word()
        ));
        Exit::Unfinished
    });
    let Some(Error { kind, problem }) = feeder.failure else { return Ok(exit) };
    let earlier = feeder.taken.map(|line| {
        format!("\n  the tasks up to {}{line} were taken, and no others", feeder.origin.source)
    });
    say(format_args!("error: {problem}{}", earlier.unwrap_or_default()));
    Ok(if kind == ErrorKind::Unanswered { Exit::Unfinished } else { Exit::BadInput })
}

struct Feeder {
    origin: Origin,
    submissions: Receiver<Result<Submission>>,
    is_open: bool,
    /// The line of the last task that the service has taken.
    taken: Option<u64>,
    /// What ended the input early.
    failure: Option<Error>,
}

impl Feeder {
    /// Takes what came of waiting for a submission, and returns its ids.
    async fn send(
        &mut self,
        run: &mut Run,
        next: Option<Result<Submission>>,
    ) -> Option<RangeInclusive<u32>> {
        self.is_open = next.is_some();
        let next = next?;
        let last_line = next.as_ref().ok().map(|it| it.last_line);
        let sent = match next {
            Ok(submission) => submission.send(run, &self.origin).await,
            Err(problem) => Err(problem.into()),
        };
        self.is_open =
            sent.is_ok() && !(self.submissions.is_closed() && self.submissions.is_empty());
        let ids = sent.map_err(|error| self.failure = Some(error)).ok()??;
        self.taken = last_line;
        Some(ids)
    }
}

async fn feed(run: &mut Run, feeder: &mut Feeder) -> Result<Exit> {
    while feeder.is_open {
        let next = feeder.submissions.recv().await;
        let mut ids = feeder.send(run, next).await.into_iter().flatten();
        let mut stdout = BufWriter::new(std::io::stdout());
        printed(ids.try_for_each(|id| writeln!(stdout, "{id}")).and_then(|()| stdout.flush()))?;
    }
    Ok(Exit::Success)
}

async fn feed_and_wait(run: &mut Run, feeder: &mut Feeder, mut waiter: Waiter) -> Result<Exit> {
    let interrupt = catch_interrupt("its tasks may still run")?;
    let mut next = interrupt.run_until_cancelled(feeder.submissions.recv()).await;
    let exit = loop {
        // A submission is never cut short, or its tasks could not be cancelled.
        if let Some(next) = next.take().filter(|_| !interrupt.is_cancelled())
            && let Some(ids) = feeder.send(run, next).await
        {
            waiter.add(ids);
        }
        if feeder.failure.is_some() && feeder.taken.is_none() {
            return Ok(Exit::BadInput);
        }
        let look = async {
            if let Some(exit) = waiter.look(run, feeder.is_open).await? {
                return Ok(Some(exit));
            }
            tokio::select! {
                more = feeder.submissions.recv(), if feeder.is_open => next = Some(more),
                () = waiter.reminder.pause() => {}
            }
            Result::<_>::Ok(None)
        };
        if let Some(exit) =
            interrupt.run_until_cancelled(look).await.unwrap_or(Ok(Some(Exit::Interrupted)))?
        {
            break exit;
        }
    };
    if exit == Exit::Interrupted {
        // A question may have been cut short on the old connection.
        run.reconnect(false).await?;
        let ids = Vec::from_iter(waiter.ours.ids.into_iter().flatten().map(TaskId));
        chosen::cancel(run, &ids).await?;
        say_in_parting("interrupted");
    }
    Ok(exit)
}
