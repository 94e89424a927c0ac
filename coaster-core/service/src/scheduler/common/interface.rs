//! What a scheduler's module must say. It runs nothing: a request becomes a script and a command,
//! and a reply becomes states.

use std::ffi::{OsStr, OsString};
use std::time::Duration;

use coaster_engine::problem::Problem;
use coaster_engine::site::{Customs, SchedulerKind, Site};
use coaster_engine::units::Bytes;
use coaster_engine::{JobRef, JobState, Listing, Order, Poll};

use super::directives::option_name;
use super::launchers::{Launcher, SSH, Shape, on_one_node_or};
use super::{Argv, Asking, Dialect, Directives, Queue, Replies, Reply, argv};

pub trait Scheduler: Sync {
    fn dialect(&self) -> &'static Dialect;

    fn kind(&self) -> SchedulerKind {
        SchedulerKind::Batch(self.dialect().name.to_owned())
    }

    // A site's keys.

    /// What it cannot honour, as far as that shows without asking it.
    fn problems(&self, _: &Site) -> Vec<Problem> {
        Vec::new()
    }

    /// Spells out the defaults of its own keys, for the user to see.
    fn show_defaults(&self, _: &mut Site) {}

    /// Further lines for the site file of `coaster sites detect`.
    fn suggest_keys(&self, _is_on_path: fn(&str) -> bool) -> &'static str {
        ""
    }

    /// What the engine must know. Arrays follow from the dialect.
    fn customs(&self, _: &Site) -> Customs {
        Customs::default()
    }

    // The survey.

    /// Fills the site's keys from its directives and the user's variables. Returns the names of
    /// variables that would change a submission, and cannot be honoured.
    fn take_defaults(&self, _: &mut Site, _: &Inherited) -> Vec<String> {
        Vec::new()
    }

    fn queues(&self, site: &Site, replies: &Replies) -> Asking<Vec<Queue>>;

    /// Completes the site's keys and findings, and the facts of the queue that it uses.
    fn settle(&self, _: &mut Site, _: &mut Queue, _: &Replies) -> Asking<()> {
        Ok(())
    }

    // Submitting, listing and cancelling.

    fn program(&self, _: &Site) -> String {
        self.dialect().program.to_owned()
    }

    /// The job's options, one for each directive line.
    fn directives(&self, request: &Request) -> Vec<String>;

    /// What two directives have in common if one replaces the other.
    fn option_name(&self, directive: &str) -> String {
        option_name(directive).to_owned()
    }

    /// Ours, less those that the site drops or replaces, and then its own.
    fn all_directives(&self, request: &Request) -> Vec<String> {
        let (ours, marker) = (self.directives(request), self.dialect().marker);
        Directives::of(request.site).merge(ours, marker, |line| self.option_name(line))
    }

    /// The lines at the top of the job script. There are none if the options have a file of their own.
    fn header(&self, request: &Request) -> Vec<String> {
        let line = |directive| format!("{} {directive}", self.dialect().marker).trim().to_owned();
        self.all_directives(request).into_iter().map(line).collect()
    }

    /// `script` is the path of the job script.
    fn submit(&self, _: &Request, script: &str) -> Submission {
        Submission { argv: argv(&[self.dialect().program, script]), ..Submission::default() }
    }

    /// Every job id that a successful submission's reply could be taken to name.
    fn job_ids(&self, site: &Site, reply: &Reply) -> Vec<String>;

    /// Lists the user's jobs. Anything doubtful is an error, never an empty queue.
    fn poll(&self, site: &Site, poll: &Poll, replies: &Replies) -> Asking<Vec<Listing>>;

    fn cancel(&self, site: &Site, jobs: &[JobRef]) -> Vec<Argv>;

    /// As its own commands print and take it.
    fn spell(&self, job: &JobRef) -> String {
        job.job.clone()
    }

    /// When it expects a waiting job to start, if it says.
    fn expected_start(&self, _job: &str, _: &Replies) -> Asking<Option<String>> {
        Ok(None)
    }

    /// Whether the user has any job at all in the queue.
    fn has_jobs(&self, site: &Site, replies: &Replies) -> Asking<bool> {
        let jobs = self.poll(site, &Poll::default(), replies)?;
        Ok(jobs.iter().any(|job| job.state != JobState::Ended))
    }

    /// The command that prints all about a job, the path of its script included.
    fn details(&self, _job: &str) -> Option<Argv> {
        None
    }

    /// The most cores that are free on one node, if that could be why a job waits for this reason.
    fn free_cores(&self, _: &Site, _reason: &str, _: &Replies) -> Asking<Option<u32>> {
        Ok(None)
    }

    // Inside a job. Shell text may use the variables that `script::body` unsets.

    /// Whether this process runs in one of its jobs.
    fn is_current_job(&self) -> bool {
        self.dialect().variables.signs.iter().any(|name| is_set(name))
    }

    /// Whether the current job set this variable, though its name is one that users set too.
    fn imposes(&self, _name: &OsStr, _value: &OsStr) -> bool {
        false
    }

    /// Shell text that reads when the job ends: into `end` in Unix seconds, or by `left TIME FROM`.
    fn read_end(&self) -> String {
        String::new()
    }

    /// Shell text that calls `grant HOST CORES` for each node, and may set `memories[HOST]` in
    /// mebibytes. The job `is_as_we_ask` if its request is one that we wrote.
    fn read_grant(&self, is_as_we_ask: bool) -> String;

    /// Shell text that starts the workers if the site names no `launcher`. `by` gives a launcher's.
    fn launch(&self, shape: Option<Shape>, by: &dyn Fn(&Launcher) -> String) -> String {
        on_one_node_or(shape, || by(&SSH))
    }

    /// Whether the script runs on the job's first node, which then needs no launcher.
    fn starts_on_first_node(&self, _is_pilot: bool) -> bool {
        true
    }
}

pub struct Request<'a> {
    pub site: &'a Site,
    pub order: &'a Order,
    pub cores: u32,
    pub walltime: Duration,
}

impl Request<'_> {
    /// The walltime, rounded up.
    pub(crate) fn minutes(&self) -> u64 {
        self.walltime.as_secs().div_ceil(60)
    }

    /// For each node.
    pub(crate) fn memory(&self) -> Option<Bytes> {
        self.site.memory_per_node.or(self.order.memory.map(Bytes))
    }
}

/// The program's name among a pilot's [`luggage`].
pub(crate) const CARRIED_PROGRAM: &str = "coaster";

/// The files beside its script that a pilot takes to a node that does not see them.
pub(crate) fn luggage(site: &Site) -> [String; 2] {
    [CARRIED_PROGRAM.to_owned(), node_script_name(site)]
}

pub(crate) fn node_script_name(site: &Site) -> String {
    format!("{}.node.sh", site.name)
}

/// The call that submits a job.
#[derive(Default)]
pub struct Submission {
    pub argv: Argv,
    /// The path of the file that the command reads: the script, or one of `files`.
    pub(crate) stdin: Option<String>,
    /// Paths and their texts, written before the call. Each path is the script's with a suffix.
    pub(crate) files: Vec<(String, String)>,
    /// Otherwise it runs beside the script, so that whatever it writes stays in the run.
    pub(crate) runs_in_users_directory: bool,
}

/// The variables that Coaster was started with.
pub struct Inherited<'a> {
    pub(crate) variables: &'a [(OsString, OsString)],
    pub(crate) is_inside_job: bool,
}

pub(crate) fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some()
}
