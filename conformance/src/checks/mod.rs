//! The checks, one small file each. `docs/adding-a-check.md` says how to add one.

mod accounting;
mod binding;
mod callback;
mod cleanup;
mod emission;
mod environment;
mod filesystem;
mod fill;
mod finding;
mod gpus;
mod isolation;
mod memory;
mod mpi;
mod multi_site;
pub(crate) mod packing;
mod ramp_up;
mod recovery;
mod scale;
mod staging;
mod static_pool;
mod submit;
mod submit_rate;
mod throughput;
mod walltime;

use std::time::Duration;

pub(crate) use finding::{Finding, Row, Verdict};

use crate::suite::{Cost, Halt, Need, Shape, Subject, Suite, Trial, admission, direct, pool};

pub(crate) const CHECKS: [&Check; 23] = [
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
    &memory::CHECK,
    &binding::CHECK,
    &gpus::CHECK,
    &mpi::CHECK,
    &isolation::CHECK,
    &accounting::CHECK,
    &filesystem::CHECK,
    &recovery::CHECK,
    &walltime::CHECK,
    &scale::CHECK,
    &cleanup::CHECK,
];

pub(crate) struct Check {
    pub(crate) name: &'static str,
    pub(crate) shows: &'static str,
    /// The shared evidence that it draws on, and the runs that it may make beyond that.
    pub(crate) needs: &'static [Need],
    own_runs: fn(&Suite, &Subject) -> Vec<Run>,
    /// Its warnings are about speed, and so come and go with the load.
    pub(crate) is_timed: bool,
    /// A run that breaks with one of these phrases is this check's failure.
    owns: &'static [&'static str],
    judge: fn(&Suite, &Subject) -> Trial<Finding>,
}

/// A run's pilots, and the seconds that it usually takes on an empty queue.
type Run = (Shape, u64);

/// A check that only reads the shared pool.
const fn of_pool(
    name: &'static str,
    shows: &'static str,
    judge: fn(&Suite, &Subject) -> Trial<Finding>,
) -> Check {
    let needs = &[Need::Pool];
    Check { name, shows, needs, own_runs: |_, _| Vec::new(), is_timed: false, owns: &[], judge }
}

/// What a phase of the pool found, which is there for every check that declares the need.
fn gathered<T>(found: Option<T>) -> Trial<T> {
    found.ok_or(Halt::CouldNotRun("its evidence was not gathered".to_owned()))
}

/// What some checks can come to.
#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) cost: Cost,
    /// On an empty queue.
    pub(crate) time: Duration,
    pub(crate) queue_waits: u32,
}

/// A shared trial counts once.
pub(crate) fn plan(suite: &Suite, checks: &[&Check]) -> Plan {
    let mut plan = Plan::default();
    for subject in &suite.subjects {
        let shared = [
            (Need::Admission, (admission::shape(subject), 3)),
            (Need::Pool, (pool::shape(subject), 10 + suite.options.needs.len() as u64)),
            (Need::Direct, (direct::shape(subject), 20)),
        ];
        let shared = shared.into_iter().filter(|(need, _)| suite.needs(*need)).map(|(_, run)| run);
        let own = checks.iter().flat_map(|check| (check.own_runs)(suite, subject));
        for (shape, seconds) in shared.chain(own) {
            plan.time += Duration::from_secs(seconds);
            if subject.site.is_batch() {
                plan.cost = plan.cost.plus(shape.cost());
                plan.queue_waits += 1;
            }
        }
    }
    plan
}

/// Returns nothing if it was interrupted.
pub(crate) fn run(suite: &Suite, checks: &[&Check]) -> Option<Vec<Row>> {
    let (mut rows, total) = (Vec::new(), checks.len() * suite.subjects.len());
    for (check, subject) in
        checks.iter().flat_map(|check| suite.subjects.iter().map(move |subject| (check, subject)))
    {
        let (name, site) = (check.name.to_owned(), subject.site.name.clone());
        suite.announce(&format!("{name} on {site} ({} of {total})", rows.len() + 1));
        let skip =
            |why: String| Finding { verdict: Verdict::Skip, ..Finding::new(why, check.shows) };
        let judged = suite.pause(Duration::ZERO).and_then(|()| (check.judge)(suite, subject));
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
                let failure = Finding::broken(&words, check.shows);
                let has_passed = |row: &Row| {
                    row.name == owner.name
                        && row.site == site
                        && row.finding.verdict == Verdict::Pass
                };
                // An owner that has passed cannot answer for it.
                if owner.name == name || rows.iter().any(has_passed) {
                    failure
                } else {
                    let why = format!("it needs working pilots; see `{}`", owner.name);
                    skip(why).because(failure.evidence)
                }
            }
        };
        rows.push(Row { name, site, applies, finding });
    }
    Some(rows)
}
