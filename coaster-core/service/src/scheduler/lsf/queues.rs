//! LSF's queues, their limits and their hosts.

use std::collections::HashMap;
use std::time::Duration;

use coaster_engine::site::{Bounds, Memory, Site};
use coaster_engine::units::Bytes;

use super::once;
use crate::scheduler::common::{Asking, Queue, Replies, node_facts};

/// A finding: `rusage` counts for each slot, and not for each host.
pub(super) const RESERVES_PER_SLOT: &str = "reserves per slot";

/// Only what is free can be reserved, and a host's system uses the rest.
const RESERVABLE_PERCENT: u64 = 90;

pub(super) fn list(site: &Site, replies: &Replies) -> Asking<Vec<Queue>> {
    let listing = format!("\n{}", replies.stdout(&once(&["bqueues", "-l"]))?);
    let mut queues = Vec::new();
    for block in listing.split("\nQUEUE: ").skip(1) {
        let mut queue = Queue {
            name: block.lines().next().unwrap_or_default().trim().to_owned(),
            is_default: ["is the default queue", "of the default queues"]
                .iter()
                .any(|it| block.contains(it)),
            is_open: block.contains("Open:Active"),
            ..Queue::default()
        };
        // Each takes a further call.
        if queue.is_used_by(site) {
            let hosts = block.lines().find_map(|line| line.strip_prefix("HOSTS:"));
            queue.facts = node_facts(nodes(hosts.unwrap_or_default(), replies)?);
        }
        read_limits(block, &mut queue);
        queues.push(queue);
    }
    Ok(queues)
}

fn read_limits(block: &str, Queue { facts, .. }: &mut Queue) {
    let (defaults, most) = match block.split_once("DEFAULT LIMITS:") {
        Some((_, both)) => both.split_once("MAXIMUM LIMITS:").unwrap_or((both, "")),
        None => ("", block),
    };
    let size = |part| Some(limit(part, "MEMLIMIT")?.concat().parse::<Bytes>().ok()?.0);
    let minutes = limit(most, "RUNLIMIT").and_then(|[minutes, _]| minutes.parse::<f64>().ok());
    facts.limits.time.most = minutes.and_then(|it| Duration::try_from_secs_f64(it * 60.0).ok());
    facts.limits.memory_per_node = size(most);
    facts.default_memory = size(defaults).map(Memory::PerNode);
    // The most; the least and the most; or those with the default between them.
    let mut lines =
        most.lines().skip_while(|line| !["TASKLIMIT", "PROCLIMIT"].contains(&line.trim()));
    let counts = lines.nth(1).unwrap_or_default().split_whitespace();
    let counts = Vec::from_iter(counts.filter_map(|count| count.parse().ok()));
    facts.limits.cores = match counts[..] {
        [least, .., most] => Bounds { least: Some(least), most: Some(most) },
        _ => Bounds::at_most(counts.first().copied()),
    };
}

/// A number and its unit. Several names may share a line, with their values on the next.
fn limit<'a>(text: &'a str, name: &str) -> Option<[&'a str; 2]> {
    let place = |line: &str| line.split_whitespace().position(|word| word == name);
    let mut lines = text.lines().skip_while(|line| place(line).is_none());
    let place = place(lines.next()?)?;
    let words = Vec::from_iter(lines.next()?.split_whitespace());
    let mut values = words.windows(2).filter(|pair| pair[0].parse::<f64>().is_ok());
    values.nth(place).map(|pair| [pair[0], pair[1]])
}

/// Of the hosts that a queue names, such as `all` or `group/ host+2`.
fn nodes(names: &str, replies: &Replies) -> Asking<Vec<(u32, u32, Option<u64>)>> {
    let names = names.split_whitespace().filter_map(|name| name.split(['/', '+']).next());
    let mut names = Vec::from_iter(names.filter(|name| !name.starts_with('~')));
    if names.iter().any(|name| ["all", "others"].contains(name)) {
        names.clear();
    }
    let slots = replies.optional(&once(&[&["bhosts", "-w", "-X"], &names[..]].concat()))?;
    let memories: HashMap<&str, u64> = column(replies.optional(&["lshosts", "-w"])?, "maxmem")
        .filter_map(|(host, size)| Some((host, size.parse::<Bytes>().ok()?.0)))
        .collect();
    let nodes = column(slots, "MAX").filter_map(|(host, slots)| {
        let mebibytes = memories.get(host).map(|bytes| (bytes >> 20) * RESERVABLE_PERCENT / 100);
        Some((1, slots.parse().ok()?, mebibytes.map(|it| it << 20)))
    });
    Ok(nodes.collect())
}

/// Each host of a table, with one of its cells.
fn column<'a>(table: &'a str, name: &str) -> impl Iterator<Item = (&'a str, &'a str)> {
    let mut rows = table.lines().skip_while(|row| !row.starts_with("HOST_NAME"));
    let place = rows.next().and_then(|header| header.split_whitespace().position(|it| it == name));
    rows.filter_map(move |row| {
        row.split_whitespace().next().zip(row.split_whitespace().nth(place?))
    })
}

pub(super) fn settle(site: &mut Site, replies: &Replies) -> Asking<()> {
    site.findings.clear();
    let is_per_slot = replies.optional(&once(&["bparams", "-a"]))?.lines().any(|line| {
        line.split_once('=').is_some_and(|(name, value)| {
            ["RESOURCE_RESERVE_PER_TASK", "RESOURCE_RESERVE_PER_SLOT"].contains(&name.trim())
                && value.trim().eq_ignore_ascii_case("y")
        })
    });
    site.findings.extend(is_per_slot.then(|| (RESERVES_PER_SLOT, String::new())));
    Ok(())
}
