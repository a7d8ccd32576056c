#include "backend/device.h"
#include "base/arith.h"

struct visible_range attention_visible(const struct attention *attention, const struct kv_chunk *chunk,
                                       const struct attn_span *span, uint32_t position)
{
    uint32_t first = attention->window ? (uint32_t)saturating_sub(position + 1, attention->window) : 0;
    uint32_t start = chunk ? chunk->position : span->streamed;
    uint32_t end = chunk ? start + chunk->count * PAGE_TOKENS : span->horizon ? span->horizon : position + 1;
    return (struct visible_range){MIN(MAX(MAX(first, span->floor), start), end), end};
}

void attention_count_work(const struct attention *a, const struct kv_chunk *chunk, struct work_done *done)
{
    const struct attn_span *span = a->spans, *end = span + a->span_count;
    while (span < end) {
        struct visible_range all = {UINT32_MAX, 0};
        for (buffer *const *pages = span->pages; span < end && span->pages == pages; span++)
            for (uint32_t i = 0; i < span->count; i++) {
                struct visible_range visible = attention_visible(a, chunk, span, span->position + i);
                done->float_multiply_adds +=
                    (uint64_t)(visible.end - visible.start) * a->heads * 2 * a->kv.head_dim;
                all = visible_union(all, visible);
            }
        done->bytes += kv_head_bytes(a->kv) / PAGE_TOKENS * a->kv.heads * saturating_sub(all.end, all.start);
    }
}
