/* Loads the experts that a pass selects: cache hits at once, and misses as their reads complete. An expert
 * that is requested goes through these states:
 *
 *   waiting  a miss that has no place in the cache yet
 *   placed   pinned in the cache; its read may be in flight
 *   lent     handed out by loader_collect, and pinned until loader_recycle
 *   cached   unpinned, so the cache may evict it; after a failed read it is evicted at once
 *
 * A prefetched expert is pinned until its read has completed and its group has made its request. */
#pragma once

#include "store/expert_cache.h"
#include "store/weight_index.h"

/* An expert whose bytes are in memory. */
struct loaded_expert {
    uint32_t expert; /* its number within the group */
    const buffer *data[EXPERT_RANGES];
};

enum { COLLECT_LIMIT = 16, PREFETCH_LIMIT = 64 };

/* PREFETCH_SURE experts are read at once. PREFETCH_LIKELY ones wait until the disk is about to idle. */
enum prefetch_level { PREFETCH_NONE, PREFETCH_SURE, PREFETCH_LIKELY };

struct expert_counts {
    uint64_t uses, hits;
};

struct expert_loader {
    const struct weight_index *weights;
    struct source *source;
    struct device *device;
    buffer *memory;
    uint64_t populated; /* bytes at the start of the cache that have pages */
    struct expert_cache cache;
    struct expert_state *states; /* [groups, group_size] */
    struct expert_counts counts;

    /* Requested and not yet collected. The first `placed` of them are placed, and the rest wait. */
    uint32_t *wanted;
    uint32_t wanted_count, placed;
    uint32_t *lent, lent_count;
    /* Predictions for the next group: those that wait for the disk, and those that are pinned. */
    enum prefetch_level level; /* PREFETCH_NONE once that group has made its request */
    uint32_t queued[PREFETCH_LIMIT], queued_count;
    uint32_t prefetched[PREFETCH_LIMIT], prefetched_count;
};

bool loader_init(struct expert_loader *loader, const struct weight_index *weights, struct source *source,
                 struct device *device, sl_error *error);
void loader_free(struct expert_loader *loader);

/* The heap that a loader holds for each expert. */
enum { LOADER_BYTES_PER_EXPERT = 96 };

/* Waits for the reads in flight, and drops all requests and pins. */
void loader_drain(struct expert_loader *loader);

/* Call it only after loader_drain. A cache that moves loses its contents. */
void loader_resize(struct expert_loader *loader, buffer *memory, uint64_t bytes);

/* Requests the experts that a group's router has selected: [rows, top_k], oldest row first. */
void loader_request(struct expert_loader *loader, uint32_t group, const uint32_t *selected, uint32_t rows,
                    uint32_t top_k);

/* Lends up to COLLECT_LIMIT of the requested experts, in any order, and waits if none is ready. A count of
 * zero means that all have been collected. Call store_return between calls. */
bool loader_collect(struct expert_loader *loader, struct loaded_expert *out, uint32_t *count,
                    sl_error *error);

/* Names the experts that the next group will probably select, likeliest first. It replaces the last list. */
void loader_prefetch(struct expert_loader *loader, uint32_t group, const uint32_t *selected, uint32_t count,
                     enum prefetch_level level);

/* Polls for completed reads, and starts those that there is room for. */
void loader_advance(struct expert_loader *loader);

/* Waits for the device, and unpins the lent experts. The loader does so itself when it needs their room. */
void loader_recycle(struct expert_loader *loader);
