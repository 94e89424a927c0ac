use super::{Check, Finding, of_pool};
use crate::suite::{Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    is_timed: true,
    ..of_pool("fill", "the share of granted core time that ran tasks", judge)
};

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let (pool, site) = (suite.pool(subject)?, &subject.site);
    let ((from, to), cores) = (pool.window, pool.grants(subject).values().sum::<u32>());
    let busy = pool
        .probes
        .iter()
        .map(|probe| (probe.end.min(to) - probe.start.max(from)).max(0.0))
        .sum::<f64>()
        / (to - from);
    let share = (busy / f64::from(cores)).min(1.0);
    let finding =
        Finding::new(format!("{:.0}% of {cores} cores", 100.0 * share), "80% at least").because([
            format!("over {:.1} s in which tasks waited, {busy:.1} ran on average", to - from),
        ]);
    Ok(match site.max_tasks.filter(|cap| cap.get() < cores) {
        _ if share >= 0.8 => finding,
        Some(cap) => finding
            .fail(format!(
                "`max_tasks` holds the site to {cap} tasks, while it pays for {cores} cores"
            ))
            .remove("max_tasks"),
        None if site.tasks_per_node.is_some() => {
            finding.warn("`tasks_per_node` leaves granted cores idle")
        }
        None if share >= 0.4 => finding.warn("slots are refilled slowly; see `throughput`"),
        None => finding.fail("slots stand idle while tasks wait; see `throughput` and `callback`"),
    })
}
