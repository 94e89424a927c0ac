//! PBS Pro and Torque. They share their commands and most formats, and differ in how a job asks
//! for nodes. A request in the wrong dialect is often accepted, and granted one core.

mod listing;
mod queues;

use coaster_engine::RefusalKind::{self, Closed, Limit, Outage, Permanent};
use coaster_engine::site::{RequestStyle, SchedulerKind, Site};
use coaster_engine::units::{Bytes, Span};
use coaster_engine::{JobRef, Listing, Poll};
use listing::parse_id;

use super::{
    Argv, Asking, Dialect, Pending, Queue, Replies, Reply, Request, Scheduler, Surroundings, argv,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pbs {
    Pro,
    Torque,
}

const TRY_REQUEST: &str = "try another `request`, or check `gpus_per_node` and `directives`";
const NOT_FOR_YOU: &str = "set `account`, or choose another `queue`";
const TOO_WIDE: &str =
    "lower `cores_per_node`, `gpus_per_node` or `max_nodes`, or try another `request`";

const OVER_YOUR_LIMIT: &str = "lower `cores_per_node` or `max_nodes`, or change `queue`";

const REFUSALS: &[(&str, RefusalKind, &str)] = &[
    ("per-user limit on resource", Limit, OVER_YOUR_LIMIT),
    ("would exceed user", Limit, OVER_YOUR_LIMIT),
    ("per-user limit", Limit, NOT_FOR_YOU),
    ("in queue for user", Limit, NOT_FOR_YOU),
    ("jobs for user", Limit, NOT_FOR_YOU),
    ("would exceed", Limit, ""),
    ("maximum number of jobs", Limit, ""),
    ("cannot connect", Outage, ""),
    ("could not connect", Outage, ""),
    ("connection refused", Outage, ""),
    ("communication failure", Outage, ""),
    ("timed out", Outage, ""),
    ("unknown queue", Permanent, "set `queue` to one that `qstat -Q` lists"),
    ("queue is not enabled", Closed, "choose another `queue`"),
    ("no default queue", Permanent, "set `queue`"),
    ("max walltime", Permanent, "lower `pilot_time`"),
    ("min walltime", Permanent, "raise `pilot_time`"),
    (
        "all possible destinations",
        Permanent,
        "change `pilot_time`, `max_nodes` or `cores_per_node`",
    ),
    ("procct", Permanent, "change `cores_per_node` or `max_nodes`"),
    ("nodect", Permanent, "change `max_nodes` or `node_granularity`"),
    ("feasible nodes", Permanent, TOO_WIDE),
    (
        "resource limits",
        Permanent,
        "bring `pilot_time`, `max_nodes` and `cores_per_node` within `qstat -Qf`, or change `queue`",
    ),
    ("unknown resource", Permanent, TRY_REQUEST),
    ("illegal attribute", Permanent, TRY_REQUEST),
    ("directive error", Permanent, "correct `directives`, or drop ours with `skip_directives`"),
    ("invalid option", Permanent, "check that `scheduler` is right, and `directives`"),
];

const PRO: Dialect =
    Dialect { marker: "#PBS", index_variable: "PBS_ARRAY_INDEX", refusals: REFUSALS };
const TORQUE: Dialect = Dialect { index_variable: "PBS_ARRAYID", ..PRO };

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
            match (is_pro, is_array) {
                // Without a host it means the submit host's, and is copied there by scp.
                (true, _) => "-o localhost:/dev/null".to_owned(),
                // Torque adds an element's index to the name, so that it would not be /dev/null.
                (false, true) => format!("-o {}.out", order.first),
                (false, false) => "-o /dev/null".to_owned(),
            },
        ];
        // Some sites take, or run whole, only an array that names a limit.
        let throttle = site.customs.throttles_arrays.then(|| format!("%{}", order.count));
        let elements = format!("1-{}{}", order.count, throttle.unwrap_or_default());
        let sometimes = [
            is_array.then(|| format!("{} {elements}", if is_pro { "-J" } else { "-t" })),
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

    fn poll(&self, _: &Site, poll: &Poll, replies: &Replies) -> Asking<Vec<Listing>> {
        listing::poll(poll, replies)
    }

    fn cancel(&self, _: &Site, jobs: &[JobRef]) -> Vec<Argv> {
        let ids = jobs.iter().map(|JobRef { job, element }| match element {
            Some(element) => job.replace("[]", &format!("[{element}]")),
            None => job.clone(),
        });
        vec![["qdel".to_owned()].into_iter().chain(ids).collect()]
    }

    /// `qstat` would list everybody's.
    fn has_jobs(&self, _: &Site, replies: &Replies) -> Asking<bool> {
        let ids = replies.stdout(&["qselect", "-u", replies.user()?])?;
        Ok(ids.lines().any(|line| parse_id(line.trim()).is_some()))
    }

    fn details(&self, job: &str) -> Option<Argv> {
        Some(argv(&["qstat", "-f", job]))
    }

    fn free_cores(&self, site: &Site, reason: &str, replies: &Replies) -> Asking<Option<u32>> {
        let lacks_cores =
            ["resource: ncpus", "Not enough"].iter().any(|part| reason.contains(part));
        if lacks_cores { queues::free_cores(site, replies) } else { Ok(None) }
    }

    fn take_defaults(&self, site: &mut Site, surroundings: &Surroundings) -> Vec<String> {
        site.take_queue_from_directives();
        let names = surroundings.all().map(|(name, _)| name.to_string_lossy().into_owned());
        names.filter(|name| name == "PBS_DPREFIX").collect()
    }

    fn queues(&self, site: &Site, replies: &Replies) -> Asking<Vec<Queue>> {
        queues::list(site, replies)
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
        if site.scheduler == SchedulerKind::PbsPro {
            // The limit came with PBS Professional 2021 and OpenPBS 22.
            let version = replies.optional(&["qstat", "--version"])?.split_once("pbs_version = ");
            let major = version.and_then(|(_, version)| version.split('.').next()?.parse().ok());
            site.customs.throttles_arrays = matches!(major, Some(22..100 | 2021..));
        }
        Ok(())
    }
}

impl Pbs {
    fn resources(self, request: &Request) -> Vec<String> {
        let &Request { site, order, cores, .. } = request;
        let (nodes, total) = (order.nodes, u64::from(order.nodes) * u64::from(cores));
        let memory = request.memory().map(Bytes::mebibytes);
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
