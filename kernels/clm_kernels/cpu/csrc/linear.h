// Products with packed weights, each fused with what follows it.
#pragma once
#include "team.h"
#include "tile.h"

#define STREAM_DISTANCE 1024
#define COMPUTE_BOUND_ROWS 48

typedef enum {
    WRITE,  // out is float32 rows
    ADD,    // the same, added to
    SWIGLU, // gate and up panels alternate, and out is activation tiles
} Ending;

typedef struct {
    const activation *left;
    const stored *weights;
    int rows, inputs, outputs;
    Ending ending;
    void *out;
} Product;

INLINE vec swiglu(vec gate, vec up) {
    return gate * up / (1.0f + power_of_two(-larger(splat(-80.0f), gate * LOG2_E)));
}

static void write_tile(const Product *product, int first_row, int rows, int first_column,
                       float sums[2][TILE_BLOCK]) {
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < WIDTH; column += LANES) {
            int out_row = first_row + row, out_column = first_column + column;
            vec value = load(sums[0] + row * WIDTH + column);
            if (product->ending == SWIGLU) {
                store_activations(tile_cell(product->out, product->outputs, out_row, out_column),
                                  swiglu(value, load(sums[1] + row * WIDTH + column)));
                continue;
            }
            float *out = (float *)product->out + (long)out_row * product->outputs + out_column;
            if (product->ending == ADD) value += load(out);
            store(out, value);
        }
}

// All rows of 32 outputs. Meanwhile the weights of the next 32 arrive, at an even pace.
static void multiply_strip(const Product *product, int strip) {
    int panels = product->ending == SWIGLU ? 2 : 1, tiles = CEIL_DIV(product->rows, TILE_ROWS);
    long panel_size = (long)product->inputs * WIDTH, panel_bytes = panel_size * sizeof(stored);
    const stored *weights = product->weights + strip * panels * panel_size;
    int one_pass = product->rows <= (LANES == 16 ? TILE_ROWS : 2);
    Lookahead ahead = {(const char *)weights + (one_pass ? STREAM_DISTANCE : panels * panel_bytes),
                       panel_bytes / tiles};
    _Alignas(64) float sums[2][TILE_BLOCK];
    for (int row = 0; row < product->rows; row += TILE_ROWS) {
        int rows = MIN(TILE_ROWS, product->rows - row);
        for (int at = 0; at < panels; at++, ahead.at += ahead.bytes) {
            Panel panel = {weights + at * panel_size, product->inputs / WIDTH};
            multiply_tile(rows, product->left + (long)row * product->inputs, &panel, sums[at],
                          WIDTH, ahead);
        }
        write_tile(product, row, rows, strip * WIDTH, sums);
    }
}

static void linear(Member *self, Product product) {
    // Few rows wait for memory, which favours long streams. Many wait for the slowest thread.
    int strips = product.outputs / WIDTH;
    int tasks = product.rows < COMPUTE_BOUND_ROWS ? MIN(strips, self->threads) : strips;
    FOR_TASKS(task, self, tasks)
        for (int strip = (long)strips * task / tasks; strip < strips * (task + 1L) / tasks; strip++)
            multiply_strip(&product, strip);
}
