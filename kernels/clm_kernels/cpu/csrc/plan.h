// The layout of one step, worked out once for all layers: its rows, and their attention tasks.
//
// Attention is computed in fixed segments of positions, whose partial results are merged in order.
// So a row's result is the same whether one task walks all its segments (prefill), or each segment
// is a task that serves every row sharing its pages (decoding and drafts).
#pragma once
#include <stdlib.h>

#include "model.h"

#define SEGMENT_PAGES 8
#define SEGMENT (SEGMENT_PAGES * PAGE_TOKENS)
#define GROUP_ROWS 24

typedef struct {
    int token, position;
    const int32_t *pages;
    int is_split;       // Whether it has a partial result for each segment, or a single one.
    long first_partial;
} Row;

// Rows that read the same segments.
typedef struct {
    int first_segment, end_segment;
    int row_count;
    int rows[GROUP_ROWS];
} Group;

typedef struct {
    int row_count, logit_count, group_count;
    long partial_count;
    Row *rows;
    int *logit_rows;
    Group *groups;
} Plan;

INLINE int segments_of(const Row *row) { return row->position / SEGMENT + 1; }

static int same_pages(const Row *one, const Row *other, int segment) {
    int first = segment * SEGMENT_PAGES;
    int last = MIN(first + SEGMENT_PAGES - 1, MIN(one->position, other->position) / PAGE_TOKENS);
    return one->pages == other->pages ||
           (last == first + SEGMENT_PAGES - 1 &&
            !memcmp(one->pages + first, other->pages + first, SEGMENT_PAGES * sizeof(int32_t)));
}

static void group_prefill_rows(Plan *plan) {
    Group *group = NULL;
    // Last rows first: they are the longest tasks.
    for (int index = plan->row_count - 1; index >= 0; index--) {
        const Row *row = &plan->rows[index];
        if (row->is_split) continue;
        if (!group || group->row_count == GROUP_ROWS / 2 ||
            plan->rows[group->rows[0]].pages != row->pages)
            *(group = &plan->groups[plan->group_count++]) = (Group){0, segments_of(row)};
        group->rows[group->row_count++] = index;
    }
}

// Returns whether any row reaches this segment.
static int group_split_rows(Plan *plan, int segment) {
    Group *first = plan->groups + plan->group_count, *end = first;
    for (int index = 0; index < plan->row_count; index++) {
        const Row *row = &plan->rows[index];
        if (!row->is_split || segment >= segments_of(row)) continue;
        Group *group = first;
        while (group < end && (group->row_count == GROUP_ROWS ||
                               !same_pages(&plan->rows[group->rows[0]], row, segment)))
            group++;
        if (group == end) *end++ = (Group){segment, segment + 1};
        group->rows[group->row_count++] = index;
    }
    plan->group_count += end - first;
    return end > first;
}

static void add_rows(Plan *plan, const Span *span, const int32_t *tokens, const int32_t *pages) {
    for (int at = 0; at < span->count; at++) {
        if (at >= span->count - span->logit_rows)
            plan->logit_rows[plan->logit_count++] = plan->row_count;
        Row *row = &plan->rows[plan->row_count++];
        *row = (Row){tokens[at], span->start + at, pages, span->count <= GROUP_ROWS,
                     plan->partial_count};
        plan->partial_count += row->is_split ? segments_of(row) : 1;
    }
}

static void free_plan(Plan *plan) {
    free(plan->rows);
    free(plan->logit_rows);
    free(plan->groups);
}

// Returns whether there was memory for it.
static int make_plan(Plan *plan, const Span *spans, int span_count, const int32_t *tokens,
                     const int32_t *pages) {
    long rows = 0, most_groups = 0;
    for (const Span *span = spans; span < spans + span_count; span++) {
        rows += span->count;
        most_groups += span->count + 2 * CEIL_DIV(span->page_count, SEGMENT_PAGES);
    }
    *plan = (Plan){.rows = malloc(rows * sizeof(Row)),
                   .logit_rows = malloc(rows * sizeof(int)),
                   .groups = malloc(most_groups * sizeof(Group))};
    if (!plan->rows || !plan->logit_rows || !plan->groups) return 0;
    for (const Span *span = spans; span < spans + span_count; pages += span++->page_count)
        add_rows(plan, span, tokens + plan->row_count, pages);
    group_prefill_rows(plan);
    for (int segment = 0; group_split_rows(plan, segment); segment++) {}
    return 1;
}
