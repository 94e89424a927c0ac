//! What Slurm allows a job: by its partition, its QOS and the user's association.

use std::collections::HashMap;
use std::time::Duration;

use coaster_engine::site::{Bounds, Limits, Memory, Site, lower};
use coaster_engine::units::{Bytes, clock_time};

use super::{defaults, on};
use crate::scheduler::common::{Asking, Directives, Queue, Replies, node_facts};

type Fields<'a> = HashMap<&'a str, &'a str>;

/// `sinfo` marks the default partition.
pub(super) fn named(name: &str) -> Queue {
    let is_default = name.ends_with('*');
    Queue { name: name.trim_end_matches('*').to_owned(), is_default, ..Queue::default() }
}

pub(super) fn partitions(site: &Site, replies: &Replies) -> Asking<Vec<Queue>> {
    let cluster = defaults::clusters(site).into_iter().next();
    let command = ["sinfo", "-h", "-e", "-o", "%P|%a|%l|%L|%D|%c|%m|%s|%h"];
    let table = replies.stdout(&on(cluster.as_deref(), &command))?;
    let rows = table.lines().map(|row| row.trim().split('|').collect::<Vec<_>>());
    let mut rows: Vec<_> = rows.filter(|row| row.len() >= 8).collect();
    rows.sort_by_key(|row| row[0]);
    let number = |field: &str| field.trim_end_matches('+').parse::<u32>().ok();
    let queues = rows.chunk_by(|a, b| a[0] == b[0]).map(|kinds| {
        let mut facts = node_facts(kinds.iter().filter_map(|row| {
            // Slurm reports 1 MB where it was never told the memory.
            let memory = number(row[6]).filter(|&megabytes| megabytes > 1);
            Some((number(row[4])?, number(row[5])?, memory.map(|m| u64::from(m) << 20)))
        }));
        let row = &kinds[0];
        let (least, most) = row[7].split_once('-').unwrap_or((row[7], row[7]));
        facts.limits = facts.limits.and(Limits {
            time: Bounds::at_most(time_limit(row[2])),
            nodes: Bounds { least: number(least).filter(|&nodes| nodes > 1), most: number(most) },
            ..Limits::default()
        });
        Queue { is_open: row[1] == "up", facts, ..named(row[0]) }
    });
    Ok(queues.collect())
}

/// Adds what `sinfo` does not show.
pub(super) fn complete(site: &Site, queue: &mut Queue, replies: &Replies) -> Asking<()> {
    let cluster = defaults::clusters(site).into_iter().next();
    let show = |command| replies.optional(&on(cluster.as_deref(), command));
    let command = ["scontrol", "-o", "show", "partition", &queue.name];
    let partition = show(&command)?.split_whitespace();
    let partition: Fields = partition.filter_map(|pair| pair.split_once('=')).collect();
    let config =
        show(&["scontrol", "show", "config"])?.lines().filter_map(|line| line.split_once('='));
    let config: Fields = config.map(|(name, value)| (name.trim(), value.trim())).collect();

    // A partition's own setting hides both of the cluster's.
    let memory = |kind: &str| {
        [&partition, &config].into_iter().find_map(|fields| {
            let bytes = |unit| {
                let megabytes: u32 = fields.get(&*format!("{kind}MemPer{unit}"))?.parse().ok()?;
                (megabytes > 0).then_some(u64::from(megabytes) << 20)
            };
            bytes("CPU").map(Memory::PerCore).or(bytes("Node").map(Memory::PerNode))
        })
    };
    let facts = &mut queue.facts;
    facts.default_memory = memory("Def");
    facts.limits.cores_per_node =
        partition.get("MaxCPUsPerNode").and_then(|most| most.parse().ok());
    match memory("Max") {
        Some(Memory::PerCore(bytes)) => facts.limits.memory_per_core = Some(bytes),
        Some(Memory::PerNode(bytes)) => facts.limits.memory_per_node = Some(bytes),
        None => {}
    }
    let is_enforced = |list: &&str| list.contains("limits") || list.contains("safe");
    if config.get("AccountingStorageEnforce").is_some_and(is_enforced) {
        let cluster = config.get("ClusterName").copied().unwrap_or_default();
        let layers = layers(site, &queue.name, partition.get("QoS").copied(), cluster, replies)?;
        queue.facts.limits = queue.facts.limits.and(accounting_limits(&layers));
    }
    Ok(())
}

/// The records that limit the site's jobs. Of each limit, the first that has one counts.
fn layers<'a>(
    site: &Site,
    partition: &str,
    partitions_qos: Option<&str>,
    cluster: &str,
    replies: &'a Replies,
) -> Asking<Vec<Fields<'a>>> {
    let records = |what: &[&str], fields: &'static str| -> Asking<Vec<Fields<'a>>> {
        let format = format!("format={fields}");
        let table = replies.optional(&[&["sacctmgr", "-nP", "show"], what, &[&format]].concat())?;
        Ok(table.lines().map(|row| fields.split(',').zip(row.split('|')).collect()).collect())
    };
    let has = |record: &Fields, field, wanted: &str| {
        record.get(field).is_some_and(|value| value.eq_ignore_ascii_case(wanted))
    };
    let user = replies.user()?;
    let account = match &site.account {
        Some(account) => account.as_str(),
        None => {
            let users = records(&["user", user], "DefaultAccount")?;
            users.first().and_then(|user| user.get("DefaultAccount").copied()).unwrap_or_default()
        }
    };
    let mut associations = records(
        &["assoc", &format!("user={user}"), &format!("cluster={cluster}")],
        "Account,Partition,QOS,DefaultQOS,MaxWall,MaxTRES,MaxTRESPerNode,GrpTRES",
    )?;
    associations.retain(|record| {
        has(record, "Account", account)
            && (has(record, "Partition", partition) || has(record, "Partition", ""))
    });
    let association = associations.into_iter().min_by_key(|record| has(record, "Partition", ""));
    let field = |name| association.as_ref()?.get(name).copied().filter(|value| !value.is_empty());
    let given = Directives::of(site).value("qos", "q");
    let only = field("QOS").filter(|list| !list.contains(','));
    let jobs_qos = given.as_deref().or(field("DefaultQOS")).or(only).unwrap_or("normal");
    let all = records(
        &["qos"],
        "Name,Flags,MaxWall,MaxTRES,MaxTRESPerNode,GrpTRES,MaxTRESPU,MaxTRESPA,MinTRES",
    )?;
    let qos = |name: &str| all.iter().find(|record| has(record, "Name", name)).cloned();
    let mut layers = [partitions_qos.and_then(qos), qos(jobs_qos), association.clone()];
    let flags = layers[1].as_ref().and_then(|record| record.get("Flags"));
    if flags.is_some_and(|flags| flags.contains("OverPartQOS")) {
        layers.swap(0, 1);
    }
    Ok(layers.into_iter().flatten().collect())
}

fn accounting_limits(layers: &[Fields]) -> Limits {
    // A field is a list such as `cpu=4,mem=16G`.
    let first = |field: &str, resource: &str| {
        let mut entries =
            layers.iter().filter_map(|layer| layer.get(field)).flat_map(|list| list.split(','));
        entries.find_map(|entry| entry.strip_prefix(resource)?.strip_prefix('='))
    };
    let count =
        |field, resource| first(field, resource)?.parse().ok().filter(|&count: &u32| count > 0);
    let whole_job = ["MaxTRES", "MaxTRESPU", "MaxTRESPA", "GrpTRES"];
    let bounds = |resource| Bounds {
        least: count("MinTRES", resource),
        most: whole_job.iter().filter_map(|field| count(field, resource)).min(),
    };
    let memory = |field| first(field, "mem")?.parse().ok().map(|Bytes(bytes)| bytes);
    Limits {
        time: Bounds::at_most(layers.iter().find_map(|layer| time_limit(layer.get("MaxWall")?))),
        nodes: bounds("node"),
        cores: bounds("cpu"),
        cores_per_node: count("MaxTRESPerNode", "cpu"),
        memory_per_core: None,
        memory_per_node: whole_job.into_iter().map(memory).fold(memory("MaxTRESPerNode"), lower),
    }
}

/// `[D-][H:]M:S`, or `infinite`.
fn time_limit(text: &str) -> Option<Duration> {
    clock_time(text).or_else(|| clock_time(&format!("0:{text}")))
}
