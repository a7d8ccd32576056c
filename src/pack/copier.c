#include "pack/copier.h"

#include "base/file.h"
#include "base/observer.h"
#include "base/pool.h"
#include "kernels/set.h"
#include "quantize/quantize.h"

#include <stdlib.h>
#include <string.h>

enum {
    PIECE_WEIGHTS = 1 << 18,
    ROUND_PIECES = 16,        /* for each thread, between reports of progress */
    BUFFER_LIMIT = 160 * MIB, /* for all threads; the page cache may hold as much again for a moment */
};

/* Rows of the output, within one matrix and, where heads are interleaved, within one head. */
struct piece {
    const struct entry *entry;
    uint32_t matrix, row, count;
};

struct worker {
    uint8_t *in, *out;
    sl_error error;
};

struct copier {
    const struct copy *copy;
    struct worker *workers;
    struct piece *pieces;
};

/* The rows of a head whose halves are to be interleaved, or zero. */
static uint32_t head_of(const struct copy *copy, const struct entry *entry)
{
    return entry->key.role == TENSOR_QUERY || entry->key.role == TENSOR_KEY ? copy->interleaved_head : 0;
}

/* Even, so that a piece has as many rows from one half of a head as from the other. */
static uint32_t most_rows(const struct entry *entry)
{
    return (uint32_t)MIN(round_up(divide_up(PIECE_WEIGHTS, entry->columns), 2), entry->rows);
}

static uint64_t bytes_of(const struct entry *entry, enum dtype type, uint64_t rows)
{
    return dtype_bytes(type, rows * entry->columns);
}

/* Takes a piece from where `next` points, and moves that on. */
static struct piece take_piece(const struct copy *copy, struct piece *next)
{
    struct piece piece = *next;
    uint32_t head = head_of(copy, piece.entry), unit = head ? head : piece.entry->rows;
    piece.count = MIN(most_rows(piece.entry), unit - piece.row % unit);
    next->row += piece.count;
    if (next->row == piece.entry->rows)
        *next = piece.matrix + 1 < piece.entry->stack
                    ? (struct piece){piece.entry, .matrix = piece.matrix + 1}
                    : (struct piece){.entry = piece.entry + 1};
    return piece;
}

static bool convert_row(const struct entry *entry, uint8_t *out, const uint8_t *in)
{
    if (entry->to == entry->from)
        memcpy(out, in, bytes_of(entry, entry->to, 1));
    else if (entry->to == DTYPE_F32)
        reference_decode((float *)out, entry->from, in, entry->columns);
    else
        return quantize(out, entry->to, in, entry->from, entry->columns);
    return true;
}

/* Converts the source's rows, as the piece counts them, into every `stride`th row of `out`. */
static bool convert(const struct copy *copy, struct piece rows, uint8_t *out, uint32_t stride,
                    struct worker *worker)
{
    const struct entry *entry = rows.entry;
    struct range range = entry->experts ? entry->experts[rows.matrix].ranges[entry->part] : entry->range;
    const struct catalog_file *file = &copy->catalog->files[range.file];
    if (!file_read_at(file->fd, file->path, range.offset + bytes_of(entry, entry->from, rows.row), worker->in,
                      bytes_of(entry, entry->from, rows.count), &worker->error))
        return false;
    for (uint64_t i = 0; i < rows.count; i++)
        if (!convert_row(entry, out + bytes_of(entry, entry->to, i * stride),
                         worker->in + bytes_of(entry, entry->from, i)))
            return FAIL(&worker->error, SL_ERROR_FORMAT,
                        "%s: %s has a weight that is not a number, or is too large to quantize; download the "
                        "model again",
                        file->path, entry->source_name);
    return true;
}

static bool fill(const struct copy *copy, struct piece piece, struct worker *worker)
{
    uint32_t head = head_of(copy, piece.entry);
    if (!head)
        return convert(copy, piece, worker->out, 1, worker);
    struct piece first = piece;
    first.row = piece.row - piece.row % head / 2;
    first.count = piece.count / 2;
    struct piece second = first;
    second.row += head / 2;
    return convert(copy, first, worker->out, 2, worker) &&
           convert(copy, second, worker->out + bytes_of(piece.entry, piece.entry->to, 1), 2, worker);
}

static void copy_piece(void *context, uint32_t task, unsigned thread)
{
    const struct copier *copier = context;
    const struct copy *copy = copier->copy;
    struct worker *worker = &copier->workers[thread];
    struct piece piece = copier->pieces[task];
    const struct entry *entry = piece.entry;
    uint64_t before = bytes_of(entry, entry->to, (uint64_t)piece.matrix * entry->rows + piece.row);
    if (worker->error.status == SL_OK && fill(copy, piece, worker))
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
            struct piece piece = copier->pieces[count] = take_piece(copy, &next);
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

bool copier_run(const struct copy *copy, sl_error *error)
{
    const struct manifest *manifest = copy->manifest;
    uint64_t in_bytes = ALIGNMENT, out_bytes = ALIGNMENT;
    for (size_t i = 0; i < manifest->entries.count; i++) {
        const struct entry *entry = &manifest->entries.items[i];
        in_bytes = MAX(in_bytes, round_up(bytes_of(entry, entry->from, most_rows(entry)), ALIGNMENT));
        out_bytes = MAX(out_bytes, round_up(bytes_of(entry, entry->to, most_rows(entry)), ALIGNMENT));
    }
    uint64_t share = in_bytes + out_bytes;
    unsigned threads = (unsigned)MIN(copy->threads, BUFFER_LIMIT / share);
    uint8_t *buffers = allocate(threads, share, error);
    struct copier copier = {copy, allocate(threads, sizeof *copier.workers, error),
                            allocate((size_t)threads * ROUND_PIECES, sizeof *copier.pieces, error)};
    struct pool *pool = buffers && copier.workers && copier.pieces ? pool_create(threads, error) : NULL;
    for (unsigned i = 0; pool && i < threads; i++) {
        copier.workers[i].in = buffers + i * share;
        copier.workers[i].out = buffers + i * share + in_bytes;
    }
    bool ok = pool && run_rounds(&copier, pool, threads, error) &&
              staged_write(copy->file, copy->data_start + manifest->divisor_offset, manifest->divisors,
                           manifest->divisor_count * sizeof *manifest->divisors, error);
    pool_destroy(pool);
    free(copier.pieces);
    free(copier.workers);
    free(buffers);
    return ok;
}
