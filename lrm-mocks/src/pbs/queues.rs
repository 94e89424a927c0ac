//! Which jobs a queue takes, and where a routing queue sends them.

use serde::Deserialize;

use super::either;
use super::resources::refuse;
use crate::cluster::Cluster;
use crate::dialect::Reply;
use crate::model::{Request, Shape};
use crate::profile::{DialectName, Profile, QueueSettings};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Extra {
    /// For each chunk that asks for no memory.
    pub(super) default_mem_mb: Option<u64>,
    /// The cores of the user's unfinished jobs.
    pub(super) max_queued_ncpus: Option<u32>,
    /// The cores of the user's running jobs.
    pub(super) max_run_ncpus: Option<u32>,
    /// Names with commas between them.
    pub(super) route_destinations: Option<String>,
}

pub(super) fn extra(queue: &QueueSettings) -> Extra {
    queue.extra().unwrap_or_default()
}

fn named<'a>(profile: &'a Profile, name: &str) -> Option<&'a QueueSettings> {
    profile.queues.iter().find(|queue| queue.name == name)
}

pub(super) fn validate(profile: &Profile) -> Result<(), String> {
    for queue in &profile.queues {
        let destinations = queue.extra::<Extra>()?.route_destinations;
        let mut names = destinations.iter().flat_map(|list| list.split(','));
        if let Some(name) = names.find(|name| named(profile, name).is_none()) {
            return Err(format!("queue `{}` routes to `{name}`, which is no queue", queue.name));
        }
        let pro_only = queue.extra.keys().find(|key| *key != "route_destinations");
        if let Some(key) = pro_only.filter(|_| profile.dialect == DialectName::Torque) {
            return Err(format!("Torque has nothing like queue.{}.extra.{key}", queue.name));
        }
    }
    Ok(())
}

/// The first limit on a single job that the request breaks, in Torque's words.
fn broken_limit(cluster: &Cluster, queue: &QueueSettings, request: &Request) -> Option<String> {
    let nodes = match &request.shape {
        Shape::Chunks { chunks, .. } => chunks.iter().map(|chunk| u64::from(chunk.count)).sum(),
        slots @ Shape::Slots { .. } => cluster.model.width(slots).unwrap_or(1).into(),
    };
    let time = request.walltime.map(|time| time.as_secs());
    let times = [queue.min_time, queue.max_time].map(|span| span.map(|span| span.0.as_secs()));
    let wide = |limits: [Option<u32>; 2]| limits.map(|limit| limit.map(u64::from));
    let limits = [
        ("walltime", time, times),
        ("nodect", Some(nodes), wide([queue.min_nodes, queue.max_nodes])),
        ("procct", Some(request.shape.cores()), wide([queue.min_cores, queue.max_cores])),
    ];
    limits.into_iter().find_map(|(name, asked, [least, most])| match asked? {
        asked if most.is_some_and(|most| asked > most) => {
            Some(format!("cannot satisfy queue max {name} requirement"))
        }
        asked => {
            (Some(asked) < least).then(|| format!("Cannot satisfy queue min {name} requirement"))
        }
    })
}

/// The queue that runs the job. `hops` ends a loop of routes.
fn destination<'a>(
    cluster: &'a Cluster,
    queue: &'a QueueSettings,
    request: &Request,
    hops: u32,
) -> Option<&'a QueueSettings> {
    let Some(names) = extra(queue).route_destinations else { return Some(queue) };
    names
        .split(',')
        .filter_map(|name| named(&cluster.profile, name))
        .filter(|next| !next.closed && broken_limit(cluster, next, request).is_none())
        .find_map(|next| destination(cluster, next, request, hops.checked_sub(1)?))
}

/// Moves the request to the queue that runs it, and gives it that queue's defaults. False if PBS
/// Pro takes the job only to drop it.
pub(super) fn enter(cluster: &Cluster, request: &mut Request) -> Result<bool, Reply> {
    // An unknown or closed queue is refused later, as on any scheduler.
    let Some(queue) = named(&cluster.profile, &request.queue).filter(|queue| !queue.closed) else {
        return Ok(true);
    };
    if let Some(words) = broken_limit(cluster, queue, request) {
        let torque = format!("Job exceeds queue resource limits MSG={words}");
        let pro = "Job violates queue and/or server resource limits";
        return Err(refuse(cluster, (188, pro), (190, &torque)));
    }
    let Some(queue) = destination(cluster, queue, request, 8) else {
        let words =
            "Job rejected by all possible destinations (check syntax, queue resources, ...)";
        return either(cluster, Ok(false), Err(refuse(cluster, (0, ""), (193, words))));
    };
    request.queue.clone_from(&queue.name);
    let extra = extra(queue);
    if let (Shape::Chunks { chunks, .. }, Some(default)) =
        (&mut request.shape, extra.default_mem_mb)
    {
        for chunk in chunks.iter_mut().filter(|chunk| chunk.memory_mb == 0) {
            chunk.memory_mb = default;
        }
    }
    if let Some(most) = extra.max_queued_ncpus {
        let jobs =
            cluster.model.jobs().filter(|job| !job.is_done() && job.request.queue == queue.name);
        let queued: u64 = jobs.map(|job| job.request.shape.cores()).sum();
        let elements = request.array.as_ref().map_or(1, |array| array.indices.len() as u64);
        if request.shape.cores().saturating_mul(elements).saturating_add(queued) > most.into() {
            let words = "qsub: would exceed per-user limit on resource ncpus in queue";
            return Err(Reply::fail(39, format!("{words} {}", queue.name)));
        }
    }
    Ok(true)
}
