//! `srun` inside a job: lays a step's tasks out on the job's nodes.

use std::time::Duration;

use super::{count, extra, from_env, job, parse, text, unsupported};
use crate::cluster::Cluster;
use crate::dialect::{Answer, Call, Claim, Ended, Env, Process, Reply, Step, set};
use crate::getopt::Options;
use crate::model::{Exit, Job, State};

const OPTIONS: &str = "c:cpus-per-task= cpu-bind= cpu_bind= D:chdir= e:error= exact exclusive? export= \
    G:gpus= gpus-per-node= gpus-per-task= gres= hint= i:input= I:immediate? J:job-name= jobid= \
    k:no-kill? K:kill-on-bad-exit? m:distribution= mem= mem-per-cpu= mpi= n:ntasks= N:nodes= \
    ntasks-per-node= o:output= overlap O:overcommit Q:quiet u:unbuffered v:verbose w:nodelist= W:wait= whole";

const VARIABLES: &str = "SLURM_JOB_ID:jobid SLURM_NTASKS:ntasks SLURM_CPUS_PER_TASK:cpus-per-task \
    SRUN_CPUS_PER_TASK:cpus-per-task SLURM_KILL_BAD_EXIT:kill-on-bad-exit SLURM_WAIT:wait \
    SLURM_OVERLAP:overlap SLURM_EXACT:exact SLURM_MPI_TYPE:mpi SLURM_NO_KILL:no-kill";

pub(super) fn call(cluster: &mut Cluster, call: &Call) -> Answer {
    let mut given = Options::new();
    let argv = parse(call, OPTIONS, &call.args, &mut given)?;
    let mut options = inherited(call, &given)?;
    options.extend(given);
    if argv.is_empty() {
        return Err(Reply::fail(1, "srun: fatal: No command given to execute."));
    }
    let id = options.get("jobid").ok_or_else(|| unsupported(call, "srun outside a job"))?;
    let is_ours = |job: &&Job| job.state == State::Running && job::own_id(cluster, job) == *id;
    let job = cluster.model.jobs().find(is_ours).ok_or_else(|| {
        Reply::fail(
            1,
            format!(
                "srun: error: Unable to confirm allocation for job {id}: Invalid job id specified"
            ),
        )
    })?;
    let mut warnings = String::new();
    let layout = layout(cluster, call, job, &options, &mut warnings)?;
    let key = (job.id, "steps");
    let number = cluster.notes.get(&key).and_then(|steps| steps.parse().ok()).unwrap_or(0u32);
    let wait =
        options.get("wait").and_then(|seconds| seconds.parse().ok()).filter(|&seconds| seconds > 0);
    let cpus = job::cpus(cluster, job);
    let claim = |part: &Part| Claim {
        node: job.shares[part.position].node,
        cpus: part.cpus,
        out_of: cpus[part.position],
    };
    let overlaps = options.contains_key("overlap");
    // Memory that is counted by the CPU stays with the step that holds the CPU.
    let needs_memory = job::memory_per_cpu(cluster, job).is_some()
        && !options.contains_key("mem")
        && call.var("SLURM_MEM_PER_NODE") != Some("0");
    let if_busy = match overlaps {
        true => Some("Memory required by task is not available"),
        false => options.get("immediate").map(|_| "Requested nodes are busy"),
    };
    let step = Step {
        overlaps,
        if_busy: if_busy
            .map(|why| format!("srun: error: Unable to create step for job {id}: {why}")),
        job: Some(job.id),
        tasks: tasks(cluster, call, job, &options, &layout, number, &argv),
        stdin: options.get("input").is_none_or(|input| input != "none"),
        kill_on_failure: options.get("kill-on-bad-exit").is_some_and(|value| value != "0"),
        wait: wait.map(Duration::from_secs),
        die_with_launcher: true,
        survives: options.get("no-kill").is_some_and(|value| value != "off"),
        claims: layout.iter().filter(|_| !overlaps || needs_memory).map(claim).collect(),
    };
    cluster.notes.insert(key, (number + 1).to_string());
    Ok(Reply { stderr: warnings, ..Reply::run(step) })
}

/// The options that the variables of the job, or of an outer step, stand for.
fn inherited(call: &Call, given: &Options) -> Result<Options, Reply> {
    let fatal = |words: &str| Err(Reply::fail(1, format!("srun: fatal: {words}")));
    let mut options = from_env(call, VARIABLES);
    let tres = call.var("SLURM_TRES_PER_TASK").unwrap_or_default();
    let tres_cpus = tres.split(',').find_map(|item| item.strip_prefix("cpu="));
    if let Some(cpus) = tres_cpus.filter(|_| !given.contains_key("cpus-per-task")) {
        if let Some(other) = call.var("SLURM_CPUS_PER_TASK").filter(|other| *other != cpus) {
            return fatal(&format!(
                "cpus-per-task set by two different environment variables \
                 SLURM_CPUS_PER_TASK={other} != SLURM_TRES_PER_TASK={tres}"
            ));
        }
        options.entry("cpus-per-task".into()).or_insert(cpus.into());
    }
    let memory = call.var("SLURM_MEM_PER_CPU").and(call.var("SLURM_MEM_PER_NODE"));
    if memory.is_some() && !given.keys().any(|name| name.starts_with("mem")) {
        return fatal(
            "SLURM_MEM_PER_CPU, SLURM_MEM_PER_GPU, and SLURM_MEM_PER_NODE are mutually exclusive.",
        );
    }
    Ok(options)
}

/// A step's part of the job's node at `position`.
struct Part {
    position: usize,
    tasks: u32,
    cpus: u32,
}

fn layout(
    cluster: &Cluster,
    call: &Call,
    job: &Job,
    options: &Options,
    warnings: &mut String,
) -> Result<Vec<Part>, Reply> {
    let [nodes, tasks, per_node, per_task] =
        ["nodes", "ntasks", "ntasks-per-node", "cpus-per-task"]
            .map(|name| count(call, options, name));
    let (nodes, tasks, mut per_node, per_task) = (nodes?, tasks?, per_node?, per_task?);
    let refuse = |why| {
        let id = job::own_id(cluster, job);
        Reply::fail(1, format!("srun: error: Unable to create step for job {id}: {why}"))
    };
    let too_many = || refuse("More processors requested than permitted");
    let cpus = job::cpus(cluster, job).into_iter().enumerate();
    let mut parts: Vec<_> =
        cpus.map(|(position, cpus)| Part { position, tasks: 1, cpus }).collect();
    if let Some(list) = options.get("nodelist") {
        // A list with a slash is a file, with a line for each task.
        let lines = || std::fs::read_to_string(call.cwd.join(list)).unwrap_or_default();
        let mut hosts = match list.contains('/') {
            true => lines().lines().map(str::to_owned).collect(),
            false => text::expand_hosts(list).unwrap_or_default(),
        };
        let name = |part: &Part| cluster.node_name(job.shares[part.position].node);
        let is_arbitrary = options.get("distribution").is_some_and(|way| way == "arbitrary");
        for part in parts.iter_mut().filter(|_| is_arbitrary) {
            part.tasks = hosts.iter().filter(|host| *host == name(part)).count() as u32;
        }
        parts.sort_by_key(|part| hosts.iter().position(|host| is_arbitrary && host == name(part)));
        hosts.dedup();
        parts.retain(|part| hosts.iter().any(|host| host == name(part)));
        if parts.len() < hosts.len().max(1) {
            return Err(refuse("Requested node configuration is not available"));
        } else if is_arbitrary {
            return Ok(parts);
        }
    }
    let have = parts.len() as u32;
    if let Some(nodes) = nodes.filter(|&nodes| nodes > have) {
        return Err(Reply::fail(
            1,
            format!("srun: error: Only allocated {have} nodes asked for {nodes}"),
        ));
    }
    let told = call.var("SLURM_JOB_NUM_NODES").and_then(|nodes| nodes.parse().ok());
    let width = nodes.or(told).unwrap_or(have).clamp(1, have);
    let total = tasks.unwrap_or(width.saturating_mul(per_node.unwrap_or(1)));
    if let Some(each) = per_node.take_if(|each| width.saturating_mul(*each) < total) {
        *warnings += &format!(
            "srun: warning: can't honor --ntasks-per-node set to {each} which doesn't match the requested \
             tasks {total} with the maximum number of requested nodes {width}. Ignoring --ntasks-per-node.\n"
        );
    }
    parts.truncate(width.min(total) as usize);
    let room = |part: &Part| match options.contains_key("overcommit") {
        true => per_node.unwrap_or(512),
        false => (part.cpus / per_task.unwrap_or(1)).min(per_node.unwrap_or(u32::MAX)),
    };
    if parts.iter().any(|part| room(part) == 0) {
        return Err(too_many());
    }
    for _ in parts.len() as u32..total {
        let open = parts.iter_mut().filter(|part| part.tasks < room(part));
        open.min_by_key(|part| part.tasks).ok_or_else(too_many)?.tasks += 1;
    }
    if per_task.is_some() && options.contains_key("whole") {
        *warnings += "srun: Ignoring --whole since -c/--cpus-per-task used\n";
    }
    if per_task.is_some() || options.contains_key("exact") || options.contains_key("exclusive") {
        parts.iter_mut().for_each(|part| {
            part.cpus = part.cpus.min(part.tasks.saturating_mul(per_task.unwrap_or(1)))
        });
    }
    Ok(parts)
}

fn tasks(
    cluster: &Cluster,
    call: &Call,
    job: &Job,
    options: &Options,
    layout: &[Part],
    step: u32,
    argv: &[String],
) -> Vec<Process> {
    let mut env = call.env.clone();
    let export = options.get("export").map_or("ALL", String::as_str);
    if !export.split(',').any(|item| item == "ALL") {
        env.retain(|name, _| {
            name.starts_with("SLURM") || export.split(',').any(|item| item == name)
        });
    }
    export
        .split(',')
        .filter_map(|item| item.split_once('='))
        .for_each(|(name, value)| set(&mut env, name, value));
    let counts: Vec<_> = layout.iter().map(|part| part.tasks).collect();
    let nodes = layout.iter().map(|part| job.shares[part.position].node);
    set(&mut env, "SLURM_STEP_ID SLURM_STEPID", step);
    set(&mut env, "SLURM_STEP_NODELIST", text::host_list(&cluster.profile.nodes.prefix, nodes));
    set(&mut env, "SLURM_STEP_NUM_NODES SLURM_NNODES", layout.len());
    set(&mut env, "SLURM_STEP_NUM_TASKS SLURM_NTASKS SLURM_NPROCS", counts.iter().sum::<u32>());
    set(&mut env, "SLURM_STEP_TASKS_PER_NODE SLURM_TASKS_PER_NODE", text::counts(&counts));
    for (option, name) in
        [("cpus-per-task", "SLURM_CPUS_PER_TASK"), ("ntasks-per-node", "SLURM_NTASKS_PER_NODE")]
    {
        env.extend(options.get(option).map(|value| (name.into(), value.clone())));
    }
    if let Some(cpus) = options.get("cpus-per-task") {
        set(&mut env, "SLURM_TRES_PER_TASK", format!("cpu={cpus}"));
    }
    set(&mut env, "SLURM_DISTRIBUTION", "cyclic");
    set(&mut env, "SLURM_LAUNCH_NODE_IPADDR SLURM_SRUN_COMM_HOST", "127.0.0.1");
    set(&mut env, "SLURM_SRUN_COMM_PORT SLURM_STEP_LAUNCHER_PORT", 0);
    let mpi = options.get("mpi").cloned().or(extra(cluster).mpi_default);
    let has_pmix = mpi.as_ref().is_some_and(|mpi| mpi.starts_with("pmix"));
    env.extend(mpi.map(|mpi| ("SLURM_MPI_TYPE".into(), mpi)));
    let mut tasks = Vec::new();
    for (node_id, part) in layout.iter().enumerate() {
        let node = cluster.node_name(job.shares[part.position].node);
        let ranks = tasks.len()..tasks.len() + part.tasks as usize;
        job::set_node(&mut env, cluster, job, part.position, part.cpus * job::stride(cluster, job));
        set(&mut env, "SLURM_NODEID", node_id);
        set(
            &mut env,
            "SLURM_GTIDS",
            ranks.clone().map(|rank| rank.to_string()).collect::<Vec<_>>().join(","),
        );
        for (local, rank) in ranks.enumerate() {
            set(&mut env, "SLURM_LOCALID", local);
            set(&mut env, "SLURM_PROCID", rank);
            if has_pmix {
                set_pmix(&mut env, &format!("{}.{step}", job::own_id(cluster, job)), node, rank);
            }
            let file = |name| {
                options
                    .get(name)
                    .map(|pattern| job::file_name(cluster, job, pattern, node, rank).into())
            };
            tasks.push(Process {
                node: node.into(),
                argv: argv.into(),
                env: env.clone(),
                cwd: options.get("chdir").map_or(call.cwd.clone(), |dir| call.cwd.join(dir)),
                fallback_cwd: Some("/tmp".into()),
                stdout: file("output"),
                stderr: file("error").or_else(|| file("output")),
                ..Process::default()
            });
        }
    }
    tasks
}

/// No server stands behind these.
fn set_pmix(env: &mut Env, step: &str, node: &str, rank: usize) {
    set(env, "PMIX_GDS_MODULE", "shmem2,hash");
    set(env, "PMIX_HOSTNAME", node);
    set(env, "PMIX_NAMESPACE", format!("slurm.pmix.{step}"));
    set(env, "PMIX_RANK", rank);
    set(env, "PMIX_SECURITY_MODE", "munge,native");
    set(env, "PMIX_SERVER_TMPDIR", format!("/var/lib/slurm/slurmd/{node}/pmix.{step}/"));
    let addresses =
        "PMIX_SERVER_URI2 PMIX_SERVER_URI21 PMIX_SERVER_URI3 PMIX_SERVER_URI4 PMIX_SERVER_URI41";
    set(env, addresses, "pmix-server.1;tcp4://127.0.0.1:0");
    set(env, "PMIX_VERSION", "5.0.7a1");
    set(env, "OMPI_MCA_orte_precondition_transports", "0000000300000000-0000000300000000");
    set(env, "SLURM_PMIXP_ABORT_AGENT_PORT", 0);
    set(env, "SLURM_PMIX_MAPPING_SERV", "(vector,(0,1,1))");
}

pub(super) fn ended(ends: &[Ended]) -> Reply {
    let mut reply = Reply::default();
    for (rank, Ended { node, result }) in ends.iter().enumerate() {
        let exit = result.clone().unwrap_or_else(|failure| {
            let (path, why) = (failure.path.display(), failure.why);
            reply.stderr += &format!("slurmstepd-{node}: error: execve(): {path}: {why}\n");
            Exit::Code(2)
        });
        reply.code = reply.code.max(exit.code());
        let how = match exit {
            Exit::Code(0) => continue,
            Exit::Code(code) => format!("Exited with exit code {code}"),
            Exit::Signal(signal) => text::signal_name(signal).into(),
        };
        reply.stderr += &format!("srun: error: {node}: task {rank}: {how}\n");
    }
    reply
}
