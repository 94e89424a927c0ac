//! The findings as a table, as JSON and JUnit, and as a corrected site file.

mod html;

use std::collections::BTreeMap;
use std::path::Path;

use coaster_engine::problem::Result;
use coaster_engine::text::{printable, printable_json};
use coaster_service::config::Settings;
pub(crate) use html::html;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use crate::checks::{Finding, Row, Verdict};
use crate::suite::Suite;
use crate::suite::driver::site_file;

impl Verdict {
    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// Adds to each piece of advice the very lines to change.
pub(crate) fn with_lines_to_change(
    mut rows: Vec<Row>,
    suite: &Suite,
    file: Option<&Path>,
) -> Vec<Row> {
    let text = file.and_then(|file| std::fs::read(file).ok()).unwrap_or_default();
    let lines: Vec<String> = String::from_utf8_lossy(&text)
        .lines()
        .map(|line| line.to_lowercase().replace(['"', ' ', '\u{feff}'], ""))
        .collect();
    for Row { site, finding: Finding { advice, cures, .. }, .. } in &mut rows {
        let given = suite
            .subjects
            .iter()
            .find(|subject| subject.site.name == *site)
            .map(|subject| &subject.given.keys);
        let heading = lines
            .iter()
            .position(|line| line.starts_with(&format!("[site.{}]", site.to_lowercase())));
        for (key, value) in cures {
            let mut own = heading.into_iter().flat_map(|heading| {
                lines
                    .iter()
                    .enumerate()
                    .skip(heading + 1)
                    .take_while(|(_, line)| !line.starts_with('['))
            });
            let number = own
                .find(|(_, line)| line.replace('-', "_").starts_with(&format!("{key}=")))
                .map(|(index, _)| index)
                .or(heading);
            let place = file
                .zip(number)
                .map(|(file, index)| format!("{}:{}: ", file.display(), index + 1))
                .unwrap_or_default();
            let change = match (given.and_then(|keys| keys.get(*key)), value) {
                (Some(old), Some(new)) => format!("change `{key} = {old}` to `{key} = {new}`"),
                (None, Some(new)) => format!("add `{key} = {new}`"),
                (Some(old), None) => format!("remove `{key} = {old}`"),
                (None, None) => continue,
            };
            *advice.get_or_insert_default() += &format!("\n{place}{change}");
        }
    }
    rows
}

fn summary(rows: &[Row]) -> String {
    let count =
        |verdict| rows.iter().filter(|row| row.applies && row.finding.verdict == verdict).count();
    match (count(Verdict::Fail), count(Verdict::Skip), count(Verdict::Warn)) {
        (0, 0, 0) => format!("Ready: {} passed.", count(Verdict::Pass)),
        (0, 0, warned) => {
            format!("Ready: {} passed, and {warned} with a warning.", count(Verdict::Pass))
        }
        (0, skipped, _) => format!("Not known to be ready: {skipped} could not run."),
        (failed, ..) => format!("Not ready: {failed} failed."),
    }
}

fn details(Finding { expected, evidence, advice, .. }: &Finding) -> Vec<(&'static str, &str)> {
    let advice = advice.iter().flat_map(|advice| advice.lines()).map(|line| ("advice", line));
    [("expected", &**expected)]
        .into_iter()
        .chain(evidence.iter().map(|line| ("evidence", &**line)))
        .chain(advice)
        .collect()
}

pub(crate) fn table(rows: &[Row]) -> String {
    let width = rows.iter().map(|row| row.site.len()).fold(4, usize::max);
    let mut text = format!("{:12} {:width$} {:7} MEASURED\n", "CHECK", "SITE", "VERDICT");
    for Row { name, site, finding, .. } in rows {
        text +=
            &format!("{name:12} {site:width$} {:7} {}\n", finding.verdict.name(), finding.measured);
        let mut last = "";
        for (label, line) in details(finding)
            .into_iter()
            .filter(|_| matches!(finding.verdict, Verdict::Fail | Verdict::Warn))
        {
            text += &format!(
                "    {:9} {line}\n",
                if std::mem::replace(&mut last, label) == label { "" } else { label }
            );
        }
    }
    printable(&format!("{text}\n{}\n", summary(rows)))
}

pub(crate) fn json(rows: &[Row]) -> String {
    printable_json(&format!("{:#}\n", serde_json::json!({ "checks": rows })))
}

pub(crate) fn junit(rows: &[Row]) -> Result<String> {
    let mut sites = BTreeMap::<&str, Vec<TestCase>>::new();
    for Row { name, site, finding, .. } in rows {
        let mut status = match finding.verdict {
            Verdict::Pass | Verdict::Warn => TestCaseStatus::success(),
            Verdict::Fail => TestCaseStatus::non_success(NonSuccessKind::Failure),
            Verdict::Skip => TestCaseStatus::skipped(),
        };
        status.set_message(printable(&finding.measured));
        let lines = [("measured", &*finding.measured)]
            .into_iter()
            .chain(details(finding))
            .map(|(label, line)| format!("{label}: {line}\n"));
        let mut case = TestCase::new(*name, status);
        case.set_classname(printable(site)).set_system_out(printable(&lines.collect::<String>()));
        sites.entry(site).or_default().push(case);
    }
    let mut report = Report::new("coaster-conformance");
    for (site, cases) in sites {
        let mut suite = TestSuite::new(printable(site));
        suite.add_test_cases(cases);
        report.add_test_suite(suite);
    }
    Ok(report.to_string()?)
}

pub(crate) fn cured_sites(rows: &[Row], suite: &Suite) -> Result<String> {
    let mut sites: Vec<Settings> =
        suite.subjects.iter().map(|subject| subject.given.clone()).collect();
    for site in &mut sites {
        let name = site.name.clone();
        let own = rows.iter().filter(|row| row.site == name);
        for (key, value) in own.flat_map(|row| &row.finding.cures) {
            site.keys.remove(*key);
            if let Some(value) = value {
                site.set(key, value.clone())?;
            }
        }
    }
    site_file(&sites)
}
