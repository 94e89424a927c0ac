//! Reading `qstat -f`. The full format is the only one that both have, that cuts no name and that
//! gives reasons.

use std::collections::HashMap;

use coaster_engine::problem::Problem;
use coaster_engine::{JobRef, JobState, Listing, Poll};

use super::{TOO_WIDE, TRY_REQUEST};
use crate::scheduler::common::{Asking, Pending, Replies};

/// Parts of the comments on a job that waits for ever, and the setting to change.
const DEAD_ENDS: [(&str, &str); 5] = [
    ("Can Never Run: Insufficient amount of resource: mem", "lower `memory_per_node`"),
    ("Can Never Run: Insufficient amount of resource: walltime", "lower `pilot_time`"),
    ("Can Never Run", TOO_WIDE),
    ("PBS Error", TRY_REQUEST),
    (
        "too many failed attempts",
        "check `account` and `directives`, and that you can log in to the nodes",
    ),
];

pub(super) fn poll(poll: &Poll, replies: &Replies) -> Asking<Vec<Listing>> {
    let mut command = vec!["qstat", "-f", "-t"];
    let asks_ids = !poll.wants_names && !poll.jobs.is_empty();
    command.extend(poll.jobs.iter().map(String::as_str).filter(|_| asks_ids));
    let reply = replies.to(&command)?;
    let complaints = reply.stderr.to_lowercase();
    let is_about_an_id =
        |line: &&str| line.contains("unknown job id") || line.contains("job has finished");
    let (of_ids, others): (Vec<&str>, Vec<&str>) = complaints.lines().partition(is_about_an_id);
    let others = others.join("\n");
    let listings = listings(&reply.stdout, &poll.jobs);
    let is_answered = |job: &String| {
        listings.iter().any(|row| row.id.job == *job)
            || of_ids.iter().any(|line| line.contains(&job.to_lowercase()))
    };
    let is_whole = !poll.jobs.is_empty() && poll.jobs.iter().all(is_answered);
    let has_answers = !listings.is_empty() || !of_ids.is_empty();
    // Asked for ids, it accounts for each.
    let is_evasive = others.contains("error") || (asks_ids && !others.trim().is_empty());
    let is_doubtful = complains(&others) || (is_evasive && !has_answers);
    if reply.code.is_none()
        || (is_doubtful && !is_whole)
        || (!reply.succeeded() && of_ids.is_empty())
    {
        Err(Pending::Failed(reply.words()))
    } else if !has_answers && !reply.stdout.trim().is_empty() {
        Err(reply.unreadable())
    } else {
        Ok(listings)
    }
}

/// Whether a command that exited 0 has said, all the same, that it did not do its work.
fn complains(said: &str) -> bool {
    let words = "usage,unrecognized,invalid option,timed out,timeout,unable to,connect,denied,\
                 failure,failed";
    words.split(',').any(|word| said.contains(word))
}

/// `123`, `123[]` or `123[4]`, and then perhaps `.server`.
pub(super) struct Id<'a> {
    number: &'a str,
    index: Option<&'a str>,
    pub(super) server: &'a str,
}

pub(super) fn parse_id(text: &str) -> Option<Id<'_>> {
    let (job, server) = text.split_once('.').unwrap_or((text, ""));
    let (number, index) = match job.split_once('[') {
        Some((number, rest)) => (number, Some(rest.strip_suffix(']')?)),
        None => (job, None),
    };
    let is_server = server.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@:*".contains(c));
    (number.parse::<u64>().is_ok() && is_server).then_some(Id { number, index, server })
}

pub(super) type Attributes = HashMap<String, String>;

/// Headings, each with its `name = value` lines. A job's variables can hold lines that look like
/// either, so a heading must follow a blank line and the first of a name counts.
pub(super) fn blocks(text: &str) -> Vec<(String, Attributes)> {
    let unwrapped = text.replace("\n\t", "");
    let blocks = unwrapped.split("\n\n").filter_map(|block| {
        let lines: Vec<&str> = block.lines().filter(|line| !line.is_empty()).collect();
        let start = lines.iter().position(|line| line.starts_with(' '))?;
        let mut attributes = Attributes::new();
        for (name, value) in lines[start..].iter().filter_map(|line| line.split_once(" = ")) {
            let known = attributes.entry(name.trim().to_owned()).or_default();
            // A limit has a line for each user or group.
            if known.is_empty() || known.starts_with('[') {
                known.push_str(value.trim());
            }
        }
        Some(((*lines[..start].last()?).to_owned(), attributes))
    });
    blocks.collect()
}

fn listings(text: &str, known: &[String]) -> Vec<Listing> {
    // The server's name may be printed longer or shorter than `qsub` gave it.
    let known: HashMap<&str, &String> =
        known.iter().filter_map(|job| Some((parse_id(job)?.number, job))).collect();
    let mut listings: Vec<Listing> = Vec::new();
    let mut parent: Option<Listing> = None;
    for (heading, job) in blocks(text) {
        let Some(id) = heading.strip_prefix("Job Id:").and_then(|id| parse_id(id.trim())) else {
            continue;
        };
        let whole = known.get(id.number).map(|&job| job.clone()).unwrap_or_else(|| {
            let brackets = if id.index.is_some() { "[]" } else { "" };
            format!("{}{brackets}.{}", id.number, id.server).trim_end_matches('.').to_owned()
        });
        let field = |key| job.get(key).map_or("", String::as_str);
        let element = id.index.and_then(|index| index.parse().ok());
        // Torque adds an element's index to its name. So might a name of ours seem to.
        let name =
            element.and_then(|index: u32| field("Job_Name").strip_suffix(&format!("-{index}")));
        let name = name.filter(|_| parent.as_ref().is_none_or(|parent| parent.id.job != whole));
        let mut state = state(&whole, field("job_state"), field("comment"));
        if let Some(parent) = parent.as_ref().filter(|parent| parent.id.job == whole) {
            // The elements speak for the array, but only it may carry the comment.
            listings.pop_if(|last| last == parent);
            if matches!((&state, &parent.state), (JobState::Waiting(_), JobState::Stuck(_))) {
                state = parent.state.clone();
            }
        }
        let listing = Listing {
            id: JobRef { job: whole, element },
            name: name.unwrap_or(field("Job_Name")).to_owned(),
            state,
        };
        if id.index == Some("") {
            parent = Some(listing.clone());
        }
        listings.push(listing);
    }
    listings
}

fn state(job: &str, letter: &str, comment: &str) -> JobState {
    match (letter, DEAD_ENDS.iter().find(|(part, _)| comment.contains(part))) {
        ("R" | "B", _) => JobState::Running,
        // A job that is exiting can be neither cancelled nor hurried.
        ("E" | "C" | "F" | "X", _) => JobState::Ended,
        ("Q", _) if comment.contains("Execution server rejected") => {
            JobState::Waiting(comment.to_owned())
        }
        (_, Some((_, remedy))) => JobState::Stuck(
            Problem::new(format!("job {job} will never start: {comment}")).remedy(remedy),
        ),
        ("H", _) if comment.is_empty() => JobState::Waiting("held".to_owned()),
        _ => JobState::Waiting(comment.to_owned()),
    }
}
