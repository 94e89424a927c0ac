//! `condor_submit`.

use std::collections::BTreeMap;

use super::description::Description;
use super::{HOLD_REASON, machines};
use crate::cluster::{Cluster, Submission};
use crate::dialect::{Answer, Call, Reply, unsupported};
use crate::model::{Array, Chunk, JobId, Obstacle, Refusal, Request, Shape};

/// A machine rounds a request for memory up to a multiple of so many mebibytes.
const QUANTUM: u64 = 128;

/// These would change what a job does, in ways that the mock lacks.
const LACKING: [&str; 5] = ["getenv", "environment", "initialdir", "input", "machine_count"];

fn refuse(words: impl std::fmt::Display) -> Reply {
    Reply { stdout: "Submitting job(s)".into(), ..Reply::fail(1, words) }
}

fn parse_error(expression: String) -> Reply {
    refuse(format!("ERROR: Parse error in expression: \n\t{expression}\n\t"))
}

/// The keys, and the number of jobs.
fn parse(text: &str) -> Result<(BTreeMap<String, String>, u32), Reply> {
    let wrong = |line: usize, why: &str| {
        refuse(format!(
            "\nERROR: on Line {line} of submit file: {why}\n\nERROR: Failed to parse command file (line {line})."
        ))
    };
    let mut keys = BTreeMap::new();
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        } else if let Some((key, value)) = line.split_once('=') {
            keys.insert(key.trim().to_lowercase(), value.trim().to_owned());
        } else {
            let count = line.strip_prefix("queue").map(str::trim);
            let count = count.and_then(|it| if it.is_empty() { Some(1) } else { it.parse().ok() });
            return Ok((
                keys,
                count
                    .filter(|count| (1..1 << 22).contains(count))
                    .ok_or_else(|| wrong(number, ""))?,
            ));
        }
    }
    Err(wrong(text.lines().count(), "no queue statement"))
}

fn mebibytes(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = ["M", "G", "T"]
        .iter()
        .position(|it| unit.is_empty() || unit.to_uppercase().starts_with(it))?;
    Some(u64::from(number.trim().parse::<u32>().ok()?) << (10 * power))
}

/// What a job takes of a machine.
pub(super) fn wants(description: &Description) -> Result<Chunk, Reply> {
    let number = |key, name, read: fn(&str) -> Option<u64>| {
        let read =
            |text: String| read(&text).ok_or_else(|| parse_error(format!("{name} = {text}")));
        description.get(key).map(read).transpose()
    };
    let count = |text: &str| text.parse::<u32>().ok().map(u64::from);
    Ok(Chunk {
        count: 1,
        cores: number("request_cpus", "RequestCpus", count)?.unwrap_or(1).max(1) as u32,
        memory_mb: number("request_memory", "RequestMemory", mebibytes)?
            .unwrap_or(1)
            .next_multiple_of(QUANTUM),
        gpus: number("request_gpus", "RequestGPUs", count)?.unwrap_or(0) as u32,
    })
}

pub(super) fn call(cluster: &mut Cluster, call: &Call) -> Answer {
    let [path] = &call.args[..] else { return Err(unsupported(call, "anything but one file")) };
    if path.contains('=') {
        return Err(unsupported(call, "an argument with `=`, which is a setting"));
    }
    let text = call.script(Some(path), |why| {
        Reply::fail(1, format!("\nERROR: Failed to open command file ({path}) ({why})"))
    })?;
    let (keys, count) = parse(text)?;
    let description = Description { keys, id: JobId { number: 0, index: None } };
    if let Some(key) = LACKING.into_iter().find(|key| description.keys.contains_key(*key)) {
        return Err(unsupported(call, key));
    }
    description
        .get("executable")
        .ok_or_else(|| refuse("ERROR: No 'executable' parameter was provided"))?;
    if let Some(group) = description.get("accounting_group").filter(|it| it.contains(' ')) {
        return Err(refuse(format!("ERROR: Invalid accounting_group: {group}")));
    }
    let shape = Shape::Chunks { chunks: vec![wants(&description)?], scatter: true };
    let conditions = machines::conditions(cluster, &description).map_err(|condition| {
        let is_expression = condition.contains(['(', '=', '<', '>', '|']);
        if is_expression {
            unsupported(call, &condition)
        } else {
            parse_error(format!("Requirements = ({condition})"))
        }
    })?;
    let mut request = Request::new(cluster.default_queue(), shape);
    request.hosts = conditions.last().map_or(Vec::new(), |condition| condition.hosts.clone());
    request.array = (count > 1).then(|| Array { indices: (0..count).collect(), limit: None });
    request.requeue = true;
    let is_held = description.get("hold").is_some_and(|it| it.eq_ignore_ascii_case("true"));
    request.blocked = if is_held { Some(Obstacle::Held) } else { machines::mismatch(&request) };
    let submission = Submission {
        name: description.get("batch_name").unwrap_or_default(),
        // As directives, for the site's filters.
        script: text.lines().map(|line| format!("#$ {line}\n")).collect(),
        cwd: call.cwd.clone(),
        attrs: description.keys,
        ..Submission::default()
    };
    let number = cluster.submit(call, submission, request).map_err(|why| {
        let limit = |name| {
            format!("\nERROR: Failed to create proc\nNumber of submitted jobs would exceed {name}")
        };
        refuse(match why {
            Refusal::Site(words) => {
                format!("\nERROR: Failed to commit job submission into the queue.\nERROR: {words}")
            }
            Refusal::ArrayLimit(_) => limit("MAX_JOBS_PER_SUBMISSION"),
            _ => limit("MAX_JOBS_PER_OWNER"),
        })
    })?;
    for id in cluster.ids(number).into_iter().filter(|_| is_held) {
        cluster.notes.insert((id, HOLD_REASON), "submitted on hold at user's request".into());
    }
    let dots = ".".repeat(count as usize);
    Ok(Reply::out(format!(
        "Submitting job(s){dots}\n{count} job(s) submitted to cluster {number}.\n"
    )))
}
