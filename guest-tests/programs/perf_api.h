/* Small helpers for programs that use perf_event_open on themselves. */
#pragma once

#include <linux/perf_event.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { PAGE = 4096 };

static inline void require(int condition, const char *what)
{
    if (!condition) {
        perror(what);
        exit(1);
    }
}

/* A hardware event that counts ring 3, and starts disabled. */
static inline struct perf_event_attr user_event(uint64_t config)
{
    return (struct perf_event_attr){
        .size = sizeof(struct perf_event_attr),
        .type = PERF_TYPE_HARDWARE,
        .config = config,
        .disabled = 1,
        .exclude_kernel = 1,
        .exclude_hv = 1,
    };
}

/* Opens an event on this thread. `leader` is -1, or the descriptor of a group to join. */
static inline int open_event(struct perf_event_attr *attr, int leader)
{
    int fd = syscall(SYS_perf_event_open, attr, 0, -1, leader, 0);
    require(fd >= 0, "perf_event_open");
    return fd;
}

static inline struct perf_event_mmap_page *map_event(int fd, size_t data_pages)
{
    void *pages = mmap(NULL, (1 + data_pages) * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    require(pages != MAP_FAILED, "mmap");
    return pages;
}

/* Enables the event's group for exactly 3 * laps + 3 instructions, of which laps + 1 branch. */
static inline void count_laps(int fd, uint64_t laps)
{
    uint64_t call = SYS_ioctl, request = PERF_EVENT_IOC_ENABLE;
    __asm__ volatile("syscall\n"
                     "1: nop\n"
                     "dec %[laps]\n"
                     "jnz 1b\n"
                     "mov %[ioctl], %%eax\n"
                     "mov %[disable], %%esi\n"
                     "syscall"
                     : "+a"(call), "+S"(request), [laps] "+r"(laps)
                     : "D"(fd), "d"(PERF_IOC_FLAG_GROUP), [ioctl] "i"(SYS_ioctl),
                       [disable] "i"(PERF_EVENT_IOC_DISABLE)
                     : "rcx", "r11", "memory", "cc");
}
