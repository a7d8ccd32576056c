/* A store holds a model's weights in one device's memory, and streams those that do not fit.
 *
 * The tiers are disk -> store on the CPU, and disk -> host cache -> store on a GPU. A store's memory is one
 * range of addresses, in which weights lie exactly as they do on disk:
 *
 *   embedding rows  read on demand, a batch at a time
 *   kept slabs      dense weights that stay in memory
 *   ring            the slots through which the other dense weights stream on every pass
 *   expert cache    the experts that are likeliest to be selected again (expert_cache.h, expert_loader.h)
 *
 * A pass borrows weights. What store_take and loader_collect lend is not overwritten until store_return.
 *
 * Before each pass a store takes all the room in its device's ledger, and it shrinks when the ledger needs
 * room back. So any other store on that ledger must be resident. A store knows byte ranges and the order of
 * their use, and nothing of transformers. Only one thread at a time may use it. */
#pragma once

#include "store/offload.h"

struct store;

/* All the arguments must outlive the store. `host` is the ledger of the host's memory. */
struct store *store_open(const struct weight_index *weights, struct source *source, struct device *device,
                         struct ledger *host, sl_error *error);
void store_close(struct store *store);

/* The heap that a weight index and its store hold. */
uint64_t store_heap_bytes(const struct weight_index *weights);

/* The whole extents that `room` in the ledger pays for. */
uint64_t store_affordable(uint64_t room);

/* Nothing may be charged to the ledger between these two. store_end_pass also cleans up after a failure. */
void store_begin_pass(struct store *store);
void store_end_pass(struct store *store);

/* Where a slab's ranges are in memory. All are NULL if the slab is not available. */
struct slab_data {
    const buffer *ranges[SLAB_RANGES];
};

/* Lends the next slab of the pass. Without `wait` it does so only if the slab is ready. With `wait`, no slab
 * may still be lent. */
bool store_take(struct store *store, uint32_t slab, bool wait, struct slab_data *data, sl_error *error);

/* Ends the loan of all slabs and experts, once the operations enqueued so far are done with them. */
void store_return(struct store *store);

/* Finds a slab in any order, if it is kept and loaded. It stays valid until the pass ends. */
struct slab_data store_peek(const struct store *store, uint32_t slab);

/* The loader through which a pass requests, prefetches and collects the store's experts. */
struct expert_loader *store_experts(struct store *store);

/* The CPU's share of a GPU's misses. It takes none until offload_init. */
struct offload *store_offload(struct store *store);

/* For a caller that waits for the device: keeps prefetches going, and fills a cache that has room for all. */
void store_work_in_background(struct store *store);

/* The least certain level of prefetch that pays, judged by the last few passes. */
enum prefetch_level store_prefetch_level(const struct store *store);

/* Reads up to EMBEDDING_BATCH embedding rows. They stay valid until the next call. */
bool store_read_embedding_rows(struct store *store, const struct slab *slabs, uint32_t count,
                               struct slab_data *data, sl_error *error);

/* What the store holds, and its running totals. `cache` is valid until the next pass, or the next charge to
 * the ledger. */
struct store_view {
    struct residency residency;
    const struct expert_cache *cache;
    struct expert_counts experts;
    double seconds_waited; /* for the disk, or for copies to the device */
};

struct store_view store_view(const struct store *store);
