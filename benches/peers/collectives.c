/* Times a collective exactly as src/worker.rs does: through MPI, or with -DNCCL through NCCL's interface.
 * Arguments are the collective, the ranks, the type, the op, `apart`, `in_place` or either with `+shared`, and
 * BYTES:CALLS pairs; rank 0 prints the microseconds per call of each. */
#define _GNU_SOURCE
#include "timing.h"

enum kind { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, REDUCE, ALL_TO_ALL, SEND_RECV };
static const char *const KINDS[] = {"all_reduce", "all_gather", "reduce_scatter", "broadcast",
                                    "reduce",     "all_to_all", "send_recv",      NULL};
enum type { F32, I32, BF16 };
static const char *const TYPES[] = {"f32", "i32", "bf16", NULL};

static int rank, ranks;
static enum kind kind;
static enum type type;
static bool is_max, is_in_place, is_shared;
/* The elements of the larger buffer, and of a rank's block of it. */
static long count, block;
static char *input, *output;

#ifdef NCCL
#include "through_nccl.h"
#else
#include "through_mpi.h"
#endif

static int find(const char *name, const char *const *names) {
    int index = 0;
    while (strcmp(name, names[index])) REQUIRE(names[++index]);
    return index;
}

static long size(void) { return type == BF16 ? 2 : 4; }

static long input_count(int root) { return kind == ALL_GATHER ? block : kind == BROADCAST && rank != root ? 0 : count; }

static long output_count(int root) {
    if (kind == BROADCAST || kind == REDUCE) return (rank == root) == (kind == REDUCE) ? count : 0;
    return kind == REDUCE_SCATTER ? block : count;
}

static void encode(long number, void *element) {
    float real = number;
    int32_t whole = number;
    memcpy(element, type == I32 ? (char *)&whole : (char *)&real + 4 - size(), size());
}

static long expected(long index) {
    int all = is_max ? ranks : ranks * (ranks + 1) / 2;
    switch (kind) {
    case ALL_GATHER: return value(index % block, index / block + 1);
    case REDUCE_SCATTER: return value(rank * block + index, all);
    case BROADCAST: return value(index, 1);
    case ALL_TO_ALL: return value(rank * block + index % block, index / block + 1);
    case SEND_RECV: return value(index, (rank + ranks - 1) % ranks + 1);
    default: return value(index, all);
    }
}

static void check(void) {
    for (long index = 0; index < input_count(0); index++) encode(value(index, rank + 1), input + index * size());
    run(0);
    for (long index = 0; index < output_count(0); index++) {
        char wanted[4];
        encode(expected(index), wanted);
        REQUIRE(!memcmp(output + index * size(), wanted, size()));
    }
}

static double repeat(long calls, bool is_called) {
    slowest(0);
    double start = microseconds();
    for (int call = 0; call < calls; call++) {
        int root = call % ranks;
        rewrite(input, input_count(root) * size(), call);
        if (is_called) run(root);
        look_at(output, output_count(root) * size());
    }
    return slowest((microseconds() - start) / calls);
}

int main(int argc, char **argv) {
    REQUIRE(argc > 5);
    kind = find(argv[1], KINDS), ranks = atoi(argv[2]), type = find(argv[3], TYPES);
    is_max = !strcmp(argv[4], "max"), is_shared = strstr(argv[5], "shared");
    is_in_place = kind == BROADCAST || (kind != SEND_RECV && strstr(argv[5], "in_place"));
    join();
    for (int arg = 6; arg < argc; arg++) {
        long bytes, calls;
        REQUIRE(sscanf(argv[arg], "%ld:%ld", &bytes, &calls) == 2);
        count = bytes / size(), block = count / ranks;
        char *first = input = allocate(bytes), *second = output = is_in_place ? first : allocate(bytes);
        if (is_in_place && kind == ALL_GATHER) input += rank * block * size();
        if (is_in_place && kind == REDUCE_SCATTER && SCATTERS_TO_OWN_BLOCK) output += rank * block * size();

        check();
        repeat(calls / 4 + 1, true);
        double each = repeat(calls, true);
        each -= repeat(calls, false);
        if (rank == 0) printf("microseconds %f\n", each);
        release(first);
        if (!is_in_place) release(second);
    }
    leave();
}
