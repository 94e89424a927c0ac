//! A report as JUnit XML: a test suite for each site, with the run's facts as its properties.

use coaster_engine::problem::Result;
use coaster_engine::text::printable;
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::document::{Lines, Report};
use crate::checks::Verdict;

fn case(name: &str, site: &str, verdict: Verdict, message: &str, lines: Lines) -> TestCase {
    let mut status = match verdict {
        Verdict::Pass | Verdict::Warn => TestCaseStatus::success(),
        Verdict::Fail => TestCaseStatus::non_success(NonSuccessKind::Failure),
        Verdict::Skip => TestCaseStatus::skipped(),
    };
    status.set_message(printable(message));
    let text: String = lines.iter().map(|(label, line)| format!("{label}: {line}\n")).collect();
    let mut case = TestCase::new(name, status);
    case.set_classname(printable(site)).set_system_out(printable(&text));
    case
}

pub(crate) fn junit(report: &Report) -> Result<String> {
    let mut xml = quick_junit::Report::new("coaster-conformance");
    for site in &report.sites {
        let mut suite = TestSuite::new(printable(&site.name));
        for row in report.checks.iter().filter(|row| row.site == site.name) {
            let measured = &row.finding.measured;
            let lines = [vec![("measured", measured.clone())], row.finding.details()].concat();
            suite.add_test_case(case(&row.name, &site.name, row.finding.verdict, measured, lines));
        }
        if report.baseline.is_some() {
            let worse = report.changes().find(|it| it.is_regression && it.site == site.name);
            let verdict = if worse.is_some() { Verdict::Fail } else { Verdict::Pass };
            let message = worse.map(|change| change.words()).unwrap_or_default();
            suite.add_test_case(case(
                "baseline",
                &site.name,
                verdict,
                &message,
                report.baseline_lines(),
            ));
        }
        let summary = vec![("verdict", report.summary(Some(&site.name)))];
        for (label, line) in
            [summary, report.run_lines(), site.lines(), site.scope(), report.load_lines()].concat()
        {
            suite.add_property((label, &*printable(&line)));
        }
        suite.set_system_out(printable(&site.pilot_script));
        xml.add_test_suite(suite);
    }
    Ok(xml.to_string()?)
}
