//! What changed since an earlier report.

use std::collections::BTreeSet;
use std::path::Path;

use coaster_engine::problem::{At, Problem, Result};

use super::document::{Change, Comparison, Report, SiteReport};
use super::reading;
use crate::checks::{CHECKS, Row, Verdict};
use crate::suite::Suite;

/// A figure has changed once it is beyond the other times `factor`, plus `slack`.
struct Gauge {
    check: &'static str,
    figure: &'static str,
    what: &'static str,
    unit: &'static str,
    /// Turns the figure into what the site must not let rise.
    cost: fn(f64) -> f64,
    factor: f64,
    slack: f64,
}

const fn time(
    check: &'static str,
    figure: &'static str,
    what: &'static str,
    factor: f64,
    slack: f64,
) -> Gauge {
    Gauge { check, figure, what, unit: " s", cost: |seconds| seconds, factor, slack }
}

/// What the site grants has no noise.
const fn amount(check: &'static str, figure: &'static str, what: &'static str) -> Gauge {
    Gauge { check, figure, what, unit: "", cost: f64::recip, factor: 1.1, slack: 0.0 }
}

/// The slack is in seconds for 1,000 tasks.
const fn rate(check: &'static str, what: &'static str) -> Gauge {
    Gauge {
        unit: " tasks a second",
        cost: |rate| 1000.0 / rate,
        ..time(check, "tasks_a_second", what, 2.0, 2.0)
    }
}

/// The wait in the queue is other users' doing, so nothing that includes it is here.
const GAUGES: [Gauge; 13] = [
    time("submit-rate", "submit_seconds", "a submission", 1.4, 0.05),
    time("ramp-up", "worker_start_seconds", "a worker's start", 2.0, 3.0),
    rate("throughput", "throughput"),
    Gauge { unit: " ms", ..time("staging", "file_milliseconds", "a declared file", 2.0, 20.0) },
    time("filesystem", "lag_seconds", "a new file's delay", 2.0, 2.0),
    Gauge {
        unit: " ms",
        ..time("filesystem", "create_milliseconds", "creating a file", 2.0, 10.0)
    },
    time("scale", "callback_seconds", "the slowest callback at scale", 2.0, 5.0),
    rate("scale", "dispatch at scale"),
    amount("scale", "nodes", "the number of nodes reached"),
    amount("emission", "cores_a_node", "a node's grant of cores"),
    Gauge { unit: " MiB", ..amount("memory", "mebibytes_a_core", "a core's memory") },
    amount("gpus", "gpus_a_node", "a node's grant of GPUs"),
    amount("accounting", "job_limit", "the limit on jobs"),
];

pub(crate) struct Baseline {
    file: String,
    report: Report,
}

impl Baseline {
    pub(crate) fn read(path: &Path) -> Result<Baseline> {
        Ok(Baseline {
            file: path.display().to_string(),
            report: reading::read(path).at("--baseline")?,
        })
    }

    fn site(&self, name: &str) -> Option<&SiteReport> {
        self.report.sites.iter().find(|site| site.name.eq_ignore_ascii_case(name))
    }

    /// Before any job is spent.
    pub(crate) fn check_is_of(&self, suite: &Suite, checks: &[&str], is_mock: bool) -> Result<()> {
        let refuse = |what: String| {
            let problem = Problem::new(what).at(&self.file).at("--baseline");
            Err(problem
                .remedy("name an earlier --json of this site, or write one now without --baseline"))
        };
        let mut is_comparable = false;
        for subject in &suite.subjects {
            let (name, ours) = (&subject.site.name, subject.site.scheduler.name());
            let Some(SiteReport { name: then, scheduler, cluster, .. }) = self.site(name) else {
                continue;
            };
            if !scheduler.is_empty() && scheduler != ours {
                return refuse(format!(
                    "it is from another site: {name} had the scheduler {scheduler} there, and has {ours} here"
                ));
            } else if let Some((theirs, ours)) =
                cluster.as_ref().zip(subject.about().cluster.as_ref())
                && theirs != ours
            {
                return refuse(format!(
                    "it is from another site: the cluster {theirs}, and this is {ours}"
                ));
            } else if self.report.format > 0 && self.report.run.mock.is_some() != is_mock {
                return refuse("it is from another site: only one of the two is a mock".to_owned());
            }
            is_comparable |= checks.iter().any(|check| self.report.row(then, check).is_some());
        }
        let names = Vec::from_iter(self.report.sites.iter().map(|site| &*site.name)).join(", ");
        match suite.subjects.iter().any(|subject| self.site(&subject.site.name).is_some()) {
            false => refuse(format!("it is from another site: it has only {names}")),
            true if !is_comparable => {
                refuse("it has none of the checks that are to run".to_owned())
            }
            true => Ok(()),
        }
    }

    pub(crate) fn compare(&self, report: &Report) -> Comparison {
        let mut changes = Vec::new();
        for site in &report.sites {
            let mut note = |what: &str, before: String, now: String, is_regression| {
                if before != now {
                    changes.push(Change {
                        site: site.name.clone(),
                        what: what.to_owned(),
                        before,
                        now,
                        is_regression,
                    });
                }
            };
            let Some(earlier) = self.site(&site.name) else {
                note("the site", "not in the baseline".to_owned(), "new".to_owned(), false);
                continue;
            };
            if self.report.format > 0 {
                note("Coaster", self.report.run.coaster.clone(), report.run.coaster.clone(), false);
                note("Linux", self.report.run.kernel.clone(), report.run.kernel.clone(), false);
                note(
                    "the scheduler",
                    earlier.scheduler_in_words(),
                    site.scheduler_in_words(),
                    false,
                );
                note("the request", earlier.request.clone(), site.request.clone(), false);
                for key in BTreeSet::from_iter(earlier.settings.keys().chain(site.settings.keys()))
                {
                    let value = |it: &SiteReport| {
                        it.settings.get(key).cloned().unwrap_or("unset".to_owned())
                    };
                    note(&format!("`{key}`"), value(earlier), value(site), false);
                }
            }
            for row in report.checks.iter().filter(|row| row.site == site.name) {
                let Some(old) = self.report.row(&earlier.name, &row.name) else { continue };
                let verdict = |row: &Row| format!("a {}", row.finding.verdict.name());
                note(
                    &format!("`{}`", row.name),
                    verdict(old),
                    verdict(row),
                    has_worsened(old, row),
                );
                for gauge in GAUGES.iter().filter(|gauge| gauge.check == row.name) {
                    let figure = |row: &Row| row.finding.figures.get(gauge.figure).copied();
                    let Some((before, now)) = figure(old).zip(figure(row)) else { continue };
                    let is_beyond =
                        |a, b| (gauge.cost)(a) > (gauge.cost)(b) * gauge.factor + gauge.slack;
                    // A smaller --scale is the operator's choice, and a larger one another measurement.
                    let is_like =
                        row.name != "scale" || old.finding.expected == row.finding.expected;
                    if is_like && (is_beyond(now, before) || is_beyond(before, now)) {
                        let show =
                            |value: f64| format!("{}{}", (value * 1e3).round() / 1e3, gauge.unit);
                        note(gauge.what, show(before), show(now), is_beyond(now, before));
                    }
                }
            }
        }
        let date = Some(&self.report.run.date).filter(|date| !date.is_empty());
        Comparison {
            file: self.file.clone(),
            date: date.cloned().unwrap_or("an unknown date".to_owned()),
            changes,
        }
    }
}

/// A warning about speed is left to the gauges, which allow for noise.
fn has_worsened(old: &Row, new: &Row) -> bool {
    let is_timed = CHECKS.iter().any(|check| check.name == new.name && check.is_timed);
    match (old.finding.verdict, new.finding.verdict) {
        (Verdict::Pass | Verdict::Warn, Verdict::Fail) => true,
        (Verdict::Pass, Verdict::Warn) => !is_timed,
        _ => false,
    }
}
