/* Gets the bundles that a pass chooses: those in the cache at once, the others as they land. */
#pragma once

#include "store/expert_cache.h"
#include "store/weight_index.h"

/* A bundle that has arrived. */
struct loaded_expert {
    uint32_t expert; /* its number within the group */
    const buffer *data[EXPERT_RANGES];
};

enum { COLLECT_LIMIT = 16, PREFETCH_LIMIT = 64 };

/* Sure hints are read at once. Likely ones wait until the disk is about to run dry. */
enum prefetch_level { PREFETCH_NONE, PREFETCH_SURE, PREFETCH_LIKELY };

struct expert_counts {
    uint64_t uses, hits;
};

struct expert_loader {
    const struct weight_index *weight_index;
    struct source *source;
    struct device *device;
    buffer *memory;
    uint64_t populated; /* the cache fills from its start */
    struct expert_cache cache;
    struct transfer *transfers; /* for each bundle */
    struct expert_counts counts;

    /* The current group's chosen bundles that are not delivered yet. The first `placed` are pinned. */
    uint32_t *wanted;
    uint32_t wanted_count, placed;
    uint32_t *lent, lent_count; /* delivered, and pinned until they are recycled */
    /* Guesses at the next group that wait their turn, and those that are pinned: until they have landed and
     * that group has chosen. */
    enum prefetch_level level; /* PREFETCH_NONE once it has chosen */
    uint32_t hints[PREFETCH_LIMIT], hint_count;
    uint32_t guessed[PREFETCH_LIMIT], guessed_count;
};

bool loader_init(struct expert_loader *loader, const struct weight_index *weight_index, struct source *source,
                 struct device *device, sl_error *error);
void loader_free(struct expert_loader *loader);

/* The heap that a fetch holds for each bundle. */
enum { LOADER_BYTES_PER_EXPERT = 96 };

/* Waits for what is in flight, and forgets what was wanted. */
void loader_drain(struct expert_loader *loader);

/* Only when settled. A cache that moves loses its contents. */
void loader_resize(struct expert_loader *loader, buffer *memory, uint64_t bytes);

/* As store_request_experts, store_prefetch and store_collect. */
void loader_request(struct expert_loader *loader, uint32_t group, const uint32_t *choices, uint32_t steps,
                    uint32_t each);
void loader_prefetch(struct expert_loader *loader, uint32_t group, const uint32_t *choices, uint32_t count,
                     enum prefetch_level level);
bool loader_collect(struct expert_loader *loader, struct loaded_expert *out, uint32_t *count,
                    sl_error *error);

/* Notes what has landed, and starts what can be started. */
void loader_advance(struct expert_loader *loader);

/* Takes back the delivered bundles, once the device is done with them. It happens by itself when their room
 * is needed. */
void loader_recycle(struct expert_loader *loader);
