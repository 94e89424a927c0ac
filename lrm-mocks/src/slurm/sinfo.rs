//! `sinfo`: one row for each group of nodes that the format cannot tell apart.

use super::{extra, passes, query, table_top, text};
use crate::cluster::Cluster;
use crate::dialect::{Answer, Call, Reply};
use crate::model::{Node, Queue};

const OPTIONS: &str =
    "a:all e:exact h:noheader N:Node local noconvert o:format= p:partition= s:summarize";

const HEADINGS: &str = "P:PARTITION R:PARTITION a:AVAIL l:TIMELIMIT L:DEFAULTTIME s:JOB_SIZE \
    h:OVERSUBSCRIBE D:NODES F:NODES(A/I/O/T) N:NODELIST n:HOSTNAMES c:CPUS C:CPUS(A/I/O/T) m:MEMORY \
    z:S:C:T X:SOCKETS Y:CORES Z:THREADS f:AVAIL_FEATURES G:GRES t:STATE T:STATE B:MAX_CPUS_PER_NODE";

/// The nodes of one partition, or of several that print alike.
struct Row<'a> {
    key: String,
    queue: &'a Queue,
    nodes: Vec<usize>,
}

pub(super) fn call(cluster: &Cluster, call: &Call) -> Answer {
    let (options, _) =
        query(cluster, call, OPTIONS, "SINFO_FORMAT:format SINFO_PARTITION:partition")?;
    let by_node = options.contains_key("Node");
    let format = match options.get("format") {
        Some(format) => format,
        None if by_node => "%10N %.6D %.9P %6t",
        None if options.contains_key("summarize") => "%9P %.5a %.10l %.16F %N",
        None => "%9P %.5a %.10l %.6D %.6t %N",
    };
    let invalid = |letter| {
        Reply::fail(1, format!("sinfo: error: Invalid node format specification: {letter}"))
    };
    let heading = text::row(format, |letter| text::heading(HEADINGS, letter)).map_err(invalid)?;
    let mut rows: Vec<Row> = Vec::new();
    let queues = cluster.model.queues().iter();
    for queue in queues.filter(|queue| passes(&options, "partition", &[&queue.name])) {
        for node in 0..cluster.model.nodes().len() {
            let summed = |letter| "DFNC".contains(letter).then(String::new);
            let key = text::row(format, |letter| {
                summed(letter).or_else(|| field(cluster, queue, &[node], letter))
            });
            let key = key.map_err(invalid)?;
            match rows.iter_mut().filter(|_| !by_node).find(|row| row.key == key) {
                Some(row) if row.nodes.contains(&node) => {}
                Some(row) => row.nodes.push(node),
                None => rows.push(Row { key, queue, nodes: vec![node] }),
            }
        }
    }
    if by_node {
        rows.sort_by_key(|row| row.nodes[0]);
    }
    let mut table = table_top(&options, heading);
    for Row { queue, nodes, .. } in rows {
        table +=
            &text::row(format, |letter| field(cluster, queue, &nodes, letter)).map_err(invalid)?;
    }
    Ok(Reply::out(table))
}

pub(super) fn allocated(node: &Node) -> u32 {
    if node.reserved { node.spec.cores } else { node.used_cores() }
}

/// The short and the long name.
pub(super) fn state(node: &Node) -> [&'static str; 2] {
    match allocated(node) {
        _ if node.lost => ["down", "down"],
        0 => ["idle", "idle"],
        used if used < node.spec.cores => ["mix", "mixed"],
        _ => ["alloc", "allocated"],
    }
}

pub(super) fn field(
    cluster: &Cluster,
    queue: &Queue,
    group: &[usize],
    letter: char,
) -> Option<String> {
    let node = &cluster.model.nodes()[group[0]];
    // Cores that are kept for the system are counted, and look idle.
    let (spec, cpus) = (&node.spec, cluster.profile.nodes.cores);
    let threads = || extra(cluster).threads();
    let tally = |size: u32, used: fn(&Node) -> u32| {
        let up = group.iter().map(|&node| &cluster.model.nodes()[node]).filter(|node| !node.lost);
        let (used, usable) = (up.clone().map(used).sum::<u32>(), up.count() as u32 * size);
        let total = group.len() as u32 * size;
        format!("{used}/{}/{}/{total}", usable - used, total - usable)
    };
    Some(match letter {
        'P' if queue.name == cluster.default_queue() => format!("{}*", queue.name),
        'P' | 'R' => queue.name.clone(),
        'a' if queue.closed => "drain".into(),
        'a' => if queue.stopped { "down" } else { "up" }.into(),
        'l' => queue.max_time.map_or("infinite".into(), text::short_time),
        'L' => queue.default_time.map_or("n/a".into(), text::short_time),
        's' => match (
            queue.min_nodes.or(cluster.model.policy().min_nodes).unwrap_or(1),
            queue.max_nodes,
        ) {
            (least, None) => format!("{least}-infinite"),
            (least, Some(most)) if least == most => most.to_string(),
            (least, Some(most)) => format!("{least}-{most}"),
        },
        'h' => if queue.exclusive { "EXCLUSIVE" } else { "NO" }.into(),
        'D' => group.len().to_string(),
        'F' => tally(1, |node| allocated(node).min(1)),
        'C' => tally(cpus, allocated),
        'N' | 'n' => text::host_list(&cluster.profile.nodes.prefix, group.iter().copied()),
        'B' => "UNLIMITED".into(),
        'c' => cpus.to_string(),
        'X' => "1".into(),
        'Y' => (cpus / threads()).to_string(),
        'Z' => threads().to_string(),
        'z' => format!("1:{}:{}", cpus / threads(), threads()),
        'm' => spec.memory_mb.to_string(),
        'G' if spec.gpus > 0 => format!("gpu:{}", spec.gpus),
        'G' | 'f' => "(null)".into(),
        't' => state(node)[0].into(),
        'T' => state(node)[1].into(),
        _ => return None,
    })
}
