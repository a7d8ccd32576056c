/* What a store holds, as byte ranges, and how a given amount of memory is best shared out among them. */
#pragma once

#include "base/array.h"
#include "store/io/source.h"

enum { SLAB_RANGES = PLANES, BUNDLE_PARTS = 3, BUNDLE_RANGES = BUNDLE_PARTS * SLAB_RANGES };

/* Some rows of a matrix. All ranges but the first may be empty. */
struct slab {
    struct range ranges[SLAB_RANGES];
};

/* Slabs that are wanted together or not at all: an expert. Any but one of its parts may be empty. */
struct bundle {
    struct range ranges[BUNDLE_RANGES]; /* the first of each part, then the second of each, and so on */
};

void bundle_put(struct bundle *bundle, unsigned part, struct slab slab);

static inline uint64_t slab_span(const struct slab *slab)
{
    return ranges_span(slab->ranges, SLAB_RANGES);
}

static inline uint64_t bundle_span(const struct bundle *bundle)
{
    return ranges_span(bundle->ranges, BUNDLE_RANGES);
}

struct inventory {
    /* Used on every pass, in this order. */
    struct ARRAY_OF(struct slab) slabs;
    /* In groups of `group_size`. Each pass chooses some from each group, group after group. */
    struct ARRAY_OF(struct bundle) bundles;
    uint32_t group_size;
    /* The widest span of a slab that is read once and not kept: a row of the embeddings. */
    uint64_t snippet_span;
    struct ARRAY_OF(struct range) tables; /* that most snippets lie in */
    bool resident; /* it is not to be streamed, so the least memory that works holds everything */
};

static inline uint32_t inventory_groups(const struct inventory *inventory)
{
    return inventory->group_size ? (uint32_t)(inventory->bundles.count / inventory->group_size) : 0;
}

void inventory_free(struct inventory *inventory);

/* Makes room for snippets with as many bytes in each range as this one, wherever they lie. */
void inventory_allow_snippets(struct inventory *inventory, struct slab like);

uint64_t inventory_slab_bytes(const struct inventory *inventory);
uint64_t inventory_bundle_bytes(const struct inventory *inventory);

enum { SNIPPET_BATCH = 32, RING_SLOT_LIMIT = 16 };

/* Memory comes and goes in huge pages. */
enum { EXTENT = 2 * MIB };

/* Extents or slabs that get their pages together: enough for the threads to share, and few enough that the
 * disk has work meanwhile. */
enum { POPULATE_BATCH = 16 };

/* Spans, added up. */
struct totals {
    uint64_t snippets, slabs, bundles;
    uint64_t slot, bundle; /* the largest of each kind */
    uint64_t least_for_slabs, least_for_bundles;
};

struct totals inventory_totals(const struct inventory *inventory);

/* The parts of a store's memory, in the order of their addresses. */
struct residency {
    uint64_t snippets, kept, ring, cache;
    uint32_t kept_slabs; /* the first so many in the order of inventory_keep_order */
    uint32_t ring_slots;
    uint64_t streamed; /* bytes of the slabs that are not kept */
};

/* The least memory that works, and the least that holds everything. Both are whole extents. */
uint64_t inventory_smallest(const struct inventory *inventory);
uint64_t inventory_largest(const struct inventory *inventory);

/* Spends `bytes`, which lie between those two, where they save the most reading. */
struct residency inventory_share(const struct inventory *inventory, uint64_t bytes);

/* Steps through all slabs so that those visited so far are always spread evenly over a pass. Then the disk
 * has work while kept slabs compute. Start with *state at zero. */
uint32_t inventory_keep_order(const struct inventory *inventory, uint32_t *state);
