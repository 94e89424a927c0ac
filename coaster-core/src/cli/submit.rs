//! `coaster submit`: tasks for a standing service.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::path::PathBuf;
use std::time::Duration;

use coaster_worker::link::{self, Reader};
use coaster_worker::protocol::TaskId;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use super::reporter::{Style, summary, write_page};
use super::task_args::{TaskArgs, WantsArgs};
use super::{Exit, intake, print, printed, say};
use crate::engine::Tally;
use crate::problem::{At, Problem, Result};
use crate::service::{Answer, Query, Run, RunState, UNANSWERED};
use crate::store::{Cursor, PrintOrder, RunDir, Selection};
use crate::task::{Demands, NewTask, Origin, Samples, Tasks, Wants};
use crate::text::{count, quote};

/// With the longest task and the largest environment, a batch still fits a frame.
const BATCH_BYTES: usize = 256 << 10;

#[derive(clap::Args)]
pub(super) struct SubmitArgs {
    #[command(flatten)]
    tasks: TaskArgs,
    /// The service's directory
    #[arg(long, value_name = "RUN")]
    dir: PathBuf,
    /// Print the tasks' output instead of their ids, and exit as `run` would
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    style: Style,
    #[command(flatten, next_help_heading = "For tasks that do not say")]
    wants: WantsArgs,
}

pub(super) async fn submit(
    SubmitArgs { tasks, dir, wait, style, wants }: SubmitArgs,
) -> Result<Exit> {
    let remedy =
        format!("start it with `coaster serve --dir {} --detach`", quote(dir.to_string_lossy()));
    let dir = RunDir::find(Some(&dir)).map_err(|problem| problem.remedy(&remedy))?;
    let origin = Origin { context: intake::context()?, defaults: wants.wants() };
    let (spool, total, demands) = spool(tasks.source()?.open()?, &origin.defaults)?;
    let mut run = Run::open(dir).await?;
    if !run.is_live() {
        return Err(Problem::new(format!("{} is not running", run.dir)).remedy(remedy));
    }
    let mut interrupt = wait.then(|| signal(SignalKind::interrupt())).transpose()?;
    let mut ours =
        Selection { ids: Vec::new(), since: run.offer(demands).await?, order: style.order() };
    let sent = send(&mut run, &origin, spool, total, &mut ours, !wait).await;
    let ids = || ours.ids.iter().cloned().flatten();
    if let Err(problem) = sent {
        let accepted = ids().count() as u64;
        say(format_args!(
            "error: {problem}\n  the first {} of {total} were accepted",
            count(accepted, "task")
        ));
        // A service that is still there has refused them, and so stored none.
        let is_refusal = accepted == 0 && !problem.what.starts_with(UNANSWERED);
        return Ok(if is_refusal { Exit::BadInput } else { Exit::Unfinished });
    }
    let Some(interrupt) = &mut interrupt else { return Ok(Exit::Success) };
    let exit = tokio::select! {
        exit = follow(&mut run, ours.clone(), total, style) => exit.unwrap_or_else(|problem| {
            say(format_args!("error: {problem}\n  the tasks were submitted; see `coaster results`"));
            Exit::Unfinished
        }),
        _ = interrupt.recv() => Exit::Interrupted,
    };
    if exit == Exit::Interrupted {
        // A question may have been cut short on the old connection.
        let (mut run, ids) = (Run::open(run.dir).await?, Vec::from_iter(ids().map(TaskId)));
        for some in ids.chunks(100_000).rev() {
            run.cancel_tasks(some.to_vec()).await?;
        }
        say("interrupted");
    }
    Ok(exit)
}

/// Checks the whole input before any of it is submitted, in bounded memory.
fn spool(tasks: Tasks, defaults: &Wants) -> Result<(File, u64, Demands)> {
    let mut file = BufWriter::new(tempfile::tempfile().at("cannot make a temporary file")?);
    let (mut samples, mut total, mut frame) = (Samples::default(), 0, Vec::new());
    for task in tasks.stream {
        let task = task?;
        samples.add(&task.wants.or(defaults), task.line);
        frame.clear();
        link::encode(&task, &mut frame);
        file.write_all(&frame)?;
        total += 1;
    }
    let mut file = file.into_inner()?;
    file.rewind()?;
    Ok((file, total, samples.finish(&tasks.origin)))
}

async fn send(
    run: &mut Run,
    origin: &Origin,
    spool: File,
    mut left: u64,
    ours: &mut Selection,
    prints_ids: bool,
) -> Result<()> {
    let mut spool = Reader::with_capacity(tokio::fs::File::from_std(spool), BATCH_BYTES);
    while left > 0 {
        let batch: Vec<NewTask> = spool.receive_batch().await?;
        let size = batch.len() as u32;
        let TaskId(mut first) = run.submit(origin.clone(), batch).await?;
        let last = first + size - 1;
        let ids: String =
            (first..=last).filter(|_| prints_ids).map(|id| format!("{id}\n")).collect();
        if let Some(before) = ours.ids.pop_if(|before| before.end() + 1 == first) {
            first = *before.start();
        }
        ours.ids.push(first..=last);
        left -= u64::from(size);
        print(ids)?;
    }
    Ok(())
}

async fn follow(run: &mut Run, mut ours: Selection, total: u64, style: Style) -> Result<Exit> {
    let (mut tally, mut counted) = (Tally { queued: total, ..Tally::default() }, 0);
    let (mut cursor, began) = (Cursor::default(), Instant::now());
    let has_ended =
        |answer| !matches!(answer, Answer::Status(status) if status.state == RunState::Running);
    loop {
        let is_over = has_ended(run.ask(Query::Status).await?);
        let Answer::Finished(last, more) = run.ask(Query::Finished(ours.clone(), counted)).await?
        else {
            return Err(Answer::unexpected());
        };
        (counted, tally) = (
            last,
            Tally {
                queued: tally.queued - more.finished(),
                done: tally.done + more.done,
                failed: tally.failed + more.failed,
                cancelled: tally.cancelled + more.cancelled,
                running: 0,
            },
        );
        let is_last = tally.queued == 0 || (is_over && more.finished() == 0);
        if is_last && ours.order == PrintOrder::ById {
            ours.order = PrintOrder::ByIdWithGaps;
        }
        let mut has_more = style.prints();
        while has_more {
            let Answer::Output(page) = run.ask(Query::Printable(ours.clone(), cursor)).await?
            else {
                return Err(Answer::unexpected());
            };
            if let failed @ Err(_) = write_page(&page) {
                return printed(failed).map(|_| Exit::Interrupted);
            }
            (cursor, has_more) = (page.next, page.is_full);
        }
        if is_last {
            break;
        }
        sleep((began.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(500)))
            .await;
    }
    if tally.queued > 0 {
        say(format_args!(
            "error: {} ended before these tasks did; they run when it is served again",
            run.dir
        ));
        return Ok(Exit::Unfinished);
    }
    let Answer::Warnings(warnings) = run.ask(Query::Warnings(ours.clone())).await? else {
        return Err(Answer::unexpected());
    };
    if !style.quiet || tally.done < total || warnings.count > 0 {
        let before = TaskId(ours.ids.first().map_or(0, |first| first.start() - 1));
        let mut failures = run.rows(before, true).await?;
        failures.retain(|row| ours.ids.iter().any(|ids| ids.contains(&row.id.0)));
        say(summary(&run.dir, tally, began.elapsed(), &failures, &warnings));
    }
    Ok(Exit::of(tally))
}
