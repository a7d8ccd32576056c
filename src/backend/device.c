/* What all back ends share: the attention mask, and the counting of work. */
#include "backend/device.h"

#include "base/arith.h"

struct visible_range attention_visible(const struct attention *attention, const struct attn_span *span,
                                       uint32_t position)
{
    const struct kv_chunk *chunk = attention->chunk;
    struct visible_range limits = {span->streamed, span->horizon ? span->horizon : position + 1};
    if (chunk)
        limits = (struct visible_range){chunk->position, chunk->position + chunk->count * PAGE_TOKENS};
    uint32_t start =
        MAX(MAX(window_start(position, attention->window, attention->chunked), span->floor), limits.start);
    return (struct visible_range){MIN(start, limits.end), limits.end};
}

void work_count_attention(sl_work *done, const struct attention *a)
{
    const struct attn_span *span = a->spans, *end = span + a->span_count;
    while (span < end) {
        struct visible_range all = {UINT32_MAX, 0};
        for (const struct attn_span *first = span;
             span == first || (span < end && span->pages && span->pages == first->pages); span++)
            for (uint32_t i = 0; i < span->count; i++) {
                struct visible_range visible = attention_visible(a, span, span->position + i);
                done->float_multiply_adds +=
                    (uint64_t)(visible.end - visible.start) * a->heads * 2 * a->kv.head_dim;
                all = visible_union(all, visible);
            }
        done->memory_bytes +=
            kv_head_bytes(a->kv) / PAGE_TOKENS * a->kv.heads * saturating_sub(all.end, all.start);
    }
}

void work_count_index(sl_work *done, const struct index_scores *index)
{
    struct visible_range entries = index_scores_range(index);
    uint64_t count = entries.end - entries.start;
    done->float_multiply_adds += count * index->scores.count * index->queries.width;
    done->memory_bytes += count * kv_slot_bytes(index->keys.kv);
}

struct visible_range index_scores_range(const struct index_scores *index)
{
    const struct kv_view *keys = &index->keys;
    uint32_t last =
        MIN(index->position + index->scores.count, (keys->first_page + keys->page_count) * PAGE_TOKENS);
    uint32_t end = MIN(last >> keys->kv.ratio_shift, index->first + index->scores.width);
    uint32_t start = MAX(keys->first_page * PAGE_TOKENS >> keys->kv.ratio_shift, index->first);
    return (struct visible_range){MIN(start, end), end};
}

void work_count_matmul(sl_work *done, struct weights weights, uint32_t inputs, bool in_floats)
{
    uint64_t multiply_adds = (uint64_t)weights.rows * weights.columns * inputs;
    done->memory_bytes += weights_bytes(weights);
    if (in_floats)
        done->float_multiply_adds += multiply_adds;
    else
        done->integer_multiply_adds += multiply_adds;
}
