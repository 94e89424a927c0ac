//! IBM's LSF 10.1, by its manual and its users' transcripts. No real one was recorded.

mod bjobs;
mod bsub;
mod site;

use std::time::Duration;

use rustix::process::Signal;
use serde::Deserialize;

use crate::cluster::Cluster;
use crate::dialect::{
    Answer, Call, Dialect, Outage, Process, Reply, Role, Step, by_shebang, set, unsupported,
};
use crate::model::{End, Job, JobId, State};
use crate::profile::{Profile, Span};

pub(crate) struct Lsf;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Extra {
    /// LSF_UNIT_FOR_LIMITS.
    unit_for_limits: String,
    /// RESOURCE_RESERVE_PER_TASK.
    reserve_per_task: bool,
    /// SUB_TRY_INTERVAL.
    try_interval: Span,
}

impl Default for Extra {
    fn default() -> Self {
        let try_interval = Span(Duration::from_secs(60));
        Self { unit_for_limits: "KB".into(), reserve_per_task: false, try_interval }
    }
}

fn extra(cluster: &Cluster) -> Extra {
    cluster.profile.extra().unwrap_or_default()
}

/// A command does not give up unless it is told to.
fn try_again(cluster: &Cluster, call: &Call, waiting: String, giving_up: String) -> Reply {
    match call.var("LSB_NTRIES") {
        Some("1") => Reply::fail(255, giving_up),
        _ => {
            Reply { retry_after: Some(extra(cluster).try_interval.0), ..Reply::fail(255, waiting) }
        }
    }
}

impl Dialect for Lsf {
    fn commands(&self) -> &'static [(&'static str, Role)] {
        &[
            ("bsub", Role::Submit),
            ("bjobs", Role::Status),
            ("bkill", Role::Server),
            ("bqueues", Role::Server),
            ("bhosts", Role::Server),
            ("lshosts", Role::Server),
            ("bparams", Role::Server),
            ("blaunch", Role::Launch),
        ]
    }

    fn validate(&self, profile: &Profile) -> Result<(), String> {
        let unit = profile.extra::<Extra>()?.unit_for_limits;
        bsub::mebibytes("1", &unit)
            .map(drop)
            .ok_or(format!("extra.unit_for_limits: no unit `{unit}`"))
    }

    fn probe_name(&self, call: &Call) -> Option<&'static str> {
        (call.command == "bsub" && call.args == ["-V"]).then_some("bsub -V")
    }

    fn call(&self, cluster: &mut Cluster, call: &Call) -> Answer {
        match call.command.as_str() {
            _ if call.args == ["-V"] => Err(Reply::fail(0, "IBM Spectrum LSF 10.1.0.0 (lrm-mock)")),
            "bsub" => bsub::call(cluster, call),
            "bjobs" => bjobs::call(cluster, call),
            "bkill" => bkill(cluster, call),
            "blaunch" => blaunch(cluster, call),
            _ => site::call(cluster, call),
        }
    }

    fn unreachable(&self, cluster: &Cluster, call: &Call, how: Outage) -> Reply {
        let timeout = "Contacting batch daemon: Communication timeout";
        match how {
            Outage::Down => try_again(
                cluster,
                call,
                "LSF is down. Please wait ...".into(),
                "Failed in an LSF library call: LIM is down; try later".into(),
            ),
            _ => Reply::fail(255, timeout),
        }
    }

    fn script(&self, cluster: &mut Cluster, id: JobId) -> Process {
        let submission = cluster.submission(id.number);
        let Some(job) = cluster.model.job(id) else { return Process::default() };
        let (grant, slots) = (cluster.grant(job), slot_hosts(cluster, job));
        let [script, host_file] = ["script", "hostfile"].map(|name| cluster.spool(id).join(name));
        let mut env = cluster.login_env("/usr/local/bin:/usr/bin:/bin");
        env.extend(submission.env.clone());
        let pairs = grant.iter().map(|node| format!("{} {} ", node.name, node.cores));
        set(&mut env, "LSB_JOBID", id.number);
        set(&mut env, "LSB_JOBINDEX", id.index.unwrap_or(0));
        set(&mut env, "LSB_JOBNAME", bjobs::name(cluster, id));
        set(&mut env, "LSB_QUEUE", &job.request.queue);
        set(&mut env, "LSB_HOSTS", slots.join(" "));
        set(&mut env, "LSB_MCPU_HOSTS", pairs.collect::<String>());
        set(&mut env, "LSB_DJOB_HOSTFILE", host_file.display());
        set(&mut env, "LSB_DJOB_NUMPROC LSB_MAX_NUM_PROCESSORS", slots.len());
        set(&mut env, "LS_SUBCWD", submission.cwd.display());
        show_gpus(&mut env, cluster, job, &grant[0].name);
        let file = |options: [&str; 2]| {
            let path = options.into_iter().find_map(|option| submission.attr(option))?;
            let path = path.replace("%J", &id.number.to_string());
            Some(path.replace("%I", &id.index.unwrap_or(0).to_string()).into())
        };
        Process {
            node: grant[0].name.clone(),
            argv: by_shebang(&submission.script, &script),
            env,
            cwd: submission.cwd.join(submission.attr("cwd").unwrap_or(".")),
            fallback_cwd: Some(cluster.host.home.clone()),
            files: vec![(script, submission.script.clone()), (host_file, slots.join("\n") + "\n")],
            stdout: file(["oo", "o"]),
            stderr: file(["eo", "e"]).or(file(["oo", "o"])),
            truncate: submission.attr("oo").is_some(),
            ..Process::default()
        }
    }

    fn stop_signal(&self, _: &Cluster, job: &Job) -> Signal {
        if job.state == State::Ending(End::Walltime) { Signal::USR2 } else { Signal::INT }
    }
}

/// A host's name for each slot.
fn slot_hosts(cluster: &Cluster, job: &Job) -> Vec<String> {
    let hosts = cluster.grant(job).into_iter();
    hosts.flat_map(|node| vec![node.name; node.cores as usize]).collect()
}

fn show_gpus(env: &mut crate::Env, cluster: &Cluster, job: &Job, host: &str) {
    let own = job.shares.iter().filter(|share| cluster.node_name(share.node) == host);
    let gpus = Vec::from_iter(own.flat_map(|share| &share.gpus).map(u32::to_string));
    if !gpus.is_empty() {
        set(env, "CUDA_VISIBLE_DEVICES", gpus.join(","));
    }
}

/// The jobs that `N` or `N[K]` names.
fn named(cluster: &Cluster, text: &str) -> Vec<JobId> {
    let (number, index) = text.trim_end_matches(']').split_once('[').unwrap_or((text, ""));
    let ids = number.parse().map_or(Vec::new(), |number| cluster.ids(number));
    ids.into_iter().filter(|id| index.is_empty() || id.index == index.parse().ok()).collect()
}

fn bkill(cluster: &mut Cluster, call: &Call) -> Answer {
    if let Some(option) = call.args.iter().find(|arg| arg.starts_with('-')) {
        return Err(unsupported(call, option));
    }
    let mut reply = Reply::default();
    for text in &call.args {
        let ids = match text.as_str() {
            "0" => cluster.model.jobs().map(|job| job.id).collect(),
            _ => named(cluster, text),
        };
        if ids.iter().filter_map(|&id| cluster.model.job(id)).any(|job| !job.is_done()) {
            ids.into_iter().for_each(|id| cluster.model.cancel(id));
            reply.stdout += &format!("Job <{text}> is being terminated\n");
        } else {
            let why =
                if ids.is_empty() { "No matching job found" } else { "Job has already finished" };
            reply.stderr += &format!("Job <{text}>: {why}\n");
            reply.code = 255;
        }
    }
    Ok(reply)
}

fn blaunch(cluster: &Cluster, call: &Call) -> Answer {
    let number = call.var("LSB_JOBID").and_then(|id| id.parse().ok());
    let index = call.var("LSB_JOBINDEX").and_then(|index| index.parse().ok()).filter(|&it| it > 0);
    let job = number.and_then(|number| cluster.model.job(JobId { number, index }));
    let job = job.filter(|job| job.state == State::Running);
    let job = job.ok_or_else(|| Reply::fail(255, "lsb_launch(): Failed to get LSB_JOBID"))?;
    let (mut hosts, mut stdin, mut by_shell, mut argv) = (Vec::new(), true, true, &call.args[..]);
    while let [option, rest @ ..] = argv
        && option.starts_with('-')
    {
        argv = rest;
        match (option.as_str(), rest) {
            ("-n", _) => stdin = false,
            ("-no-shell", _) => by_shell = false,
            ("-z", [names, rest @ ..]) => {
                (hosts, argv) = (names.split_whitespace().map(String::from).collect(), rest);
            }
            _ => return Err(unsupported(call, option)),
        }
    }
    if let [host, rest @ ..] = argv
        && hosts.is_empty()
        && cluster.model.node_named(host).is_some()
    {
        (hosts, argv) = (vec![host.clone()], rest);
    }
    let slots = slot_hosts(cluster, job);
    if let Some(host) = hosts.iter().find(|host| !slots.contains(host)) {
        return Err(Reply::fail(255, format!("lsb_launch(): Bad host name <{host}>")));
    }
    let task = |node: String| {
        let mut env = call.env.clone();
        show_gpus(&mut env, cluster, job, &node);
        let argv = if by_shell {
            vec!["/bin/sh".into(), "-c".into(), argv.join(" ")]
        } else {
            argv.into()
        };
        Process { node, argv, env, cwd: call.cwd.clone(), ..Process::default() }
    };
    let tasks = if hosts.is_empty() { slots } else { hosts }.into_iter().map(task).collect();
    Ok(Reply::run(Step {
        job: Some(job.id),
        tasks,
        stdin,
        die_with_launcher: true,
        ..Step::default()
    }))
}
