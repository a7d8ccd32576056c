/* The host cache is the tier between the disk and a GPU's store. It is a source that copies weights to the
 * device from pinned host memory, and reads them from the disk first if it lacks them.
 *
 * It takes the room in the host's ledger, and keeps there what the store does not: first the slabs that the
 * store streams, then experts, then the embedding tables. When not all experts fit, it evicts copies of the
 * store's experts first, and takes in those that the store evicts, so that the two caches add up. */
#pragma once

#include "store/expert_cache.h"
#include "store/weight_index.h"

/* All the arguments must outlive the cache, which does not close `disk`. `upper` is the store's expert cache.
 */
struct source *host_cache_open(const struct weight_index *weights, struct source *disk, struct device *device,
                               const struct expert_cache *upper, struct ledger *ledger, sl_error *error);

/* Grows the cache to hold what a store with this residency does not. */
void host_cache_follow(struct source *source, struct residency residency);

/* Keeps an expert in the host's memory for the CPU, and starts its read if it is absent. Returns false if
 * there is no room, or if the expert is being copied. `failed` is whether that read has failed. */
bool host_cache_lend(struct source *source, uint32_t expert, struct io_completion *read);
void host_cache_give_back(struct source *source, uint32_t expert, bool failed);

/* Memory pressure may shrink the cache in the middle of a pass. It first calls this, to get its loans back.
 */
void host_cache_on_shrink(struct source *source, void (*recall)(void *context), void *context);

/* Where the cache has an expert, or NULL. */
const buffer *host_cache_find(const struct source *source, uint32_t expert);

struct link_state {
    double rate;      /* bytes a second, as the latest copies went */
    uint64_t backlog; /* bytes that are on their way */
};
struct link_state host_cache_link(const struct source *source);

/* What opening charges to the ledger. */
uint64_t host_cache_bytes(const struct weight_index *weights);

/* The bytes that the cache keeps beside a store with this residency, given `room` in the ledger. */
struct host_residency {
    uint64_t slabs, experts, tables;
};
struct host_residency host_cache_residency(const struct weight_index *weights, struct residency residency,
                                           uint64_t room);
