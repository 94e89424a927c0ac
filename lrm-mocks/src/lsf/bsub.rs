//! `bsub`.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{extra, try_again};
use crate::cluster::{Cluster, Submission};
use crate::dialect::{Answer, Call, Reply, directive_lines, unsupported};
use crate::model::{Array, Chunk, Obstacle, PerSlot, Refusal, Request, Shape};

const WITH_VALUE: [&str; 15] =
    ["J", "n", "R", "W", "M", "q", "P", "G", "o", "oo", "e", "eo", "gpu", "cwd", "env"];
const FLAGS: [&str; 4] = ["x", "r", "rn", "H"];

type Options = BTreeMap<String, String>;

fn refuse(why: impl std::fmt::Display) -> Reply {
    Reply::fail(255, format!("{why}. Job not submitted."))
}

/// Returns the command, if one follows. Several `-R` add up.
fn parse<'a>(mut args: &'a [String], options: &mut Options) -> Result<&'a [String], Reply> {
    while let [option, rest @ ..] = args
        && let Some(name) = option.strip_prefix('-')
    {
        let value;
        (value, args) = match rest {
            _ if FLAGS.contains(&name) => ("", rest),
            [value, rest @ ..] if WITH_VALUE.contains(&name) => (value.as_str(), rest),
            _ => return Err(Reply::fail(255, format!("bsub: illegal option -- {name}"))),
        };
        let earlier = options.remove(name).filter(|_| name == "R").map(|text| text + " ");
        options.insert(name.to_owned(), earlier.unwrap_or_default() + value);
    }
    Ok(args)
}

/// A bare number is in the site's `unit`.
pub(super) fn mebibytes(text: &str, unit: &str) -> Option<u64> {
    let (number, own) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = if own.is_empty() { unit } else { own };
    let power = ["K", "M", "G", "T"].iter().position(|it| *it == unit.trim_end_matches('B'))?;
    Some(number.parse::<u64>().ok()?.checked_mul(1 << (10 * power))?.div_ceil(1024))
}

/// What follows `name` in a text such as `span[ptile=4] rusage[mem=8]`.
fn value<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.split_once(name)?.1.split([']', ':', ',']).next()
}

fn shape(cluster: &Cluster, options: &Options) -> Option<Shape> {
    let get = |name: &str| options.get(name).map_or("", String::as_str);
    let positive = |text: &str| text.parse::<u32>().ok().filter(|&count| count > 0);
    let slots = options.get("n").map_or(Some(1), |count| positive(count))?;
    let site = extra(cluster);
    let memory_mb = value(get("R"), "rusage[mem=")
        .map_or(Some(0), |it| mebibytes(it, &site.unit_for_limits))?;
    let gpus = value(get("gpu"), "num=").map_or(Some(0), positive)?;
    let (per_host, per_slot) = if site.reserve_per_task { (0, memory_mb) } else { (memory_mb, 0) };
    let tile = match value(get("R"), "span[") {
        Some("hosts=1") => slots,
        Some(span) => positive(span.strip_prefix("ptile=")?)?,
        None => {
            let each = Chunk { count: slots, cores: 1, memory_mb: per_host, gpus };
            let per_slot = PerSlot { memory_mb: per_slot, gpus: 0 };
            return Some(Shape::Slots { each, per_slot, nodes: None, round_robin: true });
        }
    };
    let chunks = [(slots / tile, tile), (1, slots % tile)].into_iter().filter(|it| it.0 * it.1 > 0);
    let chunk = |(count, cores)| Chunk {
        count,
        cores,
        memory_mb: per_host + per_slot * u64::from(cores),
        gpus,
    };
    Some(Shape::Chunks { chunks: chunks.map(chunk).collect(), scatter: true })
}

/// `[HOURS:]MINUTES`.
fn walltime(text: &str) -> Option<Duration> {
    let (hours, minutes) = text.split_once(':').unwrap_or(("0", text));
    let [hours, minutes] = [hours, minutes].map(|part| part.parse::<u32>().ok().map(u64::from));
    Some(Duration::from_mins(hours? * 60 + minutes?)).filter(|time| !time.is_zero())
}

/// What follows the name in `NAME[1-8]%2`.
fn array(text: &str) -> Option<Array> {
    let (range, limit) = text.split_once(']')?;
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let (first, last) = (first.parse::<u32>().ok()?, last.parse::<u32>().ok()?);
    let limit = limit.strip_prefix('%').and_then(|limit| limit.parse().ok());
    (0 < first && first <= last && last <= 1 << 22)
        .then(|| Array { indices: (first..=last).collect(), limit })
}

pub(super) fn call(cluster: &mut Cluster, call: &Call) -> Answer {
    let mut options = Options::new();
    let mut script = parse(&call.args, &mut Options::new())?.join(" ");
    // A file that is named is a command like any other, and its directives are not read.
    if script.is_empty() {
        script = call.script(None, |why| refuse(why))?.to_owned();
        let words = directive_lines(&script, "#BSUB").filter_map(shlex::split).flatten();
        parse(&Vec::from_iter(words), &mut options)?;
    }
    parse(&call.args, &mut options)?;
    let get = |name: &str| options.get(name).map(String::as_str);
    if script.trim().is_empty() {
        return Err(refuse("No command is specified"));
    } else if get("env").is_some_and(|which| which != "none") {
        return Err(unsupported(call, "-env with a list"));
    }
    let queue =
        get("q").or(call.var("LSB_DEFAULTQUEUE")).unwrap_or(cluster.default_queue()).to_owned();
    let shape =
        shape(cluster, &options).ok_or_else(|| refuse("Bad resource requirement syntax"))?;
    let mut request = Request::new(&queue, shape);
    let bad_time = || refuse("Bad RUNLIMIT specification");
    request.walltime = get("W").map(|text| walltime(text).ok_or_else(bad_time)).transpose()?;
    request.exclusive = get("x").is_some();
    request.requeue = get("r").is_some();
    request.blocked = get("H").map(|_| Obstacle::Held);
    let name = get("J").unwrap_or("NONAME");
    let (name, indices) = name.split_once('[').map_or((name, None), |it| (it.0, Some(it.1)));
    request.array =
        indices.map(|it| array(it).ok_or_else(|| refuse("Bad job name"))).transpose()?;
    let fewest =
        cluster.profile.queues.iter().find(|it| it.name == queue).and_then(|it| it.min_cores);
    match cluster.model.obstacle(&request) {
        Some(Obstacle::QueueTime) => {
            return Err(refuse("RUNLIMIT: Cannot exceed queue's hard limit(s)"));
        }
        Some(Obstacle::QueueCores) => return Err(refuse("Too many tasks requested")),
        _ if fewest.is_some_and(|fewest| request.shape.cores() < fewest.into()) => {
            return Err(refuse("Too few tasks requested"));
        }
        _ => {}
    }
    let default = if get("q").is_none() { "default " } else { "" };
    let submission = Submission {
        name: name.into(),
        script,
        env: if get("env").is_some() { Default::default() } else { call.env.clone() },
        cwd: call.cwd.clone(),
        attrs: options.clone(),
        ..Submission::default()
    };
    let number = cluster.submit(call, submission, request).map_err(|why| match why {
        Refusal::UnknownQueue => refuse(format!("{queue}: No such queue")),
        Refusal::QueueClosed => refuse(format!("{queue}: Queue has been closed")),
        Refusal::QueueJobLimit(_) | Refusal::UserJobLimit(_) => {
            let words = format!("User <{}>: Pending job threshold reached", cluster.host.user);
            let waiting = format!(
                "{words}. Retrying in {} seconds...",
                extra(cluster).try_interval.0.as_secs()
            );
            try_again(cluster, call, waiting, format!("{words}. Job not submitted."))
        }
        Refusal::ArrayLimit(_) => refuse("Job array index too large"),
        Refusal::NodeCount => refuse("Too few tasks requested"),
        Refusal::Site(words) => refuse(format!("{words}\nRequest aborted by esub")),
    })?;
    Ok(Reply::out(format!("Job <{number}> is submitted to {default}queue <{queue}>.\n")))
}
