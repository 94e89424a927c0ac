//! What `--json` writes. Its fields are promised, and all but `checks` are absent from the files of
//! the first release.

use std::collections::BTreeMap;

use coaster_engine::text::{count, printable_json};
use coaster_engine::units::{Bytes, Span};
use serde::{Deserialize, Serialize};

use crate::checks::{Finding, Row, Verdict};
use crate::suite::Cost;

/// Raised when an earlier release would misread a report.
pub(crate) const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    #[serde(default)]
    pub(crate) format: u32,
    #[serde(default)]
    pub(crate) run: Run,
    #[serde(default)]
    pub(crate) sites: Vec<SiteReport>,
    #[serde(default)]
    pub(crate) load: Load,
    pub(crate) checks: Vec<Row>,
    #[serde(default)]
    pub(crate) baseline: Option<Comparison>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Run {
    pub(crate) date: String,
    pub(crate) seconds: u64,
    pub(crate) user: String,
    pub(crate) host: String,
    pub(crate) directory: String,
    pub(crate) coaster: String,
    pub(crate) kernel: String,
    /// The profile, if the cluster was a mock.
    pub(crate) mock: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SiteReport {
    pub(crate) name: String,
    pub(crate) scheduler: String,
    pub(crate) scheduler_version: Option<String>,
    pub(crate) cluster: Option<String>,
    /// Each key that was given, as TOML. The values of `env` are left out.
    pub(crate) settings: BTreeMap<String, String>,
    /// What its largest pilot asks for, and that pilot's scripts.
    pub(crate) request: String,
    pub(crate) pilot_script: String,
    pub(crate) spent: Cost,
    pub(crate) tried: Vec<String>,
    pub(crate) not_tried: Vec<String>,
}

/// What the suite's cores took, all together.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Load {
    pub(crate) scheduler_calls: BTreeMap<String, u32>,
    pub(crate) calls_in_busiest_minute: u32,
    pub(crate) calls_a_minute_once_running: f64,
    pub(crate) calls_by_the_suite: u32,
    /// A relay on a remote site calls its scheduler, and is not measured.
    pub(crate) is_partial: bool,
    pub(crate) cpu_seconds: f64,
    pub(crate) peak_memory_bytes: u64,
    pub(crate) listeners: Vec<String>,
    pub(crate) written_bytes: u64,
    /// Of the largest run directory.
    pub(crate) files: u64,
    pub(crate) file_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Comparison {
    pub(crate) file: String,
    pub(crate) date: String,
    pub(crate) changes: Vec<Change>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Change {
    pub(crate) site: String,
    pub(crate) what: String,
    pub(crate) before: String,
    pub(crate) now: String,
    pub(crate) is_regression: bool,
}

impl Change {
    pub(crate) fn words(&self) -> String {
        format!("{}: {} was {}, and is {}", self.site, self.what, self.before, self.now)
    }
}

/// Labelled text, which every format shows in its own way.
pub(crate) type Lines = Vec<(&'static str, String)>;

impl Finding {
    pub(crate) fn details(&self) -> Lines {
        let advice = self.advice.iter().flat_map(|advice| advice.lines());
        let evidence = self.evidence.iter().map(|line| ("evidence", line.clone()));
        let expected = [("expected", self.expected.clone())].into_iter();
        expected.chain(evidence).chain(advice.map(|line| ("advice", line.to_owned()))).collect()
    }
}

impl SiteReport {
    pub(crate) fn scheduler_in_words(&self) -> String {
        format!("{} {}", self.scheduler, self.scheduler_version.as_deref().unwrap_or(""))
            .trim()
            .to_owned()
    }

    pub(crate) fn lines(&self) -> Lines {
        let cluster = self.cluster.as_ref().map(|name| format!(", cluster {name}"));
        let Cost { jobs, node_hours } = self.spent;
        let mut lines =
            vec![("scheduler", self.scheduler_in_words() + &cluster.unwrap_or_default())];
        lines.extend(
            self.settings.iter().map(|(key, value)| ("settings", format!("{key} = {value}"))),
        );
        lines.extend((!self.request.is_empty()).then(|| ("request", self.request.clone())));
        lines.push(("spent", format!("{} and {node_hours:.3} node-hours", count(jobs, "job"))));
        lines
    }

    pub(crate) fn scope(&self) -> Lines {
        let tried = self.tried.iter().map(|line| ("tried", line.clone()));
        tried.chain(self.not_tried.iter().map(|line| ("not tried", line.clone()))).collect()
    }
}

impl Report {
    pub(crate) fn json(&self) -> serde_json::Result<String> {
        Ok(printable_json(&(serde_json::to_string_pretty(self)? + "\n")))
    }

    pub(crate) fn row(&self, site: &str, check: &str) -> Option<&Row> {
        self.checks.iter().find(|row| row.site == site && row.name == check)
    }

    pub(crate) fn figure(&self, site: &str, check: &str, name: &str) -> Option<f64> {
        self.row(site, check)?.finding.figures.get(name).copied()
    }

    /// Of the checks that apply, on one site or on all.
    pub(crate) fn count(&self, site: Option<&str>, verdict: Verdict) -> usize {
        let own = self.checks.iter().filter(|row| site.is_none_or(|site| site == row.site));
        own.filter(|row| row.applies && row.finding.verdict == verdict).count()
    }

    pub(crate) fn changes(&self) -> impl Iterator<Item = &Change> {
        self.baseline.iter().flat_map(|baseline| &baseline.changes)
    }

    fn regressions(&self, site: Option<&str>) -> usize {
        let own = self.changes().filter(|change| site.is_none_or(|site| site == change.site));
        own.filter(|change| change.is_regression).count()
    }

    /// Of one site, or of all.
    pub(crate) fn verdict(&self, site: Option<&str>) -> Verdict {
        let worst = [Verdict::Fail, Verdict::Skip, Verdict::Warn].into_iter();
        let mut found = worst.filter(|&verdict| self.count(site, verdict) > 0);
        if self.regressions(site) > 0 {
            Verdict::Fail
        } else {
            found.next().unwrap_or(Verdict::Pass)
        }
    }

    pub(crate) fn summary(&self, site: Option<&str>) -> String {
        let [passed, warned, failed, skipped] =
            [Verdict::Pass, Verdict::Warn, Verdict::Fail, Verdict::Skip]
                .map(|it| self.count(site, it));
        let regressions = count(self.regressions(site) as u64, "regression");
        match self.verdict(site) {
            Verdict::Pass => format!("Ready: {passed} passed."),
            Verdict::Warn => format!("Ready: {passed} passed, and {warned} with a warning."),
            Verdict::Skip => format!("Not known to be ready: {skipped} could not run."),
            Verdict::Fail if self.regressions(site) == 0 => format!("Not ready: {failed} failed."),
            Verdict::Fail => {
                format!("Not ready: {failed} failed, and {regressions} since the baseline.")
            }
        }
    }

    pub(crate) fn run_lines(&self) -> Lines {
        let Run { date, seconds, user, host, directory, coaster, kernel, mock } = &self.run;
        let time = Span(std::time::Duration::from_secs(*seconds));
        let mut lines = vec![
            ("date", format!("{date}, for {time}")),
            ("user", user.clone()),
            ("host", host.clone()),
            ("directory", directory.clone()),
            ("versions", format!("Coaster {coaster}, Linux {kernel}")),
        ];
        lines.extend(
            mock.iter().map(|name| ("mock", format!("{name}: this says nothing of a real site"))),
        );
        lines
    }

    pub(crate) fn load_lines(&self) -> Lines {
        let load = &self.load;
        let calls =
            load.scheduler_calls.iter().map(|(program, calls)| format!("{program} {calls}"));
        let calls = Some(Vec::from_iter(calls).join(", ")).filter(|calls| !calls.is_empty());
        let ports = Some(load.listeners.join(", ")).filter(|ports| !ports.is_empty());
        let mut lines = vec![
            (
                "calls",
                format!(
                    "{} in the busiest minute, and {:.1} a minute once a run's pilots are up",
                    load.calls_in_busiest_minute, load.calls_a_minute_once_running
                ),
            ),
            (
                "calls",
                format!(
                    "by Coaster: {}; by the suite itself: {}",
                    calls.unwrap_or("none".to_owned()),
                    load.calls_by_the_suite
                ),
            ),
            ("CPU", format!("{:.1} s in all", load.cpu_seconds)),
            ("memory", format!("{} at most", Bytes(load.peak_memory_bytes))),
            (
                "ports",
                ports.map_or("none was seen open".to_owned(), |ports| {
                    format!("each run listens on TCP, with TLS; these did on {ports}")
                }),
            ),
            (
                "writes",
                format!(
                    "{} in all; the largest run directory held {} in {}",
                    Bytes(load.written_bytes),
                    Bytes(load.file_bytes),
                    count(load.files, "file")
                ),
            ),
        ];
        lines.extend(load.is_partial.then(|| {
            ("remote", "the relay on a remote site, and its calls, are not counted".to_owned())
        }));
        lines
    }

    pub(crate) fn baseline_lines(&self) -> Lines {
        let label = |change: &Change| if change.is_regression { "regression" } else { "changed" };
        let mut lines =
            Vec::from_iter(self.changes().map(|change| (label(change), change.words())));
        lines.sort_by_key(|(label, _)| *label != "regression");
        if let Some(Comparison { file, date, .. }) = &self.baseline {
            let news =
                if lines.is_empty() { ": nothing changed beyond the tolerances" } else { "" };
            lines.insert(0, ("baseline", format!("{file}, of {date}{news}")));
        }
        lines
    }
}
