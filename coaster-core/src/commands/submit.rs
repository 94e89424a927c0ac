//! `coaster submit`: tasks for a standing service.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::path::PathBuf;
use std::time::Duration;

use coaster_engine::Tally;
use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::task::Requirements;
use coaster_engine::text::quote;
use coaster_protocol::TaskId;
use coaster_protocol::link::{self, Reader};
use coaster_service::api::{
    Cursor, Error, ErrorKind, PrintOrder, Run, RunDir, RunState, Selection,
};
use coaster_service::driver::catch_interrupt;
use coaster_service::intake::{Bulk, Demands, NewTask, Origin, Samples};
use coaster_service::messages::say_in_parting;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::reporter::{Style, summary, tell_of_gaps};
use super::tags::PageWriter;
use super::task_args::{TaskArgs, WantsArgs};
use super::{Exit, intake, printed, say};
use crate::input::Tasks;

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
    requirements: WantsArgs,
}

pub(super) async fn submit(
    SubmitArgs { tasks, dir, wait, style, requirements }: SubmitArgs,
) -> Result<Exit> {
    let remedy =
        format!("start it with `coaster serve --dir {} --detach`", quote(dir.to_string_lossy()));
    let dir = RunDir::find(Some(&dir)).map_err(|problem| problem.remedy(&remedy))?;
    let tasks = tasks.source(style.tag)?.open(&intake::reading(Some(dir.path()), false))?;
    let (source, defaults) = (tasks.origin.clone(), requirements.requirements());
    let origin = Origin { source, context: crate::context::context()?, defaults };
    let (spool, total, demands) = spool(tasks, &origin.defaults)?;
    let mut run = Run::open_as(dir, wait).await?;
    if !run.is_live() {
        return Err(Problem::new(format!("{} is not running", run.dir)).remedy(remedy));
    }
    let since = run.propose(demands).await?;
    let last = stage(&mut run, &origin, spool, total).await?;
    let interrupt = wait.then(|| catch_interrupt("its tasks may still run")).transpose()?;
    let ids = match total {
        0 => None,
        _ => match run.submit(origin, last).await {
            Ok(TaskId(first)) => Some(first..=first + (total as u32 - 1)),
            Err(Error { kind: ErrorKind::Unanswered, problem }) => {
                say(format_args!("error: {problem}"));
                return Ok(Exit::Unfinished);
            }
            Err(refusal) => return Err(refusal.into()),
        },
    };
    let ours = Selection { ids: Vec::from_iter(ids), since, order: style.order() };
    let ids = || ours.ids.iter().cloned().flatten();
    let Some(interrupt) = interrupt else {
        let mut stdout = BufWriter::new(std::io::stdout());
        let written = ids().try_for_each(|id| writeln!(stdout, "{id}"));
        return Ok(printed(written.and_then(|()| stdout.flush())).unwrap_or_else(submitted_but));
    };
    let followed =
        interrupt.run_until_cancelled(follow(&mut run, ours.clone(), total, style)).await;
    let exit = followed.unwrap_or(Ok(Exit::Interrupted)).unwrap_or_else(submitted_but);
    if exit == Exit::Interrupted {
        // A question may have been cut short on the old connection.
        run.reconnect(false).await?;
        let ids = Vec::from_iter(ids().map(TaskId));
        for some in ids.chunks(100_000).rev() {
            run.cancel_tasks(some.to_vec()).await?;
        }
        say_in_parting("interrupted");
    }
    Ok(exit)
}

fn submitted_but(problem: Problem) -> Exit {
    say_in_parting(format_args!(
        "error: {problem}\n  the tasks were submitted; see `coaster results`"
    ));
    Exit::Unfinished
}

/// Checks the whole input before any of it is submitted, in bounded memory.
fn spool(tasks: Tasks, defaults: &Requirements) -> Result<(File, u64, Demands)> {
    let place = format!("a temporary file in {}", std::env::temp_dir().display());
    let mut file = BufWriter::new(tempfile::tempfile().at(&place)?);
    let mut bulk = Bulk::default();
    let (mut samples, mut total, mut frame) = (Samples::default(), 0, Vec::new());
    for task in tasks.stream {
        let task = task?;
        bulk.add(std::slice::from_ref(&task), defaults)?;
        samples.add(&task.requirements.or(defaults), task.line);
        frame.clear();
        link::encode(&task, &mut frame);
        file.write_all(&frame).at(&place)?;
        total += 1;
    }
    let mut file = file.into_inner().at(&place)?;
    file.rewind()?;
    Ok((file, total, samples.finish(&tasks.origin)))
}

/// Sends all batches but the last, which it returns. The service stores none without that one.
async fn stage(run: &mut Run, origin: &Origin, spool: File, mut left: u64) -> Result<Vec<NewTask>> {
    let mut spool = Reader::with_capacity(tokio::fs::File::from_std(spool), BATCH_BYTES);
    while left > 0 {
        let batch: Vec<NewTask> = spool.receive_batch().await?;
        left -= batch.len() as u64;
        if left == 0 {
            return Ok(batch);
        }
        run.stage(origin.clone(), batch).await?;
    }
    Ok(Vec::new())
}

async fn follow(run: &mut Run, mut ours: Selection, total: u64, style: Style) -> Result<Exit> {
    let (mut tally, mut counted) = (Tally { queued: total, ..Tally::default() }, 0);
    let (mut cursor, began) = (Cursor::default(), Instant::now());
    let (mut has_lost_output, mut writer) = (false, PageWriter::new(style.tag));
    loop {
        let is_over = run.status().await?.state != RunState::Running;
        let (last, more) = run.finished(&ours, counted).await?;
        counted = last;
        tally.queued -= more.finished();
        tally.done += more.done;
        tally.failed += more.failed;
        tally.cancelled += more.cancelled;
        let is_last = tally.queued == 0 || (is_over && more.finished() == 0);
        if is_last && ours.order == PrintOrder::ById {
            ours.order = PrintOrder::ByIdWithGaps;
        }
        let mut has_more = style.prints();
        while has_more {
            let page = run.printable(&ours, cursor).await?;
            writer.look_up_tags(run, &page).await?;
            cursor = page.next;
            has_more = page.is_full;
            has_lost_output |= !page.lost.is_empty();
            // On another thread, so that a reader that has stalled cannot deafen us to Ctrl-C.
            let dir = run.dir.clone();
            let write = move || {
                writer.write(&page)?;
                tell_of_gaps(&dir, &page, "warning");
                Ok(writer)
            };
            writer = match spawn_blocking(write).await? {
                Ok(writer) => writer,
                Err(error) => return printed(Err(error)).map(|_| Exit::Interrupted),
            };
        }
        if is_last {
            break;
        }
        sleep((began.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(500)))
            .await;
    }
    if tally.queued > 0 {
        say_in_parting(format_args!(
            "error: {} ended before these tasks did; they run when it is served again",
            run.dir
        ));
        return Ok(Exit::Unfinished);
    }
    run.settle().await?;
    let warnings = run.warnings(&ours).await?;
    if !style.quiet || tally.done < total || warnings.count > 0 {
        let before = TaskId(ours.ids.first().map_or(0, |first| first.start() - 1));
        let mut failures = run.rows(before, true, usize::MAX).await?;
        failures.retain(|row| ours.ids.iter().any(|ids| ids.contains(&row.id.0)));
        let summary = summary(&run.dir, tally, began.elapsed(), &failures, &warnings);
        spawn_blocking(|| say(summary)).await?;
    }
    Ok(if has_lost_output { Exit::Unfinished } else { Exit::of(tally) })
}
