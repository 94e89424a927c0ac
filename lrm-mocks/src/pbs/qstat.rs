//! `qstat` and `qselect` on jobs.

use super::job::{self, Named};
use super::{either, is_pro, server};
use crate::cluster::{Cluster, HEAD};
use crate::dialect::{Answer, Call, Reply, clock, unsupported};
use crate::getopt::{self, last};
use crate::model::{Job, Obstacle};

/// A job, an element, or an array as a whole.
struct Row<'a> {
    id: String,
    name: String,
    state: char,
    job: &'a Job,
}

fn rows<'a>(
    cluster: &Cluster,
    jobs: &[&'a Job],
    as_array: bool,
    with_elements: bool,
) -> Vec<Row<'a>> {
    let own = jobs.iter().map(|&job| Row {
        id: job::id(job.id),
        name: job::name(cluster, job),
        state: job::state(cluster, job),
        job,
    });
    let Some(&first) = jobs.first().filter(|_| as_array) else { return own.collect() };
    let state = match first.blocked {
        _ if jobs.iter().any(|job| job.started.is_some()) => either(cluster, 'B', 'R'),
        Some(Obstacle::Held) => 'H',
        _ => 'Q',
    };
    let name = cluster.submission(first.id.number).name.clone();
    let parent = Row { id: job::whole_id(first.id.number, true), name, state, job: first };
    let parent = (is_pro(cluster) || !with_elements).then_some(parent);
    parent.into_iter().chain(own.filter(|_| with_elements)).collect()
}

fn all_rows(cluster: &Cluster, with_elements: bool) -> Vec<Row<'_>> {
    let jobs: Vec<&Job> = cluster.model.jobs().filter(|job| job::is_known(cluster, job)).collect();
    let arrays = jobs.chunk_by(|a, b| a.id.number == b.id.number);
    arrays.flat_map(|jobs| rows(cluster, jobs, jobs[0].id.index.is_some(), with_elements)).collect()
}

pub(super) fn call(cluster: &Cluster, call: &Call) -> Answer {
    let parsed =
        getopt::letters(either(cluster, "aBfF:nQqstu:wx1", "aBfnQqstu:x1"), &call.args, false);
    let (options, ids) =
        parsed.map_err(|error| Reply::fail(2, format!("qstat: {error}\nusage: qstat ...")))?;
    let has = |letter| last(&options, letter).is_some();
    let wraps = !has(either(cluster, 'w', '1'));
    if let Some(letter) = "aFnqsux".chars().find(|&letter| has(letter)) {
        return Err(unsupported(call, &format!("-{letter}")));
    } else if has('B') || has('Q') {
        return match (has('f'), has('B')) {
            (true, true) => Ok(Reply::out(server::server(cluster, wraps))),
            (true, false) => server::queues(cluster, &ids, wraps),
            _ => Err(unsupported(call, "this table; add -f")),
        };
    }
    let mut reply = Reply::default();
    let mut listed = if ids.is_empty() { all_rows(cluster, has('t')) } else { Vec::new() };
    for text in &ids {
        let (code, words) = match job::named(cluster, text) {
            None => (1, format!("illegally formed job identifier: {text}")),
            Some(Named { id, jobs, .. }) if jobs.is_empty() => {
                (153, format!("Unknown Job Id{} {id}", either(cluster, "", " Error")))
            }
            // Torque takes this for a wish to see everything.
            Some(Named { is_whole_array: true, .. }) if !is_pro(cluster) && !has('t') => {
                listed.extend(all_rows(cluster, false));
                continue;
            }
            Some(Named { jobs, is_whole_array, .. }) => {
                listed.extend(rows(cluster, &jobs, is_whole_array, has('t')));
                continue;
            }
        };
        reply.code = code;
        reply.stderr += &format!("qstat: {words}\n");
    }
    reply.stdout = match has('f') {
        true => listed.iter().map(|row| full(cluster, row, wraps)).collect(),
        false => table(cluster, &listed),
    };
    Ok(reply)
}

fn table(cluster: &Cluster, rows: &[Row]) -> String {
    let heading = either(
        cluster,
        "Job id            Name             User              Time Use S Queue\n\
         ----------------  ---------------- ----------------  -------- - -----\n",
        "Job ID                    Name             User            Time Use S Queue\n\
         ------------------------- ---------------- --------------- -------- - -----\n",
    );
    let lines = rows.iter().map(|Row { id, name, state, job }| {
        let (user, queue) = (&cluster.host.user, &job.request.queue);
        let time = if job.is_done() && job.started.is_some() { "00:00:00" } else { "0" };
        let is_long = name.len() > either(cluster, 15, 16);
        if is_pro(cluster) {
            let name = if is_long { format!("{name:.15}*") } else { name.clone() };
            format!("{id:17} {name:16} {user:17} {time:>8} {state} {queue:16}\n")
        } else {
            let name =
                if is_long { format!("...{}", &name[name.len() - 13..]) } else { name.clone() };
            format!("{id:26} {name:16} {user:15} {time:>8} {state} {queue:15}\n")
        }
    });
    rows.first().map(|_| heading.to_owned()).into_iter().chain(lines).collect()
}

fn full(cluster: &Cluster, Row { id, name, state, job }: &Row, wraps: bool) -> String {
    let submission = cluster.submission(job.id.number);
    let is_placed = !job.shares.is_empty() && !id.contains("[]");
    let mut resources = submission.attrs.clone();
    resources.retain(|name, _| name.starts_with("Resource_List."));
    resources
        .extend(job.request.walltime.map(|time| ("Resource_List.walltime".into(), clock(time))));
    let chunks: u32 = job.request.shape.chunks().iter().map(|chunk| chunk.count).sum();
    resources.insert("Resource_List.nodect".into(), chunks.to_string());
    resources.extend(
        is_pro(cluster)
            .then(|| ("Resource_List.ncpus".into(), job.request.shape.cores().to_string())),
    );
    let chunk_memory = job.request.shape.chunks().iter();
    let memory: u64 = chunk_memory.map(|chunk| chunk.memory_mb * u64::from(chunk.count)).sum();
    if memory > 0 {
        resources.entry("Resource_List.mem".into()).or_insert(job::size(memory));
    }
    let date = |time| cluster.date(time).strftime("%a %b %e %H:%M:%S %Y").to_string();
    let started = job.started.filter(|_| is_placed);
    let end = started.zip(job.request.walltime).map(|(start, limit)| start + limit);
    let remaining = end
        .filter(|_| !is_pro(cluster) && *state == 'R')
        .map(|end| end.saturating_sub(cluster.model.now()).as_secs().to_string());
    let variables: Vec<_> =
        submission.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let before = [
        ("Job_Name", Some(name.clone())),
        ("Job_Owner", Some(format!("{}@{HEAD}", cluster.host.user))),
        ("job_state", Some(state.to_string())),
        ("queue", Some(job.request.queue.clone())),
        ("server", Some(HEAD.into())),
        ("Account_Name", submission.attr("A").map(String::from)),
        ("ctime", Some(date(job.submitted))),
        ("exec_host", is_placed.then(|| job::exec_host(cluster, job))),
        ("exec_vnode", (is_placed && is_pro(cluster)).then(|| job::exec_vnode(cluster, job))),
        ("Rerunable", Some(if job.request.requeue { "True" } else { "False" }.into())),
    ];
    let after = [
        ("stime", started.filter(|_| is_pro(cluster)).map(date)),
        ("Variable_List", Some(variables.join(","))),
        ("comment", job::comment(cluster, job)),
        (
            either(cluster, "Submit_arguments", "submit_args"),
            submission.attr("arguments").map(String::from),
        ),
        ("start_time", started.filter(|_| !is_pro(cluster)).map(date)),
        ("Walltime.Remaining", remaining),
    ];
    let resources = resources.iter().map(|(name, value)| (name.as_str(), Some(value.clone())));
    server::block(
        cluster,
        &format!("Job Id: {id}"),
        before.into_iter().chain(resources).chain(after),
        wraps,
    )
}

pub(super) fn select(cluster: &Cluster, call: &Call) -> Answer {
    let (options, _) = getopt::letters("N:s:u:", &call.args, false)
        .map_err(|error| Reply::fail(2, format!("qselect: {error}")))?;
    let passes = |row: &Row| {
        last(&options, 'N').is_none_or(|name| name == row.name)
            && last(&options, 's').is_none_or(|states| states.contains(row.state))
            && last(&options, 'u').is_none_or(|user| user == cluster.host.user)
    };
    let rows = all_rows(cluster, !is_pro(cluster)).into_iter().filter(passes);
    Ok(Reply::out(rows.map(|row| row.id + "\n").collect::<String>()))
}
