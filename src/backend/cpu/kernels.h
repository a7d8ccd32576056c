/* A kernel set: the single-threaded loops behind the CPU's operations, built for one instruction set.
 *
 * All sets give the same bits. They manage that by one rule: a vector lane is an output, so each lane repeats
 * the scalar arithmetic in the scalar order. The few sums across lanes use SUM_LANES partial sums on every
 * instruction set. */
#pragma once

#include "backend/device.h"

#include <stdalign.h>

enum {
    SUPER_BLOCK = 256, /* columns that are quantized and multiplied together */
    CENTRE = 32,       /* of unsigned weights of 6 bits */
    SUM_LANES = 16,
    MATMUL_ROW_STEP = 32, /* vector kernels do best with weight rows in multiples of this */
    MATMUL_INPUT_LIMIT = 128,
    QUERY_LIMIT = 48,
};

/* What a weight type needs its input to be. */
enum input_form {
    FORM_SMALL,  /* 8 bits, with a scale for every 32 */
    FORM_SUPER,  /* 8 bits, with a scale for every 256 */
    FORM_PAIRED, /* as FORM_SMALL, in the order of paired_slot */
    FORM_FLOAT,
};

/* Bare codes of up to four bits are unpacked two neighbours to a byte. */
static inline bool is_paired(enum dtype type)
{
    return (type >= DTYPE_AFFINE_2 && type <= DTYPE_AFFINE_4) || type == DTYPE_FP4;
}

/* Of every eight columns the even ones come first, as they do when a word of such pairs is masked. */
static inline unsigned paired_slot(unsigned column)
{
    return (column & ~7U) | (column & 1) << 2 | (column >> 1 & 3);
}

static inline enum input_form input_form(enum dtype type)
{
    uint32_t length = dtypes[type].block_length;
    return length == 1             ? FORM_FLOAT
           : length == SUPER_BLOCK ? FORM_SUPER
           : is_paired(type)       ? FORM_PAIRED
                                   : FORM_SMALL;
}

/* SUPER_BLOCK columns of a quantized input row. The sums of its values let weights be taken as unsigned. */
struct q8_block {
    alignas(64) int8_t values[SUPER_BLOCK];
    union {
        struct {
            float scales[SUPER_BLOCK / 32];
            int32_t sums[SUPER_BLOCK / 32];
        } small;
        struct {
            float scale;
            int16_t sums_of_32[SUPER_BLOCK / 32], sums_of_16[SUPER_BLOCK / 16]; /* in the order of sum_slot */
            /* Minus CENTRE times the sum of each 16, in two parts: columns 0 and 1 of every four, and 2
             * and 3. */
            int16_t centres[SUPER_BLOCK / 16][2];
        } super;
    };
};

/* Groups go 0, 2, 1, 3: the order in which masking a word of four bytes yields them as 16-bit pairs. */
static inline unsigned sum_slot(unsigned group)
{
    return (group & ~3U) | (group & 1) << 1 | (group >> 1 & 1);
}

/* A piece of a product. Each input is a row of floats or of chunks, by the type's form. */
struct matmul_part {
    struct weights weights;
    const void *const *inputs;
    uint32_t input_count;
    float *output, *odd_output;
    size_t output_stride;
    const uint8_t *upcoming; /* the weights that this thread will probably take next */
};

static inline float *matmul_output(const struct matmul_part *part, size_t input, size_t row)
{
    if (!part->odd_output)
        return part->output + input * part->output_stride + row;
    return (row % 2 ? part->odd_output : part->output) + input * part->output_stride + row / 2;
}

/* A head's page is two matrices of equal size: its keys, with a row for each column of the head and a column
 * for each slot, and then its values, the other way round. Halves lie row by row. Smaller codes are packed
 * into 32-bit words that each hold one column of several rows, the first row in the top bits, and after them
 * come their scales, as halves: a row of PAGE_TOKENS for each group of the head's columns. */
enum kv_side { KV_KEYS, KV_VALUES };

static inline size_t kv_side_offset(struct kv_shape kv, enum kv_side side)
{
    return side * kv_side_bytes(kv);
}

static inline size_t kv_code_bytes(struct kv_shape kv)
{
    return (size_t)PAGE_TOKENS * kv_padded_dim(kv) * kv.bits / 8;
}

/* The running softmax of up to QUERY_LIMIT queries that share a key and value head. */
struct attention_state {
    struct kv_shape kv;
    float *queries, *sums; /* rows of kv_padded_dim */
    float peaks[QUERY_LIMIT];
    alignas(64) float totals[QUERY_LIMIT][SUM_LANES];
    alignas(64) float scores[QUERY_LIMIT][PAGE_TOKENS];
    /* The slots of the next page that each query sees. */
    uint8_t first[QUERY_LIMIT], end[QUERY_LIMIT];
};

/* One head, for one row. `state` becomes (decay * from) with `value` written at `key`, by the rule. */
struct ssm_step {
    enum ssm_rule rule;
    uint32_t key_dim, value_dim;
    const float *query, *key, *value, *from;
    float decay, beta;
    float *state, *output;
};

struct kernel_set {
    const char *name;
    void (*quantize)(struct q8_block *out, const float *row, uint32_t width, enum input_form form);
    void (*matmul)(const struct matmul_part *part);
    /* As reference_dequantize_row, for SUPER_BLOCK weights or fewer. */
    void (*dequantize)(float *out, const struct weights *row, uint32_t first, uint32_t count);
    /* Adds `depth` rows of SUPER_BLOCK floats to `sums`, in order, each times its factor. */
    void (*combine)(float *sums, const float *rows, const float *factors, uint32_t depth);
    float (*sum_of_squares)(const float *row, uint32_t width);
    /* out = in * factor * gain; `gain` may be NULL */
    void (*scale)(float *out, const float *in, float factor, const float *gain, uint32_t width);
    /* sum += addend * factor */
    void (*add)(float *sum, const float *addend, float factor, uint32_t width);
    void (*softcap)(float *row, float limit, uint32_t width);
    void (*glu)(float *out, const float *gate, const float *value, uint32_t width,
                enum activation activation);
    /* The first two factors are given as they multiply. */
    void (*xielu)(float *row, const float *factors, uint32_t width);
    /* Turns column i of `x` and of `y` as a pair. */
    void (*rope)(float *x, float *y, const float *cosines, const float *sines, uint32_t width);
    /* Saturates, so that a page never holds an infinity or a NaN. */
    void (*to_halves)(uint16_t *out, const float *in, uint32_t width);
    /* Whole groups of KV_GROUP, each with the scale that suits it best. It saturates too. */
    void (*to_codes)(int8_t *codes, uint16_t *scales, const float *in, uint32_t width, unsigned bits);
    /* For the queries from `first` up to `end`. `next_page` is only prefetched. */
    void (*attend_page)(struct attention_state *state, uint32_t first, uint32_t end, const uint8_t *keys,
                        const uint8_t *values, const uint8_t *next_page);
    /* Takes the columns from `first` up to `end`. */
    void (*conv1d)(const struct conv1d *conv, uint32_t first, uint32_t end);
    void (*ssm_step)(const struct ssm_step *step);
};

extern const struct kernel_set reference_kernels, avx2_kernels, avx512_kernels, neon_kernels;

/* The sets that this CPU runs, best first; NULL past the last. */
const struct kernel_set *kernel_set_at(size_t index);

/* NULL names the best. */
const struct kernel_set *kernel_set_find(const char *name, sl_error *error);

/* The definition of every product, for any number of rows. */
void reference_matmul(const struct matmul_part *part);
/* Some columns of the first row, as floats. */
void reference_dequantize_row(float *out, const struct weights *row, uint32_t first, uint32_t count);
/* The same for a type whose codes are not bare. */
void reference_dequantize(float *out, enum dtype type, const uint8_t *weights, uint32_t count);

/* Joins SUM_LANES partial sums in a fixed tree. */
static inline float join_lanes(float *lanes)
{
    for (unsigned half = SUM_LANES / 2; half; half /= 2)
        for (unsigned i = 0; i < half; i++)
            lanes[i] += lanes[i + half];
    return lanes[0];
}
