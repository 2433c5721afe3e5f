/* own_ring PERIOD STEPS LAPS: samples its own instructions, or only counts them if PERIOD is 0.
 * It prints the ring's data_head after each step of 3 * LAPS + 3 instructions. */
#include "perf_api.h"

int main(int argc, char **argv)
{
    require(argc == 4, "usage");
    struct perf_event_attr attr = user_event(PERF_COUNT_HW_INSTRUCTIONS);
    attr.sample_period = strtoull(argv[1], NULL, 10);
    attr.sample_type = PERF_SAMPLE_IP;
    int fd = open_event(&attr, -1);
    const struct perf_event_mmap_page *ring = map_event(fd, 2);

    printf("heads");
    for (int steps = atoi(argv[2]); steps > 0; steps--) {
        count_laps(fd, strtoull(argv[3], NULL, 10));
        printf(" %llu", __atomic_load_n(&ring->data_head, __ATOMIC_ACQUIRE));
    }

    unsigned long count;
    require(read(fd, &count, sizeof count) == sizeof count, "read");
    printf("\ncount %lu\n", count);
    return 0;
}
