/* A model's weights as byte ranges of its files, and how a store divides its memory among them. */
#pragma once

#include "base/array.h"
#include "store/io/source.h"

enum { SLAB_RANGES = PLANES };

/* Consecutive rows of a dense matrix, with a range for each plane. All ranges but the first may be empty. */
struct slab {
    struct file_range ranges[SLAB_RANGES];
};

/* An expert's gate, up and down matrices, which are loaded and evicted together. Two of them may be empty. */
struct expert_ranges {
    struct file_range ranges[EXPERT_RANGES]; /* [SLAB_RANGES, EXPERT_MATRICES] */
};

void expert_ranges_set(struct expert_ranges *expert, unsigned matrix, struct slab slab);

static inline uint64_t slab_span(const struct slab *slab)
{
    return ranges_span(slab->ranges, SLAB_RANGES);
}

static inline uint64_t expert_span(const struct expert_ranges *expert)
{
    return ranges_span(expert->ranges, EXPERT_RANGES);
}

struct weight_totals {
    uint64_t slab_bytes, expert_bytes; /* in the files */
    /* The rest are bytes of memory, which include the alignment. */
    uint64_t embedding_rows, slabs, experts;
    uint64_t largest_slab, largest_expert;
    uint64_t least_for_slabs, least_for_experts; /* the least room that each kind can stream through */
};

struct weight_index {
    /* The dense weights. Every pass uses them in this order. */
    struct ARRAY_OF(struct slab) slabs;
    /* [groups, group_size]. A group is one MoE layer's experts, and a pass visits the groups in order. */
    struct ARRAY_OF(struct expert_ranges) experts;
    uint32_t group_size;
    /* The widest span of an embedding row. Rows are read on demand and not kept. */
    uint64_t embedding_row_span;
    struct ARRAY_OF(struct file_range) tables; /* the embedding tables, which hold most such rows */
    bool resident;                             /* never streamed: the smallest store holds everything */
    /* Kept as weights are added, since a store consults them each time that it changes size. */
    struct weight_totals totals;
};

static inline uint32_t weight_index_groups(const struct weight_index *weights)
{
    return weights->group_size ? (uint32_t)(weights->experts.count / weights->group_size) : 0;
}

/* An expert whose ranges lie from `place` on. */
static inline struct loaded_expert expert_at(const struct weight_index *weights, uint32_t expert,
                                             const buffer *place)
{
    struct loaded_expert loaded = {.expert = expert % weights->group_size};
    ranges_locate(weights->experts.items[expert].ranges, EXPERT_RANGES, place, loaded.data);
    return loaded;
}

bool weight_index_add_slab(struct weight_index *weights, struct slab slab, sl_error *error);
bool weight_index_add_expert(struct weight_index *weights, struct expert_ranges expert, sl_error *error);
void weight_index_free(struct weight_index *weights);

/* Makes room for embedding rows with ranges as long as those of `like`, at any alignment. */
void weight_index_allow_rows(struct weight_index *weights, struct slab like);

enum { EMBEDDING_BATCH = 32, RING_SLOT_LIMIT = 16 };

/* A store grows and shrinks in extents, which are huge pages. */
enum { EXTENT = 2 * MIB };

/* How many extents or slabs get their pages in one call: enough for the threads to share, and few enough that
 * the disk does not idle meanwhile. */
enum { POPULATE_BATCH = 16 };

struct weight_totals weight_index_totals(const struct weight_index *weights);

/* The parts of a store's memory, in the order of their addresses. */
struct residency {
    uint64_t embedding_rows, kept, ring, cache;
    uint32_t kept_slabs; /* the first ones of weight_index_keep_order */
    uint32_t ring_slots;
    uint64_t streamed; /* bytes of the slabs that are not kept */
};

/* The least memory that works, and the least that holds everything. Both are whole extents. */
uint64_t weight_index_smallest(const struct weight_index *weights);
uint64_t weight_index_largest(const struct weight_index *weights);

/* Divides `bytes`, which lie between those two sizes, so as to save the most reading. */
struct residency weight_index_residency(const struct weight_index *weights, uint64_t bytes);

/* Returns the next slab in the order in which slabs are kept. Any prefix of that order is spread evenly over
 * a pass, so the disk has work while kept slabs compute. Start with *state at zero. */
uint32_t weight_index_keep_order(const struct weight_index *weights, uint32_t *state);
