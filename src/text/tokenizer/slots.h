/* A hash index over the positions of an array, which holds the keys. A slot is four bytes: a position, and a
 * few bits of its hash that spare most comparisons. */
#pragma once

#include "base/error.h"

enum {
    SLOT_POSITION_BITS = 22,
    SLOT_POSITION_MASK = (1 << SLOT_POSITION_BITS) - 1,
    SLOTS_LIMIT = SLOT_POSITION_MASK
};

struct slots {
    uint32_t *items;
    size_t count;
    uint64_t seed; /* differs from run to run, so that no file can be made to collide */
};

struct probe {
    size_t at;
    uint32_t tag;
};

/* Makes room for the positions below `count`, which is at most SLOTS_LIMIT. */
static inline bool slots_create(struct slots *slots, size_t count, sl_error *error)
{
    slots->count = count + count / 2 + count / 4 + 1;
    slots->items = allocate(slots->count, sizeof *slots->items, error);
    slots->seed = (uintptr_t)slots->items;
    return slots->items != NULL;
}

static inline struct probe slots_probe(const struct slots *slots, uint64_t hash)
{
    return (struct probe){(hash >> 32) * slots->count >> 32, (uint32_t)hash << SLOT_POSITION_BITS};
}

/* The next position that may hold the key. False when the probe has come to a free slot. */
static inline bool slots_next(const struct slots *slots, struct probe *probe, uint32_t *position)
{
    for (uint32_t slot; (slot = slots->items[probe->at]);) {
        probe->at = probe->at + 1 == slots->count ? 0 : probe->at + 1;
        *position = (slot & SLOT_POSITION_MASK) - 1;
        if (((slot ^ probe->tag) >> SLOT_POSITION_BITS) == 0)
            return true;
    }
    return false;
}

/* Fills the free slot that the probe has come to. */
static inline void slots_put(struct slots *slots, struct probe probe, uint32_t position)
{
    slots->items[probe.at] = probe.tag | (position + 1);
}

/* Takes over the slot of the position that slots_next last gave. */
static inline void slots_replace(struct slots *slots, struct probe probe, uint32_t position)
{
    probe.at = (probe.at ? probe.at : slots->count) - 1;
    slots_put(slots, probe, position);
}
