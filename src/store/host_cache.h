/* The tier between the disk and a device with memory of its own: a source that brings things over the link,
 * from pinned memory of the host's. It takes what room the host's ledger has, and keeps there what the store
 * above does not.
 *
 * Of the slabs, it keeps those that the store is the last to keep. Of the bundles, it keeps all that fit.
 * When not all do, copies of what the store has are the first to go, and what the store evicts comes back
 * here. So the two caches add up. With room to spare, it keeps the snippets' tables too. */
#pragma once

#include "store/expert_cache.h"
#include "store/weight_index.h"

/* All the arguments must outlive it, and it does not close `disk`. `above` is the store's cache. */
struct source *relay_open(const struct inventory *inventory, struct source *disk, struct link *link,
                          const struct cache *above, struct ledger *ledger, sl_error *error);

/* Grows to hold what a store that is shared out like this does not. */
void relay_follow(struct source *source, struct residency residency);

/* What opening charges to the ledger. */
uint64_t relay_bytes(const struct inventory *inventory);

/* What it keeps beside such a store, given `room` in the ledger. */
struct host_pool {
    uint64_t slabs, bundles, tables;
};
struct host_pool relay_share(const struct inventory *inventory, struct residency residency, uint64_t room);
