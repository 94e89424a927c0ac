/* pi STEPS: the ranks share an integral, and the first prints its value. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int rank, ranks;
    double own = 0, all;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    long steps = argc > 1 ? atol(argv[1]) : 1000;
    for (long step = rank; step < steps; step += ranks) {
        double x = (step + 0.5) / steps;
        own += 4 / (1 + x * x) / steps;
    }
    MPI_Reduce(&own, &all, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("%.6f by %d ranks\n", all, ranks);
    return MPI_Finalize();
}
