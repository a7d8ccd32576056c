#include "store/weight_index.h"

#include <stdlib.h>

/* With two, one is read while the other is used. A few more keep the disk's queue full. */
enum { FEWEST_IN_TRANSIT = 2, BUNDLES_IN_TRANSIT = 8, TRANSIT_SHARE = 8 };

void bundle_put(struct bundle *bundle, unsigned part, struct slab slab)
{
    for (size_t i = 0; i < SLAB_RANGES; i++)
        bundle->ranges[i * BUNDLE_PARTS + part] = slab.ranges[i];
}

void inventory_free(struct inventory *inventory)
{
    free(inventory->slabs.items);
    free(inventory->bundles.items);
    free(inventory->tables.items);
}

void inventory_allow_snippets(struct inventory *inventory, struct slab like)
{
    for (size_t i = 0; i < SLAB_RANGES; i++)
        like.ranges[i].offset = like.ranges[i].bytes ? ALIGNMENT - 1 : 0;
    inventory->snippet_span = MAX(inventory->snippet_span, slab_span(&like));
}

uint64_t inventory_slab_bytes(const struct inventory *inventory)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < inventory->slabs.count; i++)
        bytes += ranges_bytes(inventory->slabs.items[i].ranges, SLAB_RANGES);
    return bytes;
}

uint64_t inventory_bundle_bytes(const struct inventory *inventory)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < inventory->bundles.count; i++)
        bytes += ranges_bytes(inventory->bundles.items[i].ranges, BUNDLE_RANGES);
    return bytes;
}

struct totals inventory_totals(const struct inventory *inventory)
{
    struct totals t = {.snippets = SNIPPET_BATCH * inventory->snippet_span};
    for (size_t i = 0; i < inventory->slabs.count; i++) {
        uint64_t span = slab_span(&inventory->slabs.items[i]);
        t.slabs += span;
        t.slot = MAX(t.slot, span);
    }
    for (size_t i = 0; i < inventory->bundles.count; i++) {
        uint64_t span = bundle_span(&inventory->bundles.items[i]);
        t.bundles += span;
        t.bundle = MAX(t.bundle, span);
    }
    t.least_for_slabs = MIN(t.slabs, FEWEST_IN_TRANSIT * t.slot);
    t.least_for_bundles = MIN(t.bundles, FEWEST_IN_TRANSIT * t.bundle);
    return t;
}

uint64_t inventory_smallest(const struct inventory *inventory)
{
    if (inventory->resident)
        return inventory_largest(inventory);
    struct totals t = inventory_totals(inventory);
    return round_up(t.snippets + t.least_for_slabs + t.least_for_bundles, EXTENT);
}

uint64_t inventory_largest(const struct inventory *inventory)
{
    struct totals t = inventory_totals(inventory);
    return round_up(t.snippets + t.slabs + t.bundles, EXTENT);
}

uint32_t inventory_keep_order(const struct inventory *inventory, uint32_t *state)
{
    /* Counting with the bits reversed halves the gaps again and again. */
    for (;;) {
        uint32_t slab = 0, count = (*state)++;
        for (size_t reach = 1; reach < inventory->slabs.count; reach *= 2, count >>= 1)
            slab = slab << 1 | (count & 1);
        if (slab < inventory->slabs.count)
            return slab;
    }
}

/* A kept slab saves a read on every pass and a cached bundle only on some, so slabs come first. */
struct residency inventory_share(const struct inventory *inventory, uint64_t bytes)
{
    struct totals t = inventory_totals(inventory);
    struct residency r = {.snippets = t.snippets};
    bytes -= t.snippets;
    if (bytes >= t.slabs + t.least_for_bundles) {
        r.kept = t.slabs;
        r.kept_slabs = (uint32_t)inventory->slabs.count;
        r.cache = MIN(bytes - r.kept, t.bundles);
        return r;
    }

    uint64_t spare = (bytes - t.least_for_slabs - t.least_for_bundles) / TRANSIT_SHARE;
    uint64_t cache = MIN(t.least_for_bundles + spare, BUNDLES_IN_TRANSIT * t.bundle);
    r.ring_slots = (uint32_t)MIN(FEWEST_IN_TRANSIT + spare / MAX(t.slot, 1), RING_SLOT_LIMIT);
    r.ring = r.ring_slots * t.slot;
    for (uint32_t state = 0;; r.kept_slabs++) {
        uint64_t span = slab_span(&inventory->slabs.items[inventory_keep_order(inventory, &state)]);
        if (r.kept + span + r.ring + cache > bytes)
            break;
        r.kept += span;
    }
    r.cache = MIN(bytes - r.kept - r.ring, t.bundles);
    r.streamed = t.slabs - r.kept;
    return r;
}
