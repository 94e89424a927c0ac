//! Slurm, as 24.11 was recorded.

mod job;
mod sbatch;
mod scancel;
mod scontrol;
mod sinfo;
mod squeue;
mod srun;
mod text;

use rustix::process::Signal;

use crate::cluster::Cluster;
use crate::dialect::{
    Answer, Call, Dialect, Ended, Failure, Outage, Process, Reply, Role, Scope, Stage, unsupported,
};
use crate::getopt::{self, Options};
use crate::model::{End, Exit, Job, JobId, State};

pub(crate) struct Slurm;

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

    fn call(&self, cluster: &mut Cluster, call: &Call) -> Answer {
        if call.args.first().is_some_and(|arg| arg == "--version" || arg == "-V") {
            return Ok(Reply::out("slurm-wlm 24.11.5\n"));
        }
        job::number_elements(cluster);
        match call.command.as_str() {
            "sbatch" => sbatch::call(cluster, call),
            "squeue" => squeue::call(cluster, call),
            "scancel" => scancel::call(cluster, call),
            "sinfo" => sinfo::call(cluster, call),
            "scontrol" => scontrol::call(cluster, call),
            "srun" => srun::call(cluster, call),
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

/// Whether a comma-separated filter, if it was given, has any of these values.
fn passes(options: &Options, name: &str, values: &[&str]) -> bool {
    options.get(name).is_none_or(|list| list.split(',').any(|item| values.contains(&item)))
}
