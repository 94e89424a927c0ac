//! What the server tells of itself, its queues and its nodes.

use super::{either, extra, is_pro, job, queues};
use crate::cluster::{Cluster, HEAD};
use crate::dialect::{Answer, Call, Reply, clock, unsupported};
use crate::profile::QueueSettings;

/// A heading and its attributes. Long lines are broken in mid-word.
pub(super) fn block<'a>(
    cluster: &Cluster,
    heading: &str,
    attributes: impl IntoIterator<Item = (&'a str, Option<String>)>,
    wraps: bool,
) -> String {
    let mut text = format!("{heading}\n");
    let first = either(cluster, 79, 78);
    for (name, value) in attributes {
        let Some(value) = value else { continue };
        for (at, c) in format!("    {name} = {value}").chars().enumerate() {
            if wraps && at >= first && (at - first).is_multiple_of(70) {
                text += "\n\t";
            }
            text.push(c);
        }
        text.push('\n');
    }
    text + "\n"
}

pub(super) fn server(cluster: &Cluster, wraps: bool) -> String {
    let attributes = [
        ("server_state", Some("Active".into())),
        ("scheduling", Some("True".into())),
        (
            "default_queue",
            (!extra(&cluster.profile).no_default_queue).then(|| cluster.default_queue().into()),
        ),
        (
            either(cluster, "max_array_size", "max_job_array_size"),
            cluster.model.policy().max_array.map(|most| most.to_string()),
        ),
        ("pbs_version", Some(either(cluster, "23.06.06", "6.1.3").into())),
    ];
    block(cluster, &format!("Server: {HEAD}"), attributes, wraps)
}

pub(super) fn queues(cluster: &Cluster, names: &[String], wraps: bool) -> Answer {
    if let Some(name) = names.iter().find(|name| cluster.model.queue(name).is_none()) {
        let (code, words) =
            either(cluster, (170, name.clone()), (172, format!("MSG=cannot locate queue {name} ")));
        return Err(Reply::fail(code, format!("qstat: Unknown queue {words}")));
    }
    let describe = |queue: &QueueSettings| {
        let unless = |is_off| Some(if is_off { "False" } else { "True" }.to_owned());
        let jobs = |most: u32| either(cluster, format!("[u:PBS_GENERIC={most}]"), most.to_string());
        let (extra, number) = (queues::extra(queue), |count: u32| count.to_string());
        let kind = if extra.route_destinations.is_some() { "Route" } else { "Execution" };
        let attributes = [
            ("queue_type", Some(kind.into())),
            (either(cluster, "max_queued", "max_user_queuable"), queue.max_jobs.map(jobs)),
            ("max_queued_res.ncpus", extra.max_queued_ncpus.map(jobs)),
            (
                either(cluster, "resources_max.ncpus", "resources_max.procct"),
                queue.max_cores.map(number),
            ),
            ("resources_max.walltime", queue.max_time.map(|span| clock(span.0))),
            ("resources_max.nodect", queue.max_nodes.map(number)),
            (
                either(cluster, "resources_min.ncpus", "resources_min.procct"),
                queue.min_cores.map(number),
            ),
            ("resources_min.nodect", queue.min_nodes.map(number)),
            ("resources_min.walltime", queue.min_time.map(|span| clock(span.0))),
            ("resources_default.walltime", queue.default_time.map(|span| clock(span.0))),
            ("default_chunk.mem", extra.default_mem_mb.map(job::size)),
            ("route_destinations", extra.route_destinations),
            ("max_run_res.ncpus", extra.max_run_ncpus.map(jobs)),
            ("enabled", unless(queue.closed)),
            ("started", unless(queue.stopped)),
        ];
        block(cluster, &format!("Queue: {}", queue.name), attributes, wraps)
    };
    let queues = cluster
        .profile
        .queues
        .iter()
        .filter(|queue| names.is_empty() || names.contains(&queue.name));
    Ok(Reply::out(queues.map(describe).collect::<String>()))
}

pub(super) fn nodes(cluster: &Cluster, call: &Call) -> Answer {
    if call.args != ["-a"] {
        return Err(unsupported(call, "anything but -a"));
    }
    let nodes = cluster.model.nodes().iter().enumerate().map(|(index, node)| {
        let spec = &node.spec;
        let state = match node.used_cores() {
            _ if node.lost => "down",
            used if used == spec.cores || node.reserved => {
                either(cluster, "job-busy", "job-exclusive")
            }
            _ => "free",
        };
        let gpus = (spec.gpus > 0).then(|| {
            format!("{} = {}", either(cluster, "resources_available.ngpus", "gpus"), spec.gpus)
        });
        let lines = match is_pro(cluster) {
            true => vec![
                format!("Mom = {}", spec.name),
                "ntype = PBS".into(),
                format!("state = {state}"),
                "pcpus = 2".into(),
                format!("resources_available.mem = {}gb", spec.memory_mb / 1024),
                format!("resources_available.ncpus = {}", spec.cores),
                format!("resources_assigned.ncpus = {}", node.used_cores()),
            ],
            false => vec![
                format!("state = {state}"),
                format!("np = {}", spec.cores),
                "ntype = cluster".into(),
                // Its `ncpus` is the hardware's count, like PBS Pro's `pcpus`.
                format!(
                    "status = opsys=linux,totmem={0}kb,availmem={0}kb,physmem={0}kb,ncpus=2,state=free",
                    spec.memory_mb * 1024
                ),
            ],
        };
        let more = gpus.into_iter().chain(jobs_on(cluster, index).filter(|_| !is_pro(cluster)));
        let lines: String =
            lines.into_iter().chain(more).map(|line| format!("     {line}\n")).collect();
        format!("{}\n{lines}\n", spec.name)
    });
    Ok(Reply::out(nodes.collect::<String>()))
}

/// Torque's line for the cores that are taken, such as `jobs = 0-4/1.head,5/2.head`.
fn jobs_on(cluster: &Cluster, node: usize) -> Option<String> {
    let live = cluster.model.jobs().filter(|job| !job.is_done());
    let shares = live.flat_map(|job| job.shares.iter().map(move |share| (job.id, share)));
    let jobs: Vec<String> = shares
        .filter(|(_, share)| share.node == node)
        .map(|(id, share)| format!("{}/{}", job::core_range(share), job::id(id)))
        .collect();
    (!jobs.is_empty()).then(|| format!("jobs = {}", jobs.join(",")))
}
