/*
 * Two processes take turns on one CPU. For each, one thread attaches a different PEBS event while
 * it runs, and another thread reads the samples. Each gets a line:
 *
 *     NAME  periods counted  own samples  foreign samples  other records
 */
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/wait.h>

#include "perf_api.h"

enum { PERIOD = 1009, RING_PAGES = 64 };

struct flags {
    volatile int running, go;
};

/* Yields until `go`, then runs 50 bursts of `laps` with a yield after each, and exits. */
#define SPINNER(name, laps)                                                                        \
    extern char name##_end[];                                                                      \
    void name(struct flags *);                                                                     \
    __asm__(".text\n" #name ": movl $1, (%rdi)\n"                                                  \
            "1: mov $24, %eax; syscall; cmpl $0, 4(%rdi); je 1b\n"                                 \
            "mov $50, %ebx\n"                                                                      \
            "2: mov $" #laps ", %edx\n"                                                            \
            "3: dec %edx; jnz 3b\n"                                                                \
            "mov $24, %eax; syscall; dec %ebx; jnz 2b\n"                                           \
            "mov $60, %eax; xor %edi, %edi; syscall\n" #name "_end: hlt")

SPINNER(spin_first, 10000);
SPINNER(spin_second, 7000);

struct target {
    const char *name;
    uint64_t event;
    void (*code)(struct flags *);
    char *code_end;
    pid_t pid;
    int fd;
    struct perf_event_mmap_page *ring;
    uint64_t own, foreign, other;
};

struct sample {
    struct perf_event_header header;
    uint64_t ip;
    uint32_t pid, tid;
};

static void *attach(void *argument)
{
    struct target *target = argument;
    struct perf_event_attr attr = user_event(target->event);
    attr.disabled = 0;
    attr.precise_ip = 2;
    attr.sample_period = PERIOD;
    attr.sample_type = PERF_SAMPLE_IP | PERF_SAMPLE_TID;
    target->fd = syscall(SYS_perf_event_open, &attr, target->pid, -1, -1, 0);
    require(target->fd >= 0, "perf_event_open");
    target->ring = map_event(target->fd, RING_PAGES);
    return NULL;
}

/* The ring is large enough never to wrap. */
static void *collect(void *argument)
{
    struct target *target = argument;
    struct pollfd event = {.fd = target->fd, .events = POLLIN};
    while (!(event.revents & POLLHUP))
        require(poll(&event, 1, -1) > 0, "poll");

    char *next = (char *)target->ring + PAGE;
    char *end = next + __atomic_load_n(&target->ring->data_head, __ATOMIC_ACQUIRE);
    for (struct sample *sample; next < end; next += sample->header.size) {
        sample = (struct sample *)next;
        if (sample->header.type != PERF_RECORD_SAMPLE)
            target->other++;
        else if (sample->pid == (uint32_t)target->pid && sample->ip >= (uint64_t)target->code
                 && sample->ip <= (uint64_t)target->code_end)
            target->own++;
        else
            target->foreign++;
    }
    return NULL;
}

static pthread_t start(void *(*body)(void *), struct target *target)
{
    pthread_t thread;
    require(pthread_create(&thread, NULL, body, target) == 0, "pthread_create");
    return thread;
}

int main(void)
{
    struct target targets[] = {
        {.name = "instructions", .event = PERF_COUNT_HW_INSTRUCTIONS,
         .code = spin_first, .code_end = spin_first_end},
        {.name = "cycles", .event = PERF_COUNT_HW_CPU_CYCLES,
         .code = spin_second, .code_end = spin_second_end},
    };
    struct flags *flags = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(flags != MAP_FAILED, "mmap");

    pthread_t readers[2];
    for (int i = 0; i < 2; i++) {
        flags->running = 0;
        targets[i].pid = fork();
        require(targets[i].pid >= 0, "fork");
        if (targets[i].pid == 0)
            targets[i].code(flags);
        while (!flags->running)
            sched_yield();
        pthread_join(start(attach, &targets[i]), NULL);
        readers[i] = start(collect, &targets[i]);
    }
    flags->go = 1;

    for (int i = 0; i < 2; i++) {
        struct target *target = &targets[i];
        uint64_t count;
        require(waitpid(target->pid, NULL, 0) == target->pid, "waitpid");
        pthread_join(readers[i], NULL);
        require(read(target->fd, &count, sizeof count) == sizeof count, "read");
        printf("%s %lu %lu %lu %lu\n", target->name, count / PERIOD, target->own, target->foreign,
               target->other);
    }
    return 0;
}
