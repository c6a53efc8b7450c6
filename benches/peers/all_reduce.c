/* Times MPI's f32 all-reduce exactly as src/worker.rs times ours.
 * Arguments are BYTES:CALLS pairs; rank 0 prints the microseconds per call of each. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static void all_reduce(const float *input, float *output, long count, long calls) {
    for (long call = 0; call < calls; call++)
        MPI_Allreduce(input, output, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int arg = 1; arg < argc; arg++) {
        long bytes, calls;
        if (sscanf(argv[arg], "%ld:%ld", &bytes, &calls) != 2) MPI_Abort(MPI_COMM_WORLD, 2);
        long count = bytes / 4;
        float *input = malloc(bytes), *output = malloc(bytes);
        if (!input || !output) MPI_Abort(MPI_COMM_WORLD, 3);
        for (long i = 0; i < count; i++) {
            input[i] = (float)(i % 1021 * (rank + 1));
            output[i] = -1;
        }

        all_reduce(input, output, count, calls / 4 + 1);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        all_reduce(input, output, count, calls);
        double own = (MPI_Wtime() - start) * 1e6 / calls, slowest;
        MPI_Allreduce(&own, &slowest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);

        for (long i = 0; i < count; i++)
            if (output[i] != (float)(i % 1021 * (ranks * (ranks + 1) / 2))) MPI_Abort(MPI_COMM_WORLD, 4);
        if (rank == 0) printf("microseconds %f\n", slowest);
        free(input);
        free(output);
    }
    return MPI_Finalize();
}
