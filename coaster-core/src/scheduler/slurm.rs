//! Slurm.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{
    Argv, Asking, Dialect, Pending, Queue, Replies, Reply, Request, Scheduler, argv, node_facts,
};
use crate::engine::RefusalKind::{Limit, Outage, Permanent};
use crate::engine::{JobRef, JobState, Listing, Poll};
use crate::problem::Problem;
use crate::site::Site;
use crate::units::{Span, clock_time};

pub(super) struct Slurm;

const DIALECT: Dialect = Dialect {
    marker: "#SBATCH",
    index_variable: "SLURM_ARRAY_TASK_ID",
    refusals: &[
        ("maxsubmitjob", Limit, ""),
        ("grpsubmitjob", Limit, ""),
        ("socket timed out", Outage, ""),
        ("unable to contact slurm", Outage, ""),
        ("temporarily una", Outage, ""),
        ("zero bytes were transmitted", Outage, ""),
        ("authentication error", Outage, ""),
        ("invalid partition", Permanent, "set `queue` to a partition that `sinfo` lists"),
        ("partition not available", Permanent, "set `queue` to a partition that is up"),
        ("invalid account", Permanent, "set `account` to one that you may use in this partition"),
        ("invalid qos", Permanent, "correct --qos in `directives`"),
        ("time limit is invalid", Permanent, "lower `pilot_time`"),
        ("maxwall", Permanent, "lower `pilot_time`"),
        ("node count specification", Permanent, "change `max_nodes` or `node_granularity`"),
        ("memory specification", Permanent, "lower `memory_per_node`"),
        ("generic resource", Permanent, "change `gpus_per_node`, or choose a queue with GPUs"),
        ("cpu count per node", Permanent, "lower `cores_per_node`"),
        ("more processors requested", Permanent, "lower `cores_per_node` or `max_nodes`"),
        (
            "node configuration is not",
            Permanent,
            "lower `cores_per_node`, `memory_per_node`, `gpus_per_node` or `max_nodes`",
        ),
        (
            "unrecognized option",
            Permanent,
            "correct `directives`, or drop ours with `skip_directives`",
        ),
    ],
};

/// Parts of the reasons for which a job waits for ever, and the setting to change.
const DEAD_ENDS: [(&str, &str); 13] = [
    ("PartitionTimeLimit", "lower `pilot_time`"),
    ("MaxWallDurationPerJob", "lower `pilot_time`"),
    ("PartitionNodeLimit", "change `max_nodes` or `node_granularity`"),
    ("MaxNodePerJob", "lower `max_nodes`"),
    ("MaxCpuPerJob", "lower `cores_per_node` or `max_nodes`"),
    ("MaxMemoryPerJob", "lower `memory_per_node`"),
    ("PartitionConfig", "lower `pilot_time`, `cores_per_node` or `max_nodes`"),
    ("BadConstraints", "check `cores_per_node` and `directives`"),
    ("PartitionDown", "choose another `queue`, or wait until it is up"),
    ("PartitionInactive", "choose another `queue`, or wait until it is up"),
    ("InvalidAccount", "change `account`"),
    ("InvalidQOS", "correct --qos in `directives`"),
    ("use this partition", "change `account` or `queue`"),
];

impl Scheduler for Slurm {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn program(&self, _: &Site) -> String {
        "sbatch".to_owned()
    }

    fn directives(&self, &Request { site, order, cores, walltime }: &Request) -> Vec<String> {
        let always = [
            format!("--job-name={}", order.name),
            format!("--nodes={}", order.nodes),
            format!("--ntasks-per-node={cores}"),
            format!("--time={}", Span(walltime).clock()),
            "--output=/dev/null".to_owned(),
            // After a node's failure, Slurm would run the same pilot again.
            "--no-requeue".to_owned(),
        ];
        let sometimes = [
            (order.count > 1).then(|| format!("--array=1-{}", order.count)),
            site.queue.as_ref().map(|queue| format!("--partition={queue}")),
            site.account.as_ref().map(|account| format!("--account={account}")),
            site.memory_per_node.map(|memory| format!("--mem={}M", memory.mebibytes())),
            site.gpus_per_node.filter(|&gpus| gpus > 0).map(|gpus| format!("--gres=gpu:{gpus}")),
            site.exclusive.then(|| "--exclusive".to_owned()),
        ];
        always.into_iter().chain(sometimes.into_iter().flatten()).collect()
    }

    /// Without `--parsable`, since a site's banner may well hold a bare number.
    fn submit(&self, _: &Request, script: &str) -> Argv {
        argv(&["sbatch", script])
    }

    /// A job on another cluster is `ID;CLUSTER`.
    fn job_ids(&self, _: &Site, reply: &Reply) -> Vec<String> {
        let lines = || reply.stdout.lines().chain(reply.stderr.lines()).map(str::trim);
        let announced = lines().filter_map(|line| {
            Some(line.split_once("Submitted batch job ")?.1.replace(" on cluster ", ";"))
        });
        let is_id = |id: &String| split_cluster(id).0.parse::<u64>().is_ok();
        let ids: Vec<String> = announced.filter(is_id).collect();
        if ids.is_empty() {
            reply.stdout.lines().map(|line| line.trim().to_owned()).filter(is_id).collect()
        } else {
            ids
        }
    }

    fn poll(&self, _: &Site, poll: &Poll, replies: &Replies) -> Asking<Vec<Listing>> {
        let mut clusters: BTreeSet<_> = poll.jobs.iter().map(|job| split_cluster(job).1).collect();
        if clusters.is_empty() {
            clusters.insert(None);
        }
        let mut listings = Vec::new();
        for cluster in clusters {
            let mut command = vec!["squeue", "--me", "-a", "-h", "-r", "-o", "%i|%T|%r|%j"];
            command.extend(cluster.into_iter().flat_map(|cluster| ["-M", cluster]));
            let reply = replies.to(&command)?;
            let complaint = reply.stderr.to_lowercase();
            let is_doubtful = ["error", "timed out", "timeout", "unable to"]
                .iter()
                .any(|word| complaint.contains(word));
            if !reply.succeeded() || is_doubtful {
                return Err(Pending::Failed(reply.words()));
            }
            listings.extend(reply.stdout.lines().flat_map(|row| parse_row(row, cluster)).flatten());
        }
        Ok(listings)
    }

    fn cancel(&self, _: &Site, jobs: &[JobRef]) -> Vec<Argv> {
        let mut calls = BTreeMap::new();
        for JobRef { job, element } in jobs {
            let (id, cluster) = split_cluster(job);
            let start =
                || argv(&cluster.map_or(vec!["scancel"], |name| vec!["scancel", "-M", name]));
            let id = element.map_or(id.to_owned(), |element| format!("{id}_{element}"));
            calls.entry(cluster).or_insert_with(start).push(id);
        }
        calls.into_values().collect()
    }

    fn queues(&self, _: &Site, replies: &Replies) -> Asking<Vec<Queue>> {
        let table = replies.stdout(&["sinfo", "-h", "-e", "-o", "%P|%a|%l|%L|%D|%c|%m|%s|%h"])?;
        let rows = table.lines().map(|row| row.trim().split('|').collect::<Vec<_>>());
        let mut rows: Vec<_> = rows.filter(|row| row.len() >= 8).collect();
        rows.sort_by_key(|row| row[0]);
        let number = |field: &str| field.trim_end_matches('+').parse::<u32>().ok();
        let queues = rows.chunk_by(|a, b| a[0] == b[0]).map(|kinds| {
            let mut facts = node_facts(kinds.iter().filter_map(|row| {
                // Slurm reports 1 MB where it was never told the memory.
                let memory = number(row[6]).filter(|&megabytes| megabytes > 1);
                Some((number(row[4])?, number(row[5])?, memory.map(|m| u64::from(m) << 20)))
            }));
            let row = &kinds[0];
            facts.max_time = time_limit(row[2]);
            facts.max_nodes =
                facts.max_nodes.into_iter().chain(row[7].rsplit('-').next().and_then(number)).min();
            let name = row[0].trim_end_matches('*').to_owned();
            Queue {
                name,
                is_default: row[0].ends_with('*'),
                is_open: row[1] == "up",
                facts,
                pes: Vec::new(),
            }
        });
        Ok(queues.collect())
    }
}

fn split_cluster(job: &str) -> (&str, Option<&str>) {
    job.split_once(';').map_or((job, None), |(id, cluster)| (id, Some(cluster)))
}

/// `[D-][H:]M:S`, or `infinite`.
fn time_limit(text: &str) -> Option<Duration> {
    clock_time(text).or_else(|| clock_time(&format!("0:{text}")))
}

fn parse_row(row: &str, cluster: Option<&str>) -> Option<Vec<Listing>> {
    let [id, state, reason, name] = *row.trim().splitn(4, '|').collect::<Vec<_>>() else {
        return None;
    };
    let (job, elements) = id.split_once('_').map_or((id, None), |(job, rest)| (job, Some(rest)));
    job.parse::<u64>().ok()?;
    let job = cluster.map_or(job.to_owned(), |cluster| format!("{job};{cluster}"));
    let state = match state.split([' ', '+']).next()? {
        "RUNNING" | "SIGNALING" => JobState::Running,
        "COMPLETING" | "STAGE_OUT" => JobState::Ending,
        "COMPLETED" | "CANCELLED" | "FAILED" | "TIMEOUT" | "NODE_FAIL" | "PREEMPTED"
        | "BOOT_FAIL" | "DEADLINE" | "OUT_OF_MEMORY" | "REVOKED" => JobState::Ended,
        _ => match DEAD_ENDS.iter().find(|(part, _)| reason.contains(part)) {
            Some((_, remedy)) => JobState::Stuck(
                Problem::new(format!("job {job} will never start: {reason}")).remedy(remedy),
            ),
            None => JobState::Waiting(if reason == "None" { "" } else { reason }.to_owned()),
        },
    };
    Some(super::elements::listings(&job, elements, name, &state))
}
