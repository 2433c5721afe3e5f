/* Prints each distinct answer of CPUID that is not zero, to one leaf past the end of each range. */
#include <cpuid.h>
#include <stdio.h>
#include <string.h>

int main(void)
{
    static const unsigned ranges[] = {0, 0x40000000, 0x80000000};
    for (int range = 0; range < 3; range++) {
        unsigned now[4], before[4];
        __cpuid(ranges[range], now[0], now[1], now[2], now[3]);
        for (unsigned leaf = ranges[range], last = now[0]; leaf <= last + 1; leaf++) {
            for (unsigned subleaf = 0; subleaf < 4; subleaf++) {
                __cpuid_count(leaf, subleaf, now[0], now[1], now[2], now[3]);
                int is_new = subleaf == 0 || memcmp(now, before, sizeof now) != 0;
                if (is_new && (now[0] | now[1] | now[2] | now[3]))
                    printf("%x.%u: %08x %08x %08x %08x\n", leaf, subleaf, now[0], now[1], now[2],
                           now[3]);
                memcpy(before, now, sizeof now);
            }
        }
    }
    return 0;
}
