/* Sweeps over a row of logits, on a thread pool.
 *
 * A row is cut into blocks, and runs of blocks make the parts that threads take. The cuts follow from the
 * row's length alone, so the number of threads changes no result. One sweep finds the largest logit of each
 * block. A search for the best few tokens then skips nearly all of the blocks. */
#pragma once

#include "base/arith.h"

struct pool;

enum {
    SWEEP_PART_LIMIT = 64,
    SWEEP_PART_BLOCKS = 16,
    SWEEP_BLOCK_LIMIT = SWEEP_PART_LIMIT * SWEEP_PART_BLOCKS
};

/* The indices from `first` up to `end`. */
struct sweep_range {
    uint32_t first, end;
};

struct sweep {
    struct pool *pool; /* NULL if there is none, or the row is too short for one */
    const float *logits;
    uint32_t count, block_length, blocks, parts;
    float maxima[SWEEP_BLOCK_LIMIT]; /* a NaN counts as infinity, so no search skips it */
};

/* Cuts the row, and finds the maxima. `pool` may be NULL. */
void sweep_open(struct sweep *sweep, struct pool *pool, const float *logits, uint32_t count);

/* A value that at least `k` logits reach, and seldom many more. It is -INFINITY if `k` exceeds the blocks. */
float sweep_bound(const struct sweep *sweep, uint64_t k);

/* Copies a row in the same parts, so that each is in the cache of the thread that will sweep it. */
void sweep_copy(struct pool *pool, float *to, const float *from, uint32_t count);

static inline struct sweep_range sweep_block(const struct sweep *sweep, uint32_t block)
{
    uint32_t first = block * sweep->block_length;
    return (struct sweep_range){first, first + MIN(sweep->block_length, sweep->count - first)};
}

static inline struct sweep_range sweep_part(const struct sweep *sweep, uint32_t part)
{
    uint32_t length = SWEEP_PART_BLOCKS * sweep->block_length, first = part * length;
    return (struct sweep_range){first, first + MIN(length, sweep->count - first)};
}

static inline struct sweep_range sweep_part_blocks(const struct sweep *sweep, uint32_t part)
{
    return (struct sweep_range){part * SWEEP_PART_BLOCKS, MIN((part + 1) * SWEEP_PART_BLOCKS, sweep->blocks)};
}
