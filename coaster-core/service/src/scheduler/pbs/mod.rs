//! PBS Pro and Torque. They share their commands and most formats, and differ in how a job asks
//! for nodes. A request in the wrong dialect is often accepted, and granted one core.

mod job;
mod listing;
mod queues;
mod request;

use std::ffi::OsStr;

use coaster_engine::RefusalKind::{self, Closed, Limit, Outage, Permanent};
use coaster_engine::problem::Problem;
use coaster_engine::site::{Customs, Site};
use coaster_engine::units::Span;
use coaster_engine::{JobRef, Listing, Poll};
use coaster_protocol::variables::Names;
pub(super) use job::APRUN;
use listing::parse_id;

use super::common::launchers::{Launcher, SSH, Shape};
use super::common::{
    Argv, Asking, BAD_OPTION, Dialect, Directives, Inherited, JobVariables, Pending, Queue,
    Replies, Reply, Request, Scheduler, argv, is_set, one_call,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pbs {
    Pro,
    Torque,
    /// Until the survey has found out which.
    Either,
}

/// A finding: an array may name a limit, and some sites take, or run whole, only one that does.
const THROTTLES_ARRAYS: &str = "throttles arrays";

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
    ("directive error", Permanent, BAD_OPTION),
    ("invalid option", Permanent, "check that `scheduler` is right, and `directives`"),
];

const PRO: Dialect = Dialect {
    name: "pbspro",
    program: "qsub",
    keys: &[("request", &request::STYLES)],
    marker: "#PBS",
    index_variable: Some("PBS_ARRAY_INDEX"),
    has_short_job_names: true,
    variables: JobVariables {
        own: Names("PBS_*"),
        cluster: Names("PBS_CONF_FILE PBS_DEFAULT PBS_SERVER PBS_EXEC PBS_HOME"),
        plain: Names("NCPUS"),
        field: Some("Variable_List ="),
        ..JobVariables::NONE
    },
    launchers: &[job::PBSDSH, job::TMRSH],
    refusals: REFUSALS,
    ..Dialect::PLAIN
};
const TORQUE: Dialect = Dialect {
    name: "torque",
    index_variable: Some("PBS_ARRAYID"),
    launchers: &[job::PBSDSH_BY_NAME, job::TMRSH],
    ..PRO
};
const EITHER: Dialect =
    Dialect { name: "pbs", sign: Some("qsub"), launchers: PRO.launchers, ..TORQUE };

impl Scheduler for Pbs {
    fn dialect(&self) -> &'static Dialect {
        match self {
            Pbs::Pro => &PRO,
            Pbs::Torque => &TORQUE,
            Pbs::Either => &EITHER,
        }
    }

    fn problems(&self, site: &Site) -> Vec<Problem> {
        self.request_problems(site)
    }

    fn show_defaults(&self, site: &mut Site) {
        if *self != Pbs::Either {
            site.request = Some(self.style(site).to_owned());
        }
    }

    fn suggest_keys(&self, is_on_path: fn(&str) -> bool) -> &'static str {
        let is_cray = *self == Pbs::Torque && is_on_path("aprun");
        if is_cray {
            "request = \"size\"  # aprun suggests a Cray; some want \"mpp\"\n"
        } else {
            ""
        }
    }

    fn customs(&self, site: &Site) -> Customs {
        let cure = match self {
            _ if self.style(site) == self.usual_style() => return Customs::default(),
            Pbs::Pro => "set request = \"select\"",
            Pbs::Torque | Pbs::Either => {
                "set request = \"ppn\" (\"select\" on PBS Pro); if the site always gives whole nodes, set exclusive = true"
            }
        };
        Customs { shares_nodes: false, short_grant_cure: cure.into(), ..Customs::default() }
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
        let throttle = site.findings.get(THROTTLES_ARRAYS).map(|_| format!("%{}", order.count));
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
        one_call(&["qdel"], jobs.iter().map(|job| self.spell(job)))
    }

    fn spell(&self, JobRef { job, element }: &JobRef) -> String {
        element.map_or(job.clone(), |element| job.replace("[]", &format!("[{element}]")))
    }

    fn expected_start(&self, job: &str, replies: &Replies) -> Asking<Option<String>> {
        let mut lines = replies.optional(&["qstat", "-f", job])?.lines();
        Ok(lines
            .find_map(|line| Some(line.trim().strip_prefix("estimated.start_time = ")?.to_owned())))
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

    fn take_defaults(&self, site: &mut Site, inherited: &Inherited) -> Vec<String> {
        site.queue = Directives::of(site).queue().or(site.queue.take());
        let names = inherited.variables.iter().map(|(name, _)| name.to_string_lossy().into_owned());
        names.filter(|name| name == "PBS_DPREFIX").collect()
    }

    fn queues(&self, site: &Site, replies: &Replies) -> Asking<Vec<Queue>> {
        queues::list(site, replies)
    }

    fn settle(&self, site: &mut Site, _: &mut Queue, replies: &Replies) -> Asking<()> {
        if *self == Pbs::Either {
            let reply = replies.to(&["qstat", "--version"])?;
            site.scheduler = match reply.words() {
                said if said.contains("pbs_version") => Pbs::Pro.kind(),
                said if said.to_lowercase().contains("version:") => Pbs::Torque.kind(),
                said => {
                    return Err(Pending::Failed(format!(
                        "`qstat --version` names neither PBS Pro nor Torque ({said}), so set `scheduler` to the right one"
                    )));
                }
            };
        }
        if site.scheduler == Pbs::Pro.kind() {
            // The limit came with PBS Professional 2021 and OpenPBS 22.
            let version = replies.optional(&["qstat", "--version"])?.split_once("pbs_version = ");
            let major = version.and_then(|(_, version)| version.split('.').next()?.parse().ok());
            if matches!(major, Some(22..100 | 2021..)) {
                site.findings.insert(THROTTLES_ARRAYS, String::new());
            }
        }
        Ok(())
    }

    /// Both set PBS_JOBID, and only Torque PBS_NP.
    fn is_current_job(&self) -> bool {
        if is_set("PBS_NP") { *self == Pbs::Torque } else { is_set("PBS_JOBID") }
    }

    /// PBS Pro sets this to the job's cores.
    fn imposes(&self, name: &OsStr, value: &OsStr) -> bool {
        name == "OMP_NUM_THREADS"
            && is_set("PBS_JOBID")
            && std::env::var_os("NCPUS").is_some_and(|cores| cores == value)
    }

    fn read_end(&self) -> String {
        job::read_end()
    }

    fn read_grant(&self, is_as_we_ask: bool) -> String {
        match self {
            _ if is_as_we_ask => job::READ_RANKS.to_owned(),
            Pbs::Pro => job::read_pro_grant(),
            Pbs::Torque | Pbs::Either => job::read_torque_grant(),
        }
    }

    fn launch(&self, shape: Option<Shape>, by: &dyn Fn(&Launcher) -> String) -> String {
        let usual = by(match self {
            Pbs::Pro => &job::TMRSH,
            Pbs::Torque => &job::PBSDSH_BY_NAME,
            Pbs::Either => &SSH,
        });
        if shape.is_none() {
            return usual;
        }
        // On a Cray the script runs on a service node, whatever the node file says.
        format!("if command -v aprun >/dev/null; then\n{}\nelse\n{usual}\nfi", by(&APRUN))
    }
}
