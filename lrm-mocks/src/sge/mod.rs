//! Grid Engine, as Son of Grid Engine 8.1.9 was recorded.

mod complex;
mod launch;
mod qconf;
mod qdel;
mod qstat;
mod qsub;
mod request;

use std::collections::BTreeMap;

use rustix::process::Signal;
use serde::Deserialize;

use crate::cluster::Cluster;
use crate::dialect::{Answer, Call, Dialect, Failure, Outage, Process, Reply, Role, Stage};
use crate::model::{Job, JobId, Obstacle};
use crate::profile::{Profile, QueueSettings};

pub(crate) struct Sge;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Extra {
    /// The parallel environments, by name.
    pe: BTreeMap<String, Pe>,
    /// A filter refuses any job that does not ask for whole nodes.
    whole_nodes: bool,
    projects: Vec<String>,
    enforce_project: bool,
    /// `gpu`, or kinds of memory, that are counted for each slot against a node's.
    consumables: Vec<String>,
    /// A job is told which GPUs it has, as by Univa's resource maps.
    rsmap: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Pe {
    allocation_rule: String,
    control_slaves: bool,
}

fn extra(cluster: &Cluster) -> Extra {
    cluster.profile.extra().unwrap_or_default()
}

fn pe_list(queue: &QueueSettings) -> &str {
    queue.extra.get("pe_list").and_then(|list| list.as_str()).unwrap_or("NONE")
}

/// The list for one host, out of one such as `NONE,[node1=smp]`.
fn pe_list_on<'a>(queue: &'a QueueSettings, host: &str) -> &'a str {
    let mut parts = pe_list(queue).split(",[");
    let general = parts.next().unwrap_or_default();
    parts
        .find_map(|part| part.strip_prefix(host)?.strip_prefix('=')?.strip_suffix(']'))
        .unwrap_or(general)
}

impl Dialect for Sge {
    fn commands(&self) -> &'static [(&'static str, Role)] {
        &[
            ("qsub", Role::Submit),
            ("qstat", Role::Status),
            ("qdel", Role::Server),
            ("qconf", Role::Server),
            ("qalter", Role::Server),
            ("qrsh", Role::Launch),
        ]
    }

    fn validate(&self, profile: &Profile) -> Result<(), String> {
        let consumables = profile.extra::<Extra>()?.consumables;
        match consumables.iter().find(|name| *name != "gpu" && !complex::is_memory(name)) {
            Some(name) => Err(format!("extra.consumables: `{name}` is neither gpu nor memory")),
            None => Ok(()),
        }
    }

    fn probe_name(&self, call: &Call) -> Option<&'static str> {
        let verifies = |pair: &[String]| pair == ["-w", "v"] || pair == ["-w", "p"];
        (call.command == "qsub" && call.args.windows(2).any(verifies)).then_some("qsub -w v")
    }

    fn call(&self, cluster: &mut Cluster, call: &Call) -> Answer {
        match call.command.as_str() {
            _ if call.args == ["-help"] => {
                Ok(Reply::out(format!("SGE 8.1.9\nusage: {} [options]\n", call.command)))
            }
            "qsub" => qsub::call(cluster, call),
            "qstat" => qstat::call(cluster, call),
            "qdel" => qdel::call(cluster, call),
            "qconf" => qconf::call(cluster, call),
            "qalter" => request::verify(cluster, call),
            _ => launch::qrsh(cluster, call),
        }
    }

    fn unreachable(&self, _: &Cluster, call: &Call, how: Outage) -> Reply {
        let (lead, end) = match how {
            Outage::Down => {
                ("error: commlib error: got select error (Connection refused)\n", "error")
            }
            _ => ("", "timeout"),
        };
        let why = format!(
            "unable to send message to qmaster using port 6444 on host \"head\": got send {end}"
        );
        match call.command.as_str() {
            "qsub" => Reply::fail(1, format!("{lead}Unable to run job: {why}\nExiting.")),
            "qstat" => Reply::fail(1, format!("{lead}error: {why}")),
            "qdel" => Reply { stderr: lead.into(), code: 1, ..Reply::out(why + "\n") },
            _ => Reply::fail(1, format!("{lead}{why}")),
        }
    }

    fn script(&self, cluster: &mut Cluster, id: JobId) -> Process {
        cluster.model.job(id).map(|job| launch::script(cluster, job)).unwrap_or_default()
    }

    /// The job stays in the queue as `Eqw`.
    fn script_failed(
        &self,
        cluster: &mut Cluster,
        id: JobId,
        Failure { stage, path, why }: &Failure,
    ) {
        let path = path.display();
        let reason = match stage {
            Stage::Output => format!("error: can't open output file \"{path}\": {why}"),
            Stage::Directory => format!("error: can't chdir to {path}: {why}"),
            Stage::Input | Stage::Program => format!("unable to find shell \"{path}\""),
        };
        cluster.notes.insert((id, "error"), reason);
        cluster.model.requeue(id, Some(Obstacle::Other("Job is in error state".into())));
    }

    fn stop_signal(&self, cluster: &Cluster, job: &Job) -> Signal {
        cluster.submission(job.id.number).attr("notify").map_or(Signal::KILL, |_| Signal::USR2)
    }
}
