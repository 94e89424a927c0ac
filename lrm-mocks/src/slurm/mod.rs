//! Slurm, as 24.11 was recorded.

mod accounting;
mod job;
mod sacctmgr;
mod sbatch;
mod scancel;
mod scontrol;
mod shape;
mod sinfo;
mod squeue;
mod srun;
mod text;

use rustix::process::Signal;
use serde::Deserialize;

use crate::cluster::Cluster;
use crate::dialect::{
    Answer, Call, Dialect, Ended, Failure, Outage, Process, Reply, Role, Scope, Stage, unsupported,
};
use crate::getopt::{self, Options};
use crate::model::{End, Exit, Job, JobId, NodeSpec, Policy, Queue, State};
use crate::profile::Profile;

pub(crate) struct Slurm;

const CLUSTER: &str = "test";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Extra {
    def_mem_per_cpu_mb: Option<u64>,
    /// The cores of each node that are kept for the system.
    core_spec: u32,
    /// A node's `cores` are then its threads.
    threads_per_core: Option<u32>,
    mpi_default: Option<String>,
    /// False before 20.02.
    has_me: Option<bool>,
    /// Any of the keys below implies it.
    accounting: bool,
    /// The first is the default. Without any, every name is taken.
    accounts: Vec<String>,
    qos_max_cpus_per_user: Option<u32>,
    qos_min_nodes: Option<u32>,
    deny_on_limit: bool,
    max_submit_jobs: Option<u32>,
}

impl Extra {
    fn threads(&self) -> u32 {
        self.threads_per_core.unwrap_or(1)
    }
}

fn extra(cluster: &Cluster) -> Extra {
    cluster.profile.extra().unwrap_or_default()
}

fn version(cluster: &Cluster) -> &'static str {
    if extra(cluster).has_me == Some(false) { "19.05.5" } else { "24.11.5" }
}

impl Dialect for Slurm {
    fn commands(&self) -> &'static [(&'static str, Role)] {
        &[
            ("sbatch", Role::Submit),
            ("squeue", Role::Status),
            ("scancel", Role::Server),
            ("sinfo", Role::Server),
            ("scontrol", Role::Server),
            ("sacct", Role::Server),
            ("sacctmgr", Role::Server),
            ("srun", Role::Launch),
        ]
    }

    fn validate(&self, profile: &Profile) -> Result<(), String> {
        let (site, cpus) = (profile.extra::<Extra>()?, profile.nodes.cores);
        if !cpus.is_multiple_of(site.threads()) {
            return Err("nodes.cores must be a multiple of extra.threads_per_core".into());
        } else if site.core_spec >= cpus / site.threads() {
            return Err("extra.core_spec leaves no core for jobs".into());
        }
        Ok(())
    }

    fn configure(
        &self,
        profile: &Profile,
        nodes: &mut [NodeSpec],
        queues: &mut [Queue],
        policy: &mut Policy,
    ) {
        let site: Extra = profile.extra().unwrap_or_default();
        for node in nodes {
            node.cores = node.cores.saturating_sub(site.core_spec.saturating_mul(site.threads()));
        }
        for (queue, given) in queues.iter_mut().zip(&profile.queues) {
            queue.min_nodes = given.min_nodes;
        }
        policy.max_running_cores = site.qos_max_cpus_per_user;
    }

    fn probe_name(&self, call: &Call) -> Option<&'static str> {
        let is_test = call.command == "sbatch" && call.args.iter().any(|arg| arg == "--test-only");
        is_test.then_some("sbatch --test-only")
    }

    fn call(&self, cluster: &mut Cluster, call: &Call) -> Answer {
        if call.args.first().is_some_and(|arg| arg == "--version" || arg == "-V") {
            return Ok(Reply::out(format!("slurm-wlm {}\n", version(cluster))));
        }
        job::number_elements(cluster);
        match call.command.as_str() {
            "sbatch" => sbatch::call(cluster, call),
            "squeue" => squeue::call(cluster, call),
            "scancel" => scancel::call(cluster, call),
            "sinfo" => sinfo::call(cluster, call),
            "scontrol" => scontrol::call(cluster, call),
            "srun" => srun::call(cluster, call),
            "sacctmgr" if accounting::is_on(&extra(cluster)) => sacctmgr::call(cluster, call),
            "sacct" if accounting::is_on(&extra(cluster)) => Err(unsupported(call, "job records")),
            "sacct" => Err(Reply::fail(1, "Slurm accounting storage is disabled")),
            _ => Err(Reply::fail(
                1,
                "You are not running a supported accounting_storage plugin\n\
                 Only 'accounting_storage/slurmdbd' is supported.",
            )),
        }
    }

    fn unreachable(&self, _: &Cluster, call: &Call, how: Outage) -> Reply {
        let (why, cancel_code) = match how {
            Outage::Down => ("Unable to contact slurm controller (connect failure)", 8),
            _ => ("Socket timed out on send/recv operation", 140),
        };
        match (call.command.as_str(), call.args.last().map_or("", String::as_str)) {
            _ if self.probe_name(call).is_some() => {
                Reply::fail(1, format!("allocation failure: {why}"))
            }
            ("sbatch", _) => Reply::fail(1, format!("{}{why}", sbatch::FAILED)),
            ("sinfo", _) => Reply::fail(1, format!("slurm_load_partitions: {why}")),
            ("scancel", id) if id.starts_with(|c: char| c.is_ascii_digit()) => {
                Reply::fail(cancel_code, scancel::error(id, why))
            }
            ("scontrol", "ping") => Reply { code: 1, ..scontrol::ping("DOWN") },
            _ => Reply::fail(1, format!("slurm_load_jobs error: {why}")),
        }
    }

    fn script(&self, cluster: &mut Cluster, id: JobId) -> Process {
        job::number_elements(cluster);
        cluster.model.job(id).map(|job| job::script(cluster, job)).unwrap_or_default()
    }

    fn script_failed(&self, cluster: &mut Cluster, id: JobId, failure: &Failure) {
        let exit = if failure.stage == Stage::Output { Exit::Signal(53) } else { Exit::Code(2) };
        cluster.model.finish(id, exit);
    }

    fn step_ended(&self, _: &Cluster, _: &Call, ends: &[Ended]) -> Reply {
        srun::ended(ends)
    }

    fn stop_notice(&self, cluster: &Cluster, job: &Job) -> Option<String> {
        let why = match job.state {
            State::Ending(End::Cancelled) => "",
            State::Ending(End::Walltime) => " DUE TO TIME LIMIT",
            State::Ending(End::NodeLost) => " DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS",
            _ => return None,
        };
        let (id, node) = (job::own_id(cluster, job), cluster.node_name(job.shares.first()?.node));
        let now = job::date(cluster, Some(cluster.model.now()));
        Some(format!(
            "slurmstepd-{node}: error: *** JOB {id} ON {node} CANCELLED AT {now}{why} ***"
        ))
    }

    fn warning(&self, cluster: &Cluster, job: &Job) -> (Signal, Scope) {
        let submission = cluster.submission(job.id.number);
        let warning = submission.attr("signal").and_then(sbatch::parse_warning);
        warning.map_or((Signal::USR1, Scope::Steps), |(signal, scope, _)| (signal, scope))
    }

    fn steps_get_grace(&self) -> bool {
        true
    }
}

/// Adds the options in `args` to `options`, and returns the operands.
fn parse(
    call: &Call,
    spec: &str,
    args: &[String],
    options: &mut Options,
) -> Result<Vec<String>, Reply> {
    let command = call.command.as_str();
    let runs_a_program = matches!(command, "sbatch" | "srun");
    getopt::parse(spec, args, runs_a_program, options).map_err(|error| {
        let message = format!("{command}: {error}\nTry \"{command} --help\" for more information");
        Reply::fail(if runs_a_program { 255 } else { 1 }, message)
    })
}

/// The options of a command that only asks, or cancels. Its variables are `names`.
fn query(
    cluster: &Cluster,
    call: &Call,
    spec: &str,
    names: &str,
) -> Result<(Options, Vec<String>), Reply> {
    let mut spec = format!("{spec} M:clusters=");
    if extra(cluster).has_me == Some(false) {
        spec = spec.replace(" me ", " ");
    }
    let mut options = from_env(call, &format!("{names} SLURM_CLUSTERS:clusters"));
    let operands = parse(call, &spec, &call.args, &mut options)?;
    check_cluster(call, &options).map_err(|mut reply| {
        reply.stderr += &format!("{}: fatal: Could not get cluster information\n", call.command);
        reply
    })?;
    Ok((options, operands))
}

fn check_cluster(call: &Call, options: &Options) -> Result<(), Reply> {
    if passes(options, "clusters", &[CLUSTER, "all"]) {
        return Ok(());
    }
    let (command, name) = (&call.command, &options["clusters"]);
    let message = format!(
        "{command}: error: No cluster '{name}' known by database.\n\
         {command}: error: '{name}' can't be reached now, or it is an invalid entry for --cluster.  \
         Use 'sacctmgr list clusters' to see available clusters."
    );
    Err(Reply::fail(1, message))
}

/// What stands above a table's rows.
fn table_top(options: &Options, heading: String) -> String {
    match options.contains_key("clusters") {
        _ if options.contains_key("noheader") => String::new(),
        true => format!("CLUSTER: {CLUSTER}\n{heading}"),
        false => heading,
    }
}

/// The options that variables set. `names` has words such as `SBATCH_TIMELIMIT:time`.
fn from_env(call: &Call, names: &str) -> Options {
    let pairs = names.split_whitespace().filter_map(|word| word.split_once(':'));
    pairs.filter_map(|(name, option)| Some((option.into(), call.var(name)?.into()))).collect()
}

/// A positive number, if the option was given. Of a range of nodes, the least.
fn count(call: &Call, options: &Options, name: &str) -> Result<Option<u32>, Reply> {
    let Some(text) = options.get(name) else { return Ok(None) };
    let least = text.split_once('-').filter(|_| name == "nodes").map_or(&**text, |range| range.0);
    least.parse().ok().filter(|&count| count > 0).map(Some).ok_or_else(|| {
        let error = match name {
            "nodes" => format!("\"{text}\" is not a valid node count"),
            _ => format!("Invalid numeric value \"{text}\" for --{name}."),
        };
        Reply::fail(255, format!("{}: error: {error}", call.command))
    })
}

/// By the filters that `squeue` and `scancel` share.
fn is_selected(cluster: &Cluster, options: &Options, job: &Job) -> bool {
    let submission = cluster.submission(job.id.number);
    passes(options, "name", &[&submission.name])
        && passes(options, "partition", &[&job.request.queue])
        && passes(options, "account", submission.attr("account").as_slice())
        && passes(options, "user", &[&cluster.host.user, &cluster.host.uid.to_string()])
}

/// Whether a comma-separated filter, if it was given, has any of these values.
fn passes(options: &Options, name: &str, values: &[&str]) -> bool {
    options.get(name).is_none_or(|list| list.split(',').any(|item| values.contains(&item)))
}
