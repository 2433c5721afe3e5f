/* With no argument, takes 59 PMIs in a loop of 60,000,003 instructions, and ends the machine if it
 * is init. With one, writes to port 0x99, so that a hypervisor's trace has a mark. */
#include <sys/io.h>
#include <sys/reboot.h>

#include "perf_api.h"

enum { MARK = 0x99, PERIOD = 1000003, LAPS = 20000000 };

int main(int argc, char **argv)
{
    if (argc > 1) {
        require(ioperm(MARK, 1, 1) == 0, argv[0]);
        outb(0, MARK);
        return 0;
    }
    struct perf_event_attr attr = user_event(PERF_COUNT_HW_INSTRUCTIONS);
    attr.sample_period = PERIOD;
    attr.sample_type = PERF_SAMPLE_IP;
    int fd = open_event(&attr, -1);
    const struct perf_event_mmap_page *page = map_event(fd, 1);
    count_laps(fd, LAPS);
    printf("samples %llu\n", page->data_head / (sizeof(struct perf_event_header) + sizeof(__u64)));
    if (getpid() == 1) {
        fflush(stdout);
        reboot(RB_AUTOBOOT);
    }
    return 0;
}
