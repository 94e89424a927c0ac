use std::time::Duration;

use super::{Check, Finding, of_pool};
use crate::suite::driver::{Driver, cost};
use crate::suite::{Shape, Subject, Suite, Trial, probe};

pub(super) const CHECK: Check = Check {
    uses_pool: false,
    own_cost: |_, subject| cost(shape(subject)),
    owns: &["the submission failed", "will never start", "left the queue"],
    ..of_pool("submit", "the site accepts, lists and cancels a pilot, and an array", judge)
};

const PATIENCE: Duration = Duration::from_secs(45);

fn shape(subject: &Subject) -> Shape {
    Shape { pilots: 2, ..subject.shape(1, Duration::from_mins(2)) }
}

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    subject.needs_a_scheduler()?;
    // These pilots start no worker, so only a cancel can end them.
    let changes = [("allocation", "static".into()), ("setup", "sleep 110".into())];
    let mut run = Driver::on(suite, subject, shape(subject), &changes)?;

    run.send([probe::task(Duration::ZERO)]);
    let mut listed = Vec::new();
    suite.ask_until(PATIENCE, || {
        run.until(PATIENCE, |run| Ok(!run.prefix.is_empty()))?;
        run.until(Duration::ZERO, |_| Ok(false))?;
        listed = subject.jobs(&run.prefix)?;
        Ok(listed.len() >= 2 || (!listed.is_empty() && run.said().contains("takes no more jobs")))
    })?;
    let as_array =
        run.end()?.pilots.iter().any(|pilot| pilot.job.is_some() && pilot.element.is_some());
    let mut left = Vec::new();
    suite.ask_until(PATIENCE, || {
        left = subject.jobs(&run.prefix)?;
        Ok(left.is_empty())
    })?;
    let measured = format!(
        "{} listed{}, {} left after cancelling",
        listed.len(),
        if as_array { " as an array" } else { "" },
        left.len()
    );
    let finding = Finding::new(measured, "2 listed, 0 left")
        .because(listed.iter().map(|job| job.record.clone()));
    let wants_array = subject.site.arrays && subject.site.submit.is_none();
    Ok(match () {
        () if listed.is_empty() => finding.fail("the scheduler lists no job by the name given; with `custom`, put {name} into `submit`, and let `status` list names"),
        () if !left.is_empty() => finding.fail("cancelling does not work; cancel these jobs by hand, and check `cancel` if the site has it"),
        () if wants_array && !as_array => finding.warn("the site refuses arrays, so each run first tries one in vain").set("arrays", false),
        () => finding,
    })
}
