/* What a sample of the instructions would get wrong. `burst CHASES SPINS` follows a few pointers that
 * no cache holds, late in a long loop. `burst` alone writes to each line of some fresh pages. */
#include <stdint.h>
#include <stdlib.h>

enum { LINKS = 1 << 24, LINE = 64 };

static volatile uint32_t links[LINKS];

static void spin(uint64_t laps)
{
    __asm__ volatile("1: dec %0\n jnz 1b" : "+r"(laps) : : "cc");
}

int main(int count, char **words)
{
    for (uint32_t at = 0; at < LINKS; at += LINE / sizeof *links)
        links[at] = (at * 1664525 + 16 * 12345) % LINKS;
    if (count == 3) {
        spin(atol(words[2]));
        for (uint32_t at = 0, left = atol(words[1]); left; left--)
            at = links[at];
        spin(1000000);
    }
}
