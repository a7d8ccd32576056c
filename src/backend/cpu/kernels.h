/* A kernel set: the single-threaded loops behind the CPU's operations, compiled for one instruction set.
 *
 * All sets give the same bits, because a vector lane is an output: each lane repeats the scalar arithmetic in
 * the scalar order. The few sums across lanes use SUM_LANES partial sums on every instruction set. */
#pragma once

#include "backend/device.h"

#include <stdalign.h>

enum {
    SUPER_BLOCK = 256, /* the columns of a K-quant block, and of a q8_block */
    Q6_K_ZERO_POINT = 32,
    FP4_ZERO_POINT = 16,
    SUM_LANES = 16,
    MATMUL_ROW_MULTIPLE = 32, /* the vector kernels are fastest with weight rows in multiples of this */
    MATMUL_INPUT_LIMIT = 128, /* input rows in one call of a kernel */
    QUERY_LIMIT = 48,         /* queries in one softmax_state */
};

/* How a matmul's input is quantized. The type of the weights decides. */
enum input_format {
    INPUT_Q8,        /* int8, with a scale for each small block of 32 columns */
    INPUT_Q8_K,      /* int8, with a scale for each super-block */
    INPUT_Q8_PAIRED, /* as INPUT_Q8, with the columns in the order of paired_slot */
    INPUT_F32,
};

/* Within each eight columns, the even ones come first. Masking a word of paired codes gives that order. */
static inline unsigned paired_slot(unsigned column)
{
    return (column & ~7U) | (column & 1) << 2 | (column >> 1 & 3);
}

static inline enum input_format input_format(enum dtype type)
{
    uint32_t length = dtypes[type].block_length;
    if (length == 1)
        return INPUT_F32;
    if (length == SUPER_BLOCK)
        return INPUT_Q8_K;
    return is_paired(type) ? INPUT_Q8_PAIRED : INPUT_Q8;
}

/* SUPER_BLOCK columns of a quantized input row. The sums of its values let a kernel apply the weights' zero
 * point or minimum once a group, and so multiply by unsigned weights. */
struct q8_block {
    alignas(64) int8_t values[SUPER_BLOCK];
    union {
        struct {
            float scales[SUPER_BLOCK / 32];
            int32_t sums[SUPER_BLOCK / 32];
            int32_t zero_point_terms[SUPER_BLOCK / 16]; /* -FP4_ZERO_POINT times the sum of each 16 values */
        } small;
        struct {
            float scale;
            int16_t sums_of_32[SUPER_BLOCK / 32], sums_of_16[SUPER_BLOCK / 16]; /* in the order of sum_slot */
            /* -Q6_K_ZERO_POINT times the sum of each 16 values, in two parts: columns 0 and 1 of every four,
             * and columns 2 and 3. See folds_zero_point. */
            int16_t zero_point_terms[SUPER_BLOCK / 16][2];
        } super;
    };
};

/* Orders each four groups 0, 2, 1, 3, as masking a word of four bytes into 16-bit pairs does. */
static inline unsigned sum_slot(unsigned group)
{
    return (group & ~3U) | (group & 1) << 1 | (group >> 1 & 1);
}

/* One task's part of a matmul: a band of weight rows by a block of inputs. Each input is a row of floats or
 * of q8_blocks, by the type's input_format. */
struct matmul_part {
    struct weights weights;
    const void *const *inputs;
    uint32_t input_count;
    float *output;
    size_t output_stride;
    const uint8_t *next_weights; /* what this thread will probably read next; it is only prefetched */
};

static inline float *matmul_output(const struct matmul_part *part, size_t input, size_t row)
{
    return part->output + input * part->output_stride + row;
}

/* The CPU's layout of one head in a KV page, where dim is kv_padded_dim. The keys are transposed, so that
 * attention's inner loops run along a row for both the scores and the values.
 *
 *     bits     keys                                  values
 *     16       f16 [dim, PAGE_TOKENS]                f16 [PAGE_TOKENS, dim]
 *     8 or 4   u32 [dim / n, PAGE_TOKENS], scales    u32 [PAGE_TOKENS / n, dim], scales
 *
 * A word packs the codes of n = 32 / bits consecutive rows, with the first in its top bits. Each side's
 * scales are f16 [dim / KV_GROUP, PAGE_TOKENS]. Keys that are values too, or that are gathered, have the
 * values' layout. */
enum kv_side { KV_KEYS, KV_VALUES };

static inline size_t kv_side_offset(struct kv_shape kv, enum kv_side side)
{
    return side * kv_side_bytes(kv);
}

static inline size_t kv_code_bytes(struct kv_shape kv)
{
    return (size_t)PAGE_TOKENS * kv_padded_dim(kv) * kv.bits / 8;
}

/* For each query, `max` is the largest score so far, `sum` adds up exp(score - max), and `acc` adds up
 * exp(score - max) * value. With no score yet, `max` is -FLT_MAX. */
struct softmax_sums {
    float *acc; /* [queries, kv_padded_dim] */
    float max[QUERY_LIMIT];
    alignas(64) float sum[QUERY_LIMIT][SUM_LANES];
};

/* The online softmax, as in FlashAttention, of up to QUERY_LIMIT queries that share a KV head. */
struct softmax_state {
    struct kv_shape kv;
    float *queries;                     /* [queries, kv_padded_dim] */
    struct softmax_sums segment, total; /* of the current segment of the context, and of those before it */
    alignas(64) float scores[QUERY_LIMIT][PAGE_TOKENS];
    /* The range of slots that each query sees in the next page. */
    uint8_t first[QUERY_LIMIT], end[QUERY_LIMIT];
};

/* One token's update of one head, with the activations already applied. It reads the state at `from` and
 * writes it to `state`. recurrence.h has the formulas. */
struct ssm_step {
    enum ssm_rule rule;
    uint32_t key_dim, value_dim;
    const float *query, *key, *value, *from;
    const float *decays; /* [key_dim]; only for KDA do they differ */
    float beta;
    float *state, *output;
};

struct kernel_set {
    const char *name;
    void (*quantize)(struct q8_block *out, const float *row, uint32_t width, enum input_format format);
    void (*matmul)(const struct matmul_part *part);
    /* As reference_dequantize_row, for SUPER_BLOCK weights or fewer. */
    void (*dequantize)(float *out, const struct weights *row, uint32_t first, uint32_t count);
    /* sums += factors[k] * rows[k], for each k in order. `rows` is [depth, SUPER_BLOCK]. */
    void (*accumulate_rows)(float *sums, const float *rows, const float *factors, uint32_t depth);
    float (*dot)(const float *a, const float *b, uint32_t width);
    /* out = in * factor * gain; `gain` may be NULL */
    void (*scale)(float *out, const float *in, float factor, const float *gain, uint32_t width);
    /* sum += addend * factor */
    void (*add)(float *sum, const float *addend, float factor, uint32_t width);
    void (*softcap)(float *row, float limit, uint32_t width);
    void (*glu)(float *out, const float *gate, const float *up, uint32_t width, enum activation activation);
    void (*clamped_swiglu)(float *out, const float *gate, const float *up, uint32_t width, float limit);
    /* The first two factors are the final coefficients, after softplus. */
    void (*xielu)(float *row, const float *factors, uint32_t width);
    /* Rotates each pair (x[i], y[i]). */
    void (*rope)(float *x, float *y, const float *cosines, const float *sines, uint32_t width);
    /* It saturates, so that a KV page never holds an infinity or a NaN. */
    void (*to_halves)(uint16_t *out, const float *in, uint32_t width);
    /* Quantizes whole groups of KV_GROUP, each with the scale that has the least error. It saturates too. */
    void (*quantize_kv)(int8_t *codes, uint16_t *scales, const float *in, uint32_t width, unsigned bits);
    /* Folds a page into the segment of the queries from `first` up to `end`. `next_page` is only
     * prefetched. */
    void (*attend_page)(struct softmax_state *state, uint32_t first, uint32_t end, const uint8_t *keys,
                        const uint8_t *values, const uint8_t *next_page);
    /* Folds the segment of the first `queries` into their total, and clears it. */
    void (*fold_segment)(struct softmax_state *state, uint32_t queries);
    /* Sets the state's scores to the products of its first `queries` with a page's keys. */
    void (*score_page)(struct softmax_state *state, uint32_t queries, const uint8_t *keys, bool relu);
    /* Convolves the channels from `first` up to `end`. */
    void (*conv1d)(const struct conv1d *conv, uint32_t first, uint32_t end);
    void (*ssm_step)(const struct ssm_step *step);
};

extern const struct kernel_set reference_kernels, avx2_kernels, avx512_kernels, neon_kernels;

/* The sets that this CPU runs, best first. Returns NULL past the last. */
const struct kernel_set *kernel_set_at(size_t index);

/* Finds a set that this CPU runs. A NULL name gives the best. */
const struct kernel_set *kernel_set_find(const char *name, sl_error *error);

/* The scalar matmul that defines the bits of every other. */
void reference_matmul(const struct matmul_part *part);
/* Dequantizes `count` columns of the first row, from column `first` on. */
void reference_dequantize_row(float *out, const struct weights *row, uint32_t first, uint32_t count);
/* Dequantizes `count` weights of a type whose blocks hold their own scales. */
void reference_dequantize(float *out, enum dtype type, const uint8_t *weights, uint32_t count);

/* Adds SUM_LANES partial sums in a fixed tree, and overwrites them. */
static inline float sum_partials(float *lanes)
{
    for (unsigned half = SUM_LANES / 2; half; half /= 2)
        for (unsigned i = 0; i < half; i++)
            lanes[i] += lanes[i + half];
    return lanes[0];
}
