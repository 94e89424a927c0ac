//! HTCondor 23.9. A cluster is an array from 0, and an eviction is the loss of a node that stays up.

mod description;
mod machines;
mod queue;
mod submit;

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::cluster::{Cluster, HEAD};
use crate::dialect::{
    Answer, Call, Dialect, Env, Failure, Outage, Process, Reply, Role, Scope, set,
};
use crate::model::{End, Exit, JobId, Obstacle, State};
use crate::profile::Profile;
use description::Description;

pub(crate) struct Condor;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Extra {
    /// All machines are in the domains of the head.
    shares_files: bool,
    /// Further attributes of every machine.
    attributes: BTreeMap<String, toml::Value>,
    flock_to: Option<String>,
}

fn extra(cluster: &Cluster) -> Extra {
    cluster.profile.extra().unwrap_or_default()
}

/// The note of a job that is held.
const HOLD_REASON: &str = "hold reason";

const THREAD_COUNTS: &str = "CUBACORES GOMAXPROCS JULIA_NUM_THREADS MKL_NUM_THREADS \
    NUMEXPR_NUM_THREADS OMP_NUM_THREADS OMP_THREAD_LIMIT OPENBLAS_NUM_THREADS PYTHON_CPU_COUNT \
    ROOT_MAX_THREADS TF_LOOP_PARALLEL_ITERATIONS TF_NUM_THREADS";

fn label(id: JobId) -> String {
    format!("{}.{}", id.number, id.index.unwrap_or(0))
}

impl Dialect for Condor {
    fn commands(&self) -> &'static [(&'static str, Role)] {
        &[
            ("condor_submit", Role::Submit),
            ("condor_q", Role::Status),
            ("condor_rm", Role::Server),
            ("condor_hold", Role::Server),
            ("condor_release", Role::Server),
            ("condor_vacate_job", Role::Server),
            // These need no schedd.
            ("condor_status", Role::Launch),
            ("condor_config_val", Role::Launch),
            ("condor_version", Role::Launch),
        ]
    }

    fn validate(&self, profile: &Profile) -> Result<(), String> {
        profile.extra::<Extra>().map(drop)
    }

    fn call(&self, cluster: &mut Cluster, call: &Call) -> Answer {
        match call.command.as_str() {
            "condor_submit" => submit::call(cluster, call),
            "condor_q" => queue::list(cluster, call),
            "condor_status" => machines::list(cluster, call),
            "condor_version" => Ok(Reply::out("$CondorVersion: 23.9.6 (lrm-mock) $\n")),
            "condor_config_val" => {
                let name = call.args.first().map_or("", String::as_str);
                let value = match name {
                    "FILESYSTEM_DOMAIN" | "UID_DOMAIN" => Some(HEAD.to_owned()),
                    "FLOCK_TO" => extra(cluster).flock_to,
                    _ => None,
                };
                let value = value.ok_or_else(|| Reply::fail(1, format!("Not defined: {name}")))?;
                Ok(Reply::out(value + "\n"))
            }
            _ => queue::act(cluster, call),
        }
    }

    fn unreachable(&self, _: &Cluster, call: &Call, how: Outage) -> Reply {
        match (call.command.as_str(), how) {
            ("condor_submit", Outage::Down) => {
                Reply::fail(1, "\nERROR: Can't find address of local schedd")
            }
            ("condor_submit", _) => {
                Reply::fail(1, "\nERROR: Failed to connect to local queue manager")
            }
            ("condor_q", _) => {
                Reply::fail(1, format!("Error: Can't find address for schedd {HEAD}"))
            }
            (command, _) => {
                Reply::fail(1, format!("{command}: Can't find address for schedd {HEAD}"))
            }
        }
    }

    fn script(&self, cluster: &mut Cluster, id: JobId) -> Process {
        let submission = cluster.submission(id.number);
        let Some(share) = cluster.model.job(id).map(|job| &job.shares[0]) else {
            return Process::default();
        };
        let (node, cores, scratch) =
            (cluster.node_name(share.node), share.cores.len(), cluster.spool(id));
        let description = Description { keys: submission.attrs.clone(), id };
        let path = |key| description.get(key).map(|path| submission.cwd.join(path));
        let ad = format!(
            "Cpus = {cores}\nGPUs = {}\nMachine = \"{node}\"\nMemory = {}\n",
            share.gpus.len(),
            share.memory_mb
        );
        let gpus =
            Vec::from_iter(share.gpus.iter().map(|gpu| format!("GPU-{:08x}", 0xa1b2_c3d0 + gpu)));
        let mut env = Env::new();
        set(&mut env, "BATCH_SYSTEM", "HTCondor");
        set(&mut env, THREAD_COUNTS, cores);
        set(&mut env, "TEMP TMP TMPDIR _CONDOR_JOB_IWD _CONDOR_SCRATCH_DIR", scratch.display());
        set(&mut env, "_CONDOR_MACHINE_AD", scratch.join(".machine.ad").display());
        let gpus = if gpus.is_empty() { "10000".to_owned() } else { gpus.join(",") };
        set(&mut env, "CUDA_VISIBLE_DEVICES _CONDOR_AssignedGPUs", gpus);
        let mut process = Process {
            node: node.into(),
            env,
            cwd: submission.cwd.clone(),
            truncate: true,
            ..Process::default()
        };
        process.files.push((scratch.join(".machine.ad"), ad));
        let mut program = path("executable").unwrap_or_default();
        (process.stdout, process.stderr) = (path("output"), path("error"));
        if description.transfers_files() {
            let arrival =
                |from: &std::path::Path| scratch.join(from.file_name().unwrap_or_default());
            let inputs = description.get("transfer_input_files").unwrap_or_default();
            let inputs = inputs.split(',').map(str::trim).filter(|name| !name.is_empty());
            for from in inputs.map(|name| submission.cwd.join(name)).chain([program.clone()]) {
                process.fetch.push((from.clone(), arrival(&from), 0o755));
            }
            for (stream, name) in
                [(&mut process.stdout, "_condor_stdout"), (&mut process.stderr, "_condor_stderr")]
            {
                process
                    .deliver
                    .extend(stream.replace(scratch.join(name)).map(|to| (scratch.join(name), to)));
            }
            (program, process.cwd) = (arrival(&program), scratch.clone());
        }
        let arguments = description.get("arguments").unwrap_or_default();
        process.argv.push(program.display().to_string());
        process.argv.extend(arguments.split_whitespace().map(String::from));
        process
    }

    fn script_ended(&self, cluster: &mut Cluster, id: JobId, exit: Exit) {
        let is_evicted =
            cluster.model.job(id).is_some_and(|job| job.state == State::Ending(End::NodeLost));
        if is_evicted && cluster.notes.contains_key(&(id, HOLD_REASON)) {
            cluster.model.requeue(id, Some(Obstacle::Held));
        } else {
            cluster.model.finish(id, exit);
        }
    }

    fn script_failed(&self, cluster: &mut Cluster, id: JobId, Failure { path, why, .. }: &Failure) {
        let Some(job) = cluster.model.job(id).filter(|job| job.state == State::Running) else {
            return self.script_ended(cluster, id, Exit::Code(1));
        };
        let reason = format!(
            "Transfer input files failure at access point {HEAD} while sending files to execution point \
             slot1_1@{}. Details: reading from file {}: (errno 2) {why}",
            cluster.node_name(job.shares[0].node),
            path.display()
        );
        cluster.notes.insert((id, HOLD_REASON), reason);
        cluster.model.requeue(id, Some(Obstacle::Held));
    }

    fn stop_scope(&self) -> Scope {
        Scope::Script
    }
}
