//! The machines' attributes, and the conditions that a job puts to them.

use super::description::Description;
use super::{extra, queue, submit};
use crate::cluster::{Cluster, HEAD};
use crate::dialect::{Answer, Call, Reply, unsupported};
use crate::model::{Node, Obstacle, Request};

fn attribute(cluster: &Cluster, node: &Node, name: &str) -> Option<String> {
    let (spec, extra) = (&node.spec, extra(cluster));
    if let Some((_, value)) =
        extra.attributes.iter().find(|(own, _)| own.eq_ignore_ascii_case(name))
    {
        return Some(value.as_str().map_or(value.to_string(), String::from));
    }
    Some(match name.to_lowercase().as_str() {
        "name" => format!("slot1@{}", spec.name),
        "machine" => spec.name.clone(),
        "slottype" => "Partitionable".into(),
        "state" => "Unclaimed".into(),
        "arch" => "X86_64".into(),
        "opsys" => "LINUX".into(),
        "totalslotcpus" => spec.cores.to_string(),
        "totalslotmemory" => spec.memory_mb.to_string(),
        "cpus" => (spec.cores - node.used_cores()).to_string(),
        "memory" => (spec.memory_mb - node.used_memory_mb()).to_string(),
        "filesystemdomain" | "uiddomain" => {
            if extra.shares_files {
                HEAD.into()
            } else {
                spec.name.clone()
            }
        }
        _ => return None,
    })
}

/// `condor_status`, which never shows the parts of a machine that jobs have.
pub(super) fn list(cluster: &Cluster, call: &Call) -> Answer {
    let (others, format) = queue::split_format(call)?;
    let selects_machines = ["SlotType =!= \"Dynamic\"", "PartitionableSlot"];
    match others {
        [] => {}
        [option, text] if option == "-constraint" && selects_machines.contains(&text.as_str()) => {}
        _ => return Err(unsupported(call, &others.join(" "))),
    }
    let nodes = cluster.model.nodes().iter().filter(|node| !node.lost);
    Ok(Reply::out(
        nodes
            .map(|node| format.row(None, |name| attribute(cluster, node, name)))
            .collect::<String>(),
    ))
}

pub(super) struct Condition {
    pub(super) text: String,
    /// The machines that meet it and all before it.
    pub(super) hosts: Vec<usize>,
}

/// For `NAME`, or for it compared with a constant.
fn holds(cluster: &Cluster, node: &Node, condition: &str) -> Option<bool> {
    let words = shlex::split(condition)?;
    let (name, operator, wanted) = match &words[..] {
        [name] => (name, "==", "true"),
        [name, operator, wanted] => (name, operator.as_str(), wanted.as_str()),
        _ => return None,
    };
    let name = Some(name.trim_start_matches("TARGET.")).filter(|it| !it.contains(['(', '=']))?;
    let is_equal = attribute(cluster, node, name).map(|value| value.eq_ignore_ascii_case(wanted));
    match operator {
        "==" | "=?=" => Some(is_equal == Some(true)),
        "!=" => Some(is_equal == Some(false)),
        "=!=" => Some(is_equal != Some(true)),
        _ => None,
    }
}

/// The user's conditions and those that `condor_submit` adds, or the one that cannot be read.
pub(super) fn conditions(
    cluster: &Cluster,
    description: &Description,
) -> Result<Vec<Condition>, String> {
    let (nodes, mut conditions) = (cluster.model.nodes(), Vec::new());
    let mut hosts = Vec::from_iter(0..nodes.len());
    let mut require = |text: &str, is_met: &dyn Fn(&Node) -> bool| {
        hosts.retain(|&host| is_met(&nodes[host]));
        conditions.push(Condition { text: text.into(), hosts: hosts.clone() });
    };
    for text in description.get("requirements").iter().flat_map(|text| text.split("&&")) {
        let text = text.trim_matches([' ', '(', ')']);
        holds(cluster, &nodes[0], text).ok_or(text)?;
        require(text, &|node| holds(cluster, node, text) == Some(true));
    }
    let wants = submit::wants(description).unwrap_or_default();
    require("TARGET.Memory >= RequestMemory", &|node| node.spec.memory_mb >= wants.memory_mb);
    require("TARGET.Cpus >= RequestCpus", &|node| node.spec.cores >= wants.cores);
    if wants.gpus > 0 {
        require("TARGET.GPUs >= RequestGPUs", &|node| node.spec.gpus >= wants.gpus);
    }
    if !description.transfers_files() {
        require("TARGET.FileSystemDomain == MY.FileSystemDomain", &|_| extra(cluster).shares_files);
    }
    Ok(conditions)
}

/// To the model, no hosts would mean any.
pub(super) fn mismatch(request: &Request) -> Option<Obstacle> {
    request.hosts.is_empty().then(|| Obstacle::Other("no match found".into()))
}
