/* What a store holds, as byte ranges, and how a given amount of memory is best shared out among them. */
#pragma once

#include "base/array.h"
#include "store/io/source.h"

enum { SLAB_RANGES = PLANES, EXPERT_MATRICES = 3, EXPERT_RANGES = EXPERT_MATRICES * SLAB_RANGES };

/* Some rows of a matrix. All ranges but the first may be empty. */
struct slab {
    struct file_range ranges[SLAB_RANGES];
};

/* Slabs that are wanted together or not at all: an expert. Any but one of its parts may be empty. */
struct expert_ranges {
    struct file_range ranges[EXPERT_RANGES]; /* the first of each part, then the second of each, and so on */
};

void expert_ranges_set(struct expert_ranges *expert, unsigned part, struct slab slab);

static inline uint64_t slab_span(const struct slab *slab)
{
    return ranges_span(slab->ranges, SLAB_RANGES);
}

static inline uint64_t expert_span(const struct expert_ranges *expert)
{
    return ranges_span(expert->ranges, EXPERT_RANGES);
}

struct weight_index {
    /* Used on every pass, in this order. */
    struct ARRAY_OF(struct slab) slabs;
    /* In groups of `group_size`. Each pass chooses some from each group, group after group. */
    struct ARRAY_OF(struct expert_ranges) experts;
    uint32_t group_size;
    /* The widest span of a slab that is read once and not kept: a row of the embeddings. */
    uint64_t embedding_row_span;
    struct ARRAY_OF(struct file_range) tables; /* that most snippets lie in */
    bool resident; /* it is not to be streamed, so the least memory that works holds everything */
};

static inline uint32_t weight_index_groups(const struct weight_index *weight_index)
{
    return weight_index->group_size ? (uint32_t)(weight_index->experts.count / weight_index->group_size) : 0;
}

void weight_index_free(struct weight_index *weight_index);

/* Makes room for snippets with as many bytes in each range as this one, wherever they lie. */
void weight_index_allow_rows(struct weight_index *weight_index, struct slab like);

uint64_t weight_index_slab_bytes(const struct weight_index *weight_index);
uint64_t weight_index_expert_bytes(const struct weight_index *weight_index);

enum { EMBEDDING_BATCH = 32, RING_SLOT_LIMIT = 16 };

/* Memory comes and goes in huge pages. */
enum { EXTENT = 2 * MIB };

/* Extents or slabs that get their pages together: enough for the threads to share, and few enough that the
 * disk has work meanwhile. */
enum { POPULATE_BATCH = 16 };

/* Spans, added up. */
struct weight_totals {
    uint64_t embedding_rows, slabs, experts;
    uint64_t slot, expert; /* the largest of each kind */
    uint64_t least_for_slabs, least_for_experts;
};

struct weight_totals weight_index_totals(const struct weight_index *weight_index);

/* The parts of a store's memory, in the order of their addresses. */
struct residency {
    uint64_t embedding_rows, kept, ring, cache;
    uint32_t kept_slabs; /* the first so many in the order of weight_index_keep_order */
    uint32_t ring_slots;
    uint64_t streamed; /* bytes of the slabs that are not kept */
};

/* The least memory that works, and the least that holds everything. Both are whole extents. */
uint64_t weight_index_smallest(const struct weight_index *weight_index);
uint64_t weight_index_largest(const struct weight_index *weight_index);

/* Spends `bytes`, which lie between those two, where they save the most reading. */
struct residency weight_index_residency(const struct weight_index *weight_index, uint64_t bytes);

/* Steps through all slabs so that those visited so far are always spread evenly over a pass. Then the disk
 * has work while kept slabs compute. Start with *state at zero. */
uint32_t weight_index_keep_order(const struct weight_index *weight_index, uint32_t *state);
