#include "store/host_cache.h"

#include "base/os/os.h"
#include "store/embedding_cache.h"

#include <stdlib.h>

enum { TRIP_LIMIT = 192, TRANSIT_BYTES = 24 * MIB, FEWEST_SLOTS = 2, MOST_SLOTS = 32 };

/* What is not kept passes through a slot. */
enum area { AREA_TRANSIT, AREA_SLABS, AREA_BUNDLES, AREAS, AREA_MIRROR };

/* An item on its way: from the disk if the host lacks it, and then over the link. */
struct trip {
    struct trip *next;
    enum area area;
    uint32_t number; /* of the slot, the slab or the bundle */
    uint64_t offset, bytes;
    buffer *to;
    struct arrival *arrival; /* NULL for a bundle that is coming back */
    struct arrival read;
    fence copied;
};

struct slab_place {
    uint64_t offset;
    bool loaded;
};

struct relay {
    struct source source;
    const struct inventory *inventory;
    struct source *disk;
    struct link *link;
    struct ledger *ledger;

    struct pinned areas[AREAS];
    uint64_t slot_bytes;
    uint32_t free_slots; /* a bit for each */
    struct slab_place *slabs;
    struct cache bundles;
    struct mirror mirror;

    struct trip *unused, *reading, *copying, **last_copying;
    struct trip trips[TRIP_LIMIT];
};

struct transit {
    uint64_t slot_bytes, bytes;
    uint32_t slots;
};

static struct transit transit_for(const struct inventory *inventory)
{
    struct totals totals = inventory_totals(inventory);
    uint64_t slot = MAX(MAX(totals.slot, totals.bundle), MAX(inventory->snippet_span, ALIGNMENT));
    uint32_t slots = (uint32_t)MAX(MIN(TRANSIT_BYTES / slot, MOST_SLOTS), FEWEST_SLOTS);
    return (struct transit){slot, pinned_affordable(slots * slot, slots * slot, UINT64_MAX), slots};
}

static uint64_t heap_bytes(const struct inventory *inventory)
{
    return sizeof(struct relay) + inventory->slabs.count * sizeof(struct slab_place) +
           inventory->bundles.count * (sizeof(struct cache_entry) + sizeof(struct cache_block));
}

uint64_t relay_bytes(const struct inventory *inventory)
{
    return heap_bytes(inventory) + ledger_cost(transit_for(inventory).bytes);
}

/* A kept slab saves a read on every pass, so slabs come first here too. */
struct host_pool relay_share(const struct inventory *inventory, struct residency residency, uint64_t room)
{
    struct totals totals = inventory_totals(inventory);
    struct host_pool pool = {.slabs = pinned_affordable(totals.slabs, residency.streamed, room)};
    if (residency.cache < totals.bundles)
        pool.bundles = pinned_affordable(totals.bundles, totals.bundles, room - ledger_cost(pool.slabs));
    if (ledger_cost(pool.slabs) + ledger_cost(pool.bundles) + ledger_cost(mirror_bytes(inventory)) <= room)
        pool.tables = mirror_bytes(inventory);
    return pool;
}

static void end_trip(struct relay *relay, struct trip *trip)
{
    bool failed = trip->read.failure;
    if (trip->area == AREA_TRANSIT)
        relay->free_slots |= 1U << trip->number;
    if (trip->area == AREA_BUNDLES && --relay->bundles.entries[trip->number].pins == 0 && failed)
        cache_evict(&relay->bundles, trip->number);
    if (trip->arrival) {
        if (failed)
            *trip->arrival =
                (struct arrival){trip->arrival->pending, trip->read.failure, trip->read.failed_file};
        trip->arrival->pending--;
        relay->source.in_flight--;
    }
    trip->next = relay->unused;
    relay->unused = trip;
}

static void await_copy(struct relay *relay, struct trip *trip)
{
    trip->copied = relay->link->mark(relay->link);
    trip->next = NULL;
    *relay->last_copying = trip;
    relay->last_copying = &trip->next;
}

static void send_on(struct relay *relay, struct trip *trip)
{
    if (trip->area == AREA_SLABS)
        relay->slabs[trip->number].loaded = true;
    pinned_send(&relay->areas[trip->area], trip->to, trip->offset, trip->bytes);
    await_copy(relay, trip);
}

/* Returns whether any trip has ended. */
static bool advance(struct relay *relay)
{
    struct trip *unused = relay->unused;
    if (relay->reading)
        relay->disk->poll(relay->disk);
    for (struct trip **link = &relay->reading, *trip; (trip = *link);)
        if (trip->read.pending) {
            link = &trip->next;
        } else {
            *link = trip->next;
            (trip->read.failure ? end_trip : send_on)(relay, trip);
        }
    for (struct trip *trip; (trip = relay->copying) && relay->link->passed(relay->link, trip->copied);) {
        if (!(relay->copying = trip->next))
            relay->last_copying = &relay->copying;
        end_trip(relay, trip);
    }
    return relay->unused != unused;
}

/* Copies are too short to sleep through. */
static void wait_for_trip(struct relay *relay)
{
    double start = os_seconds();
    while (!advance(relay))
        if (!relay->copying)
            relay->disk->wait(relay->disk);
    relay->source.seconds_waited += os_seconds() - start;
}

static void settle(struct relay *relay)
{
    while (relay->reading || relay->copying)
        wait_for_trip(relay);
}

static struct trip *new_trip(struct relay *relay, uint64_t bytes)
{
    while (!relay->unused)
        wait_for_trip(relay);
    struct trip *trip = relay->unused;
    relay->unused = trip->next;
    *trip = (struct trip){.bytes = bytes};
    return trip;
}

static bool place_bundle(struct relay *relay, struct trip *trip, uint32_t bundle)
{
    if (!cache_has(&relay->bundles, bundle) && !cache_place(&relay->bundles, bundle, trip->bytes))
        return false;
    relay->bundles.entries[bundle].pins++;
    trip->area = AREA_BUNDLES;
    trip->number = bundle;
    trip->offset = relay->bundles.entries[bundle].offset;
    return true;
}

/* Returns whether the item is there already. */
static bool find_place(struct relay *relay, struct trip *trip, struct item item)
{
    if (item.kind == ITEM_SLAB &&
        relay->slabs[item.number].offset + trip->bytes <= relay->areas[AREA_SLABS].size) {
        trip->area = AREA_SLABS;
        trip->number = item.number;
        trip->offset = relay->slabs[item.number].offset;
        return relay->slabs[item.number].loaded;
    }
    if (item.kind == ITEM_BUNDLE) {
        bool present = cache_has(&relay->bundles, item.number);
        if (place_bundle(relay, trip, item.number))
            return present;
    }
    while (!relay->free_slots)
        wait_for_trip(relay);
    trip->number = (uint32_t)__builtin_ctz(relay->free_slots);
    trip->offset = trip->number * relay->slot_bytes;
    relay->free_slots &= relay->free_slots - 1;
    return false;
}

static void start_item(struct source *source, struct item item, buffer *to, struct arrival *arrival)
{
    struct relay *relay = (struct relay *)source;
    struct trip *trip = new_trip(relay, ranges_span(item.ranges, item.count));
    trip->to = to;
    trip->arrival = arrival;
    arrival->pending++;
    source->in_flight++;
    source->bytes_requested += trip->bytes;
    if (item.kind == ITEM_SNIPPET && mirror_send(&relay->mirror, item, to)) {
        trip->area = AREA_MIRROR;
        await_copy(relay, trip);
        return;
    }
    if (find_place(relay, trip, item)) {
        send_on(relay, trip);
        return;
    }
    source_start_item(relay->disk, item,
                      cpu_buffer(pinned_at(&relay->areas[trip->area], trip->offset, trip->bytes)),
                      &trip->read);
    trip->next = NULL;
    struct trip **end = &relay->reading;
    while (*end)
        end = &(*end)->next;
    *end = trip;
}

/* Copies run in order, so this one is done before the newcomer is written over its source. */
static void take_back(struct source *source, uint32_t bundle, const buffer *from)
{
    struct relay *relay = (struct relay *)source;
    if (cache_has(&relay->bundles, bundle))
        return;
    struct trip *trip = new_trip(relay, bundle_span(&relay->inventory->bundles.items[bundle]));
    if (place_bundle(relay, trip, bundle)) {
        pinned_retrieve(&relay->areas[AREA_BUNDLES], trip->offset, from, trip->bytes);
        await_copy(relay, trip);
    } else {
        trip->next = relay->unused;
        relay->unused = trip;
    }
}

static void poll_trips(struct source *source)
{
    advance((struct relay *)source);
}

static void wait_for_arrival(struct source *source)
{
    for (uint32_t before = source->in_flight; source->in_flight == before;)
        wait_for_trip((struct relay *)source);
}

static void explain(struct source *source, const struct arrival *failed, sl_error *error)
{
    struct source *disk = ((struct relay *)source)->disk;
    disk->explain(disk, failed, error);
}

static uint64_t pool_cost(struct host_pool pool)
{
    return ledger_cost(pool.slabs) + ledger_cost(pool.bundles) + ledger_cost(pool.tables);
}

static struct host_pool pool_of(const struct relay *relay)
{
    return (struct host_pool){relay->areas[AREA_SLABS].size, relay->areas[AREA_BUNDLES].size,
                              relay->mirror.memory.size};
}

static void resize(struct relay *relay, struct host_pool pool)
{
    struct host_pool before = pool_of(relay);
    if (pool.slabs < before.slabs || pool.bundles < before.bundles || pool.tables < before.tables)
        settle(relay);
    for (size_t i = 0; pool.slabs < before.slabs && i < relay->inventory->slabs.count; i++)
        relay->slabs[i].loaded &=
            relay->slabs[i].offset + slab_span(&relay->inventory->slabs.items[i]) <= pool.slabs;
    mirror_resize(&relay->mirror, pool.tables);
    cache_resize(&relay->bundles, pool.bundles);
    pinned_resize(&relay->areas[AREA_BUNDLES], pool.bundles);
    pinned_resize(&relay->areas[AREA_SLABS], pool.slabs);
}

/* The store's share changes with every prefill, so nothing is given up that there is still room for. */
void relay_follow(struct source *source, struct residency residency)
{
    struct relay *relay = (struct relay *)source;
    struct host_pool now = pool_of(relay);
    residency.streamed = MAX(residency.streamed, now.slabs);
    residency.cache = now.bundles ? 0 : residency.cache;
    resize(relay, relay_share(relay->inventory, residency, pool_cost(now) + ledger_room(relay->ledger)));
}

static void reclaim(void *context, uint64_t bytes)
{
    struct relay *relay = context;
    struct host_pool now = pool_of(relay);
    struct residency needs = {.streamed = now.slabs, .cache = now.bundles ? 0 : UINT64_MAX};
    if (bytes <= pool_cost(now))
        resize(relay, relay_share(relay->inventory, needs, pool_cost(now) - bytes));
}

static void close_relay(struct source *source)
{
    struct relay *relay = (struct relay *)source;
    settle(relay);
    if (relay->ledger->reclaim_context == relay)
        relay->ledger->reclaim = NULL;
    for (size_t area = 0; area < AREAS; area++)
        pinned_free(&relay->areas[area]);
    ledger_credit(relay->ledger, heap_bytes(relay->inventory));
    mirror_free(&relay->mirror);
    cache_free(&relay->bundles);
    free(relay->slabs);
    free(relay);
}

static bool prepare(struct relay *relay, sl_error *error)
{
    const struct inventory *inventory = relay->inventory;
    struct totals totals = inventory_totals(inventory);
    struct transit transit = transit_for(inventory);
    const uint64_t most[AREAS] = {transit.slots * transit.slot_bytes, totals.slabs, totals.bundles};
    for (size_t area = 0; area < AREAS; area++)
        if (!pinned_init(&relay->areas[area], most[area], relay->link, relay->ledger, error))
            return false;
    pinned_resize(&relay->areas[AREA_TRANSIT], transit.bytes);
    relay->slot_bytes = transit.slot_bytes;
    relay->free_slots = UINT32_MAX >> (32 - transit.slots);

    relay->slabs = allocate(inventory->slabs.count, sizeof *relay->slabs, error);
    uint64_t offset = totals.slabs;
    for (uint32_t rank = 0, state = 0; relay->slabs && rank < inventory->slabs.count; rank++) {
        uint32_t slab = inventory_keep_order(inventory, &state);
        relay->slabs[slab].offset = offset -= slab_span(&inventory->slabs.items[slab]);
    }
    return relay->slabs &&
           mirror_init(&relay->mirror, inventory, relay->disk, relay->link, relay->ledger, error) &&
           cache_init(&relay->bundles, inventory->group_size, inventory_groups(inventory), error);
}

struct source *relay_open(const struct inventory *inventory, struct source *disk, struct link *link,
                          const struct cache *above, struct ledger *ledger, sl_error *error)
{
    struct relay *relay = allocate(1, sizeof *relay, error);
    if (!relay || !ledger_charge(ledger, relay_bytes(inventory), error)) {
        free(relay);
        return NULL;
    }
    /* The slots charge for themselves, now that there is room. */
    ledger_credit(ledger, relay_bytes(inventory) - heap_bytes(inventory));
    relay->source = (struct source){disk->name,          .start_item = start_item, .take_back = take_back,
                                    .poll = poll_trips,  .wait = wait_for_arrival, .explain = explain,
                                    .close = close_relay};
    relay->inventory = inventory;
    relay->disk = disk;
    relay->link = link;
    relay->ledger = ledger;
    relay->last_copying = &relay->copying;
    for (struct trip *trip = relay->trips; trip < relay->trips + TRIP_LIMIT; relay->unused = trip++)
        trip->next = relay->unused;
    if (!prepare(relay, error)) {
        close_relay(&relay->source);
        return NULL;
    }
    relay->bundles.above = above;
    if (!inventory->resident) {
        ledger->reclaim = reclaim;
        ledger->reclaim_context = relay;
    }
    return &relay->source;
}
