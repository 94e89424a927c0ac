//! `coaster output`.

use std::io::{self, BufWriter, Write};
use std::num::NonZeroU32;

use coaster_engine::State;
use coaster_engine::problem::Result;
use coaster_engine::text::count;
use coaster_protocol::Stream;
use coaster_service::api::{Row, Wanted};

use super::chosen::Chosen;
use super::inspect::Which;
use super::outputs::Outputs;
use super::tags::Tagged;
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
}

pub(super) async fn output(arguments: OutputArgs) -> Result<Exit> {
    let mut run = arguments.which.open().await?;
    let stream = if arguments.stderr { Stream::Stderr } else { Stream::Stdout };
    let attempt = arguments.attempt.map(NonZeroU32::get);
    let wanted = |row: &Row| Wanted { task: row.id, attempt };
    let mut chosen = Chosen::of(&mut run, &arguments.task, arguments.failed).await?;
    let mut stdout = BufWriter::with_capacity(64 << 10, io::stdout());
    let mut gaps = Gaps::default();
    while let Some(rows) = chosen.next_page(&mut run).await? {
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
    }
    printed(stdout.flush())?;
    Ok(gaps.tell())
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
