use super::{Check, Finding, gathered, of_pool};
use crate::suite::nodes::Batch;
use crate::suite::pool::HELLOS;
use crate::suite::{FEWEST_SAMPLES, Halt, Need, Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    needs: &[Need::Pool, Need::Hellos, Need::Direct],
    is_timed: true,
    ..of_pool(
        "throughput",
        "1,000 hello-worlds through pilots, beside a small sample submitted directly",
        judge,
    )
};

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let Batch { done, seconds, .. } = gathered(suite.pool(subject)?.hellos)?;
    let direct = match suite.direct(subject) {
        Err(Halt::DoesNotApply(_)) => None,
        direct => Some(direct?),
    };
    let direct = direct.filter(|direct| direct.jobs as usize >= FEWEST_SAMPLES);
    let (ours, theirs) =
        (f64::from(done) / seconds, direct.map(|direct| f64::from(direct.jobs) / direct.seconds));
    let beside = theirs.map(|rate| format!("; {rate:.1} as plain jobs")).unwrap_or_default();
    let finding = Finding::new(
        format!("{ours:.0} tasks a second{beside}"),
        format!("all {HELLOS} within 20 s, and faster than plain jobs"),
    )
    .figure("tasks_a_second", ours)
    .because([format!("{done} hello-worlds took {seconds:.1} s on pilots that were running")])
    .because(direct.map(|direct| {
        format!("{} plain jobs took {:.1} s from the first submission", direct.jobs, direct.seconds)
    }));
    Ok(match () {
        () if done < HELLOS && subject.site.max_tasks.is_some() => finding.fail("`max_tasks` allows too few tasks at once").remove("max_tasks"),
        () if done < HELLOS => finding.fail("tasks start slowly on the nodes; look for a slow file system on PATH, or for what `env` and `setup` add to each start"),
        () if Some(ours) < theirs => finding.warn("plain jobs are as fast here"),
        () => finding,
    })
}
