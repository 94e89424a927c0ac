use coaster_engine::units::Span;

use super::{Check, Finding, of_pool};
use crate::suite::admission::Admission;
use crate::suite::{Need, Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    needs: &[Need::Admission],
    owns: &["the submission failed", "will never start", "left the queue"],
    ..of_pool("submit", "the site accepts, lists, starts and cancels a pilot, and an array", judge)
};

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let Admission { ordered, listed, lacks_jobs, is_at_limit, has_started, waiting, left, record } =
        suite.admission(subject)?;
    let as_array = record.pilots.iter().any(|pilot| pilot.job.is_some() && pilot.element.is_some());
    let measured = format!(
        "{} listed{}, {} left after cancelling",
        listed.len(),
        if as_array { " as an array" } else { "" },
        left.len()
    );
    let finding = Finding::new(measured, format!("{ordered} listed, one started, 0 left"))
        .because(listed.iter().map(|job| job.record.clone()));
    let wants_array = subject.site.takes_arrays() && *ordered > 1;
    Ok(match () {
        () if listed.is_empty() && subject.site.submit.is_some() => finding.fail("the scheduler lists no job by the name given; put {name} into `submit`, and let `status` list names"),
        () if listed.is_empty() => finding.fail("the scheduler lists no job by the name given; remove any name from `directives`, and see that no wrapper on PATH stands before its status command"),
        () if *lacks_jobs => finding.fail("the scheduler took jobs that it does not list; if it drops elements of an array, do without").set("arrays", false),
        () if !left.is_empty() => finding.fail("cancelling does not work; cancel these jobs by hand, and check `cancel` if the site has it"),
        () if !has_started => finding
            .but(format!("they waited in the queue for longer than --wait ({})", Span(suite.options.wait)))
            .because(waiting.clone())
            .skip("a job that is accepted may still never start; see the reason in the evidence, or raise --wait"),
        () if wants_array && !as_array && !is_at_limit => finding.warn("the site refuses arrays, so each run first tries one in vain").set("arrays", false),
        () => finding,
    })
}
