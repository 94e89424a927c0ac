//! A cluster without processes: the model, a dialect, and the faults that change replies.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::process::Signal;

use crate::dialect::{Call, Dialect, Env, Outage, Reply, Role, Scope};
use crate::model::{Exit, Job, JobId, Model, Obstacle, Refusal, Request, Time};
use crate::profile::Profile;

/// The host that the commands pretend to run on.
pub(crate) const HEAD: &str = "head";

/// Who uses the cluster, and where it is. The default is that of the recordings.
#[derive(Clone, Debug)]
pub struct Host {
    pub user: String,
    pub uid: u32,
    pub home: PathBuf,
    /// Holds `bin`, `spool` and the socket.
    pub dir: PathBuf,
    /// The moment of `Time::ZERO`.
    pub epoch: jiff::Timestamp,
    pub zone: jiff::tz::TimeZone,
}

impl Default for Host {
    fn default() -> Self {
        Self {
            user: "alice".into(),
            uid: 1000,
            home: "/home/alice".into(),
            dir: "/var/spool/lrm-mock".into(),
            epoch: jiff::Timestamp::constant(1_798_213_579, 0),
            zone: jiff::tz::TimeZone::UTC,
        }
    }
}

/// What was submitted, beside the `Request`. The elements of an array share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Submission {
    pub(crate) name: String,
    pub(crate) script: String,
    /// The script's arguments.
    pub(crate) args: Vec<String>,
    /// The variables that the job is to inherit.
    pub(crate) env: Env,
    /// Where the submit command ran.
    pub(crate) cwd: PathBuf,
    /// Whatever else the dialect must remember.
    pub(crate) attrs: BTreeMap<String, String>,
}

impl Submission {
    pub(crate) fn attr(&self, name: &str) -> Option<&str> {
        self.attrs.get(name).map(String::as_str)
    }
}

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct NodeGrant {
    pub name: String,
    /// All the node's, for an exclusive job.
    pub cores: u32,
    pub gpus: u32,
    /// Zero if none was asked for.
    pub memory_mb: u64,
}

pub struct Cluster {
    pub profile: Profile,
    pub model: Model,
    pub host: Host,
    /// An outage that was switched on by hand.
    pub outage: bool,
    /// Whatever the dialect must remember about one job or element.
    pub(crate) notes: BTreeMap<(JobId, &'static str), String>,
    /// Signals that a command wants sent.
    pub(crate) signals: Vec<(JobId, Signal, Scope)>,
    /// The call being answered began during another submission.
    pub(crate) overlapping: bool,
    dialect: &'static dyn Dialect,
    submissions: BTreeMap<u64, Arc<Submission>>,
}

/// Uses up one of a fault's occurrences, if any is left.
pub(crate) fn strikes(left: &mut u32) -> bool {
    left.checked_sub(1).map(|rest| *left = rest).is_some()
}

impl Cluster {
    pub(crate) fn speaking(
        dialect: &'static dyn Dialect,
        model: Model,
        profile: Profile,
        host: Host,
    ) -> Self {
        Self {
            dialect,
            model,
            profile,
            host,
            outage: false,
            notes: BTreeMap::new(),
            signals: Vec::new(),
            overlapping: false,
            submissions: BTreeMap::new(),
        }
    }

    /// Answers a command run in the user's home. `script` stands for any file or stdin it reads.
    pub fn run(&mut self, argv: &[&str], script: &str) -> Reply {
        let home = self.host.home.clone();
        let env = [("HOME", home.display().to_string()), ("USER", self.host.user.clone())];
        self.call(&Call {
            command: argv.first().copied().unwrap_or_default().into(),
            args: argv.iter().skip(1).map(|&arg| arg.into()).collect(),
            env: env.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            cwd: home,
            input: Some(Ok(script.into())),
        })
    }

    /// Answers a command, then does what is due at the model's present time.
    pub fn call(&mut self, call: &Call) -> Reply {
        let reply = self.answer(call);
        self.model.advance(self.model.now());
        reply
    }

    fn answer(&mut self, call: &Call) -> Reply {
        if call.command == "ssh" {
            return crate::ssh::call(self, call).unwrap_or_else(|reply| reply);
        }
        let Some(role) = self.role(&call.command) else {
            return Reply::fail(127, format!("{}: command not found", call.command));
        };
        let dialect = self.dialect();
        let faults = &mut self.profile.faults;
        let since = self.model.now().checked_sub(faults.outage_from.0);
        let down = self.outage || since.is_some_and(|since| since < faults.outage_for.0);
        // The programs know their own version, and host lists need no server.
        let local = matches!(call.args.first().map(String::as_str), Some("--version"))
            || call.args.get(1).is_some_and(|arg| arg == "hostnames");
        if role != Role::Launch && !local && (down || strikes(&mut faults.outage_calls)) {
            return dialect.unreachable(self, call, Outage::Down);
        }
        if role == Role::Status && !local && strikes(&mut faults.status_lies) {
            return Reply { code: 0, ..dialect.unreachable(self, call, Outage::Unnoticed) };
        }
        if role == Role::Status && !local && strikes(&mut faults.status_usage) {
            return Reply::out(format!(
                "Usage: {} [OPTIONS]\n  -h, --help  show this text\n",
                call.command
            ));
        }
        let lines = |text: &str| text.lines().map(|line| format!("{line}\n")).collect::<String>();
        let before = self.submissions.len();
        let mut reply = dialect.call(self, call).unwrap_or_else(|reply| reply);
        if role == Role::Status {
            reply.stderr.insert_str(0, &lines(&self.profile.faults.status_stderr));
        }
        if self.submissions.len() > before {
            let faults = &mut self.profile.faults;
            if strikes(&mut faults.submit_fails_yet_exists) {
                return dialect.unreachable(self, call, Outage::TimedOut);
            }
            reply.stdout =
                lines(&faults.banner_before) + &reply.stdout + &lines(&faults.banner_after);
            reply.stderr += &lines(&faults.banner_stderr);
        }
        reply
    }

    pub(crate) fn dialect(&self) -> &'static dyn Dialect {
        self.dialect
    }

    pub(crate) fn role(&self, command: &str) -> Option<Role> {
        let found = self.dialect().commands().iter().find(|(name, _)| *name == command)?;
        self.dialect().offers(&self.profile, command).then_some(found.1)
    }

    /// Passes the site's filters, then queues the job.
    pub(crate) fn submit(
        &mut self,
        call: &Call,
        submission: Submission,
        mut request: Request,
    ) -> Result<u64, Refusal> {
        self.admit(call, &submission.script, &request)?;
        if strikes(&mut self.profile.faults.pend_for_ever) {
            request.blocked = Some(Obstacle::Starved);
        }
        if let Some(queue) = &self.profile.faults.reroute {
            request.queue.clone_from(queue);
        }
        let number = self.model.submit(request)?;
        self.submissions.insert(number, Arc::new(submission));
        if strikes(&mut self.profile.faults.vanish) {
            self.ids(number).into_iter().for_each(|id| self.model.forget(id));
        }
        Ok(number)
    }

    /// Whether `submit` would take the job.
    pub(crate) fn admit(
        &self,
        call: &Call,
        script: &str,
        request: &Request,
    ) -> Result<(), Refusal> {
        self.filter(call, script).map_err(Refusal::Site)?;
        let is_unthrottled = request.array.as_ref().is_some_and(|array| array.limit.is_none());
        if is_unthrottled && self.profile.faults.demand_throttle {
            let words =
                "job arrays at this site must limit how many of their jobs run at once (%N)";
            return Err(Refusal::Site(words.into()));
        }
        self.model.admit(request)
    }

    /// The job's processes are gone, and its script ended so.
    pub fn finish(&mut self, id: JobId, exit: Exit) {
        self.dialect().script_ended(self, id, exit);
    }

    /// Stops or starts a queue. False if there is none of that name.
    pub fn set_queue_stopped(&mut self, name: &str, stopped: bool) -> bool {
        let Some(at) = self.profile.queues.iter().position(|queue| queue.name == name) else {
            return false;
        };
        self.profile.queues[at].stopped = stopped;
        self.model.set_stopped(at, stopped);
        true
    }

    fn filter(&self, call: &Call, script: &str) -> Result<(), String> {
        let faults = &self.profile.faults;
        if let Some(words) = &faults.refuse_all {
            return Err(words.clone());
        }
        if faults.refuse_overlap && self.overlapping {
            return Err("another submission of yours is in progress, try again later".into());
        }
        let is_directive = |line: &&str| {
            ["#SBATCH", "#PBS", "#$", "#COBALT", "#BSUB"].iter().any(|mark| line.starts_with(mark))
        };
        let args = call.args.join(" ");
        let has = |text: &&String| {
            script.lines().filter(is_directive).chain([&*args]).any(|line| line.contains(*text))
        };
        if let Some(missing) = faults.demand.iter().find(|text| !has(text)) {
            return Err(format!("jobs at this site must specify {missing}"));
        }
        match faults.forbid.iter().find(has) {
            Some(present) => Err(format!("{present} is not allowed at this site")),
            None => Ok(()),
        }
    }

    /// What was submitted as the job with this number.
    pub(crate) fn submission(&self, number: u64) -> Arc<Submission> {
        self.submissions.get(&number).cloned().unwrap_or_default()
    }

    /// The job with this number, or its elements.
    pub(crate) fn ids(&self, number: u64) -> Vec<JobId> {
        self.model.elements(number).map(|job| job.id).collect()
    }

    /// Whether the job is unfinished, or ended within `scheduler.keep_finished`.
    pub(crate) fn is_listed(&self, job: &Job) -> bool {
        let keep = self.profile.scheduler.keep_finished.0;
        job.ended.is_none_or(|ended| self.model.now() < ended + keep)
    }

    pub(crate) fn default_queue(&self) -> &str {
        &self.profile.queues[0].name
    }

    pub(crate) fn node_name(&self, node: usize) -> &str {
        &self.model.nodes()[node].spec.name
    }

    /// The nodes of a job, each once, the script's first.
    pub fn grant(&self, job: &Job) -> Vec<NodeGrant> {
        let mut extras = BTreeMap::<usize, (u32, u64)>::new();
        for share in &job.shares {
            let (gpus, memory_mb) = extras.entry(share.node).or_default();
            *gpus += share.gpus.len() as u32;
            *memory_mb += share.memory_mb;
        }
        let describe = |(node, cores)| {
            let (gpus, memory_mb) = extras[&node];
            NodeGrant { name: self.node_name(node).into(), cores, gpus, memory_mb }
        };
        self.model.grant(job).into_iter().map(describe).collect()
    }

    /// A directory for the job's script and node file, removed when the job ends.
    pub(crate) fn spool(&self, id: JobId) -> PathBuf {
        self.host.dir.join("spool").join(label(id))
    }

    /// The calendar time of a moment; print it with `strftime`.
    pub(crate) fn date(&self, time: Time) -> jiff::ZonedDateTime {
        let moment = self.host.epoch.checked_add(time).unwrap_or(jiff::Timestamp::MAX);
        moment.to_zoned_datetime(self.host.zone.clone())
    }

    /// `HOME`, `USER`, `LOGNAME`, `SHELL` and the given `PATH`.
    pub(crate) fn login_env(&self, path: &str) -> Env {
        let (home, user) = (self.host.home.display().to_string(), &self.host.user);
        [
            ("HOME", &*home),
            ("USER", user),
            ("LOGNAME", user),
            ("SHELL", "/bin/bash"),
            ("PATH", path),
        ]
        .into_iter()
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
    }

    /// The value of `LRM_MOCK_JOB`, which differs between nested clusters.
    pub(crate) fn mark(&self, id: JobId) -> String {
        self.spool(id).display().to_string()
    }
}

fn label(id: JobId) -> String {
    id.index.map_or(id.number.to_string(), |index| format!("{}.{index}", id.number))
}
