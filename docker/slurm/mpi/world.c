/* world RANKS [SECONDS]: fails unless it is one of RANKS processes that can all reach each other.
 * Each then sleeps for SECONDS, and the first prints every rank's node. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size, length;
    char node[MPI_MAX_PROCESSOR_NAME] = "";

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc < 2 || size != atoi(argv[1])) {
        fprintf(stderr, "the world has %d ranks, not %s\n", size, argc < 2 ? "?" : argv[1]);
        MPI_Abort(MPI_COMM_WORLD, 3);
    }

    char (*nodes)[sizeof node] = calloc(size, sizeof node);
    MPI_Get_processor_name(node, &length);
    MPI_Allgather(node, sizeof node, MPI_CHAR, nodes, sizeof node, MPI_CHAR, MPI_COMM_WORLD);
    if (argc > 2) sleep(atoi(argv[2]));
    for (int other = 0; rank == 0 && other < size; other++) {
        printf("%s%c", nodes[other], other + 1 < size ? ' ' : '\n');
    }
    return MPI_Finalize();
}
