//! A job as PBS sees it: its ids, its state and its hosts; and `qdel`.

use super::{either, is_pro};
use crate::cluster::{Cluster, HEAD};
use crate::dialect::{Answer, Call, Reply};
use crate::getopt;
use crate::model::{Job, JobId, Obstacle, Shape, Share, State};

pub(super) fn whole_id(number: u64, is_array: bool) -> String {
    format!("{number}{}.{HEAD}", if is_array { "[]" } else { "" })
}

pub(super) fn id(JobId { number, index }: JobId) -> String {
    index.map_or(whole_id(number, false), |index| format!("{number}[{index}].{HEAD}"))
}

pub(super) fn name(cluster: &Cluster, job: &Job) -> String {
    let name = cluster.submission(job.id.number).name.clone();
    job.id
        .index
        .filter(|_| !is_pro(cluster))
        .map_or(name.clone(), |index| format!("{name}-{index}"))
}

/// PBS Pro forgets a job when it ends, but an element only when its whole array has.
pub(super) fn is_known(cluster: &Cluster, job: &Job) -> bool {
    match is_pro(cluster) {
        true => cluster.model.elements(job.id.number).any(|element| !element.is_done()),
        false => cluster.is_listed(job),
    }
}

/// What an id such as `7`, `7[].head` or `7[3].head` names.
pub(super) struct Named<'a> {
    /// The id as messages print it.
    pub(super) id: String,
    pub(super) is_whole_array: bool,
    pub(super) jobs: Vec<&'a Job>,
}

pub(super) fn named<'a>(cluster: &'a Cluster, text: &str) -> Option<Named<'a>> {
    let job = text.split('.').next()?;
    let (number, index) =
        job.split_once('[').map_or((job, None), |(number, rest)| (number, rest.strip_suffix(']')));
    let is_meant = |job: &&Job| match index {
        Some("") => job.id.index.is_some(),
        _ => job.id.index.map(|index| index.to_string()).as_deref() == index,
    };
    let jobs = cluster.model.elements(number.parse().ok()?).filter(is_meant);
    let jobs = jobs.filter(|job| is_known(cluster, job)).collect();
    Some(Named { id: format!("{job}.{HEAD}"), is_whole_array: index == Some(""), jobs })
}

/// Its script has ended, and its output is being copied.
fn is_exiting(job: &Job) -> bool {
    matches!(job.state, State::Ending(_)) && job.exit.is_some()
}

pub(super) fn state(cluster: &Cluster, job: &Job) -> char {
    match job.state {
        State::Pending
            if job.blocked == Some(Obstacle::Held)
                && !(is_pro(cluster) && job.id.index.is_some()) =>
        {
            'H'
        }
        State::Pending => 'Q',
        State::Done(_) => either(cluster, 'X', 'C'),
        _ if is_exiting(job) => 'E',
        _ => 'R',
    }
}

pub(super) fn size(megabytes: u64) -> String {
    match megabytes.is_multiple_of(1024) {
        true => format!("{}gb", megabytes / 1024),
        false => format!("{megabytes}mb"),
    }
}

pub(super) fn comment(cluster: &Cluster, job: &Job) -> Option<String> {
    let nodes = &cluster.profile.nodes;
    let never = |name, asked: String, have: String| {
        format!(
            "Can Never Run: Insufficient amount of resource: {name} (R: {asked} A: {have} T: {have})"
        )
    };
    let chunks = job.request.shape.chunks();
    let scatters = matches!(job.request.shape, Shape::Chunks { scatter: true, .. });
    let memory: u64 = chunks.iter().map(|chunk| chunk.memory_mb * u64::from(chunk.count)).sum();
    let gigabytes = |megabytes: u64| format!("{}gb", megabytes / 1024);
    Some(match job.blocked.as_ref() {
        _ if job.state != State::Pending => return None,
        Some(Obstacle::Held) => return None,
        Some(Obstacle::Other(words)) => words.clone(),
        Some(Obstacle::QueueStopped) => "Not Running: Queue not started.".into(),
        Some(Obstacle::Rejected) => format!(
            "Not Running{} PBS Error: Execution server rejected request",
            either(cluster, ":", " -")
        ),
        None if cluster.model.exceeds_running_cores(&job.request) => format!(
            "Not Running: Queue {} per-user limit reached on resource ncpus",
            job.request.queue
        ),
        _ if !is_pro(cluster) => {
            "Not Running: Not enough of the right type of nodes are available".into()
        }
        Some(Obstacle::NodeCores) => "Not Running: Insufficient amount of resource: ncpus ".into(),
        Some(Obstacle::NodeMemory) => {
            never("mem", gigabytes(memory), gigabytes(nodes.memory_mb * u64::from(nodes.count)))
        }
        Some(Obstacle::NodeGpus) => {
            never("ngpus", chunks[0].gpus.to_string(), nodes.gpus.to_string())
        }
        Some(Obstacle::ClusterSize) if scatters => {
            "Can Never Run: Not enough total nodes available".into()
        }
        Some(Obstacle::ClusterSize) => never(
            "ncpus",
            job.request.shape.cores().to_string(),
            (nodes.cores * nodes.count).to_string(),
        ),
        _ => "Not Running: Not enough free nodes available".into(),
    })
}

/// The script runs on the first. Torque does not sort its hosts.
pub(super) fn shares<'a>(cluster: &Cluster, job: &'a Job) -> Vec<&'a Share> {
    either(cluster, job.shares.iter().collect(), job.shares.iter().rev().collect())
}

pub(super) fn core_range(share: &Share) -> String {
    match share.cores[..] {
        [first, .., last] => format!("{first}-{last}"),
        _ => share.cores[0].to_string(),
    }
}

pub(super) fn exec_host(cluster: &Cluster, job: &Job) -> String {
    let shares = shares(cluster, job);
    let hosts = shares.iter().enumerate().map(|(at, share)| {
        let (host, count) = (cluster.node_name(share.node), share.cores.len());
        let chunk = shares[..at].iter().filter(|earlier| earlier.node == share.node).count();
        match (is_pro(cluster), count) {
            (true, 1) => format!("{host}/{chunk}"),
            (true, _) => format!("{host}/{chunk}*{count}"),
            (false, _) => format!("{host}/{}", core_range(share)),
        }
    });
    hosts.collect::<Vec<_>>().join("+")
}

pub(super) fn exec_vnode(cluster: &Cluster, job: &Job) -> String {
    let submission = cluster.submission(job.id.number);
    let has = |name| submission.attr(&format!("Resource_List.{name}")).is_some();
    let chunks = job.shares.iter().map(|share| {
        let amount = |name, amount: u64, unit| match amount {
            0 => String::new(),
            _ => format!(":{name}={amount}{unit}"),
        };
        let mut parts = [
            amount("ncpus", share.cores.len() as u64, ""),
            amount("mem", share.memory_mb * 1024, "kb"),
            amount("ngpus", share.gpus.len() as u64, ""),
        ];
        // The chunk that is made from a job-wide request starts with its memory.
        if has("mem") && !has("nodes") {
            parts.swap(0, 1);
        }
        format!("({}{})", cluster.node_name(share.node), parts.concat())
    });
    chunks.collect::<Vec<_>>().join("+")
}

/// The good ids of a list are deleted, whatever is wrong with the others.
pub(super) fn delete(cluster: &mut Cluster, call: &Call) -> Answer {
    let parsed = getopt::letters("W:", &call.args, false).ok().filter(|(_, ids)| !ids.is_empty());
    let (_, ids) = parsed.ok_or_else(|| Reply::fail(2, "usage: qdel job_identifier..."))?;
    let mut reply = Reply::default();
    for text in ids {
        let (code, words) = match named(cluster, &text) {
            None => (1, format!("illegally formed job identifier: {text}")),
            Some(Named { id, jobs, .. }) if jobs.is_empty() => {
                (153, format!("{} {id}", either(cluster, "Unknown Job Id", "nonexistent job id:")))
            }
            Some(Named { id, jobs, is_whole_array: false }) if jobs[0].is_done() => either(
                cluster,
                (55, format!("Request invalid for finished array subjob {id}")),
                (
                    170,
                    format!(
                        "Request invalid for state of job MSG=invalid state for job - COMPLETE {id}"
                    ),
                ),
            ),
            Some(Named { id, jobs, is_whole_array: false }) if is_exiting(jobs[0]) => {
                (168, format!("Request invalid for state of job {id}"))
            }
            Some(Named { jobs, .. }) => {
                let ids: Vec<JobId> = jobs.iter().map(|job| job.id).collect();
                ids.into_iter().for_each(|id| cluster.model.cancel(id));
                continue;
            }
        };
        reply.code = code;
        reply.stderr += &format!("qdel: {words}\n");
    }
    Ok(reply)
}
