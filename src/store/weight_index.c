#include "store/weight_index.h"

#include <stdlib.h>

/* With two, one is read while the other is used. A few more keep the disk's queue full. */
enum { FEWEST_IN_TRANSIT = 2, EXPERTS_IN_TRANSIT = 8, TRANSIT_SHARE = 8 };

void expert_ranges_set(struct expert_ranges *expert, unsigned part, struct slab slab)
{
    for (size_t i = 0; i < SLAB_RANGES; i++)
        expert->ranges[i * EXPERT_MATRICES + part] = slab.ranges[i];
}

void weight_index_free(struct weight_index *weight_index)
{
    free(weight_index->slabs.items);
    free(weight_index->experts.items);
    free(weight_index->tables.items);
}

void weight_index_allow_rows(struct weight_index *weight_index, struct slab like)
{
    for (size_t i = 0; i < SLAB_RANGES; i++)
        like.ranges[i].offset = like.ranges[i].bytes ? ALIGNMENT - 1 : 0;
    weight_index->embedding_row_span = MAX(weight_index->embedding_row_span, slab_span(&like));
}

uint64_t weight_index_slab_bytes(const struct weight_index *weight_index)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < weight_index->slabs.count; i++)
        bytes += ranges_bytes(weight_index->slabs.items[i].ranges, SLAB_RANGES);
    return bytes;
}

uint64_t weight_index_expert_bytes(const struct weight_index *weight_index)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < weight_index->experts.count; i++)
        bytes += ranges_bytes(weight_index->experts.items[i].ranges, EXPERT_RANGES);
    return bytes;
}

struct weight_totals weight_index_totals(const struct weight_index *weight_index)
{
    struct weight_totals t = {.embedding_rows = EMBEDDING_BATCH * weight_index->embedding_row_span};
    for (size_t i = 0; i < weight_index->slabs.count; i++) {
        uint64_t span = slab_span(&weight_index->slabs.items[i]);
        t.slabs += span;
        t.slot = MAX(t.slot, span);
    }
    for (size_t i = 0; i < weight_index->experts.count; i++) {
        uint64_t span = expert_span(&weight_index->experts.items[i]);
        t.experts += span;
        t.expert = MAX(t.expert, span);
    }
    t.least_for_slabs = MIN(t.slabs, FEWEST_IN_TRANSIT * t.slot);
    t.least_for_experts = MIN(t.experts, FEWEST_IN_TRANSIT * t.expert);
    return t;
}

uint64_t weight_index_smallest(const struct weight_index *weight_index)
{
    if (weight_index->resident)
        return weight_index_largest(weight_index);
    struct weight_totals t = weight_index_totals(weight_index);
    return round_up(t.embedding_rows + t.least_for_slabs + t.least_for_experts, EXTENT);
}

uint64_t weight_index_largest(const struct weight_index *weight_index)
{
    struct weight_totals t = weight_index_totals(weight_index);
    return round_up(t.embedding_rows + t.slabs + t.experts, EXTENT);
}

uint32_t weight_index_keep_order(const struct weight_index *weight_index, uint32_t *state)
{
    /* Counting with the bits reversed halves the gaps again and again. */
    for (;;) {
        uint32_t slab = 0, count = (*state)++;
        for (size_t reach = 1; reach < weight_index->slabs.count; reach *= 2, count >>= 1)
            slab = slab << 1 | (count & 1);
        if (slab < weight_index->slabs.count)
            return slab;
    }
}

/* A kept slab saves a read on every pass and a cached bundle only on some, so slabs come first. */
struct residency weight_index_residency(const struct weight_index *weight_index, uint64_t bytes)
{
    struct weight_totals t = weight_index_totals(weight_index);
    struct residency r = {.embedding_rows = t.embedding_rows};
    bytes -= t.embedding_rows;
    if (bytes >= t.slabs + t.least_for_experts) {
        r.kept = t.slabs;
        r.kept_slabs = (uint32_t)weight_index->slabs.count;
        r.cache = MIN(bytes - r.kept, t.experts);
        return r;
    }

    uint64_t spare = (bytes - t.least_for_slabs - t.least_for_experts) / TRANSIT_SHARE;
    uint64_t cache = MIN(t.least_for_experts + spare, EXPERTS_IN_TRANSIT * t.expert);
    r.ring_slots = (uint32_t)MIN(FEWEST_IN_TRANSIT + spare / MAX(t.slot, 1), RING_SLOT_LIMIT);
    r.ring = r.ring_slots * t.slot;
    for (uint32_t state = 0;; r.kept_slabs++) {
        uint64_t span = slab_span(&weight_index->slabs.items[weight_index_keep_order(weight_index, &state)]);
        if (r.kept + span + r.ring + cache > bytes)
            break;
        r.kept += span;
    }
    r.cache = MIN(bytes - r.kept - r.ring, t.experts);
    r.streamed = t.slabs - r.kept;
    return r;
}
