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

/* Finds the next position that may hold the key. Returns false when the probe reaches a free slot. */
static inline bool hash_index_next(const struct hash_index *index, struct hash_probe *probe,
                                   uint32_t *position)
{
    while (index->slots[probe->at]) {
        uint32_t slot = index->slots[probe->at];
        probe->at = probe->at + 1 == index->count ? 0 : probe->at + 1;
        *position = (slot & SLOT_POSITION_MASK) - 1;
        if (((slot ^ probe->tag) >> SLOT_POSITION_BITS) == 0)
            return true;
    }
    return false;
}

/* Fills the free slot that the probe has reached. */
static inline void hash_index_put(struct hash_index *index, struct hash_probe probe, uint32_t position)
{
    index->slots[probe.at] = probe.tag | (position + 1);
}

/* Overwrites the slot of the position that hash_index_next found last. */
static inline void hash_index_replace(struct hash_index *index, struct hash_probe probe, uint32_t position)
{
    probe.at = (probe.at ? probe.at : index->count) - 1;
    hash_index_put(index, probe, position);
}
