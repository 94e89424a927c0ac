//! The checks, one small file each. `docs/adding-a-check.md` says how to add one.

mod callback;
mod cleanup;
mod emission;
mod environment;
mod fill;
mod multi_site;
pub(crate) mod packing;
mod ramp_up;
mod staging;
mod static_pool;
mod submit;
mod submit_rate;
mod throughput;
mod walltime;

use serde::Serialize;

use crate::suite::{Cost, Halt, Subject, Suite, Trial, direct, driver, pool};

pub(crate) const CHECKS: [&Check; 14] = [
    &submit::CHECK,
    &callback::CHECK,
    &environment::CHECK,
    &emission::CHECK,
    &packing::CHECK,
    &fill::CHECK,
    &ramp_up::CHECK,
    &submit_rate::CHECK,
    &throughput::CHECK,
    &static_pool::CHECK,
    &multi_site::CHECK,
    &staging::CHECK,
    &walltime::CHECK,
    &cleanup::CHECK,
];

pub(crate) struct Check {
    pub(crate) name: &'static str,
    pub(crate) shows: &'static str,
    /// The shared trials that it draws on, and what it may spend beyond them.
    uses_pool: bool,
    uses_direct: bool,
    own_cost: fn(&Suite, &Subject) -> Cost,
    /// A run that breaks with one of these phrases is this check's failure.
    owns: &'static [&'static str],
    judge: fn(&Suite, &Subject) -> Trial<Finding>,
}

/// A check that only reads the shared pool.
const fn of_pool(
    name: &'static str,
    shows: &'static str,
    judge: fn(&Suite, &Subject) -> Trial<Finding>,
) -> Check {
    Check {
        name,
        shows,
        uses_pool: true,
        uses_direct: false,
        own_cost: |_, _| Cost::default(),
        owns: &[],
        judge,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Verdict {
    Pass,
    Warn,
    Fail,
    Skip,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Finding {
    pub(crate) verdict: Verdict,
    pub(crate) measured: String,
    pub(crate) expected: String,
    pub(crate) evidence: Vec<String>,
    pub(crate) advice: Option<String>,
    /// Keys to set, or with no value to remove.
    #[serde(skip)]
    pub(crate) cures: Vec<(&'static str, Option<toml::Value>)>,
}

impl Finding {
    fn new(measured: impl Into<String>, expected: impl Into<String>) -> Finding {
        Finding {
            verdict: Verdict::Pass,
            measured: measured.into(),
            expected: expected.into(),
            evidence: Vec::new(),
            advice: None,
            cures: Vec::new(),
        }
    }

    fn because(mut self, evidence: impl IntoIterator<Item = String>) -> Finding {
        self.evidence.extend(evidence.into_iter().take(12));
        self
    }

    fn fail(self, advice: impl Into<String>) -> Finding {
        Finding { verdict: Verdict::Fail, advice: Some(advice.into()), ..self }
    }

    fn warn(self, advice: impl Into<String>) -> Finding {
        Finding { verdict: Verdict::Warn, ..self.fail(advice) }
    }

    fn set(mut self, key: &'static str, value: impl Into<toml::Value>) -> Finding {
        self.cures.push((key, Some(value.into())));
        self
    }

    fn remove(mut self, key: &'static str) -> Finding {
        self.cures.push((key, None));
        self
    }

    /// The failure of a run that went wrong, with the remedy that it gave.
    fn broken(words: &str, expected: &str) -> Finding {
        let remedy = words.lines().rev().find_map(|line| line.trim().strip_prefix("help: "));
        let first = words
            .lines()
            .find(|line| line.contains("error: ") || line.contains("warning: "))
            .or(words.lines().next());
        let first =
            first.unwrap_or_default().trim_start_matches("error: ").trim_start_matches("warning: ");
        Finding::new(first, expected)
            .because(words.lines().map(String::from))
            .fail(remedy.unwrap_or("see the evidence for the cause"))
    }
}

#[derive(Serialize)]
pub(crate) struct Row {
    pub(crate) name: &'static str,
    pub(crate) site: String,
    /// A check that does not apply is skipped without harm.
    pub(crate) applies: bool,
    #[serde(flatten)]
    pub(crate) finding: Finding,
}

/// What the checks can come to, within the budget. A shared trial counts once.
pub(crate) fn most_cost(suite: &Suite, checks: &[&Check]) -> Cost {
    let uses_pool = checks.iter().any(|check| check.uses_pool);
    let uses_direct = checks.iter().any(|check| check.uses_direct);
    let mut costs = Vec::new();
    for subject in suite.subjects.iter().filter(|subject| subject.site.is_batch()) {
        costs.extend(checks.iter().map(|check| (check.own_cost)(suite, subject)));
        costs.extend(uses_pool.then(|| driver::cost(pool::shape(subject))));
        costs.extend(uses_direct.then(|| direct::shape(subject).cost()));
    }
    suite.within_budget(costs.into_iter().fold(Cost::default(), Cost::plus))
}

/// Returns nothing if it was interrupted.
pub(crate) fn run(suite: &Suite, checks: &[&Check]) -> Option<Vec<Row>> {
    let mut rows = Vec::new();
    for (check, subject) in
        checks.iter().flat_map(|check| suite.subjects.iter().map(move |subject| (check, subject)))
    {
        eprintln!("checking {} on {}", check.name, subject.site.name);
        let skip =
            |why: String| Finding { verdict: Verdict::Skip, ..Finding::new(why, check.shows) };
        let judged =
            suite.pause(std::time::Duration::ZERO).and_then(|()| (check.judge)(suite, subject));
        let applies = !matches!(judged, Err(Halt::DoesNotApply(_)));
        let finding = match judged {
            Ok(finding) => finding,
            Err(Halt::Interrupted) => return None,
            Err(Halt::DoesNotApply(why)) => skip(format!("does not apply: {why}")),
            Err(Halt::CouldNotRun(why)) => skip(why),
            Err(Halt::Broken(words)) => {
                // What no check owns is for `callback`, since no worker came of it.
                let owner = CHECKS
                    .into_iter()
                    .rev()
                    .find(|other| other.owns.iter().any(|phrase| words.contains(phrase)))
                    .unwrap_or(&callback::CHECK);
                if owner.name == check.name {
                    Finding::broken(&words, check.shows)
                } else {
                    skip(format!("it needs working pilots; see `{}`", owner.name))
                        .because(words.lines().map(String::from))
                }
            }
        };
        rows.push(Row { name: check.name, site: subject.site.name.clone(), applies, finding });
    }
    Some(rows)
}
