/*
 * Many kinds of branch in no short cycle, for comparing PEBS, BTS and LBR records with the oracle.
 * It has page faults, system calls and a REP, and its calls nest at most 12 deep.
 * Build it with -nostdlib, for 64 or 32 bits. With -DSIGNALS, for 64 bits, it also sends itself
 * signals and takes others for its faults.
 */
#define OUT_OF_LINE __attribute__((noipa))

enum { ROUNDS = 400, DEPTH = 5, PAGES = 16, PAGE = 4096 };

#ifdef __x86_64__
enum { GETPID = 39, EXIT = 60 };
#define SYSTEM_CALL "syscall"
#define FIRST_ARGUMENT "D"
#define CLOBBERS "rcx", "r11", "memory"
#else
enum { GETPID = 20, EXIT = 1 };
#define SYSTEM_CALL "int $0x80"
#define FIRST_ARGUMENT "b"
#define CLOBBERS "memory"
#endif

static unsigned state = 1;
static volatile unsigned sink;
static char pages[PAGES][PAGE];

static void system_call(long number)
{
    __asm__ volatile(SYSTEM_CALL : "+a"(number) : FIRST_ARGUMENT(0) : CLOBBERS);
}

OUT_OF_LINE static unsigned draw(unsigned limit)
{
    state = state * 1664525 + 1013904223;
    return (state >> 16) % limit;
}

OUT_OF_LINE static void fill(void)
{
    char *page = pages[draw(PAGES)];
    unsigned long length = 3;
    __asm__ volatile("rep stosb" : "+D"(page), "+c"(length) : "a"(0) : "memory");
}

OUT_OF_LINE static void spin(void)
{
    for (unsigned laps = draw(8); laps > 0; laps--)
        sink++;
}

static void (*const volatile errands[])(void) = {fill, spin};

OUT_OF_LINE static void wander(unsigned depth)
{
    switch (draw(depth < DEPTH ? 8 : 5)) {
    case 0: errands[draw(2)](); break;
    case 1: spin(); break;
    case 2: sink ^= draw(100); break;
    case 3: sink += 3; break;
    case 4: sink *= 5; break;
    default:
        wander(depth + 1);
        wander(depth + 1);
    }
    sink++;
}

#ifdef SIGNALS
#include "maze_signals.h"
#else
static void errand(void)
{
    system_call(GETPID);
}
#endif

void _start(void)
{
    for (unsigned round = 0; round < ROUNDS; round++) {
        wander(0);
        if (round % 50 == 0)
            errand();
    }
    system_call(EXIT);
}
