/* The least that an all-reduce of two threads can do: each reads its half of both inputs, and writes it to both
 * outputs. With -DSTREAMING its stores pass the cache. It takes the arguments of collectives.c. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>

#include "timing.h"

#if defined(STREAMING) && defined(__SSE__)
#include <xmmintrin.h>
/* The vectors that go to one output before the other's turn, so that lines fill at once. */
enum { RUN = 16 };
#endif

static struct { _Alignas(128) atomic_long meetings; float *input, *output; } ranks[2];
static char **points;

static void meet(long rank) {
    long own = ++ranks[rank].meetings;
    while (ranks[1 - rank].meetings < own) {}
}

static void sum(const float *restrict a, const float *restrict b, float *restrict c, float *restrict d, long at, long end) {
#if defined(STREAMING) && defined(__SSE__)
    for (; at % 4 == 0 && at + 4 * RUN <= end; at += 4 * RUN) {
        __m128 totals[RUN];
        for (int part = 0; part < RUN; part++)
            totals[part] = _mm_add_ps(_mm_load_ps(a + at + 4 * part), _mm_load_ps(b + at + 4 * part));
        for (int part = 0; part < RUN; part++) _mm_stream_ps(c + at + 4 * part, totals[part]);
        for (int part = 0; part < RUN; part++) _mm_stream_ps(d + at + 4 * part, totals[part]);
    }
    _mm_sfence();
#endif
    for (; at < end; at++) c[at] = d[at] = a[at] + b[at];
}

static double repeat(long rank, long count, long calls, bool is_called) {
    float *input = ranks[rank].input, *output = ranks[rank].output;
    long half = count / 32 * 16;
    meet(rank);
    double start = microseconds();
    for (long call = 0; call < calls; call++) {
        rewrite(input, 4 * count, call);
        if (is_called) {
            meet(rank);
            sum(input, ranks[1 - rank].input, output, ranks[1 - rank].output, rank * half, rank ? count : half);
            meet(rank);
        }
        look_at(output, 4 * count);
    }
    meet(rank);
    return (microseconds() - start) / calls;
}

static void *run(void *place) {
    long rank = (long)place, bytes, calls;
    pin(rank, 2);
    for (char **point = points; *point; point++) {
        REQUIRE(sscanf(*point, "%ld:%ld", &bytes, &calls) == 2);
        long count = bytes / 4, room = (bytes / 4096 + 1) * 4096;
        float *input = ranks[rank].input = aligned_alloc(4096, room), *output = ranks[rank].output = aligned_alloc(4096, room);
        REQUIRE(input && output);
        repeat(rank, count, calls / 4 + 1, true);
        double each = repeat(rank, count, calls, true);
        for (long index = 0; index < count; index++) REQUIRE(output[index] == 2 * input[index]);
        each -= repeat(rank, count, calls, false);
        if (rank == 0) printf("microseconds %f\n", each);
        free(input);
        free(output);
    }
    return NULL;
}

int main(int argc, char **argv) {
    REQUIRE(argc > 5);
    const char *const only[] = {"all_reduce", "2", "f32", "sum", "apart"};
    for (int arg = 0; arg < 5; arg++) REQUIRE(!strcmp(argv[1 + arg], only[arg]));
    points = argv + 6;
    pthread_t other;
    REQUIRE(!pthread_create(&other, NULL, run, (void *)1));
    run(0);
    return pthread_join(other, NULL);
}
