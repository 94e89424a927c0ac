use std::time::Duration;

use coaster_core::units::Span;

use super::{Check, Finding, of_pool};
use crate::suite::driver::{Driver, cost, settings};
use crate::suite::{Halt, Shape, Subject, Suite, Trial, probe};

pub(super) const CHECK: Check = Check {
    uses_pool: false,
    own_cost: |suite, subject| cost(shape(suite, subject)),
    ..of_pool("walltime", "a pilot's end loses no task", judge)
};

/// Two pilots, one after the other, and the node-hours for a third. Real schedulers count minutes.
fn shape(suite: &Suite, subject: &Subject) -> Shape {
    Shape {
        pilots: 3,
        ..subject.shape(1, Duration::from_secs(if suite.is_mock { 18 } else { 60 }))
    }
}

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    subject.needs_a_scheduler()?;
    let shape = shape(suite, subject);
    let one_at_a_time =
        settings(subject, shape, &[("max_pilots", 1.into()), ("max_tasks", 1.into())])?;
    let mut run = Driver::start(suite, &[(subject, shape, one_at_a_time)])?;
    run.expects_ends = true;
    // The second fits a new pilot, but not what the first leaves of one.
    run.send([0.25, 0.6].map(|share| probe::task(shape.time.mul_f64(share))));
    let waited = run.await_queue(|run| Ok(run.heard.len() == 2 || run.status.tasks.failed > 0));
    let (probes, record) = (probe::read(&run.heard), run.end()?);
    let lives = record.workers.iter().filter_map(|worker| Some(worker.left?.since(worker.joined)));
    let longest = lives.max().unwrap_or_default();
    if !matches!(waited, Err(Halt::Broken(_))) || record.workers.is_empty() {
        waited?;
    }
    let expected = format!("both, across the end of a pilot of {}", Span(shape.time));
    let finding = Finding::new(
        format!("{} of 2 tasks done, in {} pilots", probes.len(), record.pilots.len()),
        expected,
    )
    .because(probes.iter().map(|probe| {
        format!(
            "a task of {:.0} s ended in pilot {}, on attempt {}",
            probe.end - probe.start,
            probe.pilot,
            probe.attempt
        )
    }))
    .because([format!("the longest-lived worker lasted {}", Span(longest))]);
    Ok(match &probes[..] {
        [first, second] if first.pilot != second.pilot => finding,
        [_, _] => finding.fail("the pilot outlived its time; remove any walltime from `directives`"),
        _ => finding.fail(format!("pilots are ended after {}, before their time, so longer tasks never finish; ask the site why, or lower `pilot_time`", Span(longest))),
    })
}
