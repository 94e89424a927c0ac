//! A job's processes: its script, and what `qrsh -inherit` starts.

use super::extra;
use super::request::pe;
use crate::cluster::Cluster;
use crate::dialect::{Answer, Call, Env, Process, Reply, Step, set, unsupported};
use crate::model::{Job, State};

/// Away from the first host, the counts are that host's alone.
fn environment(cluster: &Cluster, job: &Job, position: usize) -> Env {
    let submission = cluster.submission(job.id.number);
    let mut all = submission.env.clone();
    all.extend(cluster.login_env("/usr/local/bin:/usr/bin:/bin"));
    let env = &mut all;
    let shares = if position == 0 { &job.shares[..] } else { &job.shares[position..=position] };
    set(env, "ENVIRONMENT", "BATCH");
    set(env, "HOSTNAME", cluster.node_name(shares[0].node));
    set(env, "JOB_ID", job.id.number);
    set(env, "JOB_NAME REQNAME REQUEST", &submission.name);
    set(env, "NHOSTS NQUEUES", shares.len());
    set(env, "NSLOTS", shares.iter().map(|share| share.cores.len()).sum::<usize>());
    set(env, "QUEUE", &job.request.queue);
    set(env, "SGE_ACCOUNT", submission.attr("A").unwrap_or("sge"));
    set(env, "SGE_CELL", "default");
    set(env, "SGE_ROOT", "/var/lib/gridengine");
    set(env, "SGE_TASK_FIRST SGE_TASK_ID SGE_TASK_LAST SGE_TASK_STEPSIZE", "undefined");
    if extra(cluster).rsmap && !shares[0].gpus.is_empty() {
        let ids: Vec<_> = shares[0].gpus.iter().map(u32::to_string).collect();
        set(env, "SGE_HGR_gpu", ids.join(" "));
    }
    if let Some((index, (first, last, step))) =
        job.id.index.zip(submission.attr("t").and_then(super::qsub::range))
    {
        set(env, "SGE_TASK_ID", index);
        set(env, "SGE_TASK_FIRST", first);
        set(env, "SGE_TASK_LAST", last);
        set(env, "SGE_TASK_STEPSIZE", step);
    }
    all
}

pub(super) fn script(cluster: &Cluster, job: &Job) -> Process {
    let (submission, spool) = (cluster.submission(job.id.number), cluster.spool(job.id));
    let path = spool.join(job.id.number.to_string());
    let mut env = environment(cluster, job, 0);
    let mut files = vec![(path.clone(), submission.script.clone())];
    if let Some((name, _)) = pe(&submission) {
        let lines = job.shares.iter().map(|share| {
            let host = cluster.node_name(share.node);
            format!("{host} {} {}@{host} UNDEFINED\n", share.cores.len(), job.request.queue)
        });
        files.push((spool.join("pe_hostfile"), lines.collect()));
        set(&mut env, "PE", name);
        set(&mut env, "PE_HOSTFILE", files[1].0.display());
    }
    let cwd = match submission.attr("wd") {
        Some(directory) => submission.cwd.join(directory),
        None => submission.attr("cwd").map_or(&cluster.host.home, |_| &submission.cwd).clone(),
    };
    let index = job.id.index.map(|index| index.to_string());
    let usual = |letter| {
        format!(
            "{}.{letter}{}{}",
            submission.name,
            job.id.number,
            index.as_ref().map(|index| format!(".{index}")).unwrap_or_default()
        )
    };
    let stderr =
        if submission.attr("j").is_some_and(|join| join.starts_with('y')) { "o" } else { "e" };
    let file = |letter| {
        let name = submission.attr(letter).map_or(usual(letter), String::from);
        Some(
            cwd.join(
                name.replace("$JOB_ID", &env["JOB_ID"])
                    .replace("$JOB_NAME", &submission.name)
                    .replace("$TASK_ID", index.as_deref().unwrap_or("0")),
            ),
        )
    };
    // The `#!` line counts for nothing.
    let start = [submission.attr("S").unwrap_or("/bin/sh").to_owned(), path.display().to_string()];
    Process {
        node: env["HOSTNAME"].clone(),
        argv: [&start[..], &submission.args].concat(),
        stdout: file("o"),
        stderr: file(stderr),
        names_in_directory: Some((usual("o"), usual(stderr))),
        env,
        cwd,
        files,
        ..Process::default()
    }
}

pub(super) fn qrsh(cluster: &Cluster, call: &Call) -> Answer {
    let (flags, words) =
        call.args.split_at(call.args.iter().position(|arg| !arg.starts_with('-')).unwrap_or(0));
    let has = |flag: &str| flags.iter().any(|given| given == flag);
    let is_known =
        |flag: &String| ["-inherit", "-nostdin", "-noshell", "-V", "-cwd"].contains(&flag.as_str());
    let Some((host, command)) = words
        .split_first()
        .filter(|_| has("-inherit") && words.len() > 1 && flags.iter().all(is_known))
    else {
        return Err(unsupported(call, "anything but -inherit HOST COMMAND"));
    };
    let id = call.var("JOB_ID").unwrap_or_default();
    let index = call.var("SGE_TASK_ID").and_then(|index| index.parse().ok());
    let failed =
        |why: &str| Reply::fail(1, format!("error: executing task of job {id} failed: {why}"));
    let job = cluster
        .model
        .elements(id.parse().unwrap_or(0))
        .find(|job| job.id.index == index && job.state == State::Running);
    let job = job.ok_or_else(|| failed("no such job"))?;
    let submission = cluster.submission(job.id.number);
    let is_tight = pe(&submission).is_some_and(|(name, _)| extra(cluster).pe[name].control_slaves);
    let position = job
        .shares
        .iter()
        .position(|share| cluster.node_name(share.node) == host)
        .filter(|_| is_tight);
    let position = position.ok_or_else(|| {
        failed(&format!("execution daemon on host \"{host}\" didn't accept task"))
    })?;
    let mut env = if has("-V") { call.env.clone() } else { Env::new() };
    env.extend(environment(cluster, job, position));
    let task = Process {
        node: host.clone(),
        argv: if has("-noshell") {
            command.into()
        } else {
            vec!["/bin/bash".into(), "-c".into(), command.join(" ")]
        },
        env,
        cwd: if has("-cwd") { &call.cwd } else { &cluster.host.home }.clone(),
        ..Process::default()
    };
    Ok(Reply::run(Step {
        job: Some(job.id),
        tasks: vec![task],
        stdin: !has("-nostdin"),
        ..Step::default()
    }))
}
