//! PBS Pro and Torque, as OpenPBS 23.06 and Torque 6.1 were recorded.

mod job;
mod launch;
mod qstat;
mod qsub;
mod resources;
mod server;

use serde::Deserialize;

use crate::cluster::Cluster;
use crate::dialect::{Answer, Call, Dialect, Ended, Outage, Process, Reply, Role};
use crate::model::JobId;
use crate::profile::{DialectName, Profile};

pub(crate) struct Pbs;

/// What a site's own scheduler makes of a Torque request.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Extra {
    /// A bare `nodes=N` means N cores, packed.
    nodes_are_cores: bool,
    /// `size` and `mpp` requests count, scripts run on a service node, and there is `aprun`.
    cray: bool,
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
        ]
    }

    fn offers(&self, profile: &Profile, command: &str) -> bool {
        match command {
            "pbs_tmrsh" => profile.dialect == DialectName::Pbspro,
            "aprun" => extra(profile).cray,
            _ => true,
        }
    }

    fn validate(&self, profile: &Profile) -> Result<(), String> {
        profile.extra::<Extra>().map(drop)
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

    fn step_ended(&self, cluster: &Cluster, call: &Call, ends: &[Ended]) -> Reply {
        launch::ended(cluster, call, ends)
    }
}
