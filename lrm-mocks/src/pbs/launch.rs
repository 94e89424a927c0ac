//! A job's processes: its script, and what `pbsdsh`, `pbs_tmrsh` and `aprun` start.

use std::path::PathBuf;

use super::{either, extra, is_pro, job, qsub};
use crate::cluster::{Cluster, HEAD, Submission};
use crate::dialect::{Answer, Call, Ended, Env, Process, Reply, Step, by_shebang, set};
use crate::getopt::{self, last};
use crate::model::{Exit, Job, JobId, State};

/// On PBS Pro, each chunk's MPI ranks and threads.
fn ranks(cluster: &Cluster, job: &Job) -> Vec<(usize, String)> {
    let submission = cluster.submission(job.id.number);
    let chunks = submission
        .attr("ranks")
        .unwrap_or_default()
        .split(' ')
        .filter_map(|chunk| chunk.split_once(':'));
    chunks.map(|(ranks, threads)| (ranks.parse().unwrap_or(1), threads.to_owned())).collect()
}

/// The node file: a line for each rank on PBS Pro, and for each core on Torque.
fn slots<'a>(cluster: &'a Cluster, job: &Job) -> Vec<&'a str> {
    let ranks = ranks(cluster, job);
    let shares = job::shares(cluster, job).into_iter().enumerate();
    let lines = shares.flat_map(|(at, share)| {
        std::iter::repeat_n(
            cluster.node_name(share.node),
            ranks.get(at).map_or(share.cores.len(), |chunk| chunk.0),
        )
    });
    lines.collect()
}

pub(super) fn hosts<'a>(cluster: &'a Cluster, job: &Job) -> Vec<&'a str> {
    let mut hosts = slots(cluster, job);
    hosts.dedup();
    hosts
}

/// Torque takes `-W umask` too, to no effect.
pub(super) fn umask(cluster: &Cluster, job: &Job) -> u32 {
    let submission = cluster.submission(job.id.number);
    submission.attr("W").filter(|_| is_pro(cluster)).and_then(qsub::parse_umask).unwrap_or(0o077)
}

/// Whether PBS Pro must copy a stream to `/dev/null` on the submit host.
pub(super) fn copies_to_null(cluster: &Cluster, id: JobId, exit: Exit) -> bool {
    let submission = cluster.submission(id.number);
    [("o", "eo"), ("e", "oe")].into_iter().any(|(letter, joined_away)| {
        submission.attr(letter) == Some("/dev/null")
            && submission.attr("j") != Some(joined_away)
            && !(exit == Exit::Code(0) && is_removed(&submission, letter))
    })
}

/// `-R` spares the copy, but only of a job that succeeds.
fn is_removed(submission: &Submission, letter: &str) -> bool {
    submission.attr("R").is_some_and(|streams| streams.contains(letter))
}

fn temporary_dir(cluster: &Cluster, job: &Job) -> Option<PathBuf> {
    is_pro(cluster).then(|| cluster.spool(job.id).join("tmp"))
}

fn environment(cluster: &Cluster, job: &Job, node: &str, path: &str) -> Env {
    let mut all = cluster.submission(job.id.number).env.clone();
    all.extend(cluster.login_env(path));
    let env = &mut all;
    set(env, "ENVIRONMENT", "BATCH");
    set(env, "PBS_ENVIRONMENT", "PBS_BATCH");
    set(env, "PBS_JOBID", job::id(job.id));
    set(env, "PBS_JOBNAME", job::name(cluster, job));
    set(env, "PBS_QUEUE", &job.request.queue);
    set(env, "PBS_NODENUM", 0);
    if let Some(index) = job.id.index {
        set(env, either(cluster, "PBS_ARRAY_INDEX", "PBS_ARRAYID"), index);
    }
    env.extend(temporary_dir(cluster, job).map(|dir| ("TMPDIR".into(), dir.display().to_string())));
    let chunk = job.shares.iter().position(|share| cluster.node_name(share.node) == node);
    if let Some((_, threads)) = ranks(cluster, job).get(chunk.unwrap_or(0)) {
        set(env, "PBS_JOBDIR", cluster.host.home.display());
        set(env, "NCPUS OMP_NUM_THREADS", threads);
        if job.id.index.is_some() {
            set(env, "PBS_ARRAY_ID", job::whole_id(job.id.number, true));
        }
    } else {
        set(env, "HOSTNAME", node);
        set(env, "PBS_NP", job.request.shape.cores());
        set(env, "PBS_NUM_NODES", job.shares.len());
        set(env, "PBS_NUM_PPN", job.shares[0].cores.len());
        set(env, "PBS_VERSION", "TORQUE-6.1.3");
        if let Some(time) = job.request.walltime {
            set(env, "PBS_WALLTIME", time.as_secs());
        }
    }
    all
}

pub(super) fn script(cluster: &Cluster, job: &Job) -> Process {
    let submission = cluster.submission(job.id.number);
    let (spool, id) = (cluster.spool(job.id), job::id(job.id));
    let (path, node_file) = (spool.join(format!("{id}.SC")), spool.join(&id));
    let slots = slots(cluster, job);
    let node = if extra(&cluster.profile).cray { HEAD } else { slots[0] };
    let mut env = environment(cluster, job, node, "/usr/local/bin:/usr/bin:/bin");
    set(&mut env, "PBS_NODEFILE", node_file.display());

    // Output is spooled, and delivered when the job ends.
    let index = job.id.index.map(|index| index.to_string());
    let suffix = index
        .as_ref()
        .map(|index| format!("{}{index}", either(cluster, '.', '-')))
        .unwrap_or_default();
    let [out, err] = [("o", "OU"), ("e", "ER")].map(|(letter, extension)| {
        let usual = format!("{}.{letter}{}{suffix}", submission.name, job.id.number);
        // Every host has the same files.
        let given = submission.attr(letter).map(|to| match to.split_once(':') {
            Some((host, path)) if !host.contains('/') => path,
            _ => to,
        });
        let to = match given {
            Some(to) if is_pro(cluster) || to.ends_with('/') => {
                to.replace("^array_index^", index.as_deref().unwrap_or_default())
            }
            Some(to) => format!("{to}{suffix}"),
            None => usual.clone(),
        };
        (spool.join(either(cluster, format!("{id}.{extension}"), usual)), submission.cwd.join(to))
    });
    let (out, err) = match submission.attr("j") {
        Some("oe") => (out.clone(), out),
        Some("eo") => (err.clone(), err),
        _ => (out, err),
    };
    let start = submission.attr("S").map_or(by_shebang(&submission.script, &path), |shell| {
        vec![shell.into(), path.display().to_string()]
    });
    let mut deliver = vec![out.clone(), err.clone()];
    deliver.dedup();
    deliver.retain(|(_, to)| to.as_os_str() != "/dev/null");
    Process {
        node: node.into(),
        umask: Some(umask(cluster, job)),
        dirs: temporary_dir(cluster, job).into_iter().collect(),
        argv: [start, submission.args.clone()].concat(),
        env,
        cwd: submission.attr("d").map_or(cluster.host.home.clone(), PathBuf::from),
        files: vec![(path, submission.script.clone()), (node_file, slots.join("\n") + "\n")],
        stdout: Some(out.0),
        stderr: Some(err.0),
        deliver,
        ..Process::default()
    }
}

/// The running job in which a launcher was called.
pub(super) fn own_job<'a>(cluster: &'a Cluster, call: &Call) -> Result<&'a Job, Reply> {
    let command = call.command.as_str();
    let named = call.var("PBS_JOBID").and_then(|id| job::named(cluster, id));
    let job = named
        .and_then(|named| named.jobs.first().copied())
        .filter(|job| job.state == State::Running);
    job.ok_or_else(|| {
        Reply::fail(1, format!("{command}{}: not executing under PBS", either(cluster, "", "()")))
    })
}

pub(super) fn call(cluster: &Cluster, call: &Call) -> Answer {
    let (command, job) = (call.command.as_str(), own_job(cluster, call)?);
    let (slots, hosts) = (slots(cluster, job), hosts(cluster, job));
    let own_host = |name: &str| {
        let words =
            format!("{command}: host \"{name}\" is not a node in job <{}>", job::id(job.id));
        hosts
            .iter()
            .find(|host| **host == name)
            .map(|host| vec![*host])
            .ok_or_else(|| Reply::fail(255, words))
    };
    // aprun's `-cc` is one option, and binding is not imitated.
    let args: Vec<_> = call
        .args
        .iter()
        .map(|arg| if command == "aprun" && arg == "-cc" { "-c".into() } else { arg.clone() })
        .collect();
    let spec = match command {
        "aprun" => "c:d:n:N:",
        "pbsdsh" => either(cluster, "c:n:osv", "c:Eh:n:osuv"),
        _ => "n",
    };
    let (options, mut argv) = getopt::letters(spec, &args, true)
        .map_err(|error| Reply::fail(1, format!("{command}: {error}")))?;
    let number = |letter| last(&options, letter).and_then(|text| text.parse::<usize>().ok());
    let nodes = match command {
        "pbs_tmrsh" if !argv.is_empty() => own_host(&argv.remove(0))?,
        "aprun" => {
            let (cores, depth) = (job.shares[0].cores.len(), number('d').unwrap_or(1).max(1));
            let (copies, each) =
                (number('n').unwrap_or(1), number('N').unwrap_or(cores / depth).max(1));
            if each * depth > cores || copies.div_ceil(each) > hosts.len() {
                return Err(Reply::fail(1, "apsched: claim exceeds reservation's resources"));
            }
            hosts.iter().flat_map(|&host| std::iter::repeat_n(host, each)).take(copies).collect()
        }
        _ if let Some(name) = last(&options, 'h') => own_host(name)?,
        _ if let Some(index) = number('n') => vec![slots[index % slots.len()]],
        _ => if last(&options, 'u').is_some() { &hosts } else { &slots }
            .iter()
            .copied()
            .take(number('c').unwrap_or(usize::MAX))
            .collect(),
    };
    if argv.is_empty() {
        return Err(Reply::fail(1, format!("{command}: must specify a program")));
    }
    let tasks = nodes.into_iter().map(|node| {
        let (mut env, cwd) = match command {
            "aprun" => (call.env.clone(), &call.cwd),
            _ => (environment(cluster, job, node, "/bin:/usr/bin"), &cluster.host.home),
        };
        set(&mut env, "PBS_NODENUM", hosts.iter().position(|host| *host == node).unwrap_or(0));
        env.extend(last(&options, 'E').into_iter().flat_map(|_| call.env.clone()));
        Process {
            node: node.into(),
            argv: argv.clone(),
            env,
            cwd: cwd.clone(),
            umask: Some(umask(cluster, job)),
            unwarned: command == "pbs_tmrsh",
            ..Process::default()
        }
    });
    Ok(Reply::run(Step { job: Some(job.id), tasks: tasks.collect(), ..Step::default() }))
}

/// `pbsdsh` succeeds whatever its tasks did.
pub(super) fn ended(cluster: &Cluster, call: &Call, ends: &[Ended]) -> Reply {
    let codes = ends.iter().map(|end| end.result.as_ref().map_or(254, |exit| exit.code()));
    if call.command != "pbsdsh" {
        return Reply { code: codes.max().unwrap_or(0), ..Reply::default() };
    }
    let lines = codes.enumerate().filter(|&(_, code)| code != 0).map(|(task, code)| {
        format!(
            "{} exit status {code}\n",
            either(cluster, format!("pbsdsh: task {task:#010X}"), format!("pbsdsh(): task {task}"))
        )
    });
    Reply { stderr: lines.collect(), ..Reply::default() }
}
