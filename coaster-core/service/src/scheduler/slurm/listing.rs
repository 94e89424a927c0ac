//! Reading `squeue`.

use std::collections::BTreeSet;

use coaster_engine::problem::Problem;
use coaster_engine::site::Site;
use coaster_engine::{JobState, Listing, Poll};

use super::{defaults, on, split_cluster};
use crate::scheduler::common::{Asking, Pending, Replies, elements};

/// It shows that a reply with no rows is an empty queue.
const HEADER: &str = "JOBID|STATE|REASON|NAME";

/// Parts of the reasons for which a job waits for ever, and the setting to change.
const DEAD_ENDS: [(&str, &str); 17] = [
    ("PartitionTimeLimit", "lower `pilot_time`"),
    ("MaxWallDurationPerJob", "lower `pilot_time`"),
    ("PartitionNodeLimit", "change `max_nodes` or `node_granularity`"),
    ("MaxNodePerJob", "lower `max_nodes`"),
    ("MaxCpuPerJob", "lower `cores_per_node` or `max_nodes`"),
    ("MaxCpuPerNode", "lower `cores_per_node`"),
    ("MaxMem", "lower `memory_per_node`"),
    ("MaxGRESPerJob", "lower `gpus_per_node` or `max_nodes`"),
    ("PerJob", "lower `pilot_time`, `cores_per_node` or `max_nodes`"),
    ("QOSMinGRES", "set `gpus_per_node`, or choose another `queue`"),
    ("QOSMin", "raise `node_granularity` and `max_nodes`, or `cores_per_node`"),
    ("PartitionConfig", "check `account`, or lower `pilot_time`, `cores_per_node` or `max_nodes`"),
    ("BadConstraints", "check `cores_per_node` and `directives`"),
    ("InvalidAccount", "change `account`"),
    ("InvalidQOS", "correct --qos in `directives`"),
    ("NotAllowed", "change `account` or `queue`, or --qos in `directives`"),
    ("use this partition", "change `account` or `queue`"),
];

struct Row<'a> {
    job: &'a str,
    elements: Option<&'a str>,
    state: &'a str,
    reason: &'a str,
    name: &'a str,
}

pub(super) fn poll(site: &Site, poll: &Poll, replies: &Replies) -> Asking<Vec<Listing>> {
    let named = defaults::clusters(site);
    let mut clusters: BTreeSet<_> = poll.jobs.iter().map(|job| split_cluster(job).1).collect();
    if poll.wants_names || clusters.is_empty() {
        clusters.extend(named.iter().map(|name| Some(name.as_str())));
        clusters.extend(named.is_empty().then_some(None));
    }
    // Slurm before 20.02 has no `--me`.
    let user = rustix::process::getuid().as_raw().to_string();
    let mut listings = Vec::new();
    for cluster in clusters {
        let reply =
            replies.to(&on(cluster, &["squeue", "-u", &user, "-a", "-r", "-o", "%i|%T|%r|%j"]))?;
        let rows: Vec<Row> = reply.stdout.lines().filter_map(parse_row).collect();
        let id =
            |row: &Row| cluster.map_or(row.job.to_owned(), |name| format!("{};{name}", row.job));
        let is_ours = |row: &Row| poll.jobs.contains(&id(row));
        let is_a_list = !rows.is_empty() || reply.stdout.lines().any(|line| line.trim() == HEADER);
        // A site's wrapper may leave the header out.
        let is_silent = reply.is_silent();
        let is_partial = reply.stderr.contains("slurm_load_") && !rows.iter().any(is_ours);
        if !reply.succeeded() || is_partial {
            return Err(Pending::Failed(reply.words()));
        } else if !is_a_list && !is_silent {
            return Err(reply.unreadable());
        }
        let holds_nothing = rows.iter().all(|row| row.state == "PENDING");
        for row in &rows {
            let mut state = state(row, holds_nothing);
            // A job in several partitions shows the reason of any one of them.
            if matches!(state, JobState::Stuck(_))
                && row.reason.contains("artition")
                && is_ours(row)
            {
                let command = on(cluster, &["squeue", "-h", "-j", row.job, "-o", "%P"]);
                let lists =
                    [replies.optional(&command)?, site.queue.as_deref().unwrap_or_default()];
                let is_list = |line: &str| line.contains(',') && !line.contains([' ', '|']);
                if lists.iter().flat_map(|text| text.lines()).any(is_list) {
                    state = JobState::Waiting(format!("{}, in one of its partitions", row.reason));
                }
            }
            listings.extend(elements::listings(&id(row), row.elements, row.name, &state));
        }
    }
    Ok(listings)
}

fn parse_row(row: &str) -> Option<Row<'_>> {
    let [id, state, reason, name] = *row.trim().splitn(4, '|').collect::<Vec<_>>() else {
        return None;
    };
    let (job, elements) = id.split_once('_').map_or((id, None), |(job, rest)| (job, Some(rest)));
    job.parse::<u64>().ok()?;
    Some(Row { job, elements, state: state.split([' ', '+']).next()?, reason, name })
}

/// The user `holds_nothing` if none of their jobs has started.
fn state(&Row { job, state, reason, .. }: &Row, holds_nothing: bool) -> JobState {
    let never =
        |remedy| Problem::new(format!("job {job} will never start: {reason}")).remedy(remedy);
    let is_users_limit = reason.contains("PerUser");
    match (state, DEAD_ENDS.iter().find(|(part, _)| reason.contains(part))) {
        ("RUNNING" | "SIGNALING", _) => JobState::Running,
        ("COMPLETING" | "STAGE_OUT", _) => JobState::Ending,
        (
            "COMPLETED" | "CANCELLED" | "FAILED" | "TIMEOUT" | "NODE_FAIL" | "PREEMPTED"
            | "BOOT_FAIL" | "DEADLINE" | "OUT_OF_MEMORY",
            _,
        ) => JobState::Ended,
        ("REVOKED", _) => {
            JobState::Waiting("it went to another cluster of the federation".to_owned())
        }
        _ if is_users_limit && holds_nothing => JobState::Doubtful(
            reason.to_owned(),
            never(
                "it alone is above your limit: lower `cores_per_node` or `max_nodes`, or change `queue`",
            ),
        ),
        (_, Some((_, remedy))) if !is_users_limit && !reason.contains("PerAccount") => {
            JobState::Stuck(never(remedy))
        }
        _ => JobState::Waiting(if reason == "None" { "" } else { reason }.to_owned()),
    }
}
