//! What a check found.

use std::collections::BTreeMap;

use coaster_engine::site::Site;
use regex_lite::Regex;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Verdict {
    Pass,
    Warn,
    Fail,
    Skip,
}

impl Verdict {
    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Finding {
    pub(crate) verdict: Verdict,
    pub(crate) measured: String,
    pub(crate) expected: String,
    pub(crate) evidence: Vec<String>,
    pub(crate) advice: Option<String>,
    /// For baselines, matrices and forecasts.
    #[serde(default)]
    pub(crate) figures: BTreeMap<String, f64>,
    /// Keys to set, or with no value to remove.
    #[serde(skip)]
    pub(crate) cures: Vec<(String, Option<toml::Value>)>,
}

impl Finding {
    pub(super) fn new(measured: impl Into<String>, expected: impl Into<String>) -> Finding {
        Finding {
            verdict: Verdict::Pass,
            measured: measured.into(),
            expected: expected.into(),
            evidence: Vec::new(),
            advice: None,
            figures: BTreeMap::new(),
            cures: Vec::new(),
        }
    }

    pub(super) fn because(mut self, evidence: impl IntoIterator<Item = String>) -> Finding {
        self.evidence.extend(evidence);
        self
    }

    pub(super) fn figure(mut self, name: &str, value: impl Into<Option<f64>>) -> Finding {
        let rounded = value.into().filter(|it| it.is_finite()).map(|it| (it * 1e4).round() / 1e4);
        self.figures.extend(rounded.map(|value| (name.to_owned(), value)));
        self
    }

    /// Adds to what was measured.
    pub(super) fn but(mut self, what: impl AsRef<str>) -> Finding {
        self.measured += &format!("; {}", what.as_ref());
        self
    }

    /// The worst verdict stands, and all the advice.
    fn judged(mut self, verdict: Verdict, advice: String) -> Finding {
        if self.verdict != Verdict::Fail {
            self.verdict = verdict;
        }
        self.advice = Some(self.advice.map_or(advice.clone(), |old| format!("{old}\n{advice}")));
        self
    }

    pub(super) fn fail(self, advice: impl Into<String>) -> Finding {
        self.judged(Verdict::Fail, advice.into())
    }

    pub(super) fn warn(self, advice: impl Into<String>) -> Finding {
        self.judged(Verdict::Warn, advice.into())
    }

    pub(super) fn skip(self, advice: impl Into<String>) -> Finding {
        self.judged(Verdict::Skip, advice.into())
    }

    pub(super) fn set(mut self, key: &str, value: impl Into<toml::Value>) -> Finding {
        self.cures.push((key.to_owned(), Some(value.into())));
        self
    }

    pub(super) fn set_memory(self, bytes: u64) -> Finding {
        self.set("memory_per_node", format!("{}M", bytes >> 20))
    }

    pub(super) fn remove(mut self, key: &str) -> Finding {
        self.cures.push((key.to_owned(), None));
        self
    }

    pub(super) fn add_to_setup(self, site: &Site, line: String) -> Finding {
        self.set("setup", [&site.setup[..], &[line]].concat())
    }

    pub(super) fn drop_lines(
        self,
        key: &str,
        lines: &[String],
        is_wrong: impl Fn(&str) -> bool,
    ) -> Finding {
        let kept = Vec::from_iter(lines.iter().filter(|line| !is_wrong(line)).cloned());
        if kept.is_empty() { self.remove(key) } else { self.set(key, kept) }
    }

    /// The failure of a run that went wrong, with the remedy that it gave.
    pub(super) fn broken(words: &str, expected: &str) -> Finding {
        let remedy = words.lines().rev().find_map(|line| line.trim().strip_prefix("help: "));
        let first = words
            .lines()
            .find(|line| line.contains("error: ") || line.contains("warning: "))
            .or(words.lines().next());
        let first =
            first.unwrap_or_default().trim_start_matches("error: ").trim_start_matches("warning: ");
        let finding = Finding::new(first, expected)
            .because(words.lines().map(String::from))
            .fail(remedy.unwrap_or("see the evidence for the cause"));
        let setting = Regex::new(r"^set (\w+) = (\w+)").expect("the pattern is valid");
        let cure = remedy.and_then(|remedy| setting.captures(remedy));
        match cure.and_then(|cure| cure.get(1).zip(cure[2].parse::<toml::Value>().ok())) {
            Some((key, value)) => finding.set(key.as_str(), value),
            None => finding,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Row {
    pub(crate) name: String,
    pub(crate) site: String,
    /// A check that does not apply is skipped without harm.
    pub(crate) applies: bool,
    #[serde(flatten)]
    pub(crate) finding: Finding,
}
