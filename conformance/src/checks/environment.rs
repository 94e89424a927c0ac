use coaster_engine::site::Staging;

use super::{Check, Finding, of_pool};
use crate::suite::{Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    owns: &["`setup` failed", "no probe task succeeded"],
    ..of_pool(
        "environment",
        "`setup` ran, the directory is shared or not, clocks and limits are sane",
        judge,
    )
};

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let pool = suite.pool(subject)?;
    let values = |name: &str| pool.facts.get(name).into_iter().flatten();
    let is = |name, value| values(name).next().is_some() && values(name).all(|seen| seen == value);
    let least =
        |name| values(name).filter_map(|limit| limit.parse::<u32>().ok()).min().unwrap_or(u32::MAX);
    let lead = pool.probes.iter().map(|probe| probe.lead.abs()).fold(0.0, f64::max);
    let slots = subject.capacity.node.slots;
    let measured = format!(
        "directory {}shared, clocks within {:.0} s",
        if is("shared", "yes") { "" } else { "not " },
        lead.max(3.0)
    );
    let expected = format!(
        "setup ran; clocks within 60 s; {} open files and {} processes allowed",
        2 * slots + 32,
        2 * slots + 8
    );
    let finding = Finding::new(measured, expected).because(
        pool.facts
            .iter()
            .filter(|fact| fact.0 != "peer")
            .map(|(name, seen)| format!("{name}: {}", Vec::from_iter(seen.clone()).join(", "))),
    );
    Ok(match () {
        () if !is("setup", "ran") => finding.fail("what `setup` exports does not reach the tasks; remove any `exec` or `exit` from it"),
        () if least("open_files") < 2 * slots + 32 => finding.fail("`ulimit -n` is too low for a full node; have it raised, or lower `tasks_per_node`"),
        () if least("processes") < 2 * slots + 8 => finding.fail("`ulimit -u` is too low for a full node; have it raised, or lower `tasks_per_node`"),
        () if !is("tmp", "yes") => finding.fail("$TMPDIR on the nodes cannot be written; export another in `setup`"),
        () if lead > 60.0 => finding.warn("the nodes' clocks are wrong, and so will be the times in results"),
        () if !is("shared", "yes") && subject.site.staging() == Staging::Shared => finding.warn("the nodes do not see this directory, so declared files are not found unless they are there already"),
        () => finding,
    })
}
