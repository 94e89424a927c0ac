//! The trial of `--scale`: ever larger static pools, each a run of its own.

use std::collections::BTreeSet;
use std::time::Duration;

use coaster_engine::text::count;
use serde_json::json;

use super::driver::{Driver, Submission};
use super::load::Load;
use super::nodes::{self, Batch};
use super::observer::Job;
use super::{FEWEST_SAMPLES, Halt, Shape, Subject, Suite, Trial, probe};

const GROWTH: u32 = 4;
const STEPS: usize = 4;
const PILOT_TIME: Duration = Duration::from_mins(5);
/// After the first pilot has started. It must still have time for the rest of the step.
const STRAGGLERS: Duration = Duration::from_mins(3);

pub(crate) struct Step {
    pub(crate) shape: Shape,
    pub(crate) submission: Submission,
    pub(crate) running: u32,
    pub(crate) workers: u32,
    /// Fewer than the workers, where pilots share them.
    pub(crate) nodes: u32,
    pub(crate) slots: u32,
    /// What the scheduler said of the limit that held the other pilots back.
    pub(crate) limit: Option<String>,
    /// In seconds, from the command's start until the last worker came.
    pub(crate) ramp_up: f64,
    /// The node whose worker took longest to call back, and the seconds from its job's start.
    pub(crate) slowest: Option<(String, f64)>,
    pub(crate) hellos: Batch,
    pub(crate) failures: Vec<String>,
    /// Why the next step was not taken.
    pub(crate) halt: Option<Halt>,
}

impl Step {
    pub(crate) fn size(&self) -> String {
        let nodes = count(self.nodes, "node");
        if self.nodes == self.workers {
            nodes
        } else {
            format!("{} on {nodes}", count(self.workers, "worker"))
        }
    }
}

/// The pilots are as large as the site's may be. None go beyond `--scale`, or the queue's size.
pub(crate) fn shapes(suite: &Suite, subject: &Subject) -> Vec<Shape> {
    let capacity = &subject.capacity;
    let Some(goal) = suite.options.scale.filter(|_| subject.site.is_batch()) else {
        return Vec::new();
    };
    let top = goal.min(capacity.facts.nodes.unwrap_or(u32::MAX));
    let sizes = std::iter::successors(Some(top), |size| Some(size / GROWTH)).take(STEPS);
    let least = capacity.min_nodes.max(FEWEST_SAMPLES as u32).min(top);
    let shape = |size: u32| {
        let even = (size / size.div_ceil(capacity.max_nodes)).max(capacity.min_nodes);
        let nodes = even - even % subject.site.node_granularity.get();
        Shape { pilots: (size / nodes).max(1), nodes, ..subject.shape(1, PILOT_TIME) }
    };
    let mut shapes: Vec<Shape> = sizes.filter(|&size| size >= least).map(shape).collect();
    shapes.reverse();
    shapes
}

/// There is at least one step. None follows one that lacked nodes.
pub(super) fn run(suite: &Suite, subject: &Subject) -> Trial<Vec<Step>> {
    let mut steps: Vec<Step> = Vec::new();
    for shape in shapes(suite, subject) {
        match (step(suite, subject, shape), steps.last_mut()) {
            (Ok(step), _) if step.workers >= shape.all_nodes() => steps.push(step),
            (Ok(short), _) => {
                steps.push(short);
                break;
            }
            (Err(halt @ (Halt::CouldNotRun(_) | Halt::Broken(_))), Some(last)) => {
                last.halt = Some(halt);
                break;
            }
            (Err(halt), _) => return Err(halt),
        }
    }
    Ok(steps)
}

fn step(suite: &Suite, subject: &Subject, shape: Shape) -> Trial<Step> {
    let mut run = Driver::on(suite, subject, shape, &[("allocation", "static".into())])?;
    // After a refusal, the core orders again only while a task waits.
    let holder = json!({ "command": "sleep 600", "cores": subject.capacity.node.cores });
    run.send(vec![holder; shape.all_nodes() as usize + 1]);
    run.await_queue(|run| Ok(run.workers() > 0))?;
    let idle = Load::on(0);
    let patience = suite.options.wait.min(STRAGGLERS).min(shape.time / 2);
    idle.await_pilots(&mut run, subject, shape.pilots, patience)?;
    idle.await_nodes(&mut run, &[shape.nodes])?;
    let (running, workers, slots) = (run.pilots().running, run.workers(), run.slots());
    let mut limit = None;
    if running < shape.pilots {
        let held = subject.jobs(&run.prefix)?.into_iter().find(Job::is_held_by_a_limit);
        let refusal =
            run.said().lines().find(|line| line.contains("takes no more")).map(String::from);
        limit = held.map(|job| job.record).or(refusal);
    }

    run.clear()?;
    // A probe that takes a whole node tells when its job began there.
    let mut wide = probe::task(Duration::from_secs(1));
    wide["cores"] = json!((slots / workers.max(1)).clamp(1, subject.capacity.node.cores));
    nodes::batch(&mut run, "probe", vec![wide; workers as usize])?;
    let probes = probe::read(&run.heard);
    let hellos = nodes::hellos(&mut run, (4 * slots).clamp(1000, 50_000))?;
    let (failures, record) = (run.failures()?, run.end()?);
    let callbacks = probes.into_iter().filter_map(|probe| {
        let joined = record.worker(probe.pilot, &probe.node)?.joined.seconds();
        Some((probe.node, (joined - probe.job_began).max(0.0)))
    });
    let last = record.workers.iter().map(|worker| worker.joined.seconds()).fold(0.0, f64::max);
    Ok(Step {
        shape,
        submission: record.submission(),
        running,
        workers,
        nodes: BTreeSet::from_iter(record.workers.iter().map(|it| &it.node)).len() as u32,
        slots,
        failures,
        limit,
        ramp_up: last - run.began,
        slowest: callbacks.max_by(|a, b| a.1.total_cmp(&b.1)),
        hellos,
        halt: None,
    })
}
