use std::time::Duration;

use super::{Check, Finding, of_pool};
use crate::suite::driver::{Driver, cost, settings};
use crate::suite::load::Load;
use crate::suite::probe::{self, peak};
use crate::suite::{Cost, Halt, Shape, Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    uses_pool: false,
    own_cost: |suite, subject| {
        if suite.subjects.len() > 1 { cost(shape(subject)) } else { Cost::default() }
    },
    ..of_pool(
        "multi-site",
        "every site gets work at once, and no task waits while a slot is free",
        judge,
    )
};

/// One run has all sites in it, and each is judged by its own part.
pub(crate) type Parts = Vec<(String, Trial<Finding>)>;

fn shape(subject: &Subject) -> Shape {
    subject.shape(1, Duration::from_mins(5))
}

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let parts = suite.together.get_or_init(|| run_together(suite)).as_ref().map_err(Halt::clone)?;
    parts
        .iter()
        .find(|(name, _)| *name == subject.site.name)
        .map_or(Err(Halt::DoesNotApply("it took no part")), |(_, finding)| finding.clone())
}

fn run_together(suite: &Suite) -> Trial<Parts> {
    if suite.subjects.len() < 2 {
        return Err(Halt::DoesNotApply("there is one site"));
    }
    let sites = suite
        .subjects
        .iter()
        .map(|subject| Ok((subject, shape(subject), settings(subject, shape(subject), &[])?)));
    let mut run = Driver::start(suite, &sites.collect::<Trial<Vec<_>>>()?)?;
    run.expects_ends = true;
    let slots_of = |subject: &Subject| shape(subject).nodes * subject.offer.node.slots;
    let slots = suite.subjects.iter().map(slots_of).sum();
    let is_stopped =
        |waiting: &Option<String>| waiting.as_ref().is_some_and(|why| why.starts_with("stopped"));
    let load = Load::on(slots);
    load.keep_until(&mut run, suite.wait, |run| {
        !run.status.sites.is_empty()
            && run.status.sites.iter().all(|site| site.slots.used > 0 || is_stopped(&site.waiting))
    })?;
    let nodes = Vec::from_iter(suite.subjects.iter().map(|subject| shape(subject).nodes));
    load.await_nodes(&mut run, &nodes)?;
    // The last worker to come may have had no task yet when the first wave was counted.
    load.await_wave(&mut run)?;
    load.await_wave(&mut run)?;
    let (probes, status, record) = (probe::read(&run.heard), run.status.clone(), run.end()?);
    let start = record.pilots.iter().map(|pilot| pilot.ordered).min().unwrap_or_default();
    let part = |(subject, status): (&Subject, &coaster_engine::SiteStatus)| {
        let (name, slots) = (&subject.site.name, slots_of(subject));
        let ordered = record
            .pilots
            .iter()
            .filter(|pilot| pilot.site == *name)
            .map(|pilot| pilot.ordered.since(start).as_secs_f64())
            .reduce(f64::min);
        let most = peak(probes.iter().filter(|probe| probe.site == *name));
        let when = ordered.map_or("never ordered".to_owned(), |time| {
            format!("ordered {time:.1} s after the first site")
        });
        let finding = Finding::new(
            format!("{most} of {slots} slots used; {when}"),
            "all slots used; ordered within 10 s",
        )
        .because(status.waiting.clone());
        let finding = match () {
            () if most == 0 && status.pilots.queued > 0 && status.pilots.ended == 0 => {
                Err(suite.busy(subject))
            }
            () if most < slots && subject.site.max_tasks.is_some() => Ok(finding
                .fail("`max_tasks` keeps slots free while tasks wait")
                .remove("max_tasks")),
            () if most < slots => Ok(finding.fail(
                "the site takes less work than it should; see the evidence, and its other checks",
            )),
            () if ordered > Some(10.0) => {
                Ok(finding.warn("its scheduler or its login is slow to answer"))
            }
            () => Ok(finding),
        };
        (name.clone(), finding)
    };
    Ok(suite.subjects.iter().zip(&status.sites).map(part).collect())
}
