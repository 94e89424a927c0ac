//! Schedulers' environment variables. Those of a job that Coaster itself runs in, and those that
//! silently change what a scheduler's command does, must reach neither the commands nor the pilots.

use crate::site::SchedulerKind;

const JOB_PREFIXES: [&str; 13] = [
    "SLURM_", "SLURMD_", "SBATCH_", "SQUEUE_", "SCANCEL_", "SINFO_", "SRUN_", "SALLOC_", "PBS_",
    "SGE_", "COBALT_", "PMI_", "PMIX_",
];

const JOB_NAMES: &str = "JOB_ID JOB_NAME JOB_SCRIPT NSLOTS NHOSTS NQUEUES NCPUS PE PE_HOSTFILE QUEUE \
    REQNAME REQUEST RESTARTED ENVIRONMENT TMPDIR HOSTNAME CUDA_VISIBLE_DEVICES";

/// These say where the scheduler is.
const CLUSTER_NAMES: &str = "SLURM_CONF SLURM_CONF_SERVER SLURM_JWT PBS_CONF_FILE PBS_DEFAULT \
    PBS_SERVER PBS_EXEC PBS_HOME SGE_ROOT SGE_CELL SGE_QMASTER_PORT SGE_EXECD_PORT SGE_ARCH \
    SGE_CLUSTER_NAME";

/// The scheduler of the job that this process runs in.
pub(crate) fn current_job() -> Option<SchedulerKind> {
    let signs = [
        ("SLURM_JOB_ID", SchedulerKind::Slurm),
        ("PBS_NP", SchedulerKind::Torque),
        ("PBS_JOBID", SchedulerKind::PbsPro),
        ("SGE_TASK_ID", SchedulerKind::Sge),
        ("COBALT_JOBID", SchedulerKind::Custom),
        ("LSB_JOBID", SchedulerKind::Custom),
    ];
    signs.into_iter().find(|(name, _)| std::env::var_os(name).is_some()).map(|(_, kind)| kind)
}

pub(crate) fn is_job_variable(name: &str, is_inside_job: bool) -> bool {
    let is_in = |names: &str| names.split(' ').any(|other| other == name);
    // Outside a job, a name as plain as QUEUE is the user's own.
    (is_inside_job && is_in(JOB_NAMES))
        || (JOB_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && !is_in(CLUSTER_NAMES))
}
