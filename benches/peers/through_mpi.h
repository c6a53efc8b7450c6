/* The calls of collectives.c, in MPI. Its errors are fatal by default. */
#include <mpi.h>

enum { SCATTERS_TO_OWN_BLOCK = false };

static void join(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    pin(rank, ranks);
    /* MPI has no bf16, so f32 of as many bytes stands in for it. */
    if (type == BF16) type = F32;
}

static void *allocate(long bytes) {
    void *start = malloc(bytes);
    REQUIRE(start);
    return start;
}

static void release(void *start) { free(start); }

static void run(int root) {
    MPI_Comm all = MPI_COMM_WORLD;
    MPI_Datatype each = type == I32 ? MPI_INT : MPI_FLOAT;
    MPI_Op op = is_max ? MPI_MAX : MPI_SUM;
    const void *given = is_in_place ? MPI_IN_PLACE : input;
    switch (kind) {
    case ALL_GATHER: MPI_Allgather(given, block, each, output, block, each, all); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(given, output, block, each, op, all); break;
    case BROADCAST: MPI_Bcast(output, count, each, root, all); break;
    case REDUCE: MPI_Reduce(rank == root ? given : input, rank == root ? output : NULL, count, each, op, root, all); break;
    case ALL_TO_ALL: MPI_Alltoall(given, block, each, output, block, each, all); break;
    case SEND_RECV:
        MPI_Sendrecv(input, count, each, (rank + 1) % ranks, 0, output, count, each, (rank + ranks - 1) % ranks, 0, all,
                     MPI_STATUS_IGNORE);
        break;
    default: MPI_Allreduce(given, output, count, each, op, all);
    }
}

static double slowest(double time) {
    MPI_Allreduce(MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return time;
}

static void leave(void) { MPI_Finalize(); }
