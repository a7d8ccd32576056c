#include "pack/piece.h"

#include "backend/cpu/kernels.h"
#include "backend/quantize/quantize.h"
#include "base/file.h"

#include <math.h>
#include <string.h>

/* Each piece of a transposed matrix reads all of it, so there are few. */
enum { PIECE_WEIGHTS = 1 << 18, TRANSPOSED_PIECE_WEIGHTS = 1 << 23 };

enum { MX_BLOCK = 32, MX_CODE_BYTES = MX_BLOCK / 2 };

/* The rows of a head whose halves are to be interleaved, or zero. */
static uint32_t head_of(const struct copy *copy, const struct entry *entry)
{
    return entry->source.role == TENSOR_QUERY || entry->source.role == TENSOR_KEY ? copy->interleaved_head
                                                                                  : 0;
}

/* Even, so that a piece has as many rows from one half of a head as from the other. */
static uint32_t most_rows(const struct entry *entry)
{
    uint32_t weights = entry->transposed ? TRANSPOSED_PIECE_WEIGHTS : PIECE_WEIGHTS;
    return (uint32_t)MIN(round_up(divide_up(weights, entry->columns), 2), entry->rows);
}

/* A line is a row as a transposed matrix stores it: a column of all its ways. */
static uint64_t line_length(const struct entry *entry)
{
    return (uint64_t)entry->rows * entry->ways;
}

static uint32_t most_lines(const struct entry *entry)
{
    return entry->transposed ? (uint32_t)MIN(divide_up(PIECE_WEIGHTS, line_length(entry)), entry->columns)
                             : 0;
}

struct needs piece_needs(const struct entry *entry)
{
    if (entry->from == DTYPE_FP4) {
        uint64_t rows = (uint64_t)most_rows(entry) * entry->ways;
        return (struct needs){bytes_of(entry, DTYPE_FP4, rows),
                              bytes_of(entry, DTYPE_MXFP4, most_rows(entry)),
                              rows * entry->columns / MX_BLOCK};
    }
    uint64_t spare =
        MAX(most_lines(entry) * line_length(entry), entry->tiling.of_columns ? entry->columns : 0);
    return (struct needs){bytes_of(entry, entry->from, most_rows(entry)),
                          bytes_of(entry, entry->to, most_rows(entry)), dtype_bytes(entry->from, spare)};
}

struct piece piece_take(const struct copy *copy, struct piece *next)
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
        reference_dequantize((float *)out, entry->from, in, entry->columns);
    else
        return quantize(out, entry->to, in, entry->from, entry->columns);
    if (entry->change != CHANGE_NONE)
        *(float *)out = entry->change == CHANGE_ADD_ONE ? 1 + *(float *)out : -expf(*(float *)out);
    return true;
}

/* Where a matrix starts. */
struct origin {
    const struct tensor *tensor;
    const struct catalog_file *file;
    uint64_t offset;
};

static struct origin origin_of(const struct copy *copy, const struct entry *entry, uint32_t matrix)
{
    struct tensor_key key = entry->source;
    key.expert = matrix;
    char expected[NAME_LIMIT];
    const struct tensor *tensor = tensor_names_find(&copy->manifest->source, key, expected);
    uint64_t before = entry->start + matrix * entry->stride;
    return (struct origin){tensor, &copy->catalog->files[tensor->file],
                           tensor->offset + dtype_bytes(entry->from, before)};
}

static bool read_rows(struct origin origin, struct piece rows, struct worker *worker)
{
    const struct entry *entry = rows.entry;
    uint64_t before = bytes_of(entry, entry->from, rows.row);
    return file_read_at(origin.file->fd, origin.file->path, origin.offset + before, worker->in,
                        bytes_of(entry, entry->from, rows.count), &worker->error);
}

static bool read_transposed(struct origin origin, struct piece rows, struct worker *worker)
{
    const struct entry *entry = rows.entry;
    uint64_t size = dtype_bytes(entry->from, 1), line_bytes = size * line_length(entry);
    for (uint64_t column = 0, lines; column < entry->columns; column += lines) {
        lines = MIN(most_lines(entry), entry->columns - column);
        if (!file_read_at(origin.file->fd, origin.file->path, origin.offset + column * line_bytes,
                          worker->spare, lines * line_bytes, &worker->error))
            return false;
        for (uint64_t row = 0; row < rows.count; row++) {
            const uint8_t *in = worker->spare + ((rows.row + row) * entry->ways + entry->way) * size;
            uint8_t *out = worker->in + (row * entry->columns + column) * size;
            for (uint64_t line = 0; line < lines; line++)
                memcpy(out + line * size, in + line * line_bytes, size);
        }
    }
    return true;
}

/* Where a row or a column comes from. */
static uint32_t untiled(struct tiling tiling, uint32_t index)
{
    if (!tiling.head_dim || index < tiling.first)
        return index;
    uint32_t head = (index - tiling.first) / tiling.head_dim;
    uint32_t source = head % tiling.key_heads * tiling.group + head / tiling.key_heads;
    return index - head * tiling.head_dim + source * tiling.head_dim;
}

static void tile_columns(struct piece rows, struct worker *worker)
{
    const struct entry *entry = rows.entry;
    uint64_t size = dtype_bytes(entry->from, 1), row_bytes = size * entry->columns;
    for (uint8_t *row = worker->in; row < worker->in + rows.count * row_bytes; row += row_bytes) {
        memcpy(worker->spare, row, row_bytes);
        for (uint32_t column = 0; column < entry->columns; column += entry->tiling.head_dim)
            memcpy(row + column * size, worker->spare + untiled(entry->tiling, column) * size,
                   entry->tiling.head_dim * size);
    }
}

/* Converts the source's rows, as the piece counts them, into every `stride`th row of `out`. */
static bool convert(const struct copy *copy, struct piece rows, uint8_t *out, uint32_t stride,
                    struct worker *worker)
{
    const struct entry *entry = rows.entry;
    struct origin origin = origin_of(copy, entry, rows.matrix);
    if (!(entry->transposed ? read_transposed : read_rows)(origin, rows, worker))
        return false;
    if (entry->tiling.of_columns)
        tile_columns(rows, worker);
    for (uint64_t i = 0; i < rows.count; i++)
        if (!convert_row(entry, out + bytes_of(entry, entry->to, i * stride),
                         worker->in + bytes_of(entry, entry->from, i)))
            return FAIL(&worker->error, SL_ERROR_FORMAT,
                        "%s: %s has a weight that is not a number, or is too large to quantize; download the "
                        "model again",
                        origin.file->path, origin.tensor->name);
    return true;
}

/* A checkpoint has neighbours in each byte. GGUF has the scale first, and then a code from each half. */
static void join_mxfp4(uint8_t *out, uint8_t scale, const uint8_t *codes)
{
    *out++ = scale;
    for (unsigned i = 0; i < MX_CODE_BYTES; i++) {
        unsigned shift = i % 2 * 4;
        out[i] = (uint8_t)((codes[i / 2] >> shift & 15) | codes[(MX_CODE_BYTES + i) / 2] >> shift << 4);
    }
}

static bool fill_mxfp4(const struct copy *copy, struct piece piece, struct worker *worker)
{
    const struct entry *entry = piece.entry;
    struct origin origin = origin_of(copy, entry, piece.matrix);
    const struct tensor *scales = origin.tensor->scales;
    const struct catalog_file *scales_file = &copy->catalog->files[scales->file];
    uint64_t row_blocks = entry->columns / MX_BLOCK, all_ways = entry->ways * row_blocks;
    uint64_t first = ((uint64_t)piece.matrix * entry->rows + piece.row) * all_ways,
             count = piece.count * all_ways;
    if (!file_read_at(origin.file->fd, origin.file->path, origin.tensor->offset + first * MX_CODE_BYTES,
                      worker->in, count * MX_CODE_BYTES, &worker->error) ||
        !file_read_at(scales_file->fd, scales_file->path, scales->offset + first, worker->spare, count,
                      &worker->error))
        return false;
    uint8_t *out = worker->out;
    for (uint64_t row = entry->way * row_blocks; row < count; row += all_ways)
        for (uint64_t block = row; block < row + row_blocks; block++, out += 1 + MX_CODE_BYTES)
            join_mxfp4(out, worker->spare[block], worker->in + block * MX_CODE_BYTES);
    return true;
}

static bool fill_tiled(const struct copy *copy, struct piece piece, struct worker *worker)
{
    const struct entry *entry = piece.entry;
    struct tiling tiling = entry->tiling;
    struct piece run = piece;
    for (uint32_t done = 0; done < piece.count; done += run.count) {
        uint32_t row = piece.row + done;
        run.row = untiled(tiling, row);
        run.count = MIN(piece.count - done, row < tiling.first
                                                ? tiling.first - row
                                                : tiling.head_dim - (row - tiling.first) % tiling.head_dim);
        if (!convert(copy, run, worker->out + bytes_of(entry, entry->to, done), 1, worker))
            return false;
    }
    return true;
}

bool piece_fill(const struct copy *copy, struct piece piece, struct worker *worker)
{
    if (piece.entry->from == DTYPE_FP4)
        return fill_mxfp4(copy, piece, worker);
    if (piece.entry->tiling.head_dim && !piece.entry->tiling.of_columns)
        return fill_tiled(copy, piece, worker);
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
