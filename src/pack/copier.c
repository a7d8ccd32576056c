#include "pack/copier.h"

#include "backend/cpu/kernels.h"
#include "base/observer.h"
#include "base/pool.h"
#include "pack/piece.h"

#include <stdlib.h>

enum {
    ROUND_PIECES = 16,        /* for each thread, between reports of progress */
    BUFFER_LIMIT = 160 * MIB, /* for all threads; the page cache may hold as much again for a moment */
};

struct copier {
    const struct copy *copy;
    struct worker *workers;
    struct piece *pieces;
};

static void copy_piece(void *context, uint32_t task, unsigned thread)
{
    const struct copier *copier = context;
    const struct copy *copy = copier->copy;
    struct worker *worker = &copier->workers[thread];
    struct piece piece = copier->pieces[task];
    const struct entry *entry = piece.entry;
    uint64_t before = bytes_of(entry, entry->to, (uint64_t)piece.matrix * entry->rows + piece.row);
    if (worker->error.status == SL_OK && piece_fill(copy, piece, worker))
        staged_write(copy->file, copy->data_start + entry->offset + before, worker->out,
                     bytes_of(entry, entry->to, piece.count), &worker->error);
}

static bool run_rounds(struct copier *copier, struct pool *pool, unsigned threads, sl_error *error)
{
    const struct copy *copy = copier->copy;
    const struct entry *entries = copy->manifest->entries.items,
                       *end = entries + copy->manifest->entries.count;
    sl_progress progress = {SL_STAGE_PACK, .item = copy->file->path};
    for (const struct entry *entry = entries; entry < end; entry++)
        progress.total += bytes_of(entry, entry->to, (uint64_t)entry->stack * entry->rows);

    for (struct piece next = {.entry = entries}; observer_progress(copy->observer, progress, error);) {
        if (next.entry == end)
            return true;
        uint32_t count = 0;
        for (; count < threads * ROUND_PIECES && next.entry < end; count++) {
            struct piece piece = copier->pieces[count] = piece_take(copy, &next);
            progress.done += bytes_of(piece.entry, piece.entry->to, piece.count);
        }
        pool_run(pool, count, copy_piece, copier);
        for (unsigned i = 0; i < threads; i++) {
            if (copier->workers[i].error.status != SL_OK) {
                *error = copier->workers[i].error;
                return false;
            }
        }
    }
    return false;
}

static bool write_divisors(const struct copy *copy, sl_error *error)
{
    const struct manifest *manifest = copy->manifest;
    for (size_t i = 0; i < DIVISOR_LIST_LIMIT && manifest->divisors[i].count; i++)
        if (!staged_write(copy->file, copy->data_start + manifest->divisor_offsets[i],
                          manifest->divisors[i].values, manifest->divisors[i].count * sizeof(float), error))
            return false;
    return true;
}

bool copier_run(const struct copy *copy, sl_error *error)
{
    const struct manifest *manifest = copy->manifest;
    uint64_t in_bytes = ALIGNMENT, out_bytes = ALIGNMENT, spare_bytes = 0;
    for (size_t i = 0; i < manifest->entries.count; i++) {
        struct needs needs = piece_needs(&manifest->entries.items[i]);
        in_bytes = MAX(in_bytes, round_up(needs.in, ALIGNMENT));
        out_bytes = MAX(out_bytes, round_up(needs.out, ALIGNMENT));
        spare_bytes = MAX(spare_bytes, round_up(needs.spare, ALIGNMENT));
    }
    uint64_t share = in_bytes + out_bytes + spare_bytes;
    unsigned threads = (unsigned)MIN(copy->threads, MAX(BUFFER_LIMIT / share, 1));
    uint8_t *buffers = allocate(threads, share, error);
    struct copier copier = {copy, allocate(threads, sizeof *copier.workers, error),
                            allocate((size_t)threads * ROUND_PIECES, sizeof *copier.pieces, error)};
    struct pool *pool = buffers && copier.workers && copier.pieces ? pool_create(threads, error) : NULL;
    for (unsigned i = 0; pool && i < threads; i++) {
        copier.workers[i].in = buffers + i * share;
        copier.workers[i].out = buffers + i * share + in_bytes;
        copier.workers[i].spare = copier.workers[i].out + out_bytes;
    }
    bool ok = pool && run_rounds(&copier, pool, threads, error) && write_divisors(copy, error);
    pool_destroy(pool);
    free(copier.pieces);
    free(copier.workers);
    free(buffers);
    return ok;
}
