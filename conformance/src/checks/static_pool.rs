use std::collections::BTreeSet;
use std::time::Duration;

use super::{Check, Finding, of_pool};
use crate::suite::driver::Driver;
use crate::suite::{Shape, Subject, Suite, Trial, probe};

pub(super) const CHECK: Check = Check {
    needs: &[],
    own_runs: |_, subject| vec![(shape(subject), 8)],
    ..of_pool("static-pool", "a static pool keeps its size", judge)
};

fn shape(subject: &Subject) -> Shape {
    subject.shape(subject.capacity.max_pilots.min(2), Duration::from_mins(3))
}

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    subject.needs_a_scheduler()?;
    // Most sites need no static pool, and are only shown that one would hold. The site's own word is
    // judged where pilots are whole partitions, or where the operator asks for this check by name.
    let is_needed = subject.site.node_granularity.get() > 1 || suite.options.is_selective;
    let allocation = subject
        .settings
        .keys
        .get("allocation")
        .filter(|_| is_needed)
        .cloned()
        .unwrap_or("static".into());
    let shape = shape(subject);
    let changes = [("allocation", allocation.clone()), ("idle_timeout", "2s".into())];
    let mut run = Driver::on(suite, subject, shape, &changes)?;
    run.expects_ends = true;
    let mut listings = Vec::new();
    for (demand, tasks, rest) in
        [("one task", 1, 0), ("more than it holds", 2 * subject.slots(shape), 0), ("none", 0, 4)]
    {
        run.send(vec![probe::task(Duration::from_millis(500)); tasks as usize]);
        run.await_queue(|run| Ok(run.is_drained()))?;
        suite.pause(Duration::from_secs(rest))?;
        listings.push((
            demand,
            subject.jobs(&run.prefix)?.into_iter().map(|job| job.id).collect::<BTreeSet<_>>(),
        ));
    }
    let sizes: Vec<String> = listings.iter().map(|(_, jobs)| jobs.len().to_string()).collect();
    let finding =
        Finding::new(
            format!("{} jobs as demand rose and fell", sizes.join(", ")),
            format!("the same {} throughout", shape.pilots),
        )
        .because(listings.iter().map(|(demand, jobs)| {
            format!("with {demand}: {}", Vec::from_iter(jobs.clone()).join(" "))
        }));
    // `accounting` tells of a limit on jobs.
    let size = if run.is_at_job_limit() { 1 } else { shape.pilots as usize };
    let has_held = listings.iter().all(|(_, jobs)| *jobs == listings[1].1 && jobs.len() == size);
    Ok(match () {
        () if has_held => finding,
        () if allocation.as_str() != Some("static") => finding.fail("dynamic `allocation` makes the pool grow and shrink with the demand").set("allocation", "static"),
        () => finding.fail("the scheduler ends pilots early, or takes fewer than `max_pilots`; see `walltime` and `submit`"),
    })
}
