/* The arguments of a device's attention, and the sizes of the paged KV cache.
 *
 * A page holds PAGE_TOKENS slots for several layers. One layer's part of it is [kv.heads, sides,
 * kv_side_bytes], where the sides are the keys and then the values. The order within a side is the back end's
 * own: see cpu/kernels.h and cuda/arguments.h. */
#pragma once

#include "backend/activations.h"
#include "backend/rows.h"

#include <stdbool.h>

enum { PAGE_TOKENS = 64, HEAD_DIM_LIMIT = 576, KV_GROUP = 32 };

/* One layer's part of a page. */
struct kv_shape {
    uint32_t heads, head_dim;
    uint32_t bits;   /* 16 for float16; 8 or 4 for integers with a float16 scale for each KV_GROUP columns */
    uint64_t offset; /* bytes from the start of the page */
    bool mla;        /* the latent vector is both key and value, so there is one side */
    bool gathered;   /* slots are also read one by one, so each should lie in one piece */
    /* A compressed part has one slot for every 2^ratio_shift tokens, in the page of the last of them. It has
     * one head of one side, in 16 bits, and on every back end it is [slots, kv_padded_dim]. */
    uint32_t ratio_shift;
};

/* head_dim, with the zeros that pad it. */
HOST_DEVICE uint32_t kv_padded_dim(struct kv_shape kv)
{
    uint32_t multiple = kv.bits == 16 ? 16 : KV_GROUP;
    return (kv.head_dim + multiple - 1) / multiple * multiple;
}

/* The bytes of one key, or of one value. */
static inline uint64_t kv_slot_bytes(struct kv_shape kv)
{
    uint64_t scale_bytes = kv.bits == 16 ? 0 : kv_padded_dim(kv) / KV_GROUP * sizeof(uint16_t);
    return kv_padded_dim(kv) * kv.bits / 8 + scale_bytes;
}

/* The bytes of one head's keys in a page, or of its values. */
static inline uint64_t kv_side_bytes(struct kv_shape kv)
{
    return kv_slot_bytes(kv) * (((PAGE_TOKENS - 1) >> kv.ratio_shift) + 1);
}

static inline uint64_t kv_head_bytes(struct kv_shape kv)
{
    return kv_side_bytes(kv) * (kv.mla ? 1 : 2);
}

static inline uint64_t kv_part_bytes(struct kv_shape kv)
{
    return kv.heads * kv_head_bytes(kv);
}

/* The floats of one query's online softmax: its accumulator, then room for its running maximum and sum. */
enum { SOFTMAX_STATS = 32 };

static inline uint32_t softmax_sums_width(struct kv_shape kv)
{
    return kv_padded_dim(kv) + SOFTMAX_STATS;
}

/* A query's state between chunks has room for two, since a chunk may end inside one of the CPU's segments. */
static inline uint32_t softmax_state_width(struct kv_shape kv)
{
    return 2 * softmax_sums_width(kv);
}

/* Consecutive rows of a pass that hold consecutive positions of one sequence. */
struct attn_span {
    buffer *const *pages; /* slot s is in pages[s / PAGE_TOKENS] */
    uint32_t row, count;
    uint32_t position, slot; /* of the first row */
    /* Position p is normally in slot p. On a branch of a draft tree, the positions from `fork` on are in
     * tree_slots[p - fork]. */
    uint32_t fork;
    const uint32_t *tree_slots;
    uint32_t streamed; /* the positions below this are already in softmax_state; their pages are not read */
    /* No row sees a position below `floor`. A nonzero `horizon` replaces the causal mask: every row sees the
     * positions below it. */
    uint32_t floor, horizon;
};

/* One layer's parts of `count` consecutive pages, from `position` on. They have been read from disk, so they
 * are in the host's memory. They lie before all of the spans' rows and forks. */
struct kv_chunk {
    const buffer *const *layer_pages;
    uint32_t position, count;
};

struct attention {
    struct kv_shape kv;
    uint32_t heads;  /* query heads, a multiple of kv.heads */
    uint32_t window; /* the sliding window, with the row's own position; 0 for full attention */
    bool chunked;    /* the window does not slide, but starts anew at each multiple of its width */
    float scale;
    const struct attn_span *spans; /* a host array; neighbours with the same `pages` share their reads */
    uint32_t span_count;
    struct rows queries, output; /* [tokens * heads, head_dim]; they may be the same array */
    struct rows softmax_state;   /* [tokens * heads, softmax_state_width]; only if there are chunks */
    const buffer *sinks;         /* [heads], or NULL: the logit of one more key, whose value is zero */
    /* With a chunk of one sequence's older pages, attention only folds it into softmax_state, and a last call
     * without one finishes. Chunks come in order, and where they are cut changes no result. */
    const struct kv_chunk *chunk;
    /* Only for a GPU. With this the spans have no pages. Each is a row of the gather, in order, and its slots
     * are the entries that kv_gather would put there. The view must have them all. */
    const struct kv_gather *gather;
};

/* The spans' keys and values before the cache has them, and what is done to each head of a query or a key. */
struct new_heads {
    struct rows keys, values;            /* [tokens, kv.heads * head_dim] */
    const buffer *query_norm, *key_norm; /* [head_dim], or NULL for no norm */
    float epsilon;
    struct rows cos_sin; /* as device.rope takes it */
    enum rope_style rope_style;
};

/* The first position in the window of the row at `position`. */
HOST_DEVICE uint32_t window_start(uint32_t position, uint32_t window, bool chunked)
{
    if (!window || position < window)
        return 0;
    return chunked ? position - position % window : position + 1 - window;
}

/* The positions from `start` up to, but not including, `end`. */
struct visible_range {
    uint32_t start, end;
};

/* The positions that a span's row at `position` attends to, within the chunk or else the resident pages. */
struct visible_range attention_visible(const struct attention *attention, const struct attn_span *span,
                                       uint32_t position);

static inline struct visible_range visible_union(struct visible_range a, struct visible_range b)
{
    return (struct visible_range){a.start < b.start ? a.start : b.start, a.end > b.end ? a.end : b.end};
}
