//! What a `-l` list is granted. Torque accepts much that it then ignores.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{extra, is_pro};
use crate::cluster::Cluster;
use crate::dialect::Reply;
use crate::model::{Chunk, Obstacle, PerSlot, Request, Shape};

pub(super) type Resources = BTreeMap<String, String>;

const COMMON: &str = "walltime cput nodes ncpus select mem pmem vmem pvmem file";
const TORQUE_ONLY: &str = "size procs mppwidth mppnppn mppdepth gpus naccesspolicy feature";

pub(super) const INFEASIBLE: &str = "Job exceeds queue resource limits MSG=cannot locate feasible \
    nodes (nodes file is empty, all systems are busy, or no nodes have the requested feature)";

/// A refusal by the server: each of the two has its own exit code and words.
pub(super) fn refuse(cluster: &Cluster, pro: (i32, &str), torque: (i32, &str)) -> Reply {
    match is_pro(cluster) {
        true => Reply::fail(pro.0, format!("qsub: {}", pro.1)),
        false => Reply::fail(torque.0, format!("qsub: submit error ({})", torque.1)),
    }
}

fn illegal(cluster: &Cluster, name: &str) -> Reply {
    let words = "Illegal attribute or resource value";
    let (pro, torque) =
        (format!("{words} Resource_List.{name}"), format!("{words} for Resource_List.{name}"));
    refuse(cluster, (166, &pro), (168, &torque))
}

fn megabytes(size: &str) -> Option<u64> {
    let size = size.to_lowercase();
    let (digits, unit) =
        size.split_at(size.find(|c: char| !c.is_ascii_digit()).unwrap_or(size.len()));
    let power =
        ["", "k", "m", "g", "t"].iter().position(|known| *known == unit.trim_end_matches('b'))?;
    Some(digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))?.div_ceil(1 << 20))
}

fn walltime(text: &str, has_days: bool) -> Option<Duration> {
    let fields: Vec<u32> =
        text.rsplit(':').map(|field| field.parse().ok()).collect::<Option<_>>()?;
    let seconds =
        fields.iter().zip([1, 60, 3600, 86400]).map(|(&field, unit)| u64::from(field) * unit);
    (fields.len() <= 3 + usize::from(has_days)).then(|| Duration::from_secs(seconds.sum()))
}

/// The request, and for PBS Pro each chunk's MPI ranks and threads.
pub(super) fn request(
    cluster: &Cluster,
    queue: &str,
    list: &Resources,
) -> Result<(Request, Vec<[u32; 2]>), Reply> {
    let own = if is_pro(cluster) { "place" } else { TORQUE_ONLY };
    let is_known =
        |name: &&String| COMMON.split(' ').chain(own.split(' ')).any(|known| known == *name);
    if let Some(name) = list.keys().rev().find(|name| !is_known(name)) {
        let pro = format!("Unknown resource Resource_List.{name}");
        return Err(refuse(
            cluster,
            (187, &pro),
            (189, &format!("Unknown resource type  Resource_List.{name}")),
        ));
    }
    let time = list
        .get("walltime")
        .map(|text| walltime(text, !is_pro(cluster)).ok_or_else(|| illegal(cluster, "walltime")));
    let memory = list.get("mem").map(|text| megabytes(text).ok_or_else(|| illegal(cluster, "mem")));
    let (time, memory) = (time.transpose()?, memory.transpose()?);
    let mut request = Request::new(queue, Shape::nodes(1, 1));
    request.walltime = time;
    let ranks = match is_pro(cluster) {
        true => pro(cluster, list, memory, &mut request)?,
        false => torque(cluster, list, &mut request).map(|()| Vec::new())?,
    };
    Ok((request, ranks))
}

fn pro(
    cluster: &Cluster,
    list: &Resources,
    memory: Option<u64>,
    request: &mut Request,
) -> Result<Vec<[u32; 2]>, Reply> {
    let fail = |code, words: &str| Reply::fail(code, format!("qsub: {words}"));
    let get = |name: &str| list.get(name).map(String::as_str);
    let place: Vec<&str> = get("place").map(|place| place.split(':').collect()).unwrap_or_default();
    if !place.iter().all(|word| {
        ["free", "pack", "scatter", "vscatter", "shared", "excl", "exclhost"].contains(word)
    }) {
        return Err(illegal(cluster, "place"));
    }
    if get("select").or(get("place")).is_some() {
        if get("nodes").is_some() {
            return Err(fail(6, "Cannot be used with select or place: nodes"));
        } else if let Some(name) = ["mem", "ncpus"].into_iter().find(|name| get(name).is_some()) {
            return Err(fail(
                5,
                &format!(
                    "\"-lresource=\" cannot be used with \"select\" or \"place\", resource is: {name}"
                ),
            ));
        }
    }
    let is_old = get("nodes").is_some();
    let job_wide = format!("ncpus={}", get("ncpus").unwrap_or("1"));
    let bad = || {
        if is_old {
            fail(241, "node(s) specification error")
        } else {
            fail(166, "Illegal attribute or resource value")
        }
    };
    let (mut chunks, mut ranks) = (Vec::new(), Vec::new());
    for text in get("nodes").or(get("select")).unwrap_or(&job_wide).split('+') {
        let mut chunk = Chunk { count: 1, cores: 1, ..Chunk::default() };
        let (mut processes, mut threads) = (1, None);
        for part in text.split(':') {
            let (name, value) = part.split_once('=').unwrap_or((part, ""));
            let number = || value.parse::<u32>().map_err(|_| bad());
            match (name, is_old) {
                _ if let Ok(count) = name.parse() => chunk.count = count,
                ("ppn", true) => {
                    chunk.cores = number()?;
                    processes = chunk.cores;
                    threads = Some(chunk.cores);
                }
                ("gpus", true) => return Err(bad()),
                ("ncpus", false) => chunk.cores = number()?,
                ("mpiprocs", false) => processes = number()?.max(1),
                ("ompthreads", false) => threads = Some(number()?),
                ("mem", false) => chunk.memory_mb = megabytes(value).ok_or_else(bad)?,
                ("ngpus", false) if cluster.profile.nodes.gpus > 0 => chunk.gpus = number()?,
                _ => return Err(fail(187, &format!("Unknown resource: {name}"))),
            }
        }
        if chunk.count == 0 || chunk.cores == 0 {
            return Err(bad());
        }
        chunk.memory_mb += memory.unwrap_or(0) / u64::from(chunk.count);
        let most = cluster.profile.nodes.count.saturating_mul(cluster.profile.nodes.cores);
        ranks.extend(std::iter::repeat_n(
            [processes, threads.unwrap_or(chunk.cores)],
            chunk.count.min(most) as usize,
        ));
        chunks.push(chunk);
    }
    request.shape = Shape::Chunks {
        chunks,
        scatter: is_old || place.iter().any(|word| word.ends_with("scatter")),
    };
    request.exclusive = place.iter().any(|word| word.starts_with("excl"));
    Ok(ranks)
}

fn torque(cluster: &Cluster, list: &Resources, request: &mut Request) -> Result<(), Reply> {
    let site = extra(&cluster.profile);
    let fail = |code, words| refuse(cluster, (code, words), (code, words));
    let number = |name| {
        list.get(name)
            .map(|text: &String| text.parse::<u32>().map_err(|_| illegal(cluster, name)))
            .transpose()
    };
    let per_node = cluster.profile.nodes.cores;
    if list.contains_key("nodes") && (list.contains_key("size") || list.contains_key("ncpus")) {
        return Err(Reply::fail(4, "qsub: Jobs may not mix -l nodes with -l size or -l ncpus"));
    }
    if list.contains_key("procs") {
        request.blocked =
            Some(Obstacle::Other("Not Running - PBS Error: Unknown node-attribute ".into()));
    }
    if let Some(width) = number("size")?.or(number("mppwidth")?).filter(|_| site.cray) {
        let each = number("mppnppn")?.unwrap_or(per_node).max(1);
        request.shape = Shape::nodes(width.div_ceil(each), each);
    } else if let Some(nodes) = list.get("nodes") {
        let mut chunks = Vec::new();
        for text in nodes.split('+') {
            let mut chunk = Chunk { count: 1, cores: 1, ..Chunk::default() };
            for part in text.split(':') {
                let (name, value) = part.split_once('=').unwrap_or(("count", part));
                match (name, value.parse()) {
                    ("count" | "ppn", Ok(0)) => {
                        return Err(fail(27, "Command syntax invalid MSG=Invalid Syntax"));
                    }
                    ("count", Ok(count)) => chunk.count = count,
                    ("ppn", Ok(cores)) => chunk.cores = cores,
                    ("gpus", Ok(gpus)) => chunk.gpus = gpus,
                    _ => return Err(fail(190, INFEASIBLE)),
                }
            }
            chunks.push(chunk);
        }
        request.shape = match chunks[..] {
            [each] if site.nodes_are_cores && !nodes.contains("ppn") => {
                Shape::Slots { each, per_slot: PerSlot::default(), nodes: None, round_robin: false }
            }
            _ => Shape::Chunks { chunks, scatter: true },
        };
    }
    Ok(())
}
