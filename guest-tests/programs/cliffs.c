// Kinds of code that an emulator is apt to run far more slowly than the rest.
// Usage: cliffs KIND ROUNDS. Each kind prints a digest.

#define _GNU_SOURCE
#include <fenv.h>
#include <linux/hw_breakpoint.h>
#include <linux/perf_event.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <xmmintrin.h>

enum { COUNT = 1024 };

static double xs[COUNT], ys[COUNT];

// Evaluates a polynomial at each point, and keeps a sum and a maximum.
#define POLYNOMIALS(name, real)                                                        \
    static double name(long rounds)                                                    \
    {                                                                                  \
        real sum = 0, most = 0;                                                        \
        while (rounds-- > 0)                                                           \
            for (int i = 0; i < COUNT; i++) {                                          \
                real x = xs[i], y = ((x * 0.25 - 1.5) * x + 3) * x / (1 + x * x);      \
                sum += y - ys[i];                                                      \
                if (y > most)                                                          \
                    most = y;                                                          \
                ys[i] = y * 0.5;                                                       \
            }                                                                          \
        return sum + most;                                                             \
    }

POLYNOMIALS(x87, long double)
POLYNOMIALS(sse, double)

static double unmasked(long rounds)
{
    feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
    return sse(rounds);
}

// Vendors' estimates differ, so two of Newton's steps follow, and the digest is rounded.
static double rsqrt(long rounds)
{
    static _Alignas(16) float values[COUNT], roots[COUNT] = {0};
    for (int i = 0; i < COUNT; i++)
        values[i] = 1 + xs[i];
    while (rounds-- > 0)
        for (int i = 0; i < COUNT; i += 4) {
            __m128 x = _mm_load_ps(&values[i]), root = _mm_rsqrt_ps(x);
            for (int step = 0; step < 2; step++)
                root *= 1.5f - 0.5f * x * root * root;
            _mm_store_ps(&roots[i], root);
            __asm__ volatile("" : : "r"(roots) : "memory");
        }
    return (int)(100 * roots[COUNT - 1]);
}

// Sorts by insertion, and fills a hash table.
static double integers(long rounds)
{
    static uint32_t keys[64], table[1 << 14] = {0};
    uint32_t random = 1, digest = 0;
    while (rounds-- > 0) {
        for (int i = 0; i < 64; i++) {
            random = random * 1664525 + 1013904223;
            int at = i;
            for (; at > 0 && keys[at - 1] > random; at--)
                keys[at] = keys[at - 1];
            keys[at] = random;
        }
        for (int i = 0; i < 64; i++)
            digest += table[keys[i] >> 18] += keys[i] % 1009;
    }
    return digest;
}

static void arm(int type, uintptr_t address, size_t length)
{
    struct perf_event_attr attr = {
        .type = PERF_TYPE_BREAKPOINT,
        .size = sizeof attr,
        .bp_type = type,
        .bp_addr = address,
        .bp_len = length,
        .exclude_kernel = 1,
    };
    if (syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0) < 0) {
        perror("perf_event_open");
        exit(1);
    }
}

// Neither breakpoint is ever hit. The watched word shares its page with the stack.
static double armed(long rounds)
{
    volatile long watched = 0;
    arm(HW_BREAKPOINT_RW, (uintptr_t)&watched, sizeof watched);
    arm(HW_BREAKPOINT_X, (uintptr_t)x87, sizeof(long));
    return integers(rounds) + (rounds < 0 ? watched : 0);
}

#ifdef __x86_64__
// 8 MiB of code in pieces of 32 bytes, each with a load, a store and a branch.
static double large(long rounds)
{
    static uint64_t cells[2];
    uint64_t a = 1, b = 2;
    while (rounds-- > 0)
        __asm__ volatile(".rept 1 << 18\n"
                         "add (%2), %0; lea 7(%0, %1, 2), %1; rol $5, %0; xor %1, %0\n"
                         "test %2, %2; jz 1f; mov %0, 8(%2)\n"
                         "1: imul $9, %1, %1; inc %0\n"
                         ".endr"
                         : "+a"(a), "+d"(b)
                         : "c"(cells)
                         : "memory", "cc");
    return (uint32_t)(a ^ b);
}
#endif

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        double (*run)(long rounds);
    } kinds[] = {
        {"x87", x87},           {"unmasked", unmasked}, {"rsqrt", rsqrt},
        {"integers", integers}, {"armed", armed},
#ifdef __x86_64__
        {"large", large},
#endif
    };
    for (int i = 0; i < COUNT; i++)
        xs[i] = i / 100.0;
    for (size_t i = 0; argc == 3 && i < sizeof kinds / sizeof *kinds; i++)
        if (strcmp(argv[1], kinds[i].name) == 0)
            return printf("%a\n", kinds[i].run(atol(argv[2]))) < 0;
    return 2;
}
