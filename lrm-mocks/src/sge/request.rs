//! Which queue can hold a job, and in what shape. A job that none can hold waits for ever.

use std::time::Duration;

use super::{extra, pe_list};
use crate::cluster::{Cluster, Submission};
use crate::dialect::{Answer, Call, Reply, unsupported};
use crate::model::{Chunk, Obstacle, Request, Shape};

const RESOURCES: &str =
    "arch exclusive excl h_cpu h_data h_rss h_rt h_stack h_vmem mem_free s_rt s_vmem virtual_free";

pub(super) fn unable(code: i32, words: &str) -> Reply {
    Reply::fail(code, format!("Unable to run job: {words}\nExiting."))
}

/// Seconds, or all three of `H:M:S`.
fn time(text: &str) -> Option<Duration> {
    let fields = text.split(':').map(|field| {
        if field.is_empty() { Some(0) } else { field.parse::<u32>().ok().map(u64::from) }
    });
    match fields.collect::<Option<Vec<_>>>()?[..] {
        [seconds] => Some(Duration::from_secs(seconds)),
        [hours, minutes, seconds] => {
            Some(Duration::from_secs(hours * 3600 + minutes * 60 + seconds))
        }
        _ => None,
    }
}

pub(super) fn pe(submission: &Submission) -> Option<(&str, u32)> {
    let (name, slots) = submission.attr("pe")?.split_once(' ')?;
    Some((name, slots.split('-').next()?.parse().ok()?))
}

/// The request, and why it suits no queue if it does not.
pub(super) fn request(
    cluster: &Cluster,
    submission: &Submission,
) -> Result<(Request, Vec<String>), Reply> {
    let (site, nodes) = (extra(cluster), &cluster.profile.nodes);
    let wanted: Vec<&str> =
        submission.attr("q").map(|list| list.split(',').collect()).unwrap_or_default();
    if let Some(name) = wanted.iter().find(|name| cluster.model.queue(name).is_none()) {
        return Err(unable(
            1,
            &format!("Job was rejected because job requests unknown queue \"{name}\""),
        ));
    }
    let (mut walltime, mut exclusive, mut gpus, mut reasons) = (None, false, 0, Vec::new());
    for item in submission.attr("l").into_iter().flat_map(|list| list.split(',')) {
        match item.split_once('=').unwrap_or((item, "true")) {
            ("h_rt", value) => {
                walltime = Some(
                    time(value)
                        .ok_or_else(|| unable(1, "attribute \"h_rt\" is not a time value"))?,
                )
            }
            ("exclusive" | "excl", value) => exclusive = value != "false",
            ("gpu", value) if nodes.gpus > 0 => gpus = value.parse().unwrap_or(0),
            (name, _) if RESOURCES.split(' ').any(|known| known == name) => {}
            (name, _) => return Err(unable(1, &format!("unknown resource \"{name}\""))),
        }
    }
    let (pe, slots) = pe(submission).map_or((None, 1), |(name, slots)| (Some(name), slots));
    let missing = |name| {
        unable(
            1,
            &format!("job rejected: the requested parallel environment \"{name}\" does not exist"),
        )
    };
    let rule = pe.map(|name| site.pe.get(name).ok_or_else(|| missing(name))).transpose()?;
    if site.whole_nodes && !slots.is_multiple_of(nodes.cores) {
        return Err(unable(
            1,
            &format!("job rejected: the number of slots must be a multiple of {}", nodes.cores),
        ));
    }
    let whole = |count, cores| Shape::Chunks {
        chunks: vec![Chunk { count, cores, gpus, memory_mb: 0 }],
        scatter: true,
    };
    let each = Chunk { count: slots, cores: 1, gpus, memory_mb: 0 };
    let (shape, offered) = match rule.map_or("$pe_slots", |pe| &pe.allocation_rule) {
        rule @ ("$fill_up" | "$round_robin") => (
            Shape::Slots { each, nodes: None, round_robin: rule == "$round_robin" },
            nodes.count * nodes.cores,
        ),
        rule => match rule.parse::<u32>() {
            Ok(each) if slots.is_multiple_of(each) => {
                (whole(slots / each, each), nodes.count * each)
            }
            Ok(_) => (whole(0, 0), 0),
            Err(_) => (whole(1, slots), 0),
        },
    };
    let mut request =
        Request { walltime, exclusive, ..Request::new(cluster.default_queue(), shape) };
    let fits = cluster.model.width(&request.shape).is_some();
    let mut is_pe_to_blame = false;
    for queue in &cluster.profile.queues {
        let cannot = format!("cannot run in queue \"{}\" because", queue.name);
        if !wanted.is_empty() && !wanted.contains(&queue.name.as_str()) {
            reasons.push(format!("{cannot} it is not contained in its hard queue list (-q)"));
        } else if let Some((asked, _)) =
            walltime.zip(queue.max_time).filter(|(asked, most)| *asked > most.0)
        {
            reasons.push(format!("(-l h_rt={}) {cannot} of cluster queue", asked.as_secs()));
        } else if fits && pe.is_none_or(|name| pe_list(queue).split(' ').any(|own| own == name)) {
            request.queue = queue.name.clone();
            return Ok((request, Vec::new()));
        } else {
            is_pe_to_blame = true;
        }
    }
    let offered = if fits { 0 } else { offered };
    reasons.extend(is_pe_to_blame.then(|| {
        format!(
            "cannot run in PE \"{}\" because it only offers {offered} slots",
            pe.unwrap_or_default()
        )
    }));
    request.blocked = Some(Obstacle::Other(reasons.join("\n")));
    Ok((request, reasons))
}

pub(super) fn verification(number: u64, reasons: &[String]) -> String {
    let lines: String = reasons.iter().map(|reason| format!("Job {number} {reason}\n")).collect();
    lines
        + if reasons.is_empty() {
            "verification: found suitable queue(s)"
        } else {
            "verification: no suitable queues"
        }
}

/// `qalter -w v JOB`
pub(super) fn verify(cluster: &Cluster, call: &Call) -> Answer {
    let number = match &call.args[..] {
        [flag, _, id] if flag == "-w" => id.parse().unwrap_or(0),
        _ => return Err(unsupported(call, "anything but -w")),
    };
    if cluster.model.elements(number).all(|job| job.is_done()) {
        return Err(Reply::fail(1, format!("denied: job \"{number}\" does not exist")));
    }
    let (_, reasons) = request(cluster, &cluster.submission(number))?;
    Ok(Reply {
        code: (!reasons.is_empty()).into(),
        ..Reply::out(verification(number, &reasons) + "\n")
    })
}
