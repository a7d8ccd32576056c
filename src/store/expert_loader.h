/* Loads the experts that a pass selects: cache hits at once, and misses as their reads complete. An expert
 * that is requested goes through these states:
 *
 *   waiting  a miss that has no place in the cache yet
 *   placed   pinned in the cache; its read may be in flight
 *   lent     handed out by loader_collect, and pinned until loader_recycle
 *   cached   unpinned, so the cache may evict it; after a failed read it is evicted at once
 *
 * A prefetched expert is pinned until its read has completed and its group has made its request. One that
 * is loaded in the background is pinned until its read has completed. */
#pragma once

#include "store/expert_cache.h"
#include "store/expert_table.h"

enum { PREFETCH_LIMIT = 64, BACKGROUND_LIMIT = 4 };

/* PREFETCH_SURE experts are read at once. PREFETCH_LIKELY ones wait until the disk is about to idle.
 * PREFETCH_GROUP is loader_prefetch_group's. */
enum prefetch_level { PREFETCH_NONE, PREFETCH_SURE, PREFETCH_LIKELY, PREFETCH_GROUP };

struct expert_counts {
    uint64_t uses, hits;
    uint64_t offloaded; /* misses that the CPU ran beside a GPU */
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
    struct expert_table table;
    const buffer **places; /* [group_size], for updates of the table */
    bool published;        /* the device runs the next request's listed experts unasked */

    /* Requested and not yet collected. The first `placed` of them are placed, and the rest wait. */
    uint32_t *wanted;
    uint32_t wanted_count, placed;
    uint32_t *lent, lent_count;
    /* Predictions for the next group: those that wait for the disk, and those that are pinned. */
    enum prefetch_level level; /* PREFETCH_NONE once that group has made its request */
    uint32_t *queued, queued_count;
    uint32_t *prefetched, prefetched_count;
    uint32_t background[BACKGROUND_LIMIT], background_count;
    uint32_t next_to_fill;
};

bool loader_init(struct expert_loader *loader, const struct weight_index *weights, struct source *source,
                 struct device *device, sl_error *error);
void loader_free(struct expert_loader *loader);

/* The heap that a loader holds for each expert, and besides for each expert of one group. */
enum { LOADER_BYTES_PER_EXPERT = 96, LOADER_BYTES_PER_GROUP_MEMBER = 112 };

/* Waits for the reads in flight, and drops all requests and pins, except those of the background. */
void loader_drain(struct expert_loader *loader);

/* Call it only after loader_drain. A cache that moves loses its contents. */
void loader_resize(struct expert_loader *loader, buffer *memory, uint64_t bytes);

/* Whether the cache has room for every expert. */
bool loader_fits_all(const struct expert_loader *loader);

/* Whether it has, and all of this group's are loaded. The group then needs no request. */
bool loader_has_group(const struct expert_loader *loader, uint32_t group);
void loader_count_hits(struct expert_loader *loader, uint32_t experts);

/* Returns a table of the group's loaded experts, for a device with memory of its own. The caller must run
 * that table before it does anything else with the loader. The group's request then leaves those experts out.
 */
const buffer *loader_publish(struct expert_loader *loader, uint32_t group);

/* Requests the experts that a group's router has selected: [rows, top_k], oldest row first. The device must
 * be through with all earlier groups. The reads start with loader_advance or loader_collect. */
void loader_request(struct expert_loader *loader, uint32_t group, const uint32_t *selected, uint32_t rows,
                    uint32_t top_k);

/* Lends up to `limit` of the requested experts that are ready, in any order. If there are none but
 * wanted_count is not zero, wait for the source. Call store_return between calls. */
bool loader_collect(struct expert_loader *loader, struct loaded_expert *out, uint32_t limit, uint32_t *count,
                    sl_error *error);

/* Names the experts that the next group will probably select, likeliest first. It replaces the last list. */
void loader_prefetch(struct expert_loader *loader, uint32_t group, const uint32_t *selected, uint32_t count,
                     enum prefetch_level level);

/* Likewise, for a pass that will select most of the group. The reads start with loader_advance, so that the
 * caller can first give its device some work. */
void loader_prefetch_group(struct expert_loader *loader, uint32_t group);

/* Starts to load an absent expert for later passes, if there is a place that is worth less. */
void loader_load_in_background(struct expert_loader *loader, uint32_t expert, float worth);

/* Where all experts fit, this loads the next that no pass has selected yet. */
void loader_fill(struct expert_loader *loader);

/* Polls for completed reads, and starts those that there is room for. */
void loader_advance(struct expert_loader *loader);

/* Waits for the device, and unpins the lent experts. The loader does so itself when it needs their room. */
void loader_recycle(struct expert_loader *loader);
