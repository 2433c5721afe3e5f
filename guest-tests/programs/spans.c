/* Measures spans of code that come late in a long run, where the timing model is thinned.
 * Each line is a name, and the user-mode cycles or events of that span. */
#include <x86intrin.h>

#include "perf_api.h"

enum { LONG = 100000000, SHORT = 2000, LINE = 64, LARGE = 64 << 20, FRESH = 4 << 20 };

static char bytes[LARGE] __attribute__((aligned(PAGE)));

/* Each lap waits for one multiplication. */
static void multiply(uint64_t laps)
{
    uint64_t product = 1;
    __asm__ volatile("1: imul %1, %1\n dec %0\n jnz 1b" : "+r"(laps), "+r"(product) : : "cc");
}

static void touch(const volatile char *start, size_t size)
{
    for (size_t at = 0; at < size; at += LINE)
        (void)start[at];
}

static uint64_t value(int fd)
{
    uint64_t count;
    require(read(fd, &count, sizeof count) == sizeof count, "read");
    return count;
}

static void fill(void)
{
    void *to = bytes;
    size_t left = LARGE;
    __asm__ volatile("rep stosb" : "+D"(to), "+c"(left) : "a"(1) : "memory");
}

int main(void)
{
    struct perf_event_attr attr = user_event(PERF_COUNT_HW_CPU_CYCLES);
    attr.disabled = 0;
    int cycles = open_event(&attr, -1);
    attr.config = PERF_COUNT_HW_CACHE_MISSES;
    int misses = open_event(&attr, -1);
    fill();

    uint64_t start = value(cycles);
    multiply(LONG);
    uint64_t middle = value(cycles);
    multiply(SHORT);
    uint64_t end = value(cycles);
    printf("long %lu\nread %lu\n", middle - start, end - middle);

    multiply(LONG);
    start = __rdtsc();
    multiply(SHORT);
    printf("rdtsc %llu\n", __rdtsc() - start);

    start = value(cycles);
    multiply(LONG / 10);
    fill();
    printf("string %lu\n", value(cycles) - start);

    /* Each pair of lines misses once. Most are first touched while the model looks away. */
    start = value(misses);
    for (int round = 0; round < 100; round++)
        touch(bytes, FRESH);
    printf("misses %lu\n", value(misses) - start);
}
