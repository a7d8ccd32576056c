#include "backend/device.h"
#include "base/arith.h"

struct sight attention_sight(const struct attention *attention, const struct stretch *stretch,
                             const struct span *span, uint32_t position)
{
    uint32_t first = attention->window ? (uint32_t)saturating_sub(position + 1, attention->window) : 0;
    uint32_t start = stretch ? stretch->position : span->carried;
    uint32_t end = stretch         ? start + stretch->count * PAGE_TOKENS
                   : span->horizon ? span->horizon
                                   : position + 1;
    return (struct sight){MIN(MAX(MAX(first, span->floor), start), end), end};
}

void attention_count_work(const struct attention *a, const struct stretch *stretch, struct work_done *done)
{
    const struct span *span = a->spans, *end = span + a->span_count;
    while (span < end) {
        struct sight all = {UINT32_MAX, 0};
        for (buffer *const *pages = span->pages; span < end && span->pages == pages; span++)
            for (uint32_t i = 0; i < span->count; i++) {
                struct sight sight = attention_sight(a, stretch, span, span->position + i);
                done->float_multiply_adds +=
                    (uint64_t)(sight.end - sight.start) * a->heads * 2 * a->kv.head_size;
                all = sight_joined(all, sight);
            }
        done->bytes += kv_head_bytes(a->kv) / PAGE_TOKENS * a->kv.heads * saturating_sub(all.end, all.start);
    }
}
