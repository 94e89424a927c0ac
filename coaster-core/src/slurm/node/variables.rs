//! The variables of a job and of its steps.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use coaster_protocol::Variables;
use coaster_protocol::variables::Names;
use coaster_service::scheduler::is_a_jobs;
use serde::{Deserialize, Serialize};

/// By these Slurm has MPI launchers start their daemons with `srun`.
pub(super) const FOR_LAUNCHERS: [(&str, &str); 6] = [
    ("HYDRA_BOOTSTRAP", "slurm"),
    ("HYDRA_LAUNCHER_EXTRA_ARGS", "--external-launcher"),
    ("I_MPI_HYDRA_BOOTSTRAP", "slurm"),
    ("I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS", "--external-launcher"),
    ("OMPI_MCA_plm_slurm_args", "--external-launcher"),
    ("PRTE_MCA_plm_slurm_args", "--external-launcher"),
];

/// Each copy of an MPI program would be a world of its own, and succeed. These make Open MPI and
/// MPICH fail instead. A name that begins with two dots is sent to no name server.
pub(in crate::slurm) const AGAINST_LONE_RANKS: [(&str, &str); 2] = [
    ("OMPI_MCA_pml", "give-srun-the-option-mpi=pmix"),
    ("PMI_PORT", "..give-srun-the-option-mpi=pmi2:1"),
];

/// They say where a process is, whoever set them.
const OF_THE_NODE: Names = Names("TMPDIR HOSTNAME");

/// Those of an MPI task, which would start ranks behind the back of a job's own `srun`.
const OF_A_WORLD: Names = Names("COASTER_MPIRUN COASTER_NODEFILE COASTER_RANKS COASTER_WORLD");

/// Whether it describes the job that a process is in, be that a pilot or one of ours.
pub(in crate::slurm) fn describes_a_job(name: &OsStr) -> bool {
    (is_a_jobs(name) && !OF_THE_NODE.has(name.as_bytes()))
        || OF_A_WORLD.has(name.as_bytes())
        || FOR_LAUNCHERS.iter().any(|(ours, _)| name == *ours)
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(in crate::slurm) struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub(in crate::slurm) fn current() -> Environment {
        Environment(std::env::vars_os().collect())
    }

    pub(in crate::slurm) fn iter(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.0.iter()
    }

    pub(in crate::slurm) fn get(&self, name: impl AsRef<OsStr>) -> Option<&OsStr> {
        self.0.get(name.as_ref()).map(OsString::as_os_str)
    }

    /// Several `names` have blanks between them.
    pub(in crate::slurm) fn set(&mut self, names: &str, value: impl ToString) {
        names.split(' ').for_each(|name| self.put(name, value.to_string()));
    }

    pub(in crate::slurm) fn put(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        self.0.insert(name.into(), value.into());
    }

    /// Returns those that it has removed.
    pub(in crate::slurm) fn take(&mut self, is_meant: impl Fn(&OsStr) -> bool) -> Environment {
        Environment(self.0.extract_if(.., |name, _| is_meant(name)).collect())
    }

    pub(super) fn add(&mut self, others: Environment) {
        self.0.extend(others.0);
    }

    pub(in crate::slurm) fn add_list(&mut self, others: &Variables) {
        for (name, value) in others {
            self.put(OsStr::from_bytes(name), OsStr::from_bytes(value));
        }
    }

    pub(in crate::slurm) fn to_list(&self) -> Variables {
        self.iter().map(|(name, value)| (name.as_bytes().into(), value.as_bytes().into())).collect()
    }

    /// For lists of devices: only those at these places in each.
    pub(super) fn narrowed(&self, places: &[u32]) -> Environment {
        let narrow = |(name, list): (&OsString, &OsString)| {
            let list = list.to_string_lossy();
            let devices = Vec::from_iter(list.split(','));
            let kept = places.iter().filter_map(|&place| devices.get(place as usize).copied());
            (name.clone(), Vec::from_iter(kept).join(",").into())
        };
        Environment(self.iter().map(narrow).collect())
    }
}
