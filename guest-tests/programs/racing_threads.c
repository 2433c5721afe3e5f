// Threads that race on one word while a timer's signals interrupt them. What it prints depends on
// where each switch and signal falls, so only an exact replay prints it again.

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>

enum { THREADS = 3, SIGNALS = 20, INTERVAL_US = 1000 };

static volatile unsigned long hash;
static volatile sig_atomic_t signals;

static void on_alarm(int number)
{
    hash = hash * 33 + number;
    signals++;
}

static void *race(void *id)
{
    while (signals < SIGNALS)
        hash = hash * 31 + (unsigned long)id;
    return NULL;
}

int main(void)
{
    struct itimerval timer = {{0, INTERVAL_US}, {0, INTERVAL_US}};
    pthread_t threads[THREADS];
    signal(SIGALRM, on_alarm);
    for (long i = 0; i < THREADS; i++)
        if (pthread_create(&threads[i], NULL, race, (void *)(i + 1)))
            return 1;
    setitimer(ITIMER_REAL, &timer, NULL);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    printf("hash %lu\nsignals %d\n", hash, signals);
}
