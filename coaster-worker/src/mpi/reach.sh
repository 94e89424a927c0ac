# shellcheck shell=bash
# What an MPI launcher takes for rsh, and a step of `coaster slurm` too: runs a line of shell on another node of the pilot.
# shellcheck disable=SC2154 # `coaster_world` comes before this text, and sets reach, gpus and array_task

coaster_world
while [[ $1 == -* ]]; do shift; done
host=$1
shift
# The launcher's daemon needs its libraries there too.
printf -v line 'export PATH=%q LD_LIBRARY_PATH=%q; %s' "$PATH" "${LD_LIBRARY_PATH-}" "$*"
case $reach in
srun)
    # A step that counted its CPUs or memory could wait for those of the pilot's other steps.
    unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU
    # Slurm names each node's own.
    ((gpus == 0)) || unset CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL
    SLURM_MEM_PER_NODE=0 exec srun --overlap --nodes=1 --ntasks=1 --nodelist="$host" \
        --cpu-bind=none --mpi=none --export=ALL /bin/bash -c "$line"
    ;;
qrsh) SGE_TASK_ID=$array_task exec qrsh -inherit -nostdin -noshell "$host" /bin/bash -c "$line" ;;
pbs)
    type -P pbs_tmrsh >/dev/null && exec pbs_tmrsh "$host" /bin/bash -c "$line"
    type -P pbsdsh >/dev/null && exec pbsdsh -h "$host" /bin/bash -c "$line"
    ;;
esac
exec ssh -n -o BatchMode=yes -o ConnectTimeout=20 "$host" "$(printf '/bin/bash -c %q' "$line")"
