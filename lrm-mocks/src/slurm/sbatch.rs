//! `sbatch`: directives, then variables, then arguments, make a request.

use std::path::Path;
use std::time::Duration;

use rustix::process::Signal;

use super::{CLUSTER, accounting, check_cluster, from_env, job, parse, shape, text, unsupported};
use crate::cluster::{Cluster, Submission};
use crate::dialect::{Answer, Call, Env, Reply, Scope, directive_lines};
use crate::getopt::Options;
use crate::model::{Array, Obstacle, Refusal, Request, State};

const OPTIONS: &str = "a:array= A:account= b:begin= c:cpus-per-task= C:constraint= comment= \
    d:dependency= D:chdir= e:error= exclusive? export= get-user-env? G:gpus= gpus-per-node= \
    gpus-per-task= gres= H:hold hint= i:input= J:job-name= k:no-kill? L:licenses= m:distribution= M:clusters= \
    mail-type= mail-user= mem= mem-per-cpu= mincpus= n:ntasks= N:nodes= nice? no-requeue \
    ntasks-per-core= ntasks-per-node= tasks-per-node= o:output= open-mode= p:partition= parsable \
    propagate? q:qos= Q:quiet requeue reservation= s:oversubscribe signal= t:time= test-only \
    threads-per-core= time-min= tmp= v:verbose w:nodelist= W:wait wckey= wrap= x:exclude=";

const VARIABLES: &str = "SBATCH_ACCOUNT:account SBATCH_ARRAY_INX:array SBATCH_CONSTRAINT:constraint \
    SBATCH_ERROR:error SBATCH_EXCLUSIVE:exclusive SBATCH_EXPORT:export SBATCH_GPUS:gpus \
    SBATCH_GPUS_PER_NODE:gpus-per-node SBATCH_GRES:gres SBATCH_JOB_NAME:job-name \
    SBATCH_MEM_PER_CPU:mem-per-cpu SBATCH_MEM_PER_NODE:mem SBATCH_NO_REQUEUE:no-requeue \
    SBATCH_OUTPUT:output SBATCH_PARTITION:partition SBATCH_QOS:qos SBATCH_RESERVATION:reservation \
    SBATCH_SIGNAL:signal SBATCH_TIMELIMIT:time SBATCH_WAIT:wait \
    SLURM_CLUSTERS:clusters SBATCH_CLUSTERS:clusters SLURM_HINT:hint SBATCH_HINT:hint \
    SBATCH_THREADS_PER_CORE:threads-per-core SBATCH_NO_KILL:no-kill";

pub(super) const FAILED: &str = "sbatch: error: Batch job submission failed: ";
pub(super) const NO_SUCH_NODES: &str = "Requested node configuration is not available";
const BAD_PARTITION: &str = "Invalid partition name specified";
const BAD_ARRAY: &str = "Invalid job array specification";

pub(super) fn error(code: i32, lines: &str) -> Reply {
    let lines: Vec<_> = lines.lines().map(|line| format!("sbatch: error: {line}")).collect();
    Reply::fail(code, lines.join("\n"))
}

pub(super) fn invalid(option: &str) -> Reply {
    error(255, &format!("Invalid --{option} specification"))
}

/// The controller's refusal: perhaps some detail, then its reason.
pub(super) fn refuse(options: &Options, detail: &str, reason: &str) -> Reply {
    let is_test = options.contains_key("test-only");
    let is_told = !detail.is_empty() && (!is_test || reason != NO_SUCH_NODES);
    let detail = if is_told { error(1, detail).stderr } else { String::new() };
    let lead = if is_test { "allocation failure: " } else { FAILED };
    Reply::fail(1, format!("{detail}{lead}{reason}"))
}

pub(super) fn call(cluster: &mut Cluster, call: &Call) -> Answer {
    let mut given = Options::new();
    let operands = parse(call, OPTIONS, &call.args, &mut given)?;
    let path = operands.first().map(String::as_str);
    let (script, default_name) = match (given.get("wrap"), path) {
        (Some(_), Some(_)) => {
            return Err(error(1, "Script arguments not permitted with --wrap option"));
        }
        (Some(line), None) => {
            (format!("#!/bin/sh\n# This script was created by sbatch --wrap.\n\n{line}\n"), "wrap")
        }
        (None, _) => {
            let unreadable =
                |_: &str| error(1, &format!("Unable to open file {}", path.unwrap_or("")));
            let name = path.and_then(|path| Path::new(path).file_name()?.to_str());
            (call.script(path, unreadable)?.to_owned(), name.unwrap_or("sbatch"))
        }
    };
    let mut options = directives(call, &script)?;
    for stronger in [from_env(call, VARIABLES), given] {
        // One way to ask for memory replaces the other.
        if stronger.keys().any(|name| name.starts_with("mem")) {
            options.retain(|name, _| !name.starts_with("mem"));
        }
        options.extend(stronger);
    }
    check_cluster(call, &options)?;
    if let Some(tasks) = options.remove("tasks-per-node") {
        options.insert("ntasks-per-node".into(), tasks);
    }
    let mut reply = Reply::default();
    let mut request = request(cluster, call, &mut options, &mut reply.stderr)?;
    accounting::admit(cluster, &mut options, &mut request)
        .map_err(|(detail, reason)| refuse(&options, detail, reason))?;
    if options.contains_key("test-only") {
        cluster.admit(call, &script, &request).map_err(|why| refusal(&options, why))?;
        return test_only(cluster, &options, &request);
    }
    options.extend(path.map(|path| ("command".into(), call.cwd.join(path).display().to_string())));
    let submission = Submission {
        name: options.get("job-name").map_or(default_name, String::as_str).into(),
        script,
        args: operands.iter().skip(1).cloned().collect(),
        env: exported(cluster, call, options.get("export").map_or("ALL", String::as_str)),
        cwd: call.cwd.clone(),
        attrs: options.clone(),
    };
    let number = cluster.submit(call, submission, request).map_err(|why| refusal(&options, why))?;
    let place =
        |lead| options.get("clusters").map(|_| format!("{lead}{CLUSTER}")).unwrap_or_default();
    if options.contains_key("parsable") {
        reply.stdout = format!("{number}{}\n", place(";"));
    } else if !options.contains_key("quiet") {
        reply.stdout = format!("Submitted batch job {number}{}\n", place(" on cluster "));
    }
    reply.wait_for = options.contains_key("wait").then_some(number);
    Ok(reply)
}

fn directives(call: &Call, script: &str) -> Result<Options, Reply> {
    if script.is_empty() {
        return Err(error(1, "Batch script is empty!"));
    } else if !script.starts_with("#!") {
        let lines = "This does not look like a batch script.  The first\n\
            line must start with #! followed by the path to an interpreter.\nFor instance: #!/bin/sh";
        return Err(error(1, lines));
    } else if script.contains("\r\n") {
        let lines = "Batch script contains DOS line breaks (\\r\\n)\n\
            instead of expected UNIX line breaks (\\n).";
        return Err(error(1, lines));
    }
    let mut words = Vec::new();
    for line in directive_lines(script, "#SBATCH") {
        let unmatched = || Reply::fail(1, format!("sbatch: fatal: Unmatched quote in [{line}]"));
        words.extend(split_directive(line).ok_or_else(unmatched)?);
    }
    let mut options = Options::new();
    match parse(call, OPTIONS, &words, &mut options)?.first() {
        Some(word) => Err(error(255, &format!("Invalid directive found in batch script: {word}"))),
        None => Ok(options),
    }
}

/// Not a shell's rules: a backslash escapes within any quotes, and a bare `#` ends the line even
/// inside a word.
fn split_directive(line: &str) -> Option<Vec<String>> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    let mut chars = line.chars();
    while let Some(c) = chars.next() {
        match (c, quote) {
            ('\\', _) => word.get_or_insert_default().extend(chars.next()),
            (_, Some(open)) if c == open => quote = None,
            ('"' | '\'', None) => (quote, _) = (Some(c), word.get_or_insert_default()),
            ('#', None) => break,
            (_, None) if c.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    quote.is_none().then_some(words)
}

fn exported(cluster: &Cluster, call: &Call, list: &str) -> Env {
    let mut env = cluster.login_env("/usr/local/bin:/usr/bin:/bin");
    if list.split(',').any(|item| item.eq_ignore_ascii_case("ALL")) {
        env = call.env.clone();
    }
    let value = |item| call.var(item).map(|value| (item, value));
    let named = list.split(',').filter_map(|item| item.split_once('=').or_else(|| value(item)));
    env.extend(named.map(|(name, value)| (name.into(), value.into())));
    env
}

/// `[B:]SIGNAL[@SECONDS]`
pub(super) fn parse_warning(text: &str) -> Option<(Signal, Scope, Duration)> {
    let (scope, rest) =
        text.strip_prefix("B:").map_or((Scope::Steps, text), |rest| (Scope::Script, rest));
    let (signal, seconds) = rest.split_once('@').unwrap_or((rest, "60"));
    Some((text::parse_signal(signal)?, scope, Duration::from_secs(seconds.parse().ok()?)))
}

fn request(
    cluster: &Cluster,
    call: &Call,
    options: &mut Options,
    warnings: &mut String,
) -> Result<Request, Reply> {
    let model = &cluster.model;
    let names = options.get("partition").map_or(cluster.default_queue(), String::as_str);
    let mut partitions: Vec<String> = names.split(',').map(String::from).collect();
    let is_exclusive = options.get("exclusive").is_some_and(String::is_empty);
    let takes_nodes =
        is_exclusive || model.queue(&partitions[0]).is_some_and(|queue| queue.exclusive);
    let shape = shape::shape(cluster, call, options, takes_nodes, warnings)?;
    let get = |name: &str| options.get(name).map(String::as_str);
    let unknown = partitions.iter().find(|name| model.queue(name).is_none()).cloned();
    let mut request = Request::new(partitions.remove(0), shape);
    request.alternatives = partitions;
    request.exclusive = is_exclusive;
    request.survives = get("no-kill").is_some_and(|value| value != "off");
    request.requeue = get("no-requeue").is_none();
    request.blocked = get("hold").map(|_| Obstacle::Held);
    request.walltime = get("time")
        .map(|time| text::parse_time(time).ok_or_else(|| invalid("time")))
        .transpose()?;
    model.choose_queue(&mut request);
    let Some(queue) = model.queue(&request.queue).filter(|_| unknown.is_none()) else {
        let detail = format!("invalid partition specified: {}", unknown.unwrap_or_default());
        return Err(refuse(options, &detail, BAD_PARTITION));
    };
    if let Some(signal) = get("signal") {
        let (.., lead) = parse_warning(signal).ok_or_else(|| invalid("signal"))?;
        let limit = request.walltime.or(queue.default_time).or(queue.max_time);
        request.warn_after = limit.map(|limit| limit.saturating_sub(lead));
    }
    if let Some(spec) = get("array") {
        request.array = Some(array(cluster, spec).ok_or_else(|| refuse(options, "", BAD_ARRAY))?);
    }
    let unknown_node = |list| {
        text::expand_hosts(list)
            .is_none_or(|hosts| hosts.iter().any(|host| model.node_named(host).is_none()))
    };
    let unknown_job = |list: &str| {
        list.split([':', ',']).filter_map(|id| id.parse().ok()).any(|id| cluster.ids(id).is_empty())
    };
    let asked = request.shape.chunks()[0].cores / shape::stride(cluster, options);
    let (detail, reason) = match model.obstacle(&request) {
        _ if get("constraint").is_some() => ("", "Invalid feature specification"),
        _ if get("reservation").is_some() => ("", "Requested reservation is invalid"),
        _ if get("nodelist").is_some_and(unknown_node) => ("", "Invalid node name specified"),
        _ if get("dependency").is_some_and(unknown_job) => ("", "Job dependency problem"),
        // The detail is given only for more CPUs than a node has, not for more than a job can use.
        Some(Obstacle::NodeCores) if asked <= cluster.profile.nodes.cores => ("", NO_SUCH_NODES),
        Some(Obstacle::NodeCores) => ("CPU count per node can not be satisfied", NO_SUCH_NODES),
        Some(Obstacle::NodeMemory) => ("Memory specification can not be satisfied", NO_SUCH_NODES),
        Some(Obstacle::NodeGpus | Obstacle::ClusterSize) => ("", NO_SUCH_NODES),
        _ => {
            let lacking = ["begin", "dependency", "exclude", "input", "nodelist"];
            let found = lacking.into_iter().find(|name| get(name).is_some());
            return found.map_or(Ok(request), |name| Err(unsupported(call, &format!("--{name}"))));
        }
    };
    Err(refuse(options, detail, reason))
}

fn array(cluster: &Cluster, spec: &str) -> Option<Array> {
    let (list, limit) = spec.split_once('%').unwrap_or((spec, "0"));
    let (indices, limit) = (text::parse_ranges(list)?, limit.parse::<u32>().ok()?);
    // MaxArraySize bounds the highest index, not the count.
    let fits = cluster.model.policy().max_array.is_none_or(|size| indices.last() < Some(&size));
    fits.then_some(Array { indices, limit: (limit > 0).then_some(limit) })
}

fn refusal(options: &Options, why: Refusal) -> Reply {
    let (detail, reason) = match why {
        Refusal::UnknownQueue => (String::new(), BAD_PARTITION),
        Refusal::QueueClosed => {
            (String::new(), "Required partition not available (inactive or drain)")
        }
        Refusal::QueueJobLimit(_) | Refusal::UserJobLimit(_) => {
            ("QOSMaxSubmitJobPerUserLimit".into(), accounting::VIOLATION)
        }
        Refusal::ArrayLimit(_) => (String::new(), BAD_ARRAY),
        Refusal::NodeCount => (String::new(), "Node count specification invalid"),
        Refusal::Site(words) => (words, "Unspecified error"),
    };
    refuse(options, &detail, reason)
}

/// It sees neither a partition's time limit, nor that it is down, nor a QOS that only keeps jobs waiting.
fn test_only(cluster: &mut Cluster, options: &Options, request: &Request) -> Answer {
    let (number, model) = (cluster.model.take_number(), &cluster.model);
    let names = options.get("partition").map_or(cluster.default_queue(), String::as_str);
    let width = model.width(&request.shape).unwrap_or(1);
    let queue = names.split(',').filter_map(|name| model.queue(name)).find(|queue| {
        !queue.closed
            && queue.min_nodes <= Some(width)
            && queue.max_nodes.is_none_or(|most| width <= most)
    });
    let queue = queue.ok_or_else(|| refuse(options, "", NO_SUCH_NODES))?;
    let request = Request { exclusive: request.exclusive || queue.exclusive, ..request.clone() };
    // A guess: the first end of a running job, and then the partition's share of each pending one.
    let running = model.jobs().filter(|job| !job.is_done() && job.state != State::Pending);
    let first_end = running
        .filter_map(job::end_time)
        .min()
        .unwrap_or(model.now() + Duration::from_hours(365 * 24));
    let ahead = model.jobs().filter(|job| {
        job.state == State::Pending
            && job.request.queue == queue.name
            && job.blocked != Some(Obstacle::Held)
    });
    let work = ahead
        .map(|job| job.request.walltime.unwrap_or_default().as_secs() * job.request.shape.cores());
    let cpus: u64 = model.nodes().iter().map(|node| u64::from(node.spec.cores)).sum();
    let start = if model.has_room(&request) { model.now() } else { first_end };
    let start = job::date(cluster, Some(start + Duration::from_secs(work.sum::<u64>() / cpus)));
    let nodes = text::host_list(&cluster.profile.nodes.prefix, 0..width as usize);
    let place =
        format!("{} processors on nodes {nodes} in partition {}", model.cost(&request), queue.name);
    Ok(Reply::fail(0, format!("sbatch: Job {number} to start at {start} using {place}")))
}
