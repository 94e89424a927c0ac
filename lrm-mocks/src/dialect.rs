//! What a scheduler's front end must provide. It starts no process and opens no file: it turns
//! calls into replies, and describes the processes that the cluster should run.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use crate::cluster::Cluster;
use crate::model::{Exit, Job, JobId, NodeSpec, Policy, Queue};
use crate::profile::Profile;

pub type Env = BTreeMap<String, String>;

/// Either way the reply is printed; `Err` is there for `?`.
pub(crate) type Answer = Result<Reply, Reply>;

pub(crate) trait Dialect: Sync {
    /// Every command that some profile of this dialect has.
    fn commands(&self) -> &'static [(&'static str, Role)];

    /// Whether this profile puts the command on `PATH`.
    fn offers(&self, _profile: &Profile, _command: &str) -> bool {
        true
    }

    /// Checks the profile's `extra` tables.
    fn validate(&self, profile: &Profile) -> Result<(), String> {
        match profile.extra.keys().next() {
            Some(key) => Err(format!("unknown key `extra.{key}`")),
            None => Ok(()),
        }
    }

    /// Tells the model what the keys that only this dialect knows mean for it.
    fn configure(&self, _: &Profile, _: &mut [NodeSpec], _: &mut [Queue], _: &mut Policy) {}

    /// The name of a call that only asks whether a job would be taken.
    fn probe_name(&self, _call: &Call) -> Option<&'static str> {
        None
    }

    /// Must change nothing before `Call::script` has succeeded, since the call is then repeated.
    fn call(&self, cluster: &mut Cluster, call: &Call) -> Answer;

    /// What a command prints when the server does not answer.
    fn unreachable(&self, cluster: &Cluster, call: &Call, how: Outage) -> Reply;

    /// The process that runs a job's script.
    fn script(&self, cluster: &mut Cluster, id: JobId) -> Process;

    /// The job's processes are gone.
    fn script_ended(&self, cluster: &mut Cluster, id: JobId, exit: Exit) {
        cluster.model.finish(id, exit);
    }

    /// The script could not be started.
    fn script_failed(&self, cluster: &mut Cluster, id: JobId, _failure: &Failure) {
        cluster.model.finish(id, Exit::Code(1));
    }

    /// What a launcher prints last and exits with, given the ends of its `Step::tasks`.
    fn step_ended(&self, _cluster: &Cluster, _call: &Call, ends: &[Ended]) -> Reply {
        Reply::of_tasks(ends)
    }

    /// The first signal on cancellation and at walltime; KILL follows after the grace.
    fn stop_signal(&self, _cluster: &Cluster, _job: &Job) -> Signal {
        Signal::TERM
    }

    /// Who gets that signal.
    fn stop_scope(&self) -> Scope {
        Scope::All
    }

    /// A line for the job's error file when it is stopped.
    fn stop_notice(&self, _cluster: &Cluster, _job: &Job) -> Option<String> {
        None
    }

    /// The signal for `Request::warn_after`.
    fn warning(&self, _cluster: &Cluster, _job: &Job) -> (Signal, Scope) {
        (Signal::USR1, Scope::All)
    }

    /// Whether steps that outlive the script get `stop_signal` and the grace, not KILL at once.
    fn steps_get_grace(&self) -> bool {
        false
    }
}

/// Decides which delays and faults apply to a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Submit,
    /// Lists jobs.
    Status,
    /// Any other call to the server.
    Server,
    /// Starts tasks in a job, and works while the server is down.
    Launch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outage {
    Down,
    TimedOut,
    /// A status call that fails and looks as if it had not. The exit code is made 0.
    Unnoticed,
}

/// Which of a job's processes get a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    All,
    /// The script's own process.
    Script,
    Steps,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Call {
    pub command: String,
    pub args: Vec<String>,
    pub env: Env,
    pub cwd: PathBuf,
    /// The script, or why it could not be read, once a reply has asked for it.
    pub input: Option<Result<String, String>>,
}

impl Call {
    pub fn var(&self, name: &str) -> Option<&str> {
        self.env.get(name).map(String::as_str)
    }

    /// The text of a file, or of stdin for `None`. Pass the `Err` on: the first time, it makes the
    /// client read the text and call again. `unreadable` gets the system's words.
    pub(crate) fn script(
        &self,
        path: Option<&str>,
        unreadable: impl FnOnce(&str) -> Reply,
    ) -> Result<&str, Reply> {
        match &self.input {
            Some(Ok(text)) => Ok(text),
            Some(Err(why)) => Err(unreadable(why)),
            None => {
                let wants = Some(path.map_or(Source::Stdin, |path| Source::File(path.into())));
                Err(Reply { wants, ..Reply::default() })
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Source {
    Stdin,
    File(PathBuf),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reply {
    pub stdout: String,
    pub stderr: String,
    pub code: i32,
    pub(crate) wants: Option<Source>,
    /// Once the text is printed, run these and wait for them.
    #[serde(skip)]
    pub(crate) step: Option<Box<Step>>,
    /// Once the text is printed, wait for this job to end, and exit with its code.
    #[serde(skip)]
    pub(crate) wait_for: Option<u64>,
    /// Once the text is printed, wait so long and answer the call again.
    #[serde(skip)]
    pub(crate) retry_after: Option<std::time::Duration>,
}

impl Reply {
    /// Success, with exactly this on stdout.
    pub(crate) fn out(stdout: impl Into<String>) -> Self {
        Self { stdout: stdout.into(), ..Self::default() }
    }

    /// Failure, with this and a newline on stderr.
    pub(crate) fn fail(code: i32, message: impl std::fmt::Display) -> Self {
        Self { stderr: format!("{message}\n"), code, ..Self::default() }
    }

    pub(crate) fn run(step: Step) -> Self {
        Self { step: Some(Box::new(step)), ..Self::default() }
    }

    /// The highest exit code, and a line for each task that did not start.
    pub(crate) fn of_tasks(ends: &[Ended]) -> Self {
        let mut reply = Self::default();
        for end in ends {
            reply.code = reply.code.max(end.result.as_ref().map_or(127, |exit| exit.code()));
            if let Err(failure) = &end.result {
                reply.stderr += &format!("{}: {}\n", failure.path.display(), failure.why);
            }
        }
        reply
    }
}

/// Tasks that a launcher starts together. They write to its stdout and stderr.
#[derive(Clone, Debug, Default)]
pub(crate) struct Step {
    /// They are signalled with this job, and die with it.
    pub(crate) job: Option<JobId>,
    pub(crate) tasks: Vec<Process>,
    /// The first task reads the launcher's stdin.
    pub(crate) stdin: bool,
    /// One failure kills the rest.
    pub(crate) kill_on_failure: bool,
    /// The rest are killed this long after the first ends.
    pub(crate) wait: Option<std::time::Duration>,
    /// The tasks are killed if the launcher dies while the job runs.
    pub(crate) die_with_launcher: bool,
    /// The rest go on when the node of a task is lost and the job is not.
    pub(crate) survives: bool,
    /// It waits until other steps leave it these CPUs.
    pub(crate) claims: Vec<Claim>,
    /// Once it runs, it keeps no other step from those CPUs.
    pub(crate) overlaps: bool,
    /// It fails with these words rather than wait.
    pub(crate) if_busy: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub(crate) node: usize,
    pub(crate) cpus: u32,
    /// The job's CPUs on the node.
    pub(crate) out_of: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Process {
    pub(crate) node: String,
    /// The program is looked up on `env`'s `PATH`.
    pub(crate) argv: Vec<String>,
    /// All of it, but for `LRM_MOCK_*`. A script also gets the mock commands first on its `PATH`.
    pub(crate) env: Env,
    pub(crate) cwd: PathBuf,
    /// `None` keeps the cluster's own.
    pub(crate) umask: Option<u32>,
    /// Of the signals for its whole job, it gets only KILL.
    pub(crate) unwarned: bool,
    /// Used if `cwd` does not exist.
    pub(crate) fallback_cwd: Option<PathBuf>,
    /// Written first, executable, with their directories. Keep them under `Cluster::spool`.
    pub(crate) files: Vec<(PathBuf, String)>,
    /// Made first.
    pub(crate) dirs: Vec<PathBuf>,
    /// Copied next, from and to, and given that mode.
    pub(crate) fetch: Vec<(PathBuf, PathBuf, u32)>,
    /// Files to append to; they may be the same. `None` is the launcher's stream, or nothing.
    pub(crate) stdout: Option<PathBuf>,
    pub(crate) stderr: Option<PathBuf>,
    /// If the output path is a directory, the files in it have these names.
    pub(crate) names_in_directory: Option<(String, String)>,
    /// Empty the output files first.
    pub(crate) truncate: bool,
    /// Copied, from and to, when the process ends. A `to` that is a directory keeps the name.
    pub(crate) deliver: Vec<(PathBuf, PathBuf)>,
}

#[derive(Clone, Debug)]
pub(crate) struct Ended {
    pub(crate) node: String,
    pub(crate) result: Result<Exit, Failure>,
}

/// Why a process did not start.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) stage: Stage,
    pub(crate) path: PathBuf,
    /// Such as `No such file or directory`.
    pub(crate) why: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stage {
    Directory,
    Input,
    Output,
    Program,
}

/// The argv that runs a script stored at `path`: by its `#!` line, else by `/bin/sh`.
pub(crate) fn by_shebang(script: &str, path: &std::path::Path) -> Vec<String> {
    let shell = (!script.starts_with("#!")).then(|| "/bin/sh".to_owned());
    shell.into_iter().chain([path.display().to_string()]).collect()
}

/// What follows `mark` on the lines before a script's first command.
pub(crate) fn directive_lines<'a>(script: &'a str, mark: &str) -> impl Iterator<Item = &'a str> {
    let is_no_command = |line: &&str| matches!(line.trim_start().chars().next(), None | Some('#'));
    script.lines().take_while(is_no_command).filter_map(move |line| line.strip_prefix(mark))
}

pub(crate) fn set(env: &mut Env, names: &str, value: impl ToString) {
    env.extend(names.split(' ').map(|name| (name.into(), value.to_string())));
}

/// `H:MM:SS`, with two digits at least for the hours.
pub(crate) fn clock(time: std::time::Duration) -> String {
    let seconds = time.as_secs();
    format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

/// For what the scheduler does and its mock does not, so that nobody takes it for done.
pub(crate) fn unsupported(call: &Call, what: &str) -> Reply {
    Reply::fail(1, format!("{}: error: lrm-mock does not imitate {what}", call.command))
}
