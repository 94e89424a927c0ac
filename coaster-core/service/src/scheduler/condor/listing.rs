//! The user's jobs, and why one is held or finds no machine.

use coaster_engine::problem::Problem;
use coaster_engine::site::Site;
use coaster_engine::{JobRef, JobState, Listing, Poll};

use super::pool::GROWS;
use crate::scheduler::common::{Asking, Replies};

/// The free text comes last.
const JOBS: [&str; 7] = [
    "condor_q",
    "-af:jt",
    "JobStatus",
    "TotalSubmitProcs",
    "NumJobStarts",
    "JobBatchName",
    "HoldReason",
];

/// Words of a hold's reason or of a condition that no machine meets, in lower case.
const CURES: [(&str, &str); 9] = [
    (
        "transfer ",
        "check that the run directory stays readable, and any transfer_input_files in `directives`",
    ),
    // It is for each core, and the analysis stops at the first condition that fails.
    ("requestmemory", "lower `cores_per_node`, `memory_per_node` or the tasks' `memory`"),
    ("memory", "change `memory_per_node`, or the tasks' `memory`"),
    ("cpus", "lower `cores_per_node`"),
    ("gpus", "lower `gpus_per_node`"),
    ("disk", "put another \"request_disk = …\" into `directives`"),
    ("duration", "lower `pilot_time`"),
    ("target.arch", "run a `coaster` that was built for the pool's machines"),
    ("via condor_hold", "cancel the run, if it is not to order more"),
];

fn with_cure(what: String, cause: &str) -> Problem {
    let cause = cause.to_lowercase();
    let cure = CURES.iter().find(|(words, _)| cause.contains(words));
    Problem::new(what).remedy(cure.map_or("correct `directives`", |(_, cure)| cure))
}

pub(super) fn poll(site: &Site, poll: &Poll, replies: &Replies) -> Asking<Vec<Listing>> {
    let (reply, table) = (replies.to(&JOBS)?, replies.stdout(&JOBS)?);
    let mut rows = Vec::from_iter(table.lines().filter_map(listing));
    if rows.is_empty() && !reply.is_silent() {
        return Err(reply.unreadable());
    }
    // The analysis fetches every machine's ad, so it is made only while no pilot runs.
    let ours = || rows.iter().filter(|row| poll.jobs.contains(&row.id.job));
    let first = ours().find(|row| matches!(row.state, JobState::Waiting(_)));
    if let Some(JobRef { job, element }) = first.map(|row| row.id.clone())
        && ours().all(|row| row.state != JobState::Running)
    {
        let id = format!("{job}.{}", element.map_or(0, |element| element - 1));
        let state = analyse(site, replies.optional(&["condor_q", "-better-analyze", &id])?);
        let alike =
            |row: &&mut Listing| row.id.job == job && matches!(row.state, JobState::Waiting(_));
        rows.iter_mut().filter(alike).for_each(|row| row.state = state.clone());
    }
    Ok(rows)
}

fn listing(row: &str) -> Option<Listing> {
    let [id, status, count, starts, name, reason] = row.splitn(6, '\t').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let (job, process) = id.split_once('.').filter(|(job, _)| job.parse::<u64>().is_ok())?;
    let element = Some(process.parse::<u32>().ok()?.checked_add(1)?).filter(|_| count != "1");
    let state = match status {
        "1" if starts.parse().is_ok_and(|starts: u32| starts > 0) => JobState::Halted(
            Problem::new(format!("job {id} was evicted, so a new one takes its place")),
        ),
        "2" | "6" | "7" => JobState::Running,
        "3" => JobState::Ending,
        "4" => JobState::Ended,
        "5" => JobState::Halted(with_cure(
            format!("job {id} was held, and is removed: {reason}"),
            reason,
        )),
        _ => JobState::Waiting(String::new()),
    };
    Some(Listing { id: JobRef { job: job.to_owned(), element }, name: name.to_owned(), state })
}

/// The summary counts a busy machine with all its resources, so "no match" does not mean "full".
fn analyse(site: &Site, analysis: &str) -> JobState {
    let verdict =
        analysis.split_once("Be advised:").and_then(|(_, rest)| rest.trim().lines().next());
    let Some(verdict) = verdict else { return JobState::Waiting(String::new()) };
    // A row of its table is `[STEP] MATCHES CONDITION`.
    let unmet = analysis
        .lines()
        .filter(|row| row.starts_with('['))
        .filter_map(|row| row.split_once(']')?.1.trim().strip_prefix("0 ").map(str::trim));
    let unmet = Vec::from_iter(unmet).join(" && ");
    if unmet.is_empty() || !verdict.starts_with("No machines matched") {
        // The machines refuse it by rules of their own, which may change with the hour.
        return JobState::Waiting(verdict.to_owned());
    }
    let problem = with_cure(format!("{verdict}: none has {unmet}"), &unmet);
    if site.findings.contains_key(GROWS) {
        JobState::Waiting(format!("{}, unless such machines are yet to come", problem.one_line()))
    } else {
        JobState::Doubtful(problem.what.clone(), problem.at("the pilots will never start"))
    }
}
