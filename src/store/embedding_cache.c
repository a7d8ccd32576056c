#include "store/embedding_cache.h"

#include <stdlib.h>
#include <string.h>

enum { PIECE = MIB };

static uint64_t room_of(struct file_range table)
{
    return round_up(range_span(table), PIECE);
}

static uint64_t piece_count(const struct weight_index *weight_index)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < weight_index->tables.count; i++)
        bytes += room_of(weight_index->tables.items[i]);
    return bytes / PIECE;
}

uint64_t embedding_cache_bytes(const struct weight_index *weight_index)
{
    return pinned_affordable(piece_count(weight_index) * PIECE, UINT64_MAX, UINT64_MAX);
}

bool embedding_cache_init(struct embedding_cache *embeddings, const struct weight_index *weight_index,
                          struct source *disk, struct copy_queue *copies, struct ledger *ledger,
                          sl_error *error)
{
    *embeddings = (struct embedding_cache){
        weight_index, disk, .loaded = allocate(piece_count(weight_index), sizeof(bool), error)};
    return embeddings->loaded &&
           pinned_init(&embeddings->memory, piece_count(weight_index) * PIECE, copies, ledger, error);
}

void embedding_cache_free(struct embedding_cache *embeddings)
{
    pinned_free(&embeddings->memory);
    free(embeddings->loaded);
}

void embedding_cache_resize(struct embedding_cache *embeddings, uint64_t size)
{
    if (size < embeddings->memory.size)
        memset(embeddings->loaded, false, piece_count(embeddings->weight_index));
    pinned_resize(&embeddings->memory, size);
}

/* `base` is the table's place, which stands for the start of its span. */
static bool load(struct embedding_cache *embeddings, struct file_range table, uint64_t base, uint64_t piece)
{
    if (embeddings->loaded[piece])
        return true;
    uint64_t start = table.offset - range_lead(table) + (piece * PIECE - base);
    struct file_range range = {table.file, start, MIN(table.offset + table.bytes - start, PIECE)};
    struct io_completion completion = {0};
    embeddings->disk->start(embeddings->disk, range,
                            cpu_buffer(pinned_at(&embeddings->memory, piece * PIECE, PIECE)), &completion);
    source_finish(embeddings->disk, &completion);
    return embeddings->loaded[piece] = !completion.failure;
}

static bool find(struct embedding_cache *embeddings, struct file_range range, uint64_t *place)
{
    const struct file_range *table = embeddings->weight_index->tables.items,
                            *end = table + embeddings->weight_index->tables.count;
    for (uint64_t base = 0; table < end; base += room_of(*table++)) {
        if (range.file != table->file || range.offset < table->offset ||
            range.offset + range.bytes > table->offset + table->bytes)
            continue;
        *place = base + round_down(range.offset, ALIGNMENT) - round_down(table->offset, ALIGNMENT);
        for (uint64_t piece = *place / PIECE; piece * PIECE < *place + range_span(range); piece++)
            if (!load(embeddings, *table, base, piece))
                return false;
        return true;
    }
    return false;
}

bool embedding_cache_send(struct embedding_cache *embeddings, struct io_item embedding_row, buffer *to)
{
    uint64_t places[SLAB_RANGES] = {0};
    for (size_t i = 0; i < SLAB_RANGES; i++)
        if (!embeddings->memory.size ||
            (embedding_row.ranges[i].bytes && !find(embeddings, embedding_row.ranges[i], &places[i])))
            return false;
    for (size_t i = 0; i < SLAB_RANGES; to = buffer_at(to, range_span(embedding_row.ranges[i++])))
        pinned_send(&embeddings->memory, to, places[i], range_span(embedding_row.ranges[i]));
    return true;
}
