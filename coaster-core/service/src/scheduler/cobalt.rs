//! Cobalt, by its manual and its clients' source. A job gets whole nodes, and on a Blue Gene a whole
//! partition. It tells nobody how many cores they have.

use std::collections::BTreeSet;

use coaster_engine::RefusalKind::{Closed, Limit, Outage, Permanent};
use coaster_engine::problem::Problem;
use coaster_engine::site::{Bounds, Customs, Site};
use coaster_engine::units::clock_time;
use coaster_engine::{JobRef, JobState, Listing, Poll};
use coaster_protocol::variables::Names;

use super::common::launchers::{Launcher, NODE, SSH, Shape, Start};
use super::common::{
    Argv, Asking, BAD_OPTION, Dialect, Directives, Inherited, JobVariables, Queue, Replies, Reply,
    Request, Scheduler, one_call,
};

pub(super) struct Cobalt;

const DIALECT: Dialect = Dialect {
    name: "cobalt",
    program: "qsub",
    sign: Some("partlist"),
    marker: "#COBALT",
    lists_nodes: false,
    variables: JobVariables {
        signs: &["COBALT_JOBID"],
        own: Names("COBALT_*"),
        ..JobVariables::NONE
    },
    launchers: &[MPIRUN],
    refusals: &[
        ("jobs per user", Limit, "ask the site why you may have no jobs"),
        ("queue manager", Outage, ""),
        ("not accepting jobs", Closed, "set `queue` to one that is running"),
        ("does not exist", Permanent, "set `queue` to one that `qstat -Q` lists"),
        ("walltime", Permanent, "change `pilot_time`"),
        ("project", Permanent, "set `account` to a project of yours"),
        ("node count", Permanent, "change `max_nodes` or `node_granularity`"),
        (
            "partition",
            Permanent,
            "set `max_nodes` and `node_granularity` to a size that `partlist` shows",
        ),
        ("option", Permanent, BAD_OPTION),
    ],
    ..Dialect::PLAIN
};

/// In the mode `smp` a node runs one rank, with all its cores.
const MPIRUN: Launcher = Launcher {
    name: "cobalt-mpirun",
    owner: Some("Cobalt"),
    start: Start::Everywhere(|shape| {
        let nodes = shape.map_or("\"$COBALT_JOBSIZE\"".to_owned(), |it| it.nodes.to_string());
        format!("cobalt-mpirun -mode smp -np {nodes} {NODE}")
    }),
};

/// Each row of a table, as its cells under the names asked for. A row of `=` follows the heading.
fn rows<'a, const N: usize>(table: &'a str, names: [&str; N]) -> Vec<[&'a str; N]> {
    let lines = Vec::from_iter(table.lines());
    let Some(rule) = lines.iter().skip(1).position(|line| line.starts_with("==")) else {
        return Vec::new();
    };
    let places = names.map(|name| lines[rule].split_whitespace().position(|it| it == name));
    let cells = |row: &&'a str| {
        places.map(|place| place.and_then(|it| row.split_whitespace().nth(it)).unwrap_or_default())
    };
    lines[rule + 2..].iter().map(cells).collect()
}

impl Scheduler for Cobalt {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn customs(&self, _: &Site) -> Customs {
        Customs { takes_memory_requests: false, shares_nodes: false, ..Customs::default() }
    }

    fn take_defaults(&self, site: &mut Site, _: &Inherited) -> Vec<String> {
        site.queue = Directives::of(site).queue().or(site.queue.take());
        Vec::new()
    }

    fn queues(&self, _: &Site, replies: &Replies) -> Asking<Vec<Queue>> {
        let names = ["Name", "MinTime", "MaxTime", "MaxUserNodes", "State"];
        let listed = rows(replies.stdout(&["qstat", "-Q"])?, names);
        // A plain cluster has no partitions.
        let partitions = rows(replies.optional(&["partlist"])?, ["Name", "Queue"]);
        let queue = |[name, least, most, nodes, state]: [&str; 5]| {
            let own =
                partitions.iter().filter(|[_, queues]| queues.split(':').any(|it| it == name));
            // A partition's name ends in its size.
            let sizes = own.filter_map(|[name, _]| name.rsplit_once('-')?.1.parse::<u32>().ok());
            let sizes = BTreeSet::from_iter(sizes.filter(|&size| size > 0));
            let mut queue = Queue {
                name: name.to_owned(),
                is_default: name == "default",
                is_open: state == "running",
                ..Queue::default()
            };
            let most_nodes = sizes.last().copied().into_iter().chain(nodes.parse().ok()).min();
            queue.facts.limits.nodes = Bounds { least: sizes.first().copied(), most: most_nodes };
            queue.facts.limits.time = Bounds { least: clock_time(least), most: clock_time(most) };
            queue.facts.nodes = sizes.last().copied();
            queue.facts.sizes = sizes.into_iter().collect();
            queue
        };
        Ok(listed.into_iter().map(queue).collect())
    }

    fn directives(&self, request: &Request) -> Vec<String> {
        let Request { site, order, .. } = request;
        let always = [
            format!("--jobname {}", order.name),
            format!("-n {}", order.nodes),
            format!("-t {}", request.minutes()),
        ];
        let sometimes = [
            site.queue.as_ref().map(|queue| format!("-q {queue}")),
            site.account.as_ref().map(|account| format!("-A {account}")),
        ];
        let fixed = ["--mode script", "-o /dev/null", "-e /dev/null", "--debuglog /dev/null"];
        let all = always.into_iter().chain(sometimes.into_iter().flatten());
        all.chain(fixed.map(str::to_owned)).collect()
    }

    fn job_ids(&self, _: &Site, reply: &Reply) -> Vec<String> {
        let lines = reply.stdout.lines().map(str::trim);
        lines.filter(|line| line.parse::<u64>().is_ok()).map(str::to_owned).collect()
    }

    fn poll(&self, _: &Site, _: &Poll, replies: &Replies) -> Asking<Vec<Listing>> {
        let command = ["qstat", "-u", replies.user()?, "--header", "JobID:State:JobName"];
        let (reply, table) = (replies.to(&command)?, replies.stdout(&command)?);
        if !reply.is_silent() && !table.contains("JobID") {
            return Err(reply.unreadable());
        }
        let listing = |[job, state, name]: [&str; 3]| {
            let state = match state {
                "running" => JobState::Running,
                "exiting" | "killing" => JobState::Ending,
                "dep_fail" => JobState::Stuck(
                    Problem::new(format!("job {job} will never start (dep_fail)"))
                        .remedy("remove --dependencies from `directives`"),
                ),
                "queued" => JobState::Waiting(String::new()),
                other => JobState::Waiting(other.to_owned()),
            };
            Listing {
                id: JobRef { job: job.to_owned(), element: None },
                name: name.to_owned(),
                state,
            }
        };
        Ok(rows(table, ["JobID", "State", "JobName"]).into_iter().map(listing).collect())
    }

    fn cancel(&self, _: &Site, jobs: &[JobRef]) -> Vec<Argv> {
        one_call(&["qdel"], jobs.iter().map(|id| id.job.clone()))
    }

    fn read_end(&self) -> String {
        "end=${COBALT_ENDTIME:-0}; end=${end%.*}".to_owned()
    }

    fn read_grant(&self, _: bool) -> String {
        r#"while read -r host _; do grant "$host" 0; done <"${COASTER_NODEFILE:-$COBALT_NODEFILE}""#
            .to_owned()
    }

    /// Only a Blue Gene's job has a partition, whose nodes take no logins.
    fn launch(&self, _: Option<Shape>, by: &dyn Fn(&Launcher) -> String) -> String {
        format!("if [ \"$COBALT_PARTNAME\" ]; then\n{}\nelse\n{}\nfi", by(&MPIRUN), by(&SSH))
    }

    /// The script may run on a front end.
    fn starts_on_first_node(&self, _: bool) -> bool {
        false
    }
}
