use std::time::Duration;

use coaster_engine::WorkerRecord;
use coaster_engine::units::Span;

use super::{Check, Finding, of_pool};
use crate::suite::driver::{Driver, settings};
use crate::suite::{Halt, Shape, Subject, Suite, Trial, probe};

pub(super) const CHECK: Check = Check {
    needs: &[],
    own_runs: |suite, subject| vec![(shape(suite, subject), shape(suite, subject).time.as_secs())],
    ..of_pool("walltime", "a pilot's end loses no task", judge)
};

/// Two pilots, one after the other, and a third to spare. Real schedulers count minutes.
fn shape(suite: &Suite, subject: &Subject) -> Shape {
    let time = Duration::from_secs(if suite.options.is_mock { 18 } else { 60 });
    Shape { pilots: 3, ..subject.shape(1, time.min(subject.site.pilot_time.0)) }
}

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    subject.needs_a_scheduler()?;
    let shape = shape(suite, subject);
    let one_at_a_time =
        settings(subject, shape, &[("max_pilots", 1.into()), ("max_tasks", 1.into())])?;
    let mut run = Driver::start(suite, &[(subject, shape, one_at_a_time)])?;
    run.expects_ends = true;
    // The second outlasts the first pilot, and ends at once in any other, however late that starts.
    let outlast = format!("[ $PROBE_PILOT != 1 ] || sleep {}", shape.time.as_secs());
    run.send([probe::task(shape.time.mul_f64(0.15)), probe::around(&outlast)]);
    let waited = run.await_queue(|run| Ok(run.heard.len() == 2 || run.status.tasks.failed > 0));
    let (probes, record) = (probe::read(&run.heard), run.end()?);
    // From the job's start where a probe tells it, since a worker may be slow to come.
    let life = |worker: &WorkerRecord| {
        let own = probes.iter().find(|probe| worker.pilot.is_some_and(|id| id.0 == probe.pilot));
        let began = own.map_or(worker.joined.seconds(), |probe| probe.job_began);
        Duration::try_from_secs_f64(worker.left?.seconds() - began).ok()
    };
    let longest = record.workers.iter().filter_map(life).max().unwrap_or_default();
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
    .because([format!("the longest-lived pilot lasted {}", Span(longest))]);
    Ok(match &probes[..] {
        [first, second] if first.pilot == 1 && second.pilot == 1 => finding.fail("the pilot outlived its time; remove any walltime from `directives`"),
        [_, _] if longest >= shape.time.mul_f64(0.6) => finding,
        _ => finding.fail(format!("pilots are ended after {}, before their time, so longer tasks never finish; ask the site why, or lower `pilot_time`", Span(longest)))
            .because(record.workers.iter().map(|worker| format!("a worker on {} lasted {}", worker.node, Span(life(worker).unwrap_or_default()))))
            .set("pilot_time", format!("{}s", longest.as_secs().max(1))),
    })
}
