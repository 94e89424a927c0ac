use super::{Check, Finding, of_pool};
use crate::suite::probe::peak;
use crate::suite::together::{Together, shape};
use crate::suite::{Halt, Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    needs: &[],
    own_runs: |suite, subject| {
        Vec::from_iter((suite.subjects.len() > 1).then(|| (shape(subject), 5)))
    },
    ..of_pool(
        "multi-site",
        "every site gets work at once, and no task waits while a slot is free",
        judge,
    )
};

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let Together { probes, sites, record } = suite.together()?;
    let (name, slots) = (&subject.site.name, subject.slots(shape(subject)));
    let status = sites.iter().find(|site| site.name == *name);
    let status = status.ok_or(Halt::DoesNotApply("it took no part"))?;
    let most = peak(probes.iter().filter(|probe| probe.site == *name));
    if most == 0 && status.pilots.queued > 0 && status.pilots.ended == 0 {
        return Err(suite.busy(subject, status.waiting.clone()));
    }
    let start = record.pilots.iter().map(|pilot| pilot.ordered).min().unwrap_or_default();
    let own = record.pilots.iter().filter(|pilot| pilot.site == *name);
    let ordered = own.map(|pilot| pilot.ordered.since(start).as_secs_f64()).reduce(f64::min);
    let when = ordered.map_or("never ordered".to_owned(), |time| {
        format!("ordered {time:.1} s after the first site")
    });
    let measured = format!("{most} of {slots} slots used; {when}");
    let finding = Finding::new(measured, "all slots used; ordered within 10 s")
        .because(status.waiting.clone());
    Ok(match () {
        () if most < slots && subject.site.max_tasks.is_some() => {
            finding.fail("`max_tasks` keeps slots free while tasks wait").remove("max_tasks")
        }
        () if most < slots => finding.fail(
            "the site takes less work than it should; see the evidence, and its other checks",
        ),
        () if ordered > Some(10.0) => finding.warn("its scheduler or its login is slow to answer"),
        () => finding,
    })
}
