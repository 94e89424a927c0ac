//! A report for a terminal. What matters most comes last, where it stays in sight.

use coaster_engine::text::printable;

use super::document::{Lines, Report};
use crate::checks::{Row, Verdict};

/// A label that repeats is written once.
fn labelled(lines: &Lines, width: usize) -> String {
    let mut last = "";
    let lines = lines.iter().flat_map(|(label, text)| text.lines().map(move |line| (*label, line)));
    let lines = lines.map(|(label, line)| {
        let label = if std::mem::replace(&mut last, label) == label { "" } else { label };
        format!("    {label:width$} {line}").trim_end().to_owned() + "\n"
    });
    lines.collect()
}

fn section(heading: &str, lines: &Lines) -> String {
    if lines.is_empty() { String::new() } else { format!("{heading}\n{}\n", labelled(lines, 10)) }
}

fn table(rows: &[Row]) -> String {
    let width = rows.iter().map(|row| row.site.len()).fold(4, usize::max);
    let mut text = format!("{:12} {:width$} {:7} MEASURED\n", "CHECK", "SITE", "VERDICT");
    let mut last_cause = &Vec::new();
    for Row { name, site, finding, applies } in rows {
        text +=
            &format!("{name:12} {site:width$} {:7} {}\n", finding.verdict.name(), finding.measured);
        let mut details = finding.details();
        if finding.verdict == Verdict::Skip {
            // One cause often stops many checks.
            let is_news =
                std::mem::replace(&mut last_cause, &finding.evidence) != &finding.evidence;
            details.retain(|(label, _)| *label == "advice" || (*label == "evidence" && is_news));
        }
        if *applies && finding.verdict != Verdict::Pass {
            text += &labelled(&details, 9);
        }
    }
    text
}

pub(crate) fn text(report: &Report) -> String {
    let mut text = String::new();
    for site in report.sites.iter().filter(|site| !site.pilot_script.is_empty()) {
        let script = site.pilot_script.lines().map(|line| format!("    {line}\n"));
        text += &format!("Pilot script of {}\n{}\n", site.name, script.collect::<String>());
    }
    text += &section("Run", &report.run_lines());
    for site in &report.sites {
        text += &section(&format!("Site {}", site.name), &site.lines());
    }
    text += &section("Load on the scheduler, this host and the file system", &report.load_lines());
    text += &(table(&report.checks) + "\n");
    text += &section("Since the baseline", &report.baseline_lines());
    for site in &report.sites {
        text += &section(&format!("Scope on {}", site.name), &site.scope());
    }
    printable(&format!("{text}{}\n", report.summary(None)))
}
