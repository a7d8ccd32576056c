/* The slabs that every pass uses. Some are kept, each at a fixed address. The rest go through a ring of slots
 * that is refilled as soon as one is free, on into the next pass. */
#pragma once

#include "store/weight_index.h"

struct slab_home {
    uint32_t rank; /* in the order of keeping */
    bool requested;
    struct arrival arrival;
    uint64_t offset;
};

struct ring_slot {
    uint32_t slab;
    struct arrival arrival;
};

struct sweep {
    const struct inventory *inventory;
    struct source *source;
    struct device *device;
    buffer *memory;
    struct slab_home *homes;
    uint32_t kept, unrequested;

    buffer *ring;
    uint64_t slot_bytes;
    uint32_t slot_count;
    uint32_t oldest, filled, lent; /* the first `lent` of the filled slots are with the caller */
    uint32_t next_slab;
    struct ring_slot slots[RING_SLOT_LIMIT];
};

bool sweep_init(struct sweep *sweep, const struct inventory *inventory, struct source *source,
                struct device *device, buffer *memory, sl_error *error);
void sweep_free(struct sweep *sweep);

/* Nothing may be in flight or lent. Slabs that stay kept stay loaded. */
void sweep_resize(struct sweep *sweep, struct residency residency);

/* As store_take, but *place is the start of the slab's span. */
bool sweep_take(struct sweep *sweep, uint32_t slab, bool wait, const buffer **place, sl_error *error);

/* Takes back the lent slots and refills them. The device must be done with them. */
void sweep_recycle(struct sweep *sweep);

/* The place of a slab that is kept and has arrived, or NULL. */
const buffer *sweep_peek(const struct sweep *sweep, uint32_t slab);
