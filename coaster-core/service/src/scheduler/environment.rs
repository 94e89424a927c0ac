//! Schedulers' environment variables. Those of a job that Coaster itself runs in, and those that
//! silently change what a scheduler's command does, must reach neither the commands nor the pilots.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use coaster_engine::site::SchedulerKind;
use coaster_protocol::Variables;
use coaster_protocol::variables::{DEVICES, Names};

const SCHEDULERS_NAMES: Names = Names(
    "SLURM_* SLURMD_* SBATCH_* SQUEUE_* SCANCEL_* SINFO_* SCONTROL_* SRUN_* SALLOC_* PBS_* SGE_* \
     COBALT_* PMI_* PMIX_*",
);

/// Outside a job, a name as plain as QUEUE is the user's own.
const JOB_NAMES: Names = Names(
    "JOB_ID JOB_NAME JOB_SCRIPT NSLOTS NHOSTS NQUEUES NCPUS PE PE_HOSTFILE QUEUE REQNAME REQUEST \
     RESTARTED ENVIRONMENT TMPDIR HOSTNAME",
);

/// These say where the scheduler is.
const CLUSTER_NAMES: Names = Names(
    "SLURM_CONF SLURM_CONF_SERVER SLURM_JWT PBS_CONF_FILE PBS_DEFAULT PBS_SERVER PBS_EXEC PBS_HOME \
     SGE_ROOT SGE_CELL SGE_QMASTER_PORT SGE_EXECD_PORT SGE_ARCH SGE_CLUSTER_NAME",
);

/// The scheduler of the job that this process runs in.
pub fn current_job() -> Option<SchedulerKind> {
    let signs = [
        ("SLURM_JOB_ID", SchedulerKind::Slurm),
        ("PBS_NP", SchedulerKind::Torque),
        ("PBS_JOBID", SchedulerKind::PbsPro),
        ("SGE_TASK_ID", SchedulerKind::Sge),
        ("SGE_JOB_SPOOL_DIR", SchedulerKind::Sge),
        ("COBALT_JOBID", SchedulerKind::Custom),
        ("LSB_JOBID", SchedulerKind::Custom),
    ];
    signs.into_iter().find(|(name, _)| std::env::var_os(name).is_some()).map(|(_, kind)| kind)
}

/// The variables that Coaster was started with, by whose they are.
#[derive(Clone)]
pub struct Surroundings {
    variables: Vec<(OsString, OsString)>,
    pub(super) is_inside_job: bool,
}

impl Surroundings {
    pub fn now() -> Surroundings {
        let mut variables: Vec<_> = std::env::vars_os().collect();
        // PBS Pro sets this to the job's cores, which is no choice of the user's.
        if let Some(cores) = std::env::var_os("PBS_JOBID").and(std::env::var_os("NCPUS")) {
            variables.retain(|(name, value)| name != "OMP_NUM_THREADS" || *value != cores);
        }
        Surroundings { variables, is_inside_job: current_job().is_some() }
    }

    /// Those that a run started with. They hold none of a job's.
    pub fn stored(variables: &Variables) -> Surroundings {
        let text = |bytes: &[u8]| OsStr::from_bytes(bytes).to_owned();
        let variables = variables.iter().map(|(name, value)| (text(name), text(value))).collect();
        Surroundings { variables, is_inside_job: false }
    }

    pub fn all(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.variables.iter().map(|(name, value)| (name, value))
    }

    /// All but those of the job that Coaster runs in.
    pub fn users(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.all().filter(|(name, _)| {
            let is_the_jobs = is_schedulers(name) || JOB_NAMES.has(name.as_bytes());
            !(self.is_inside_job && (is_the_jobs || DEVICES.has(name.as_bytes())))
        })
    }

    /// For a scheduler's commands, and so for the pilots that inherit from them. A list of devices
    /// would pass for the job's grant.
    pub fn for_scheduler(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.users().filter(|(name, _)| !is_schedulers(name) && !DEVICES.has(name.as_bytes()))
    }
}

fn is_schedulers(name: &OsStr) -> bool {
    SCHEDULERS_NAMES.has(name.as_bytes()) && !CLUSTER_NAMES.has(name.as_bytes())
}
