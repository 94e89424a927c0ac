use std::collections::BTreeMap;

use super::{Check, Finding, binding, of_pool};
use crate::suite::pool::Pool;
use crate::suite::probe::{Probe, peak};
use crate::suite::{Subject, Suite, Trial};

pub(super) const CHECK: Check =
    of_pool("packing", "tasks at once on each physical node equal the grant, across pilots", judge);

/// Each node's probes, and the cores that all pilots were granted there.
pub(crate) fn nodes<'a>(
    pool: &'a Pool,
    subject: &Subject,
) -> BTreeMap<&'a str, (Vec<&'a Probe>, u32)> {
    let mut nodes = BTreeMap::<&str, (Vec<&Probe>, u32)>::new();
    for (pilot, cores) in pool.grants(subject) {
        let mut own = BTreeMap::<&str, Vec<&Probe>>::new();
        pool.probes
            .iter()
            .filter(|probe| probe.pilot == pilot)
            .for_each(|probe| own.entry(&probe.node).or_default().push(probe));
        // A scheduler may spread a job's cores unevenly, and lists only their sum.
        let (adds_up, even) = (
            own.values().map(|probes| peak(probes.clone())).sum::<u32>() == cores,
            cores / own.len() as u32,
        );
        for (node, probes) in own {
            let (all, granted) = nodes.entry(node).or_default();
            *granted += if adds_up { peak(probes.clone()) } else { even };
            all.extend(probes);
        }
    }
    nodes
}

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let pool = suite.pool(subject)?;
    let (site, nodes) = (&subject.site, nodes(pool, subject));
    let physical = subject.capacity.facts.most_cores.unwrap_or(u32::MAX);
    let mut counts: Vec<_> = nodes
        .into_iter()
        .map(|(node, (probes, granted))| (node, peak(probes), granted.min(physical)))
        .collect();
    counts.sort_by_key(|&(_, most, granted)| {
        (most <= granted, std::cmp::Reverse(most.abs_diff(granted)))
    });
    let (node, most, granted) = counts[0];
    let finding = Finding::new(
        format!("{most} at once on {node}, which granted {granted}"),
        format!("{granted} at once"),
    )
    .figure("tasks_a_node", f64::from(most))
    .because(
        counts
            .iter()
            .map(|(node, most, granted)| format!("{node}: {most} at once, {granted} granted")),
    );
    Ok(match () {
        () if most == granted => finding,
        () if most > granted && site.oversubscribe => finding.fail("`oversubscribe` lets each pilot run `tasks_per_node` tasks whatever it was granted, and pilots share nodes").remove("oversubscribe"),
        () if most > granted && site.exclusive => finding.fail("pilots share nodes, although `exclusive` takes each for a whole one").remove("exclusive"),
        () if most > granted && binding::queue_shares_cores(subject, pool) => finding.fail(binding::SHARED_CORES),
        () if most > granted => finding.fail("pilots get fewer cores than `cores_per_node` says; lower it, or ask for them in `submit`"),
        () if site.max_tasks.is_some() => finding.fail("`max_tasks` leaves granted cores idle").remove("max_tasks"),
        () if site.tasks_per_node.is_some() => finding.warn("`tasks_per_node` leaves granted cores idle, which is right only if tasks need the room"),
        () => finding.fail("the scheduler grants more than the workers use; set `cores_per_node` to that"),
    })
}
