/* group_read LAPS: counts a known loop with a group of two events, and reads the group once. */
#include "perf_api.h"

enum { EVENTS = 2 };

int main(int argc, char **argv)
{
    require(argc == 2, "usage");
    static const char *const names[EVENTS] = {"branches", "instructions"};
    const uint64_t configs[EVENTS] = {PERF_COUNT_HW_BRANCH_INSTRUCTIONS, PERF_COUNT_HW_INSTRUCTIONS};
    uint64_t ids[EVENTS];
    int leader = -1;
    for (int i = 0; i < EVENTS; i++) {
        struct perf_event_attr attr = user_event(configs[i]);
        attr.read_format = PERF_FORMAT_GROUP | PERF_FORMAT_ID;
        attr.disabled = i == 0;
        int fd = open_event(&attr, leader);
        require(ioctl(fd, PERF_EVENT_IOC_ID, &ids[i]) == 0, "PERF_EVENT_IOC_ID");
        leader = i == 0 ? fd : leader;
    }

    count_laps(leader, strtoull(argv[1], NULL, 10));

    struct {
        uint64_t length;
        struct {
            unsigned long value, id;
        } members[EVENTS];
    } group;
    require(read(leader, &group, sizeof group) == sizeof group && group.length == EVENTS, "read");
    for (int member = 0; member < EVENTS; member++)
        for (int i = 0; i < EVENTS; i++)
            if (group.members[member].id == ids[i])
                printf("%s %lu\n", names[i], group.members[member].value);
    return 0;
}
