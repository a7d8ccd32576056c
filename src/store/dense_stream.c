#include "store/dense_stream.h"

#include <stdlib.h>

/* Kept slabs are read this far ahead of their first use, so that loading overlaps the first pass. */
enum { LOAD_AHEAD = 24 };

bool dense_stream_init(struct dense_stream *dense, const struct weight_index *weight_index,
                       struct source *source, struct device *device, buffer *memory, sl_error *error)
{
    *dense = (struct dense_stream){weight_index, source, device, memory,
                                   .homes = allocate(weight_index->slabs.count, sizeof *dense->homes, error)};
    if (!dense->homes)
        return false;
    uint64_t offset = 0;
    for (uint32_t rank = 0, state = 0; rank < weight_index->slabs.count; rank++) {
        uint32_t slab = weight_index_keep_order(weight_index, &state);
        dense->homes[slab] = (struct slab_home){rank, .offset = offset};
        offset += slab_span(&weight_index->slabs.items[slab]);
    }
    return true;
}

void dense_stream_free(struct dense_stream *dense)
{
    free(dense->homes);
}

static bool is_kept(const struct dense_stream *dense, uint32_t slab)
{
    return dense->homes[slab].rank < dense->kept;
}

void dense_stream_resize(struct dense_stream *dense, struct residency residency)
{
    dense->kept = dense->unrequested = residency.kept_slabs;
    for (uint32_t slab = 0; slab < dense->weight_index->slabs.count; slab++) {
        dense->homes[slab].requested &= is_kept(dense, slab);
        dense->unrequested -= dense->homes[slab].requested;
    }
    dense->ring = buffer_at(dense->memory, residency.kept);
    dense->slot_count = residency.ring_slots;
    dense->slot_bytes = residency.ring_slots ? residency.ring / residency.ring_slots : 0;
    dense->oldest = dense->filled = 0;
}

const buffer *dense_stream_peek(const struct dense_stream *dense, uint32_t slab)
{
    const struct slab_home *home = &dense->homes[slab];
    if (!home->requested || home->completion.pending || home->completion.failure)
        return NULL;
    return buffer_at(dense->memory, home->offset);
}

static void start_slab(struct dense_stream *dense, uint32_t slab, buffer *place,
                       struct io_completion *completion)
{
    struct io_item item = {dense->weight_index->slabs.items[slab].ranges, SLAB_RANGES, ITEM_SLAB, slab};
    source_start_item(dense->source, item, place, completion);
}

static bool is_due(const struct dense_stream *dense, uint32_t slab)
{
    return slab < dense->weight_index->slabs.count && is_kept(dense, slab) && !dense->homes[slab].requested;
}

static void load_batch(struct dense_stream *dense, uint32_t first)
{
    struct region regions[POPULATE_BATCH] = {0};
    uint32_t slabs[POPULATE_BATCH], count = 0;
    for (uint32_t slab = first; slab < first + POPULATE_BATCH; slab++)
        if (is_due(dense, slab)) {
            regions[count] = (struct region){buffer_at(dense->memory, dense->homes[slab].offset),
                                             slab_span(&dense->weight_index->slabs.items[slab])};
            slabs[count++] = slab;
        }
    dense->device->populate(dense->device, regions, count);
    for (uint32_t i = 0; i < count; i++) {
        struct slab_home *home = &dense->homes[slabs[i]];
        home->requested = true;
        home->completion = (struct io_completion){0};
        start_slab(dense, slabs[i], regions[i].start, &home->completion);
    }
    dense->unrequested -= count;
}

static void load_ahead(struct dense_stream *dense, uint32_t first)
{
    for (uint32_t slab = first; dense->unrequested && slab < first + LOAD_AHEAD; slab++)
        if (is_due(dense, slab))
            load_batch(dense, slab);
}

static uint32_t slot_index(const struct dense_stream *dense, uint32_t age)
{
    return (dense->oldest + age) % dense->slot_count;
}

/* The cause may pass, so reads that failed ahead of their use must not fail later passes. */
static bool forget_failures(struct dense_stream *dense)
{
    for (struct slab_home *home = dense->homes; home < dense->homes + dense->weight_index->slabs.count;
         home++) {
        source_finish(dense->source, &home->completion);
        if (home->requested && home->completion.failure) {
            home->requested = false;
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
    struct slab_home *home = &dense->homes[slab];
    if (wait && !source_await(dense->source, &home->completion, error))
        return forget_failures(dense);
    *place = dense_stream_peek(dense, slab);
    return true;
}

static void refill(struct dense_stream *dense)
{
    uint32_t slab_count = (uint32_t)dense->weight_index->slabs.count;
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

/* A pass that stopped early, or wanted no logits, leaves the ring at the wrong place. */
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
            return forget_failures(dense);
    }
    /* A lent slot cannot be refilled, so most stay with the disk. */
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

/* A read that failed ahead of its use may have done so long ago, so it gets a second try. */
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
