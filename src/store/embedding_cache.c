#include "store/embedding_cache.h"

#include <stdlib.h>
#include <string.h>

enum { PIECE = MIB };

static uint64_t room_of(struct range table)
{
    return round_up(range_span(table), PIECE);
}

static uint64_t piece_count(const struct inventory *inventory)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < inventory->tables.count; i++)
        bytes += room_of(inventory->tables.items[i]);
    return bytes / PIECE;
}

uint64_t mirror_bytes(const struct inventory *inventory)
{
    return pinned_affordable(piece_count(inventory) * PIECE, UINT64_MAX, UINT64_MAX);
}

bool mirror_init(struct mirror *mirror, const struct inventory *inventory, struct source *disk,
                 struct link *link, struct ledger *ledger, sl_error *error)
{
    *mirror =
        (struct mirror){inventory, disk, .loaded = allocate(piece_count(inventory), sizeof(bool), error)};
    return mirror->loaded &&
           pinned_init(&mirror->memory, piece_count(inventory) * PIECE, link, ledger, error);
}

void mirror_free(struct mirror *mirror)
{
    pinned_free(&mirror->memory);
    free(mirror->loaded);
}

void mirror_resize(struct mirror *mirror, uint64_t size)
{
    if (size < mirror->memory.size)
        memset(mirror->loaded, false, piece_count(mirror->inventory));
    pinned_resize(&mirror->memory, size);
}

/* `base` is the table's place, which stands for the start of its span. */
static bool load(struct mirror *mirror, struct range table, uint64_t base, uint64_t piece)
{
    if (mirror->loaded[piece])
        return true;
    uint64_t start = table.offset - range_lead(table) + (piece * PIECE - base);
    struct range range = {table.file, start, MIN(table.offset + table.bytes - start, PIECE)};
    struct arrival arrival = {0};
    mirror->disk->start(mirror->disk, range, cpu_buffer(pinned_at(&mirror->memory, piece * PIECE, PIECE)),
                        &arrival);
    source_finish(mirror->disk, &arrival);
    return mirror->loaded[piece] = !arrival.failure;
}

static bool find(struct mirror *mirror, struct range range, uint64_t *place)
{
    const struct range *table = mirror->inventory->tables.items,
                       *end = table + mirror->inventory->tables.count;
    for (uint64_t base = 0; table < end; base += room_of(*table++)) {
        if (range.file != table->file || range.offset < table->offset ||
            range.offset + range.bytes > table->offset + table->bytes)
            continue;
        *place = base + round_down(range.offset, ALIGNMENT) - round_down(table->offset, ALIGNMENT);
        for (uint64_t piece = *place / PIECE; piece * PIECE < *place + range_span(range); piece++)
            if (!load(mirror, *table, base, piece))
                return false;
        return true;
    }
    return false;
}

bool mirror_send(struct mirror *mirror, struct item snippet, buffer *to)
{
    uint64_t places[SLAB_RANGES] = {0};
    for (size_t i = 0; i < SLAB_RANGES; i++)
        if (!mirror->memory.size || (snippet.ranges[i].bytes && !find(mirror, snippet.ranges[i], &places[i])))
            return false;
    for (size_t i = 0; i < SLAB_RANGES; to = buffer_at(to, range_span(snippet.ranges[i++])))
        pinned_send(&mirror->memory, to, places[i], range_span(snippet.ranges[i]));
    return true;
}
