# shellcheck shell=bash
# What a task can learn of its node, with bash and the core utilities. Its parent is the worker.
# $1 is a file of the run's, and `say NAME VALUE` tells a fact.
yes_if() { if "${@:2}"; then say "$1" yes; else say "$1" no; fi; }
say setup "${PROBE_SETUP:-did-not-run}"
yes_if shared test -e "$1"
say open_files "$(ulimit -Hn)"
say processes "$(ulimit -u)"

# The worker has one connection.
sockets=$(ls -l /proc/$PPID/fd)
cat /proc/net/tcp /proc/net/tcp6 2>/dev/null | while read -r _ _ peer state _ _ _ _ _ inode _; do
    [[ $state = 01 && $sockets = *"socket:[$inode]"* ]] && say peer "$peer"
done

room() { [ -w "$1" ] && timeout 5 df -Pk "$1" | { read -r _ && read -r _ _ _ free _ && echo "$free"; }; }
say tmpdir "${TMPDIR:-/tmp}"
yes_if tmp test -w "${TMPDIR:-/tmp}"
say tmp_kibibytes "$(room "${TMPDIR:-/tmp}")"
for place in /tmp /var/tmp /local /lscratch; do
    say scratch "$(room "$place") $place"
done

say granted_mebibytes "$PROBE_MEBIBYTES"
say address_space "$(ulimit -Sv)"
say hard_address_space "$(ulimit -Hv)"
# A mock's node is not the machine that it runs on.
if [ -z "$LRM_MOCK_NODE" ]; then
    say mpiexec "$(type -P mpiexec)"
    read -r _ kibibytes _ </proc/meminfo && say machine_kibibytes "$kibibytes"
    while IFS=: read -r _ kinds path; do
        case $kinds in
        '') root=/sys/fs/cgroup file=memory.max ;;
        *memory*) root=/sys/fs/cgroup/memory file=memory.limit_in_bytes ;;
        *) continue ;;
        esac
        while :; do
            [ -r "$root$path/$file" ] && say cgroup_bytes "$(<"$root$path/$file")"
            [ "$path" ] || break
            path=${path%/*}
        done
    done </proc/self/cgroup
fi

cpus() { sed -n 's/^Cpus_allowed_list:\s*//p' "/proc/$1/status" 2>/dev/null; }
online=$(</sys/devices/system/cpu/online)
say task_cpus "$(cpus $$)"
say worker_cpus "$(cpus $PPID)"
# A container has fewer than its machine.
if [ -e /.dockerenv ] || [ "$LRM_MOCK_NODE" ]; then all=$(cpus 1); fi
say node_cpus "${all:-$online}"
say reachable_cpus "$(export -f cpus; taskset -c "$online" bash -c 'cpus $$' 2>/dev/null)"

for name in $(compgen -e); do
    [[ $name =~ (^|_)RANK(ID)?$|COMM_WORLD|^PMIX?_(FD|PORT|NAMESPACE|SERVER)|^SLURM_(STEP|SRUN_COMM)|^PALS_APID|^ALPS_APP_ ]] &&
        say launcher_variable "$name"
done
say ranks "${SLURM_NTASKS:-${NSLOTS:-${PBS_NP:-${LSB_DJOB_NUMPROC:-1}}}}"
grep -lszx "PROBE_STRAY=$PROBE_OWNER" /proc/[0-9]*/environ | while read -r file; do
    say stray "$(tr '\0' ' ' <"${file%/*}/cmdline")"
done
say visible_gpus "${CUDA_VISIBLE_DEVICES:-${ROCR_VISIBLE_DEVICES:-$ZE_AFFINITY_MASK}}"

say account "${SLURM_JOB_ACCOUNT:-$SGE_ACCOUNT}"
say qos "$SLURM_JOB_QOS"
say queue "${SLURM_JOB_PARTITION:-${PBS_QUEUE:-$QUEUE}}"
say project "$(sed -n 's/^acct_project=//p' "$SGE_JOB_SPOOL_DIR/config" 2>/dev/null | grep -vix none)"
