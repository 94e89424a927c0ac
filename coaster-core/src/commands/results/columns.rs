//! What a row of results holds, in the order that programs rely on.

use std::collections::BTreeSet;

use coaster_engine::problem::{Problem, Result};
use coaster_protocol::TaskId;
use coaster_service::api::{Row, Run};
use serde::Serialize;

use crate::commands::chosen::Chosen;
use crate::input::MAX_COLUMNS;

#[derive(Clone, Copy, clap::Args)]
pub(super) struct Extras {
    /// Add each task's stdout
    #[arg(long)]
    pub(super) with_output: bool,
    /// List each attempt, with its number
    #[arg(long)]
    pub(super) attempts: bool,
    #[arg(skip)]
    pub(super) with_stderr: bool,
}

pub(in crate::commands) struct Entry {
    pub(in crate::commands) row: Row,
    pub(super) attempt: Option<u32>,
    pub(super) stdout: Option<String>,
    pub(super) stderr: Option<String>,
    /// What a call returned.
    pub(in crate::commands) value: Option<String>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(untagged)]
pub(super) enum Value<'a> {
    Text(&'a str),
    Whole(i64),
    Seconds(f64),
}

type Column = (&'static str, fn(&Entry) -> Option<Value<'_>>);

fn text(text: &Option<String>) -> Option<Value<'_>> {
    text.as_deref().map(Value::Text)
}

fn whole<'a>(number: Option<impl Into<i64>>) -> Option<Value<'a>> {
    Some(Value::Whole(number?.into()))
}

/// A new one goes after those that are released.
const COLUMNS: [Column; 21] = [
    ("id", |it| whole(Some(it.row.id.0))),
    ("name", |it| text(&it.row.name)),
    ("command", |it| Some(Value::Text(&it.row.command))),
    ("state", |it| Some(Value::Text(it.row.state.name()))),
    ("exit_code", |it| whole(it.row.exit_code)),
    ("signal", |it| whole(it.row.signal)),
    ("error", |it| text(&it.row.error)),
    ("attempts", |it| whole(Some(it.row.attempts))),
    ("site", |it| text(&it.row.site)),
    ("pilot", |it| whole(it.row.pilot)),
    ("host", |it| text(&it.row.host)),
    ("started", |it| it.row.started.map(Value::Seconds)),
    ("ended", |it| it.row.ended.map(Value::Seconds)),
    ("cpu_seconds", |it| it.row.cpu_seconds.map(Value::Seconds)),
    ("max_rss_bytes", |it| whole(it.row.max_rss_bytes)),
    ("warning", |it| text(&it.row.warning)),
    ("duration", |it| it.row.duration().map(Value::Seconds)),
    ("job_id", |it| text(&it.row.job_id)),
    ("attempt", |it| whole(it.attempt)),
    ("stdout", |it| text(&it.stdout)),
    ("stderr", |it| text(&it.stderr)),
];

impl Extras {
    pub(super) fn columns(self) -> impl Iterator<Item = Column> {
        COLUMNS.into_iter().filter(move |(name, _)| match *name {
            "attempt" => self.attempts,
            "stdout" => self.with_output,
            "stderr" => self.with_stderr,
            _ => true,
        })
    }
}

/// The names of the chosen tasks' params, in the order in which they first appear.
pub(super) async fn params(run: &mut Run, chosen: &mut Chosen) -> Result<Vec<String>> {
    let (extent, mut names, mut known) = (chosen.extent(), Vec::new(), BTreeSet::new());
    let mut seen = TaskId(extent.start() - 1);
    while let (Some(last), more) = run.param_names(seen, TaskId(*extent.end())).await? {
        seen = last;
        names.extend(more.into_iter().filter(|name| known.insert(name.clone())));
        if names.len() > MAX_COLUMNS {
            return Err(Problem::new(
                "the tasks have more than the limit of 10,000 different params",
            )
            .remedy("use --format jsonl"));
        }
    }
    chosen.end_at(seen);
    Ok(names)
}

/// A param that is named like one of our columns becomes `params.NAME`, whatever the options.
pub(super) fn headings(params: &[String]) -> Vec<String> {
    let heading = |name: &String| {
        let mut heading = name.clone();
        if COLUMNS.iter().any(|(ours, _)| ours.eq_ignore_ascii_case(name)) {
            while params.contains(&heading) {
                heading.insert_str(0, "params.");
            }
        }
        heading
    };
    params.iter().map(heading).collect()
}

/// The value for each of `names`, or an empty one.
pub(super) fn values<'a>(row: &'a Row, names: &'a [String]) -> impl Iterator<Item = &'a str> {
    names.iter().enumerate().map(|(at, name)| {
        // Most tasks have them all, in this order.
        let mut params = row.params.get(at).into_iter().chain(&row.params);
        params.find(|(own, _)| own == name).map_or("", |(_, value)| value)
    })
}

/// As `$(…)` gives it.
pub(super) fn answer(stdout: &str) -> &str {
    stdout.trim_end_matches(['\r', '\n'])
}
