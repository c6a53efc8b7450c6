/* The calls of collectives.c, through NCCL's interface on host memory. Rank 0 starts the others. */
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#define OK(call) REQUIRE((call) == ncclSuccess)

enum { SCATTERS_TO_OWN_BLOCK = true };
static ncclComm_t comm;

static void join(void) {
    int ids[2];
    ncclUniqueId id;
    REQUIRE(!pipe(ids));
    for (int child = 1; child < ranks && rank == 0; child++)
        if (fork() == 0) rank = child;
    pin(rank, ranks);
    if (rank == 0) {
        OK(ncclGetUniqueId(&id));
        for (int child = 1; child < ranks; child++) REQUIRE(write(ids[1], &id, sizeof id) == sizeof id);
    } else {
        close(ids[1]);
        REQUIRE(read(ids[0], &id, sizeof id) == sizeof id);
    }
    OK(ncclCommInitRank(&comm, ranks, id, rank));
}

static void *allocate(long bytes) {
    void *start = NULL;
    if (is_shared) OK(ncclMemAlloc(&start, bytes));
    else REQUIRE(start = malloc(bytes));
    return start;
}

static void release(void *start) {
    if (is_shared) OK(ncclMemFree(start));
    else free(start);
}

static void run(int root) {
    ncclDataType_t each = type == I32 ? ncclInt32 : type == BF16 ? ncclBfloat16 : ncclFloat;
    ncclRedOp_t op = is_max ? ncclMax : ncclSum;
    switch (kind) {
    case ALL_GATHER: OK(ncclAllGather(input, output, block, each, comm, 0)); break;
    case REDUCE_SCATTER: OK(ncclReduceScatter(input, output, block, each, op, comm, 0)); break;
    case BROADCAST: OK(ncclBcast(output, count, each, root, comm, 0)); break;
    case REDUCE: OK(ncclReduce(input, output, count, each, op, root, comm, 0)); break;
    case ALL_TO_ALL: OK(ncclAlltoAll(input, output, block, each, comm, 0)); break;
    case SEND_RECV:
        OK(ncclGroupStart());
        OK(ncclSend(input, count, each, (rank + 1) % ranks, comm, 0));
        OK(ncclRecv(output, count, each, (rank + ranks - 1) % ranks, comm, 0));
        OK(ncclGroupEnd());
        break;
    default: OK(ncclAllReduce(input, output, count, each, op, comm, 0));
    }
}

static double slowest(double time) {
    OK(ncclAllReduce(&time, &time, 1, ncclDouble, ncclMax, comm, 0));
    return time;
}

static void leave(void) {
    OK(ncclCommDestroy(comm));
    for (int status; wait(&status) > 0;) REQUIRE(status == 0);
}
