//! A job as Slurm sees it: its ids, its state, and the process of its script.

use std::path::PathBuf;

use super::{CLUSTER, shape, text};
use crate::cluster::{Cluster, HEAD};
use crate::dialect::{Env, Process, set};
use crate::model::{Array, End, Exit, Job, Obstacle, Request, State, Time};

fn is_last(job: &Job) -> bool {
    job.request.array.as_ref().is_none_or(|array| array.indices.last() == job.id.index.as_ref())
}

/// Gives each started element an id of its own. The last keeps the array's.
pub(super) fn number_elements(cluster: &mut Cluster) {
    let started = cluster.model.jobs().filter(|job| job.started.is_some() && !is_last(job));
    let new = started.map(|job| (job.id, "id")).filter(|key| !cluster.notes.contains_key(key));
    for key in new.collect::<Vec<_>>() {
        cluster.notes.insert(key, cluster.model.take_number().to_string());
    }
}

/// `SLURM_JOB_ID`
pub(super) fn own_id(cluster: &Cluster, job: &Job) -> String {
    cluster.notes.get(&(job.id, "id")).cloned().unwrap_or_else(|| job.id.number.to_string())
}

/// The jobs that the controller remembers. Elements cancelled while pending leave no record.
pub(super) fn known(cluster: &Cluster) -> impl Iterator<Item = &Job> {
    let has_record = |job: &&Job| !job.is_done() || job.started.is_some() || is_last(job);
    cluster.model.jobs().filter(|job| cluster.is_listed(job)).filter(has_record)
}

/// `7`, `7_3` or `7_[1-4]`
pub(super) struct Selector {
    number: u64,
    indices: Option<Vec<u32>>,
}

impl Selector {
    pub(super) fn parse(id: &str) -> Option<Self> {
        let (number, indices) = match id.split_once('_') {
            None => (id, None),
            Some((number, "*")) => (number, None),
            Some((number, list)) => {
                (number, Some(text::parse_ranges(list.trim_matches(['[', ']']))?))
            }
        };
        Some(Self { number: number.parse().ok()?, indices })
    }

    pub(super) fn matches(&self, cluster: &Cluster, job: &Job) -> bool {
        let same = self.number == job.id.number;
        match &self.indices {
            Some(indices) => same && job.id.index.is_some_and(|index| indices.contains(&index)),
            None => {
                same || cluster
                    .notes
                    .get(&(job.id, "id"))
                    .is_some_and(|id| id.parse() == Ok(self.number))
            }
        }
    }
}

/// The short and the long name.
pub(super) fn state(job: &Job) -> [&'static str; 2] {
    match job.state {
        State::Pending => ["PD", "PENDING"],
        State::Booting => ["CF", "CONFIGURING"],
        State::Running => ["R", "RUNNING"],
        State::Ending(_) => ["CG", "COMPLETING"],
        State::Done(End::Cancelled) => ["CA", "CANCELLED"],
        State::Done(End::Walltime) => ["TO", "TIMEOUT"],
        State::Done(End::NodeLost) => ["NF", "NODE_FAIL"],
        State::Done(End::Finished) if job.exit == Some(Exit::Code(0)) => ["CD", "COMPLETED"],
        State::Done(End::Finished) => ["F", "FAILED"],
    }
}

pub(super) fn reason(cluster: &Cluster, job: &Job) -> String {
    match (job.state, job.exit) {
        (State::Pending, _) => pending_reason(cluster, job).into(),
        (State::Ending(End::Walltime) | State::Done(End::Walltime), _) => "TimeLimit".into(),
        (State::Done(End::NodeLost), _) => "NodeDown".into(),
        (State::Done(End::Finished), Some(Exit::Code(1..))) => "NonZeroExitCode".into(),
        (State::Done(End::Finished), Some(Exit::Signal(signal))) => {
            format!("RaisedSignal:{signal}({})", text::signal_name(signal))
        }
        _ => cluster.notes.get(&(job.id, "reason")).map_or("None", String::as_str).into(),
    }
}

/// Every partition that a pending job may run in.
pub(super) fn partitions(cluster: &Cluster, job: &Job) -> String {
    let submission = cluster.submission(job.id.number);
    submission
        .attr("partition")
        .filter(|_| job.state == State::Pending)
        .unwrap_or(&job.request.queue)
        .into()
}

fn pending_reason<'a>(cluster: &Cluster, job: &'a Job) -> &'a str {
    let model = &cluster.model;
    let holds_nodes = |job: &&Job| !job.is_done() && job.state != State::Pending;
    let reached = |most: Option<u32>, jobs: &mut dyn Iterator<Item = &Job>| {
        most.is_some_and(|most| jobs.filter(holds_nodes).count() >= most as usize)
    };
    let throttle = job.request.array.as_ref().and_then(|array| array.limit);
    let up = model.nodes().iter().filter(|node| !node.lost).count();
    let first = || model.jobs().find(|job| job.state == State::Pending && job.blocked.is_none());
    // A job that waits for room in one partition shows what is wrong with another.
    let elsewhere = job.request.alternatives.iter().find_map(|name| {
        model.obstacle(&Request { queue: name.clone(), ..Request::clone(&job.request) })
    });
    if let Some(Obstacle::Other(reason)) = &job.blocked {
        return reason;
    }
    match job.blocked.clone().or(elsewhere) {
        Some(Obstacle::Held) => "JobHeldUser",
        Some(Obstacle::QueueStopped) => "PartitionDown",
        Some(Obstacle::QueueTime) => "PartitionTimeLimit",
        Some(Obstacle::QueueNodes) => "PartitionNodeLimit",
        Some(Obstacle::Rejected) => "BeginTime",
        Some(Obstacle::Starved) => "Priority",
        Some(_) => "PartitionConfig",
        None if reached(throttle, &mut model.elements(job.id.number)) => "JobArrayTaskLimit",
        None if reached(model.policy().max_running, &mut model.jobs()) => "QOSMaxJobsPerUserLimit",
        None if model.exceeds_running_cores(&job.request) => "QOSMaxCpuPerUserLimit",
        None if up < model.nodes().len() && width(cluster, job) > up => {
            "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions"
        }
        None if first().is_some_and(|first| first.id.number == job.id.number) => "Resources",
        None => "Priority",
    }
}

pub(super) fn width(cluster: &Cluster, job: &Job) -> usize {
    match job.shares.len() {
        0 => cluster.model.width(&job.request.shape).unwrap_or(1) as usize,
        placed => placed,
    }
}

pub(super) fn node_list(cluster: &Cluster, job: &Job) -> String {
    text::host_list(&cluster.profile.nodes.prefix, job.shares.iter().map(|share| share.node))
}

/// The CPUs on each node.
pub(super) fn cpus(cluster: &Cluster, job: &Job) -> Vec<u32> {
    let stride = stride(cluster, job);
    cluster.model.grant(job).into_iter().map(|(_, cores)| cores / stride).collect()
}

pub(super) fn stride(cluster: &Cluster, job: &Job) -> u32 {
    shape::stride(cluster, &cluster.submission(job.id.number).attrs)
}

/// What `--mem-per-cpu` or the default comes to.
pub(super) fn memory_per_cpu(cluster: &Cluster, job: &Job) -> Option<u64> {
    cluster.submission(job.id.number).attr("mem-per-cpu").and_then(text::parse_megabytes)
}

pub(super) fn run_time(cluster: &Cluster, job: &Job) -> Time {
    job.started.map_or(Time::ZERO, |start| job.ended.unwrap_or(cluster.model.now()) - start)
}

pub(super) fn end_time(job: &Job) -> Option<Time> {
    job.ended.or(job.started.zip(job.request.walltime).map(|(start, limit)| start + limit))
}

pub(super) fn exit_code(job: &Job) -> String {
    match job.exit.unwrap_or(Exit::Code(0)) {
        Exit::Code(code) => format!("{code}:0"),
        Exit::Signal(signal) => format!("0:{signal}"),
    }
}

pub(super) fn date(cluster: &Cluster, time: Option<Time>) -> String {
    time.map_or("N/A".into(), |time| cluster.date(time).strftime("%Y-%m-%dT%H:%M:%S").to_string())
}

pub(super) fn work_dir(cluster: &Cluster, job: &Job) -> PathBuf {
    let submission = cluster.submission(job.id.number);
    submission.attr("chdir").map_or(submission.cwd.clone(), |dir| submission.cwd.join(dir))
}

/// Fills in the `%j` and the like of an output file's name.
pub(super) fn file_name(
    cluster: &Cluster,
    job: &Job,
    pattern: &str,
    node: &str,
    task: usize,
) -> String {
    // A backslash turns the replacements off.
    if pattern.contains('\\') {
        return pattern.replace('\\', "");
    }
    let field = |letter, _, width: usize| {
        let padded = |number: String| format!("{number:0>width$}");
        Some(match letter {
            'j' | 'J' => padded(own_id(cluster, job)),
            'A' => padded(job.id.number.to_string()),
            'a' => padded(job.id.index.unwrap_or(u32::MAX - 1).to_string()),
            't' => padded(task.to_string()),
            'x' => cluster.submission(job.id.number).name.clone(),
            'u' => cluster.host.user.clone(),
            'N' => node.into(),
            other => format!("%{other}"),
        })
    };
    text::substitute(pattern, field).unwrap_or_default()
}

/// The script's stdout and stderr.
pub(super) fn outputs(cluster: &Cluster, job: &Job) -> [PathBuf; 2] {
    let submission = cluster.submission(job.id.number);
    let default = if job.id.index.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" };
    let stdout = submission.attr("output").unwrap_or(default);
    let node = job.shares.first().map_or("", |share| cluster.node_name(share.node));
    [stdout, submission.attr("error").unwrap_or(stdout)]
        .map(|pattern| work_dir(cluster, job).join(file_name(cluster, job, pattern, node, 0)))
}

/// The variables that describe the job's node at this position.
pub(super) fn set_node(env: &mut Env, cluster: &Cluster, job: &Job, position: usize, cpus: u32) {
    let share = &job.shares[position];
    set(env, "SLURMD_NODENAME SLURM_TOPOLOGY_ADDR", cluster.node_name(share.node));
    set(env, "SLURM_CPUS_ON_NODE", cpus);
    let all = (0..cluster.profile.nodes.gpus).collect();
    let gpus = if job.request.exclusive { &all } else { &share.gpus };
    if !gpus.is_empty() {
        let ids: Vec<_> = gpus.iter().map(u32::to_string).collect();
        set(env, "SLURM_GPUS_ON_NODE", ids.len());
        set(env, "CUDA_VISIBLE_DEVICES SLURM_JOB_GPUS", ids.join(","));
    }
}

pub(super) fn script(cluster: &Cluster, job: &Job) -> Process {
    let submission = cluster.submission(job.id.number);
    let path = cluster.spool(job.id).join("slurm_script");
    let [stdout, stderr] = outputs(cluster, job).map(Some);
    Process {
        node: cluster.node_name(job.shares[0].node).into(),
        argv: [path.display().to_string()].into_iter().chain(submission.args.clone()).collect(),
        env: environment(cluster, job),
        cwd: work_dir(cluster, job),
        fallback_cwd: Some("/tmp".into()),
        files: vec![(path, submission.script.clone())],
        stdout,
        stderr,
        truncate: submission.attr("open-mode") != Some("append"),
        ..Process::default()
    }
}

fn environment(cluster: &Cluster, job: &Job) -> Env {
    let submission = cluster.submission(job.id.number);
    let (mut all, cpus) = (submission.env.clone(), cpus(cluster, job));
    let env = &mut all;
    let per_task = submission.attr("cpus-per-task").and_then(|cpus| cpus.parse().ok()).unwrap_or(1);
    let tasks: Vec<u32> = match submission.attr("ntasks") {
        Some(_) => job
            .shares
            .iter()
            .map(|share| share.cores.len() as u32 / per_task / stride(cluster, job))
            .collect(),
        None => cpus.iter().map(|cpus| cpus / per_task).collect(),
    };
    env.entry("TMPDIR".into()).or_insert("/tmp".into());
    set_node(env, cluster, job, 0, cpus[0]);
    set(env, "ENVIRONMENT", "BATCH");
    set(env, "HOSTNAME", cluster.node_name(job.shares[0].node));
    set(env, "SLURM_CLUSTER_NAME", CLUSTER);
    set(env, "SLURM_GTIDS SLURM_LOCALID SLURM_NODEID SLURM_PROCID SLURM_PRIO_PROCESS", 0);
    set(env, "SLURM_JOB_ID SLURM_JOBID", own_id(cluster, job));
    set(env, "SLURM_JOB_CPUS_PER_NODE", text::counts(&cpus));
    set(env, "SLURM_JOB_NAME", &submission.name);
    set(env, "SLURM_JOB_NODELIST SLURM_NODELIST", node_list(cluster, job));
    set(env, "SLURM_JOB_NUM_NODES SLURM_NNODES", cpus.len());
    set(env, "SLURM_JOB_PARTITION", &job.request.queue);
    set(env, "SLURM_JOB_UID", cluster.host.uid);
    set(env, "SLURM_JOB_USER", &cluster.host.user);
    set(env, "SLURM_SUBMIT_DIR", submission.cwd.display());
    set(env, "SLURM_SUBMIT_HOST", HEAD);
    set(env, "SLURM_TASKS_PER_NODE", text::counts(&tasks));
    let unix = |time| cluster.date(time).timestamp().as_second().to_string();
    let attr = |name| submission.attr(name).map(String::from);
    let optional = [
        ("SLURM_JOB_START_TIME", job.started.map(unix)),
        ("SLURM_JOB_END_TIME", end_time(job).map(unix)),
        ("SLURM_NTASKS SLURM_NPROCS", attr("ntasks")),
        ("SLURM_NTASKS_PER_NODE", attr("ntasks-per-node")),
        ("SLURM_CPUS_PER_TASK", attr("cpus-per-task")),
        ("SLURM_TRES_PER_TASK", attr("cpus-per-task").map(|cpus| format!("cpu={cpus}"))),
        ("SLURM_HINT", attr("hint")),
        ("SLURM_THREADS_PER_CORE", (stride(cluster, job) > 1).then(|| "1".into())),
        ("SLURM_JOB_QOS", attr("qos")),
        ("SLURM_MEM_PER_CPU", memory_per_cpu(cluster, job).map(|size| size.to_string())),
        ("SLURM_JOB_ACCOUNT", attr("account")),
        ("SLURM_MEM_PER_NODE", attr("mem").map(|_| job.shares[0].memory_mb.to_string())),
        ("SLURM_RESTART_COUNT", (job.restarts > 0).then(|| job.restarts.to_string())),
    ];
    for (names, value) in optional {
        if let Some(value) = value {
            set(env, names, value);
        }
    }
    if let Some((Array { indices, .. }, index)) = job.request.array.as_ref().zip(job.id.index) {
        set(env, "SLURM_ARRAY_JOB_ID", job.id.number);
        set(env, "SLURM_ARRAY_TASK_ID", index);
        set(env, "SLURM_ARRAY_TASK_COUNT", indices.len());
        set(env, "SLURM_ARRAY_TASK_MIN", indices[0]);
        set(env, "SLURM_ARRAY_TASK_MAX", indices[indices.len() - 1]);
        set(env, "SLURM_ARRAY_TASK_STEP", indices.get(1).map_or(1, |second| second - indices[0]));
    }
    all
}
