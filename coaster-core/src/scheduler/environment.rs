//! Schedulers' environment variables. Those of a job that Coaster itself runs in, and those that
//! silently change what a scheduler's command does, must reach neither the commands nor the pilots.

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

pub fn is_inside_job() -> bool {
    ["SLURM_JOB_ID", "PBS_JOBID", "SGE_TASK_ID", "COBALT_JOBID"]
        .iter()
        .any(|name| std::env::var_os(name).is_some())
}

pub fn is_job_variable(name: &str, is_inside_job: bool) -> bool {
    let is_in = |names: &str| names.split(' ').any(|other| other == name);
    // Outside a job, a name as plain as QUEUE is the user's own.
    (is_inside_job && is_in(JOB_NAMES))
        || (JOB_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && !is_in(CLUSTER_NAMES))
}
