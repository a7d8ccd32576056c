/* The expert cache's policy: which experts stay in memory, and at which offsets. It moves no bytes.
 *
 * Every expert, cached or not, has an estimate of the chance that its group selects it next, made from how
 * recently and how often it was selected. Experts of any sizes share one range of memory. A new one replaces
 * the adjacent experts whose next use is expected to be furthest off, and never a pinned one. Estimates age
 * only when their own group is visited, so a cache that is smaller than one token's experts still keeps the
 * likeliest, where LRU would never hit. */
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
    struct cache_block *blocks; /* the cached experts, by address */
    uint32_t block_count;
    uint32_t search_start; /* the block at which the next partial search starts */
    /* For the host cache, the GPU's cache. Its estimates are used, and copies of its experts are evicted
     * first. */
    const struct expert_cache *upper;
    /* Called for each expert that a new one is about to replace. May be NULL. */
    void (*on_replace)(void *context, uint32_t expert);
    void *context;
};

bool expert_cache_init(struct expert_cache *cache, uint32_t group_size, uint32_t group_count,
                       sl_error *error);
void expert_cache_free(struct expert_cache *cache);

/* Evicts whatever lies beyond the new capacity. */
void expert_cache_resize(struct expert_cache *cache, uint64_t capacity);

/* Updates the estimates with a group's routing. `selected` is [rows, top_k], oldest row first, numbered
 * within the group. */
void expert_cache_note(struct expert_cache *cache, uint32_t group, const uint32_t *selected, uint32_t rows,
                       uint32_t top_k);

/* The chance that an expert's group selects it next. */
float expert_cache_chance(const struct expert_cache *cache, uint32_t expert);

/* Gives an absent expert an offset, and evicts what was there. Returns false if pinned experts leave no room,
 * or if what it would evict is worth as much as an expert whose chance is `worth`. INFINITY evicts anything.
 */
bool expert_cache_place(struct expert_cache *cache, uint32_t expert, uint64_t bytes, float worth);
void expert_cache_evict(struct expert_cache *cache, uint32_t expert);

static inline bool expert_cache_has(const struct expert_cache *cache, uint32_t expert)
{
    return cache->entries[expert].offset != CACHE_ABSENT;
}
