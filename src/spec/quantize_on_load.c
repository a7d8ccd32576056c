#include "spec/quantize_on_load.h"

#include "backend/quantize/quantize.h"

#include <stdlib.h>

enum {
    BLOCK = 32,
    TALL_ROWS = 512, /* more than a router has */
    PIECE_WEIGHTS = 1 << 18,
    PIECE_BYTES = sizeof(float) * PIECE_WEIGHTS + ALIGNMENT,
    PIECES = 2, /* one is read while the other is quantized */
};

/* The few rows of gates and the like are sensitive and cost nothing. */
static bool is_float_matrix(const struct tensor *tensor)
{
    return is_float_type(tensor->type) && tensor->rank >= 2 && tensor->shape[tensor->rank - 1] % BLOCK == 0 &&
           tensor->shape[tensor->rank - 2] >= BLOCK;
}

bool quantized_view_init(struct quantized_view *quantized, const struct catalog *original,
                         enum dtype tall_type, sl_error *error)
{
    struct tensor *tensors = allocate(original->tensor_count, sizeof *tensors, error);
    *quantized = (struct quantized_view){*original, original};
    quantized->catalog.tensors = tensors;
    uint64_t offset = 0;
    for (size_t i = 0; i < original->file_count; i++)
        offset = MAX(offset, round_up(original->files[i].size, ALIGNMENT));
    for (size_t i = 0; tensors && i < original->tensor_count; i++) {
        struct tensor *tensor = &tensors[i];
        *tensor = original->tensors[i];
        if (!is_float_matrix(tensor))
            continue;
        uint64_t count = tensor->bytes / dtypes[tensor->type].block_bytes;
        tensor->type = tensor->shape[tensor->rank - 2] >= TALL_ROWS ? tall_type : DTYPE_Q8_0;
        tensor->bytes = dtype_bytes(tensor->type, count);
        tensor->offset = offset;
        offset += round_up(tensor->bytes, ALIGNMENT);
    }
    return tensors != NULL;
}

void quantized_view_free(struct quantized_view *quantized)
{
    free(quantized->catalog.tensors);
}

uint64_t quantized_view_source_bytes(void)
{
    return ledger_cost((uint64_t)PIECES * PIECE_BYTES);
}

uint64_t quantized_view_bytes(const struct quantized_view *quantized)
{
    return quantized->catalog.tensor_count * sizeof(struct tensor);
}

struct narrower {
    struct source source;
    const struct quantized_view *quantized;
    struct source *disk;
    struct ledger *ledger;
    uint8_t *pieces;
};

/* The floats that are to become one range. */
struct conversion {
    const struct tensor *tensor;
    enum dtype to;
    uint64_t first, count;
};

static struct file_range piece_of(struct conversion c, uint64_t piece)
{
    uint64_t done = piece * PIECE_WEIGHTS;
    return (struct file_range){c.tensor->file, c.tensor->offset + dtype_bytes(c.tensor->type, c.first + done),
                               dtype_bytes(c.tensor->type, MIN(c.count - done, PIECE_WEIGHTS))};
}

static void convert(struct narrower *self, struct conversion c, uint8_t *out,
                    struct io_completion *completion)
{
    struct io_completion reads[PIECES] = {0};
    uint64_t pieces = divide_up(c.count, PIECE_WEIGHTS);
    for (uint64_t piece = 0, asked = 0; piece < pieces; piece++) {
        for (; asked < MIN(piece + PIECES, pieces); asked++)
            self->disk->start(self->disk, piece_of(c, asked),
                              cpu_buffer(self->pieces + asked % PIECES * PIECE_BYTES),
                              &reads[asked % PIECES]);
        struct io_completion *read = &reads[piece % PIECES];
        self->disk->poll(self->disk);
        source_finish(self->disk, read);
        struct file_range range = piece_of(c, piece);
        if (read->failure)
            *completion = (struct io_completion){completion->pending, read->failure, read->failed_file};
        else
            quantize_quickly(out + dtype_bytes(c.to, piece * PIECE_WEIGHTS), c.to,
                             self->pieces + piece % PIECES * PIECE_BYTES + range_lead(range), c.tensor->type,
                             range.bytes / dtypes[c.tensor->type].block_bytes);
    }
}

static void copy_meters(struct narrower *self)
{
    self->source.in_flight = self->disk->in_flight;
    self->source.bytes_requested = self->disk->bytes_requested;
    self->source.seconds_waited = self->disk->seconds_waited;
}

static void start(struct source *source, struct file_range range, buffer *to,
                  struct io_completion *completion)
{
    struct narrower *self = (struct narrower *)source;
    const struct catalog *narrow = &self->quantized->catalog;
    if (range.offset < narrow->files[range.file].size) {
        self->disk->start(self->disk, range, to, completion);
    } else {
        const struct tensor *tensor = narrow->tensors;
        while (range.offset - tensor->offset >= tensor->bytes)
            tensor++;
        uint64_t block_bytes = dtype_bytes(tensor->type, BLOCK);
        struct conversion conversion = {&self->quantized->original->tensors[tensor - narrow->tensors],
                                        tensor->type, (range.offset - tensor->offset) / block_bytes * BLOCK,
                                        range.bytes / block_bytes * BLOCK};
        convert(self, conversion, cpu_memory(to) + range_lead(range), completion);
    }
    copy_meters(self);
}

static void poll_disk(struct source *source)
{
    struct narrower *self = (struct narrower *)source;
    self->disk->poll(self->disk);
    copy_meters(self);
}

static void wait_for_disk(struct source *source)
{
    struct narrower *self = (struct narrower *)source;
    self->disk->wait(self->disk);
    copy_meters(self);
}

static void explain(struct source *source, const struct io_completion *failed, sl_error *error)
{
    struct source *disk = ((struct narrower *)source)->disk;
    disk->explain(disk, failed, error);
}

static void close_narrower(struct source *source)
{
    struct narrower *self = (struct narrower *)source;
    ledger_unmap(self->ledger, self->pieces, (uint64_t)PIECES * PIECE_BYTES);
    free(self);
}

struct source *quantized_view_open(const struct quantized_view *quantized, struct source *disk,
                                   struct ledger *ledger, sl_error *error)
{
    struct narrower *self = allocate(1, sizeof *self, error);
    if (!self)
        return NULL;
    *self = (struct narrower){{disk->name, .start = start, .poll = poll_disk, .wait = wait_for_disk,
                               .explain = explain, .close = close_narrower},
                              quantized,
                              disk,
                              ledger,
                              ledger_map(ledger, (uint64_t)PIECES * PIECE_BYTES, error)};
    if (self->pieces)
        return &self->source;
    free(self);
    return NULL;
}
