/* The dense weights of a store.
 *
 * A kept slab has a fixed address, and is read once, shortly before its first use. The other slabs stream
 * through a ring of equal slots. A slot is free, being read, ready or lent to the caller, in that order. A
 * freed slot is at once refilled with the next streamed slab, even if that belongs to the next pass, so the
 * disk never idles. */
#pragma once

#include "store/weight_index.h"

struct slab_state {
    uint32_t rank; /* its place in weight_index_keep_order; it is kept if this is below `kept` */
    bool requested;
    struct io_completion completion;
    uint64_t offset;
};

struct ring_slot {
    uint32_t slab;
    struct io_completion completion;
};

struct dense_stream {
    const struct weight_index *weights;
    struct source *source;
    struct device *device;
    buffer *memory;
    struct slab_state *states;
    uint32_t kept, unrequested; /* counts of kept slabs: all, and those whose read has not started */

    buffer *ring;
    uint64_t slot_bytes;
    uint32_t slot_count;
    uint32_t oldest, filled; /* the slots in use */
    uint32_t lent;           /* how many of the oldest of them are lent */
    uint32_t next_slab;
    struct ring_slot slots[RING_SLOT_LIMIT];
};

bool dense_stream_init(struct dense_stream *dense, const struct weight_index *weights, struct source *source,
                       struct device *device, buffer *memory, sl_error *error);
void dense_stream_free(struct dense_stream *dense);

/* Nothing may be in flight or lent. Slabs that stay kept stay loaded. */
void dense_stream_resize(struct dense_stream *dense, struct residency residency);

/* Does the work of store_take. *place is the start of the slab's span, or NULL. */
bool dense_stream_take(struct dense_stream *dense, uint32_t slab, bool wait, const buffer **place,
                       sl_error *error);

/* Frees the lent slots and refills them. The device must be done with them. */
void dense_stream_recycle(struct dense_stream *dense);

/* Returns the place of a slab that is kept and loaded, or NULL. */
const buffer *dense_stream_peek(const struct dense_stream *dense, uint32_t slab);
