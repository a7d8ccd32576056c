/* The slabs that every pass uses. Some are kept, each at a fixed address. The rest go through a ring of slots
 * that is refilled as soon as one is free, on into the next pass. */
#pragma once

#include "store/weight_index.h"

struct slab_home {
    uint32_t rank; /* in the order of keeping */
    bool requested;
    struct io_completion completion;
    uint64_t offset;
};

struct ring_slot {
    uint32_t slab;
    struct io_completion completion;
};

struct dense_stream {
    const struct weight_index *weight_index;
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

bool dense_stream_init(struct dense_stream *dense, const struct weight_index *weight_index,
                       struct source *source, struct device *device, buffer *memory, sl_error *error);
void dense_stream_free(struct dense_stream *dense);

/* Nothing may be in flight or lent. Slabs that stay kept stay loaded. */
void dense_stream_resize(struct dense_stream *dense, struct residency residency);

/* As store_take, but *place is the start of the slab's span. */
bool dense_stream_take(struct dense_stream *dense, uint32_t slab, bool wait, const buffer **place,
                       sl_error *error);

/* Takes back the lent slots and refills them. The device must be done with them. */
void dense_stream_recycle(struct dense_stream *dense);

/* The place of a slab that is kept and has arrived, or NULL. */
const buffer *dense_stream_peek(const struct dense_stream *dense, uint32_t slab);
