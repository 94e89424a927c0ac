use coaster_engine::site::Staging;

use super::{Check, Finding, filesystem, of_pool};
use crate::suite::nodes::Sight;
use crate::suite::{Need, Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    needs: &[Need::Pool, Need::Facts],
    owns: &["`setup` failed", "no probe task succeeded"],
    ..of_pool(
        "environment",
        "`setup` ran, the directory is shared or not, clocks and limits are sane",
        judge,
    )
};

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let pool = suite.pool(subject)?;
    let (facts, slots) = (pool.facts()?, subject.capacity.node.slots);
    let (files, processes) = (2 * slots + 32, 2 * slots + 8);
    let lacks = |name, wanted| facts.iter().find(|sight| sight.text(name) != Some(wanted));
    let under =
        |name, least| facts.iter().find(|it| it.number(name).is_some_and(|n: u32| n < least));
    let skewed = pool.probes.iter().max_by(|a, b| a.lead.abs().total_cmp(&b.lead.abs()));
    let (lead, apart) = (skewed.map_or(0.0, |probe| probe.lead.abs()), lacks("shared", "yes"));
    let measured = format!(
        "directory {}shared, clocks within {:.0} s",
        if apart.is_some() { "not " } else { "" },
        lead.max(3.0)
    );
    let expected = format!(
        "setup ran; clocks within 60 s; {files} open files and {processes} processes allowed"
    );
    let finding = Finding::new(measured, expected).because(facts.iter().map(|sight| {
        let seen = ["setup", "shared", "open_files", "processes", "tmp"]
            .map(|name| format!("{name} {}", sight.text(name).unwrap_or("unknown")));
        format!("{}: {}", sight.node, seen.join(", "))
    }));
    Ok(if let Some(Sight { node, .. }) = lacks("setup", "ran") {
        finding.fail(format!("on {node}, what `setup` exports does not reach the tasks; remove any `exec` or `exit` from it"))
    } else if let Some(Sight { node, .. }) = under("open_files", files) {
        finding.fail(format!("on {node}, `ulimit -n` is too low for a full node; have it raised, or lower `tasks_per_node`"))
    } else if let Some(Sight { node, .. }) = under("processes", processes) {
        finding.fail(format!("on {node}, `ulimit -u` is too low for a full node; have it raised, or lower `tasks_per_node`"))
    } else if let Some(sight) = lacks("tmp", "yes") {
        let finding = finding.fail(format!(
            "$TMPDIR on {} cannot be written; export another in `setup`",
            sight.node
        ));
        filesystem::move_tmpdir(finding, subject, sight)
    } else if let Some(probe) = skewed.filter(|_| lead > 60.0) {
        finding.warn(format!(
            "the clock of {} is wrong, and so will be the times in results",
            probe.node
        ))
    } else if let Some(Sight { node, .. }) =
        apart.filter(|_| subject.site.staging() == Staging::Shared)
    {
        finding.warn(format!("{node} does not see this directory, so declared files are not found unless they are there already"))
    } else {
        finding
    })
}
