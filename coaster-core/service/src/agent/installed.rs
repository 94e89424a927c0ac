//! Which scheduler's commands this machine has. PATH may lead to a slow file system, so a running
//! service asks only from a blocking thread.

use std::env;

use coaster_engine::site::{SchedulerKind, Site};
use rustix::fs::{Access, access};

use crate::scheduler::{self, Scheduler};

pub fn is_on_path(program: &str) -> bool {
    let path = scheduler::real_path();
    let folders =
        if program.contains('/') { vec![".".into()] } else { env::split_paths(&path).collect() };
    folders.iter().any(|folder| access(folder.join(program), Access::EXEC_OK).is_ok())
}

pub fn installed_scheduler() -> Option<SchedulerKind> {
    scheduler::installed(is_on_path).map(Scheduler::kind)
}

/// Whether the site's submit command is not to be had here.
pub fn is_missing(site: &Site) -> bool {
    scheduler::named(&site.scheduler).is_some_and(|scheduler| !is_on_path(&scheduler.program(site)))
}
