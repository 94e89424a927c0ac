//! The resources that `-l` can ask for.

use std::time::Duration;

use super::request::unable;
use super::{Extra, extra};
use crate::cluster::{Cluster, Submission};
use crate::dialect::Reply;
use crate::model::PerSlot;

/// Name, shortcut and type.
const COMPLEX: [[&str; 3]; 13] = [
    ["arch", "a", "STRING"],
    ["exclusive", "excl", "BOOL"],
    ["gpu", "gpu", "INT"],
    ["h_cpu", "h_cpu", "TIME"],
    ["h_data", "h_data", "MEMORY"],
    ["h_rss", "h_rss", "MEMORY"],
    ["h_rt", "h_rt", "TIME"],
    ["h_stack", "h_stack", "MEMORY"],
    ["h_vmem", "h_vmem", "MEMORY"],
    ["mem_free", "mf", "MEMORY"],
    ["s_rt", "s_rt", "TIME"],
    ["s_vmem", "s_vmem", "MEMORY"],
    ["virtual_free", "vf", "MEMORY"],
];

pub(super) fn is_memory(name: &str) -> bool {
    COMPLEX.iter().any(|[known, _, kind]| *known == name && *kind == "MEMORY")
}

fn is_consumable(site: &Extra, name: &str) -> bool {
    site.consumables.iter().any(|consumable| consumable == name)
}

fn defined(cluster: &Cluster) -> impl Iterator<Item = [&'static str; 3]> {
    let has_gpu = cluster.profile.nodes.gpus > 0 || is_consumable(&extra(cluster), "gpu");
    COMPLEX.into_iter().filter(move |[name, ..]| has_gpu || *name != "gpu")
}

/// `qconf -sc`
pub(super) fn table(cluster: &Cluster) -> String {
    let site = extra(cluster);
    let rows = defined(cluster).map(|[name, shortcut, kind]| {
        let (relation, default, urgency) = match kind {
            "STRING" => ("==", "NONE", 0),
            "BOOL" => ("EXCL", "0", 1000),
            "TIME" => ("<=", "0:0:0", 0),
            _ => ("<=", "0", 0),
        };
        let consumable = match name {
            _ if name == "exclusive" || is_consumable(&site, name) => "YES",
            "gpu" => "JOB",
            _ => "NO",
        };
        let kind = if name == "gpu" && site.rsmap { "RSMAP" } else { kind };
        format!("{name:19} {shortcut:10} {kind:9} {relation:7} YES         {consumable:10} {default:8} {urgency}\n")
    });
    format!(
        "#name               shortcut   type      relop   requestable consumable default  urgency \n\
         #{}\n{}# >#< starts a comment but comments are not saved across edits --------\n",
        "-".repeat(88),
        rows.collect::<String>()
    )
}

/// A node's `complex_values`.
pub(super) fn capacities(cluster: &Cluster) -> String {
    let nodes = &cluster.profile.nodes;
    let mut values = vec![format!("slots={}", nodes.cores), "exclusive=true".into()];
    let memory = extra(cluster).consumables.into_iter().filter(|name| is_memory(name));
    values.extend(memory.map(|name| format!("{name}={}M", nodes.memory_mb)));
    values.extend((nodes.gpus > 0).then(|| format!("gpu={}", nodes.gpus)));
    values.join(",")
}

/// What a job's `-l` list comes to.
#[derive(Default)]
pub(super) struct Wishes {
    pub(super) walltime: Option<Duration>,
    pub(super) exclusive: bool,
    pub(super) per_slot: PerSlot,
    pub(super) gpus_per_node: u32,
    /// A load value that was asked for, which `-w e` and `-w v` do not see.
    pub(super) load_value: Option<&'static str>,
    /// What a host offers of a resource, if that is too little for a single slot.
    pub(super) shortfall: Option<String>,
}

pub(super) fn wishes(cluster: &Cluster, submission: &Submission) -> Result<Wishes, Reply> {
    let (site, nodes, mut wishes) = (extra(cluster), &cluster.profile.nodes, Wishes::default());
    for item in submission.attr("l").into_iter().flat_map(|list| list.split(',')) {
        let (name, value) = item.split_once('=').unwrap_or((item, "true"));
        let [name, _, kind] = defined(cluster)
            .find(|entry| entry[..2].contains(&name))
            .ok_or_else(|| unable(1, &format!("unknown resource \"{name}\"")))?;
        let wrong = |what| unable(1, &format!("attribute \"{name}\" is not a {what} value"));
        let is_consumed = is_consumable(&site, name);
        match name {
            "h_rt" => wishes.walltime = Some(time(value).ok_or_else(|| wrong("time"))?),
            "exclusive" => wishes.exclusive = value != "false",
            "gpu" => {
                // A fraction for each slot is allowed, and is not imitated.
                let gpus = value.parse().map_err(|_| wrong("whole"))?;
                *if is_consumed { &mut wishes.per_slot.gpus } else { &mut wishes.gpus_per_node } =
                    gpus;
                if gpus > nodes.gpus {
                    wishes.shortfall = Some(format!("hc:gpu={}.000000", nodes.gpus));
                }
            }
            _ if kind == "MEMORY" && (is_consumed || name.ends_with("_free")) => {
                let size = megabytes(value).ok_or_else(|| wrong("memory"))?;
                if is_consumed {
                    wishes.per_slot.memory_mb = wishes.per_slot.memory_mb.max(size);
                } else {
                    wishes.load_value = Some(name);
                }
                if size > nodes.memory_mb {
                    let source = if is_consumed { "hc" } else { "hl" };
                    let gigabytes = nodes.memory_mb as f64 / 1024.0;
                    wishes.shortfall = Some(format!("{source}:{name}={gigabytes:.3}G"));
                }
            }
            _ => {}
        }
    }
    Ok(wishes)
}

/// Capitals are powers of 1024, and small letters of 1000.
fn megabytes(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = &text[digits.len()..];
    let power =
        ["", "K", "M", "G", "T"].iter().position(|known| known.eq_ignore_ascii_case(unit))?;
    let base: f64 = if unit == unit.to_uppercase() { 1024.0 } else { 1000.0 };
    Some((digits.parse::<f64>().ok()? * base.powi(power as i32) / 1_048_576.0).ceil() as u64)
}

/// Seconds, or all three of `H:M:S`.
fn time(text: &str) -> Option<Duration> {
    let fields = text.split(':').map(|field| {
        if field.is_empty() { Some(0) } else { field.parse::<u32>().ok().map(u64::from) }
    });
    match fields.collect::<Option<Vec<_>>>()?[..] {
        [seconds] => Some(Duration::from_secs(seconds)),
        [hours, minutes, seconds] => {
            Some(Duration::from_secs(hours * 3600 + minutes * 60 + seconds))
        }
        _ => None,
    }
}
