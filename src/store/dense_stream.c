#include "store/dense_stream.h"

#include <stdlib.h>

/* Kept slabs are read this far ahead of their first use, so that loading overlaps the first pass. */
enum { LOAD_AHEAD = 24 };

bool dense_stream_init(struct dense_stream *dense, const struct weight_index *weights, struct source *source,
                       struct device *device, buffer *memory, sl_error *error)
{
    *dense = (struct dense_stream){.weights = weights, .source = source, .device = device, .memory = memory};
    dense->states = allocate(weights->slabs.count, sizeof *dense->states, error);
    if (!dense->states)
        return false;
    uint64_t offset = 0;
    for (uint32_t rank = 0, state = 0; rank < weights->slabs.count; rank++) {
        uint32_t slab = weight_index_keep_order(weights, &state);
        dense->states[slab] = (struct slab_state){rank, .offset = offset};
        offset += slab_span(&weights->slabs.items[slab]);
    }
    return true;
}

void dense_stream_free(struct dense_stream *dense)
{
    free(dense->states);
}

static bool is_kept(const struct dense_stream *dense, uint32_t slab)
{
    return dense->states[slab].rank < dense->kept;
}

void dense_stream_resize(struct dense_stream *dense, struct residency residency)
{
    dense->kept = dense->unrequested = residency.kept_slabs;
    for (uint32_t slab = 0; slab < dense->weights->slabs.count; slab++) {
        if (!is_kept(dense, slab))
            dense->states[slab].requested = false;
        else if (dense->states[slab].requested)
            dense->unrequested--;
    }
    dense->ring = buffer_at(dense->memory, residency.kept);
    dense->slot_count = residency.ring_slots;
    dense->slot_bytes = residency.ring_slots ? residency.ring / residency.ring_slots : 0;
    dense->oldest = dense->filled = 0;
}

const buffer *dense_stream_peek(const struct dense_stream *dense, uint32_t slab)
{
    const struct slab_state *state = &dense->states[slab];
    if (!state->requested || state->completion.pending || state->completion.failure)
        return NULL;
    return buffer_at(dense->memory, state->offset);
}

static void start_slab(struct dense_stream *dense, uint32_t slab, buffer *place,
                       struct io_completion *completion)
{
    struct io_item item = {dense->weights->slabs.items[slab].ranges, SLAB_RANGES, IO_SLAB, slab};
    source_start_item(dense->source, item, place, completion);
}

static bool needs_load(const struct dense_stream *dense, uint32_t slab)
{
    return slab < dense->weights->slabs.count && is_kept(dense, slab) && !dense->states[slab].requested;
}

static void load_batch(struct dense_stream *dense, uint32_t first)
{
    struct region regions[POPULATE_BATCH] = {0};
    uint32_t slabs[POPULATE_BATCH], count = 0;
    for (uint32_t slab = first; slab < first + POPULATE_BATCH; slab++)
        if (needs_load(dense, slab)) {
            regions[count] = (struct region){buffer_at(dense->memory, dense->states[slab].offset),
                                             slab_span(&dense->weights->slabs.items[slab])};
            slabs[count++] = slab;
        }
    dense->device->populate(dense->device, regions, count);
    for (uint32_t i = 0; i < count; i++) {
        struct slab_state *state = &dense->states[slabs[i]];
        state->requested = true;
        state->completion = (struct io_completion){0};
        start_slab(dense, slabs[i], regions[i].start, &state->completion);
    }
    dense->unrequested -= count;
}

static void load_ahead(struct dense_stream *dense, uint32_t first)
{
    for (uint32_t slab = first; dense->unrequested && slab < first + LOAD_AHEAD; slab++)
        if (needs_load(dense, slab))
            load_batch(dense, slab);
}

static uint32_t slot_index(const struct dense_stream *dense, uint32_t age)
{
    return (dense->oldest + age) % dense->slot_count;
}

/* Forgets every failed read, so that a transient error does not fail later passes too. Returns false. */
static bool reset_failed_reads(struct dense_stream *dense)
{
    for (struct slab_state *state = dense->states; state < dense->states + dense->weights->slabs.count;
         state++) {
        source_finish(dense->source, &state->completion);
        if (state->requested && state->completion.failure) {
            state->requested = false;
            dense->unrequested++;
        }
    }
    for (uint32_t age = dense->lent; age < dense->filled; age++)
        source_finish(dense->source, &dense->slots[slot_index(dense, age)].completion);
    if (dense->filled > dense->lent)
        dense->next_slab = dense->slots[slot_index(dense, dense->lent)].slab;
    dense->filled = dense->lent;
    return false;
}

static bool take_kept(struct dense_stream *dense, uint32_t slab, bool wait, const buffer **place,
                      sl_error *error)
{
    struct slab_state *state = &dense->states[slab];
    if (wait && !source_await(dense->source, &state->completion, error))
        return reset_failed_reads(dense);
    *place = dense_stream_peek(dense, slab);
    return true;
}

static void refill(struct dense_stream *dense)
{
    uint32_t slab_count = (uint32_t)dense->weights->slabs.count;
    for (; dense->filled < dense->slot_count; dense->filled++) {
        while (is_kept(dense, dense->next_slab))
            dense->next_slab = (dense->next_slab + 1) % slab_count;
        uint32_t index = slot_index(dense, dense->filled);
        dense->slots[index] = (struct ring_slot){.slab = dense->next_slab};
        start_slab(dense, dense->next_slab, buffer_at(dense->ring, index * dense->slot_bytes),
                   &dense->slots[index].completion);
        dense->next_slab = (dense->next_slab + 1) % slab_count;
    }
}

static void drop_oldest(struct dense_stream *dense)
{
    source_finish(dense->source, &dense->slots[dense->oldest].completion);
    dense->oldest = slot_index(dense, 1);
    dense->filled--;
}

/* Brings `slab` to the front of the ring. A pass that stopped early, or wanted no logits, leaves others
 * there. */
static void seek(struct dense_stream *dense, uint32_t slab)
{
    while (dense->filled && dense->slots[dense->oldest].slab != slab)
        drop_oldest(dense);
    if (!dense->filled)
        dense->next_slab = slab;
    refill(dense);
}

static bool take_streamed(struct dense_stream *dense, uint32_t slab, bool wait, const buffer **place,
                          sl_error *error)
{
    if (wait) {
        seek(dense, slab);
        if (!source_await(dense->source, &dense->slots[dense->oldest].completion, error))
            return reset_failed_reads(dense);
    }
    /* Lend only about a quarter of the ring, since the disk cannot refill a lent slot. */
    if (dense->lent == dense->filled || dense->lent > dense->slot_count / 4)
        return true;
    uint32_t index = slot_index(dense, dense->lent);
    const struct ring_slot *slot = &dense->slots[index];
    if (slot->slab == slab && !slot->completion.pending && !slot->completion.failure) {
        dense->lent++;
        *place = buffer_at(dense->ring, index * dense->slot_bytes);
    }
    return true;
}

static bool take(struct dense_stream *dense, uint32_t slab, bool wait, const buffer **place, sl_error *error)
{
    *place = NULL;
    load_ahead(dense, slab);
    dense->source->poll(dense->source);
    return is_kept(dense, slab) ? take_kept(dense, slab, wait, place, error)
                                : take_streamed(dense, slab, wait, place, error);
}

/* A failed read gets a second try, since it may have been a read-ahead that failed long ago. */
bool dense_stream_take(struct dense_stream *dense, uint32_t slab, bool wait, const buffer **place,
                       sl_error *error)
{
    for (int tries = 0; tries < 2; tries++)
        if (take(dense, slab, wait, place, error))
            return true;
    return false;
}

void dense_stream_recycle(struct dense_stream *dense)
{
    if (!dense->lent)
        return;
    for (; dense->lent; dense->lent--)
        drop_oldest(dense);
    refill(dense);
    dense->source->poll(dense->source);
}
