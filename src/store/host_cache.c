#include "store/host_cache.h"

#include "base/os/os.h"
#include "store/pinned.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { TRANSFER_LIMIT = 192, STAGING_BYTES = 24 * MIB, FEWEST_SLOTS = 2, MOST_SLOTS = 32 };

/* An item that the cache does not keep passes through a staging slot, or if it is an embedding's row, through
 * AREA_ROWS. That has room for a whole batch, so that their reads overlap. Rows are written and not copied,
 * so neither they nor the tables are ever pinned. */
enum host_area { AREA_STAGING, AREA_SLABS, AREA_EXPERTS, AREA_TABLES, AREAS, AREA_ROWS };

/* An item on its way to the device. It is in the list `reading` while the disk fills its place, and then in
 * `copying`. It pins its expert, or holds its staging slot, until the copy has ended. */
struct host_transfer {
    struct host_transfer *next;
    enum host_area area;
    uint32_t id; /* of the staging slot, the slab or the expert */
    uint64_t offset, bytes;
    buffer *to;                       /* NULL for an expert that is lent to the CPU, or written back */
    struct io_completion *completion; /* NULL for one that is written back */
    const struct file_range *row;     /* an embedding's, [SLAB_RANGES] */
    struct io_completion read;
    fence copied;
};

struct host_slab {
    uint64_t offset;
    bool loaded;
};

struct host_cache {
    struct source source;
    const struct weight_index *weights;
    struct source *disk;
    struct device *device;
    struct ledger *ledger;

    struct pinned_memory areas[AREAS];
    uint64_t slot_bytes;
    uint32_t free_slots; /* a bit for each */
    struct host_slab *slabs;
    struct expert_cache experts;
    uint8_t *rows;
    bool *loaded_chunks; /* of the embedding tables */

    void (*recall)(void *context);
    void *borrower;

    struct link_state link;
    double busy_since, last_poll; /* when the link was last idle, and when a copy was last seen under way */
    uint64_t busy_bytes;          /* copied since then */

    struct host_transfer *unused, *reading, *copying, **last_copying;
    struct host_transfer transfers[TRANSFER_LIMIT];
};

/* The tables of embeddings. Without them a GPU would spend a tenth of a token waiting for the disk to read
 * one row. They are held whole or not at all, and are read in chunks, on demand. */

enum { TABLE_CHUNK = MIB };

static uint64_t table_room(struct file_range table)
{
    return round_up(range_span(table), TABLE_CHUNK);
}

static uint64_t tables_room(const struct weight_index *weights)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < weights->tables.count; i++)
        bytes += table_room(weights->tables.items[i]);
    return bytes;
}

/* `base` is where the table's span starts in the tables' area. */
static bool load_chunk(struct host_cache *host, struct file_range table, uint64_t base, uint64_t chunk)
{
    if (host->loaded_chunks[chunk])
        return true;
    uint64_t start = table.offset - range_lead(table) + (chunk * TABLE_CHUNK - base);
    struct file_range range = {table.file, start, MIN(table.offset + table.bytes - start, TABLE_CHUNK)};
    uint8_t *to = host->areas[AREA_TABLES].memory + chunk * TABLE_CHUNK;
    struct io_completion completion = {0};
    host->disk->start(host->disk, range, cpu_buffer(to), &completion);
    source_finish(host->disk, &completion);
    host->loaded_chunks[chunk] = !completion.failure;
    return host->loaded_chunks[chunk];
}

/* Finds where the range's span lies in the tables' area, and loads it. */
static bool load_range(struct host_cache *host, struct file_range range, uint64_t *place)
{
    uint64_t base = 0;
    for (size_t i = 0; i < host->weights->tables.count; i++) {
        struct file_range table = host->weights->tables.items[i];
        if (range.file != table.file || range.offset < table.offset ||
            range.offset + range.bytes > table.offset + table.bytes) {
            base += table_room(table);
            continue;
        }
        *place = base + round_down(range.offset, ALIGNMENT) - round_down(table.offset, ALIGNMENT);
        for (uint64_t chunk = *place / TABLE_CHUNK; chunk * TABLE_CHUNK < *place + range_span(range); chunk++)
            if (!load_chunk(host, table, base, chunk))
                return false;
        return true;
    }
    return false;
}

/* Writes a row among the device's operations, which costs no wait. `spans` are where its ranges' spans are.
 */
static void write_row(struct host_cache *host, const struct file_range *ranges, const uint8_t *const *spans,
                      buffer *to)
{
    for (size_t i = 0; i < SLAB_RANGES; i++) {
        /* Whole words are written faster. */
        uint64_t start = round_down(range_lead(ranges[i]), 16);
        uint64_t bytes = round_up(range_lead(ranges[i]) + ranges[i].bytes, 16) - start;
        if (ranges[i].bytes)
            host->device->write(host->device, buffer_at(to, start), spans[i] + start, bytes);
        host->device->done.link_bytes += bytes;
        to = buffer_at(to, range_span(ranges[i]));
    }
}

/* Returns false, with nothing copied, if the row is in no table or cannot be read. */
static bool send_table_row(struct host_cache *host, struct io_item row, buffer *to)
{
    const uint8_t *spans[SLAB_RANGES];
    for (size_t i = 0; i < SLAB_RANGES; i++) {
        uint64_t place = 0;
        if (!host->areas[AREA_TABLES].size ||
            (row.ranges[i].bytes && !load_range(host, row.ranges[i], &place)))
            return false;
        spans[i] = host->areas[AREA_TABLES].memory + place;
    }
    write_row(host, row.ranges, spans, to);
    return true;
}

static void send_read_row(struct host_cache *host, const struct host_transfer *transfer)
{
    const uint8_t *spans[SLAB_RANGES];
    for (size_t i = 0; i < SLAB_RANGES; i++)
        spans[i] = host->rows + transfer->offset + ranges_span(transfer->row, i);
    write_row(host, transfer->row, spans, transfer->to);
}

/* Sizes */

struct staging {
    uint64_t slot_bytes, bytes;
    uint32_t slots;
};

static struct staging staging_for(const struct weight_index *weights)
{
    struct weight_totals totals = weight_index_totals(weights);
    uint64_t slot = MAX(MAX(totals.largest_slab, totals.largest_expert), ALIGNMENT);
    uint32_t slots = (uint32_t)MAX(MIN(STAGING_BYTES / slot, MOST_SLOTS), FEWEST_SLOTS);
    return (struct staging){slot, pinned_affordable(slots * slot, slots * slot, UINT64_MAX), slots};
}

static uint64_t rows_bytes(const struct weight_index *weights)
{
    return EMBEDDING_BATCH * MAX(weights->embedding_row_span, ALIGNMENT);
}

static uint64_t heap_bytes(const struct weight_index *weights)
{
    return sizeof(struct host_cache) + rows_bytes(weights) + weights->slabs.count * sizeof(struct host_slab) +
           weights->experts.count * (sizeof(struct cache_entry) + sizeof(struct cache_block));
}

uint64_t host_cache_bytes(const struct weight_index *weights)
{
    return heap_bytes(weights) + ledger_cost(staging_for(weights).bytes);
}

static uint64_t cost_of(struct host_residency sizes)
{
    return ledger_cost(sizes.slabs) + ledger_cost(sizes.experts) + ledger_cost(sizes.tables);
}

/* Slabs come first, as in weight_index_residency. */
struct host_residency host_cache_residency(const struct weight_index *weights, struct residency residency,
                                           uint64_t room)
{
    struct weight_totals totals = weight_index_totals(weights);
    struct host_residency sizes = {.slabs = pinned_affordable(totals.slabs, residency.streamed, room)};
    if (residency.cache < totals.experts)
        sizes.experts = pinned_affordable(totals.experts, totals.experts, room - ledger_cost(sizes.slabs));
    uint64_t tables = pinned_affordable(tables_room(weights), UINT64_MAX, UINT64_MAX);
    if (cost_of(sizes) + ledger_cost(tables) <= room)
        sizes.tables = tables;
    return sizes;
}

/* Transfers */

static void release_transfer(struct host_cache *host, struct host_transfer *transfer)
{
    transfer->next = host->unused;
    host->unused = transfer;
}

static void unpin_expert(struct host_cache *host, uint32_t expert, bool failed)
{
    if (--host->experts.entries[expert].pins == 0 && failed)
        expert_cache_evict(&host->experts, expert);
}

static void end_transfer(struct host_cache *host, struct host_transfer *transfer)
{
    bool failed = transfer->read.failure;
    if (transfer->area == AREA_STAGING)
        host->free_slots |= 1U << transfer->id;
    if (transfer->area == AREA_EXPERTS)
        unpin_expert(host, transfer->id, failed);
    if (transfer->completion) {
        if (failed) {
            transfer->completion->failure = transfer->read.failure;
            transfer->completion->failed_file = transfer->read.failed_file;
        }
        transfer->completion->pending--;
        host->source.in_flight--;
    }
    release_transfer(host, transfer);
}

static void track_copy(struct host_cache *host, struct host_transfer *transfer)
{
    if (transfer->to)
        host->device->done.link_bytes += transfer->bytes;
    if (!host->copying) {
        host->busy_since = host->last_poll = os_seconds();
        host->busy_bytes = 0;
    }
    host->link.backlog += transfer->bytes;
    transfer->copied = host->device->copies->mark(host->device->copies);
    transfer->next = NULL;
    *host->last_copying = transfer;
    host->last_copying = &transfer->next;
}

static void send_to_device(struct host_cache *host, struct host_transfer *transfer)
{
    if (transfer->area == AREA_SLABS)
        host->slabs[transfer->id].loaded = true;
    pinned_send(&host->areas[transfer->area], transfer->to, transfer->offset, transfer->bytes);
    track_copy(host, transfer);
}

/* A copy's end tells the link's rate only if the copy was seen under way shortly before. */
static void time_copy(struct host_cache *host, uint64_t bytes)
{
    double now = os_seconds(), busy = now - host->busy_since;
    host->link.backlog -= bytes;
    host->busy_bytes += bytes;
    if (now - host->last_poll < busy / 8)
        host->link.rate += ((double)host->busy_bytes / busy - host->link.rate) / 16;
}

/* Starts the copies whose reads have ended, and ends those that are done. Returns whether any ended. */
static bool advance(struct host_cache *host)
{
    struct host_transfer *unused = host->unused;
    if (host->reading)
        host->disk->poll(host->disk);
    for (struct host_transfer **link = &host->reading; *link;) {
        struct host_transfer *transfer = *link;
        if (transfer->read.pending) {
            link = &transfer->next;
            continue;
        }
        *link = transfer->next;
        if (transfer->row && !transfer->read.failure)
            send_read_row(host, transfer);
        if (transfer->row || transfer->read.failure || !transfer->to)
            end_transfer(host, transfer);
        else
            send_to_device(host, transfer);
    }
    while (host->copying && host->device->copies->passed(host->device->copies, host->copying->copied)) {
        struct host_transfer *transfer = host->copying;
        host->copying = transfer->next;
        if (!host->copying)
            host->last_copying = &host->copying;
        time_copy(host, transfer->bytes);
        end_transfer(host, transfer);
    }
    if (host->copying)
        host->last_poll = os_seconds();
    return host->unused != unused;
}

/* It spins while a copy is under way, since copies are too short to sleep through. */
static void wait_for_transfer(struct host_cache *host)
{
    double start = os_seconds();
    while (!advance(host))
        if (!host->copying)
            host->disk->wait(host->disk);
    host->source.seconds_waited += os_seconds() - start;
}

static void drain(struct host_cache *host)
{
    while (host->reading || host->copying)
        wait_for_transfer(host);
}

static struct host_transfer *new_transfer(struct host_cache *host, uint64_t bytes)
{
    while (!host->unused)
        wait_for_transfer(host);
    struct host_transfer *transfer = host->unused;
    host->unused = transfer->next;
    *transfer = (struct host_transfer){.bytes = bytes};
    return transfer;
}

static bool place_expert(struct host_cache *host, struct host_transfer *transfer, uint32_t expert)
{
    if (!expert_cache_has(&host->experts, expert) &&
        !expert_cache_place(&host->experts, expert, transfer->bytes, INFINITY))
        return false;
    host->experts.entries[expert].pins++;
    transfer->area = AREA_EXPERTS;
    transfer->id = expert;
    transfer->offset = host->experts.entries[expert].offset;
    return true;
}

/* Gives the transfer a place in memory. Returns whether the item is there already. */
static bool find_place(struct host_cache *host, struct host_transfer *transfer, struct io_item item)
{
    if (item.kind == IO_EMBEDDING_ROW) {
        transfer->area = AREA_ROWS;
        transfer->offset = item.id * host->weights->embedding_row_span;
        transfer->row = item.ranges;
        return false;
    }
    if (item.kind == IO_SLAB &&
        host->slabs[item.id].offset + transfer->bytes <= host->areas[AREA_SLABS].size) {
        transfer->area = AREA_SLABS;
        transfer->id = item.id;
        transfer->offset = host->slabs[item.id].offset;
        return host->slabs[item.id].loaded;
    }
    if (item.kind == IO_EXPERT) {
        bool present = expert_cache_has(&host->experts, item.id);
        if (place_expert(host, transfer, item.id))
            return present;
    }
    while (!host->free_slots)
        wait_for_transfer(host);
    transfer->id = (uint32_t)__builtin_ctz(host->free_slots);
    transfer->offset = transfer->id * host->slot_bytes;
    host->free_slots &= host->free_slots - 1;
    return false;
}

static void track_transfer(struct host_cache *host, struct host_transfer *transfer,
                           struct io_completion *completion)
{
    transfer->completion = completion;
    completion->pending++;
    host->source.in_flight++;
}

static void start_read(struct host_cache *host, struct host_transfer *transfer, struct io_item item)
{
    uint8_t *to = transfer->row ? host->rows + transfer->offset
                                : pinned_at(&host->areas[transfer->area], transfer->offset, transfer->bytes);
    source_start_item(host->disk, item, cpu_buffer(to), &transfer->read);
    struct host_transfer **end = &host->reading;
    while (*end)
        end = &(*end)->next;
    *end = transfer;
}

static void start_item(struct source *source, struct io_item item, buffer *to,
                       struct io_completion *completion)
{
    struct host_cache *host = (struct host_cache *)source;
    source->bytes_requested += ranges_span(item.ranges, item.count);
    if (item.kind == IO_EMBEDDING_ROW && send_table_row(host, item, to))
        return;
    struct host_transfer *transfer = new_transfer(host, ranges_span(item.ranges, item.count));
    transfer->to = to;
    track_transfer(host, transfer, completion);
    if (find_place(host, transfer, item))
        send_to_device(host, transfer);
    else
        start_read(host, transfer, item);
}

bool host_cache_lend(struct source *source, uint32_t expert, struct io_completion *read)
{
    struct host_cache *host = (struct host_cache *)source;
    if (host->experts.entries[expert].pins)
        return false;
    if (!expert_cache_has(&host->experts, expert)) {
        const struct expert_ranges *stored = &host->weights->experts.items[expert];
        struct host_transfer *transfer = new_transfer(host, expert_span(stored));
        if (!place_expert(host, transfer, expert)) {
            release_transfer(host, transfer);
            return false;
        }
        track_transfer(host, transfer, read);
        start_read(host, transfer, (struct io_item){stored->ranges, EXPERT_RANGES, IO_EXPERT, expert});
    }
    host->experts.entries[expert].pins++;
    return true;
}

void host_cache_give_back(struct source *source, uint32_t expert, bool failed)
{
    unpin_expert((struct host_cache *)source, expert, failed);
}

void host_cache_on_shrink(struct source *source, void (*recall)(void *context), void *context)
{
    ((struct host_cache *)source)->recall = recall;
    ((struct host_cache *)source)->borrower = context;
}

const buffer *host_cache_find(const struct source *source, uint32_t expert)
{
    const struct host_cache *host = (const struct host_cache *)source;
    if (!expert_cache_has(&host->experts, expert))
        return NULL;
    return cpu_buffer(host->areas[AREA_EXPERTS].memory + host->experts.entries[expert].offset);
}

struct link_state host_cache_link(const struct source *source)
{
    return ((const struct host_cache *)source)->link;
}

/* Copies run in order, so this one ends before the device's next expert overwrites its source. */
static void write_back(struct source *source, uint32_t expert, const buffer *from)
{
    struct host_cache *host = (struct host_cache *)source;
    if (expert_cache_has(&host->experts, expert))
        return;
    struct host_transfer *transfer = new_transfer(host, expert_span(&host->weights->experts.items[expert]));
    if (!place_expert(host, transfer, expert)) {
        release_transfer(host, transfer);
        return;
    }
    pinned_receive(&host->areas[AREA_EXPERTS], transfer->offset, from, transfer->bytes);
    track_copy(host, transfer);
}

static void poll_transfers(struct source *source)
{
    advance((struct host_cache *)source);
}

static void wait_for_item(struct source *source)
{
    for (uint32_t before = source->in_flight; source->in_flight == before;)
        wait_for_transfer((struct host_cache *)source);
}

static void explain(struct source *source, const struct io_completion *failed, sl_error *error)
{
    struct source *disk = ((struct host_cache *)source)->disk;
    disk->explain(disk, failed, error);
}

/* Resizing, opening and closing */

static struct host_residency sizes_of(const struct host_cache *host)
{
    return (struct host_residency){host->areas[AREA_SLABS].size, host->areas[AREA_EXPERTS].size,
                                   host->areas[AREA_TABLES].size};
}

static void resize(struct host_cache *host, struct host_residency sizes)
{
    struct host_residency before = sizes_of(host);
    if (sizes.experts < before.experts && host->recall)
        host->recall(host->borrower);
    if (sizes.slabs < before.slabs || sizes.experts < before.experts || sizes.tables < before.tables)
        drain(host);
    for (size_t i = 0; sizes.slabs < before.slabs && i < host->weights->slabs.count; i++)
        if (host->slabs[i].offset + slab_span(&host->weights->slabs.items[i]) > sizes.slabs)
            host->slabs[i].loaded = false;
    if (sizes.tables < before.tables)
        memset(host->loaded_chunks, false, tables_room(host->weights) / TABLE_CHUNK);
    pinned_resize(&host->areas[AREA_TABLES], sizes.tables);
    expert_cache_resize(&host->experts, sizes.experts);
    pinned_resize(&host->areas[AREA_EXPERTS], sizes.experts);
    pinned_resize(&host->areas[AREA_SLABS], sizes.slabs);
}

/* The store's size changes with every prefill, so the cache gives up nothing that it still has room for. */
void host_cache_follow(struct source *source, struct residency residency)
{
    struct host_cache *host = (struct host_cache *)source;
    struct host_residency now = sizes_of(host);
    residency.streamed = MAX(residency.streamed, now.slabs);
    if (now.experts)
        residency.cache = 0;
    resize(host, host_cache_residency(host->weights, residency, cost_of(now) + ledger_room(host->ledger)));
}

static void reclaim(void *context, uint64_t bytes)
{
    struct host_cache *host = context;
    struct host_residency now = sizes_of(host);
    struct residency needs = {.streamed = now.slabs, .cache = now.experts ? 0 : UINT64_MAX};
    if (bytes <= cost_of(now))
        resize(host, host_cache_residency(host->weights, needs, cost_of(now) - bytes));
}

static void close_cache(struct source *source)
{
    struct host_cache *host = (struct host_cache *)source;
    drain(host);
    if (host->ledger->reclaim_context == host)
        host->ledger->reclaim = NULL;
    for (size_t area = 0; area < AREAS; area++)
        pinned_free(&host->areas[area]);
    ledger_credit(host->ledger, heap_bytes(host->weights));
    if (host->rows)
        os_unmap(host->rows, rows_bytes(host->weights));
    free(host->loaded_chunks);
    expert_cache_free(&host->experts);
    free(host->slabs);
    free(host);
}

static bool allocate_areas(struct host_cache *host, sl_error *error)
{
    const struct weight_index *weights = host->weights;
    struct weight_totals totals = weight_index_totals(weights);
    struct staging staging = staging_for(weights);
    const uint64_t most[AREAS] = {staging.slots * staging.slot_bytes, totals.slabs, totals.experts,
                                  tables_room(weights)};
    for (size_t area = 0; area < AREAS; area++)
        if (!pinned_init(&host->areas[area], most[area], host->device->copies, host->ledger, error))
            return false;
    pinned_resize(&host->areas[AREA_STAGING], staging.bytes);
    host->slot_bytes = staging.slot_bytes;
    host->free_slots = UINT32_MAX >> (32 - staging.slots);

    host->rows = os_map(rows_bytes(weights));
    if (!host->rows)
        return FAIL_MEMORY(error);
    host->slabs = allocate(weights->slabs.count, sizeof *host->slabs, error);
    if (!host->slabs)
        return false;
    /* Slabs lie in the reverse of the store's order, so a small area holds those that the store keeps last.
     */
    uint64_t offset = totals.slabs;
    for (uint32_t rank = 0, state = 0; rank < weights->slabs.count; rank++) {
        uint32_t slab = weight_index_keep_order(weights, &state);
        offset -= slab_span(&weights->slabs.items[slab]);
        host->slabs[slab].offset = offset;
    }

    host->loaded_chunks = allocate(most[AREA_TABLES] / TABLE_CHUNK, sizeof(bool), error);
    return host->loaded_chunks &&
           expert_cache_init(&host->experts, weights->group_size, weight_index_groups(weights), error);
}

struct source *host_cache_open(const struct weight_index *weights, struct source *disk, struct device *device,
                               const struct expert_cache *upper, struct ledger *ledger, sl_error *error)
{
    struct host_cache *host = allocate(1, sizeof *host, error);
    if (!host || !ledger_charge(ledger, host_cache_bytes(weights), error)) {
        free(host);
        return NULL;
    }
    /* Room for the staging slots is now certain. pinned_resize charges for them again. */
    ledger_credit(ledger, host_cache_bytes(weights) - heap_bytes(weights));
    host->source = (struct source){.name = disk->name,
                                   .start_item = start_item,
                                   .write_back = write_back,
                                   .poll = poll_transfers,
                                   .wait = wait_for_item,
                                   .explain = explain,
                                   .close = close_cache};
    host->weights = weights;
    host->disk = disk;
    host->device = device;
    host->ledger = ledger;
    host->link.rate = device->copies->rate;
    host->last_copying = &host->copying;
    for (size_t i = 0; i < TRANSFER_LIMIT; i++)
        release_transfer(host, &host->transfers[i]);
    if (!allocate_areas(host, error)) {
        close_cache(&host->source);
        return NULL;
    }
    host->experts.upper = upper;
    if (!weights->resident) {
        ledger->reclaim = reclaim;
        ledger->reclaim_context = host;
    }
    return &host->source;
}
