#include "store/expert_loader.h"

#include <stdlib.h>
#include <string.h>

/* Enough to keep the disk busy, and few enough that a prefill recycles them and leaves the cache alone. */
enum { MISSES_AT_ONCE = 32 };

struct transfer {
    struct arrival arrival;
    bool wanted;
    bool fresh; /* read, and not delivered since */
};

_Static_assert(sizeof(struct transfer) + sizeof(struct cache_entry) + sizeof(struct cache_block) + 16 <=
                   FETCH_BYTES_A_BUNDLE,
               "the plan counts on this");

static void hand_back(void *context, uint32_t bundle)
{
    struct fetch *fetch = context;
    fetch->source->take_back(fetch->source, bundle,
                             buffer_at(fetch->memory, fetch->cache.entries[bundle].offset));
}

bool fetch_init(struct fetch *fetch, const struct inventory *inventory, struct source *source,
                struct device *device, sl_error *error)
{
    uint32_t size = inventory->group_size, count = (uint32_t)inventory->bundles.count;
    *fetch = (struct fetch){inventory,
                            source,
                            device,
                            .transfers = allocate(count, sizeof *fetch->transfers, error),
                            .wanted = allocate(size, sizeof *fetch->wanted, error),
                            .lent = allocate(size, sizeof *fetch->lent, error)};
    if (!fetch->transfers || !fetch->wanted || !fetch->lent ||
        !cache_init(&fetch->cache, size, inventory_groups(inventory), error))
        return false;
    fetch->cache.replacing = source->take_back ? hand_back : NULL;
    fetch->cache.context = fetch;
    return true;
}

void fetch_free(struct fetch *fetch)
{
    cache_free(&fetch->cache);
    free(fetch->transfers);
    free(fetch->wanted);
    free(fetch->lent);
}

static void remove_at(uint32_t *list, uint32_t *count, uint32_t index)
{
    memmove(list + index, list + index + 1, (--*count - index) * sizeof *list);
}

static void unpin(struct fetch *fetch, uint32_t bundle)
{
    if (--fetch->cache.entries[bundle].pins == 0 && fetch->transfers[bundle].arrival.failure)
        cache_evict(&fetch->cache, bundle);
}

static void populate_next(struct fetch *fetch)
{
    struct region regions[POPULATE_BATCH];
    uint32_t count = 0;
    while (count < POPULATE_BATCH && fetch->populated < fetch->cache.capacity) {
        uint64_t bytes = MIN(EXTENT, fetch->cache.capacity - fetch->populated);
        regions[count++] = (struct region){buffer_at(fetch->memory, fetch->populated), bytes};
        fetch->populated += bytes;
    }
    fetch->device->populate(fetch->device, regions, count);
}

/* Pins a bundle, and reads it if it is absent. False when there is no room for now. */
static bool bring_in(struct fetch *fetch, uint32_t index)
{
    if (!cache_has(&fetch->cache, index)) {
        const struct bundle *bundle = &fetch->inventory->bundles.items[index];
        if (!cache_place(&fetch->cache, index, bundle_span(bundle)))
            return false;
        struct transfer *transfer = &fetch->transfers[index];
        transfer->arrival = (struct arrival){0};
        transfer->fresh = true;
        uint64_t offset = fetch->cache.entries[index].offset;
        while (fetch->populated < offset + bundle_span(bundle))
            populate_next(fetch);
        source_start_item(fetch->source, (struct item){bundle->ranges, BUNDLE_RANGES, ITEM_BUNDLE, index},
                          buffer_at(fetch->memory, offset), &transfer->arrival);
        fetch->source->poll(fetch->source);
    }
    fetch->cache.entries[index].pins++;
    return true;
}

static void start_misses(struct fetch *fetch)
{
    uint32_t misses = 0;
    for (uint32_t i = 0; i < fetch->placed; i++)
        misses += fetch->transfers[fetch->wanted[i]].fresh;
    for (; fetch->placed < fetch->wanted_count && misses < MISSES_AT_ONCE; misses++, fetch->placed++)
        if (!bring_in(fetch, fetch->wanted[fetch->placed]))
            return;
}

static void release_guesses(struct fetch *fetch)
{
    for (uint32_t i = fetch->guessed_count; fetch->certainty == HINTS_NONE && i--;)
        if (!fetch->transfers[fetch->guessed[i]].arrival.pending) {
            unpin(fetch, fetch->guessed[i]);
            remove_at(fetch->guessed, &fetch->guessed_count, i);
        }
}

/* Whether no more is in flight than the reads of one bundle like this. */
static bool is_running_dry(const struct fetch *fetch, uint32_t bundle)
{
    uint32_t reads = 0;
    for (size_t i = 0; i < BUNDLE_RANGES; i++)
        reads += fetch->inventory->bundles.items[bundle].ranges[i].bytes > 0;
    return fetch->source->in_flight <= reads;
}

static void start_guesses(struct fetch *fetch)
{
    while (fetch->hint_count && fetch->placed == fetch->wanted_count && fetch->guessed_count < HINT_LIMIT &&
           (fetch->certainty == HINTS_SURE || is_running_dry(fetch, fetch->hints[0])) &&
           bring_in(fetch, fetch->hints[0])) {
        fetch->guessed[fetch->guessed_count++] = fetch->hints[0];
        remove_at(fetch->hints, &fetch->hint_count, 0);
    }
}

void fetch_advance(struct fetch *fetch)
{
    fetch->source->poll(fetch->source);
    release_guesses(fetch);
    start_misses(fetch);
    start_guesses(fetch);
}

void fetch_choose(struct fetch *fetch, uint32_t group, const uint32_t *choices, uint32_t steps, uint32_t each)
{
    uint32_t first = group * fetch->inventory->group_size, end = first + fetch->inventory->group_size;
    fetch_recycle(fetch);
    cache_note(&fetch->cache, group, choices, steps, each);
    fetch->hint_count = 0;
    fetch->certainty = HINTS_NONE;
    for (size_t i = 0; i < (size_t)steps * each; i++)
        fetch->transfers[first + choices[i]].wanted = true;

    /* Pin all that are present before any miss looks for a victim. */
    for (uint32_t bundle = first; bundle < end; bundle++)
        if (fetch->transfers[bundle].wanted && cache_has(&fetch->cache, bundle)) {
            fetch->transfers[bundle].wanted = false;
            fetch->cache.entries[bundle].pins++;
            fetch->wanted[fetch->wanted_count++] = bundle;
            fetch->counts.hits += !fetch->transfers[bundle].fresh;
        }
    fetch->placed = fetch->wanted_count;
    for (uint32_t bundle = first; bundle < end; bundle++)
        if (fetch->transfers[bundle].wanted) {
            fetch->transfers[bundle].wanted = false;
            fetch->wanted[fetch->wanted_count++] = bundle;
        }
    fetch->counts.uses += fetch->wanted_count;
    fetch_advance(fetch);
}

static bool is_hinted(const struct fetch *fetch, uint32_t bundle)
{
    for (uint32_t i = 0; i < fetch->hint_count; i++)
        if (fetch->hints[i] == bundle)
            return true;
    return false;
}

void fetch_hint(struct fetch *fetch, uint32_t group, const uint32_t *choices, uint32_t count,
                enum certainty certainty)
{
    /* Pinned guesses must not keep a miss from finding room. */
    if (fetch->placed < fetch->wanted_count)
        return;
    fetch->certainty = certainty;
    fetch->hint_count = 0;
    for (uint32_t i = 0; i < count && fetch->hint_count < HINT_LIMIT; i++) {
        uint32_t bundle = group * fetch->inventory->group_size + choices[i];
        if (!cache_has(&fetch->cache, bundle) && !is_hinted(fetch, bundle))
            fetch->hints[fetch->hint_count++] = bundle;
    }
    fetch_advance(fetch);
}

static struct delivery deliver(struct fetch *fetch, uint32_t wanted_index)
{
    uint32_t bundle = fetch->wanted[wanted_index];
    remove_at(fetch->wanted, &fetch->wanted_count, wanted_index);
    fetch->placed--;
    fetch->lent[fetch->lent_count++] = bundle;
    fetch->transfers[bundle].fresh = false;

    struct delivery delivery = {.choice = bundle % fetch->inventory->group_size};
    ranges_locate(fetch->inventory->bundles.items[bundle].ranges, BUNDLE_RANGES,
                  buffer_at(fetch->memory, fetch->cache.entries[bundle].offset), delivery.data);
    return delivery;
}

bool fetch_collect(struct fetch *fetch, struct delivery *out, uint32_t *count, sl_error *error)
{
    *count = 0;
    while (fetch->wanted_count) {
        if (fetch->placed < fetch->wanted_count)
            fetch_recycle(fetch);
        fetch_advance(fetch);
        /* From the back, where the misses are: using those lets the next ones start. */
        for (uint32_t i = fetch->placed; i-- && *count < DELIVERY_LIMIT;) {
            const struct arrival *arrival = &fetch->transfers[fetch->wanted[i]].arrival;
            if (arrival->pending)
                continue;
            if (!source_await(fetch->source, arrival, error))
                return false;
            out[(*count)++] = deliver(fetch, i);
        }
        if (*count)
            break;
        if (fetch->source->in_flight)
            fetch->source->wait(fetch->source);
    }
    return true;
}

void fetch_recycle(struct fetch *fetch)
{
    if (fetch->lent_count)
        device_finish(fetch->device);
    while (fetch->lent_count)
        unpin(fetch, fetch->lent[--fetch->lent_count]);
}

static void abandon(struct fetch *fetch, const uint32_t *bundles, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        source_finish(fetch->source, &fetch->transfers[bundles[i]].arrival);
        unpin(fetch, bundles[i]);
    }
}

void fetch_settle(struct fetch *fetch)
{
    fetch_recycle(fetch);
    abandon(fetch, fetch->wanted, fetch->placed);
    abandon(fetch, fetch->guessed, fetch->guessed_count);
    fetch->wanted_count = fetch->placed = fetch->hint_count = fetch->guessed_count = 0;
    fetch->certainty = HINTS_NONE;
}

void fetch_resize(struct fetch *fetch, buffer *memory, uint64_t bytes)
{
    if (memory != fetch->memory)
        cache_resize(&fetch->cache, 0);
    fetch->populated = MIN(fetch->populated, MIN(fetch->cache.capacity, bytes));
    fetch->memory = memory;
    cache_resize(&fetch->cache, bytes);
}
