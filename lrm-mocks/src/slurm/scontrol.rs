//! `scontrol`: the main fields of jobs, partitions and nodes; host lists; hold and release.

use super::job::{self, Selector};
use super::{CLUSTER, accounting, extra, query, sinfo, squeue, text, unsupported, version};
use crate::cluster::{Cluster, HEAD};
use crate::dialect::{Answer, Call, Reply};
use crate::model::{Job, Node, Obstacle, Queue, State};

pub(super) fn ping(state: &str) -> Reply {
    Reply::out(format!("Slurmctld(primary) at {HEAD} is {state}\n"))
}

pub(super) fn call(cluster: &mut Cluster, call: &Call) -> Answer {
    let (options, words) = query(cluster, call, "a:all d:details o:oneliner Q:quiet", "")?;
    let word = |at: usize| words.get(at).map(String::as_str);
    let (model, name) = (&cluster.model, word(2));
    let wanted = |actual: &str| name.is_none_or(|name| name == actual);
    let records: Vec<_> = match (word(0).unwrap_or(""), word(1).unwrap_or("")) {
        ("ping", _) => return Ok(ping("UP")),
        ("show", "hostnames" | "hostname") => {
            let list = name.or(call.var("SLURM_JOB_NODELIST")).unwrap_or("");
            let hosts = text::expand_hosts(list).filter(|hosts| !hosts.is_empty());
            let hosts = hosts.ok_or_else(|| Reply::fail(1, format!("Invalid hostlist: {list}")))?;
            return Ok(Reply::out(hosts.join("\n") + "\n"));
        }
        ("show", "config") => return Ok(Reply::out(config(cluster))),
        (verb @ ("hold" | "release"), id) => {
            let held = (verb == "hold").then_some(Obstacle::Held);
            let changes = |job: &&Job| {
                job.state == State::Pending
                    && (job.blocked == Some(Obstacle::Held)) != held.is_some()
            };
            let ids: Vec<_> =
                jobs(cluster, Some(id))?.into_iter().filter(changes).map(|job| job.id).collect();
            ids.into_iter().for_each(|id| cluster.model.requeue(id, held.clone()));
            return Ok(Reply::default());
        }
        ("show", "job" | "jobs" | "jobid") => {
            jobs(cluster, name)?.into_iter().map(|job| show_job(cluster, job)).collect()
        }
        ("show", "partition" | "partitions") => model
            .queues()
            .iter()
            .filter(|queue| wanted(&queue.name))
            .map(|queue| show_partition(cluster, queue))
            .collect(),
        ("show", "node" | "nodes") => model
            .nodes()
            .iter()
            .filter(|node| wanted(&node.spec.name))
            .map(|node| show_node(cluster, node))
            .collect(),
        _ => return Err(unsupported(call, &format!("`{}`", words.join(" ")))),
    };
    if records.is_empty() {
        let Some(name) = name else { return Ok(Reply::out("No jobs in the system\n")) };
        let kind = if words[1].starts_with('p') { "Partition" } else { "Node" };
        return Err(Reply { code: 1, ..Reply::out(format!("{kind} {name} not found\n")) });
    }
    let (between, after) =
        if options.contains_key("oneliner") { (" ", "\n") } else { ("\n   ", "\n\n") };
    Ok(Reply::out(records.iter().map(|lines| lines.join(between) + after).collect::<String>()))
}

fn jobs<'a>(cluster: &'a Cluster, id: Option<&str>) -> Result<Vec<&'a Job>, Reply> {
    let Some(id) = id else { return Ok(job::known(cluster).collect()) };
    let found = Selector::parse(id)
        .map(|id| job::known(cluster).filter(|job| id.matches(cluster, job)).collect::<Vec<_>>());
    found.filter(|jobs| !jobs.is_empty()).ok_or_else(|| Reply::fail(1, squeue::UNKNOWN_JOB))
}

fn show_job(cluster: &Cluster, job: &Job) -> Vec<String> {
    let (submission, request, host) =
        (cluster.submission(job.id.number), &job.request, &cluster.host);
    let attr = |name| submission.attr(name).unwrap_or("(null)");
    let number = |name| submission.attr(name).unwrap_or("1");
    let date =
        |time: Option<_>| time.map_or("Unknown".into(), |time| job::date(cluster, Some(time)));
    let element =
        job.id.index.map(|index| format!("ArrayJobId={} ArrayTaskId={index} ", job.id.number));
    let cpus = request.shape.cores().max(job::cpus(cluster, job).iter().sum::<u32>().into());
    let (used, limit) = (job::run_time(cluster, job), request.walltime.unwrap_or(text::UNLIMITED));
    let (nodes, [stdout, stderr]) = (job::node_list(cluster, job), job::outputs(cluster, job));
    let requeue = u8::from(request.requeue);
    vec![
        format!(
            "JobId={} {}JobName={}",
            job::own_id(cluster, job),
            element.unwrap_or_default(),
            submission.name
        ),
        format!("UserId={0}({1}) GroupId={0}({1}) MCS_label=N/A", host.user, host.uid),
        format!("Priority=1 Nice=0 Account={} QOS={}", attr("account"), attr("qos")),
        format!(
            "JobState={} Reason={} Dependency=(null)",
            job::state(job)[1],
            job::reason(cluster, job).replace(' ', "_")
        ),
        format!(
            "Requeue={requeue} Restarts={} BatchFlag=1 Reboot=0 ExitCode={}",
            job.restarts,
            job::exit_code(job)
        ),
        format!(
            "RunTime={} TimeLimit={} TimeMin=N/A",
            text::long_time(used),
            text::long_time(limit)
        ),
        format!("SubmitTime={0} EligibleTime={0}", date(Some(job.submitted))),
        format!(
            "StartTime={} EndTime={} Deadline=N/A",
            date(job.started),
            date(job::end_time(job))
        ),
        format!("Partition={} AllocNode:Sid={HEAD}:0", job::partitions(cluster, job)),
        format!("NodeList={nodes}"),
        format!(
            "NumNodes={} NumCPUs={cpus} NumTasks={} CPUs/Task={} ReqB:S:C:T=0:0:*:*",
            job::width(cluster, job),
            number("ntasks"),
            number("cpus-per-task")
        ),
        match job::memory_per_cpu(cluster, job) {
            Some(size) => format!("MinMemoryCPU={size}M"),
            None => format!("MinMemoryNode={}", submission.attr("mem").unwrap_or("0")),
        },
        format!("Command={}", attr("command")),
        format!("WorkDir={}", job::work_dir(cluster, job).display()),
        format!("StdErr={}", stderr.display()),
        "StdIn=/dev/null".into(),
        format!("StdOut={}", stdout.display()),
    ]
}

fn show_partition(cluster: &Cluster, queue: &Queue) -> Vec<String> {
    let all: Vec<_> = (0..cluster.model.nodes().len()).collect();
    let [state, sharing, nodes] = ['a', 'h', 'N']
        .map(|letter| sinfo::field(cluster, queue, &all, letter).unwrap_or_default());
    let default = if queue.name == cluster.default_queue() { "YES" } else { "NO" };
    let most = queue.max_nodes.map_or("UNLIMITED".into(), |most| most.to_string());
    let longest = text::long_time(queue.max_time.unwrap_or(text::UNLIMITED));
    let cpus = all.len() * cluster.profile.nodes.cores as usize;
    let (usable, memory) =
        (cluster.model.nodes()[0].spec.cores as usize, cluster.profile.nodes.memory_mb);
    vec![
        format!("PartitionName={}", queue.name),
        "AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL".into(),
        format!("AllocNodes=ALL Default={default} QoS=N/A"),
        format!("DefaultTime={}", queue.default_time.map_or("NONE".into(), text::long_time)),
        format!(
            "MaxNodes={most} MaxTime={longest} MinNodes={} LLN=NO MaxCPUsPerNode=UNLIMITED",
            queue.min_nodes.or(cluster.model.policy().min_nodes).unwrap_or(0)
        ),
        format!("Nodes={nodes}"),
        format!("OverSubscribe={sharing}"),
        format!("State={} TotalCPUs={cpus} TotalNodes={}", state.to_uppercase(), all.len()),
        // The cluster's DefMemPerCPU does not show here.
        "DefMemPerNode=UNLIMITED MaxMemPerNode=UNLIMITED".into(),
        format!(
            "TRES=cpu={0},mem={1}M,node={2},billing={0}",
            usable * all.len(),
            memory * all.len() as u64,
            all.len()
        ),
    ]
}

fn show_node(cluster: &Cluster, node: &Node) -> Vec<String> {
    let (spec, site, cpus) = (&node.spec, extra(cluster), cluster.profile.nodes.cores);
    let partitions: Vec<_> = cluster.model.queues().iter().map(|queue| &*queue.name).collect();
    let lines = [
        format!("NodeName={} CoresPerSocket={}", spec.name, cpus / site.threads()),
        format!("CPUAlloc={} CPUEfctv={} CPUTot={cpus}", sinfo::allocated(node), spec.cores),
        if spec.gpus > 0 { format!("Gres=gpu:{}", spec.gpus) } else { "Gres=(null)".into() },
        format!(
            "RealMemory={} AllocMem={} Sockets=1 Boards=1",
            spec.memory_mb,
            node.used_memory_mb()
        ),
    ];
    let kept = (site.core_spec > 0).then(|| {
        let list = text::ranges(&(spec.cores..cpus).collect::<Vec<_>>());
        format!("CoreSpecCount={} CPUSpecList={list}", site.core_spec)
    });
    let more = [
        format!("State={} ThreadsPerCore={}", sinfo::state(node)[1].to_uppercase(), site.threads()),
        format!("Partitions={}", partitions.join(",")),
        format!("CfgTRES=cpu={0},mem={1}M,billing={0}", spec.cores, spec.memory_mb),
    ];
    lines.into_iter().chain(kept).chain(more).collect()
}

fn config(cluster: &Cluster) -> String {
    let (scheduler, site) = (&cluster.profile.scheduler, extra(cluster));
    let [enforced, storage] = match accounting::is_on(&site) {
        true => ["associations,limits,qos", "accounting_storage/slurmdbd"],
        false => ["none", "(null)"],
    };
    let (default_memory, consumed) = match site.def_mem_per_cpu_mb {
        Some(size) => (("DefMemPerCPU", size.to_string()), "CR_CORE_MEMORY"),
        None => (("DefMemPerNode", "UNLIMITED".into()), "CR_CORE"),
    };
    let settings = [
        ("AccountingStorageEnforce", enforced.into()),
        ("AccountingStorageType", storage.into()),
        ("ClusterName", CLUSTER.into()),
        default_memory,
        ("EnforcePartLimits", "NO".into()),
        ("KillWait", format!("{} sec", scheduler.grace.0.as_secs())),
        ("MaxArraySize", cluster.model.policy().max_array.unwrap_or(4_000_001).to_string()),
        ("MaxMemPerNode", "UNLIMITED".into()),
        ("MinJobAge", format!("{} sec", scheduler.keep_finished.0.as_secs())),
        ("MpiDefault", site.mpi_default.unwrap_or("(null)".into())),
        ("SelectType", "select/cons_tres".into()),
        ("SelectTypeParameters", consumed.into()),
        ("SLURM_VERSION", version(cluster).into()),
    ];
    let now = job::date(cluster, Some(cluster.model.now()));
    let lines = settings.map(|(name, value)| format!("{name:23} = {value}\n"));
    format!("Configuration data as of {now}\n{}", lines.concat())
}
