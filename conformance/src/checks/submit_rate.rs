use super::{Check, Finding, of_pool};
use crate::suite::driver::Submission;
use crate::suite::{FEWEST_SAMPLES, Halt, Need, Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    needs: &[Need::Admission, Need::Direct],
    is_timed: true,
    ..of_pool(
        "submit-rate",
        "pilots a second, singly, concurrently and as an array, and what limits it",
        judge,
    )
};

/// Whether the site's own keys slowed its submissions. They cannot have slowed a single call.
pub(super) fn holds_back(subject: &Subject, submission: Submission) -> bool {
    submission.calls > 1 && (!subject.site.arrays || subject.site.max_submit_rate.is_some())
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
    let submission = suite.admission(subject)?.record.submission();
    let (direct, Submission { pilots, calls, seconds }) = (suite.direct(subject)?, submission);
    let single = direct.single().ok_or(Halt::CouldNotRun(format!(
        "the site took only {} plain jobs, which are too few for a rate",
        direct.singles.len()
    )))?;
    let (rates, is_held_back) = (direct.rates(), holds_back(subject, submission));
    let ours = (pilots >= FEWEST_SAMPLES).then(|| submission.rate());
    let best = rates.into_iter().flatten().fold(0.0, f64::max);
    let is_slow = seconds > 2.0 && ours.is_some_and(|ours| ours < best / 3.0);
    let stage = match (is_slow && is_held_back, subject.site.max_submit_rate) {
        (false, _) => "the submit command",
        (true, Some(_)) => "max_submit_rate",
        (true, None) => "arrays = false",
    };
    let ways = ["singly", "concurrently", "as an array"].into_iter().zip(rates);
    let ways = ways.map(|(way, rate)| {
        let rate = rate.map_or("refused".to_owned(), |rate| format!("{rate:.1} a second"));
        format!("directly, {way}: {rate}")
    });
    let measured = match ours {
        Some(ours) => format!("{ours:.1} pilots a second, limited by {stage}"),
        None => {
            format!("{:.1} plain jobs a second; its pilots are too few for a rate", 1.0 / single)
        }
    };
    let finding = Finding::new(measured, format!("{:.1} a second, or all within 2 s", best / 3.0))
        .because([format!("Coaster: {pilots} pilots in {calls} calls and {seconds:.2} s")])
        .because(ways)
        .because([format!("the median of {} single calls: {single:.3} s", direct.singles.len())])
        .figure("submit_seconds", single)
        .figure("pilots_a_second", ours)
        .figure("concurrent_jobs_a_second", rates[1]);
    Ok(match (is_slow, is_held_back) {
        (true, true) => cure(subject, finding, direct.array.is_some()),
        (true, false) => {
            finding.warn("the scheduler was slower for Coaster than for the sample; try again")
        }
        (false, _) => finding,
    })
}
