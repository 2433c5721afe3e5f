// Two threads on two CPUs, each of which counts in a word of its own. The words share a cache line,
// unless it is built with -DPADDED. Prints the line's address.

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>

#ifdef PADDED
enum { WORDS = 8 };
#else
enum { WORDS = 1 };
#endif

static _Alignas(64) volatile long counts[2][WORDS];
static pthread_barrier_t start;

static void *count(void *argument)
{
    long cpu = (long)argument;
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(cpu, &only);
    sched_setaffinity(0, sizeof only, &only);
    pthread_barrier_wait(&start);
    for (long i = 0; i < 2000000; i++)
        counts[cpu][0]++;
    return NULL;
}

int main(void)
{
    pthread_t other;
    pthread_barrier_init(&start, NULL, 2);
    pthread_create(&other, NULL, count, (void *)1);
    count((void *)0);
    pthread_join(other, NULL);
    printf("%p\n", (void *)counts);
}
