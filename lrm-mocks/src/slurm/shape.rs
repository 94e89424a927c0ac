//! The CPUs, memory and GPUs that `sbatch`'s options come to.

use super::sbatch::{NO_SUCH_NODES, error, invalid, refuse};
use super::{count, extra, text};
use crate::cluster::Cluster;
use crate::dialect::{Call, Reply};
use crate::getopt::Options;
use crate::model::{Chunk, PerSlot, Shape};

/// How many of a node's CPUs each of the job's takes: a whole core's, if it shuns threads.
pub(super) fn stride(cluster: &Cluster, options: &Options) -> u32 {
    let is = |name, value: &str| options.get(name).is_some_and(|given| given == value);
    if is("hint", "nomultithread") || is("threads-per-core", "1") {
        extra(cluster).threads()
    } else {
        1
    }
}

/// Also leaves in `options` the number of tasks that the request implies, and the default memory.
pub(super) fn shape(
    cluster: &Cluster,
    call: &Call,
    options: &mut Options,
    is_exclusive: bool,
    warnings: &mut String,
) -> Result<Shape, Reply> {
    let [nodes, tasks, per_node, cpus, least] =
        ["nodes", "ntasks", "ntasks-per-node", "cpus-per-task", "mincpus"]
            .map(|name| count(call, options, name));
    let (mut nodes, mut tasks, per_node, cpus) = (nodes?, tasks?, per_node?, cpus?.unwrap_or(1));
    if let Some((wanted, tasks)) = nodes.zip(tasks).filter(|(nodes, tasks)| nodes > tasks) {
        *warnings += &format!(
            "sbatch: warning: can't run {tasks} processes on {wanted} nodes, setting nnodes to {tasks}\n"
        );
        nodes = Some(tasks);
    }
    if let Some(per_node) = per_node {
        let width = *nodes.get_or_insert(tasks.map_or(1, |tasks| tasks.div_ceil(per_node)));
        let most = width.saturating_mul(per_node);
        if *tasks.get_or_insert(most) > most {
            return Err(refuse(options, "", NO_SUCH_NODES));
        }
    }
    options.extend(tasks.map(|tasks| ("ntasks".into(), tasks.to_string())));
    let width = nodes.unwrap_or(1);
    let tasks_on_node = tasks.unwrap_or(1).div_ceil(width);
    let (site, stride) = (extra(cluster), stride(cluster, options));
    // Cores are never shared, so a job gets all their threads.
    let asked = tasks_on_node.saturating_mul(cpus).max(least?.unwrap_or(1));
    let cores =
        asked.saturating_mul(stride).checked_next_multiple_of(site.threads()).unwrap_or(u32::MAX);
    match (
        options.contains_key("mem"),
        options.contains_key("mem-per-cpu"),
        site.def_mem_per_cpu_mb,
    ) {
        (true, true, _) => {
            let words =
                "sbatch: fatal: --mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.";
            return Err(Reply::fail(1, words));
        }
        (false, false, Some(default)) => {
            drop(options.insert("mem-per-cpu".into(), default.to_string()))
        }
        _ => {}
    }
    let size = |name| {
        options.get(name).map(|text| text::parse_megabytes(text).ok_or_else(|| invalid(name)))
    };
    let node = &cluster.profile.nodes;
    let per_cpu = size("mem-per-cpu").transpose()?.unwrap_or(0);
    let for_cpus = |cpus: u32| per_cpu.saturating_mul(cpus.min(node.cores).into());
    let on_node = match size("mem").transpose()? {
        Some(0) => Some(node.memory_mb),
        None if is_exclusive => Some(for_cpus(cluster.model.nodes()[0].spec.cores / stride)),
        memory => memory,
    };
    let gpus = gpus(options, width, tasks_on_node).filter(|&gpus| gpus == 0 || node.gpus > 0);
    let gpus = gpus.ok_or_else(|| error(1, "Invalid generic resource (gres) specification"))?;
    Ok(match tasks {
        Some(count) if per_node.is_none_or(|each| width.saturating_mul(each) != count) => {
            let each = Chunk {
                count,
                cores: cpus.saturating_mul(stride),
                memory_mb: on_node.unwrap_or(0),
                gpus,
            };
            let per_slot = PerSlot { memory_mb: on_node.map_or(for_cpus(cpus), |_| 0), gpus: 0 };
            Shape::Slots { each, per_slot, nodes, round_robin: per_node.is_some() }
        }
        _ => Shape::Chunks {
            chunks: vec![Chunk {
                count: width,
                cores,
                memory_mb: on_node.unwrap_or(for_cpus(cores / stride)),
                gpus,
            }],
            scatter: true,
        },
    })
}

/// GPUs on each node.
fn gpus(options: &Options, nodes: u32, tasks_on_node: u32) -> Option<u32> {
    let number = |text: &str| text.rsplit(':').next()?.parse::<u32>().ok();
    let given = |name| options.get(name).map_or(Some(0), |text| number(text));
    let gres = match options.get("gres").map(String::as_str) {
        None | Some("none") => 0,
        Some(gres) if gres.split(':').next() == Some("gpu") => number(gres).unwrap_or(1),
        Some(_) => return None,
    };
    let per_task = given("gpus-per-task")?.saturating_mul(tasks_on_node);
    Some(gres.max(given("gpus-per-node")?).max(given("gpus")?.div_ceil(nodes)).max(per_task))
}
