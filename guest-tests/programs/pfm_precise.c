// Has libpfm4 encode the event named on the command line, and samples with it every PERIOD events
// over LAPS laps that each make one call.
//
// Prints the precision asked for, the number of samples, and how many of them are marked exact
// and name that call.

#include <perfmon/pfmlib_perf_event.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>

enum { PAGE = 4096, RING_PAGES = 16 };

extern const char call_site[];

struct sample {
    struct perf_event_header header;
    uint64_t ip;
};

int main(int argc, char **argv)
{
    struct perf_event_attr attr = {.size = sizeof attr};
    pfm_perf_encode_arg_t encoding = {.attr = &attr, .size = sizeof encoding};
    if (argc != 2)
        return 2;
    int error = pfm_initialize();
    if (!error)
        error = pfm_get_os_event_encoding(argv[1], PFM_PLM3, PFM_OS_PERF_EVENT_EXT, &encoding);
    if (error)
        return fprintf(stderr, "%s: %s\n", argv[1], pfm_strerror(error)), 1;
    attr.sample_period = PERIOD;
    attr.sample_type = PERF_SAMPLE_IP;
    attr.disabled = 1;
    int fd = perf_event_open(&attr, 0, -1, -1, 0);
    if (fd < 0)
        return perror("perf_event_open"), 1;
    struct perf_event_mmap_page *ring =
        mmap(NULL, (1 + RING_PAGES) * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (ring == MAP_FAILED)
        return perror("mmap"), 1;

    long laps = LAPS;
    ioctl(fd, PERF_EVENT_IOC_ENABLE, 0);
    __asm__ volatile("jmp call_site; 1: ret; call_site: call 1b; dec %0; jnz call_site"
                     : "+r"(laps) : : "memory");
    ioctl(fd, PERF_EVENT_IOC_DISABLE, 0);

    int samples = 0, exact = 0;
    for (uint64_t offset = 0; offset < ring->data_head;) {
        const struct sample *sample = (const void *)((const char *)ring + PAGE + offset);
        if (sample->header.type == PERF_RECORD_SAMPLE) {
            samples++;
            exact += sample->header.misc & PERF_RECORD_MISC_EXACT_IP && sample->ip == (uintptr_t)call_site;
        }
        offset += sample->header.size;
    }
    printf("precise %d\nsamples %d\nexact %d\n", attr.precise_ip, samples, exact);
}
