//! `coaster results`: a row for each task or attempt, for programs, spreadsheets or people.

mod columns;
mod follow;
mod json;
mod sheet;
mod table;

use std::io::{self, BufWriter, Write};

use coaster_engine::State;
use coaster_engine::problem::{Problem, Result};
use coaster_protocol::Stream;
use coaster_service::api::{Row, Run, Wanted};
pub(super) use columns::Entry;
use columns::Extras;
pub(super) use follow::Follower;
pub(super) use json::Object;

use super::chosen::Chosen;
use super::outputs::Outputs;
use super::which::Which;
use super::{Exit, printed};
use crate::input::Numbers;

#[derive(clap::Args)]
pub(super) struct ResultsArgs {
    #[command(flatten)]
    which: Which,
    /// List only the failed tasks
    #[arg(long)]
    failed: bool,
    /// List only these tasks, such as 1-10,15
    #[arg(long, value_name = "ID", num_args = 1..)]
    task: Vec<Numbers>,
    /// One JSON object a line, CSV for a spreadsheet, or a table to read
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Jsonl)]
    format: Format,
    /// Print a JSON line for each task as it ends, with its stdout and stderr, until the last has
    #[arg(short, long, conflicts_with = "attempts")]
    follow: bool,
    #[command(flatten)]
    extras: Extras,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Jsonl,
    Csv,
    Table,
}

/// One format.
trait Listing {
    fn add(&mut self, entry: &Entry, to: &mut dyn Write) -> io::Result<()>;

    fn finish(&mut self, _to: &mut dyn Write) -> io::Result<()> {
        Ok(())
    }
}

pub(super) async fn results(
    ResultsArgs { which, failed, task, format, follow, extras }: ResultsArgs,
) -> Result<Exit> {
    let mut run = which.open().await?;
    if follow && format != Format::Jsonl {
        return Err(Problem::new("--follow prints JSON Lines").remedy("leave --format out"));
    } else if follow {
        return follow::follow(&mut run, &task, failed).await;
    }
    let mut chosen = Chosen::of(&mut run, &task, failed).await?;
    let mut listing: Box<dyn Listing> = match format {
        Format::Jsonl => Box::new(json::Lines(extras)),
        Format::Csv => {
            Box::new(sheet::Sheet::new(extras, columns::params(&mut run, &mut chosen).await?)?)
        }
        Format::Table => Box::new(table::Table::new(columns::params(&mut run, &mut chosen).await?)),
    };
    let mut stdout = BufWriter::with_capacity(64 << 10, io::stdout());
    let mut is_whole = true;
    while let Some(mut rows) = chosen.next_page(&mut run).await? {
        let numbers: Vec<Option<u32>>;
        (rows, numbers) = match extras.attempts {
            true => attempts(&mut run, rows).await?.into_iter().unzip(),
            false => rows.into_iter().map(|row| (row, None)).unzip(),
        };
        let wanted = |row: &Row, attempt| {
            let has_ended =
                !matches!(row.state, State::Queued | State::Running) && row.attempts > 0;
            (extras.with_output && has_ended).then_some(Wanted { task: row.id, attempt })
        };
        let all = rows.iter().zip(&numbers).filter_map(|(row, attempt)| wanted(row, *attempt));
        let mut outputs = Outputs::of(all.collect(), Stream::Stdout);
        for (row, attempt) in rows.into_iter().zip(numbers) {
            let text = match wanted(&row, attempt) {
                Some(wanted) => outputs.text(&mut run, wanted).await?,
                None => None,
            };
            let entry = Entry { row, attempt, stdout: text, stderr: None, value: None };
            if let failed @ Err(_) = listing.add(&entry, &mut stdout) {
                return printed(failed);
            }
        }
        is_whole &= outputs.lost.is_empty();
    }
    printed(listing.finish(&mut stdout).and_then(|()| stdout.flush()))?;
    Ok(if is_whole { Exit::Success } else { Exit::Unfinished })
}

/// A row for each attempt at these tasks, with its number.
pub(super) async fn attempts(run: &mut Run, tasks: Vec<Row>) -> Result<Vec<(Row, Option<u32>)>> {
    let earlier = run.earlier_attempts(tasks[0].id, tasks[tasks.len() - 1].id).await?;
    let mut all = Vec::new();
    for task in tasks {
        let from = earlier.partition_point(|attempt| attempt.id < task.id);
        let mut known = 0;
        for attempt in earlier[from..].iter().take_while(|attempt| attempt.id == task.id) {
            known = attempt.attempts;
            let Row { name, command, params, attempts, .. } = task.clone();
            all.push((Row { name, command, params, attempts, ..attempt.clone() }, Some(known)));
        }
        if task.state != State::Queued && (task.host.is_some() || task.attempts > known) {
            let number = Some(task.attempts);
            all.push((task, number));
        }
    }
    Ok(all)
}
