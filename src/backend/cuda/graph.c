#include "backend/cuda/graph.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

enum {
    FEWEST_IN_GRAPH = 4,
    ARGUMENT_LIMIT = 4096, /* CUDA's */
    /* Making a graph takes longer than launching its kernels. So where a pass needs more graphs than there is
     * room for, the first ones stay. */
    IDLE_LAUNCHES = 16 * GRAPH_LAUNCH_LIMIT,
};

#define ARGUMENT_BYTES(name, threads, blocks, type) sizeof(struct type),
static const uint16_t argument_bytes[KERNELS] = {EACH_KERNEL(ARGUMENT_BYTES)};

static bool batch_init(struct launch_batch *batch, uint32_t count, uint32_t bytes, sl_error *error)
{
    *batch = (struct launch_batch){.launches = allocate(count, sizeof *batch->launches, error),
                                   .arguments = allocate(bytes, 1, error)};
    return batch->launches && batch->arguments;
}

static void batch_free(struct launch_batch *batch)
{
    free(batch->launches);
    free(batch->arguments);
}

/* Layers have the same kernels, but only a layer's own graph has nearly the same arguments. */
static uint64_t weights_of(const struct launch *launch)
{
    if (launch->kernel < KERNEL_matvec_quantized || launch->kernel > KERNEL_matmul_transposed)
        return 0;
    const struct matmul_list *list = launch->argument;
    return (uintptr_t)list->matmuls->weights.data;
}

static void batch_add(struct launch_batch *batch, const struct launch *launch)
{
    struct launch *copy = &batch->launches[batch->count++];
    *copy = *launch;
    copy->argument =
        memcpy(batch->arguments + batch->argument_bytes, launch->argument, argument_bytes[launch->kernel]);
    batch->argument_bytes += (uint32_t)round_up(argument_bytes[launch->kernel], 16);
    batch->key = (batch->key + weights_of(launch) + launch->kernel + 1) * 0x9e3779b97f4a7c15;
    batch->key ^= batch->key >> 32;
}

bool graphs_open(struct graph_cache *cache, struct driver *driver, sl_error *error)
{
    cache->driver = driver;
    return batch_init(&cache->held, HELD_LIMIT, HELD_LIMIT * ARGUMENT_LIMIT, error);
}

static void drop_graph(struct graph_cache *cache, struct cached_graph *cached)
{
    if (cached->graph)
        cache->driver->destroy_graph(cache->driver, cached->graph);
    cache->launch_count -= cached->batch.count;
    batch_free(&cached->batch);
    *cached = (struct cached_graph){0};
}

void graphs_close(struct graph_cache *cache)
{
    for (size_t i = 0; i < GRAPH_LIMIT; i++)
        drop_graph(cache, &cache->graphs[i]);
    batch_free(&cache->held);
}

void graphs_hold(struct graph_cache *cache, const struct launch *launch)
{
    batch_add(&cache->held, launch);
}

static bool has_same_kernels(const struct launch_batch *a, const struct launch_batch *b)
{
    bool same = a->key == b->key && a->count == b->count;
    for (uint32_t i = 0; same && i < a->count; i++)
        same = a->launches[i].kernel == b->launches[i].kernel;
    return same;
}

static struct cached_graph *find_graph(struct graph_cache *cache)
{
    for (struct cached_graph *cached = cache->graphs; cached < cache->graphs + GRAPH_LIMIT; cached++)
        if (has_same_kernels(&cached->batch, &cache->held))
            return cached;
    return NULL;
}

/* Drops graphs that have long been idle until the held launches fit. Returns a free place, or NULL. */
static struct cached_graph *make_room(struct graph_cache *cache)
{
    struct cached_graph *free_place = NULL;
    for (struct cached_graph *cached = cache->graphs; cached < cache->graphs + GRAPH_LIMIT; cached++) {
        if (cached->graph && cache->clock - cached->used_at > IDLE_LAUNCHES)
            drop_graph(cache, cached);
        free_place = cached->graph ? free_place : cached;
        if (free_place && cache->launch_count + cache->held.count <= GRAPH_LAUNCH_LIMIT)
            return free_place;
    }
    return NULL;
}

/* Returns NULL if the batch is new, or if there is no room or no memory. None of those is a failure. */
static struct cached_graph *add_graph(struct graph_cache *cache)
{
    const struct launch_batch *held = &cache->held;
    uint64_t *seen = &cache->seen[held->key % COUNT_OF(cache->seen)];
    struct cached_graph *cached = *seen == held->key ? make_room(cache) : NULL;
    *seen = held->key;
    if (!cached)
        return NULL;
    bool allocated = batch_init(&cached->batch, held->count, held->argument_bytes, &(sl_error){0});
    cached->graph =
        allocated ? cache->driver->create_graph(cache->driver, held->launches, held->count) : NULL;
    if (!cached->graph) {
        drop_graph(cache, cached);
        return NULL;
    }
    for (uint32_t i = 0; i < held->count; i++)
        batch_add(&cached->batch, &held->launches[i]);
    cache->launch_count += held->count;
    return cached;
}

static void replay(struct graph_cache *cache, struct cached_graph *cached)
{
    for (uint32_t i = 0; i < cached->batch.count; i++) {
        const struct launch *wanted = &cache->held.launches[i];
        struct launch *had = &cached->batch.launches[i];
        size_t bytes = argument_bytes[had->kernel];
        if (memcmp(&had->grid, &wanted->grid, sizeof had->grid) == 0 &&
            had->shared_bytes == wanted->shared_bytes && memcmp(had->argument, wanted->argument, bytes) == 0)
            continue;
        had->grid = wanted->grid;
        had->shared_bytes = wanted->shared_bytes;
        memcpy((void *)had->argument, wanted->argument, bytes);
        cache->driver->update_graph(cache->driver, cached->graph, i, had);
    }
    cache->driver->launch_graph(cache->driver, cached->graph);
    cached->used_at = cache->clock;
}

void graphs_submit(struct graph_cache *cache)
{
    struct launch_batch *held = &cache->held;
    struct cached_graph *cached = held->count >= FEWEST_IN_GRAPH ? find_graph(cache) : NULL;
    if (!cached && held->count >= FEWEST_IN_GRAPH)
        cached = add_graph(cache);
    if (cached)
        replay(cache, cached);
    for (uint32_t i = 0; !cached && i < held->count; i++)
        cache->driver->launch(cache->driver, &held->launches[i]);
    cache->clock += held->count;
    held->key = held->count = held->argument_bytes = 0;
}
