/* What the C contenders share. src/timing.rs does the same in Rust. */
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define REQUIRE(condition)                                                \
    do {                                                                  \
        if (!(condition)) {                                               \
            fprintf(stderr, "%s: not so: %s\n", __FILE__, #condition);    \
            exit(1);                                                      \
        }                                                                 \
    } while (0)

static inline long value(long index, long factor) { return index % 61 * factor; }

/* Each word is a small positive number as any of the types. */
static __attribute__((noinline)) void rewrite(void *input, long bytes, long call) {
    uint32_t *words = input, word = 0x3c003c00 + call % 64;
    for (long index = 0; index < bytes / 4; index++) words[index] = word;
}

static __attribute__((noinline)) void look_at(const void *output, long bytes) {
    const uint32_t *words = output;
    uint32_t all = 0;
    for (long index = 0; index < bytes / 4; index++) all ^= words[index];
    __asm__ volatile("" : : "r"(all) : "memory");
}

static inline double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

/* Keeps this thread on one of the cores that it may use, if there is one for each rank. */
static inline void pin(int rank, int ranks) {
    cpu_set_t allowed, own;
    REQUIRE(!sched_getaffinity(0, sizeof allowed, &allowed));
    if (CPU_COUNT(&allowed) < ranks) return;
    CPU_ZERO(&own);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && rank-- == 0) CPU_SET(cpu, &own);
    REQUIRE(!sched_setaffinity(0, sizeof own, &own));
}
