// Prints PAPI_DP_OPS over LAPS laps of two scalar additions or multiplications, and then over as
// many laps of one packed addition of two doubles.

#include <papi.h>
#include <stdio.h>
#include <stdlib.h>

static void check(int result, const char *call)
{
    if (result < 0) {
        fprintf(stderr, "%s: %s\n", call, PAPI_strerror(result));
        exit(1);
    }
}

#define CHECK(call) check(call, #call)

#define MEASURE(name, lap)                                                       \
    do {                                                                         \
        long laps = LAPS;                                                        \
        long long count;                                                         \
        CHECK(PAPI_start(set));                                                  \
        __asm__ volatile("1: " lap "; dec %0; jnz 1b" : "+r"(laps) : : "xmm0");  \
        CHECK(PAPI_stop(set, &count));                                           \
        printf(name " %lld\n", count);                                           \
    } while (0)

int main(void)
{
    int set = PAPI_NULL;
    CHECK(PAPI_library_init(PAPI_VER_CURRENT));
    CHECK(PAPI_create_eventset(&set));
    CHECK(PAPI_add_event(set, PAPI_DP_OPS));
    MEASURE("scalar", "addsd %%xmm1, %%xmm0; mulsd %%xmm1, %%xmm0");
    MEASURE("packed", "addpd %%xmm1, %%xmm0");
}
