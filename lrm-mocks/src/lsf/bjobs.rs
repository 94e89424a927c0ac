//! `bjobs`, with `-o`.

use super::{named, slot_hosts};
use crate::cluster::Cluster;
use crate::dialect::{Answer, Call, Reply, unsupported};
use crate::model::{End, Exit, Job, JobId, Obstacle, State};

pub(super) fn name(cluster: &Cluster, id: JobId) -> String {
    let name = cluster.submission(id.number).name.clone();
    id.index.map_or(name.clone(), |index| format!("{name}[{index}]"))
}

fn status(job: &Job) -> &'static str {
    match job.state {
        State::Pending if job.blocked == Some(Obstacle::Held) => "PSUSP",
        State::Pending => "PEND",
        State::Done(End::Finished) if job.exit == Some(Exit::Code(0)) => "DONE",
        State::Done(_) => "EXIT",
        _ => "RUN",
    }
}

fn reason(cluster: &Cluster, job: &Job) -> String {
    let hosts = cluster.model.nodes().len();
    let lacks = |resource| {
        format!(
            "Job's requirements for reserving resource ({resource}) not satisfied: {hosts} hosts;"
        )
    };
    match &job.blocked {
        Some(Obstacle::Held) => "The job was suspended by the user while pending;".into(),
        Some(Obstacle::QueueStopped) => "The queue is inactivated by the administrator;".into(),
        Some(Obstacle::NodeMemory) => lacks("mem"),
        Some(Obstacle::NodeGpus) => lacks("ngpus_physical"),
        Some(Obstacle::NodeCores | Obstacle::ClusterSize) => {
            "Not enough hosts to meet the job's spanning requirement;".into()
        }
        _ => format!("Not enough job slot(s): {hosts} hosts;"),
    }
}

/// `None` for an unknown field. An empty value is printed as a dash.
fn field(cluster: &Cluster, job: &Job, name: &str) -> Option<String> {
    Some(match name {
        "jobid" => job.id.number.to_string(),
        "jobindex" => job.id.index.unwrap_or(0).to_string(),
        "stat" => status(job).into(),
        "job_name" => self::name(cluster, job.id),
        "queue" => job.request.queue.clone(),
        "proj_name" => cluster.submission(job.id.number).attr("P").unwrap_or("default").into(),
        "pend_reason" if job.state == State::Pending => reason(cluster, job),
        "nalloc_slot" if !job.shares.is_empty() => slot_hosts(cluster, job).len().to_string(),
        "exec_host" => {
            let hosts =
                cluster.grant(job).into_iter().map(|it| format!("{}*{}", it.cores, it.name));
            Vec::from_iter(hosts).join(":")
        }
        "time_left" => {
            job.started.zip(job.request.walltime).map_or(String::new(), |(start, time)| {
                let minutes = (start + time).saturating_sub(cluster.model.now()).as_secs() / 60;
                format!("{}:{} L", minutes / 60, minutes % 60)
            })
        }
        "pend_reason" | "nalloc_slot" => String::new(),
        _ => return None,
    })
}

pub(super) fn call(cluster: &Cluster, call: &Call) -> Answer {
    let (mut format, mut has_header, mut all, mut ids) = (None, true, false, Vec::new());
    let mut args = call.args.iter().map(String::as_str);
    while let Some(arg) = args.next() {
        match arg {
            "-o" => format = args.next(),
            "-noheader" => has_header = false,
            "-a" => all = true,
            option if option.starts_with('-') => return Err(unsupported(call, option)),
            id => ids.push(id),
        }
    }
    let format = format.ok_or_else(|| unsupported(call, "a listing without -o"))?;
    let (fields, delimiter) = format.split_once("delimiter=").unwrap_or((format, " "));
    let (fields, delimiter) =
        (Vec::from_iter(fields.split_whitespace()), delimiter.trim_matches(['\'', '"']));
    if let Some(id) = ids.iter().find(|id| named(cluster, id).is_empty()) {
        return Err(Reply::fail(255, format!("Job <{id}> is not found")));
    }
    let is_shown = |job: &&Job| match ids.is_empty() {
        true => !job.is_done() || (all && cluster.is_listed(job)),
        false => ids.iter().any(|id| named(cluster, id).contains(&job.id)),
    };
    let mut rows = String::new();
    for job in cluster.model.jobs().filter(is_shown) {
        let cell = |name: &&str| {
            let text = field(cluster, job, name).ok_or_else(|| unsupported(call, name))?;
            Ok(if text.is_empty() { "-".to_owned() } else { text })
        };
        rows +=
            &(fields.iter().map(cell).collect::<Result<Vec<_>, Reply>>()?.join(delimiter) + "\n");
    }
    match (rows.is_empty(), has_header) {
        (true, _) => {
            Err(Reply::fail(255, if all { "No job found" } else { "No unfinished job found" }))
        }
        (false, true) => {
            Ok(Reply::out(format!("{}\n{rows}", fields.join(delimiter).to_uppercase())))
        }
        (false, false) => Ok(Reply::out(rows)),
    }
}
