//! `coaster status`, `results`, `output` and `report`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;

use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::text::{count, printable, printable_json};
use coaster_engine::{State, Status};
use coaster_protocol::{Stream, TaskId};
use coaster_service::api::{Cursor, Row, Run, RunDir, RunState, RunStatus, is_live};
use futures_util::future::join_all;

use super::reporter::tell_of_gaps;
use super::{Exit, abandoned, print, printed, say};

#[derive(clap::Args)]
pub(super) struct Which {
    /// The run's directory [default: the newest under ./coaster-runs]
    run: Option<PathBuf>,
}

impl Which {
    pub(super) fn dir(&self) -> Result<RunDir> {
        RunDir::find(self.run.as_deref())
    }

    pub(super) async fn open(&self) -> Result<Run> {
        Ok(Run::open(self.dir()?).await?)
    }

    /// For commands that change a run, where a guess could end the wrong one.
    pub(super) async fn open_only_live(&self) -> Result<Run> {
        let if_live = async |dir: RunDir| is_live(&dir).await.then_some(dir);
        let all = if self.run.is_none() { RunDir::all() } else { Vec::new() };
        let live =
            Vec::from_iter(join_all(all.into_iter().map(if_live)).await.into_iter().flatten());
        match &live[..] {
            [] => self.open().await,
            [only] => Ok(Run::open(only.clone()).await?),
            several => {
                let names: Vec<String> = several.iter().map(RunDir::to_string).collect();
                Err(Problem::new("several runs are live")
                    .remedy(format!("name one of {}", names.join(", "))))
            }
        }
    }
}

#[derive(clap::Args)]
pub(super) struct StatusArgs {
    #[command(flatten)]
    which: Which,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) async fn status(arguments: StatusArgs) -> Result<Exit> {
    let mut run = arguments.which.open().await?;
    let RunStatus { state, reason, job_prefix, status: Status { tasks, sites } } =
        run.status().await?;
    let left: u32 = sites.iter().map(|site| site.pilots.queued + site.pilots.running).sum();
    let is_stale = state == RunState::Dead || (!run.is_live() && left > 0);
    let warning = async |dir: RunDir| Some((dir.to_string(), abandoned::warning(&dir).await?));
    let (dead_runs, warnings): (Vec<_>, Vec<_>) =
        join_all(run.dir.neighbours().into_iter().map(warning)).await.into_iter().flatten().unzip();
    let json = serde_json::json!({
        "run": run.dir.to_string(), "state": state, "reason": reason, "job_prefix": job_prefix, "tasks": tasks, "sites": sites,
        "stale": is_stale, "dead_runs": dead_runs,
    });
    if arguments.json {
        return print(printable_json(&format!("{json}\n")));
    }
    let mut text = format!("{}: {}", run.dir, json["state"].as_str().unwrap_or_default());
    text.extend(reason.map(|reason| format!(": {reason}")));
    text += &format!(
        "\ntasks: {} queued, {} running, {} done, {} failed, {} cancelled",
        tasks.queued, tasks.running, tasks.done, tasks.failed, tasks.cancelled
    );
    if is_stale {
        text += " (stale: as its core last stored them)";
    }
    for site in sites.iter().filter(|_| run.is_live()) {
        text += &format!(
            "\nsite {}: {} running, {} queued; {} of {} in use",
            site.name,
            count(site.pilots.running, "pilot"),
            site.pilots.queued,
            site.slots.used,
            count(site.slots.total, "slot"),
        );
        text.extend(site.waiting.iter().map(|why| format!("\n  {why}")));
    }
    if !run.is_live() && (tasks.queued > 0 || left > 0) {
        let dir = coaster_engine::text::quote(run.dir.to_string());
        text += &format!("\n`coaster resume {dir}` goes on with it");
        if left > 0 {
            text += &format!(
                ", and `coaster cancel {dir}` removes the {} that it left",
                count(left, "pilot")
            );
        }
    }
    text.extend(warnings.iter().map(|warning| format!("\nwarning: {warning}")));
    print(printable(&text) + "\n")
}

#[derive(clap::Args)]
pub(super) struct ResultsArgs {
    #[command(flatten)]
    which: Which,
    /// List only the failed tasks
    #[arg(long)]
    failed: bool,
    /// List only these tasks
    #[arg(long, value_name = "ID", num_args = 1.., value_delimiter = ',')]
    task: Vec<u32>,
    /// One JSON object a line, or a table for a spreadsheet
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Jsonl)]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Jsonl,
    Csv,
}

const CSV_HEADER: &str = "id,name,command,state,exit_code,signal,error,attempts,site,pilot,host,\
    started,ended,cpu_seconds,max_rss_bytes,warning\n";

pub(super) async fn results(arguments: ResultsArgs) -> Result<Exit> {
    let mut run = arguments.which.open().await?;
    let mut page = Vec::from(if arguments.format == Format::Csv { CSV_HEADER } else { "" });
    let is_terminal = io::stdout().is_terminal();
    let mut after = Some(TaskId(0));
    while let Some(previous) = after {
        let rows = match arguments.task.is_empty() {
            true => run.rows(previous, arguments.failed, usize::MAX).await?,
            false => named_rows(&mut run, &arguments.task, arguments.failed).await?,
        };
        after = rows.last().map(|row| row.id).filter(|_| arguments.task.is_empty());
        if arguments.format == Format::Csv {
            let mut table = csv::WriterBuilder::new().has_headers(false).from_writer(&mut page);
            rows.into_iter()
                .try_for_each(|row| table.serialize(for_spreadsheet(row, is_terminal)))?;
        } else {
            for row in rows {
                page.extend(printable_json(&serde_json::to_string(&row)?).as_bytes());
                page.push(b'\n');
            }
        }
        if let failed @ Err(_) = io::stdout().write_all(&std::mem::take(&mut page)) {
            return printed(failed);
        }
    }
    Ok(Exit::Success)
}

async fn named_rows(run: &mut Run, ids: &[u32], only_failed: bool) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for &id in ids {
        let row = run.row(TaskId(id)).await?;
        rows.push(row.ok_or_else(|| Problem::new(format!("{} has no task {id}", run.dir)))?);
    }
    rows.retain(|row| !only_failed || row.state == State::Failed);
    Ok(rows)
}

/// Marks as text the cells that a spreadsheet would run as formulas. A file gets the very
/// characters, and a terminal none that could drive it.
fn for_spreadsheet(mut row: Row, is_terminal: bool) -> Row {
    let optional = [&mut row.name, &mut row.error, &mut row.site, &mut row.host, &mut row.warning];
    for cell in optional.into_iter().flatten().chain([&mut row.command]) {
        if cell.starts_with(['\t', '\r']) || cell.trim_start().starts_with(['=', '+', '-', '@']) {
            cell.insert(0, '\'');
        }
        if is_terminal {
            *cell = printable(cell);
        }
    }
    row
}

#[derive(clap::Args)]
pub(super) struct OutputArgs {
    #[command(flatten)]
    which: Which,
    /// The task's id, from 1
    #[arg(long, value_name = "ID")]
    task: u32,
    /// Print its stderr instead of its stdout
    #[arg(long)]
    stderr: bool,
}

pub(super) async fn output(arguments: OutputArgs) -> Result<Exit> {
    let mut run = arguments.which.open().await?;
    let stream = if arguments.stderr { Stream::Stderr } else { Stream::Stdout };
    let mut stdout = BufWriter::new(io::stdout());
    let mut from = Cursor::default();
    loop {
        let page = run.output(TaskId(arguments.task), stream, from).await?;
        let written = page.pieces.iter().try_for_each(|(_, bytes)| stdout.write_all(bytes));
        if written.is_err() || !page.is_full {
            printed(written.and_then(|()| stdout.flush()))?;
            tell_of_gaps(&run.dir, &page, "warning");
            return match (page.lost.is_empty(), page.next == Cursor::default()) {
                (false, _) => Ok(Exit::Unfinished),
                (true, true) => explain_silence(&mut run, arguments.task).await,
                (true, false) => Ok(Exit::Success),
            };
        }
        from = page.next;
    }
}

/// Tells a task that has not run from one that printed nothing.
async fn explain_silence(run: &mut Run, id: u32) -> Result<Exit> {
    let (why, exit) = match named_rows(run, &[id], false).await?.first() {
        Some(Row { state: State::Running, .. }) => ("yet: it is still running", Exit::Success),
        Some(Row { state: State::Queued, .. }) => ("yet: it is queued", Exit::Unfinished),
        Some(Row { state: State::Cancelled, attempts: 0, .. }) => {
            ("yet: it was cancelled before it started", Exit::Unfinished)
        }
        _ => return Ok(Exit::Success),
    };
    say(format_args!("task {id} has no output {why}"));
    Ok(exit)
}

#[derive(clap::Args)]
pub(super) struct ReportArgs {
    #[command(flatten)]
    which: Which,
    /// The HTML file to write
    #[arg(short, long, value_name = "FILE", default_value = "report.html")]
    output: PathBuf,
}

pub(super) async fn report(ReportArgs { which, output }: ReportArgs) -> Result<Exit> {
    let page = crate::report::run_page(&mut which.open().await?).await?;
    std::fs::write(&output, page).at(output.display())?;
    say(format_args!("wrote {}", output.display()));
    Ok(Exit::Success)
}
