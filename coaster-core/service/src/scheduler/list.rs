//! The list of schedulers, and the ways to find one in it.

use coaster_engine::site::SchedulerKind;

use super::common::Scheduler;
use super::common::launchers::{Launcher, SSH};
use super::{cobalt, condor, custom, gram, lsf, pbs, sge, slurm};

/// Where several fit a machine or a job, the first counts.
const SCHEDULERS: &[&dyn Scheduler] = &[
    &slurm::Slurm,
    &pbs::Pbs::Pro,
    &pbs::Pbs::Torque,
    &pbs::Pbs::Either,
    &sge::Sge,
    &cobalt::Cobalt,
    &lsf::Lsf,
    &condor::Condor,
    &gram::Gram,
];

/// Stands in for any that is not listed, and so comes last.
const ANY_OTHER: &dyn Scheduler = &custom::Custom;

pub(super) fn all() -> impl Iterator<Item = &'static dyn Scheduler> {
    SCHEDULERS.iter().copied().chain([ANY_OTHER])
}

/// Absent where pilots are not batch jobs.
pub fn named(kind: &SchedulerKind) -> Option<&'static dyn Scheduler> {
    all().find(|scheduler| scheduler.dialect().name == kind.name())
}

/// The values of a site's `scheduler`, with `local` first.
pub fn names() -> Vec<&'static str> {
    let listed = SCHEDULERS.iter().map(|scheduler| scheduler.dialect().name);
    ["local"]
        .into_iter()
        .chain(listed)
        .chain(["here", "manual", ANY_OTHER.dialect().name])
        .collect()
}

/// The scheduler of the job that this process runs in.
pub fn current_job() -> Option<&'static dyn Scheduler> {
    all().find(|scheduler| scheduler.is_current_job())
}

/// Those that their commands tell apart. One may stand for several dialects.
pub fn families() -> impl Iterator<Item = &'static dyn Scheduler> {
    all().filter(|scheduler| scheduler.dialect().sign.is_some())
}

/// The commands with which they submit, each once.
pub fn programs() -> Vec<&'static str> {
    distinct(families().map(|scheduler| scheduler.dialect().program))
}

pub(crate) fn installed(is_on_path: fn(&str) -> bool) -> Option<&'static dyn Scheduler> {
    let found = families().filter(|scheduler| scheduler.dialect().sign.is_some_and(is_on_path));
    // Most schedulers have a `qsub`, so any other sign of a cluster says more.
    found.min_by_key(|it| (it.dialect().is_on_desktops, it.dialect().sign == Some("qsub")))
}

/// Those of the schedulers, and then those that come with a machine. A name may recur.
pub(super) fn launchers() -> impl Iterator<Item = &'static Launcher> {
    all().flat_map(|scheduler| scheduler.dialect().launchers).chain([&pbs::APRUN, &SSH])
}

pub(super) fn launcher_names() -> Vec<&'static str> {
    distinct(launchers().map(|launcher| launcher.name))
}

fn distinct(names: impl Iterator<Item = &'static str>) -> Vec<&'static str> {
    let mut seen = std::collections::HashSet::new();
    names.filter(|&name| seen.insert(name)).collect()
}
