//! `matrix`: several sites' reports side by side.

use std::path::PathBuf;

use coaster_core::report::page;
use coaster_engine::problem::{At, Result};
use coaster_engine::text::printable;
use maud::html;

use super::document::{Report, SiteReport};
use super::reading;
use crate::checks::{CHECKS, Row, Verdict};

#[derive(clap::Args)]
pub(crate) struct MatrixArgs {
    /// Files that --json wrote
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Write one HTML page too
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

const HEADINGS: [&str; 8] = [
    "Site",
    "Scheduler",
    "Date",
    "Verdict",
    "Ramp-up",
    "Submissions a second",
    "Tasks a node",
    "Request",
];

struct Entry<'a> {
    label: String,
    report: &'a Report,
    site: &'a SiteReport,
}

impl Entry<'_> {
    fn verdict(&self) -> Verdict {
        self.report.verdict(Some(&self.site.name))
    }

    fn cells(&self) -> [String; 8] {
        let figure = |check, name| self.report.figure(&self.site.name, check, name);
        let mock = if self.report.run.mock.is_some() { " (mock)" } else { "" };
        let verdict = match self.verdict() {
            Verdict::Pass => "ready",
            Verdict::Warn => "warnings",
            Verdict::Skip => "unknown",
            Verdict::Fail => "not ready",
        };
        let cells = [
            Some(self.label.clone()),
            Some(self.site.scheduler_in_words() + mock),
            self.report.run.date.get(..10).map(String::from),
            Some(verdict.to_owned()),
            figure("ramp-up", "all_slots_seconds").map(|seconds| format!("{seconds:.1} s")),
            figure("submit-rate", "submit_seconds")
                .map(|seconds| format!("{:.1}", seconds.recip())),
            figure("packing", "tasks_a_node").map(|tasks| tasks.to_string()),
            Some(self.site.request.clone()),
        ];
        cells.map(|cell| cell.filter(|text| !text.is_empty()).unwrap_or("-".to_owned()))
    }

    fn troubles(&self) -> impl Iterator<Item = &Row> {
        let own = self.report.checks.iter().filter(|row| row.site == self.site.name);
        own.filter(|row| row.applies && row.finding.verdict != Verdict::Pass)
    }
}

/// Returns the text, and writes the page.
pub(crate) fn matrix(MatrixArgs { files, html }: &MatrixArgs) -> Result<String> {
    let reports: Vec<Report> =
        files.iter().map(|file| reading::read(file)).collect::<Result<_>>()?;
    let mut entries = Vec::new();
    for (file, report) in files.iter().zip(&reports) {
        let stem = |file: &PathBuf| file.file_stem().unwrap_or_default().display().to_string();
        let is_unique = files.iter().filter(|other| stem(other) == stem(file)).count() == 1;
        let name = if is_unique { stem(file) } else { file.display().to_string() };
        entries.extend(report.sites.iter().map(|site| {
            let label = if report.sites.len() > 1 {
                format!("{name}: {}", site.name)
            } else {
                name.clone()
            };
            Entry { label, report, site }
        }));
    }
    if let Some(path) = html {
        std::fs::write(path, as_page(&entries)).at(path.display())?;
    }
    Ok(as_text(&entries))
}

fn as_text(entries: &[Entry]) -> String {
    let cells =
        entries.iter().map(|entry| entry.cells().map(|cell| printable(&cell).replace('\n', " ")));
    let rows = Vec::from_iter([HEADINGS.map(str::to_uppercase)].into_iter().chain(cells));
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..HEADINGS.len()).map(width));
    let mut text = String::new();
    for row in &rows {
        let padded = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  "));
        text += &format!("{}\n", padded.collect::<String>().trim_end());
    }
    let troubles: String = (entries.iter())
        .flat_map(|entry| entry.troubles().map(move |row| (&entry.label, row)))
        .map(|(label, row)| {
            format!(
                "{label}: {} {}: {}\n",
                row.name,
                row.finding.verdict.name(),
                row.finding.measured
            )
        })
        .collect();
    if troubles.is_empty() { text } else { format!("{text}\n{troubles}") }
}

fn as_page(entries: &[Entry]) -> String {
    let body = html! {
        table {
            tr { @for heading in HEADINGS { th { (heading) } } }
            @for entry in entries {
                @let [first @ .., request] = entry.cells();
                tr {
                    @for (heading, cell) in HEADINGS.into_iter().zip(first) {
                        td class=[(heading == "Verdict").then(|| entry.verdict().name())]
                            style=[(heading != "Scheduler").then_some("white-space: nowrap")] { (cell) }
                    }
                    td { pre style="margin: 0" { (request) } }
                }
            }
        }
        p.note { "Ramp-up is the time until every slot of the shared pool ran a task. Submissions are single calls, one after the other." }
        h2 { "Checks" }
        p.note { "A dash is a check that was not chosen, or does not apply." }
        div.wide {
            table {
                tr { th {} @for entry in entries { th style="vertical-align: bottom" { div.upright { (entry.label) } } } }
                @for check in CHECKS {
                    tr {
                        th style="white-space: nowrap" { (check.name) }
                        @for entry in entries {
                            @match entry.report.row(&entry.site.name, check.name).filter(|row| row.applies) {
                                Some(Row { finding, .. }) => td class=(finding.verdict.name()) title=(finding.measured) { (finding.verdict.name()) },
                                None => td.note { "-" },
                            }
                        }
                    }
                }
            }
        }
        @for entry in entries.iter().filter(|entry| entry.troubles().next().is_some()) {
            h2 { (entry.label) }
            @for Row { name, finding, .. } in entry.troubles() {
                p { span class=(finding.verdict.name()) { (name) } ": " (finding.measured) }
                @if let Some(advice) = &finding.advice { pre.note { (advice) } }
            }
        }
    };
    page("Coaster conformance matrix", &body)
}
