use std::collections::BTreeSet;

use coaster_engine::text::count;

use super::{Check, Finding, of_pool};
use crate::suite::nodes::Sight;
use crate::suite::observer::Job;
use crate::suite::pool::Pool;
use crate::suite::{Need, Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    needs: &[Need::Pool, Need::Facts],
    ..of_pool(
        "binding",
        "workers and tasks may run on the granted cores, and on no other pilot's",
        judge,
    )
};

pub(super) const SHARED_CORES: &str = "the partition gives each core to several jobs (OverSubscribe=FORCE); set `queue` to one that does not";

pub(super) fn queue_shares_cores(subject: &Subject, pool: &Pool) -> bool {
    let rule = |job: &Job| subject.about().setting(&format!("{}.OverSubscribe", job.partition));
    let mut rules = pool.jobs.iter().map(rule);
    rules.any(|rule| rule.starts_with("FORCE") && rule != "FORCE:1")
}

/// From a list such as `0-3,8`.
fn cpus(sight: &Sight, name: &str) -> BTreeSet<u32> {
    let ranges = sight.text(name).unwrap_or_default().split(',').filter_map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    });
    ranges.flatten().map(u32::from).collect()
}

fn is_bound(sight: &Sight) -> bool {
    cpus(sight, "task_cpus").len() < cpus(sight, "node_cpus").len()
}

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let (pool, site) = (suite.pool(subject)?, &subject.site);
    let facts = pool.facts()?;
    let allowed =
        |sight: &Sight| cpus(sight, "task_cpus").len().min(cpus(sight, "worker_cpus").len());
    // A test cluster declares more cores than its machine has.
    let due = |sight: &Sight| {
        let granted =
            pool.record.worker(sight.pilot, &sight.node).map_or(1, |it| it.capacity.cores);
        let granted =
            granted.min(subject.capacity.cores.filter(|_| site.oversubscribe).unwrap_or(granted));
        (granted as usize).min(cpus(sight, "node_cpus").len())
    };
    let pairs =
        facts.iter().enumerate().flat_map(|(at, a)| facts[..at].iter().map(move |b| (b, a)));
    let neighbours = Vec::from_iter(pairs.filter(|(a, b)| a.node == b.node));
    // A mask that all jobs have, with room for them all, crowds nobody.
    let is_crowded = |node: &str| {
        let bound = || facts.iter().filter(|sight| sight.node == node && is_bound(sight));
        BTreeSet::from_iter(bound().flat_map(|it| cpus(it, "task_cpus"))).len()
            < bound().map(due).sum()
    };
    let overlap = neighbours.iter().find(|(a, b)| {
        let do_meet = !cpus(a, "task_cpus").is_disjoint(&cpus(b, "task_cpus"));
        is_bound(a) && is_bound(b) && do_meet && is_crowded(&a.node)
    });
    let measured = format!(
        "{}; {}",
        match facts.iter().find(|sight| is_bound(sight)) {
            Some(sight) =>
                format!("bound to {} on {}", count(allowed(sight) as u64, "CPU"), sight.node),
            None => "free to use every CPU of a node".to_owned(),
        },
        if neighbours.is_empty() { "no two pilots met on a node" } else { "pilots shared a node" }
    );
    let finding =
        Finding::new(measured, "as many CPUs as were granted, and none of another pilot's")
            .because(facts.iter().map(|sight| {
                let [task, worker, node] = ["task_cpus", "worker_cpus", "node_cpus"]
                    .map(|name| sight.text(name).unwrap_or("unknown"));
                format!(
                    "{}, pilot {}: tasks on {task}, the worker on {worker}, of {node}",
                    sight.node, sight.pilot
                )
            }));
    Ok(if let Some(sight) = facts.iter().find(|sight| allowed(sight) < due(sight)) {
        let crowded = format!(
            "on {}, the tasks of {} share {}",
            sight.node,
            count(due(sight) as u64, "core"),
            count(allowed(sight) as u64, "CPU")
        );
        match sight.text("reachable_cpus") {
            _ if site.launcher.as_ref().is_some_and(|it| it.contains(' ')) => finding
                .fail(format!(
                    "{crowded}; turn the `launcher`'s binding off, or leave it to Coaster"
                ))
                .remove("launcher"),
            // Of part of a node, nothing tells which CPUs are the pilot's.
            Some(all)
                if subject.has_whole_nodes()
                    && cpus(sight, "reachable_cpus").len() >= due(sight) =>
            {
                let line = format!("taskset -pc {all} $BASHPID >/dev/null");
                finding
                    .fail(format!("{crowded}, although the whole node is the pilot's"))
                    .add_to_setup(site, line)
            }
            _ => finding
                .fail(format!("{crowded}; ask the site why, or pay for no more"))
                .set("cores_per_node", allowed(sight).max(1) as u32),
        }
    } else if let Some((a, b)) = overlap {
        let advice = format!(
            "on {}, pilots {} and {} are bound to the same CPUs; take whole nodes",
            a.node, a.pilot, b.pilot
        );
        finding.fail(advice).set("exclusive", true)
    } else if queue_shares_cores(subject, pool) {
        finding.warn(SHARED_CORES)
    } else {
        finding
    })
}
