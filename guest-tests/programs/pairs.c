// Pairs of functions that do like work at very different speeds on a real processor.
// Prints "name  nanoseconds of the slow one  nanoseconds of the fast one", by the monotonic clock.
// With the argument "mix" it runs four of them, as a program to profile. With "chasing",
// "guessing" or "dividing" it runs that one for a while.
//
//     cc -O1 -fno-if-conversion -o pairs pairs.c
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define WORK __attribute__((noinline)) static void
#define OPAQUE(x) __asm__ volatile("" : "+r"(x))
enum { SIDE = 2048, BYTES = 1 << 16, LINKS = 1 << 23, ROUNDS = 4000000 };

static volatile int grid[SIDE][SIDE];
static volatile uint64_t sink;
static uint8_t shuffled[BYTES], sorted[BYTES], page[1 << 14];
static uint32_t scattered[LINKS], in_order[LINKS];
static double terms[1024];

static uint64_t draw(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state >> 33;
}

WORK by_columns(void) { for (int i = 0; i < SIDE; i++) for (int j = 0; j < SIDE; j++) grid[j][i]++; }
WORK by_rows(void) { for (int i = 0; i < SIDE; i++) for (int j = 0; j < SIDE; j++) grid[i][j]++; }

static inline __attribute__((always_inline)) void sum_large(const uint8_t *bytes) {
    uint64_t sum = 0;
    for (int round = 0; round < 60; round++)
        for (int i = 0; i < BYTES; i++)
            if (bytes[i] > 127) { sum += bytes[i]; OPAQUE(sum); }
    sink = sum;
}
WORK guessing(void) { sum_large(shuffled); }
WORK predictable(void) { sum_large(sorted); }
WORK branchless(void) {
    uint64_t sum = 0;
    for (int round = 0; round < 60; round++)
        for (int i = 0; i < BYTES; i++) sum += shuffled[i] & -(uint64_t)(shuffled[i] >> 7);
    sink = sum;
}

WORK dividing(void) {
    uint64_t x = 1, seven = 7;
    OPAQUE(seven);
    for (int i = 0; i < ROUNDS; i++) x = (x + 1000003) / seven;
    sink = x;
}
WORK multiplying(void) {
    uint64_t x = 1;
    for (int i = 0; i < ROUNDS; i++) x = (x + 1000003) * 613566757 >> 32;
    sink = x;
}

WORK one_sum(void) {
    double a = 0;
    for (int round = 0; round < 8000; round++)
        for (int i = 0; i < 1024; i += 4) a += terms[i], a += terms[i + 1], a += terms[i + 2], a += terms[i + 3];
    sink = a;
}
WORK four_sums(void) {
    double a = 0, b = 0, c = 0, d = 0;
    for (int round = 0; round < 8000; round++)
        for (int i = 0; i < 1024; i += 4) a += terms[i], b += terms[i + 1], c += terms[i + 2], d += terms[i + 3];
    sink = a + b + c + d;
}

static inline __attribute__((always_inline)) void fill(size_t size) {
    for (int i = 0; i < 50000; i++) {
        void *to = page;
        size_t left = size;
        __asm__ volatile("rep stosb" : "+D"(to), "+c"(left) : "a"(i) : "memory");
    }
}
WORK long_fill(void) { fill(sizeof page); }
WORK short_fill(void) { fill(512); }

static inline __attribute__((always_inline)) void follow(const uint32_t *links) {
    uint32_t at = 0;
    for (int i = 0; i < 1000000; i++) at = links[at];
    sink = at;
}
WORK chasing(void) { follow(scattered); }
WORK streaming(void) { follow(in_order); }
WORK gathering(void) { // As many scattered loads as chasing, but none waits for another.
    uint64_t sum = 0;
    for (int i = 0; i < 1000000; i++) sum += in_order[scattered[i]];
    sink = sum;
}

static long nanoseconds(void (*work)(void)) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    work();
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (end.tv_sec - start.tv_sec) * 1000000000 + end.tv_nsec - start.tv_nsec;
}

static void compare(const char *name, void (*slow)(void), void (*fast)(void)) {
    long first = nanoseconds(slow);
    printf("%s %ld %ld\n", name, first, nanoseconds(fast));
}

__attribute__((noinline)) static void prepare(void) {
    for (int i = 0; i < BYTES; i++) shuffled[i] = draw(), sorted[i] = i >> 8;
    for (int i = 0; i < 1024; i++) terms[i] = i;
    for (uint32_t i = 0; i < LINKS; i++) // A congruential step of full period: one cycle through all.
        in_order[i] = (i + 1) % LINKS, scattered[i] = (i * 1664525 + 1013904223) % LINKS;
    memset((void *)grid, 1, sizeof grid);
}

int main(int count, char **words) {
    if (count > 1 && !strcmp(words[1], "dividing")) return dividing(), 0;
    prepare();
    if (count > 1 && !strcmp(words[1], "mix")) {
        for (int i = 0; i < 3; i++) chasing(), guessing(), four_sums(), four_sums(), four_sums(), long_fill();
        return 0;
    }
    if (count > 1) {
        for (int i = 0; i < (strcmp(words[1], "chasing") ? 6 : 1); i++)
            (strcmp(words[1], "chasing") ? guessing : chasing)();
        return 0;
    }
    compare("columns/rows", by_columns, by_rows);
    compare("shuffled/sorted", guessing, predictable);
    compare("branch/mask", guessing, branchless);
    compare("divide/multiply", dividing, multiplying);
    compare("one-sum/four", one_sum, four_sums);
    compare("long-rep/short", long_fill, short_fill);
    compare("chase/stream", chasing, streaming);
    compare("chase/gather", chasing, gathering);
}
