//! `coaster list` and `coaster clean`: the runs in this directory.

use std::path::PathBuf;

use coaster_engine::problem::{Problem, Result};
use coaster_engine::text::{brief, count, printable_json};
use coaster_engine::units::Span;
use coaster_service::api::{Account, Run, RunDir, RunStatus, is_live};
use coaster_service::driver::Vacant;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::inspect::as_json;
use super::{Exit, print, say};
use crate::phrases::{aligned, date, hours, state};

/// A run whose host has died takes seconds to tell from a live one.
const AT_ONCE: usize = 16;

async fn read(dir: &RunDir) -> Result<(RunStatus, Account)> {
    let mut run = Run::open(dir.clone()).await?;
    Ok((run.status().await?, run.account().await?))
}

#[derive(clap::Args)]
pub(super) struct ListArgs {
    /// Print a JSON list, with the fields of `status --json`
    #[arg(long)]
    json: bool,
}

pub(super) async fn list(arguments: ListArgs) -> Result<Exit> {
    let dirs = RunDir::all_here();
    let reads = stream::iter(&dirs).map(async |dir| (dir, read(dir).await)).buffered(AT_ONCE);
    let mut runs: Vec<_> = reads.collect().await;
    runs.sort_by_key(|(_, read)| {
        read.as_ref().map(|(_, account)| (account.created * 1e3) as u64).ok()
    });
    if arguments.json {
        let all = runs.iter().map(|(dir, read)| match read {
            Ok((status, account)) => as_json(dir, status, Some(account)),
            Err(why) => {
                json!({"run": dir.to_string(), "state": "unreadable", "reason": why.one_line()})
            }
        });
        return print(printable_json(&format!("{}\n", Value::from_iter(all))));
    } else if runs.is_empty() {
        say("there is no run here, or under ./coaster-runs");
    }
    let heading = ["RUN", "STARTED", "STATE", "DONE", "FAILED", "CORE-HOURS", "SITES", "COMMAND"];
    let rows = runs.iter().map(|(dir, read)| match read {
        Ok((RunStatus { state: now, status, .. }, account)) => vec![
            dir.to_string(),
            date(account.created),
            state(*now),
            format!("{}/{}", status.tasks.done, status.tasks.total()),
            status.tasks.failed.to_string(),
            hours(account.core_hours()),
            Vec::from_iter(account.sites.iter().map(|site| &*site.name)).join(","),
            account
                .start
                .as_ref()
                .map(|it| brief(it.command.trim_start_matches("coaster "), 60))
                .unwrap_or_default(),
        ],
        Err(why) => [&dir.to_string(), "", "unreadable", "", "", "", "", &why.what]
            .map(str::to_owned)
            .into(),
    });
    print(aligned(&heading, rows))
}

#[derive(clap::Args)]
pub(super) struct CleanArgs {
    /// The runs to remove, whatever their age [default: the old ones under ./coaster-runs]
    #[arg(value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// The same, as an option
    #[arg(long, value_name = "RUN")]
    dir: Vec<PathBuf>,
    /// Remove those that ended longer ago than this [default: 30d]
    #[arg(long, value_name = "D")]
    older_than: Option<Span>,
    /// Say what would be removed, and remove nothing
    #[arg(long)]
    dry_run: bool,
}

pub(super) async fn clean(CleanArgs { runs, dir, older_than, dry_run }: CleanArgs) -> Result<Exit> {
    let named =
        runs.iter().chain(&dir).map(|path| RunDir::find(Some(path))).collect::<Result<Vec<_>>>()?;
    let usual = if named.is_empty() { 30.0 * 86_400.0 } else { f64::NEG_INFINITY };
    let least_age = older_than.map_or(usual, |age| age.0.as_secs_f64());
    let (mut removed, mut young, mut exit) = (0_u64, 0_u64, Exit::Success);
    for dir in if named.is_empty() { RunDir::all() } else { named.clone() } {
        match remove(&dir, least_age, dry_run).await {
            Ok(true) => {
                removed += 1;
                print(format!("{}\n", crate::phrases::one_cell(&dir.to_string())))?;
            }
            Ok(false) => young += 1,
            Err(problem) if named.is_empty() => say(format_args!("kept: {problem}")),
            Err(problem) => {
                exit = Exit::BadInput;
                say(format_args!("error: {problem}"));
            }
        }
    }
    let verb = if dry_run { "would remove" } else { "removed" };
    let kept =
        (young > 0).then(|| format!(", and kept {}; see --older-than", count(young, "newer one")));
    say(format_args!("{verb} {}{}", count(removed, "run"), kept.unwrap_or_default()));
    Ok(exit)
}

/// Returns whether it is old enough.
async fn remove(dir: &RunDir, least_age: f64, is_dry: bool) -> Result<bool> {
    if is_live(dir).await {
        return Err(Problem::new(format!("{dir} is live")));
    }
    let ended = Run::open(dir.clone()).await?.account().await?.ended;
    if ended.is_none_or(|time| coaster_service::clock::now().seconds() - time < least_age) {
        return Ok(false);
    }
    let run = Vacant::confirm(dir).await?;
    if is_dry { run.check_no_pilots() } else { run.remove() }.map(|()| true)
}
