/* What the host tells the GPU's kernels. Each kernel takes one of these structs by value. Both C and CUDA
 * read this file. */
#pragma once

#include "backend/activations.h"
#include "backend/attention.h"
#include "backend/recurrence.h"
#include "base/dtype.h"

/* Each kernel, with the threads of its blocks and its argument. */
#define EACH_KERNEL(X)                                                                                       \
    X(run_steps, 1024, step_list)                                                                            \
    X(multiply_few, 128, product_list)                                                                       \
    X(multiply_many, 256, product_list)                                                                      \
    X(multiply_few_floats, 256, product_list)                                                                \
    X(multiply_many_floats, 256, product_list)                                                               \
    X(multiply_transposed, 256, transposed_job)                                                              \
    X(decode_rows, 128, decoding)                                                                            \
    X(attend_narrow, 128, attention_job)                                                                     \
    X(attend_wide, 128, attention_job)                                                                       \
    X(attend_widest, 128, attention_job)                                                                     \
    X(join_attention, 128, attention_job)                                                                    \
    X(convolve, 128, conv1d)                                                                                 \
    X(recur, 256, ssm_scan)                                                                                  \
    X(sift, 1024, sifting)

#define NAME_KERNEL(name, threads, type) KERNEL_##name,
enum kernel { EACH_KERNEL(NAME_KERNEL) KERNELS };
#define NAME_THREADS(name, threads, type) THREADS_##name = (threads),
enum { EACH_KERNEL(NAME_THREADS) };

enum { WARP = 32 };

/* Steps: small operations on rows, of which one launch runs many. A warp takes a piece of a row. */

enum { PIECE = 128, STEP_LIMIT = 8, STEP_WARPS = 32, STEP_WORDS = 16 };

enum step_kind {
    STEP_WRITE,      /* `words` */
    STEP_COPY,       /* or zeros, without an input */
    STEP_COPY_BYTES, /* the widths count bytes */
    STEP_SQUARES,    /* the sum for each piece of the input */
    STEP_NORMALIZE,  /* `other` has those sums, unless a row is one piece */
    STEP_SCALE,
    STEP_CAP,
    STEP_ADD,
    STEP_GATE,
    STEP_XIELU, /* its numbers are at `input`, `other`, `vector` and `picks` */
    STEP_MODULATE,
    STEP_SHORTEN,
    STEP_ROTATE,
    STEP_BLEND,
    STEP_QUANTIZE, /* `choice` columns share a scale */
    STEP_REMEMBER, /* `input` and `other` are keys and values for the slots from `choice` on */
    STEP_MOVE_SLOT,
};

/* A head's keys, and then its values, have a row for each slot: of halves or of codes. After the codes come
 * their scales, as halves, slot by slot. */
struct slot_layout {
    uint32_t side_bytes;
    uint16_t head_dim, width, heads;
    uint8_t bits, sides;
};

struct step {
    uint8_t kind;
    uint8_t phase;       /* it waits for those of earlier phases, which only a lone block can do */
    uint32_t pieces;     /* of each row */
    uint32_t items;      /* of all rows */
    uint32_t first_item; /* within its phase */
    uint32_t choice;
    struct rows output;
    union {
        struct {
            struct rows input, other;
            const float *vector;
            const uint32_t *picks;
            float number;
            struct slot_layout kv;
        };
        uint32_t words[STEP_WORDS];
    };
};

struct step_list {
    uint32_t count, phases;
    /* If not NULL, a lone block ends by writing `serial` there, in the host's memory. */
    volatile uint64_t *signal;
    uint64_t serial;
    struct step steps[STEP_LIMIT];
};

/* Products */

enum {
    GROUP = 32,
    /* A row's groups are dealt out in turn to so many sums, which are joined in a fixed tree. */
    STRANDS = 8,
    FEW_INPUTS = 4,
    FEW_FLOAT_INPUTS = 8,
    FEW_ROWS = 16,   /* of weights, that a block takes */
    FEWEST_ROWS = 4, /* where each has a whole warp */
    TILE_ROWS = 32,
    TILE_INPUTS = 64,
    TRANSPOSED_COLUMNS = 256,
    TRANSPOSED_INPUTS = 4,
    MATMUL_LIMIT = 16,
};

/* GROUP columns of a quantized input. Its halves are interleaved word by word, as tensor cores take them. */
struct input_group {
    uint32_t words[GROUP / 4];
    float scale, sums[2], padding;
};

/* The tables of kernels/codebooks.h. */
struct book {
    uint32_t levels[4];
    uint16_t grid[2048];
    float unit;
};

struct matrix_view {
    const uint8_t *data, *steps, *biases;
    const struct book *book;
    uint32_t rows, columns, row_bytes;
    uint32_t group_rows, skipped_rows, scale_stride; /* of bare codes */
    uint8_t type, scale_type, group_shift;
    bool aligned; /* it and any float input can be read 16 bytes at a time */
};

struct product_job {
    struct matrix_view weights;
    const uint8_t *input;
    const uint32_t *picks;
    float *output, *odd_output;
    uint32_t inputs, input_bytes, output_stride;
};

struct product_list {
    uint32_t rows; /* that a block takes */
    struct product_job jobs[MATMUL_LIMIT];
};

struct transposed_job {
    struct matrix_view weights;
    struct rows input, outputs[2];
    const uint32_t *picks;
    uint32_t ways;
};

struct decoding {
    struct matrix_view weights;
    struct rows output;
};

/* Attention. A unit is up to TILE_QUERIES queries of one span that share a key head. */

enum { TILE_QUERIES = 16, NARROW_HEAD = 128, WIDE_HEAD = 256, STATE_EXTRA = 4 };

#define NO_DETOUR UINT32_MAX

struct span_view {
    uint32_t row, count, position, fork, carried, floor, horizon;
    uint32_t first_tile;
    uint32_t pages, tree_slots; /* where its own start in the job's arrays */
};

struct attention_job {
    const struct span_view *spans;
    const uint8_t *const *pages;
    const uint32_t *detours;
    uint32_t span_count;
    bool is_listed; /* those three were there before the last kernel began */
    uint64_t offset;
    struct slot_layout kv;
    uint32_t group, window;
    float scale;
    struct rows queries, output, carry;
    const float *sinks;
    const uint8_t *stretch; /* or NULL: a layer's shares of pages, one after another */
    uint32_t stretch_start, stretch_end;

    /* Unfinished softmaxes, for each unit of this round, each of its parts and each query. A part is one
     * page, or else the only part is all pages. */
    float *states;
    uint32_t first_unit, parts, tile_queries;
};

/* Finds the largest values of a row: at least `wanted` of them, and none that is below one left out. */

enum { SIFT_BUCKETS = TOP_K_LIMIT };

struct found {
    uint32_t column;
    float value;
};

struct sifted {
    uint32_t count; /* beyond TOP_K_CAPACITY, the list is of no use */
    uint32_t padding;
    struct found found[TOP_K_CAPACITY];
};

struct sifting {
    const float *row;
    uint32_t width, wanted;
    struct sifted *result;
};
