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

/* Where ranks take turns, half of these loops' time stays in a call's. So they take 64 bytes a turn, as Rust's do, which
 * leaves them bound by the caches and not by where their code lies. */
typedef uint32_t four_words __attribute__((vector_size(16), aligned(4), may_alias));

/* Each word is a small positive number as any of the types. */
static __attribute__((noinline)) void rewrite(void *input, long bytes, long call) {
    uint32_t *words = input, word = 0x3c003c00 + call % 64;
    long index = 0;
    for (; index + 16 <= bytes / 4; index += 16)
        for (int part = 0; part < 4; part++) ((four_words *)(words + index))[part] = (four_words){word, word, word, word};
    for (; index < bytes / 4; index++) words[index] = word;
}

static __attribute__((noinline)) void look_at(const void *output, long bytes) {
    const uint32_t *words = output;
    four_words parts[4] = {0};
    long index = 0;
    for (; index + 16 <= bytes / 4; index += 16)
        for (int part = 0; part < 4; part++) parts[part] ^= ((const four_words *)(words + index))[part];
    four_words lanes = parts[0] ^ parts[1] ^ parts[2] ^ parts[3];
    uint32_t all = lanes[0] ^ lanes[1] ^ lanes[2] ^ lanes[3];
    for (; index < bytes / 4; index++) all ^= words[index];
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
