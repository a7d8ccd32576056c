#include "store/expert_loader.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* The most misses that are placed at once: enough to keep the disk busy, and few enough that a prefill reuses
 * their places and spares the rest of the cache. */
enum { MISSES_AT_ONCE = 32 };

/* The most reads in flight for a whole group's prefetch. What it has not started when the group has selected,
 * the CPU may still take. */
enum { GROUP_PREFETCHES_AT_ONCE = 24 };

struct expert_state {
    struct io_completion completion;
    bool wanted;
    bool unused; /* read, and not lent since, so its first use counts as a miss */
};

_Static_assert(sizeof(struct expert_state) + sizeof(struct cache_entry) + sizeof(struct cache_block) + 24 <=
                   LOADER_BYTES_PER_EXPERT,
               "the plan counts on this");

static void on_replace(void *context, uint32_t expert)
{
    struct expert_loader *loader = context;
    expert_table_withdraw(&loader->table, expert);
    loader->source->write_back(loader->source, expert,
                               buffer_at(loader->memory, loader->cache.entries[expert].offset));
}

bool loader_init(struct expert_loader *loader, const struct weight_index *weights, struct source *source,
                 struct device *device, sl_error *error)
{
    uint32_t size = weights->group_size, count = (uint32_t)weights->experts.count;
    *loader = (struct expert_loader){.weights = weights, .source = source, .device = device};
    loader->states = allocate(count, sizeof *loader->states, error);
    loader->places = allocate(size, sizeof *loader->places, error);
    loader->wanted = allocate(size, sizeof *loader->wanted, error);
    loader->lent = allocate(size, sizeof *loader->lent, error);
    loader->queued = allocate(MAX(size, PREFETCH_LIMIT), sizeof *loader->queued, error);
    loader->prefetched = allocate(MAX(size, PREFETCH_LIMIT), sizeof *loader->prefetched, error);
    if (!loader->states || !loader->places || !loader->wanted || !loader->lent || !loader->queued ||
        !loader->prefetched || !expert_cache_init(&loader->cache, size, weight_index_groups(weights), error))
        return false;
    loader->cache.on_replace = source->write_back ? on_replace : NULL;
    loader->cache.context = loader;
    return expert_table_init(&loader->table, weights, device, error);
}

void loader_free(struct expert_loader *loader)
{
    expert_table_free(&loader->table);
    expert_cache_free(&loader->cache);
    free(loader->states);
    free(loader->places);
    free(loader->wanted);
    free(loader->lent);
    free(loader->queued);
    free(loader->prefetched);
}

static void remove_at(uint32_t *list, uint32_t *count, uint32_t index)
{
    (*count)--;
    memmove(list + index, list + index + 1, (*count - index) * sizeof *list);
}

static void unpin(struct expert_loader *loader, uint32_t expert)
{
    if (--loader->cache.entries[expert].pins == 0 && loader->states[expert].completion.failure)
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

/* Pins an expert, and starts its read if it is absent. Returns false if there is no room for now. */
static bool pin_and_load(struct expert_loader *loader, uint32_t expert, float worth)
{
    if (!expert_cache_has(&loader->cache, expert)) {
        const struct expert_ranges *stored = &loader->weights->experts.items[expert];
        if (!expert_cache_place(&loader->cache, expert, expert_span(stored), worth))
            return false;
        struct expert_state *state = &loader->states[expert];
        state->completion = (struct io_completion){0};
        state->unused = true;
        uint64_t offset = loader->cache.entries[expert].offset;
        while (loader->populated < offset + expert_span(stored))
            populate_next(loader);
        source_start_item(loader->source, (struct io_item){stored->ranges, EXPERT_RANGES, IO_EXPERT, expert},
                          buffer_at(loader->memory, offset), &state->completion);
        loader->source->poll(loader->source);
    }
    loader->cache.entries[expert].pins++;
    return true;
}

static void start_misses(struct expert_loader *loader)
{
    uint32_t misses = 0;
    for (uint32_t i = 0; i < loader->placed; i++)
        misses += loader->states[loader->wanted[i]].unused;
    for (; loader->placed < loader->wanted_count && misses < MISSES_AT_ONCE; misses++, loader->placed++)
        if (!pin_and_load(loader, loader->wanted[loader->placed], INFINITY))
            return;
}

/* Unpins the experts of a list whose reads have completed. */
static void release_loaded(struct expert_loader *loader, uint32_t *list, uint32_t *count)
{
    for (uint32_t i = *count; i--;)
        if (!loader->states[list[i]].completion.pending) {
            unpin(loader, list[i]);
            remove_at(list, count, i);
        }
}

/* Whether at most as many reads are in flight as this expert takes. */
static bool disk_is_nearly_idle(const struct expert_loader *loader, uint32_t expert)
{
    uint32_t reads = 0;
    for (size_t i = 0; i < EXPERT_RANGES; i++)
        reads += loader->weights->experts.items[expert].ranges[i].bytes > 0;
    return loader->source->in_flight <= reads;
}

static bool may_prefetch(const struct expert_loader *loader)
{
    if (loader->level == PREFETCH_GROUP)
        return loader->source->in_flight < GROUP_PREFETCHES_AT_ONCE &&
               loader->prefetched_count < loader->weights->group_size;
    return loader->prefetched_count < PREFETCH_LIMIT &&
           (loader->level == PREFETCH_SURE || disk_is_nearly_idle(loader, loader->queued[0]));
}

static void start_prefetches(struct expert_loader *loader)
{
    while (loader->queued_count && loader->placed == loader->wanted_count && may_prefetch(loader) &&
           pin_and_load(loader, loader->queued[0], INFINITY)) {
        loader->prefetched[loader->prefetched_count++] = loader->queued[0];
        remove_at(loader->queued, &loader->queued_count, 0);
    }
}

void loader_advance(struct expert_loader *loader)
{
    loader->source->poll(loader->source);
    release_loaded(loader, loader->background, &loader->background_count);
    if (loader->level == PREFETCH_NONE)
        release_loaded(loader, loader->prefetched, &loader->prefetched_count);
    start_misses(loader);
    start_prefetches(loader);
}

/* The background */

void loader_load_in_background(struct expert_loader *loader, uint32_t expert, float worth)
{
    if (loader->background_count == BACKGROUND_LIMIT || expert_cache_has(&loader->cache, expert) ||
        !pin_and_load(loader, expert, worth))
        return;
    loader->states[expert].unused = false;
    loader->background[loader->background_count++] = expert;
}

bool loader_fits_all(const struct expert_loader *loader)
{
    return loader->cache.capacity >= weight_index_totals(loader->weights).experts;
}

/* It takes only free places. */
void loader_fill(struct expert_loader *loader)
{
    while (loader->next_to_fill < loader->weights->experts.count &&
           loader->source->in_flight < BACKGROUND_LIMIT && loader->background_count < BACKGROUND_LIMIT &&
           loader_fits_all(loader))
        loader_load_in_background(loader, loader->next_to_fill++, FLT_MIN);
}

/* Requests */

static bool is_loaded(const struct expert_loader *loader, uint32_t expert)
{
    const struct io_completion *completion = &loader->states[expert].completion;
    return expert_cache_has(&loader->cache, expert) && !completion->pending && !completion->failure;
}

bool loader_has_group(const struct expert_loader *loader, uint32_t group)
{
    bool has = loader_fits_all(loader);
    for (uint32_t i = 0; has && i < loader->weights->group_size; i++)
        has = is_loaded(loader, group * loader->weights->group_size + i);
    return has;
}

void loader_count_hits(struct expert_loader *loader, uint32_t experts)
{
    loader->counts.uses += experts;
    loader->counts.hits += experts;
    loader->published = false;
}

/* The queue is dropped, since a prefetch could evict a listed expert before the table's run is enqueued. */
const buffer *loader_publish(struct expert_loader *loader, uint32_t group)
{
    for (uint32_t i = 0, expert = group * loader->weights->group_size; i < loader->weights->group_size;
         i++, expert++)
        loader->places[i] = is_loaded(loader, expert)
                                ? buffer_at(loader->memory, loader->cache.entries[expert].offset)
                                : NULL;
    loader->queued_count = 0;
    loader->level = PREFETCH_NONE;
    loader->published = true;
    return expert_table_update(&loader->table, loader->weights, group, loader->places);
}

static void unpin_lent(struct expert_loader *loader)
{
    while (loader->lent_count)
        unpin(loader, loader->lent[--loader->lent_count]);
}

/* A listed expert that has been evicted since has already run. */
static void request_hit(struct expert_loader *loader, uint32_t expert, bool listed)
{
    struct expert_state *state = &loader->states[expert];
    state->wanted = false;
    loader->counts.uses++;
    loader->counts.hits += !state->unused;
    if (!expert_cache_has(&loader->cache, expert))
        return;
    loader->cache.entries[expert].pins++;
    if (listed) {
        state->unused = false;
        loader->lent[loader->lent_count++] = expert;
    } else {
        loader->wanted[loader->wanted_count++] = expert;
    }
}

void loader_request(struct expert_loader *loader, uint32_t group, const uint32_t *selected, uint32_t rows,
                    uint32_t top_k)
{
    uint32_t first = group * loader->weights->group_size, end = first + loader->weights->group_size;
    unpin_lent(loader);
    expert_table_settle(&loader->table);
    expert_cache_note(&loader->cache, group, selected, rows, top_k);
    loader->queued_count = 0;
    loader->level = PREFETCH_NONE;
    for (size_t i = 0; i < (size_t)rows * top_k; i++)
        loader->states[first + selected[i]].wanted = true;

    /* Pin all the hits before any miss looks for a victim. */
    for (uint32_t expert = first; expert < end; expert++) {
        bool listed = loader->published && loader->table.listed[expert];
        if (loader->states[expert].wanted && (listed || expert_cache_has(&loader->cache, expert)))
            request_hit(loader, expert, listed);
    }
    loader->published = false;
    loader->placed = loader->wanted_count;
    for (uint32_t expert = first; expert < end; expert++)
        if (loader->states[expert].wanted) {
            loader->states[expert].wanted = false;
            loader->wanted[loader->wanted_count++] = expert;
            loader->counts.uses++;
        }
}

static bool is_queued(const struct expert_loader *loader, uint32_t expert)
{
    for (uint32_t i = 0; i < loader->queued_count; i++)
        if (loader->queued[i] == expert)
            return true;
    return false;
}

void loader_prefetch(struct expert_loader *loader, uint32_t group, const uint32_t *selected, uint32_t count,
                     enum prefetch_level level)
{
    /* Pinned prefetches must not keep a miss from finding room. */
    if (loader->placed < loader->wanted_count)
        return;
    loader->level = level;
    loader->queued_count = 0;
    for (uint32_t i = 0; i < count && loader->queued_count < PREFETCH_LIMIT; i++) {
        uint32_t expert = group * loader->weights->group_size + selected[i];
        if (!expert_cache_has(&loader->cache, expert) && !is_queued(loader, expert))
            loader->queued[loader->queued_count++] = expert;
    }
    loader_advance(loader);
}

/* The likeliest go first, since they will have the most rows. */
void loader_prefetch_group(struct expert_loader *loader, uint32_t group)
{
    uint32_t first = group * loader->weights->group_size, *queued = loader->queued;
    loader->level = PREFETCH_GROUP;
    loader->queued_count = 0;
    for (uint32_t expert = first; expert < first + loader->weights->group_size; expert++) {
        if (expert_cache_has(&loader->cache, expert))
            continue;
        uint32_t at = loader->queued_count++;
        for (float chance = expert_cache_chance(&loader->cache, expert);
             at && expert_cache_chance(&loader->cache, queued[at - 1]) < chance; at--)
            queued[at] = queued[at - 1];
        queued[at] = expert;
    }
}

static struct loaded_expert lend(struct expert_loader *loader, uint32_t wanted_index)
{
    uint32_t expert = loader->wanted[wanted_index];
    remove_at(loader->wanted, &loader->wanted_count, wanted_index);
    loader->placed--;
    loader->lent[loader->lent_count++] = expert;
    loader->states[expert].unused = false;
    return expert_at(loader->weights, expert,
                     buffer_at(loader->memory, loader->cache.entries[expert].offset));
}

bool loader_collect(struct expert_loader *loader, struct loaded_expert *out, uint32_t limit, uint32_t *count,
                    sl_error *error)
{
    loader_advance(loader);
    /* Waiting for the device may free the room that the other misses need. */
    if (loader->placed < loader->wanted_count && !loader->source->in_flight && loader->lent_count) {
        loader_recycle(loader);
        loader_advance(loader);
    }
    /* Start at the back, where the misses are: using those lets the next ones start. */
    *count = 0;
    for (uint32_t i = loader->placed; i-- && *count < limit;) {
        const struct io_completion *completion = &loader->states[loader->wanted[i]].completion;
        if (completion->pending)
            continue;
        if (!source_await(loader->source, completion, error))
            return false;
        out[(*count)++] = lend(loader, i);
    }
    return true;
}

void loader_recycle(struct expert_loader *loader)
{
    if (loader->lent_count)
        device_finish(loader->device);
    unpin_lent(loader);
}

static void finish_and_unpin(struct expert_loader *loader, const uint32_t *experts, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        source_finish(loader->source, &loader->states[experts[i]].completion);
        unpin(loader, experts[i]);
    }
}

void loader_drain(struct expert_loader *loader)
{
    loader_recycle(loader);
    finish_and_unpin(loader, loader->wanted, loader->placed);
    finish_and_unpin(loader, loader->prefetched, loader->prefetched_count);
    loader->wanted_count = loader->placed = loader->queued_count = loader->prefetched_count = 0;
    loader->level = PREFETCH_NONE;
    loader->published = false;
}

void loader_resize(struct expert_loader *loader, buffer *memory, uint64_t bytes)
{
    finish_and_unpin(loader, loader->background, loader->background_count);
    loader->background_count = loader->next_to_fill = 0;
    if (memory != loader->memory)
        expert_cache_resize(&loader->cache, 0);
    loader->populated = MIN(loader->populated, MIN(loader->cache.capacity, bytes));
    loader->memory = memory;
    expert_cache_resize(&loader->cache, bytes);
}
