/* Repeats one round of floating point, signals and page faults until standard input ends, and
 * prints its checksum. With an argument it first records branches for a moment, which moves a
 * machine off KVM. */
#include <fenv.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/time.h>
#include <time.h>
#include <x86intrin.h>

#include "perf_api.h"

enum { PAGES = 32, STEPS = 300 };

static volatile uint64_t sum, alarms, backwards;
static volatile double disturbance = 1;

static void mix(const void *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++)
        sum = (sum ^ ((const uint8_t *)bytes)[i]) * 0x100000001B3;
}

/* It comes at any moment, and uses the registers that the round is using. */
static void on_alarm(int signal)
{
    disturbance = sqrtl(disturbance + signal) / 3;
    alarms++;
}

static void on_fault(int signal, siginfo_t *info, void *context)
{
    (void)context;
    uintptr_t address = (uintptr_t)info->si_addr, offset = address % PAGE;
    mprotect((void *)(address - offset), PAGE, PROT_READ | PROT_WRITE);
    mix(&offset, sizeof offset);
    mix(&signal, sizeof signal);
}

static void watch_the_clocks(void)
{
    static uint64_t last_time, last_tsc;
    struct timespec now;
    unsigned cpu;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t time = now.tv_sec * 1000000000ULL + now.tv_nsec, tsc = __rdtscp(&cpu);
    backwards += time < last_time || tsc < last_tsc;
    last_time = time;
    last_tsc = tsc;
}

/* Built for AVX, this keeps its sums in the upper halves too. */
static void mix_vectors(int seed)
{
    typedef double Four __attribute__((vector_size(32)));
    Four sums = {seed, 1, 2, 3};
    for (int step = 1; step <= STEPS; step++)
        sums += (sums + (double)step) / 777;
    mix(&sums, sizeof sums);
}

static uint64_t one_round(void)
{
    static const int modes[] = {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO, FE_TONEAREST};
    uint8_t *pages = mmap(NULL, PAGES * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(pages != MAP_FAILED, "mmap");
    sum = 0;
    for (int page = 0; page < PAGES; page++) {
        fesetround(modes[page % 4]);
        /* Sums keep every rounding error, where a converging series would forget them. */
        double sse = page;
        long double x87 = page;
        for (int step = 1; step <= STEPS; step++) {
            sse += sqrt(sse + step) / 7;
            x87 += sqrtl(x87 + step) / 7;
        }
        mix_vectors(page);
        uint8_t *place = pages + page * PAGE + page * 16;
        memcpy(place, &sse, sizeof sse);
        mprotect(pages + page * PAGE, PAGE, PROT_READ);
        *(volatile uint8_t *)(place + sizeof sse) = page;
        mix(place, sizeof sse + 1);
        mix(&x87, 10);
        watch_the_clocks();
    }
    munmap(pages, PAGES * PAGE);
    return sum;
}

static void record_branches(void)
{
    struct perf_event_attr attr = user_event(PERF_COUNT_HW_INSTRUCTIONS);
    attr.sample_period = 1 << 20;
    attr.sample_type = PERF_SAMPLE_BRANCH_STACK;
    attr.branch_sample_type = PERF_SAMPLE_BRANCH_ANY | PERF_SAMPLE_BRANCH_USER;
    int fd = open_event(&attr, -1);
    count_laps(fd, 1);
    close(fd);
}

int main(int argc, char **argv)
{
    (void)argv;
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, NULL);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 10000}, {0, 10000}}, NULL);
    if (argc > 1)
        record_branches();

    unsigned long first = one_round(), rounds = 1, wrong = 0;
    for (; poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, 0) <= 0; rounds++)
        wrong += one_round() != first;
    printf("checksum %lu\nrounds %lu\nwrong %lu\n", first, rounds, wrong);
    printf("alarms %lu\nbackwards %lu\n", alarms, backwards);
    return 0;
}
