#include "store/host_cache.h"

#include "base/os/os.h"
#include "store/embedding_cache.h"

#include <stdlib.h>

enum { TRIP_LIMIT = 192, TRANSIT_BYTES = 24 * MIB, FEWEST_SLOTS = 2, MOST_SLOTS = 32 };

/* What is not kept passes through a slot. */
enum area { AREA_TRANSIT, AREA_SLABS, AREA_EXPERTS, AREAS, AREA_MIRROR };

/* An item on its way: from the disk if the host lacks it, and then over the link. */
struct trip {
    struct trip *next;
    enum area area;
    uint32_t number; /* of the slot, the slab or the bundle */
    uint64_t offset, bytes;
    buffer *to;
    struct io_completion *completion; /* NULL for a bundle that is coming back */
    struct io_completion read;
    fence copied;
};

struct slab_place {
    uint64_t offset;
    bool loaded;
};

struct host_cache {
    struct source source;
    const struct weight_index *weight_index;
    struct source *disk;
    struct copy_queue *copies;
    struct ledger *ledger;

    struct pinned areas[AREAS];
    uint64_t slot_bytes;
    uint32_t free_slots; /* a bit for each */
    struct slab_place *slabs;
    struct expert_cache experts;
    struct embedding_cache embeddings;

    struct trip *unused, *reading, *copying, **last_copying;
    struct trip trips[TRIP_LIMIT];
};

struct transit {
    uint64_t slot_bytes, bytes;
    uint32_t slots;
};

static struct transit transit_for(const struct weight_index *weight_index)
{
    struct weight_totals totals = weight_index_totals(weight_index);
    uint64_t slot = MAX(MAX(totals.slot, totals.expert), MAX(weight_index->embedding_row_span, ALIGNMENT));
    uint32_t slots = (uint32_t)MAX(MIN(TRANSIT_BYTES / slot, MOST_SLOTS), FEWEST_SLOTS);
    return (struct transit){slot, pinned_affordable(slots * slot, slots * slot, UINT64_MAX), slots};
}

static uint64_t heap_bytes(const struct weight_index *weight_index)
{
    return sizeof(struct host_cache) + weight_index->slabs.count * sizeof(struct slab_place) +
           weight_index->experts.count * (sizeof(struct cache_entry) + sizeof(struct cache_block));
}

uint64_t host_cache_bytes(const struct weight_index *weight_index)
{
    return heap_bytes(weight_index) + ledger_cost(transit_for(weight_index).bytes);
}

/* A kept slab saves a read on every pass, so slabs come first here too. */
struct host_residency host_cache_residency(const struct weight_index *weight_index,
                                           struct residency residency, uint64_t room)
{
    struct weight_totals totals = weight_index_totals(weight_index);
    struct host_residency pool = {.slabs = pinned_affordable(totals.slabs, residency.streamed, room)};
    if (residency.cache < totals.experts)
        pool.experts = pinned_affordable(totals.experts, totals.experts, room - ledger_cost(pool.slabs));
    if (ledger_cost(pool.slabs) + ledger_cost(pool.experts) +
            ledger_cost(embedding_cache_bytes(weight_index)) <=
        room)
        pool.tables = embedding_cache_bytes(weight_index);
    return pool;
}

static void end_trip(struct host_cache *host, struct trip *trip)
{
    bool failed = trip->read.failure;
    if (trip->area == AREA_TRANSIT)
        host->free_slots |= 1U << trip->number;
    if (trip->area == AREA_EXPERTS && --host->experts.entries[trip->number].pins == 0 && failed)
        expert_cache_evict(&host->experts, trip->number);
    if (trip->completion) {
        if (failed)
            *trip->completion =
                (struct io_completion){trip->completion->pending, trip->read.failure, trip->read.failed_file};
        trip->completion->pending--;
        host->source.in_flight--;
    }
    trip->next = host->unused;
    host->unused = trip;
}

static void await_copy(struct host_cache *host, struct trip *trip)
{
    trip->copied = host->copies->mark(host->copies);
    trip->next = NULL;
    *host->last_copying = trip;
    host->last_copying = &trip->next;
}

static void send_on(struct host_cache *host, struct trip *trip)
{
    if (trip->area == AREA_SLABS)
        host->slabs[trip->number].loaded = true;
    pinned_send(&host->areas[trip->area], trip->to, trip->offset, trip->bytes);
    await_copy(host, trip);
}

/* Returns whether any trip has ended. */
static bool advance(struct host_cache *host)
{
    struct trip *unused = host->unused;
    if (host->reading)
        host->disk->poll(host->disk);
    for (struct trip **link = &host->reading, *trip; (trip = *link);)
        if (trip->read.pending) {
            link = &trip->next;
        } else {
            *link = trip->next;
            (trip->read.failure ? end_trip : send_on)(host, trip);
        }
    for (struct trip *trip; (trip = host->copying) && host->copies->passed(host->copies, trip->copied);) {
        if (!(host->copying = trip->next))
            host->last_copying = &host->copying;
        end_trip(host, trip);
    }
    return host->unused != unused;
}

/* Copies are too short to sleep through. */
static void wait_for_trip(struct host_cache *host)
{
    double start = os_seconds();
    while (!advance(host))
        if (!host->copying)
            host->disk->wait(host->disk);
    host->source.seconds_waited += os_seconds() - start;
}

static void settle(struct host_cache *host)
{
    while (host->reading || host->copying)
        wait_for_trip(host);
}

static struct trip *new_trip(struct host_cache *host, uint64_t bytes)
{
    while (!host->unused)
        wait_for_trip(host);
    struct trip *trip = host->unused;
    host->unused = trip->next;
    *trip = (struct trip){.bytes = bytes};
    return trip;
}

static bool place_expert(struct host_cache *host, struct trip *trip, uint32_t expert)
{
    if (!expert_cache_has(&host->experts, expert) && !expert_cache_place(&host->experts, expert, trip->bytes))
        return false;
    host->experts.entries[expert].pins++;
    trip->area = AREA_EXPERTS;
    trip->number = expert;
    trip->offset = host->experts.entries[expert].offset;
    return true;
}

/* Returns whether the item is there already. */
static bool find_place(struct host_cache *host, struct trip *trip, struct io_item item)
{
    if (item.kind == ITEM_SLAB &&
        host->slabs[item.number].offset + trip->bytes <= host->areas[AREA_SLABS].size) {
        trip->area = AREA_SLABS;
        trip->number = item.number;
        trip->offset = host->slabs[item.number].offset;
        return host->slabs[item.number].loaded;
    }
    if (item.kind == ITEM_EXPERT) {
        bool present = expert_cache_has(&host->experts, item.number);
        if (place_expert(host, trip, item.number))
            return present;
    }
    while (!host->free_slots)
        wait_for_trip(host);
    trip->number = (uint32_t)__builtin_ctz(host->free_slots);
    trip->offset = trip->number * host->slot_bytes;
    host->free_slots &= host->free_slots - 1;
    return false;
}

static void start_item(struct source *source, struct io_item item, buffer *to,
                       struct io_completion *completion)
{
    struct host_cache *host = (struct host_cache *)source;
    struct trip *trip = new_trip(host, ranges_span(item.ranges, item.count));
    trip->to = to;
    trip->completion = completion;
    completion->pending++;
    source->in_flight++;
    source->bytes_requested += trip->bytes;
    if (item.kind == ITEM_EMBEDDING_ROW && embedding_cache_send(&host->embeddings, item, to)) {
        trip->area = AREA_MIRROR;
        await_copy(host, trip);
        return;
    }
    if (find_place(host, trip, item)) {
        send_on(host, trip);
        return;
    }
    source_start_item(host->disk, item,
                      cpu_buffer(pinned_at(&host->areas[trip->area], trip->offset, trip->bytes)),
                      &trip->read);
    trip->next = NULL;
    struct trip **end = &host->reading;
    while (*end)
        end = &(*end)->next;
    *end = trip;
}

/* Copies run in order, so this one is done before the newcomer is written over its source. */
static void take_back(struct source *source, uint32_t expert, const buffer *from)
{
    struct host_cache *host = (struct host_cache *)source;
    if (expert_cache_has(&host->experts, expert))
        return;
    struct trip *trip = new_trip(host, expert_span(&host->weight_index->experts.items[expert]));
    if (place_expert(host, trip, expert)) {
        pinned_retrieve(&host->areas[AREA_EXPERTS], trip->offset, from, trip->bytes);
        await_copy(host, trip);
    } else {
        trip->next = host->unused;
        host->unused = trip;
    }
}

static void poll_trips(struct source *source)
{
    advance((struct host_cache *)source);
}

static void wait_for_arrival(struct source *source)
{
    for (uint32_t before = source->in_flight; source->in_flight == before;)
        wait_for_trip((struct host_cache *)source);
}

static void explain(struct source *source, const struct io_completion *failed, sl_error *error)
{
    struct source *disk = ((struct host_cache *)source)->disk;
    disk->explain(disk, failed, error);
}

static uint64_t pool_cost(struct host_residency pool)
{
    return ledger_cost(pool.slabs) + ledger_cost(pool.experts) + ledger_cost(pool.tables);
}

static struct host_residency pool_of(const struct host_cache *host)
{
    return (struct host_residency){host->areas[AREA_SLABS].size, host->areas[AREA_EXPERTS].size,
                                   host->embeddings.memory.size};
}

static void resize(struct host_cache *host, struct host_residency pool)
{
    struct host_residency before = pool_of(host);
    if (pool.slabs < before.slabs || pool.experts < before.experts || pool.tables < before.tables)
        settle(host);
    for (size_t i = 0; pool.slabs < before.slabs && i < host->weight_index->slabs.count; i++)
        host->slabs[i].loaded &=
            host->slabs[i].offset + slab_span(&host->weight_index->slabs.items[i]) <= pool.slabs;
    embedding_cache_resize(&host->embeddings, pool.tables);
    expert_cache_resize(&host->experts, pool.experts);
    pinned_resize(&host->areas[AREA_EXPERTS], pool.experts);
    pinned_resize(&host->areas[AREA_SLABS], pool.slabs);
}

/* The store's share changes with every prefill, so nothing is given up that there is still room for. */
void host_cache_follow(struct source *source, struct residency residency)
{
    struct host_cache *host = (struct host_cache *)source;
    struct host_residency now = pool_of(host);
    residency.streamed = MAX(residency.streamed, now.slabs);
    residency.cache = now.experts ? 0 : residency.cache;
    resize(host,
           host_cache_residency(host->weight_index, residency, pool_cost(now) + ledger_room(host->ledger)));
}

static void reclaim(void *context, uint64_t bytes)
{
    struct host_cache *host = context;
    struct host_residency now = pool_of(host);
    struct residency needs = {.streamed = now.slabs, .cache = now.experts ? 0 : UINT64_MAX};
    if (bytes <= pool_cost(now))
        resize(host, host_cache_residency(host->weight_index, needs, pool_cost(now) - bytes));
}

static void close_relay(struct source *source)
{
    struct host_cache *host = (struct host_cache *)source;
    settle(host);
    if (host->ledger->reclaim_context == host)
        host->ledger->reclaim = NULL;
    for (size_t area = 0; area < AREAS; area++)
        pinned_free(&host->areas[area]);
    ledger_credit(host->ledger, heap_bytes(host->weight_index));
    embedding_cache_free(&host->embeddings);
    expert_cache_free(&host->experts);
    free(host->slabs);
    free(host);
}

static bool prepare(struct host_cache *host, sl_error *error)
{
    const struct weight_index *weight_index = host->weight_index;
    struct weight_totals totals = weight_index_totals(weight_index);
    struct transit transit = transit_for(weight_index);
    const uint64_t most[AREAS] = {transit.slots * transit.slot_bytes, totals.slabs, totals.experts};
    for (size_t area = 0; area < AREAS; area++)
        if (!pinned_init(&host->areas[area], most[area], host->copies, host->ledger, error))
            return false;
    pinned_resize(&host->areas[AREA_TRANSIT], transit.bytes);
    host->slot_bytes = transit.slot_bytes;
    host->free_slots = UINT32_MAX >> (32 - transit.slots);

    host->slabs = allocate(weight_index->slabs.count, sizeof *host->slabs, error);
    uint64_t offset = totals.slabs;
    for (uint32_t rank = 0, state = 0; host->slabs && rank < weight_index->slabs.count; rank++) {
        uint32_t slab = weight_index_keep_order(weight_index, &state);
        host->slabs[slab].offset = offset -= slab_span(&weight_index->slabs.items[slab]);
    }
    return host->slabs &&
           embedding_cache_init(&host->embeddings, weight_index, host->disk, host->copies, host->ledger,
                                error) &&
           expert_cache_init(&host->experts, weight_index->group_size, weight_index_groups(weight_index),
                             error);
}

struct source *host_cache_open(const struct weight_index *weight_index, struct source *disk,
                               struct copy_queue *copies, const struct expert_cache *above,
                               struct ledger *ledger, sl_error *error)
{
    struct host_cache *host = allocate(1, sizeof *host, error);
    if (!host || !ledger_charge(ledger, host_cache_bytes(weight_index), error)) {
        free(host);
        return NULL;
    }
    /* The slots charge for themselves, now that there is room. */
    ledger_credit(ledger, host_cache_bytes(weight_index) - heap_bytes(weight_index));
    host->source = (struct source){disk->name,          .start_item = start_item, .take_back = take_back,
                                   .poll = poll_trips,  .wait = wait_for_arrival, .explain = explain,
                                   .close = close_relay};
    host->weight_index = weight_index;
    host->disk = disk;
    host->copies = copies;
    host->ledger = ledger;
    host->last_copying = &host->copying;
    for (struct trip *trip = host->trips; trip < host->trips + TRIP_LIMIT; host->unused = trip++)
        trip->next = host->unused;
    if (!prepare(host, error)) {
        close_relay(&host->source);
        return NULL;
    }
    host->experts.above = above;
    if (!weight_index->resident) {
        ledger->reclaim = reclaim;
        ledger->reclaim_context = host;
    }
    return &host->source;
}
