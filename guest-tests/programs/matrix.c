// Multiplies two matrices of floats as many times as its argument says, and prints a digest.
// Built for x86-64-v3, its inner loop is a block of FMAs in registers, as in a BLAS.

#include <immintrin.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIZE = 192, ROWS = 6, LANES = 8, VECTORS = 2 };

static _Alignas(32) float a[SIZE][SIZE], b[SIZE][SIZE], c[SIZE][SIZE];

static void add_block(int row, int column)
{
    __m256 sums[ROWS][VECTORS];
    for (int i = 0; i < ROWS; i++)
        for (int j = 0; j < VECTORS; j++)
            sums[i][j] = _mm256_load_ps(&c[row + i][column + LANES * j]);
    for (int k = 0; k < SIZE; k++)
        for (int i = 0; i < ROWS; i++)
            for (int j = 0; j < VECTORS; j++)
                sums[i][j] = _mm256_fmadd_ps(_mm256_set1_ps(a[row + i][k]),
                                             _mm256_load_ps(&b[k][column + LANES * j]), sums[i][j]);
    for (int i = 0; i < ROWS; i++)
        for (int j = 0; j < VECTORS; j++)
            _mm256_store_ps(&c[row + i][column + LANES * j], sums[i][j]);
}

int main(int argc, char **argv)
{
    for (int i = 0; i < SIZE; i++)
        for (int j = 0; j < SIZE; j++) {
            a[i][j] = 1.0f / (1 + i + 2 * j);
            b[i][j] = (i * j) % 7 - 3;
        }
    for (long rounds = argc > 1 ? atol(argv[1]) : 0; rounds > 0; rounds--)
        for (int column = 0; column < SIZE; column += LANES * VECTORS)
            for (int row = 0; row < SIZE; row += ROWS)
                add_block(row, column);
    double digest = 0;
    for (int i = 0; i < SIZE; i++)
        for (int j = 0; j < SIZE; j++)
            digest += c[i][j];
    printf("%a\n", digest);
}
