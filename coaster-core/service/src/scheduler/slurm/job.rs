//! Shell text for the inside of a Slurm job.

use crate::scheduler::common::NodeVariables;
use crate::scheduler::common::launchers::{Launcher, NODE, Shape, Start};

pub(super) const READ_END: &str = r#"end=${SLURM_JOB_END_TIME:-0}
((end)) || left "$(timeout 20 squeue -h -j "$SLURM_JOB_ID" -o %L 2>/dev/null | tail -n 1)" "$now""#;

/// The counts are written like `8(x2),3`.
pub(super) const READ_GRANT: &str = r#"for run in ${SLURM_JOB_CPUS_PER_NODE//,/ }; do
    IFS='(x)' read -r count _ times _ <<<"$run"
    for ((i = 0; i < ${times:-1}; i++)); do counts+=("$count"); done
done
for host in $(scontrol show hostnames); do grant "$host" "${counts[${#hosts[@]}]}"; done"#;

pub(super) const ON_A_NODE: NodeVariables = NodeVariables {
    name: "$SLURMD_NODENAME",
    cores: "$SLURM_CPUS_ON_NODE",
    mebibytes: "${SLURM_MEM_PER_NODE:-$((SLURM_MEM_PER_CPU * SLURM_CPUS_ON_NODE))}",
};

/// It has no owner, since Slurm also runs behind other schedulers' commands.
pub(super) const SRUN: Launcher =
    Launcher { name: "srun", owner: None, start: Start::Everywhere(srun) };

/// With less than this, srun starts a copy for each core, pins the worker to one, makes its tasks
/// one MPI world, leaves their own steps no room, or ends all workers when one node dies.
fn srun(_: Option<Shape>) -> String {
    format!(
        r#"unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_GPUS_PER_TASK SLURM_EXACT \
    SLURM_HINT SLURM_EXPORT_ENV SRUN_EXPORT_ENV ${{!SLURM_NTASKS_PER_*}} ${{!SLURM_CPU_BIND*}}
SLURM_OVERLAP=1 srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
    --cpu-bind=none --mpi=none --kill-on-bad-exit=0 --no-kill --wait=0 {NODE}"#
    )
}
