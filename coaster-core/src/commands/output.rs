//! `coaster output`.

use std::io::{self, BufWriter, Write};
use std::num::NonZeroU32;
use std::time::Duration;

use coaster_engine::State;
use coaster_engine::problem::{Problem, Result};
use coaster_engine::text::count;
use coaster_protocol::{Stream, TaskId};
use coaster_service::api::{Cursor, Row, Run, RunState, Wanted};

use super::chosen::Chosen;
use super::outputs::Outputs;
use super::summary::tell_of_gaps;
use super::tags::Tagged;
use super::wait::Reminder;
use super::which::Which;
use super::{Exit, printed, say};
use crate::input::Numbers;

#[derive(clap::Args)]
pub(super) struct OutputArgs {
    #[command(flatten)]
    which: Which,
    /// The tasks' ids, such as 7 or 1-10,15 [default: all]
    #[arg(long, value_name = "ID")]
    task: Vec<Numbers>,
    /// Print only that of the failed tasks
    #[arg(long)]
    failed: bool,
    /// Print stderr instead of stdout
    #[arg(long)]
    stderr: bool,
    /// Begin each line with its task's id and a tab
    #[arg(long)]
    tag: bool,
    /// Print that of this attempt, from 1 [default: the last]
    #[arg(long, value_name = "N")]
    attempt: Option<NonZeroU32>,
    /// Go on printing until the task has ended. Several tasks are followed one after the other
    #[arg(short, long, conflicts_with_all = ["attempt", "failed"])]
    follow: bool,
}

pub(super) async fn output(arguments: OutputArgs) -> Result<Exit> {
    let mut run = arguments.which.open().await?;
    let stream = if arguments.stderr { Stream::Stderr } else { Stream::Stdout };
    let attempt = arguments.attempt.map(NonZeroU32::get);
    let wanted = |row: &Row| Wanted { task: row.id, attempt };
    let mut chosen = Chosen::of(&mut run, &arguments.task, arguments.failed).await?;
    let mut stdout = BufWriter::with_capacity(64 << 10, io::stdout());
    let mut gaps = Gaps::default();
    while let Some(mut rows) = chosen.next_page(&mut run).await? {
        let is_unfinished = |row: &Row| matches!(row.state, State::Queued | State::Running);
        let first_unfinished = rows.iter().position(is_unfinished).filter(|_| arguments.follow);
        let unfinished = rows.split_off(first_unfinished.unwrap_or(rows.len()));
        let mut outputs = Outputs::of(rows.iter().map(wanted).collect(), stream);
        for row in &rows {
            let mut lines = Tagged::with(arguments.tag.then(|| row.id.to_string()));
            let mut is_silent = true;
            while let Some(piece) = outputs.next_piece(&mut run, wanted(row)).await? {
                is_silent = false;
                if let failed @ Err(_) = lines.write(&mut stdout, &piece) {
                    return printed(failed);
                }
            }
            if let failed @ Err(_) = lines.finish(&mut stdout) {
                return printed(failed);
            }
            if is_silent {
                gaps.note_silence(row, attempt);
            }
        }
        gaps.is_unfinished |= !outputs.lost.is_empty();
        for row in unfinished {
            match follow(&mut run, row.id, stream, arguments.tag, &mut stdout).await? {
                Ok(true) => {}
                Ok(false) => return Ok(Exit::Unfinished),
                Err(error) => return printed(Err(error)),
            }
        }
    }
    printed(stdout.flush())?;
    Ok(gaps.tell())
}

/// Prints a task's output as it comes. Returns whether that was all of it.
async fn follow(
    run: &mut Run,
    task: TaskId,
    stream: Stream,
    is_tagged: bool,
    stdout: &mut impl Write,
) -> Result<io::Result<bool>> {
    let (mut lines, dir) = (Tagged::with(is_tagged.then(|| task.to_string())), run.dir.word());
    let (mut attempt, mut position, mut is_cut) = (None, 0, false);
    let mut reminder = Reminder::first_after(Duration::from_secs(2));
    loop {
        let is_over = run.status().await?.state != RunState::Running;
        let row = run.row(task).await?.ok_or(Problem::new("the task has gone"))?;
        let number = *attempt.get_or_insert(row.attempts + u32::from(row.state == State::Queued));
        let wanted = vec![Wanted { task, attempt: Some(number) }];
        let mut page = run.outputs(wanted, stream, Cursor::within(stream, position)).await?;
        position += page.pieces.iter().map(|piece| piece.bytes.len() as u64).sum::<u64>();
        let written = page.pieces.iter().try_for_each(|piece| lines.write(stdout, &piece.bytes));
        if let Err(error) = written.and_then(|()| stdout.flush()) {
            return Ok(Err(error));
        }
        page.cut.retain(|_| !std::mem::replace(&mut is_cut, true));
        tell_of_gaps(&run.dir, &page, "warning");
        match row.state {
            _ if !page.lost.is_empty() => return Ok(Ok(false)),
            _ if page.is_full => {}
            _ if row.attempts > number => {
                say(format_args!("task {task} starts again, as attempt {}", row.attempts));
                (attempt, position, is_cut) = (Some(row.attempts), 0, false);
            }
            State::Queued | State::Running if is_over => {
                say(format_args!("error: {dir} is not running, and task {task} has not ended"));
                return Ok(Ok(false));
            }
            State::Queued | State::Running => {
                if row.state == State::Queued && reminder.is_due() {
                    say(format_args!(
                        "task {task} is queued; `coaster explain {dir} --task {task}` says why"
                    ));
                }
                reminder.pause().await;
            }
            _ => return Ok(lines.finish(stdout).and(stdout.flush()).map(|()| true)),
        }
    }
}

/// Tells tasks that have not run from those that printed nothing.
#[derive(Default)]
struct Gaps {
    first: Option<String>,
    others: u64,
    is_unfinished: bool,
}

impl Gaps {
    fn note_silence(&mut self, row: &Row, attempt: Option<u32>) {
        let why = match (row.state, attempt) {
            (_, Some(number)) if number > row.attempts => {
                format!("of attempt {number}: it has had {}", count(row.attempts, "attempt"))
            }
            (_, Some(number)) if number < row.attempts => return,
            (State::Running, _) => "yet: it is still running".to_owned(),
            (State::Queued, None) => "yet: it is queued".to_owned(),
            (State::Cancelled, _) if row.attempts == 0 => {
                "yet: it was cancelled before it started".to_owned()
            }
            _ => return,
        };
        self.is_unfinished |= row.state != State::Running;
        self.others += u64::from(self.first.is_some());
        self.first.get_or_insert_with(|| format!("task {} has no output {why}", row.id));
    }

    fn tell(self) -> Exit {
        match (self.first, self.others) {
            (Some(first), 0) => say(first),
            (Some(first), others) => {
                say(format_args!("{first}; nor is there any of {others} more"))
            }
            (None, _) => {}
        }
        if self.is_unfinished { Exit::Unfinished } else { Exit::Success }
    }
}
