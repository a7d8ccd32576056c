#include "store/store.h"

#include "base/os/os.h"
#include "store/dense_stream.h"
#include "store/host_cache.h"

#include <stdlib.h>

struct store {
    const struct weight_index *weights;
    struct source *disk, *host_cache; /* the second is NULL unless the device has memory of its own */
    struct source *source;            /* the host cache if there is one, and otherwise the disk */
    struct device *device;
    struct ledger *ledger;

    buffer *memory;
    uint64_t smallest, largest, reserved, size;
    struct residency residency;
    struct dense_stream dense;
    struct expert_loader loader;

    /* Running averages over passes, and the readings at the start of this one. */
    double hit_rate, waiting_share;
    struct expert_counts counts_before;
    double seconds_before, waited_before;
};

uint64_t store_heap_bytes(const struct weight_index *weights)
{
    return weights->slabs.capacity * (sizeof(struct slab) + sizeof(struct slab_state)) +
           weights->experts.capacity * (sizeof(struct expert_ranges) + LOADER_BYTES_PER_EXPERT);
}

uint64_t store_affordable(uint64_t room)
{
    return room / ledger_cost(EXTENT) * EXTENT;
}

static void finish_reads(struct store *store)
{
    while (store->source->in_flight)
        store->source->wait(store->source);
}

/* Any growth must be committed, and the ledger must have room for it. */
static void resize(struct store *store, uint64_t size)
{
    struct residency now = weight_index_residency(store->weights, size);
    loader_drain(&store->loader);
    if (now.kept_slabs != store->residency.kept_slabs || now.ring_slots != store->residency.ring_slots) {
        finish_reads(store);
        dense_stream_resize(&store->dense, now);
    }
    loader_resize(&store->loader, buffer_at(store->memory, now.embedding_rows + now.kept + now.ring),
                  now.cache);
    if (size < store->size)
        store->device->discard(store->device, buffer_at(store->memory, size), store->size - size);
    store->ledger->used = store->ledger->used - ledger_cost(store->size) + ledger_cost(size);
    store->size = size;
    store->residency = now;
}

static void reclaim(void *context, uint64_t bytes)
{
    struct store *store = context;
    uint64_t size = store_affordable(saturating_sub(ledger_cost(store->size), bytes));
    if (size >= store->smallest)
        resize(store, size);
}

/* Committing fails if another program has taken memory that the budget allows. The store then aims lower, and
 * the pass goes on. */
static void grow(struct store *store, uint64_t size)
{
    if (store->device->commit(store->device, buffer_at(store->memory, store->size), size - store->size,
                              &(sl_error){0}))
        resize(store, size);
    else
        store->largest = round_down((store->size + size) / 2, EXTENT);
}

void store_begin_pass(struct store *store)
{
    uint64_t size = MIN(store->size + store_affordable(ledger_room(store->ledger)), store->largest);
    if (size > store->size)
        grow(store, size);
    if (store->host_cache && !store->weights->resident)
        host_cache_follow(store->host_cache, store->residency);
    store->counts_before = store->loader.counts;
    store->seconds_before = os_seconds();
    store->waited_before = store->disk->seconds_waited;
}

static void update_average(double *average, double part, double whole)
{
    if (whole > 0)
        *average += (part / whole - *average) / 4;
}

void store_end_pass(struct store *store)
{
    struct expert_counts now = store->loader.counts, before = store->counts_before;
    update_average(&store->hit_rate, (double)(now.hits - before.hits), (double)(now.uses - before.uses));
    update_average(&store->waiting_share, store->disk->seconds_waited - store->waited_before,
                   os_seconds() - store->seconds_before);
    store_return(store);
    loader_drain(&store->loader);
}

static bool allocate_memory(struct store *store, struct ledger *host, sl_error *error)
{
    struct device *device = store->device;
    if (device->caps.own_memory) {
        store->host_cache =
            host_cache_open(store->weights, store->source, device, &store->loader.cache, host, error);
        if (!store->host_cache)
            return false;
        store->source = store->host_cache;
    }
    store->smallest = weight_index_smallest(store->weights);
    store->largest = MIN(weight_index_largest(store->weights), round_up(store->ledger->budget, EXTENT));
    if (!ledger_charge(store->ledger, ledger_cost(store->smallest), error))
        return false;
    store->reserved = store->largest;
    store->memory = device->reserve(device, store->reserved, error);
    if (!store->memory || !device->commit(device, store->memory, store->smallest, error)) {
        ledger_credit(store->ledger, ledger_cost(store->smallest));
        return false;
    }
    store->size = store->smallest;
    uint64_t embedding_rows = weight_index_residency(store->weights, store->size).embedding_rows;
    return dense_stream_init(&store->dense, store->weights, store->source, store->device,
                             buffer_at(store->memory, embedding_rows), error) &&
           loader_init(&store->loader, store->weights, store->source, store->device, error);
}

struct store *store_open(const struct weight_index *weights, struct source *source, struct device *device,
                         struct ledger *host, sl_error *error)
{
    struct store *store = allocate(1, sizeof *store, error);
    if (!store)
        return NULL;
    *store = (struct store){
        .weights = weights, .disk = source, .source = source, .device = device, .ledger = device->ledger};
    if (!allocate_memory(store, host, error)) {
        store_close(store);
        return NULL;
    }
    resize(store, store->size);
    if (!weights->resident) {
        store->ledger->reclaim = reclaim;
        store->ledger->reclaim_context = store;
    }
    return store;
}

void store_close(struct store *store)
{
    if (!store)
        return;
    finish_reads(store);
    if (store->host_cache)
        store->host_cache->close(store->host_cache);
    if (!store->weights->resident)
        store->ledger->reclaim = NULL;
    ledger_credit(store->ledger, ledger_cost(store->size));
    if (store->size)
        store->device->discard(store->device, store->memory, store->size);
    if (store->memory)
        store->device->unreserve(store->device, store->memory, store->reserved);
    loader_free(&store->loader);
    dense_stream_free(&store->dense);
    free(store);
}

static struct slab_data locate(const struct slab *slab, const buffer *place)
{
    struct slab_data data = {0};
    if (place)
        ranges_locate(slab->ranges, SLAB_RANGES, place, data.ranges);
    return data;
}

bool store_take(struct store *store, uint32_t slab, bool wait, struct slab_data *data, sl_error *error)
{
    if (wait)
        loader_advance(&store->loader);
    const buffer *place;
    bool ok = dense_stream_take(&store->dense, slab, wait, &place, error);
    *data = locate(&store->weights->slabs.items[slab], place);
    return ok;
}

void store_return(struct store *store)
{
    /* Avoid waiting for an asynchronous device. Only ring slots need it at once: kept slabs are never
     * overwritten, and experts stay lent until the next request. */
    if (!store->device->caps.asynchronous)
        loader_recycle(&store->loader);
    if (!store->dense.lent)
        return;
    device_finish(store->device);
    dense_stream_recycle(&store->dense);
}

struct slab_data store_peek(const struct store *store, uint32_t slab)
{
    return locate(&store->weights->slabs.items[slab], dense_stream_peek(&store->dense, slab));
}

void store_request_experts(struct store *store, uint32_t group, const uint32_t *selected, uint32_t rows,
                           uint32_t top_k)
{
    loader_request(&store->loader, group, selected, rows, top_k);
}

bool store_collect(struct store *store, struct loaded_expert *out, uint32_t *count, sl_error *error)
{
    return loader_collect(&store->loader, out, count, error);
}

void store_prefetch(struct store *store, uint32_t group, const uint32_t *selected, uint32_t count,
                    enum prefetch_level level)
{
    loader_prefetch(&store->loader, group, selected, count, level);
}

/* Predicting experts costs a few percent of the arithmetic, which rare misses do not repay. Wrong predictions
 * cost reads, which a disk that streams dense weights cannot spare. On a GPU each prediction also costs a
 * round trip, which pays only while the disk is the bottleneck. */
enum prefetch_level store_prefetch_level(const struct store *store)
{
    if (store->residency.streamed || store->hit_rate > 0.97)
        return PREFETCH_NONE;
    if (store->device->caps.asynchronous)
        return store->waiting_share > 0.3 ? PREFETCH_LIKELY : PREFETCH_NONE;
    return store->waiting_share > 0.67 || store->hit_rate > 0.93 ? PREFETCH_SURE : PREFETCH_LIKELY;
}

bool store_read_embedding_rows(struct store *store, const struct slab *slabs, uint32_t count,
                               struct slab_data *data, sl_error *error)
{
    device_finish(store->device);
    struct io_completion completion = {0};
    for (uint32_t i = 0; i < count; i++) {
        buffer *place = buffer_at(store->memory, store->residency.embedding_rows / EMBEDDING_BATCH * i);
        source_start_item(store->source, (struct io_item){slabs[i].ranges, SLAB_RANGES, IO_EMBEDDING_ROW, 0},
                          place, &completion);
        data[i] = locate(&slabs[i], place);
    }
    return source_await(store->source, &completion, error);
}

struct expert_counts store_counts(const struct store *store)
{
    return store->loader.counts;
}

double store_seconds_waited(const struct store *store)
{
    return store->source->seconds_waited;
}

struct store_view store_view(const struct store *store)
{
    return (struct store_view){store->residency, &store->loader.cache};
}
