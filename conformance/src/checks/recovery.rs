use std::collections::BTreeSet;
use std::time::Duration;

use coaster_engine::units::Span;

use super::{Check, Finding, of_pool};
use crate::suite::driver::{Driver, now};
use crate::suite::{Halt, Shape, Subject, Suite, Trial, probe};

pub(super) const CHECK: Check = Check {
    needs: &[],
    own_runs: |_, subject| vec![(shape(subject), 10)],
    ..of_pool("recovery", "the core is killed and resumed, and no task is lost or run twice", judge)
};

const TASK_TIME: Duration = Duration::from_secs(1);
/// Tasks end meanwhile, so the workers must keep their results.
const DOWNTIME: Duration = Duration::from_secs(4);
/// A worker that cannot reach its core tries ever less often.
const PATIENCE: Duration = Duration::from_secs(90);

fn shape(subject: &Subject) -> Shape {
    subject.shape(1, Duration::from_mins(3))
}

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let (site, shape) = (&subject.site, shape(subject));
    let mut run = Driver::on(suite, subject, shape, &[])?;
    run.expects_ends = true;
    // Those of the first waves are done before the kill, and those of the last not begun.
    let tasks = 4 * subject.slots(shape).min(run.most_tasks);
    run.send(vec![probe::task(TASK_TIME); tasks as usize]);
    run.close_input();
    run.await_queue(|run| Ok(!run.heard.is_empty() || run.status.tasks.failed > 0))?;
    run.kill_core()?;
    let before = run.heard.len();
    suite.note_progress("the core is dead");
    suite.pause(DOWNTIME)?;
    run.resume()?;
    let resumed = now();
    let said = match run.until(PATIENCE, |run| Ok(run.is_drained())) {
        Err(Halt::Broken(words)) => words,
        waited => waited.map(|_| run.said())?,
    };
    let (seconds, record) = (now() - resumed, run.end()?);
    let mut printed = run.heard.clone();
    let known = BTreeSet::from_iter(probe::read(&printed).into_iter().map(|probe| probe.task));
    // What was stored and not yet printed at the kill.
    for row in run.results(&[])?.iter().filter(|row| row["state"] == "done") {
        if let Some(task) = row["id"].as_u64().filter(|task| !known.contains(task)) {
            let output = run.ask("output", &["--task", &task.to_string()])?;
            printed.push((resumed, output.trim().to_owned()));
        }
    }
    let probes = probe::read(&printed);
    let done = BTreeSet::from_iter(probes.iter().map(|probe| probe.task)).len();
    let repeated = Vec::from_iter(probes.iter().filter(|probe| probe.attempt > 1));
    let nodes =
        Vec::from_iter(BTreeSet::from_iter(record.workers.iter().map(|it| &*it.node))).join(", ");
    let measured = format!(
        "{done} of {tasks} done, and {} run twice, after {} without a core",
        repeated.len(),
        Span(DOWNTIME)
    );
    let finding = Finding::new(measured, "all done once, by the pilot that ran before")
        .because([format!(
            "{before} were done at the kill, and the resumed run took {seconds:.1} s, on {nodes}"
        )])
        .because(
            repeated.iter().map(|probe| format!("task {} ran again on {}", probe.task, probe.node)),
        );
    if done == tasks as usize && repeated.is_empty() {
        return Ok(finding);
    }
    let finding = finding.because(said.lines().map(String::from));
    Ok(if site.orphan_timeout.0 < DOWNTIME + PATIENCE {
        finding
            .fail(format!("on {nodes}, workers wait only {} for their core", site.orphan_timeout))
            .remove("orphan_timeout")
    } else {
        finding.fail(format!("the workers on {nodes} do not find the new core; they must see the run directory change, and reach a new port unless `ports` names one"))
    })
}
