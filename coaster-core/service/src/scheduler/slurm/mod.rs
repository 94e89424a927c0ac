//! Slurm.

mod defaults;
mod job;
mod limits;
mod listing;

use std::collections::BTreeMap;

use coaster_engine::RefusalKind::{Closed, Limit, Outage, Permanent};
use coaster_engine::site::Site;
use coaster_engine::units::Span;
use coaster_engine::{JobRef, Listing, Poll};
use coaster_protocol::variables::Names;

use super::common::launchers::{Launcher, Shape, on_one_node_or};
use super::common::{
    Argv, Asking, BAD_OPTION, Dialect, Inherited, JobVariables, Probe, Queue, Replies, Reply,
    Request, Scheduler, argv,
};

pub(super) struct Slurm;

const DIALECT: Dialect = Dialect {
    name: "slurm",
    // Without `--parsable`, since a site's banner may well hold a bare number.
    program: "sbatch",
    sign: Some("sbatch"),
    marker: "#SBATCH",
    index_variable: Some("SLURM_ARRAY_TASK_ID"),
    variables: JobVariables {
        signs: &["SLURM_JOB_ID"],
        own: Names(
            "SLURM_* SLURMD_* SBATCH_* SQUEUE_* SCANCEL_* SINFO_* SCONTROL_* SRUN_* SALLOC_*",
        ),
        cluster: Names("SLURM_CONF SLURM_CONF_SERVER SLURM_JWT"),
        ..JobVariables::NONE
    },
    launchers: &[job::SRUN],
    node_variables: Some(job::ON_A_NODE),
    refusals: &[
        ("maxsubmitjob", Limit, "set `account` to one that may run jobs here, or check --qos"),
        ("grpsubmitjob", Limit, ""),
        ("socket timed out", Outage, ""),
        ("unable to contact slurm", Outage, ""),
        ("temporarily una", Outage, ""),
        ("zero bytes were transmitted", Outage, ""),
        ("authentication error", Outage, ""),
        ("invalid partition", Permanent, "set `queue` to a partition that `sinfo` lists"),
        ("partition not available", Closed, "set `queue` to a partition that is up"),
        ("invalid account", Permanent, "set `account` to one that you may use in this partition"),
        ("no partition specified", Permanent, "set `queue`"),
        ("invalid qos", Permanent, "correct --qos in `directives`"),
        ("time limit is invalid", Permanent, "lower `pilot_time`"),
        ("maxwall", Permanent, "lower `pilot_time`"),
        ("qosmin", Permanent, "raise `node_granularity`, `max_nodes` or `cores_per_node`"),
        ("maxcpu", Permanent, "lower `cores_per_node` or `max_nodes`"),
        ("maxnode", Permanent, "lower `max_nodes`"),
        ("maxmem", Permanent, "lower `memory_per_node`"),
        ("node count specification", Permanent, "change `max_nodes` or `node_granularity`"),
        ("memory specification", Permanent, "lower `memory_per_node`"),
        ("generic resource", Permanent, "change `gpus_per_node`, or choose a queue with GPUs"),
        ("cpu count per node", Permanent, "lower `cores_per_node`"),
        ("more processors requested", Permanent, "lower `cores_per_node` or `max_nodes`"),
        (
            "node configuration is not",
            Permanent,
            "lower `cores_per_node`, `memory_per_node`, `gpus_per_node` or `max_nodes`",
        ),
        ("unrecognized option", Permanent, BAD_OPTION),
    ],
    ..Dialect::PLAIN
};

impl Scheduler for Slurm {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn directives(&self, request: &Request) -> Vec<String> {
        let &Request { site, order, cores, walltime } = request;
        let always = [
            format!("--job-name={}", order.name),
            format!("--nodes={}", order.nodes),
            format!("--ntasks-per-node={cores}"),
            format!("--time={}", Span(walltime).clock()),
            "--output=/dev/null".to_owned(),
            // After a node's failure, Slurm would run the same pilot again.
            "--no-requeue".to_owned(),
        ];
        let sometimes = [
            // Some sites run only the first few of an array that names no limit.
            (order.count > 1).then(|| format!("--array=1-{0}%{0}", order.count)),
            (order.nodes > 1).then(|| "--no-kill".to_owned()),
            site.queue.as_ref().map(|queue| format!("--partition={queue}")),
            site.account.as_ref().map(|account| format!("--account={account}")),
            request.memory().map(|memory| format!("--mem={}M", memory.mebibytes())),
            site.gpus_per_node.filter(|&gpus| gpus > 0).map(|gpus| format!("--gres=gpu:{gpus}")),
            site.exclusive.then(|| "--exclusive".to_owned()),
        ];
        always.into_iter().chain(sometimes.into_iter().flatten()).collect()
    }

    /// A job on another cluster is `ID;CLUSTER`.
    fn job_ids(&self, _: &Site, reply: &Reply) -> Vec<String> {
        let lines = || reply.stdout.lines().chain(reply.stderr.lines()).map(str::trim);
        let announced = lines().filter_map(|line| {
            Some(line.split_once("Submitted batch job ")?.1.replace(" on cluster ", ";"))
        });
        let is_id = |id: &String| split_cluster(id).0.parse::<u64>().is_ok();
        let ids: Vec<String> = announced.filter(is_id).collect();
        if ids.is_empty() {
            reply.stdout.lines().map(|line| line.trim().to_owned()).filter(is_id).collect()
        } else {
            ids
        }
    }

    fn poll(&self, site: &Site, poll: &Poll, replies: &Replies) -> Asking<Vec<Listing>> {
        listing::poll(site, poll, replies)
    }

    fn cancel(&self, _: &Site, jobs: &[JobRef]) -> Vec<Argv> {
        let mut calls = BTreeMap::new();
        for job in jobs {
            let (_, cluster) = split_cluster(&job.job);
            let start = || argv(&on(cluster, &["scancel"]));
            calls.entry(cluster).or_insert_with(start).push(self.spell(job));
        }
        calls.into_values().collect()
    }

    fn spell(&self, JobRef { job, element }: &JobRef) -> String {
        let (id, _) = split_cluster(job);
        element.map_or(id.to_owned(), |element| format!("{id}_{element}"))
    }

    fn expected_start(&self, job: &str, replies: &Replies) -> Asking<Option<String>> {
        let (id, cluster) = split_cluster(job);
        let command = on(cluster, &["squeue", "-h", "-t", "PENDING", "-j", id, "-o", "%S"]);
        let mut times = replies.optional(&command)?.lines().map(str::trim);
        Ok(times.find(|time| time.contains(':') && !time.starts_with("CLUSTER")).map(str::to_owned))
    }

    fn details(&self, job: &str) -> Option<Argv> {
        let (id, cluster) = split_cluster(job);
        Some(argv(&on(cluster, &["scontrol", "show", "job", id])))
    }

    fn free_cores(&self, site: &Site, reason: &str, replies: &Replies) -> Asking<Option<u32>> {
        if !["Resources", "Priority"].contains(&reason) {
            return Ok(None);
        }
        let cluster = defaults::clusters(site).into_iter().next();
        let table =
            replies.optional(&on(cluster.as_deref(), &["sinfo", "-h", "-N", "-o", "%P|%C"]))?;
        // A node's cores are written `allocated/idle/other/total`.
        let idle = table.lines().filter_map(|row| {
            let (name, cores) = row.trim().split_once('|')?;
            limits::named(name).is_used_by(site).then(|| cores.split('/').nth(1)?.parse().ok())?
        });
        Ok(idle.max())
    }

    fn take_defaults(&self, site: &mut Site, inherited: &Inherited) -> Vec<String> {
        defaults::take(site, inherited)
    }

    fn queues(&self, site: &Site, replies: &Replies) -> Asking<Vec<Queue>> {
        limits::partitions(site, replies)
    }

    fn settle(&self, site: &mut Site, queue: &mut Queue, replies: &Replies) -> Asking<()> {
        if queue.name.is_empty() {
            return Ok(());
        }
        limits::complete(site, queue, replies)?;
        let command: [&[&str]; 2] = [&["sbatch", "--test-only"], &["--wrap", "true"]];
        Probe { scheduler: self, command, replies }.narrow(site, queue)
    }

    fn read_end(&self) -> String {
        job::READ_END.to_owned()
    }

    fn read_grant(&self, _: bool) -> String {
        job::READ_GRANT.to_owned()
    }

    fn launch(&self, shape: Option<Shape>, by: &dyn Fn(&Launcher) -> String) -> String {
        on_one_node_or(shape, || by(&job::SRUN))
    }

    /// The shell of `salloc` stays on the login node.
    fn starts_on_first_node(&self, is_pilot: bool) -> bool {
        is_pilot
    }
}

/// The command, as it is sent to a cluster that may not be this one.
fn on<'a>(cluster: Option<&'a str>, command: &[&'a str]) -> Vec<&'a str> {
    let option = cluster.map_or(Vec::new(), |cluster| vec!["-M", cluster]);
    [&command[..1], &option, &command[1..]].concat()
}

fn split_cluster(job: &str) -> (&str, Option<&str>) {
    job.split_once(';').map_or((job, None), |(id, cluster)| (id, Some(cluster)))
}
