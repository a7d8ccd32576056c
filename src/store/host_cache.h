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
struct source *host_cache_open(const struct weight_index *weight_index, struct source *disk,
                               struct copy_queue *copies, const struct expert_cache *above,
                               struct ledger *ledger, sl_error *error);

/* Grows to hold what a store that is shared out like this does not. */
void host_cache_follow(struct source *source, struct residency residency);

/* What opening charges to the ledger. */
uint64_t host_cache_bytes(const struct weight_index *weight_index);

/* What it keeps beside such a store, given `room` in the ledger. */
struct host_residency {
    uint64_t slabs, experts, tables;
};
struct host_residency host_cache_residency(const struct weight_index *weight_index,
                                           struct residency residency, uint64_t room);
