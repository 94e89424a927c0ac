//! `sinfo`. All sites are one partition, of the largest nodes that a pilot could bring.

use std::ffi::OsString;

use coaster_protocol::Size;

use super::columns::{Columns, Field};
use crate::slurm::failure::{Result, print};
use crate::slurm::job::CLUSTER;
use crate::slurm::service::{FOR_QUESTIONS, Service};
use crate::slurm::syntax::hosts;
use crate::slurm::syntax::options::Syntax;

const SYNTAX: Syntax = Syntax {
    tool: "sinfo",
    honoured: "format/o= Format/O= noheader/h partition/p= summarize/s",
    ignored: "all/a clusters|cluster/M= exact/e federation hide local long/l noconvert \
        responding/r sort/S= verbose/v",
    refused: "dead/d iterate/i= json? list-reasons/R Node/N nodes/n= reservation/T states/t= yaml?",
};

const DEFAULT: &str = "%9P %.5a %.10l %.6D %.6t %N";
const SUMMARY: &str = "%9P %.5a %.10l %.16F %N";

/// The fields that need no service.
const FIXED: &str = "PRalLpsf";

#[derive(Default)]
struct Partition {
    name: String,
    node: Size,
    /// That pilots may have.
    nodes: u32,
    /// Those that have a worker now.
    hosts: Vec<String>,
    busy_cores: u32,
}

impl Partition {
    fn state(&self) -> String {
        if self.busy_cores > 0 { "mix" } else { "idle" }.to_owned()
    }

    fn counts(used: u32, all: u32) -> String {
        format!("{used}/{}/0/{all}", all.saturating_sub(used))
    }
}

type Value = fn(&Partition) -> String;

#[rustfmt::skip]
static FIELDS: &[Field<Value>] = &[
    Field('P', "Partition", "PARTITION", |it| if it.name == CLUSTER { format!("{CLUSTER}*") } else { it.name.clone() }),
    Field('R', "PartitionName", "PARTITION", |it| it.name.clone()),
    Field('a', "Available", "AVAIL", |_| "up".to_owned()),
    Field('l', "Time", "TIMELIMIT", |_| "infinite".to_owned()),
    Field('L', "DefaultTime", "DEFAULTTIME", |_| "n/a".to_owned()),
    Field('p', "PriorityTier", "PRIO_TIER", |_| "1".to_owned()),
    Field('s', "Size", "JOB_SIZE", |_| "1-infinite".to_owned()),
    Field('f', "Features", "AVAIL_FEATURES", |_| "(null)".to_owned()),
    Field('t', "StateCompact", "STATE", Partition::state),
    Field('T', "StateLong", "STATE", |it| it.state().replace("mix", "mixed")),
    Field('D', "Nodes", "NODES", |it| it.nodes.to_string()),
    Field('N', "NodeList", "NODELIST", |it| if it.hosts.is_empty() { "n/a".to_owned() } else { hosts::compress(&it.hosts) }),
    Field('F', "NodeAIOT", "NODES(A/I/O/T)", |it| Partition::counts(it.busy_cores.div_ceil(it.node.cores.max(1)), it.nodes)),
    Field('C', "CPUsState", "CPUS(A/I/O/T)", |it| Partition::counts(it.busy_cores, it.nodes.saturating_mul(it.node.cores))),
    Field('c', "CPUs", "CPUS", |it| it.node.cores.to_string()),
    // Slurm too says 1 where it was not told.
    Field('m', "Memory", "MEMORY", |it| if it.node.memory == u64::MAX { 1 } else { it.node.memory >> 20 }.to_string()),
    Field('G', "Gres", "GRES", |it| if it.node.gpus == 0 { "(null)".to_owned() } else { format!("gpu:{}", it.node.gpus) }),
];

pub(super) async fn main(words: Vec<OsString>) -> Result<()> {
    let options = SYNTAX.parse(words)?;
    let columns =
        Columns::of(&options, FIELDS, if options.has("summarize") { SUMMARY } else { DEFAULT })?;
    let mut partition = Partition::default();
    if !columns.letters().all(|letter| FIXED.contains(letter)) {
        let ask = async |run: &mut coaster_service::api::Run, _| {
            Ok(Some((run.capacities().await?, run.workers().await?, run.status().await?.status)))
        };
        let (capacities, mut workers, status) = Service::find()?.ask(FOR_QUESTIONS, ask).await?;
        workers.retain(|worker| worker.left.is_none());
        let sizes = capacities.iter().map(|it| it.node).chain(workers.iter().map(|it| it.capacity));
        partition.node = sizes.max_by_key(|size| (size.gpus, size.cores)).unwrap_or_default();
        let nodes = capacities.iter().map(|it| {
            it.max_pilots.saturating_mul(it.max_nodes).min(it.facts.nodes.unwrap_or(u32::MAX))
        });
        partition.nodes = nodes.fold(0, u32::saturating_add).max(workers.len() as u32);
        partition.hosts = workers.into_iter().map(|worker| worker.node).collect();
        partition.hosts.sort();
        partition.hosts.dedup();
        partition.busy_cores = status.sites.iter().map(|site| site.slots.used).sum();
    }
    let mut text = if options.has("noheader") { String::new() } else { columns.heading() };
    // `sbatch` takes any name.
    let names = Some(options.list("partition")).filter(|names| !names.is_empty());
    for name in names.unwrap_or(vec![CLUSTER]) {
        name.clone_into(&mut partition.name);
        text += &columns.line(|value| value(&partition));
    }
    print(text)
}
