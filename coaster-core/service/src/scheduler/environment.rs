//! Schedulers' environment variables. Those of a job that Coaster itself runs in, and those that
//! silently change what a scheduler's command does, must reach neither the commands nor the pilots.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use coaster_protocol::Variables;
use coaster_protocol::variables::{DEVICES, LOOK_ALIKE_JOB, LOOK_ALIKES, Names};

use super::common::{Inherited, JobVariables};
use super::list::{all, current_job};

/// What the job of any scheduler may have.
const OF_ANY_JOB: JobVariables = JobVariables {
    own: Names("PMI_* PMIX_*"),
    plain: Names("TMPDIR HOSTNAME"),
    ..JobVariables::NONE
};

/// A job of one scheduler may submit to another, so all count everywhere.
fn job_variables() -> impl Iterator<Item = &'static JobVariables> {
    all().map(|scheduler| &scheduler.dialect().variables).chain([&OF_ANY_JOB])
}

/// The variables that Coaster was started with, by whose they are.
#[derive(Clone)]
pub struct Surroundings {
    variables: Vec<(OsString, OsString)>,
    is_inside_job: bool,
}

impl Surroundings {
    pub fn now() -> Surroundings {
        let mut variables: Vec<_> = std::env::vars_os().collect();
        variables.retain(|(name, value)| !all().any(|scheduler| scheduler.imposes(name, value)));
        for (_, path) in variables.iter_mut().filter(|(name, _)| name == "PATH") {
            *path = real_path();
        }
        Surroundings { variables, is_inside_job: current_job().is_some() }
    }

    /// Those that a run started with. They hold none of a job's.
    pub fn stored(variables: &Variables) -> Surroundings {
        let text = |bytes: &[u8]| OsStr::from_bytes(bytes).to_owned();
        let variables = variables.iter().map(|(name, value)| (text(name), text(value))).collect();
        Surroundings { variables, is_inside_job: false }
    }

    pub(crate) fn inherited(&self) -> Inherited<'_> {
        Inherited { variables: &self.variables, is_inside_job: self.is_inside_job }
    }

    pub fn all(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.variables.iter().map(|(name, value)| (name, value))
    }

    /// All but those of the job that Coaster runs in.
    pub fn users(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.all().filter(|(name, _)| {
            !(self.is_inside_job && (is_a_jobs(name) || DEVICES.has(name.as_bytes())))
        })
    }

    /// For a scheduler's commands, and so for the pilots that inherit from them. A list of devices
    /// would pass for the job's grant.
    pub fn for_scheduler(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.users().filter(|(name, _)| !is_schedulers(name) && !DEVICES.has(name.as_bytes()))
    }
}

/// `PATH`, on which Coaster finds the real commands of a scheduler. In a job of `coaster slurm`
/// those are the look-alikes, since no others know that job.
pub(crate) fn real_path() -> OsString {
    let path = std::env::var_os("PATH").unwrap_or_default();
    if std::env::var_os(LOOK_ALIKE_JOB).is_some() { path } else { without_look_alikes(&path) }
}

pub fn without_look_alikes(path: &OsStr) -> OsString {
    let folders = std::env::split_paths(path).filter(|folder| !folder.ends_with(LOOK_ALIKES));
    std::env::join_paths(folders).unwrap_or_else(|_| path.to_owned())
}

/// Whether some scheduler sets this variable in its jobs, or takes it for an option.
pub fn is_a_jobs(name: &OsStr) -> bool {
    is_schedulers(name) || job_variables().any(|names| names.plain.has(name.as_bytes()))
}

fn is_schedulers(name: &OsStr) -> bool {
    job_variables()
        .any(|names| names.own.has(name.as_bytes()) && !names.cluster.has(name.as_bytes()))
}

/// A reply, less the fields that show jobs' variables, which may be secrets.
pub(crate) fn without_variables(reply: &str) -> String {
    let fields: Vec<&str> = job_variables().filter_map(|names| names.field).collect();
    let indent = |line: &str| line.find(|c| c != ' ').filter(|_| !line.starts_with(['\t', '\n']));
    // A field lasts until the next line that is indented as it is.
    let mut hidden = None;
    let is_shown = |line: &&str| {
        if fields.iter().any(|field| line.trim_start().starts_with(field)) {
            hidden = hidden.or(indent(line));
        } else if hidden == indent(line) {
            hidden = None;
        }
        hidden.is_none()
    };
    reply.split_inclusive('\n').filter(is_shown).collect()
}
