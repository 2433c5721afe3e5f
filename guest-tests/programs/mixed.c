/* Compiled C for the oracle, with page faults, REP strings, floating point and indirect calls.
 * It takes the same path on every processor, and its exit status is a checksum of its results.
 * Build it with -nostdlib -ffreestanding -fno-stack-protector, for 64 or 32 bits. */

enum { PAGE = 4096, PAGES = 24, KEYS = 200, SYS_EXIT_64 = 60, SYS_EXIT_32 = 1 };

static unsigned char fresh[PAGES * PAGE] __attribute__((aligned(PAGE)));
static unsigned keys[KEYS];
static float samples[KEYS];
static unsigned seed = 1;

static unsigned next_random(void)
{
    seed = seed * 1664525 + 1013904223;
    return seed >> 8;
}

/* Each string instruction crosses into a page that has not been touched. */
static unsigned strings(void)
{
    unsigned sum = 0;
    for (unsigned page = 1; page + 1 < PAGES; page += 2) {
        unsigned char *filled = fresh + page * PAGE - 20, *to = filled, *from = filled;
        unsigned long length = 40 + page;
        __asm__ volatile("rep stosb" : "+D"(to), "+c"(length) : "a"(page) : "memory");
        to = filled + PAGE, length = 12;
        __asm__ volatile("rep movsl" : "+D"(to), "+S"(from), "+c"(length) : : "memory");
        to = filled + PAGE, from = filled, length = 100;
        __asm__ volatile("repe cmpsb" : "+D"(to), "+S"(from), "+c"(length) : : "memory", "cc");
        sum += length;
        length = 0;
        __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(length) : : "memory");
    }
    return sum;
}

/* The number of iterations depends on every rounding. */
static unsigned floating_point(void)
{
    unsigned iterations = 0;
    for (int point = 0; point < 24; point++) {
        double real = -1.9 + point * 0.1, x = 0, y = 0;
        for (int left = 40; left > 0 && x * x + y * y < 4; left--, iterations++) {
            double next_x = x * x - y * y + real;
            y = 2 * x * y + 0.3;
            x = next_x;
        }
    }
    for (long double root = 1e6L; root * root - 2 > 1e-18L; iterations++)
        root = (root + 2 / root) / 2;
    for (int i = 0; i < KEYS; i++)
        samples[i] = (float)(int)keys[i] / 3 + 0.5f;
    return iterations + (int)samples[KEYS / 2];
}

static int ascending(unsigned a, unsigned b)
{
    return a < b;
}

static int by_remainder(unsigned a, unsigned b)
{
    return a % 97 < b % 97;
}

static void sort(unsigned *first, unsigned *last, int (*before)(unsigned, unsigned))
{
    if (last - first < 2)
        return;
    unsigned *middle = first, pivot = last[-1];
    for (unsigned *key = first; key < last; key++) {
        if (key + 1 == last || before(*key, pivot)) {
            unsigned moved = *key;
            *key = *middle;
            *middle++ = moved;
        }
    }
    sort(first, middle - 1, before);
    sort(middle, last, before);
}

__attribute__((force_align_arg_pointer, noreturn)) void _start(void)
{
    static int (*volatile orders[])(unsigned, unsigned) = {ascending, by_remainder};
    for (int i = 0; i < KEYS; i++)
        keys[i] = next_random();
    for (int order = 0; order < 2; order++)
        sort(keys, keys + KEYS, orders[order]);
    unsigned status = (keys[KEYS / 3] + strings() + floating_point()) % 100;
#ifdef __x86_64__
    __asm__ volatile("syscall" : : "a"(SYS_EXIT_64), "D"(status));
#else
    __asm__ volatile("int $0x80" : : "a"(SYS_EXIT_32), "b"(status));
#endif
    __builtin_unreachable();
}
