//! `condor_q`, and the commands that act on jobs.

use super::description::Description;
use super::{HOLD_REASON, label, machines};
use crate::cluster::{Cluster, HEAD};
use crate::dialect::{Answer, Call, Reply, unsupported};
use crate::model::{End, Job, JobId, Obstacle, State};

/// `-af`, its letters and the attributes after it.
pub(super) struct Format<'a> {
    letters: &'a str,
    names: &'a [String],
}

impl Format<'_> {
    pub(super) fn row(&self, id: Option<JobId>, value: impl Fn(&str) -> Option<String>) -> String {
        let id = id.filter(|_| self.letters.contains('j')).map(label);
        let cells = self.names.iter().map(|name| value(name).unwrap_or("undefined".into()));
        Vec::from_iter(id.into_iter().chain(cells)).join(if self.letters.contains('t') {
            "\t"
        } else {
            " "
        }) + "\n"
    }
}

/// Also returns the arguments before the format.
pub(super) fn split_format(call: &Call) -> Result<(&[String], Format<'_>), Reply> {
    let at = call.args.iter().position(|arg| arg.starts_with("-af"));
    let at = at.ok_or_else(|| unsupported(call, "a listing without -af"))?;
    Ok((&call.args[..at], Format { letters: &call.args[at][3..], names: &call.args[at + 1..] }))
}

/// The unfinished jobs that `CLUSTER`, `CLUSTER.PROCESS` or `-all` names.
fn named(cluster: &Cluster, text: &str) -> Vec<JobId> {
    let live = cluster.model.jobs().filter(|job| !job.is_done()).map(|job| job.id);
    live.filter(|&id| {
        text.starts_with("-all") || text == label(id) || text == id.number.to_string()
    })
    .collect()
}

fn attribute(cluster: &Cluster, job: &Job, name: &str) -> Option<String> {
    let (submission, hold) =
        (cluster.submission(job.id.number), cluster.notes.get(&(job.id, HOLD_REASON)));
    let status = match job.state {
        State::Ending(End::Cancelled) => 3,
        _ if hold.is_some() => 5,
        State::Pending => 1,
        _ => 2,
    };
    match name {
        "ClusterId" => Some(job.id.number.to_string()),
        "JobStatus" => Some(status.to_string()),
        "TotalSubmitProcs" => Some(cluster.ids(job.id.number).len().to_string()),
        // The schedd hears of a start only minutes later, or when it is over.
        "NumJobStarts" => Some(job.restarts.to_string()),
        "JobBatchName" => submission.attr("batch_name").map(String::from),
        "AcctGroup" => Description::of(cluster, job.id).get("accounting_group"),
        "Cmd" => Some(submission.cwd.join(submission.attr("executable")?).display().to_string()),
        "HoldReason" => hold.cloned(),
        "CpusProvisioned" => job.shares.first().map(|share| share.cores.len().to_string()),
        "MemoryProvisioned" => job.shares.first().map(|share| share.memory_mb.to_string()),
        _ => None,
    }
}

pub(super) fn list(cluster: &Cluster, call: &Call) -> Answer {
    if let [option, id] = &call.args[..]
        && option == "-better-analyze"
    {
        let jobs = named(cluster, id).into_iter().map(|id| analysis(cluster, id));
        return Ok(Reply::out(format!(
            "\n\n-- Schedd: {HEAD} : <127.0.0.1:9618?...\n{}",
            jobs.collect::<String>()
        )));
    }
    let (selection, format) = split_format(call)?;
    let ids = match selection {
        [] => named(cluster, "-all"),
        [text] if text == "-allusers" || !text.starts_with('-') => named(cluster, text),
        _ => return Err(unsupported(call, &selection.join(" "))),
    };
    let jobs = ids.into_iter().filter_map(|id| cluster.model.job(id));
    Ok(Reply::out(
        jobs.map(|job| format.row(Some(job.id), |name| attribute(cluster, job, name)))
            .collect::<String>(),
    ))
}

/// Its table ends with the first condition that no machine meets.
fn analysis(cluster: &Cluster, id: JobId) -> String {
    let name = format!("{}.{:03}", id.number, id.index.unwrap_or(0));
    let mut text = format!(
        "The Requirements expression for job {name} reduces to these conditions:\n\n         Slots\n\
         Step    Matched  Condition\n-----  --------  ---------\n"
    );
    let (all, mut matching) = (cluster.model.nodes().len(), 0);
    let conditions = machines::conditions(cluster, &Description::of(cluster, id));
    for (step, condition) in conditions.unwrap_or_default().iter().enumerate() {
        matching = condition.hosts.len();
        text += &format!("[{step}]{matching:12}  {}\n", condition.text);
        if matching == 0 {
            break;
        }
    }
    text += &format!(
        "\n{name}:  Run analysis summary ignoring user priority.  Of {all} machines,\n\
         {:7} are rejected by your job's requirements\n{matching:7} are able to run your job\n\n",
        all - matching
    );
    if matching == 0 {
        text += "WARNING:  Be advised:\n   No machines matched the jobs's constraints\n\n";
    }
    text
}

/// It succeeds if any job was found.
pub(super) fn act(cluster: &mut Cluster, call: &Call) -> Answer {
    let (verb, done) = match call.command.as_str() {
        "condor_rm" => ("remove", "marked for removal"),
        "condor_hold" => ("hold", "held"),
        "condor_release" => ("release", "released"),
        _ => ("vacate", "vacated"),
    };
    let mut reply = Reply::default();
    for text in &call.args {
        let (ids, is_one) = (named(cluster, text), text.contains('.'));
        let is_idle =
            |id: &JobId| cluster.model.job(*id).is_some_and(|job| job.state == State::Pending);
        match text.as_str() {
            "-all" => reply.stdout += &format!("All jobs have been {done}\n"),
            _ if text.starts_with('-') => return Err(unsupported(call, text)),
            _ if ids.is_empty() && is_one => reply.stderr += &format!("Job {text} not found\n"),
            _ if ids.is_empty() => {
                reply.stderr += &format!("Couldn't find/{verb} all jobs in cluster {text}\n")
            }
            _ if is_one && verb == "vacate" && ids.iter().all(is_idle) => {
                reply.stderr += &format!("Job {text} not running to be vacated\n");
            }
            _ if is_one => reply.stdout += &format!("Job {text} {done}\n"),
            _ => reply.stdout += &format!("All jobs in cluster {text} have been {done}\n"),
        }
        ids.into_iter().for_each(|id| change(cluster, id, verb));
    }
    if reply.stdout.is_empty() {
        (reply.stderr, reply.code) = (format!("\n{}", reply.stderr), 1);
    }
    Ok(reply)
}

fn change(cluster: &mut Cluster, id: JobId, verb: &str) {
    let Some(job) = cluster.model.job(id) else { return };
    let (is_idle, mismatch) = (job.state == State::Pending, machines::mismatch(&job.request));
    let has_no_process = is_idle || job.state == State::Booting;
    if verb == "hold" {
        cluster
            .notes
            .insert((id, HOLD_REASON), format!("via condor_hold (by user {})", cluster.host.user));
    }
    match verb {
        "remove" => cluster.model.cancel(id),
        "release" if cluster.notes.remove(&(id, HOLD_REASON)).is_some() && is_idle => {
            cluster.model.requeue(id, mismatch)
        }
        "hold" if has_no_process => cluster.model.requeue(id, Some(Obstacle::Held)),
        "hold" | "vacate" if !is_idle => cluster.model.stop(id, End::NodeLost),
        _ => {}
    }
}
