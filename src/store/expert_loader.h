/* Gets the bundles that a pass chooses: those in the cache at once, the others as they land. */
#pragma once

#include "store/expert_cache.h"
#include "store/weight_index.h"

/* A bundle that has arrived. */
struct delivery {
    uint32_t choice; /* its number within the group */
    const buffer *data[BUNDLE_RANGES];
};

enum { DELIVERY_LIMIT = 16, HINT_LIMIT = 64 };

/* Sure hints are read at once. Likely ones wait until the disk is about to run dry. */
enum certainty { HINTS_NONE, HINTS_SURE, HINTS_LIKELY };

struct fetch_counts {
    uint64_t uses, hits;
};

struct fetch {
    const struct inventory *inventory;
    struct source *source;
    struct device *device;
    buffer *memory;
    uint64_t populated; /* the cache fills from its start */
    struct cache cache;
    struct transfer *transfers; /* for each bundle */
    struct fetch_counts counts;

    /* The current group's chosen bundles that are not delivered yet. The first `placed` are pinned. */
    uint32_t *wanted;
    uint32_t wanted_count, placed;
    uint32_t *lent, lent_count; /* delivered, and pinned until they are recycled */
    /* Guesses at the next group that wait their turn, and those that are pinned: until they have landed and
     * that group has chosen. */
    enum certainty certainty; /* HINTS_NONE once it has chosen */
    uint32_t hints[HINT_LIMIT], hint_count;
    uint32_t guessed[HINT_LIMIT], guessed_count;
};

bool fetch_init(struct fetch *fetch, const struct inventory *inventory, struct source *source,
                struct device *device, sl_error *error);
void fetch_free(struct fetch *fetch);

/* The heap that a fetch holds for each bundle. */
enum { FETCH_BYTES_A_BUNDLE = 96 };

/* Waits for what is in flight, and forgets what was wanted. */
void fetch_settle(struct fetch *fetch);

/* Only when settled. A cache that moves loses its contents. */
void fetch_resize(struct fetch *fetch, buffer *memory, uint64_t bytes);

/* As store_choose, store_hint and store_collect. */
void fetch_choose(struct fetch *fetch, uint32_t group, const uint32_t *choices, uint32_t steps,
                  uint32_t each);
void fetch_hint(struct fetch *fetch, uint32_t group, const uint32_t *choices, uint32_t count,
                enum certainty certainty);
bool fetch_collect(struct fetch *fetch, struct delivery *out, uint32_t *count, sl_error *error);

/* Notes what has landed, and starts what can be started. */
void fetch_advance(struct fetch *fetch);

/* Takes back the delivered bundles, once the device is done with them. It happens by itself when their room
 * is needed. */
void fetch_recycle(struct fetch *fetch);
