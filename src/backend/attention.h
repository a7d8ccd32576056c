/* What a device is told of attention, and of the pages that hold keys and values. */
#pragma once

#include "backend/rows.h"

#include <stdbool.h>

enum { PAGE_TOKENS = 64, HEAD_DIM_LIMIT = 576, KV_GROUP = 32 };

/* One layer's share of a page of keys and values. */
struct kv_shape {
    uint32_t heads, head_dim;
    uint32_t bits;   /* 16 for halves, or 8 or 4 for integers with a scale for each KV_GROUP columns */
    uint64_t offset; /* of that share in its page */
    bool mla;        /* the keys are the values too, and are kept once */
};

/* A head's columns, with the zeros that pad it. */
static inline uint32_t kv_padded_dim(struct kv_shape kv)
{
    uint32_t step = kv.bits == 16 ? 16 : KV_GROUP;
    return (kv.head_dim + step - 1) / step * step;
}

/* A head's keys, or its values. */
static inline uint64_t kv_side_bytes(struct kv_shape kv)
{
    uint64_t scale_bytes = kv.bits == 16 ? 0 : kv_padded_dim(kv) / KV_GROUP * sizeof(uint16_t);
    return (kv_padded_dim(kv) * kv.bits / 8 + scale_bytes) * PAGE_TOKENS;
}

static inline uint64_t kv_head_bytes(struct kv_shape kv)
{
    return kv_side_bytes(kv) * (kv.mla ? 1 : 2);
}

/* The floats that hold one query's unfinished softmax. */
static inline uint32_t softmax_state_width(struct kv_shape kv)
{
    return kv_padded_dim(kv) + 32;
}

/* Consecutive rows of a pass that hold consecutive positions of one sequence. */
struct attn_span {
    buffer *const *pages; /* slot s is in pages[s / PAGE_TOKENS] */
    uint32_t row, count;
    uint32_t position, slot; /* of the first row */
    /* Position p is kept in slot p, but for a branch of a tree: from `fork` on it is in detour[p - fork]. */
    uint32_t fork;
    const uint32_t *tree_slots;
    uint32_t
        streamed; /* if not zero, the positions below this are in the carry, and their pages are not read */
    /* No row sees below `floor`. If `horizon` is not zero, each sees up to there and not up to itself. */
    uint32_t floor, horizon;
};

struct attention {
    struct kv_shape kv;
    uint32_t heads;
    uint32_t window; /* how many positions a row sees, its own included; 0 for all */
    float scale;
    const struct attn_span *spans; /* neighbours with the same `pages` share their reads */
    uint32_t span_count;
    struct rows queries, output; /* a row for each head of each row of the pass; they may be the same */
    struct rows softmax_state;   /* likewise, of softmax_state_width; only for stretches */
    const buffer *sinks;         /* for each head, the score of one more key whose value is zero; or NULL */
};

/* A layer's shares of consecutive pages that lie before all of the spans' rows and forks. They come from the
 * disk, and so are host arrays. */
struct kv_chunk {
    const buffer *const *layer_pages;
    uint32_t position, count;
};

/* Positions from `start` up to `end`. */
struct visible_range {
    uint32_t start, end;
};

/* What a span's row at `position` attends to: within a stretch, or for NULL among the pages in memory. */
struct visible_range attention_visible(const struct attention *attention, const struct kv_chunk *chunk,
                                       const struct attn_span *span, uint32_t position);

static inline struct visible_range visible_union(struct visible_range a, struct visible_range b)
{
    return (struct visible_range){a.start < b.start ? a.start : b.start, a.end > b.end ? a.end : b.end};
}
