#include "store/expert_cache.h"

#include "base/arith.h"
#include "base/error.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* The chance of being selected blends two running averages, over about 2 tokens and about 20. On real routing
 * the hit rate is flat around these values. */
static const float RECENCY_DECAY = 0.5F, FREQUENCY_DECAY = 0.95F, RECENCY_WEIGHT = 0.3F;

/* The space left beside a new expert is usually too small to use, so a tight fit is worth a hotter victim. */
static const float WASTE_PENALTY = 4;

/* In the host cache, evicting a copy of what the GPU has is free, so small experts would take large places
 * and fragment the cache. A poor fit is therefore charged this fixed cost. */
static const float MISFIT_COST = 0.05F;

/* A search of a larger cache looks at only this many sites. The best of them is nearly the best of all. An
 * expert that can do without a place gets a shorter search, since a GPU may be waiting for the thread. */
enum { SEARCH_LIMIT = 4096, OPTIONAL_SEARCH_LIMIT = 384 };

bool expert_cache_init(struct expert_cache *cache, uint32_t group_size, uint32_t group_count, sl_error *error)
{
    size_t count = (size_t)group_size * group_count;
    *cache = (struct expert_cache){.group_size = group_size, .group_count = group_count};
    cache->entries = allocate(count, sizeof *cache->entries, error);
    cache->blocks = allocate(count, sizeof *cache->blocks, error);
    if (!cache->entries || !cache->blocks)
        return false;
    for (size_t i = 0; i < count; i++)
        cache->entries[i].offset = CACHE_ABSENT;
    return true;
}

void expert_cache_free(struct expert_cache *cache)
{
    free(cache->entries);
    free(cache->blocks);
}

/* Evicts blocks `first` up to `end`, and leaves `room` places in the list where they were. */
static void splice(struct expert_cache *cache, uint32_t first, uint32_t end, uint32_t room)
{
    for (uint32_t i = first; i < end; i++)
        cache->entries[cache->blocks[i].expert].offset = CACHE_ABSENT;
    memmove(cache->blocks + first + room, cache->blocks + end,
            (cache->block_count - end) * sizeof *cache->blocks);
    cache->block_count = cache->block_count + room - (end - first);
}

void expert_cache_resize(struct expert_cache *cache, uint64_t capacity)
{
    cache->capacity = capacity;
    uint32_t staying = cache->block_count;
    while (staying && cache->blocks[staying - 1].end > capacity)
        staying--;
    splice(cache, staying, cache->block_count, 0);
}

void expert_cache_evict(struct expert_cache *cache, uint32_t expert)
{
    for (uint32_t i = 0; expert_cache_has(cache, expert); i++)
        if (cache->blocks[i].expert == expert)
            splice(cache, i, i + 1, 0);
}

/* An average decays to zero and skips the subnormals, which are slow. */
static float decay(float average, float factor)
{
    return average > 1e-12F ? average * factor : 0;
}

void expert_cache_note(struct expert_cache *cache, uint32_t group, const uint32_t *selected, uint32_t rows,
                       uint32_t top_k)
{
    struct cache_entry *entries = cache->entries + (size_t)group * cache->group_size;
    cache->current_group = group;
    float recency = powf(RECENCY_DECAY, (float)rows), frequency = powf(FREQUENCY_DECAY, (float)rows);
    for (uint32_t i = 0; i < cache->group_size; i++) {
        entries[i].recency = decay(entries[i].recency, recency);
        entries[i].frequency = decay(entries[i].frequency, frequency);
    }
    /* A row counts as much as is left of it after the later ones. */
    recency = 1 - RECENCY_DECAY;
    frequency = 1 - FREQUENCY_DECAY;
    for (size_t row = rows; row-- && frequency;) {
        for (const uint32_t *expert = selected + row * top_k; expert < selected + (row + 1) * top_k;
             expert++) {
            entries[*expert].recency += recency;
            entries[*expert].frequency += frequency;
        }
        recency = decay(recency, RECENCY_DECAY);
        frequency = decay(frequency, FREQUENCY_DECAY);
    }
}

/* It is never zero, so that a gap is cheaper than any block. */
float expert_cache_chance(const struct expert_cache *cache, uint32_t expert)
{
    const struct cache_entry *entry = &cache->entries[expert];
    return RECENCY_WEIGHT * entry->recency + (1 - RECENCY_WEIGHT) * entry->frequency + 1e-6F;
}

static float chance_of(const struct expert_cache *cache, const struct cache_block *block)
{
    if (cache->upper && expert_cache_has(cache->upper, block->expert))
        return 1e-7F;
    return expert_cache_chance(cache->upper ? cache->upper : cache, block->expert);
}

/* One over the expected number of passes until the block's next use. It is at least chance_of. */
static float eviction_cost(const struct expert_cache *cache, const struct cache_block *block)
{
    if (cache->entries[block->expert].pins)
        return INFINITY;
    float chance = chance_of(cache, block);
    uint32_t current = (cache->upper ? cache->upper : cache)->current_group;
    uint32_t groups_ahead = block->group - current + (block->group > current ? 0 : cache->group_count);
    return chance / (1 - chance + chance * (float)groups_ahead / (float)cache->group_count);
}

static uint64_t gap_start(const struct expert_cache *cache, uint32_t before_block)
{
    return before_block ? cache->blocks[before_block - 1].end : 0;
}

static uint64_t gap_end(const struct expert_cache *cache, uint32_t before_block)
{
    return before_block < cache->block_count ? cache->blocks[before_block].start : cache->capacity;
}

/* A place for a new expert: the blocks from `first` up to `end`, with the gaps around them. */
struct cache_site {
    uint32_t first, end;
    float cost;
};

/* Finds the cheapest site of `bytes` that starts at a block from `first` up to `limit`. */
static struct cache_site search(const struct expert_cache *cache, uint32_t first, uint32_t limit,
                                uint64_t bytes)
{
    struct cache_site best = {.cost = INFINITY};
    for (; first < limit && best.cost > 0; first++) {
        uint64_t start = gap_start(cache, first);
        if (first < cache->block_count && chance_of(cache, &cache->blocks[first]) >= best.cost &&
            cache->blocks[first].start - start < bytes)
            continue;
        uint32_t end = first;
        float cost = 0;
        while (gap_end(cache, end) - start < bytes && end < cache->block_count && cost < best.cost)
            cost += eviction_cost(cache, &cache->blocks[end++]);
        uint64_t room = gap_end(cache, end) - start;
        if (room < bytes || cost >= best.cost)
            continue;
        cost *= 1 + WASTE_PENALTY * (float)(room - bytes) / (float)bytes;
        if (cache->upper && room - bytes > bytes / 16 && room - bytes < bytes / 2)
            cost += MISFIT_COST;
        if (cost < best.cost)
            best = (struct cache_site){first, end, cost};
    }
    return best;
}

static struct cache_site find_site(struct expert_cache *cache, uint64_t bytes, bool optional)
{
    uint32_t count = cache->block_count, limit = optional ? OPTIONAL_SEARCH_LIMIT : SEARCH_LIMIT;
    if (count > limit) {
        if (cache->capacity - gap_start(cache, count) >= bytes)
            return (struct cache_site){count, count, 0};
        uint32_t first = MIN(cache->search_start, count - limit);
        cache->search_start = first + limit < count ? first + limit : 0;
        struct cache_site site = search(cache, first, first + limit, bytes);
        if (site.cost < INFINITY || optional)
            return site;
    }
    return search(cache, 0, count + 1, bytes);
}

bool expert_cache_place(struct expert_cache *cache, uint32_t expert, uint64_t bytes, float worth)
{
    struct cache_site site = find_site(cache, bytes, worth < INFINITY);
    if (site.cost >= worth)
        return false;

    for (uint32_t i = site.first; cache->on_replace && i < site.end; i++)
        cache->on_replace(cache->context, cache->blocks[i].expert);
    uint64_t start = gap_start(cache, site.first);
    splice(cache, site.first, site.end, 1);
    cache->blocks[site.first] =
        (struct cache_block){start, start + bytes, expert, expert / cache->group_size};
    cache->entries[expert].offset = start;
    return true;
}
