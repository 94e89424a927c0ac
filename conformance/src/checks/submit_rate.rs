use super::{Check, Finding, of_pool};
use crate::suite::pool::Pool;
use crate::suite::{Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    uses_direct: true,
    ..of_pool(
        "submit-rate",
        "pilots a second, singly, concurrently and as an array, and what limits it",
        judge,
    )
};

/// Whether the site's own keys slowed its submissions. They cannot have slowed a single call.
pub(super) fn holds_back(subject: &Subject, pool: &Pool) -> bool {
    pool.submission().0 > 1 && (!subject.site.arrays || subject.site.max_submit_rate.is_some())
}

/// An array is one call, so it keeps to any limit on calls.
pub(super) fn cure(subject: &Subject, finding: Finding, takes_arrays: bool) -> Finding {
    let rate = subject
        .site
        .max_submit_rate
        .map(|rate| format!(", and `max_submit_rate` allows {rate} a second"))
        .unwrap_or_default();
    if takes_arrays && !subject.site.arrays {
        finding.fail(format!("with `arrays` off each pilot takes a call{rate}")).set("arrays", true)
    } else {
        finding.fail(format!("each pilot takes a call{rate}")).remove("max_submit_rate")
    }
}

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    subject.needs_a_scheduler()?;
    let (pool, direct) = (suite.pool(subject)?, suite.direct(subject)?);
    let (pilots, (calls, seconds)) = (
        pool.record.pilots.iter().filter(|pilot| pilot.submitted.is_some()).count(),
        pool.submission(),
    );
    let (ours, best) =
        (pilots as f64 / seconds.max(1e-3), direct.rates.into_iter().flatten().fold(0.0, f64::max));
    let is_slow = seconds > 2.0 && ours < best / 3.0;
    let is_held_back = holds_back(subject, pool);
    let stage = match (is_slow && is_held_back, subject.site.max_submit_rate) {
        (false, _) => "the submit command",
        (true, Some(_)) => "max_submit_rate",
        (true, None) => "arrays = false",
    };
    let ways = ["singly", "concurrently", "as an array"].into_iter().zip(direct.rates);
    let ways = ways.map(|(way, rate)| {
        format!(
            "directly, {way}: {}",
            rate.map_or("refused".to_owned(), |rate| format!("{rate:.1} a second"))
        )
    });
    let finding = Finding::new(
        format!("{ours:.1} pilots a second, limited by {stage}"),
        format!("{:.1} a second, or all within 2 s", best / 3.0),
    )
    .because([format!("Coaster: {pilots} pilots in {calls} calls and {seconds:.2} s")])
    .because(ways);
    Ok(match (is_slow, is_held_back) {
        (true, true) => cure(subject, finding, direct.rates[2].is_some()),
        (true, false) => {
            finding.warn("the scheduler was slower for Coaster than for the sample; try again")
        }
        (false, _) => finding,
    })
}
