/* One tier of weights: a device's memory, filled from a source. A device with memory of its own gets a relay
 * between it and the disk.
 *
 * A store knows byte ranges and the order of their use, and nothing of what they mean. Between passes it
 * takes all the room that the device's ledger has, and gives room back when the ledger asks. Any others on
 * that ledger must be resident. Weights lie in it exactly as on disk. One thread uses a store. */
#pragma once

#include "store/expert_loader.h"

struct store;

/* All the arguments must outlive the store. `host` is the host's ledger. */
struct store *store_open(const struct weight_index *weight_index, struct source *source,
                         struct device *device, struct ledger *host, sl_error *error);
void store_close(struct store *store);

/* The heap that the inventory and a store for it hold. */
uint64_t store_heap_bytes(const struct weight_index *weight_index);

/* The whole extents that `room` in the ledger pays for. */
uint64_t store_affordable(uint64_t room);

/* Nothing may be charged to the ledger between these two. The second also cleans up after a failure. */
void store_begin_pass(struct store *store);
void store_end_pass(struct store *store);

/* Where the ranges of a slab are in memory. All are NULL if it is not at hand. */
struct slab_data {
    const buffer *ranges[SLAB_RANGES];
};

/* Lends the next slab, which without `wait` may not be at hand. To wait, return the others first. */
bool store_take(struct store *store, uint32_t slab, bool wait, struct slab_data *data, sl_error *error);

/* Returns all that is lent, once the operations enqueued so far are done with it. */
void store_return(struct store *store);

/* A slab, if it happens to be kept and loaded. It stays until the pass ends. */
struct slab_data store_peek(const struct store *store, uint32_t slab);

/* Asks for a group's bundles: `steps` rounds, oldest first, of `each` choices. */
void store_request_experts(struct store *store, uint32_t group, const uint32_t *choices, uint32_t steps,
                           uint32_t each);

/* Lends up to COLLECT_LIMIT of the chosen bundles, in any order, waiting if none has arrived. A count of
 * zero means that all were delivered. Return the last ones first. */
bool store_collect(struct store *store, struct loaded_expert *out, uint32_t *count, sl_error *error);

/* Names bundles that the next group will probably choose, best first, in place of any named before. */
void store_prefetch(struct store *store, uint32_t group, const uint32_t *choices, uint32_t count,
                    enum prefetch_level level);

/* The least certain hints that pay, going by the last few passes. */
enum prefetch_level store_prefetch_level(const struct store *store);

/* Reads up to EMBEDDING_BATCH short slabs. They stay until the next call. */
bool store_read_embedding_rows(struct store *store, const struct slab *slabs, uint32_t count,
                               struct slab_data *data, sl_error *error);

struct expert_counts store_counts(const struct store *store);

/* For the disk or the link, in all. */
double store_seconds_waited(const struct store *store);

/* What is where, until the next pass or charge. */
struct store_view {
    struct residency residency;
    const struct expert_cache *cache;
};

struct store_view store_view(const struct store *store);
