#include "backend/cpu/query_block.h"

#include "backend/cpu/kv_page.h"

#include <float.h>
#include <string.h>

void query_block_open(struct query_block *block, const struct attn_span *span, uint32_t index)
{
    const struct attention *a = block->attention;
    uint32_t group = gqa_group(a);
    block->visible = (struct visible_range){UINT32_MAX, 0};
    for (uint32_t q = 0; q < block->count; q++, index++) {
        for (; index >= span->count * group; span++)
            index -= span->count * group;
        size_t row = span->row + index / group;
        block->queries[q] = (struct attn_query){span, row * a->heads + block->head * group + index % group,
                                                attention_visible(a, span, span->position + index / group)};
        block->visible = visible_union(block->visible, block->queries[q].visible);
    }
    struct softmax_state *state = &block->workspace->softmax;
    state->kv = a->kv;
    state->queries = block->workspace->queries;
    state->segment.acc = block->workspace->segment_acc;
    state->total.acc = block->workspace->total_acc;
}

/* Pages */

static uint8_t slot_within(uint32_t position, uint32_t page_start)
{
    return (uint8_t)MIN(saturating_sub(position, page_start), PAGE_TOKENS);
}

static const uint8_t *page_at(const struct query_block *block, uint32_t start)
{
    const struct kv_chunk *chunk = block->attention->chunk;
    struct kv_shape kv = block->attention->kv;
    if (!chunk)
        return kv_slot_of(block->queries->span->pages, kv, block->head, start).page;
    return cpu_memory(chunk->layer_pages[(start - chunk->position) / PAGE_TOKENS]) +
           block->head * kv_head_bytes(kv);
}

static bool branches_in(const struct attn_span *span, uint32_t page_start)
{
    return span->tree_slots && page_start + PAGE_TOKENS > span->fork;
}

/* Copies a page, and gathers a tree branch's own slots into the places of their positions. */
static const uint8_t *gather_branch(const struct query_block *block, const struct attn_span *span,
                                    uint32_t start)
{
    struct kv_shape kv = block->attention->kv;
    uint8_t *copy = block->workspace->gathered_page;
    memcpy(copy, page_at(block, start), kv_head_bytes(kv));
    uint32_t end = MIN(start + PAGE_TOKENS, span->position + span->count);
    for (uint32_t p = MAX(start, span->fork); p < end; p++)
        if (span->tree_slots[p - span->fork] != p)
            kv_slot_copy((struct kv_slot){copy, p - start},
                         kv_slot_of(span->pages, kv, block->head, span->tree_slots[p - span->fork]), kv);
    return copy;
}

static const uint8_t *keys_of(const struct query_block *block, const uint8_t *page)
{
    struct kv_shape kv = block->attention->kv;
    if (!keys_lie_as_values(kv))
        return page;
    kv_transpose(block->workspace->transposed_keys, page, kv);
    return block->workspace->transposed_keys;
}

/* Queries share the page, except that a tree branch with slots of its own in it needs its own copy. */
static void attend_page(const struct query_block *block, uint32_t start, const uint8_t *next_page)
{
    struct kv_shape kv = block->attention->kv;
    for (uint32_t first = 0, end; first < block->count; first = end) {
        const struct attn_span *span = block->queries[first].span;
        bool on_branch = branches_in(span, start);
        for (end = first + 1; end < block->count; end++)
            if (block->queries[end].span != span &&
                (on_branch || branches_in(block->queries[end].span, start)))
                break;
        const uint8_t *page = on_branch ? gather_branch(block, span, start) : page_at(block, start);
        block->kernels->attend_page(&block->workspace->softmax, first, end, keys_of(block, page),
                                    page + kv_side_offset(kv, last_side(kv)), next_page);
    }
}

void query_block_attend(const struct query_block *block, uint32_t segment)
{
    struct softmax_state *state = &block->workspace->softmax;
    struct visible_range all = block->visible;
    uint32_t start = MAX((uint32_t)round_down(all.start, PAGE_TOKENS), segment * SEGMENT_TOKENS);
    for (; start < all.end && start / SEGMENT_TOKENS == segment; start += PAGE_TOKENS) {
        for (uint32_t q = 0; q < block->count; q++) {
            state->first[q] = slot_within(block->queries[q].visible.start, start);
            state->end[q] = slot_within(block->queries[q].visible.end, start);
        }
        attend_page(block, start,
                    page_at(block, start + PAGE_TOKENS < all.end ? start + PAGE_TOKENS : start));
    }
}

/* Sums. In a row, a query has its acc [kv_padded_dim], then its sum [SUM_LANES], then its max. A row of
 * attention->softmax_state has the total's, and then those of the segment in which the last chunk ended. */

static void save_sums(float *row, const struct softmax_sums *sums, uint32_t q, uint32_t width)
{
    memcpy(row, sums->acc + q * width, width * sizeof *row);
    memcpy(row + width, sums->sum[q], sizeof *sums->sum);
    row[width + SUM_LANES] = sums->max[q];
}

static void load_sums(const float *row, struct softmax_sums *sums, uint32_t q, uint32_t width)
{
    memcpy(sums->acc + q * width, row, width * sizeof *row);
    memcpy(sums->sum[q], row + width, sizeof *sums->sum);
    sums->max[q] = row[width + SUM_LANES];
}

static void clear_sums(struct softmax_sums *sums, uint32_t q, uint32_t width)
{
    memset(sums->acc + q * width, 0, width * sizeof *sums->acc);
    memset(sums->sum[q], 0, sizeof *sums->sum);
    sums->max[q] = -FLT_MAX;
}

void query_block_save(const struct query_block *block, const struct softmax_sums *sums, struct rows to)
{
    for (uint32_t q = 0; q < block->count; q++)
        save_sums(row_at(to, q), sums, q, kv_padded_dim(block->attention->kv));
}

void query_block_load(const struct query_block *block, struct softmax_sums *sums, struct rows from)
{
    for (uint32_t q = 0; q < block->count; q++)
        load_sums(row_at(from, q), sums, q, kv_padded_dim(block->attention->kv));
}

void query_block_begin_total(const struct query_block *block)
{
    const struct attention *a = block->attention;
    struct softmax_sums *total = &block->workspace->softmax.total;
    uint32_t width = kv_padded_dim(a->kv);
    for (uint32_t q = 0; q < block->count; q++) {
        size_t row = block->queries[q].row;
        if (block->queries[q].span->streamed) {
            load_sums(row_at(a->softmax_state, row), total, q, width);
            continue;
        }
        clear_sums(total, q, width);
        /* A sink counts as the first key: its logit is the maximum so far, and its weight is 1. */
        if (a->sinks) {
            total->max[q] = ((const float *)a->sinks)[row % a->heads];
            total->sum[q][0] = 1;
        }
    }
}

void query_block_begin_segments(const struct query_block *block, bool first)
{
    const struct attention *a = block->attention;
    struct softmax_state *state = &block->workspace->softmax;
    uint32_t dim = a->kv.head_dim, width = kv_padded_dim(a->kv);
    for (uint32_t q = 0; q < block->count; q++) {
        size_t row = block->queries[q].row;
        float *query = state->queries + q * width;
        block->kernels->scale(query, row_at(a->queries, row), a->scale, NULL, dim);
        memset(query + dim, 0, (width - dim) * sizeof *query);
        kv_hadamard(query, a->kv);
        if (first && block->queries[q].span->streamed)
            load_sums(row_at(a->softmax_state, row) + softmax_sums_width(a->kv), &state->segment, q, width);
        else
            clear_sums(&state->segment, q, width);
    }
}

void query_block_fold(const struct query_block *block, uint32_t segment)
{
    const struct kv_chunk *chunk = block->attention->chunk;
    if (!chunk || segment < (chunk->position + chunk->count * PAGE_TOKENS) / SEGMENT_TOKENS)
        block->kernels->fold_segment(&block->workspace->softmax, block->count);
}

void query_block_finish(const struct query_block *block)
{
    const struct attention *a = block->attention;
    struct softmax_state *state = &block->workspace->softmax;
    uint32_t width = kv_padded_dim(a->kv);
    for (uint32_t q = 0; q < block->count; q++) {
        size_t row = block->queries[q].row;
        if (a->chunk) {
            save_sums(row_at(a->softmax_state, row), &state->total, q, width);
            save_sums(row_at(a->softmax_state, row) + softmax_sums_width(a->kv), &state->segment, q, width);
        } else {
            float *acc = state->total.acc + q * width;
            kv_hadamard(acc, a->kv);
            block->kernels->scale(row_at(a->output, row), acc, 1 / sum_partials(state->total.sum[q]), NULL,
                                  a->kv.head_dim);
        }
    }
}
