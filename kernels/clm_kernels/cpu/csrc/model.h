// What Python hands over. `backend.py` mirrors Layer, Model and Span.
#pragma once
#include "tile.h"

#define PAGE_TOKENS WIDTH

typedef struct {
    const stored *qkv, *output, *gate_up, *down;
    const float *attention_norm, *mlp_norm;
    const float *qkv_bias, *query_norm, *key_norm; // May be null.
} Layer;

typedef struct {
    int32_t layer_count, hidden, intermediate, heads, kv_heads, head_dim;
    int32_t vocab, max_positions, threads;
    int32_t pages, page_stride; // The stride is from one head's pages to the next's.
    float norm_eps;
    const Layer *layers;
    const stored *embedding, *head;
    const float *final_norm;
    const float *rope; // [position][cos, sin][head_dim / 2]
    // [layer][key, value][kv head][page]. A key page is a panel with a column for each token.
    // A value page is one block of tokens for each 32 dimensions.
    stored *pool;
} Model;

typedef struct {
    int32_t start, count, logit_rows, page_count;
} Span;

enum { KEYS, VALUES };

INLINE long page_size(const Model *model) { return (long)model->head_dim * PAGE_TOKENS; }

INLINE stored *head_pool(const Model *model, int layer, int kind, int kv_head) {
    long index = (layer * 2L + kind) * model->kv_heads + kv_head;
    return model->pool + index * model->page_stride * page_size(model);
}
