#include "store/expert_loader.h"

#include <stdlib.h>
#include <string.h>

/* Enough to keep the disk busy, and few enough that a prefill recycles them and leaves the cache alone. */
enum { MISSES_AT_ONCE = 32 };

struct transfer {
    struct io_completion completion;
    bool wanted;
    bool fresh; /* read, and not delivered since */
};

_Static_assert(sizeof(struct transfer) + sizeof(struct cache_entry) + sizeof(struct cache_block) + 16 <=
                   LOADER_BYTES_PER_EXPERT,
               "the plan counts on this");

static void hand_back(void *context, uint32_t expert)
{
    struct expert_loader *loader = context;
    loader->source->take_back(loader->source, expert,
                              buffer_at(loader->memory, loader->cache.entries[expert].offset));
}

bool loader_init(struct expert_loader *loader, const struct weight_index *weight_index, struct source *source,
                 struct device *device, sl_error *error)
{
    uint32_t size = weight_index->group_size, count = (uint32_t)weight_index->experts.count;
    *loader = (struct expert_loader){weight_index,
                                     source,
                                     device,
                                     .transfers = allocate(count, sizeof *loader->transfers, error),
                                     .wanted = allocate(size, sizeof *loader->wanted, error),
                                     .lent = allocate(size, sizeof *loader->lent, error)};
    if (!loader->transfers || !loader->wanted || !loader->lent ||
        !expert_cache_init(&loader->cache, size, weight_index_groups(weight_index), error))
        return false;
    loader->cache.replacing = source->take_back ? hand_back : NULL;
    loader->cache.context = loader;
    return true;
}

void loader_free(struct expert_loader *loader)
{
    expert_cache_free(&loader->cache);
    free(loader->transfers);
    free(loader->wanted);
    free(loader->lent);
}

static void remove_at(uint32_t *list, uint32_t *count, uint32_t index)
{
    memmove(list + index, list + index + 1, (--*count - index) * sizeof *list);
}

static void unpin(struct expert_loader *loader, uint32_t expert)
{
    if (--loader->cache.entries[expert].pins == 0 && loader->transfers[expert].completion.failure)
        expert_cache_evict(&loader->cache, expert);
}

static void populate_next(struct expert_loader *loader)
{
    struct region regions[POPULATE_BATCH];
    uint32_t count = 0;
    while (count < POPULATE_BATCH && loader->populated < loader->cache.capacity) {
        uint64_t bytes = MIN(EXTENT, loader->cache.capacity - loader->populated);
        regions[count++] = (struct region){buffer_at(loader->memory, loader->populated), bytes};
        loader->populated += bytes;
    }
    loader->device->populate(loader->device, regions, count);
}

/* Pins a bundle, and reads it if it is absent. False when there is no room for now. */
static bool bring_in(struct expert_loader *loader, uint32_t index)
{
    if (!expert_cache_has(&loader->cache, index)) {
        const struct expert_ranges *expert = &loader->weight_index->experts.items[index];
        if (!expert_cache_place(&loader->cache, index, expert_span(expert)))
            return false;
        struct transfer *transfer = &loader->transfers[index];
        transfer->completion = (struct io_completion){0};
        transfer->fresh = true;
        uint64_t offset = loader->cache.entries[index].offset;
        while (loader->populated < offset + expert_span(expert))
            populate_next(loader);
        source_start_item(loader->source, (struct io_item){expert->ranges, EXPERT_RANGES, ITEM_EXPERT, index},
                          buffer_at(loader->memory, offset), &transfer->completion);
        loader->source->poll(loader->source);
    }
    loader->cache.entries[index].pins++;
    return true;
}

static void start_misses(struct expert_loader *loader)
{
    uint32_t misses = 0;
    for (uint32_t i = 0; i < loader->placed; i++)
        misses += loader->transfers[loader->wanted[i]].fresh;
    for (; loader->placed < loader->wanted_count && misses < MISSES_AT_ONCE; misses++, loader->placed++)
        if (!bring_in(loader, loader->wanted[loader->placed]))
            return;
}

static void release_guesses(struct expert_loader *loader)
{
    for (uint32_t i = loader->guessed_count; loader->level == PREFETCH_NONE && i--;)
        if (!loader->transfers[loader->guessed[i]].completion.pending) {
            unpin(loader, loader->guessed[i]);
            remove_at(loader->guessed, &loader->guessed_count, i);
        }
}

/* Whether no more is in flight than the reads of one bundle like this. */
static bool is_running_dry(const struct expert_loader *loader, uint32_t expert)
{
    uint32_t reads = 0;
    for (size_t i = 0; i < EXPERT_RANGES; i++)
        reads += loader->weight_index->experts.items[expert].ranges[i].bytes > 0;
    return loader->source->in_flight <= reads;
}

static void start_guesses(struct expert_loader *loader)
{
    while (loader->hint_count && loader->placed == loader->wanted_count &&
           loader->guessed_count < PREFETCH_LIMIT &&
           (loader->level == PREFETCH_SURE || is_running_dry(loader, loader->hints[0])) &&
           bring_in(loader, loader->hints[0])) {
        loader->guessed[loader->guessed_count++] = loader->hints[0];
        remove_at(loader->hints, &loader->hint_count, 0);
    }
}

void loader_advance(struct expert_loader *loader)
{
    loader->source->poll(loader->source);
    release_guesses(loader);
    start_misses(loader);
    start_guesses(loader);
}

void loader_request(struct expert_loader *loader, uint32_t group, const uint32_t *choices, uint32_t steps,
                    uint32_t each)
{
    uint32_t first = group * loader->weight_index->group_size, end = first + loader->weight_index->group_size;
    loader_recycle(loader);
    expert_cache_note(&loader->cache, group, choices, steps, each);
    loader->hint_count = 0;
    loader->level = PREFETCH_NONE;
    for (size_t i = 0; i < (size_t)steps * each; i++)
        loader->transfers[first + choices[i]].wanted = true;

    /* Pin all that are present before any miss looks for a victim. */
    for (uint32_t expert = first; expert < end; expert++)
        if (loader->transfers[expert].wanted && expert_cache_has(&loader->cache, expert)) {
            loader->transfers[expert].wanted = false;
            loader->cache.entries[expert].pins++;
            loader->wanted[loader->wanted_count++] = expert;
            loader->counts.hits += !loader->transfers[expert].fresh;
        }
    loader->placed = loader->wanted_count;
    for (uint32_t expert = first; expert < end; expert++)
        if (loader->transfers[expert].wanted) {
            loader->transfers[expert].wanted = false;
            loader->wanted[loader->wanted_count++] = expert;
        }
    loader->counts.uses += loader->wanted_count;
    loader_advance(loader);
}

static bool is_hinted(const struct expert_loader *loader, uint32_t expert)
{
    for (uint32_t i = 0; i < loader->hint_count; i++)
        if (loader->hints[i] == expert)
            return true;
    return false;
}

void loader_prefetch(struct expert_loader *loader, uint32_t group, const uint32_t *choices, uint32_t count,
                     enum prefetch_level level)
{
    /* Pinned guesses must not keep a miss from finding room. */
    if (loader->placed < loader->wanted_count)
        return;
    loader->level = level;
    loader->hint_count = 0;
    for (uint32_t i = 0; i < count && loader->hint_count < PREFETCH_LIMIT; i++) {
        uint32_t expert = group * loader->weight_index->group_size + choices[i];
        if (!expert_cache_has(&loader->cache, expert) && !is_hinted(loader, expert))
            loader->hints[loader->hint_count++] = expert;
    }
    loader_advance(loader);
}

static struct loaded_expert deliver(struct expert_loader *loader, uint32_t wanted_index)
{
    uint32_t expert = loader->wanted[wanted_index];
    remove_at(loader->wanted, &loader->wanted_count, wanted_index);
    loader->placed--;
    loader->lent[loader->lent_count++] = expert;
    loader->transfers[expert].fresh = false;

    struct loaded_expert loaded = {.expert = expert % loader->weight_index->group_size};
    ranges_locate(loader->weight_index->experts.items[expert].ranges, EXPERT_RANGES,
                  buffer_at(loader->memory, loader->cache.entries[expert].offset), loaded.data);
    return loaded;
}

bool loader_collect(struct expert_loader *loader, struct loaded_expert *out, uint32_t *count, sl_error *error)
{
    *count = 0;
    while (loader->wanted_count) {
        if (loader->placed < loader->wanted_count)
            loader_recycle(loader);
        loader_advance(loader);
        /* From the back, where the misses are: using those lets the next ones start. */
        for (uint32_t i = loader->placed; i-- && *count < COLLECT_LIMIT;) {
            const struct io_completion *completion = &loader->transfers[loader->wanted[i]].completion;
            if (completion->pending)
                continue;
            if (!source_await(loader->source, completion, error))
                return false;
            out[(*count)++] = deliver(loader, i);
        }
        if (*count)
            break;
        if (loader->source->in_flight)
            loader->source->wait(loader->source);
    }
    return true;
}

void loader_recycle(struct expert_loader *loader)
{
    if (loader->lent_count)
        device_finish(loader->device);
    while (loader->lent_count)
        unpin(loader, loader->lent[--loader->lent_count]);
}

static void abandon(struct expert_loader *loader, const uint32_t *experts, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        source_finish(loader->source, &loader->transfers[experts[i]].completion);
        unpin(loader, experts[i]);
    }
}

void loader_drain(struct expert_loader *loader)
{
    loader_recycle(loader);
    abandon(loader, loader->wanted, loader->placed);
    abandon(loader, loader->guessed, loader->guessed_count);
    loader->wanted_count = loader->placed = loader->hint_count = loader->guessed_count = 0;
    loader->level = PREFETCH_NONE;
}

void loader_resize(struct expert_loader *loader, buffer *memory, uint64_t bytes)
{
    if (memory != loader->memory)
        expert_cache_resize(&loader->cache, 0);
    loader->populated = MIN(loader->populated, MIN(loader->cache.capacity, bytes));
    loader->memory = memory;
    expert_cache_resize(&loader->cache, bytes);
}
