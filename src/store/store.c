#include "store/store.h"

#include "base/os/os.h"
#include "store/host_cache.h"

#include <stdlib.h>

/* Kept slabs are read this far ahead of their first use, so that loading overlaps the first pass. */
enum { LOAD_AHEAD = 24 };

struct slab_state {
    uint32_t rank; /* its place in weight_index_keep_order; the first residency.kept_slabs are kept */
    bool requested;
    struct io_completion completion;
    uint64_t offset;
};

struct ring_slot {
    uint32_t slab;
    struct io_completion completion;
};

struct store {
    const struct weight_index *weights;
    struct source *disk, *host_cache; /* the second is NULL unless the device has memory of its own */
    struct source *source;            /* the host cache if there is one, and otherwise the disk */
    struct device *device;
    struct ledger *ledger;

    buffer *memory;
    uint64_t smallest, largest, reserved, size;
    struct residency residency;
    struct expert_loader loader;
    struct offload offload;

    struct slab_state *states;
    uint32_t unrequested;    /* kept slabs whose read has not started */
    uint32_t oldest, filled; /* the ring's slots in use */
    uint32_t lent;           /* how many of the oldest of them are lent */
    uint32_t next_slab;
    struct ring_slot slots[RING_SLOT_LIMIT];

    /* Running averages over passes, and the readings at the start of this one. */
    double hit_rate, waiting_share;
    struct expert_counts counts_before;
    double seconds_before, waited_before;
};

/* Dense weights. A kept slab has a fixed address, and is read once, shortly before its first use. The other
 * slabs stream through a ring of equal slots. A slot is free, being read, ready or lent to the caller, in
 * that order. A freed slot is at once refilled with the next streamed slab, even if that belongs to the next
 * pass, so the disk never idles. */

static bool is_kept(const struct store *store, uint32_t slab)
{
    return store->states[slab].rank < store->residency.kept_slabs;
}

/* Follows a new residency. Nothing may be in flight or lent. Slabs that stay kept stay loaded. */
static void reset_slabs(struct store *store)
{
    store->unrequested = store->residency.kept_slabs;
    for (uint32_t slab = 0; slab < store->weights->slabs.count; slab++) {
        if (!is_kept(store, slab))
            store->states[slab].requested = false;
        else if (store->states[slab].requested)
            store->unrequested--;
    }
    store->oldest = store->filled = 0;
}

static struct slab_data locate(const struct slab *slab, const buffer *place)
{
    struct slab_data data;
    ranges_locate(slab->ranges, SLAB_RANGES, place, data.ranges);
    return data;
}

struct slab_data store_peek(const struct store *store, uint32_t slab)
{
    const struct slab_state *state = &store->states[slab];
    if (!state->requested || state->completion.pending || state->completion.failure)
        return (struct slab_data){0};
    return locate(&store->weights->slabs.items[slab], buffer_at(store->memory, state->offset));
}

static void start_slab(struct store *store, uint32_t slab, buffer *place, struct io_completion *completion)
{
    struct io_item item = {store->weights->slabs.items[slab].ranges, SLAB_RANGES, IO_SLAB, slab};
    source_start_item(store->source, item, place, completion);
}

static bool needs_load(const struct store *store, uint32_t slab)
{
    return slab < store->weights->slabs.count && is_kept(store, slab) && !store->states[slab].requested;
}

static void load_batch(struct store *store, uint32_t first)
{
    struct region regions[POPULATE_BATCH] = {0};
    uint32_t slabs[POPULATE_BATCH], count = 0;
    for (uint32_t slab = first; slab < first + POPULATE_BATCH; slab++)
        if (needs_load(store, slab)) {
            regions[count] = (struct region){buffer_at(store->memory, store->states[slab].offset),
                                             slab_span(&store->weights->slabs.items[slab])};
            slabs[count++] = slab;
        }
    store->device->populate(store->device, regions, count);
    for (uint32_t i = 0; i < count; i++) {
        struct slab_state *state = &store->states[slabs[i]];
        state->requested = true;
        state->completion = (struct io_completion){0};
        start_slab(store, slabs[i], regions[i].start, &state->completion);
    }
    store->unrequested -= count;
}

static void load_ahead(struct store *store, uint32_t first)
{
    for (uint32_t slab = first; store->unrequested && slab < first + LOAD_AHEAD; slab++)
        if (needs_load(store, slab))
            load_batch(store, slab);
}

static uint32_t slot_index(const struct store *store, uint32_t age)
{
    return (store->oldest + age) % store->residency.ring_slots;
}

static buffer *slot_memory(const struct store *store, uint32_t index)
{
    const struct residency *r = &store->residency;
    return buffer_at(store->memory, r->embedding_rows + r->kept + index * (r->ring / r->ring_slots));
}

/* Forgets every failed read, so that a transient error does not fail later passes too. Returns false. */
static bool reset_failed_reads(struct store *store)
{
    for (struct slab_state *state = store->states; state < store->states + store->weights->slabs.count;
         state++) {
        source_finish(store->source, &state->completion);
        if (state->requested && state->completion.failure) {
            state->requested = false;
            store->unrequested++;
        }
    }
    for (uint32_t age = store->lent; age < store->filled; age++)
        source_finish(store->source, &store->slots[slot_index(store, age)].completion);
    if (store->filled > store->lent)
        store->next_slab = store->slots[slot_index(store, store->lent)].slab;
    store->filled = store->lent;
    return false;
}

static bool take_kept(struct store *store, uint32_t slab, bool wait, struct slab_data *data, sl_error *error)
{
    struct slab_state *state = &store->states[slab];
    if (wait && !source_await(store->source, &state->completion, error))
        return reset_failed_reads(store);
    *data = store_peek(store, slab);
    return true;
}

static void refill(struct store *store)
{
    uint32_t slab_count = (uint32_t)store->weights->slabs.count;
    for (; store->filled < store->residency.ring_slots; store->filled++) {
        while (is_kept(store, store->next_slab))
            store->next_slab = (store->next_slab + 1) % slab_count;
        uint32_t index = slot_index(store, store->filled);
        store->slots[index] = (struct ring_slot){.slab = store->next_slab};
        start_slab(store, store->next_slab, slot_memory(store, index), &store->slots[index].completion);
        store->next_slab = (store->next_slab + 1) % slab_count;
    }
}

static void drop_oldest(struct store *store)
{
    source_finish(store->source, &store->slots[store->oldest].completion);
    store->oldest = slot_index(store, 1);
    store->filled--;
}

/* Brings `slab` to the front of the ring. A pass that stopped early, or wanted no logits, leaves others
 * there. */
static void seek(struct store *store, uint32_t slab)
{
    while (store->filled && store->slots[store->oldest].slab != slab)
        drop_oldest(store);
    if (!store->filled)
        store->next_slab = slab;
    refill(store);
}

static bool take_streamed(struct store *store, uint32_t slab, bool wait, struct slab_data *data,
                          sl_error *error)
{
    if (wait) {
        seek(store, slab);
        if (!source_await(store->source, &store->slots[store->oldest].completion, error))
            return reset_failed_reads(store);
    }
    /* Lend only about a quarter of the ring, since the disk cannot refill a lent slot. */
    if (store->lent == store->filled || store->lent > store->residency.ring_slots / 4)
        return true;
    uint32_t index = slot_index(store, store->lent);
    const struct ring_slot *slot = &store->slots[index];
    if (slot->slab == slab && !slot->completion.pending && !slot->completion.failure) {
        store->lent++;
        *data = locate(&store->weights->slabs.items[slab], slot_memory(store, index));
    }
    return true;
}

/* A failed read gets a second try, since it may have been a read-ahead that failed long ago. */
bool store_take(struct store *store, uint32_t slab, bool wait, struct slab_data *data, sl_error *error)
{
    /* Asking a GPU's driver about copies takes as long as a launch. Its loader is polled at each routing. */
    *data = store_peek(store, slab);
    if (data->ranges[0] && store->device->caps.asynchronous && !store->unrequested &&
        !store->residency.streamed)
        return true;
    *data = (struct slab_data){0};
    if (wait)
        loader_advance(&store->loader);
    for (int tries = 0; tries < 2; tries++) {
        load_ahead(store, slab);
        store->source->poll(store->source);
        if (is_kept(store, slab) ? take_kept(store, slab, wait, data, error)
                                 : take_streamed(store, slab, wait, data, error))
            return true;
    }
    return false;
}

void store_return(struct store *store)
{
    /* Avoid waiting for an asynchronous device. Only ring slots need it at once: kept slabs are never
     * overwritten, and experts stay lent until the next request. */
    if (!store->device->caps.asynchronous)
        loader_recycle(&store->loader);
    if (!store->lent)
        return;
    device_finish(store->device);
    for (; store->lent; store->lent--)
        drop_oldest(store);
    refill(store);
    store->source->poll(store->source);
}

/* The store as a whole */

uint64_t store_heap_bytes(const struct weight_index *weights)
{
    return weights->slabs.capacity * (sizeof(struct slab) + sizeof(struct slab_state)) +
           weights->experts.capacity * (sizeof(struct expert_ranges) + LOADER_BYTES_PER_EXPERT) +
           (uint64_t)weights->group_size * LOADER_BYTES_PER_GROUP_MEMBER;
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
    struct residency before = store->residency, now = weight_index_residency(store->weights, size);
    store->residency = now;
    loader_drain(&store->loader);
    if (now.kept_slabs != before.kept_slabs || now.ring_slots != before.ring_slots) {
        finish_reads(store);
        reset_slabs(store);
    }
    loader_resize(&store->loader, buffer_at(store->memory, now.embedding_rows + now.kept + now.ring),
                  now.cache);
    if (size < store->size)
        store->device->discard(store->device, buffer_at(store->memory, size), store->size - size);
    store->ledger->used = store->ledger->used - ledger_cost(store->size) + ledger_cost(size);
    store->size = size;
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

static bool place_slabs(struct store *store, sl_error *error)
{
    const struct weight_index *weights = store->weights;
    store->states = allocate(weights->slabs.count, sizeof *store->states, error);
    if (!store->states)
        return false;
    uint64_t offset = weight_index_totals(weights).embedding_rows;
    for (uint32_t rank = 0, state = 0; rank < weights->slabs.count; rank++) {
        uint32_t slab = weight_index_keep_order(weights, &state);
        store->states[slab] = (struct slab_state){rank, .offset = offset};
        offset += slab_span(&weights->slabs.items[slab]);
    }
    return true;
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
    if (!loader_init(&store->loader, store->weights, store->source, device, error))
        return false;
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
    return place_slabs(store, error);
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
    free(store->states);
    free(store);
}

struct expert_loader *store_experts(struct store *store)
{
    return &store->loader;
}

struct offload *store_offload(struct store *store)
{
    return &store->offload;
}

void store_work_in_background(struct store *store)
{
    loader_advance(&store->loader);
    if (!store->loader.queued_count)
        loader_fill(&store->loader);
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
    struct io_completion completion = {0};
    for (uint32_t i = 0; i < count; i++) {
        buffer *place = buffer_at(store->memory, store->residency.embedding_rows / EMBEDDING_BATCH * i);
        source_start_item(store->source, (struct io_item){slabs[i].ranges, SLAB_RANGES, IO_EMBEDDING_ROW, i},
                          place, &completion);
        data[i] = locate(&slabs[i], place);
    }
    return source_await(store->source, &completion, error);
}

struct store_view store_view(const struct store *store)
{
    return (struct store_view){store->residency, &store->loader.cache, store->loader.counts,
                               store->source->seconds_waited};
}
