// The one matrix kernel, which serves the weights, the keys and the values.
//
// The right side is a panel of 32 columns, in blocks of 32 inputs: [input / PAIR][column][PAIR].
// The left side is in tiles of TILE_ROWS rows: [tile][input / 32][row][32].
// Each output is one chain of additions in input order, so no row depends on the others.
#pragma once
#include "vector.h"

#define WIDTH 32
#define BLOCK (WIDTH * WIDTH)
#define TILE_BLOCK (TILE_ROWS * WIDTH)
#define LINE 64

typedef struct {
    const stored *base;
    int blocks;
    const int32_t *pages; // Where set, block i is at base + pages[i] * page_size.
    long page_size;
} Panel;

// Memory to fetch during a product, a little at each of its steps.
typedef struct {
    const char *at;
    long bytes;
} Lookahead;

INLINE activation *tile_cell(activation *tiles, int inputs, int row, int input) {
    long block = (long)(row / TILE_ROWS) * (inputs / WIDTH) + input / WIDTH;
    return tiles + block * TILE_BLOCK + row % TILE_ROWS * WIDTH + input % WIDTH;
}

INLINE int panel_index(int input, int column) {
    return (input / PAIR * WIDTH + column) * PAIR + input % PAIR;
}

INLINE void multiply_pair(int rows, int vectors, vec sums[TILE_ROWS][4], const activation *left,
                          const stored *right) {
#if DOT_BF16
    vec columns[4];
    UNROLLED for (int v = 0; v < vectors; v++) columns[v] = *(const vec *)(right + v * LANES * PAIR);
    UNROLLED for (int row = 0; row < rows; row++) {
        vec factors = splat_pair(left + row * WIDTH);
        UNROLLED for (int v = 0; v < vectors; v++)
            ACCUMULATE(vdpbf16ps, sums[row][v], factors, columns[v]);
    }
#else
    UNROLLED for (int member = 0; member < PAIR; member++) {
        vec columns[4];
        UNROLLED for (int v = 0; v < vectors; v++)
            columns[v] = load_stored(right + v * LANES * PAIR, member);
        UNROLLED for (int row = 0; row < rows; row++) {
            vec factor = splat(left[row * WIDTH + member]);
            UNROLLED for (int v = 0; v < vectors; v++)
                ACCUMULATE(vfmadd231ps, sums[row][v], factor, columns[v]);
        }
        // Loading the pair again is cheaper than the registers that would hold it.
        __asm__ volatile("" : "+r"(right));
    }
#endif
}

INLINE void multiply_columns(int rows, int vectors, int first, const activation *left,
                             const Panel *panel, float *out, long stride, Lookahead ahead) {
    vec sums[TILE_ROWS][4];
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[row][v] = splat(0.0f);
    const int lines = 2 * vectors * LANES * sizeof(stored) / LINE;
    const long advance = (unsigned)ahead.bytes / (unsigned)(panel->blocks * WIDTH / 2);
    for (int block = 0; block < panel->blocks; block++, left += TILE_BLOCK) {
        long offset = panel->pages ? panel->pages[block] * panel->page_size : (long)block * BLOCK;
        const stored *right = panel->base + offset + first * PAIR;
        UNROLLED for (int input = 0; input < WIDTH; input += 2) {
            UNROLLED for (int line = 0; line < lines; line++)
                __builtin_prefetch(ahead.at + line * LINE);
            ahead.at += advance;
            UNROLLED for (int at = 0; at < 2; at += PAIR)
                multiply_pair(rows, vectors, sums, left + input + at, right + (input + at) * WIDTH);
        }
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++)
            store(out + row * stride + first + v * LANES, sums[row][v]);
}

INLINE void multiply_rows(int rows, const activation *left, const Panel *panel, float *out,
                          long stride, Lookahead ahead) {
    if (LANES == 16 || rows <= 2) {
        multiply_columns(rows, WIDTH / LANES, 0, left, panel, out, stride, ahead);
        return;
    }
    // AVX2 has registers for half the columns at a time.
    ahead.bytes /= 2;
    for (int first = 0; first < WIDTH; first += WIDTH / 2, ahead.at += ahead.bytes)
        multiply_columns(rows, 2, first, left, panel, out, stride, ahead);
}

// out[rows][32] = the first rows of one tile, times a panel.
static void multiply_tile(int rows, const activation *left, const Panel *panel, float *out,
                          long stride, Lookahead ahead) {
#define ROWS(count) case count: multiply_rows(count, left, panel, out, stride, ahead); break;
    switch (rows) {
        ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
#if TILE_ROWS == 12
        ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12)
#endif
    }
#undef ROWS
}
