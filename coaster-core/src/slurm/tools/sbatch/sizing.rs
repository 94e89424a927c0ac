//! From what a job asks for to what its task does.

use coaster_engine::task::Requirements;
use coaster_engine::units;

use super::refused;
use crate::slurm::failure::{Failure, Result, tell};
use crate::slurm::job::{Memory, Shape};
use crate::slurm::syntax::options::Options;
use crate::slurm::syntax::values::{Gpus, mebibytes, node_range};

/// Of the counts of nodes that would do, so many are tried.
const COUNTS_TRIED: usize = 1024;

fn memory(options: &Options) -> Result<Option<Memory>> {
    let [node, cpu, gpu] =
        ["mem", "mem-per-cpu", "mem-per-gpu"].map(|name| options.parsed(name, mebibytes));
    let mut given = [node?.map(Memory::Node), cpu?.map(Memory::Cpu), gpu?.map(Memory::Gpu)]
        .into_iter()
        .flatten();
    match (given.next(), given.next()) {
        (memory, None) => Ok(memory),
        _ => Err(Failure::bare(
            "sbatch: fatal: --mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.",
        )),
    }
}

/// The ways in which the job could be laid out, with the fewest nodes first.
pub(super) fn shapes(options: &Options) -> Result<Vec<Shape>> {
    let (gpus, memory, range) = (Gpus::of(options)?, memory(options)?, node_range(options)?);
    let (per_node, per_gpu) = (options.count("ntasks-per-node")?, options.count("ntasks-per-gpu")?);
    let (cpus_per_gpu, least_cpus) = (options.count("cpus-per-gpu")?, options.count("mincpus")?);
    let cpus_per_task = options.count("cpus-per-task")?.unwrap_or(1);
    let named =
        options.count("ntasks")?.or(gpus.total.checked_div(gpus.per_task).filter(|&it| it > 0));
    let (mut least, mut most) = range.unwrap_or((1, named.unwrap_or(gpus.total).max(1)));
    if let Some(tasks) = named {
        if tasks < least {
            tell(format_args!(
                "sbatch: warning: can't run {tasks} processes on {least} nodes, setting nnodes to {tasks}"
            ));
        }
        least = least.min(tasks).max(per_node.map_or(1, |each| tasks.div_ceil(each)));
        most = most.min(tasks);
    }
    let gpus = match per_gpu.zip(named) {
        Some((each, tasks)) if gpus.on_node(1, 1) == 0 => {
            Gpus { total: tasks.div_ceil(each), ..gpus }
        }
        _ => gpus,
    };
    // All of a node's memory can be had only with the node. `--exclusive=user` keeps out others
    // than its own jobs, as a pilot does.
    let is_exclusive =
        matches!(memory, Some(Memory::Node(0))) || options.get("exclusive") == Some("");
    let shape = |nodes: Option<u32>| {
        let count = nodes.unwrap_or(1);
        let by_gpus = per_gpu.map(|each| each.saturating_mul(gpus.on_node(count, 0).max(1)));
        let tasks = named.or(per_node.or(by_gpus).map(|each| each.saturating_mul(count)));
        let node_gpus = gpus.on_node(count, tasks.unwrap_or(count).div_ceil(count));
        let least_cpus =
            least_cpus.max(cpus_per_gpu.map(|each| each.saturating_mul(node_gpus))).unwrap_or(0);
        Shape { nodes, tasks, cpus_per_task, least_cpus, is_exclusive, memory, gpus }
    };
    let asks_of_nodes = is_exclusive
        || gpus.on_node(1, 1) > 0
        || matches!(memory, Some(Memory::Node(_)))
        || range.is_some()
        || per_node.or(least_cpus).is_some();
    match asks_of_nodes {
        _ if least > most => Err(refused("Requested node configuration is not available")),
        false if most > 1 => Ok(vec![shape(Some(1)), shape(None)]),
        _ => Ok((least..=most).take(COUNTS_TRIED).map(Some).map(shape).collect()),
    }
}

/// On one node it is a plain task. Otherwise it is an MPI task, of a rank for each node or task.
pub(super) fn requirements(shape: &Shape) -> Requirements {
    let tasks = shape.nodes.map_or(1, |nodes| shape.task_count().div_ceil(nodes));
    let (cores, gpus) = (shape.cpus_for(tasks), shape.gpus.on_node(shape.node_count(), tasks));
    let nodes = shape.nodes.filter(|&nodes| nodes > 1 || shape.is_exclusive);
    Requirements {
        cores: Some(cores),
        memory: shape
            .memory_for(cores, gpus)
            .filter(|&it| it > 0)
            .map(|it| it.saturating_mul(1 << 20)),
        gpus: (gpus > 0).then_some(units::Gpus::Whole(gpus)),
        ranks: if shape.nodes.is_some() { nodes } else { shape.tasks },
        nodes,
        ..Requirements::default()
    }
}
