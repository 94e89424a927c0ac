# shellcheck shell=bash
# The command of an MPI task. $1 is `meet`, `stay` or `search`, and $2 a word that is this trial's own.
# shellcheck disable=SC2016 # the ranks expand these
exec 2>&1
on_each_rank() { $COASTER_MPIRUN /bin/bash -c "node=\${LRM_MOCK_NODE:-\$(</proc/sys/kernel/hostname)}; $1" "${@:2}"; }

# Each rank prints its node, its number and the size of its world, which only MPI itself can tell.
meet() {
    while read -r node; do echo "mpi wanted $node"; done <"$COASTER_NODEFILE"
    program=$PWD/world-$1
    trap 'rm -f "$program"' EXIT
    if mpicc -x c -o "$program" - >/dev/null 2>&1 <<'END'; then
#include <mpi.h>
#include <stdio.h>
int main(int argc, char **argv) {
    int rank, size, length;
    char node[MPI_MAX_PROCESSOR_NAME];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Get_processor_name(node, &length);
    MPI_Barrier(MPI_COMM_WORLD);
    printf("mpi rank %s %d %d\n", node, rank, size);
    return MPI_Finalize();
}
END
        $COASTER_MPIRUN "$program"
    else
        on_each_rank 'rank=${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-${PMIX_RANK:-${PALS_RANKID:-$ALPS_APP_PE}}}}
            echo "mpi rank $node ${rank:-${SLURM_PROCID:-0}}"'
    fi
}

case $1 in
meet) meet "$2" ;;
stay) on_each_rank 'for ((i = 0; i < 90; i++)); do sleep 1; done' "stay-$2" ;;
search)
    on_each_rank 'is_left() { grep -qszx "sta[y]-$0" /proc/[0-9]*/cmdline; }
        while is_left && ((SECONDS < 15)); do sleep 0.2; done
        if is_left; then echo "mpi stray $node"; fi' "$2"
    ;;
esac
