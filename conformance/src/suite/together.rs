//! The trial that has all sites in one run, with one pilot each, kept full of probes.

use std::time::Duration;

use coaster_engine::SiteStatus;

use super::driver::{Driver, Record, settings};
use super::load::Load;
use super::probe::{self, Probe};
use super::{Halt, Shape, Subject, Suite, Trial};

pub(crate) struct Together {
    pub(crate) probes: Vec<Probe>,
    /// While tasks still waited.
    pub(crate) sites: Vec<SiteStatus>,
    pub(crate) record: Record,
}

pub(crate) fn shape(subject: &Subject) -> Shape {
    subject.shape(1, Duration::from_mins(5))
}

pub(super) fn run(suite: &Suite) -> Trial<Together> {
    if suite.subjects.len() < 2 {
        return Err(Halt::DoesNotApply("there is one site"));
    }
    let sites = suite
        .subjects
        .iter()
        .map(|subject| Ok((subject, shape(subject), settings(subject, shape(subject), &[])?)));
    let mut run = Driver::start(suite, &sites.collect::<Trial<Vec<_>>>()?)?;
    run.expects_ends = true;
    let is_settled = |site: &SiteStatus| {
        site.slots.used > 0 || site.waiting.as_ref().is_some_and(|why| why.starts_with("stopped"))
    };
    let load = Load::on(suite.subjects.iter().map(|subject| subject.slots(shape(subject))).sum());
    load.keep_until(&mut run, suite.options.wait, |run| {
        !run.status.sites.is_empty() && run.status.sites.iter().all(is_settled)
    })?;
    let nodes = Vec::from_iter(suite.subjects.iter().map(|subject| shape(subject).nodes));
    load.await_nodes(&mut run, &nodes)?;
    // The last worker to come may have had no task yet when the first wave was counted.
    load.await_wave(&mut run)?;
    load.await_wave(&mut run)?;
    Ok(Together {
        probes: probe::read(&run.heard),
        sites: run.status.sites.clone(),
        record: run.end()?,
    })
}
