/* Compiled C for x86-64-v3: fused products, gathers and masked stores on pages that have not been
 * touched, conversions, and bit manipulation. It takes the same path on every processor, and
 * writes its results to standard output.
 * Build it with -march=x86-64-v3 -nostdlib -ffreestanding -fno-stack-protector. */
#include <immintrin.h>

enum { N = 24, KEYS = 512, PAGE = 4096, SYS_WRITE = 1, SYS_EXIT = 60 };

static struct {
    double product[N][N];
    float roots[KEYS];
    unsigned short halves[KEYS];
    unsigned mixed[KEYS];
    int gathered[8];
    unsigned long bits;
} results;

static double left[N][N], right[N][N];
static unsigned keys[KEYS];
static int fresh[10 * PAGE / sizeof(int)] __attribute__((aligned(PAGE)));

static unsigned next_random(void)
{
    static unsigned seed = 1;
    return seed = seed * 1664525 + 1013904223;
}

static void floating_point(void)
{
    for (int i = 0; i < N; i++)
        for (int j = 0; j < N; j++)
            left[i][j] = (int)next_random() / 1e9, right[j][i] = 1 / (left[i][j] + 3);
    for (int i = 0; i < N; i++)
        for (int k = 0; k < N; k++)
            for (int j = 0; j < N; j++)
                results.product[i][j] += left[i][k] * right[k][j];
    for (int i = 0; i < KEYS; i += 8) {
        __m256i eight = _mm256_srli_epi32(_mm256_loadu_si256((__m256i *)&keys[i]), 4);
        __m256 roots = _mm256_sqrt_ps(_mm256_cvtepi32_ps(eight));
        _mm256_storeu_ps(&results.roots[i], roots);
        _mm_storeu_si128((__m128i *)&results.halves[i], _mm256_cvtps_ph(roots, 0));
    }
}

static void integers(void)
{
    for (int i = 0; i < KEYS; i++)
        if (keys[i] % 3 != 0)
            results.mixed[i] = (keys[i] >> (keys[i] & 15)) * 2654435761u + keys[KEYS - 1 - i];
    for (int i = 0; i < KEYS; i++) {
        unsigned long key = results.mixed[i] | 1ul << 40, bits = results.bits;
        for (unsigned rest = keys[i] & 0x1111; rest != 0; rest &= rest - 1)
            bits += __builtin_ctz(rest);
        bits ^= _pdep_u64(bits, key) + _pext_u64(key, ~bits) + _bzhi_u64(key, i % 70);
        bits += (unsigned long)((unsigned __int128)bits * key >> 64) + __builtin_clz(keys[i] | 1);
        results.bits = (bits << 7 | bits >> 57) + __builtin_bswap32(keys[i / 2]);
    }
}

/* The store has two pages to fault on, and the gather six more. */
static void restarts(void)
{
    enum { STRIDE = PAGE / sizeof(int) };
    __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    __m256i odd = _mm256_slli_epi32(lanes, 31);
    _mm256_maskstore_epi32(&fresh[STRIDE - 4], odd, _mm256_loadu_si256((__m256i *)keys));
    __m256i places = _mm256_mullo_epi32(lanes, _mm256_set1_epi32(STRIDE));
    __m256i gathered = _mm256_i32gather_epi32(&fresh[1], places, sizeof(int));
    _mm256_storeu_si256((__m256i *)results.gathered, gathered);
}

__attribute__((force_align_arg_pointer, noreturn)) void _start(void)
{
    for (int i = 0; i < KEYS; i++)
        keys[i] = next_random();
    floating_point();
    integers();
    restarts();
    long call = SYS_WRITE;
    __asm__ volatile("syscall"
                     : "+a"(call)
                     : "D"(1), "S"(&results), "d"(sizeof results)
                     : "rcx", "r11", "memory");
    __asm__ volatile("syscall" : : "a"(SYS_EXIT), "D"(0));
    __builtin_unreachable();
}
