//! PBS Pro and Torque. They share their commands and most formats, and differ in how a job asks
//! for nodes. A request in the wrong dialect is often accepted, and granted one core.

use std::collections::HashMap;

use super::{
    Argv, Asking, Dialect, Pending, Queue, Replies, Reply, Request, Scheduler, argv, node_facts,
};
use crate::engine::RefusalKind::{self, Limit, Outage, Permanent};
use crate::engine::{JobRef, JobState, Listing, Poll};
use crate::problem::Problem;
use crate::site::{RequestStyle, SchedulerKind, Site};
use crate::units::{Bytes, Span, clock_time};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pbs {
    Pro,
    Torque,
}

const TRY_REQUEST: &str = "try another `request`, or check `gpus_per_node` and `directives`";
const TOO_WIDE: &str =
    "lower `cores_per_node`, `gpus_per_node` or `max_nodes`, or try another `request`";

const REFUSALS: &[(&str, RefusalKind, &str)] = &[
    ("would exceed", Limit, ""),
    ("maximum number of jobs", Limit, ""),
    ("cannot connect", Outage, ""),
    ("could not connect", Outage, ""),
    ("connection refused", Outage, ""),
    ("communication failure", Outage, ""),
    ("timed out", Outage, ""),
    ("unknown queue", Permanent, "set `queue` to one that `qstat -Q` lists"),
    ("queue is not enabled", Permanent, "choose another `queue`"),
    ("no default queue", Permanent, "set `queue`"),
    ("max walltime", Permanent, "lower `pilot_time`"),
    ("nodect", Permanent, "change `max_nodes` or `node_granularity`"),
    ("feasible nodes", Permanent, TOO_WIDE),
    (
        "resource limits",
        Permanent,
        "lower `pilot_time`, `max_nodes` or `cores_per_node`, or choose another `queue`",
    ),
    ("unknown resource", Permanent, TRY_REQUEST),
    ("illegal attribute", Permanent, TRY_REQUEST),
    ("directive error", Permanent, "correct `directives`, or drop ours with `skip_directives`"),
    ("invalid option", Permanent, "check that `scheduler` is right, and `directives`"),
];

const PRO: Dialect =
    Dialect { marker: "#PBS", index_variable: "PBS_ARRAY_INDEX", refusals: REFUSALS };
const TORQUE: Dialect = Dialect { index_variable: "PBS_ARRAYID", ..PRO };

/// Parts of the comments on a job that waits for ever, and the setting to change.
const DEAD_ENDS: [(&str, &str); 6] = [
    ("Can Never Run: Insufficient amount of resource: mem", "lower `memory_per_node`"),
    ("Can Never Run: Insufficient amount of resource: walltime", "lower `pilot_time`"),
    ("Can Never Run", TOO_WIDE),
    ("Queue not started", "choose another `queue`, or wait until it is started"),
    ("PBS Error", TRY_REQUEST),
    (
        "too many failed attempts",
        "check `account` and `directives`, and that you can log in to the nodes",
    ),
];

impl Scheduler for Pbs {
    fn dialect(&self) -> &'static Dialect {
        if *self == Pbs::Pro { &PRO } else { &TORQUE }
    }

    fn directives(&self, request: &Request) -> Vec<String> {
        let &Request { site, order, walltime, .. } = request;
        let (is_array, is_pro) = (order.count > 1, *self == Pbs::Pro);
        let always = [
            format!("-N {}", order.name),
            format!("-l walltime={}", Span(walltime).clock()),
            "-S /bin/bash".to_owned(),
            "-m n".to_owned(),
            "-j oe".to_owned(),
            // Torque adds an element's index to the name, so that it would not be /dev/null.
            if is_array && !is_pro {
                format!("-o {}.out", order.first)
            } else {
                "-o /dev/null".to_owned()
            },
        ];
        let sometimes = [
            is_array.then(|| format!("{} 1-{}", if is_pro { "-J" } else { "-t" }, order.count)),
            // PBS Pro refuses an array that may not be run again.
            (!(is_array && is_pro)).then(|| "-r n".to_owned()),
            (site.exclusive && !is_pro).then(|| "-n".to_owned()),
            site.queue.as_ref().map(|queue| format!("-q {queue}")),
            site.account.as_ref().map(|account| format!("-A {account}")),
        ];
        let resources =
            self.resources(request).into_iter().map(|resource| format!("-l {resource}"));
        always.into_iter().chain(resources).chain(sometimes.into_iter().flatten()).collect()
    }

    fn submit(&self, _: &Request, script: &str) -> Argv {
        argv(&["qsub", script])
    }

    fn job_ids(&self, _: &Site, reply: &Reply) -> Vec<String> {
        let lines = reply.stdout.lines().map(str::trim);
        let ids: Vec<_> = lines.filter_map(|line| Some((line, parse_id(line)?.server))).collect();
        // A banner may hold a bare number, but hardly one with a server's name.
        let has_server = |server: &str| server.contains(char::is_alphabetic);
        let any_has_server = ids.iter().any(|(_, server)| has_server(server));
        let likely = ids.into_iter().filter(|(_, server)| has_server(server) == any_has_server);
        likely.map(|(id, _)| id.to_owned()).collect()
    }

    /// The full format is the only one that both have, that cuts no name and gives reasons.
    fn poll(&self, _: &Site, poll: &Poll, replies: &Replies) -> Asking<Vec<Listing>> {
        let mut command = vec!["qstat", "-f", "-t"];
        command.extend(poll.jobs.iter().map(String::as_str).filter(|_| !poll.wants_names));
        let reply = replies.to(&command)?;
        let complaints = reply.stderr.to_lowercase();
        let is_about_an_id =
            |line: &&str| line.contains("unknown job id") || line.contains("job has finished");
        let (of_ids, others): (Vec<&str>, Vec<&str>) = complaints.lines().partition(is_about_an_id);
        let is_doubtful = |line: &&str| {
            ["error", "connect", "timed out", "timeout", "failure"]
                .iter()
                .any(|word| line.contains(word))
        };
        if reply.code.is_none()
            || others.iter().any(is_doubtful)
            || (!reply.succeeded() && of_ids.is_empty())
        {
            return Err(Pending::Failed(reply.words()));
        }
        Ok(listings(&reply.stdout, &poll.jobs))
    }

    fn cancel(&self, _: &Site, jobs: &[JobRef]) -> Vec<Argv> {
        let ids = jobs.iter().map(|JobRef { job, element }| match element {
            Some(element) => job.replace("[]", &format!("[{element}]")),
            None => job.clone(),
        });
        vec![["qdel".to_owned()].into_iter().chain(ids).collect()]
    }

    fn queues(&self, _: &Site, replies: &Replies) -> Asking<Vec<Queue>> {
        let server = blocks(replies.stdout(&["qstat", "-Bf"])?)
            .pop()
            .map(|(_, server)| server)
            .unwrap_or_default();
        let queues = blocks(replies.stdout(&["qstat", "-Qf"])?);
        // Some sites keep their nodes from users.
        let nodes = blocks(&replies.to(&["pbsnodes", "-a"])?.stdout);
        let queues = queues.iter().filter_map(|(heading, queue)| {
            let name = heading.strip_prefix("Queue:")?.trim();
            let is_tied = |node: &Attributes| node.get("queue").is_some_and(|tied| tied == name);
            let has_own = nodes.iter().any(|(_, node)| is_tied(node));
            let own = nodes
                .iter()
                .map(|(_, node)| node)
                .filter(|node| if has_own { is_tied(node) } else { !node.contains_key("queue") });
            let mut facts = node_facts(own.filter_map(|node| {
                let cores =
                    node.get("resources_available.ncpus").or(node.get("np"))?.parse().ok()?;
                let memory = node.get("resources_available.mem").and_then(|size| size.parse().ok());
                Some((1, cores, memory.map(|Bytes(bytes)| bytes)))
            }));
            let limit = |key| queue.get(key).or(server.get(key));
            let number = |key| limit(key)?.parse::<u32>().ok();
            facts.max_time = limit("resources_max.walltime").and_then(|time| clock_time(time));
            facts.max_nodes =
                facts.max_nodes.into_iter().chain(number("resources_max.nodect")).min();
            facts.max_cores = number("resources_max.ncpus");
            let is_on =
                |key| queue.get(key).is_some_and(|value| value.eq_ignore_ascii_case("true"));
            let is_default = server.get("default_queue").is_some_and(|default| default == name);
            Some(Queue {
                name: name.to_owned(),
                is_default,
                is_open: is_on("enabled") && is_on("started"),
                facts,
                ..Queue::default()
            })
        });
        Ok(queues.collect())
    }

    fn settle(&self, site: &mut Site, _: &mut Queue, replies: &Replies) -> Asking<()> {
        if site.scheduler == SchedulerKind::Pbs {
            let reply = replies.to(&["qstat", "--version"])?;
            site.scheduler = match reply.words() {
                said if said.contains("pbs_version") => SchedulerKind::PbsPro,
                said if said.to_lowercase().contains("version:") => SchedulerKind::Torque,
                said => {
                    return Err(Pending::Failed(format!(
                        "`qstat --version` names neither PBS Pro nor Torque ({said}), so set `scheduler` to the right one"
                    )));
                }
            };
        }
        Ok(())
    }
}

impl Pbs {
    fn resources(self, &Request { site, order, cores, .. }: &Request) -> Vec<String> {
        let (nodes, total) = (order.nodes, u64::from(order.nodes) * u64::from(cores));
        let memory = site.memory_per_node.map(Bytes::mebibytes);
        let gpus = site.gpus_per_node.filter(|&gpus| gpus > 0);
        let suffix = |name: &str, value: Option<String>| {
            value.map(|value| format!(":{name}={value}")).unwrap_or_default()
        };
        let with_gpus = suffix("gpus", gpus.map(|gpus| gpus.to_string()));
        let mut resources = match site.request_style() {
            RequestStyle::Select => {
                let memory = suffix("mem", memory.map(|memory| format!("{memory}mb")));
                let gpus = suffix("ngpus", gpus.map(|gpus| gpus.to_string()));
                // With a rank for each core, the node file shows how many were granted.
                let select = format!("select={nodes}:ncpus={cores}:mpiprocs={cores}{memory}{gpus}");
                let place = match (site.exclusive && self == Pbs::Pro, nodes > 1) {
                    (true, _) => Some("place=scatter:exclhost".to_owned()),
                    (false, is_several) => is_several.then(|| "place=scatter".to_owned()),
                };
                return [select].into_iter().chain(place).collect();
            }
            RequestStyle::Ppn => vec![format!("nodes={nodes}:ppn={cores}{with_gpus}")],
            RequestStyle::Nodes => vec![format!("nodes={nodes}{with_gpus}")],
            RequestStyle::CoresAsNodes => vec![format!("nodes={total}")],
            RequestStyle::Size => vec![format!("size={total}")],
            RequestStyle::Mpp => vec![format!("mppwidth={total}"), format!("mppnppn={cores}")],
        };
        resources.extend(memory.map(|memory| format!("mem={}mb", memory * u64::from(nodes))));
        resources
    }
}

/// `123`, `123[]` or `123[4]`, and then perhaps `.server`.
struct Id<'a> {
    number: &'a str,
    index: Option<&'a str>,
    server: &'a str,
}

fn parse_id(text: &str) -> Option<Id<'_>> {
    let (job, server) = text.split_once('.').unwrap_or((text, ""));
    let (number, index) = match job.split_once('[') {
        Some((number, rest)) => (number, Some(rest.strip_suffix(']')?)),
        None => (job, None),
    };
    let is_server = server.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@:*".contains(c));
    (number.parse::<u64>().is_ok() && is_server).then_some(Id { number, index, server })
}

type Attributes = HashMap<String, String>;

/// Headings, each with its `name = value` lines. A job's variables can hold lines that look like
/// either, so a heading must follow a blank line and the first of a name counts.
fn blocks(text: &str) -> Vec<(String, Attributes)> {
    let unwrapped = text.replace("\n\t", "");
    let blocks = unwrapped.split("\n\n").filter_map(|block| {
        let lines: Vec<&str> = block.lines().filter(|line| !line.is_empty()).collect();
        let start = lines.iter().position(|line| line.starts_with(' '))?;
        let pairs = lines[start..].iter().rev().filter_map(|line| line.split_once(" = "));
        let pairs = pairs.map(|(name, value)| (name.trim().to_owned(), value.trim().to_owned()));
        Some(((*lines[..start].last()?).to_owned(), pairs.collect()))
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
        ("E", _) => JobState::Ending,
        ("C" | "F" | "X", _) => JobState::Ended,
        (_, Some((_, remedy))) => JobState::Stuck(
            Problem::new(format!("job {job} will never start: {comment}")).remedy(remedy),
        ),
        ("H", _) if comment.is_empty() => JobState::Waiting("held".to_owned()),
        _ => JobState::Waiting(comment.to_owned()),
    }
}
