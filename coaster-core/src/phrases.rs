//! Words that several commands and `top` have in common.

use std::time::Duration;

use bstr::ByteSlice;
use coaster_engine::text::{brief, count, printable};
use coaster_engine::units::{Bytes, Span};
use coaster_engine::{PilotActivity, Tally};
use coaster_service::api::{Account, Row, RunState};
use unicode_width::UnicodeWidthStr;

/// With tabs, line breaks and other control characters spelled out.
pub(crate) fn one_cell(text: &str) -> String {
    printable(text).replace('\n', "\\n")
}

/// A table, or nothing if there is no row. A column with nothing in it is left out.
pub(crate) fn aligned(
    heading: &[impl AsRef<str>],
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let heading = heading.iter().map(|name| name.as_ref().to_owned()).collect();
    let lines = std::iter::once(heading).chain(rows);
    let lines = Vec::from_iter(
        lines.map(|line: Vec<_>| Vec::from_iter(line.iter().map(|it| one_cell(it)))),
    );
    let width = |column: usize| {
        let widest = lines[1..].iter().map(|line| line[column].width()).max();
        Some((column, widest.filter(|&it| it > 0)?.max(lines[0][column].width())))
    };
    let widths = Vec::from_iter((0..lines[0].len()).filter_map(width));
    let padded = lines.iter().filter(|_| !widths.is_empty()).map(|line| {
        let cells = widths.iter().map(|&(column, width)| {
            line[column].clone() + &" ".repeat(width + 2 - line[column].width())
        });
        String::from_iter(cells).trim_end().to_owned() + "\n"
    });
    padded.collect()
}

/// A task's name, or else its command.
pub(crate) fn label(row: &Row, width: usize) -> String {
    printable(&brief(row.name.as_ref().unwrap_or(&row.command), width))
}

/// Each as a terminal would be left showing it, and unable to drive one.
pub(crate) fn lines(output: &[u8]) -> impl DoubleEndedIterator<Item = String> {
    output.split_str("\n").collect::<Vec<_>>().into_iter().map(|line| {
        let last = line.trim_ascii_end().rsplit_str("\r").next().unwrap_or_default();
        printable(&last.to_str_lossy().replace('\t', "    "))
    })
}

pub(crate) fn last_line(output: &[u8]) -> Option<String> {
    lines(output).rfind(|line| !line.trim().is_empty()).map(|line| brief(line.trim(), 200))
}

/// To the second, and past an hour to the minute.
pub(crate) fn roughly(seconds: f64) -> Span {
    let whole = seconds.max(0.0).round() as u64;
    Span(Duration::from_secs(if whole < 3600 { whole } else { whole / 60 * 60 }))
}

/// Since a time in Unix seconds.
pub(crate) fn age(since: f64) -> Span {
    roughly(coaster_service::clock::now().seconds() - since)
}

/// In this host's time zone.
pub(crate) fn date(unix_seconds: f64) -> String {
    let time = jiff::Timestamp::from_second(unix_seconds as i64).unwrap_or_default();
    jiff::fmt::strtime::format(
        "%Y-%m-%d %H:%M",
        &time.to_zoned_datetime(jiff::tz::TimeZone::system()),
    )
    .unwrap_or_default()
}

pub(crate) fn hours(hours: f64) -> String {
    match hours {
        100.0.. => format!("{hours:.0}"),
        0.005.. => format!("{hours:.2}"),
        _ => "<0.01".to_owned(),
    }
}

pub(crate) fn state(state: RunState) -> String {
    serde_json::json!(state).as_str().unwrap_or_default().to_owned()
}

/// The states that some task is in.
pub(crate) fn counts(tasks: Tally) -> String {
    let others = [
        (tasks.failed, "failed"),
        (tasks.cancelled, "cancelled"),
        (tasks.running, "running"),
        (tasks.queued, "queued"),
    ];
    let others = others.iter().filter(|(n, _)| *n > 0).map(|(n, state)| format!(", {n} {state}"));
    format!("{} done{}", tasks.done, String::from_iter(others))
}

/// Such as `1.50 core-hours on north (1.00) and south (0.50)`.
pub(crate) fn cost(account: &Account) -> String {
    let sites = account.sites.iter().map(|site| match account.sites.len() {
        1 => site.name.clone(),
        _ => format!("{} ({})", site.name, hours(site.core_hours)),
    });
    format!("{} core-hours on {}", hours(account.core_hours()), Vec::from_iter(sites).join(" and "))
}

/// What a pilot asked its scheduler for.
pub(crate) fn request(pilot: &PilotActivity) -> String {
    let nodes = match (pilot.record.nodes, pilot.cores) {
        (1, Some(cores)) => count(cores, "core"),
        (nodes, Some(cores)) => format!("{nodes}×{cores} cores"),
        (nodes, None) => count(nodes, "node"),
    };
    let more = [
        pilot.memory.map(|bytes| Bytes(bytes).to_string()),
        pilot.gpus.map(|gpus| count(gpus, "GPU")),
        pilot.record.walltime.map(|time| Span(time).to_string()),
        pilot.queue.clone(),
    ];
    more.into_iter().flatten().fold(nodes, |all, next| format!("{all}, {next}"))
}

/// How long it has waited, or else worked.
pub(crate) fn pilot_age(PilotActivity { record, .. }: &PilotActivity) -> Span {
    age(record.started.or(record.submitted).unwrap_or(record.ordered).seconds())
}
