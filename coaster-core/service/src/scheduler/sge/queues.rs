//! What Grid Engine offers: its queues, their parallel environments, and what jobs consume there.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use coaster_engine::site::{Memory, Site};
use coaster_engine::units::{Bytes, clock_time};

use super::{tag, whole_document};
use crate::scheduler::common::launchers::SSH;
use crate::scheduler::common::{Asking, Pending, Queue, Replies, node_facts};

/// A finding: which of [`MEMORY`] the site uses.
pub(super) const MEMORY_RESOURCE: &str = "memory resource";

// Findings, where a site counts these otherwise than most.
pub(super) const MEMORY_PER_JOB: &str = "memory per job";
pub(super) const GPUS_PER_SLOT: &str = "GPUs per slot";

/// The names under which sites share memory out.
const MEMORY: [&str; 5] = ["h_vmem", "m_mem_free", "mem_free", "virtual_free", "h_rss"];

pub(super) fn list(site: &Site, replies: &Replies) -> Asking<Vec<Queue>> {
    let mut hosts = BTreeMap::<&str, Vec<_>>::new();
    for Instance { queue, slots, .. } in instances(replies)? {
        hosts.entry(queue).or_default().push((1, slots, None));
    }
    let mut queues = Vec::new();
    for (name, hosts) in hosts {
        let mut queue = Queue {
            name: name.to_owned(),
            is_open: true,
            facts: node_facts(hosts),
            ..Queue::default()
        };
        if site.queue.is_none() || queue.is_used_by(site) {
            let settings = settings(&replies.to(&["qconf", "-sq", name])?.stdout);
            let words =
                |key| settings.get(key).into_iter().flat_map(|value| value.split([' ', ',']));
            let time = |text: &str| clock_time(text).or(text.parse().ok().map(Duration::from_secs));
            queue.facts.limits.time.most =
                ["h_rt", "s_rt"].into_iter().filter_map(|key| time(words(key).next()?)).min();
            // Hosts may have lists of their own, as in `NONE,[node1=smp mpi]`.
            let pes =
                words("pe_list").filter_map(|word| word.trim_end_matches(']').rsplit('=').next());
            for pe in pes.filter(|&pe| !pe.is_empty() && pe != "NONE") {
                if !queue.pes.iter().any(|known| known == pe) {
                    queue.pes.push(pe.to_owned());
                }
            }
        }
        queues.push(queue);
    }
    // There is no default queue. The roomiest is the best guess at where a pilot will go.
    let suited = queues
        .iter_mut()
        .rev()
        .filter(|queue| site.pe.as_ref().is_none_or(|pe| queue.pes.contains(pe)));
    let room = |queue: &&mut Queue| {
        let slots =
            u64::from(queue.facts.cores.unwrap_or(0)) * u64::from(queue.facts.nodes.unwrap_or(0));
        (!queue.pes.is_empty(), slots, queue.facts.limits.time.most.unwrap_or(Duration::MAX))
    };
    if let Some(roomiest) = suited.max_by_key(room) {
        roomiest.is_default = true;
    }
    Ok(queues)
}

/// Chooses the parallel environment, and what follows from its rules.
pub(super) fn choose_pe(site: &mut Site, queue: &mut Queue, replies: &Replies) -> Asking<()> {
    let is_one_node = site.max_nodes.get() == 1;
    let asked = site.cores_per_node.map(NonZeroU32::get);
    queue.facts.is_one_node_only = is_one_node;
    if site.pe.is_none() && is_one_node && asked == Some(1) {
        return Ok(());
    }
    let cores = asked.or(queue.facts.cores);
    let mut best: Option<((bool, u8), _, _, _)> = None;
    for name in site.pe.as_ref().map_or(&queue.pes[..], std::slice::from_ref) {
        let pe = settings(&replies.to(&["qconf", "-sp", name])?.stdout);
        let rule = pe.get("allocation_rule").map_or("", String::as_str);
        let per_host = rule.parse::<NonZeroU32>().ok();
        let fit = match (rule, per_host) {
            ("$pe_slots", _) if is_one_node => 4,
            (_, Some(per_host)) if Some(per_host.get()) == cores => 3,
            ("$fill_up", _) => 2,
            ("$round_robin", _) => 1,
            _ if site.pe.is_some() || (per_host.is_some() && asked.is_none()) => 0,
            _ => continue,
        };
        let has_qrsh =
            pe.get("control_slaves").is_none_or(|value| value.eq_ignore_ascii_case("true"));
        let rank = (has_qrsh || fit == 4 || (fit == 3 && is_one_node), fit);
        if best.as_ref().is_none_or(|(other, ..)| rank > *other) {
            best = Some((rank, name.clone(), per_host, has_qrsh));
        }
    }
    match best {
        Some(((_, fit), name, per_host, has_qrsh)) => {
            queue.facts.is_one_node_only = fit == 4;
            site.pe = Some(name);
            queue.facts.cores = per_host.map(NonZeroU32::get).or(queue.facts.cores);
            site.launcher = site.launcher.take().or((!has_qrsh).then(|| SSH.name.to_owned()));
        }
        None if is_one_node && asked.is_none() => {
            queue.facts.cores = queue.facts.cores.and(Some(1))
        }
        None => {
            return Err(Pending::Failed(
                "no parallel environment gives a job such nodes, so set `pe`, or set cores_per_node = 1 and max_nodes = 1".to_owned(),
            ));
        }
    }
    Ok(())
}

/// Finds out how the site counts memory and GPUs.
pub(super) fn read_consumables(
    site: &mut Site,
    queue: &mut Queue,
    replies: &Replies,
) -> Asking<()> {
    // A row is a name, a shortcut, a type, a relation, requestable, consumable and a default.
    let table = replies.optional(&["qconf", "-sc"])?.lines();
    let rows = table.map(|row| row.split_whitespace().collect::<Vec<_>>());
    let rows: Vec<_> = rows.filter(|row| row.len() >= 7 && row[5] != "NO").collect();
    let consumable = |name: &str| rows.iter().find(|row| row[0] == name);
    if let (Some(row), Some(gpus @ 1..)) = (consumable("gpu"), site.gpus_per_node)
        && row[5] == "YES"
    {
        site.findings.insert(GPUS_PER_SLOT, String::new());
        // A slot cannot have part of a named device.
        if row[2] == "RSMAP" && site.cores_per_node.is_none() {
            queue.facts.limits.cores_per_node = Some(gpus);
        }
    }
    let Some(row) = MEMORY.into_iter().find_map(consumable) else { return Ok(()) };
    let bytes = |size: &str| size.parse().ok().map(|Bytes(bytes)| bytes).filter(|&bytes| bytes > 0);
    site.findings.insert(MEMORY_RESOURCE, row[0].to_owned());
    if row[5] != "YES" {
        site.findings.insert(MEMORY_PER_JOB, String::new());
    }
    let each = if row[5] == "YES" { Memory::PerCore } else { Memory::PerNode };
    queue.facts.default_memory = bytes(row[6]).map(each);
    let instances = instances(replies)?;
    if let Some(Instance { host, .. }) = instances.iter().find(|one| one.queue == queue.name) {
        let host = settings(replies.optional(&["qconf", "-se", host])?);
        let mut values = host.get("complex_values").into_iter().flat_map(|list| list.split(','));
        queue.facts.memory =
            values.find_map(|pair| bytes(pair.trim().strip_prefix(row[0])?.strip_prefix('=')?));
    }
    Ok(())
}

/// One queue on one host.
struct Instance<'a> {
    queue: &'a str,
    host: &'a str,
    slots: u32,
    used: u32,
    is_open: bool,
}

/// This shows the slots on each host with its overrides applied; `qhost` shows hardware.
fn instances(replies: &Replies) -> Asking<Vec<Instance<'_>>> {
    let rows = whole_document(replies, &["qstat", "-f", "-xml"])?.split("<Queue-List>").skip(1);
    let instances = rows.filter_map(|row| {
        let row = row.split("<job_list").next()?;
        let (queue, host) = tag(row, "name")?.split_once('@')?;
        let number = |name| tag(row, name)?.parse().ok();
        let (slots, used) = (number("slots_total")?, number("slots_used").unwrap_or(0));
        Some(Instance { queue, host, slots, used, is_open: tag(row, "state").is_none() })
    });
    Ok(instances.collect())
}

pub(super) fn free_cores(site: &Site, replies: &Replies) -> Asking<Option<u32>> {
    let instances = instances(replies)?;
    // A host's queues usually share its slots.
    let mut used = BTreeMap::<&str, u32>::new();
    instances.iter().for_each(|one| *used.entry(one.host).or_default() += one.used);
    let is_ours = |one: &&Instance| {
        let queue = Queue { name: one.queue.to_owned(), is_default: true, ..Queue::default() };
        one.is_open && queue.is_used_by(site)
    };
    Ok(instances.iter().filter(is_ours).map(|one| one.slots.saturating_sub(used[one.host])).max())
}

/// What `qconf` prints: a name and its value on each line, continued after a backslash.
fn settings(text: &str) -> BTreeMap<String, String> {
    let joined = text.replace("\\\n", " ");
    let pairs = joined.lines().filter_map(|line| line.split_once(' '));
    pairs.map(|(name, value)| (name.to_owned(), value.trim().to_owned())).collect()
}
