//! What a run keeps of a job, as the label and the body of a bundle of tasks. Both are JSON that
//! later releases must read, so a new field needs a default.

use bstr::{BString, ByteSlice};
use coaster_protocol::Variables;
use coaster_service::intake::Holds;
use serde::{Deserialize, Serialize};

use crate::slurm::failure::{Failure, Result};
use crate::slurm::limits::Limits;
use crate::slurm::syntax::array::Array;
use crate::slurm::syntax::export::Basis;
use crate::slurm::syntax::pattern::Facts;
use crate::slurm::syntax::values::{Gpus, Warning};

/// The name of the cluster, and of its one partition.
pub(in crate::slurm) const CLUSTER: &str = "coaster";

/// Until `scontrol release`.
pub(in crate::slurm) const USER_HOLD: Holds = Holds(1);
/// Until its dependency, its begin time and its array's limit allow it.
pub(in crate::slurm) const TERMS: Holds = Holds(2);

/// What the ids of a run's jobs add to those of their tasks. Files are named by them, and submitit
/// would take an earlier run's result for its own, so it differs from run to run. It keeps them
/// above any of Slurm's, and to nine digits. It may never change for a given prefix.
pub(in crate::slurm) fn id_offset(job_prefix: &str) -> u32 {
    let random = job_prefix.trim_end_matches('-');
    let random = random.get(random.len().saturating_sub(6)..).unwrap_or_default();
    100_000_000 + u32::from_str_radix(random, 16).unwrap_or(0) % 7_999_999 * 100
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::slurm) struct Spec {
    /// By this `sbatch` finds its job, if the core died before it answered.
    pub(in crate::slurm) token: String,
    /// Its run's: see [`id_offset`].
    pub(in crate::slurm) id_offset: u32,
    pub(in crate::slurm) name: String,
    pub(in crate::slurm) user: String,
    pub(in crate::slurm) submitted: f64,
    /// Where it runs, by the submitter's name for it.
    pub(in crate::slurm) directory: String,
    /// The script's path.
    pub(in crate::slurm) command: Option<String>,
    pub(in crate::slurm) partition: String,
    pub(in crate::slurm) account: Option<String>,
    pub(in crate::slurm) qos: Option<String>,
    pub(in crate::slurm) comment: Option<String>,
    pub(in crate::slurm) array: Option<String>,
    pub(in crate::slurm) dependency: Option<String>,
    /// It stays pending when its dependency can no longer be met.
    pub(in crate::slurm) outlives_dependency: bool,
    pub(in crate::slurm) begin: Option<f64>,
    pub(in crate::slurm) minutes: Option<u32>,
    pub(in crate::slurm) warning: Option<Warning>,
    pub(in crate::slurm) may_requeue: bool,
    pub(in crate::slurm) nice: i32,
    pub(in crate::slurm) input: Option<String>,
    pub(in crate::slurm) output: String,
    pub(in crate::slurm) error: Option<String>,
    pub(in crate::slurm) appends: bool,
    pub(in crate::slurm) shape: Shape,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::slurm) struct Shape {
    /// Absent if its tasks go wherever there is room.
    pub(in crate::slurm) nodes: Option<u32>,
    /// Absent if the user left it open.
    pub(in crate::slurm) tasks: Option<u32>,
    pub(in crate::slurm) cpus_per_task: u32,
    /// On each node, whatever its tasks.
    pub(in crate::slurm) least_cpus: u32,
    pub(in crate::slurm) is_exclusive: bool,
    pub(in crate::slurm) memory: Option<Memory>,
    pub(in crate::slurm) gpus: Gpus,
}

/// In MiB.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(in crate::slurm) enum Memory {
    Node(u64),
    Cpu(u64),
    Gpu(u64),
}

impl Shape {
    pub(in crate::slurm) fn node_count(&self) -> u32 {
        self.nodes.unwrap_or(1)
    }

    pub(in crate::slurm) fn task_count(&self) -> u32 {
        self.tasks.unwrap_or(self.node_count())
    }

    pub(in crate::slurm) fn cpus_for(&self, tasks: u32) -> u32 {
        tasks.saturating_mul(self.cpus_per_task).max(self.least_cpus)
    }

    /// As it asked for them. An exclusive job may get more.
    pub(in crate::slurm) fn cpus(&self) -> u32 {
        self.cpus_for(self.task_count()).max(self.least_cpus.saturating_mul(self.node_count()))
    }

    /// In MiB, for a node of which it has so much.
    pub(in crate::slurm) fn memory_for(&self, cpus: u32, gpus: u32) -> Option<u64> {
        self.memory.map(|memory| match memory {
            Memory::Node(amount) => amount,
            Memory::Cpu(amount) => amount.saturating_mul(cpus.into()),
            Memory::Gpu(amount) => amount.saturating_mul(gpus.into()),
        })
    }
}

impl Spec {
    pub(in crate::slurm) fn array(&self) -> Option<Array> {
        Array::parse(self.array.as_ref()?)
    }

    /// In seconds.
    pub(in crate::slurm) fn limit(&self) -> Option<u64> {
        self.minutes.map(|minutes| 60 * u64::from(minutes))
    }

    /// For the names of the script's files.
    pub(in crate::slurm) fn facts<'a>(
        &'a self,
        job: u32,
        element: Option<(u32, u32)>,
        node: &'a str,
    ) -> Facts<'a> {
        let (name, user) = (&*self.name, &*self.user);
        Facts { job, element, name, user, node, node_number: 0, task: 0, step: None }
    }

    /// What the label of every job of this name holds.
    pub(in crate::slurm) fn mark_of_name(name: &str) -> String {
        format!("\"name\":{}", serde_json::Value::from(name))
    }
}

/// What only the job's own node needs.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::slurm) struct Body {
    pub(in crate::slurm) arguments: Vec<BString>,
    /// As it was given, since on a remote site it is relative to the site's `workdir`.
    pub(in crate::slurm) chdir: Option<String>,
    pub(in crate::slurm) basis: Basis,
    /// They are set whatever the basis and the site.
    pub(in crate::slurm) variables: Variables,
    pub(in crate::slurm) limits: Limits,
    /// It follows the JSON as it is, after a line break.
    #[serde(skip)]
    pub(in crate::slurm) script: Vec<u8>,
}

impl Body {
    pub(in crate::slurm) fn to_bytes(&self) -> Result<BString> {
        Ok([&serde_json::to_vec(self)?[..], b"\n", &self.script].concat().into())
    }

    pub(in crate::slurm) fn from_bytes(bytes: &[u8]) -> Result<Body> {
        let (json, script) =
            bytes.split_once_str("\n").ok_or(Failure::error("the job has no script"))?;
        Ok(Body { script: script.to_vec(), ..serde_json::from_slice(json)? })
    }
}

#[cfg(test)]
mod tests {
    use super::id_offset;

    #[test]
    fn a_runs_job_ids_never_change() {
        assert_eq!(id_offset("coaster-000001-"), 100_000_100);
        assert_eq!(id_offset("coaster-ab7a11fe-"), 899_999_800);
        assert_eq!(id_offset("coaster-ffffff-"), 177_721_700);
    }
}
