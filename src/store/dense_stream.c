#include "store/dense_stream.h"

#include <stdlib.h>

/* Kept slabs are read this far ahead of their first use, so that loading overlaps the first pass. */
enum { LOAD_AHEAD = 24 };

bool sweep_init(struct sweep *sweep, const struct inventory *inventory, struct source *source,
                struct device *device, buffer *memory, sl_error *error)
{
    *sweep = (struct sweep){inventory, source, device, memory,
                            .homes = allocate(inventory->slabs.count, sizeof *sweep->homes, error)};
    if (!sweep->homes)
        return false;
    uint64_t offset = 0;
    for (uint32_t rank = 0, state = 0; rank < inventory->slabs.count; rank++) {
        uint32_t slab = inventory_keep_order(inventory, &state);
        sweep->homes[slab] = (struct slab_home){rank, .offset = offset};
        offset += slab_span(&inventory->slabs.items[slab]);
    }
    return true;
}

void sweep_free(struct sweep *sweep)
{
    free(sweep->homes);
}

static bool is_kept(const struct sweep *sweep, uint32_t slab)
{
    return sweep->homes[slab].rank < sweep->kept;
}

void sweep_resize(struct sweep *sweep, struct residency residency)
{
    sweep->kept = sweep->unrequested = residency.kept_slabs;
    for (uint32_t slab = 0; slab < sweep->inventory->slabs.count; slab++) {
        sweep->homes[slab].requested &= is_kept(sweep, slab);
        sweep->unrequested -= sweep->homes[slab].requested;
    }
    sweep->ring = buffer_at(sweep->memory, residency.kept);
    sweep->slot_count = residency.ring_slots;
    sweep->slot_bytes = residency.ring_slots ? residency.ring / residency.ring_slots : 0;
    sweep->oldest = sweep->filled = 0;
}

const buffer *sweep_peek(const struct sweep *sweep, uint32_t slab)
{
    const struct slab_home *home = &sweep->homes[slab];
    if (!home->requested || home->arrival.pending || home->arrival.failure)
        return NULL;
    return buffer_at(sweep->memory, home->offset);
}

static void start_slab(struct sweep *sweep, uint32_t slab, buffer *place, struct arrival *arrival)
{
    struct item item = {sweep->inventory->slabs.items[slab].ranges, SLAB_RANGES, ITEM_SLAB, slab};
    source_start_item(sweep->source, item, place, arrival);
}

static bool is_due(const struct sweep *sweep, uint32_t slab)
{
    return slab < sweep->inventory->slabs.count && is_kept(sweep, slab) && !sweep->homes[slab].requested;
}

static void load_batch(struct sweep *sweep, uint32_t first)
{
    struct region regions[POPULATE_BATCH] = {0};
    uint32_t slabs[POPULATE_BATCH], count = 0;
    for (uint32_t slab = first; slab < first + POPULATE_BATCH; slab++)
        if (is_due(sweep, slab)) {
            regions[count] = (struct region){buffer_at(sweep->memory, sweep->homes[slab].offset),
                                             slab_span(&sweep->inventory->slabs.items[slab])};
            slabs[count++] = slab;
        }
    sweep->device->populate(sweep->device, regions, count);
    for (uint32_t i = 0; i < count; i++) {
        struct slab_home *home = &sweep->homes[slabs[i]];
        home->requested = true;
        home->arrival = (struct arrival){0};
        start_slab(sweep, slabs[i], regions[i].start, &home->arrival);
    }
    sweep->unrequested -= count;
}

static void load_ahead(struct sweep *sweep, uint32_t first)
{
    for (uint32_t slab = first; sweep->unrequested && slab < first + LOAD_AHEAD; slab++)
        if (is_due(sweep, slab))
            load_batch(sweep, slab);
}

static uint32_t slot_index(const struct sweep *sweep, uint32_t age)
{
    return (sweep->oldest + age) % sweep->slot_count;
}

/* The cause may pass, so reads that failed ahead of their use must not fail later passes. */
static bool forget_failures(struct sweep *sweep)
{
    for (struct slab_home *home = sweep->homes; home < sweep->homes + sweep->inventory->slabs.count; home++) {
        source_finish(sweep->source, &home->arrival);
        if (home->requested && home->arrival.failure) {
            home->requested = false;
            sweep->unrequested++;
        }
    }
    for (uint32_t age = sweep->lent; age < sweep->filled; age++)
        source_finish(sweep->source, &sweep->slots[slot_index(sweep, age)].arrival);
    if (sweep->filled > sweep->lent)
        sweep->next_slab = sweep->slots[slot_index(sweep, sweep->lent)].slab;
    sweep->filled = sweep->lent;
    return false;
}

static bool take_kept(struct sweep *sweep, uint32_t slab, bool wait, const buffer **place, sl_error *error)
{
    struct slab_home *home = &sweep->homes[slab];
    if (wait && !source_await(sweep->source, &home->arrival, error))
        return forget_failures(sweep);
    *place = sweep_peek(sweep, slab);
    return true;
}

static void refill(struct sweep *sweep)
{
    uint32_t slab_count = (uint32_t)sweep->inventory->slabs.count;
    for (; sweep->filled < sweep->slot_count; sweep->filled++) {
        while (is_kept(sweep, sweep->next_slab))
            sweep->next_slab = (sweep->next_slab + 1) % slab_count;
        uint32_t index = slot_index(sweep, sweep->filled);
        sweep->slots[index] = (struct ring_slot){.slab = sweep->next_slab};
        start_slab(sweep, sweep->next_slab, buffer_at(sweep->ring, index * sweep->slot_bytes),
                   &sweep->slots[index].arrival);
        sweep->next_slab = (sweep->next_slab + 1) % slab_count;
    }
}

static void drop_oldest(struct sweep *sweep)
{
    source_finish(sweep->source, &sweep->slots[sweep->oldest].arrival);
    sweep->oldest = slot_index(sweep, 1);
    sweep->filled--;
}

/* A pass that stopped early, or wanted no logits, leaves the ring at the wrong place. */
static void seek(struct sweep *sweep, uint32_t slab)
{
    while (sweep->filled && sweep->slots[sweep->oldest].slab != slab)
        drop_oldest(sweep);
    if (!sweep->filled)
        sweep->next_slab = slab;
    refill(sweep);
}

static bool take_streamed(struct sweep *sweep, uint32_t slab, bool wait, const buffer **place,
                          sl_error *error)
{
    if (wait) {
        seek(sweep, slab);
        if (!source_await(sweep->source, &sweep->slots[sweep->oldest].arrival, error))
            return forget_failures(sweep);
    }
    /* A lent slot cannot be refilled, so most stay with the disk. */
    if (sweep->lent == sweep->filled || sweep->lent > sweep->slot_count / 4)
        return true;
    uint32_t index = slot_index(sweep, sweep->lent);
    const struct ring_slot *slot = &sweep->slots[index];
    if (slot->slab == slab && !slot->arrival.pending && !slot->arrival.failure) {
        sweep->lent++;
        *place = buffer_at(sweep->ring, index * sweep->slot_bytes);
    }
    return true;
}

static bool take(struct sweep *sweep, uint32_t slab, bool wait, const buffer **place, sl_error *error)
{
    *place = NULL;
    load_ahead(sweep, slab);
    sweep->source->poll(sweep->source);
    return is_kept(sweep, slab) ? take_kept(sweep, slab, wait, place, error)
                                : take_streamed(sweep, slab, wait, place, error);
}

/* A read that failed ahead of its use may have done so long ago, so it gets a second try. */
bool sweep_take(struct sweep *sweep, uint32_t slab, bool wait, const buffer **place, sl_error *error)
{
    for (int tries = 0; tries < 2; tries++)
        if (take(sweep, slab, wait, place, error))
            return true;
    return false;
}

void sweep_recycle(struct sweep *sweep)
{
    if (!sweep->lent)
        return;
    for (; sweep->lent; sweep->lent--)
        drop_oldest(sweep);
    refill(sweep);
    sweep->source->poll(sweep->source);
}
