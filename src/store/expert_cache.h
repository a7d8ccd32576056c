/* Which bundles stay in memory, and where. This is bookkeeping only: it moves no bytes.
 *
 * Every bundle, present or not, has an estimate of the chance that its group's next turn chooses it, made
 * from how lately and how often it was chosen. Bundles of any sizes share one stretch of memory, and a
 * newcomer replaces the neighbours whose next use is expected to be furthest off. Nothing ages while other
 * groups have their turns, so a cache smaller than one pass's choices still keeps the likeliest. */
#pragma once

#include "sluice.h"

#define CACHE_ABSENT UINT64_MAX

struct cache_entry {
    float recency, frequency;
    uint64_t offset; /* or CACHE_ABSENT */
    uint32_t pins;
};

struct cache_block {
    uint64_t start, end;
    uint32_t expert, group;
};

struct expert_cache {
    uint32_t group_size, group_count;
    uint32_t current_group;
    uint64_t capacity;
    struct cache_entry *entries;
    struct cache_block *blocks; /* those present, by address */
    uint32_t block_count;
    uint32_t hand; /* the block at which the last search for a place ended */
    /* If not NULL, a cache that this one feeds. Its estimates count here, and what it holds is not needed. */
    const struct expert_cache *above;
    /* If not NULL, it is told of each bundle that a newcomer is about to replace. */
    void (*replacing)(void *context, uint32_t expert);
    void *context;
};

bool expert_cache_init(struct expert_cache *cache, uint32_t group_size, uint32_t group_count,
                       sl_error *error);
void expert_cache_free(struct expert_cache *cache);

/* Evicts whatever lies beyond the new capacity. */
void expert_cache_resize(struct expert_cache *cache, uint64_t capacity);

/* Notes a group's turn: `steps` rounds, oldest first, of `each` choices numbered within the group. */
void expert_cache_note(struct expert_cache *cache, uint32_t group, const uint32_t *choices, uint32_t steps,
                       uint32_t each);

/* Gives an absent bundle an offset. False when pinned bundles leave no room. */
bool expert_cache_place(struct expert_cache *cache, uint32_t expert, uint64_t bytes);
void expert_cache_evict(struct expert_cache *cache, uint32_t expert);

static inline bool expert_cache_has(const struct expert_cache *cache, uint32_t expert)
{
    return cache->entries[expert].offset != CACHE_ABSENT;
}
