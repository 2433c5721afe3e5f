// Profiles instructions and conditional branches at once with PAPI's overflow handler, over LAPS
// laps of four instructions and one conditional branch.
//
// Prints, for each event, its count and how many of its overflows fell in the loop.

#include <papi.h>
#include <stdio.h>
#include <stdlib.h>

extern const char lap_start[], lap_end[];

static int overflows[2];

static void check(int result, const char *call)
{
    if (result < 0) {
        fprintf(stderr, "%s: %s\n", call, PAPI_strerror(result));
        exit(1);
    }
}

#define CHECK(call) check(call, #call)

static void on_overflow(int set, void *address, long long vector, void *context)
{
    int indices[2], count = 2;
    (void)context;
    CHECK(PAPI_get_overflow_event_index(set, vector, indices, &count));
    for (int i = 0; i < count; i++)
        overflows[indices[i]] += (const char *)address >= lap_start && (const char *)address <= lap_end;
}

int main(void)
{
    int set = PAPI_NULL;
    long long counts[2];
    long laps = LAPS;
    CHECK(PAPI_library_init(PAPI_VER_CURRENT));
    CHECK(PAPI_create_eventset(&set));
    CHECK(PAPI_add_event(set, PAPI_TOT_INS));
    CHECK(PAPI_add_event(set, PAPI_BR_CN));
    CHECK(PAPI_overflow(set, PAPI_TOT_INS, INSTRUCTION_PERIOD, 0, on_overflow));
    CHECK(PAPI_overflow(set, PAPI_BR_CN, BRANCH_PERIOD, 0, on_overflow));
    CHECK(PAPI_start(set));
    __asm__ volatile("lap_start: nop; nop; dec %0; jnz lap_start; lap_end:" : "+r"(laps));
    CHECK(PAPI_stop(set, counts));
    printf("instructions %lld %d\n", counts[0], overflows[0]);
    printf("branches %lld %d\n", counts[1], overflows[1]);
}
