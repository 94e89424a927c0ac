use coaster_engine::text::count;

use super::{Check, Finding, gathered, of_pool, submit_rate};
use crate::suite::scale::{Step, shapes};
use crate::suite::{FEWEST_SAMPLES, Halt, Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    needs: &[],
    own_runs: |suite, subject| {
        shapes(suite, subject)
            .into_iter()
            .map(|it| (it, 5 + u64::from(it.all_nodes()) / 16))
            .collect()
    },
    is_timed: true,
    ..of_pool(
        "scale",
        "ramp-up, callbacks, submission and dispatch in steps up to --scale nodes",
        judge,
    )
};

/// Whatever takes less than so many seconds holds no run up.
const NOTICEABLE: f64 = 10.0;

fn describe(step: &Step) -> String {
    let rate = (step.submission.pilots >= FEWEST_SAMPLES)
        .then(|| format!(", {:.1} a second", step.submission.rate()));
    format!(
        "{}: {} submitted in {:.1} s{}; {} in {:.1} s; the slowest callback {:.1} s; {:.0} tasks a second",
        count(step.shape.all_nodes(), "node"),
        count(step.submission.pilots as u64, "pilot"),
        step.submission.seconds,
        rate.unwrap_or_default(),
        count(step.workers, "worker"),
        step.ramp_up,
        callback(step),
        step.hellos.rate()
    )
}

fn callback(step: &Step) -> f64 {
    step.slowest.as_ref().map_or(0.0, |(_, seconds)| *seconds)
}

/// The finding with the first thing that bends in this step, if any does.
fn bend(
    finding: &Finding,
    subject: &Subject,
    step: &Step,
    earlier: &[Step],
    goal: u32,
) -> Option<Finding> {
    let nodes = step.shape.all_nodes();
    let bends =
        |what: &str| finding.clone().but(format!("the first to bend, at {nodes}, is {what}"));
    let best = |rate: fn(&Step) -> f64| earlier.iter().map(rate).fold(0.0, f64::max);
    let starts = |step: &Step| f64::from(step.workers) / step.ramp_up;
    Some(if !step.failures.is_empty() || step.hellos.done == 0 {
        bends("the nodes' health")
            .because(step.failures.clone())
            .fail("hello-worlds fail; have the nodes in the evidence mended, or exclude them in `directives`")
    } else if let Some(limit) = &step.limit {
        let each = goal
            .div_ceil(step.running.max(1))
            .next_multiple_of(subject.site.node_granularity.get());
        bends("the limit on jobs")
            .because([limit.clone()])
            .fail(format!("the site lets only {} run at once, so pilots must be larger, if the limit is not on nodes or cores", count(step.running, "job")))
            .set("max_nodes", each)
            .set("max_pilots", step.running.max(1))
    } else if step.submission.seconds > NOTICEABLE
        && submit_rate::holds_back(subject, step.submission)
    {
        submit_rate::cure(subject, bends("submission"), subject.site.customs.has_arrays)
    } else if step.running < step.shape.pilots {
        bends("the queue").skip(format!("only {} of {} pilots started together; try when the queue is emptier, or in a reservation", step.running, step.shape.pilots))
    } else if step.workers < nodes {
        bends("callback").fail(format!(
            "{} never called back; see `callback`, and `ulimit -n` on this host",
            count(nodes - step.workers, "node")
        ))
    } else if step.submission.seconds > NOTICEABLE {
        bends("submission")
            .warn("the submit command is slow; with a higher `max_nodes` it takes fewer calls")
    } else if let Some((node, seconds)) = &step.slowest
        && *seconds > NOTICEABLE.max(3.0 * earlier.first().map_or(0.0, callback))
    {
        bends("callback").warn(format!("the worker on {node} took {seconds:.0} s to call back when all started at once; lighten `setup`, or spread the starts with `max_queued_pilots`"))
    } else if step.ramp_up > 3.0 * NOTICEABLE && starts(step) < best(starts) / 2.0 {
        bends("the scheduler's start of jobs").warn(
            "the scheduler starts jobs ever more slowly; with a higher `max_nodes` there are fewer",
        )
    } else if step.hellos.rate() < best(|step| step.hellos.rate()) / 2.0 {
        bends("dispatch").warn("more nodes ran fewer tasks a second; see the load on this host, and the file systems on PATH")
    } else {
        return None;
    })
}

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let goal = suite.options.scale.ok_or(Halt::DoesNotApply("--scale N was not given"))?;
    subject.needs_a_scheduler()?;
    let steps = suite.steps(subject)?;
    let last = gathered(steps.last())?;
    let measured = format!(
        "{} in {:.1} s, {:.0} tasks a second",
        last.size(),
        last.ramp_up,
        last.hellos.rate()
    );
    let finding =
        Finding::new(measured, format!("{goal} nodes, and no rate under half of a smaller step's"))
            .because(steps.iter().map(describe))
            .figure("nodes", f64::from(last.workers))
            .figure("all_nodes_seconds", last.ramp_up)
            .figure("callback_seconds", callback(last))
            .figure("tasks_a_second", last.hellos.rate());
    let bent =
        (0..steps.len()).find_map(|at| bend(&finding, subject, &steps[at], &steps[..at], goal));
    let finding = bent.unwrap_or(finding.but("nothing bends"));
    let (capacity, top) = (&subject.capacity, last.shape.all_nodes());
    Ok(match &last.halt {
        Some(Halt::Broken(words)) => finding
            .but("the next step broke")
            .because(words.lines().map(String::from))
            .fail("see the evidence for the cause"),
        Some(Halt::CouldNotRun(why)) => finding.but("the next step could not run").skip(why),
        _ if capacity.facts.nodes.is_some_and(|all| all < goal) => finding.skip(format!(
            "the queue has only {}; lower --scale, or choose another `queue`",
            count(capacity.facts.nodes.unwrap_or(top), "node")
        )),
        _ if top < goal - goal / 10 => finding.skip(format!("the site's pilots add up to {top} nodes, and not to {goal}; choose a multiple of `node_granularity`")),
        _ if last.limit.is_none() && last.shape.pilots > capacity.max_pilots => finding
            .but("the site's settings allow fewer")
            .warn(format!(
                "`max_pilots` would hold a run to {} of these nodes",
                capacity.max_pilots * capacity.max_nodes
            ))
            .set("max_pilots", last.shape.pilots),
        _ => finding,
    })
}
