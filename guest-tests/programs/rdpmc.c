/* rdpmc mapped: reads its instruction count with RDPMC and, 6 instructions later, with read().
 * rdpmc: executes RDPMC with no event open. */
#include "perf_api.h"

static void read_both_ways(int fd, const volatile struct perf_event_mmap_page *page)
{
    unsigned long by_read, by_rdpmc;
    uint32_t sequence;
    do {
        sequence = page->lock;
        require(page->cap_user_rdpmc && page->index != 0, "the kernel does not offer RDPMC");
        uint64_t index = page->index - 1, low, high;
        __asm__ volatile("rdpmc\n"
                         "mov %%rax, %[low]\n"
                         "mov %%rdx, %[high]\n"
                         "mov %[read], %%eax\n"
                         "mov $8, %%edx\n"
                         "syscall"
                         : [low] "=&r"(low), [high] "=&r"(high), "+c"(index), "=m"(by_read)
                         : "D"(fd), "S"(&by_read), [read] "i"(SYS_read)
                         : "rax", "rdx", "r11", "memory");
        uint64_t sign = 1ULL << (page->pmc_width - 1);
        by_rdpmc = page->offset + (((high << 32 | low) ^ sign) - sign);
    } while (page->lock != sequence);
    printf("rdpmc %lu\nread %lu\n", by_rdpmc, by_read);
}

int main(int argc, char **argv)
{
    (void)argv;
    if (argc == 1) {
        __asm__ volatile("rdpmc" : : "c"(0) : "rax", "rdx");
        return 0;
    }
    struct perf_event_attr attr = user_event(PERF_COUNT_HW_INSTRUCTIONS);
    int fd = open_event(&attr, -1);
    const struct perf_event_mmap_page *page = map_event(fd, 0);
    count_laps(fd, 1000000);
    require(ioctl(fd, PERF_EVENT_IOC_ENABLE, 0) == 0, "PERF_EVENT_IOC_ENABLE");
    read_both_ways(fd, page);
    return 0;
}
