//! PBS Pro and Torque, as OpenPBS 23.06 and Torque 6.1 were recorded.

mod job;
mod launch;
mod pals;
mod qstat;
mod qsub;
mod queues;
mod resources;
mod server;

use serde::Deserialize;

use crate::cluster::Cluster;
use crate::dialect::{Answer, Call, Dialect, Ended, Outage, Process, Reply, Role};
use crate::model::{Exit, JobId, NodeSpec, Policy, Queue};
use crate::profile::{DialectName, Profile, Span};

pub(crate) struct Pbs;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Extra {
    /// A bare `nodes=N` means N cores, packed.
    nodes_are_cores: bool,
    /// `size` and `mpp` requests count, scripts run on a service node, and there is `aprun`.
    cray: bool,
    /// There are the `mpiexec` and `aprun` of HPE's PALS.
    pals: bool,
    no_default_queue: bool,
    /// How long PBS Pro tries to copy output to the submit host's `/dev/null`.
    stage_out: Span,
}

fn extra(profile: &Profile) -> Extra {
    profile.extra().unwrap_or_default()
}

fn is_pro(cluster: &Cluster) -> bool {
    cluster.profile.dialect == DialectName::Pbspro
}

/// The first on PBS Pro, the second on Torque.
fn either<T>(cluster: &Cluster, pro: T, torque: T) -> T {
    if is_pro(cluster) { pro } else { torque }
}

impl Dialect for Pbs {
    fn commands(&self) -> &'static [(&'static str, Role)] {
        &[
            ("qsub", Role::Submit),
            ("qstat", Role::Status),
            ("qselect", Role::Status),
            ("qdel", Role::Server),
            ("pbsnodes", Role::Server),
            ("pbsdsh", Role::Launch),
            ("pbs_tmrsh", Role::Launch),
            ("aprun", Role::Launch),
            ("mpiexec", Role::Launch),
        ]
    }

    fn offers(&self, profile: &Profile, command: &str) -> bool {
        match command {
            "pbs_tmrsh" => profile.dialect == DialectName::Pbspro,
            "aprun" => extra(profile).cray || extra(profile).pals,
            "mpiexec" => extra(profile).pals,
            _ => true,
        }
    }

    fn validate(&self, profile: &Profile) -> Result<(), String> {
        profile.extra::<Extra>()?;
        queues::validate(profile)
    }

    fn configure(&self, profile: &Profile, _: &mut [NodeSpec], all: &mut [Queue], _: &mut Policy) {
        for (queue, given) in all.iter_mut().zip(&profile.queues) {
            queue.max_running_cores = queues::extra(given).max_run_ncpus;
        }
    }

    fn call(&self, cluster: &mut Cluster, call: &Call) -> Answer {
        if call.args.first().is_some_and(|arg| arg == "--version") {
            let torque = "Version: 6.1.3\nCommit: ccdab3b43f4578573b166587f2f327a2ce9605e9\n";
            return Ok(Reply::out(either(cluster, "pbs_version = 23.06.06\n", torque)));
        }
        match call.command.as_str() {
            "qsub" => qsub::call(cluster, call),
            "qstat" => qstat::call(cluster, call),
            "qselect" => qstat::select(cluster, call),
            "qdel" => job::delete(cluster, call),
            "pbsnodes" => server::nodes(cluster, call),
            "mpiexec" | "aprun" if extra(&cluster.profile).pals => pals::call(cluster, call),
            _ => launch::call(cluster, call),
        }
    }

    fn unreachable(&self, cluster: &Cluster, call: &Call, _: Outage) -> Reply {
        let command = call.command.as_str();
        if !is_pro(cluster) {
            let lead = "\nUnable to communicate with head(10.77.0.1)\n\
                Cannot connect to specified server host 'head'.\n";
            let (code, why) = match command {
                "pbsnodes" => (1, ", error=111 (Connection refused)"),
                _ => (111, " (errno=111) Connection refused"),
            };
            return Reply::fail(
                code,
                format!("{lead}{command}: cannot connect to server head{why}"),
            );
        }
        let cannot = format!("{command}: cannot connect to server head");
        let (code, why) = match command {
            "qdel" => (162, "Couldn't connect to cluster: head".to_owned()),
            "pbsnodes" => (1, format!("{cannot}, error=15010")),
            _ => (if command == "qsub" { 162 } else { 255 }, format!("{cannot} (errno=15010)")),
        };
        Reply::fail(code, format!("Connection refused\n{why}"))
    }

    fn script(&self, cluster: &mut Cluster, id: JobId) -> Process {
        cluster.model.job(id).map(|job| launch::script(cluster, job)).unwrap_or_default()
    }

    fn script_ended(&self, cluster: &mut Cluster, id: JobId, exit: Exit) {
        let delay = extra(&cluster.profile).stage_out.0;
        if is_pro(cluster) && !delay.is_zero() && launch::copies_to_null(cluster, id, exit) {
            cluster.model.finish_after(id, exit, delay);
        } else {
            cluster.model.finish(id, exit);
        }
    }

    fn step_ended(&self, cluster: &Cluster, call: &Call, ends: &[Ended]) -> Reply {
        launch::ended(cluster, call, ends)
    }
}
