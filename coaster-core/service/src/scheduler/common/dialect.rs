//! The fixed words of a scheduler.

use coaster_engine::RefusalKind;
use coaster_protocol::variables::Names;

use super::launchers::Launcher;

/// The remedy where a scheduler does not know an option, which may be the user's or ours.
pub(crate) const BAD_OPTION: &str = "correct `directives`, or drop ours with `skip_directives`";

pub struct Dialect {
    /// The value of a site's `scheduler`.
    pub(crate) name: &'static str,
    /// The command that submits.
    pub(crate) program: &'static str,
    /// The command whose presence on PATH suggests this scheduler.
    pub(crate) sign: Option<&'static str>,
    /// Many a desktop has its commands, so they are no proof of a login node.
    pub is_on_desktops: bool,
    /// The site keys that mean nothing to most others, each with the words that it takes, if any.
    pub(crate) keys: &'static [(&'static str, &'static [&'static str])],
    /// Begins a directive line.
    pub(crate) marker: &'static str,
    /// Shell arithmetic for an array element's index, from 1. Absent where there are no arrays.
    pub(crate) index_variable: Option<&'static str>,
    /// It may allow a job's name only 15 characters.
    pub(crate) has_short_job_names: bool,
    /// The first signal of a job's end reaches only its script, which must pass it on.
    pub(crate) signals_script_alone: bool,
    /// It can say how many cores its nodes have.
    pub(crate) lists_nodes: bool,
    pub(crate) variables: JobVariables,
    /// Those that come with it.
    pub(crate) launchers: &'static [Launcher],
    /// For a launcher that starts all nodes at once, and so cannot tell each its grant.
    pub(crate) node_variables: Option<NodeVariables>,
    /// Phrases of refusals in lower case, each with its kind and the remedy. The first match counts.
    /// A limit has a remedy only if it counts this user's jobs alone.
    pub(crate) refusals: &'static [(&'static str, RefusalKind, &'static str)],
}

impl Dialect {
    /// What a scheduler has unless it says otherwise.
    pub(crate) const PLAIN: Dialect = Dialect {
        name: "",
        program: "",
        sign: None,
        is_on_desktops: false,
        keys: &[],
        marker: "",
        index_variable: None,
        has_short_job_names: false,
        signals_script_alone: false,
        lists_nodes: true,
        variables: JobVariables::NONE,
        launchers: &[],
        node_variables: None,
        refusals: &[],
    };
}

pub(crate) struct JobVariables {
    /// Any of these shows that a process runs in a job.
    pub(crate) signs: &'static [&'static str],
    /// These describe a job, or silently change what the scheduler's commands do.
    pub(crate) own: Names,
    /// Among those, the ones that say where the scheduler is.
    pub(crate) cluster: Names,
    /// A job has these too, but outside one a name as plain as QUEUE is the user's own.
    pub(crate) plain: Names,
    /// These size a program for all of the job's cores, and so must not reach a task.
    pub(crate) thread_counts: Names,
    /// Begins the field in which a reply shows the variables that a job was submitted with.
    pub(crate) field: Option<&'static str>,
}

impl JobVariables {
    pub(crate) const NONE: JobVariables = JobVariables {
        signs: &[],
        own: Names(""),
        cluster: Names(""),
        plain: Names(""),
        thread_counts: Names(""),
        field: None,
    };

    /// A line that removes the `thread_counts`, if there are any.
    pub(crate) fn unset_thread_counts(&self) -> Option<String> {
        (!self.thread_counts.0.is_empty()).then(|| self.thread_counts.unset() + "\n")
    }
}

/// Shell text for what a process on a node can read of its grant.
pub(crate) struct NodeVariables {
    pub(crate) name: &'static str,
    pub(crate) cores: &'static str,
    pub(crate) mebibytes: &'static str,
}
