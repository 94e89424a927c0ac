//! Which queue can hold a job, and in what shape. A job that none can hold waits for ever.

use super::complex::{self, Wishes};
use super::{extra, pe_list_on};
use crate::cluster::{Cluster, Submission};
use crate::dialect::{Answer, Call, Reply, unsupported};
use crate::model::{Chunk, Obstacle, Request, Shape};

pub(super) fn unable(code: i32, words: &str) -> Reply {
    Reply::fail(code, format!("Unable to run job: {words}\nExiting."))
}

pub(super) fn pe(submission: &Submission) -> Option<(&str, u32)> {
    let (name, slots) = submission.attr("pe")?.split_once(' ')?;
    Some((name, slots.split('-').next()?.parse().ok()?))
}

fn shape(rule: &str, slots: u32, wishes: &Wishes) -> Shape {
    let (per_slot, gpus) = (wishes.per_slot, wishes.gpus_per_node);
    let whole = |count, cores: u32| {
        let memory_mb = per_slot.memory_mb.saturating_mul(cores.into());
        let gpus = per_slot.gpus.saturating_mul(cores).saturating_add(gpus);
        Shape::Chunks { chunks: vec![Chunk { count, cores, memory_mb, gpus }], scatter: true }
    };
    match (rule, rule.parse::<u32>()) {
        ("$fill_up" | "$round_robin", _) => {
            let each = Chunk { count: slots, cores: 1, gpus, memory_mb: 0 };
            Shape::Slots { each, per_slot, nodes: None, round_robin: rule == "$round_robin" }
        }
        (_, Ok(each)) if slots.is_multiple_of(each) => whole(slots / each, each),
        (_, Ok(_)) => whole(0, 0),
        _ => whole(1, slots),
    }
}

/// The slots that a parallel environment is said to offer to a job that does not fit.
fn offered(cluster: &Cluster, rule: &str, slots: u32, wishes: &Wishes) -> u32 {
    let nodes = &cluster.profile.nodes;
    let fits = |slots: &u32| cluster.model.fits_on(&shape(rule, *slots, wishes), 1);
    let on_each = match (rule, rule.parse::<u32>()) {
        ("$fill_up" | "$round_robin", _) => (1..=nodes.cores).rfind(fits),
        (_, each) => each.ok().filter(|&each| slots.is_multiple_of(each)).filter(fits),
    };
    on_each.unwrap_or(0) * nodes.count
}

/// The request, and why it suits no queue if it does not. `-w e` and `-w v` see no load values.
pub(super) fn request(
    cluster: &Cluster,
    submission: &Submission,
    sees_load: bool,
) -> Result<(Request, Vec<String>), Reply> {
    let (site, nodes) = (extra(cluster), &cluster.profile.nodes);
    let wanted: Vec<&str> =
        submission.attr("q").map(|list| list.split(',').collect()).unwrap_or_default();
    let is_unknown =
        |name: &&&str| cluster.model.queue(name.split('@').next().unwrap_or_default()).is_none();
    if let Some(name) = wanted.iter().find(is_unknown) {
        return Err(unable(
            1,
            &format!("Job was rejected because job requests unknown queue \"{name}\""),
        ));
    }
    let wishes = complex::wishes(cluster, submission)?;
    let (pe, slots) = pe(submission).map_or((None, 1), |(name, slots)| (Some(name), slots));
    let missing = |name| {
        unable(
            1,
            &format!("job rejected: the requested parallel environment \"{name}\" does not exist"),
        )
    };
    let rule = pe.map(|name| site.pe.get(name).ok_or_else(|| missing(name))).transpose()?;
    let rule = rule.map_or("$pe_slots", |pe| &pe.allocation_rule);
    if site.whole_nodes && !slots.is_multiple_of(nodes.cores) {
        return Err(unable(
            1,
            &format!("job rejected: the number of slots must be a multiple of {}", nodes.cores),
        ));
    }
    let Wishes { walltime, exclusive, .. } = wishes;
    let shape = shape(rule, slots, &wishes);
    let mut request =
        Request { walltime, exclusive, ..Request::new(cluster.default_queue(), shape) };
    let mut reasons = resource_reasons(cluster, submission, &wishes, sees_load);
    let is_possible = reasons.is_empty();
    // With a PE, the real one does not say that it was a load value that it could not see.
    let mut is_pe_to_blame = pe.is_some() && wishes.load_value.is_some() && !sees_load;
    if is_pe_to_blame {
        reasons.clear();
    }
    for queue in cluster.profile.queues.iter().filter(|_| is_possible) {
        let cannot = format!("cannot run in queue \"{}\" because", queue.name);
        let is_wanted = |&node: &usize| {
            let instance = format!("{}@{}", queue.name, cluster.node_name(node));
            wanted.is_empty() || wanted.contains(&&*queue.name) || wanted.contains(&&*instance)
        };
        let has_pe = |&node: &usize| {
            let list = pe_list_on(queue, cluster.node_name(node));
            pe.is_none_or(|name| list.split([' ', ',']).any(|own| own == name))
        };
        let named = (0..nodes.count as usize).filter(is_wanted);
        let hosts: Vec<_> = named.clone().filter(has_pe).collect();
        if named.count() == 0 {
            reasons.push(format!("{cannot} it is not contained in its hard queue list (-q)"));
        } else if let Some((asked, _)) =
            walltime.zip(queue.max_time).filter(|(asked, most)| *asked > most.0)
        {
            reasons.push(format!("(-l h_rt={}) {cannot} of cluster queue", asked.as_secs()));
        } else if cluster.model.fits_on(&request.shape, hosts.len()) {
            request.queue = queue.name.clone();
            request.hosts = if hosts.len() < nodes.count as usize { hosts } else { Vec::new() };
            return Ok((request, Vec::new()));
        } else {
            is_pe_to_blame = true;
        }
    }
    if is_pe_to_blame {
        let fits = cluster.model.width(&request.shape).is_some();
        let offered = if fits { 0 } else { offered(cluster, rule, slots, &wishes) };
        let name = pe.unwrap_or_default();
        reasons.push(format!("cannot run in PE \"{name}\" because it only offers {offered} slots"));
    }
    request.blocked = Some(Obstacle::Other(reasons.join("\n")));
    Ok((request, reasons))
}

/// Why no host has what `-l` asks for.
fn resource_reasons(
    cluster: &Cluster,
    submission: &Submission,
    wishes: &Wishes,
    sees_load: bool,
) -> Vec<String> {
    let cannot = format!("(-l {}) cannot run", submission.attr("l").unwrap_or_default());
    let hosts = || cluster.model.nodes().iter().map(|node| &node.spec.name);
    if let Some(name) = wishes.load_value.filter(|_| !sees_load) {
        let queues = cluster.profile.queues.iter();
        let instances =
            queues.flat_map(|queue| hosts().map(|host| format!("{}@{host}", queue.name)));
        let why = format!("job requests unknown resource ({name})");
        instances.map(|queue| format!("{cannot} in queue \"{queue}\" because {why}")).collect()
    } else if let Some(offer) = &wishes.shortfall {
        hosts()
            .map(|host| format!("{cannot} at host \"{host}\" because it offers only {offer}"))
            .collect()
    } else {
        Vec::new()
    }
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
    let (number, sees_load) = match &call.args[..] {
        [flag, level, id] if flag == "-w" => (id.parse().unwrap_or(0), level == "p"),
        _ => return Err(unsupported(call, "anything but -w")),
    };
    if cluster.model.elements(number).all(|job| job.is_done()) {
        return Err(Reply::fail(1, format!("denied: job \"{number}\" does not exist")));
    }
    let (_, reasons) = request(cluster, &cluster.submission(number), sees_load)?;
    Ok(Reply {
        code: (!reasons.is_empty()).into(),
        ..Reply::out(verification(number, &reasons) + "\n")
    })
}
