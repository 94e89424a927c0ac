//! A scheduler like Cobalt on a Blue Gene/P. It was not recorded, so its wording is a likeness.

use std::time::Duration;

use crate::cluster::{Cluster, Submission};
use crate::dialect::{
    Answer, Call, Dialect, Outage, Process, Reply, Role, Step, by_shebang, clock,
};
use crate::getopt::{self, Options};
use crate::model::{Job, JobId, Obstacle, Refusal, Request, Shape, State};
use crate::profile::Span;

const QSUB: &str = "n:nodecount= t:time= q:queue= A:project= mode= jobname= O:outputprefix= o:output= \
    e:error= cwd= env= proccount= h:held debuglog= kernel=";

pub(crate) struct Cobalt;

impl Dialect for Cobalt {
    fn commands(&self) -> &'static [(&'static str, Role)] {
        &[
            ("qsub", Role::Submit),
            ("qstat", Role::Status),
            ("qdel", Role::Server),
            ("partlist", Role::Server),
            ("cobalt-mpirun", Role::Launch),
        ]
    }

    fn call(&self, cluster: &mut Cluster, call: &Call) -> Answer {
        match call.command.as_str() {
            "qsub" => qsub(cluster, call),
            "qstat" => qstat(cluster, call),
            "qdel" => qdel(cluster, call),
            "partlist" => Ok(partlist(cluster)),
            _ => mpirun(cluster, call),
        }
    }

    fn unreachable(&self, _: &Cluster, _: &Call, how: Outage) -> Reply {
        match how {
            Outage::Down => Reply::fail(1, "Failed to connect to queue manager"),
            _ => Reply::fail(1, "Error communicating with queue manager: timed out"),
        }
    }

    fn script(&self, cluster: &mut Cluster, id: JobId) -> Process {
        let submission = cluster.submission(id.number);
        let nodes = cluster.model.job(id).map(|job| node_names(cluster, job)).unwrap_or_default();
        let [script, node_file] = ["script", "nodefile"].map(|name| cluster.spool(id).join(name));
        let mut env = cluster.login_env("/usr/local/bin:/usr/bin:/bin");
        env.extend(submission.env.clone());
        env.insert("COBALT_JOBID".into(), id.number.to_string());
        env.insert("COBALT_NODEFILE".into(), node_file.display().to_string());
        env.insert("COBALT_PARTSIZE".into(), nodes.len().to_string());
        env.insert("COBALT_JOBSIZE".into(), nodes.len().to_string());
        if !partition_sizes(cluster).is_empty() {
            env.insert("COBALT_PARTNAME".into(), partition(&nodes));
        }
        let walltime = cluster.model.job(id).and_then(|job| job.request.walltime);
        let end = cluster.date(cluster.model.now() + walltime.unwrap_or_default());
        env.insert("COBALT_ENDTIME".into(), end.timestamp().as_second().to_string());
        let prefix = submission.attr("outputprefix").map_or(id.number.to_string(), String::from);
        let file =
            |kind| submission.attr(kind).map_or(format!("{prefix}.{kind}"), String::from).into();
        Process {
            node: nodes.first().cloned().unwrap_or_default(),
            argv: [by_shebang(&submission.script, &script), submission.args.clone()].concat(),
            env,
            cwd: submission.cwd.join(submission.attr("cwd").unwrap_or(".")),
            files: vec![(script, submission.script.clone()), (node_file, nodes.join("\n") + "\n")],
            stdout: Some(file("output")),
            stderr: Some(file("error")),
            ..Process::default()
        }
    }
}

fn node_names(cluster: &Cluster, job: &Job) -> Vec<String> {
    job.shares.iter().map(|share| cluster.node_name(share.node).into()).collect()
}

fn parse(
    call: &Call,
    spec: &str,
    args: &[String],
    options: &mut Options,
) -> Result<Vec<String>, Reply> {
    let usage = |error| Reply::fail(2, format!("{}: error: {error}", call.command));
    getopt::parse(spec, args, call.command == "qsub", options).map_err(usage)
}

/// Minutes, or `HH:MM:SS`.
fn parse_time(text: &str) -> Option<Duration> {
    let parts = text.split(':').map(|part| part.parse::<u32>().ok().map(u64::from));
    let seconds = match parts.collect::<Option<Vec<_>>>()?[..] {
        [minutes] => minutes * 60,
        [hours, minutes, seconds] => hours * 3600 + minutes * 60 + seconds,
        _ => return None,
    };
    (seconds > 0).then_some(Duration::from_secs(seconds))
}

fn qsub(cluster: &mut Cluster, call: &Call) -> Answer {
    let fail = |message: &str| Reply::fail(1, message);
    let operands = parse(call, QSUB, &call.args, &mut Options::new())?;
    let (path, args) = operands.split_first().ok_or_else(|| fail("No executable specified"))?;
    let script =
        call.script(Some(path), |_| fail(&format!("command {path} not found, or is not a file")))?;
    let directives = script.lines().filter_map(|line| line.strip_prefix("#COBALT"));
    let mut options = Options::new();
    parse(
        call,
        QSUB,
        &directives.filter_map(shlex::split).flatten().collect::<Vec<_>>(),
        &mut options,
    )?;
    parse(call, QSUB, &call.args, &mut options)?;
    let get = |name: &str| options.get(name).map(String::as_str);
    let nodes = get("nodecount").and_then(|count| count.parse().ok()).filter(|&count| count > 0);
    let nodes = nodes.ok_or_else(|| fail("'nodecount' not provided, or not a positive number"))?;
    let walltime = get("time").and_then(parse_time);
    let walltime =
        walltime.ok_or_else(|| fail("'time' not provided, or not minutes or HH:MM:SS"))?;
    if let Some(mode) = get("mode").filter(|mode| !["script", "smp", "dual", "vn"].contains(mode)) {
        return Err(fail(&format!("Specified mode '{mode}' not valid")));
    }
    let queue = get("queue").unwrap_or(cluster.default_queue()).to_owned();
    let mut request = Request::new(&queue, Shape::nodes(nodes, cluster.profile.nodes.cores));
    request.walltime = Some(walltime);
    request.blocked = get("held").map(|_| Obstacle::Held);
    match cluster.model.obstacle(&request) {
        None | Some(Obstacle::QueueStopped) => {}
        Some(Obstacle::QueueTime) => {
            return Err(fail(&format!("Walltime greater than the '{queue}' queue max walltime")));
        }
        Some(_) => return Err(fail("node count out of realistic range")),
    }
    let pairs = get("env").unwrap_or("").split(':').filter_map(|pair| pair.split_once('='));
    let submission = Submission {
        name: get("jobname").unwrap_or("N/A").into(),
        script: script.into(),
        args: args.into(),
        env: pairs.map(|(name, value)| (name.into(), value.into())).collect(),
        cwd: call.cwd.clone(),
        attrs: options,
    };
    let multiple = cluster.model.policy().node_multiple.unwrap_or(1);
    let number = cluster.submit(call, submission, request).map_err(|why| {
        fail(&match why {
            Refusal::UnknownQueue => format!("Queue '{queue}' does not exist"),
            Refusal::QueueClosed => format!("The '{queue}' queue is not accepting jobs"),
            Refusal::QueueJobLimit(most) | Refusal::UserJobLimit(most) => {
                format!("The limit of {most} jobs per user in the '{queue}' queue has been reached")
            }
            Refusal::NodeCount | Refusal::ArrayLimit(_) => {
                format!("No partition has {nodes} nodes: sizes are multiples of {multiple}")
            }
            Refusal::Site(words) => words,
        })
    })?;
    Ok(Reply::out(format!("{number}\n")))
}

/// Rows under a heading and a rule.
fn table(rows: &[Vec<String>]) -> Reply {
    let width = |column: usize| rows.iter().map(|row| row[column].len() + 2).max().unwrap_or(0);
    let widths = Vec::from_iter((0..rows[0].len()).map(width));
    let line = |row: &Vec<String>| {
        row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect()
    };
    let mut lines: Vec<String> = rows.iter().map(line).collect();
    lines.insert(1, "=".repeat(widths.iter().sum()));
    Reply::out(lines.join("\n") + "\n")
}

fn cells(text: &str) -> Vec<String> {
    text.split(' ').map(String::from).collect()
}

fn job_cell(cluster: &Cluster, job: &Job, column: &str) -> String {
    let submission = cluster.submission(job.id.number);
    match (column, job.state) {
        ("JobID", _) => job.id.number.to_string(),
        ("User", _) => cluster.host.user.clone(),
        ("WallTime", _) => clock(job.request.walltime.unwrap_or_default()),
        ("Nodes", _) => job.request.shape.chunks()[0].count.to_string(),
        ("State", State::Pending) if job.blocked == Some(Obstacle::Held) => "user_hold".into(),
        ("State", State::Pending) => "queued".into(),
        ("State", State::Booting) => "starting".into(),
        ("State", State::Running) => "running".into(),
        ("State", _) => "killing".into(),
        ("Location", _) => partition(&node_names(cluster, job)),
        ("JobName", _) => submission.name.clone(),
        ("Queue", _) => job.request.queue.clone(),
        ("Project", _) => submission.attr("project").unwrap_or("None").into(),
        _ => "-".into(),
    }
}

fn partition(nodes: &[String]) -> String {
    nodes.first().map_or("None".into(), |first| format!("{first}-{}", nodes.len()))
}

fn qstat(cluster: &Cluster, call: &Call) -> Answer {
    let mut options = Options::new();
    let ids = parse(call, "f:full u:user= Q:queues header=", &call.args, &mut options)?;
    if options.contains_key("queues") {
        return Ok(queues(cluster));
    }
    let mut columns = cells("JobID User WallTime Nodes State Location");
    columns.extend(options.contains_key("full").then(|| "JobName".into()));
    let columns = options.get("header").map_or(columns, |names| cells(&names.replace(':', " ")));
    let mine = options.get("user").is_none_or(|user| *user == cluster.host.user);
    let named = |job: &&Job| ids.is_empty() || ids.contains(&job.id.number.to_string());
    let mut rows = vec![columns.clone()];
    for job in cluster.model.jobs().filter(|job| mine && !job.is_done()).filter(named) {
        rows.push(columns.iter().map(|column| job_cell(cluster, job, column)).collect());
    }
    if !ids.is_empty() && rows.len() == 1 {
        return Err(Reply { code: 1, ..Reply::default() });
    }
    Ok(table(&rows))
}

fn queues(cluster: &Cluster) -> Reply {
    let heading = "Name Users MinTime MaxTime MaxRunning MaxQueued MaxUserNodes MaxNodeHours TotalNodes State";
    let time = |span: Option<Span>| span.map_or("None".into(), |span| clock(span.0));
    let count = |count: Option<u32>| count.map_or("None".into(), |count| count.to_string());
    let rows = cluster.profile.queues.iter().map(|queue| {
        let state = if queue.closed {
            "draining"
        } else if queue.stopped {
            "stopped"
        } else {
            "running"
        };
        let (name, most, jobs, nodes) =
            (&queue.name, time(queue.max_time), count(queue.max_jobs), count(queue.max_nodes));
        cells(&format!("{name} None None {most} None {jobs} {nodes} None None {state}"))
    });
    table(&Vec::from_iter([cells(heading)].into_iter().chain(rows)))
}

/// Each is twice the last. There are none on a plain cluster.
fn partition_sizes(cluster: &Cluster) -> Vec<u32> {
    let sizes =
        std::iter::successors(cluster.model.policy().node_multiple, |size| size.checked_mul(2));
    sizes.take_while(|size| (1..=cluster.profile.nodes.count).contains(size)).collect()
}

fn partlist(cluster: &Cluster) -> Reply {
    let queues = Vec::from_iter(cluster.profile.queues.iter().map(|queue| &*queue.name)).join(":");
    let mut rows = vec![cells("Name Queue State Backfill")];
    for size in partition_sizes(cluster).into_iter().rev() {
        for nodes in cluster.model.nodes().chunks_exact(size as usize) {
            let state =
                if nodes.iter().any(|node| node.used_cores() > 0) { "busy" } else { "idle" };
            rows.push(cells(&format!("{}-{size} {queues} {state} -", nodes[0].spec.name)));
        }
    }
    table(&rows)
}

fn qdel(cluster: &mut Cluster, call: &Call) -> Answer {
    let ids = parse(call, "", &call.args, &mut Options::new())?;
    let numbers = ids.iter().map(|id| id.parse().ok()).collect::<Option<Vec<u64>>>();
    let numbers = numbers
        .filter(|all| !all.is_empty())
        .ok_or_else(|| Reply::fail(1, "jobid must be an integer"))?;
    let mut deleted = String::new();
    for id in numbers.into_iter().map(|number| JobId { number, index: None }) {
        if cluster.model.job(id).is_some_and(|job| !job.is_done()) {
            cluster.model.cancel(id);
            deleted += &format!("{:<7}{}\n", id.number, cluster.host.user);
        }
    }
    let heading =
        if deleted.is_empty() { "" } else { "      Deleted Jobs\nJobID  User\n=============\n" };
    Ok(Reply::out(format!("{heading}{deleted}")))
}

/// Deals `-np` ranks to the job's nodes in turn.
fn mpirun(cluster: &Cluster, call: &Call) -> Answer {
    let fail = |message: &str| Reply::fail(1, format!("cobalt-mpirun: {message}"));
    let number = call.var("COBALT_JOBID").and_then(|id| id.parse().ok());
    let job = number.and_then(|number| cluster.model.job(JobId { number, index: None }));
    let job = job
        .filter(|job| job.state == State::Running)
        .ok_or_else(|| fail("must be run from a script job"))?;
    let nodes = node_names(cluster, job);
    let (mut ranks, mut cwd, mut env) = (nodes.len(), call.cwd.clone(), call.env.clone());
    let mut argv = &call.args[..];
    while let [option, value, rest @ ..] = argv
        && option.starts_with('-')
    {
        match option.as_str() {
            "-np" | "-n" => ranks = value.parse().unwrap_or(0),
            "-cwd" => cwd.push(value),
            "-env" => {
                env.extend(value.split_once('=').map(|(name, value)| (name.into(), value.into())))
            }
            "-mode" | "-verbose" => {}
            _ => return Err(fail(&format!("unknown option {option}"))),
        }
        argv = rest;
    }
    if argv.is_empty() || ranks == 0 || ranks as u64 > job.request.shape.cores() {
        return Err(fail(
            "expected -np N PROGRAM, with no more ranks than the partition has cores",
        ));
    }
    let task = |node: &String| Process {
        node: node.clone(),
        argv: argv.into(),
        env: env.clone(),
        cwd: cwd.clone(),
        ..Process::default()
    };
    let tasks = nodes.iter().cycle().take(ranks).map(task).collect();
    Ok(Reply::run(Step { job: Some(job.id), tasks, die_with_launcher: true, ..Step::default() }))
}
