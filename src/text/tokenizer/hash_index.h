/* An open-addressing hash index over the positions of an array. The array holds the keys, and the caller
 * compares them. A slot is 32 bits: the position plus one, below 10 bits of the hash that avoid most
 * comparisons. */
#pragma once

#include "base/error.h"

#include <xxhash.h>

enum {
    SLOT_POSITION_BITS = 22,
    SLOT_POSITION_MASK = (1 << SLOT_POSITION_BITS) - 1,
    HASH_INDEX_LIMIT = SLOT_POSITION_MASK,
};

struct hash_index {
    uint32_t *slots;
    size_t count;
    uint64_t seed; /* differs from run to run, so that a crafted file cannot force collisions */
};

struct hash_probe {
    size_t at;
    uint32_t tag;
};

/* Makes room for the positions below `count`, which is at most HASH_INDEX_LIMIT. */
static inline bool hash_index_create(struct hash_index *index, size_t count, sl_error *error)
{
    index->count = count + count / 2 + count / 4 + 1;
    index->slots = allocate(index->count, sizeof *index->slots, error);
    index->seed = (uintptr_t)index->slots;
    return index->slots != NULL;
}

static inline struct hash_probe hash_index_probe(const struct hash_index *index, const void *key, size_t size)
{
    uint64_t hash = XXH3_64bits_withSeed(key, size, index->seed);
    return (struct hash_probe){(hash >> 32) * index->count >> 32, (uint32_t)hash << SLOT_POSITION_BITS};
}

/* Moves the probe to the next slot that may hold the key. Returns false when it reaches a free one. */
static inline bool hash_index_next(const struct hash_index *index, struct hash_probe *probe,
                                   uint32_t *position)
{
    uint32_t slot;
    do {
        probe->at = probe->at + 1 == index->count ? 0 : probe->at + 1;
        slot = index->slots[probe->at];
    } while (slot && (slot ^ probe->tag) >> SLOT_POSITION_BITS);
    *position = (slot & SLOT_POSITION_MASK) - 1;
    return slot != 0;
}

/* Fills or overwrites the slot at which hash_index_next left the probe. */
static inline void hash_index_put(struct hash_index *index, struct hash_probe probe, uint32_t position)
{
    index->slots[probe.at] = probe.tag | (position + 1);
}
