/* The data types of weights, and their block sizes. File formats and kernels share these definitions. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum dtype {
    DTYPE_F32,
    DTYPE_F16,
    DTYPE_BF16,
    DTYPE_Q8_0,
    DTYPE_Q4_0,
    DTYPE_Q5_0,
    DTYPE_Q4_K,
    DTYPE_Q5_K,
    DTYPE_Q6_K,
    DTYPE_Q4_1,
    DTYPE_Q5_1,
    DTYPE_Q2_K,
    DTYPE_Q3_K,
    DTYPE_IQ4_NL,
    DTYPE_IQ4_XS,
    DTYPE_MXFP4,
    DTYPE_IQ3_S,
    DTYPE_IQ3_XXS,
    DTYPE_IQ2_S,
    DTYPE_IQ2_XS,
    DTYPE_IQ2_XXS,
    DTYPE_IQ1_S,
    DTYPE_IQ1_M,
    DTYPE_Q2_0,
    DTYPE_NVFP4,
    DTYPE_F8_E4M3,
    DTYPE_COUNT, /* the number of self-contained types: floats, and blocks that hold their own scales */
    /* "Bare" types hold only codes, with the scales in a separate tensor. A row is a little-endian bit
       stream. */
    DTYPE_AFFINE_2 = DTYPE_COUNT, /* MLX: weight = scale * code + bias */
    DTYPE_AFFINE_3,
    DTYPE_AFFINE_4,
    DTYPE_AFFINE_5,
    DTYPE_AFFINE_6,
    DTYPE_AFFINE_8,
    DTYPE_INT4,   /* weight = scale * (code - 8) */
    DTYPE_FP4_16, /* E2M1 in groups of 16, the NVFP4 of safetensors checkpoints */
    DTYPE_FP4,    /* E2M1, the MXFP4 of safetensors checkpoints */
    DTYPE_FP8,    /* E4M3 */
    DTYPE_LIMIT,
    DTYPE_UNSUPPORTED = DTYPE_LIMIT,
};

struct dtype_info {
    const char *name;
    uint32_t block_length; /* elements */
    uint32_t block_bytes;
};

extern const struct dtype_info dtypes[DTYPE_LIMIT];

/* `length` counts elements, and must be a multiple of the block length. */
static inline uint64_t dtype_bytes(enum dtype type, uint64_t length)
{
    return length / dtypes[type].block_length * dtypes[type].block_bytes;
}

static inline bool dtype_is_float(enum dtype type)
{
    return type <= DTYPE_BF16;
}

static inline bool dtype_is_bare(enum dtype type)
{
    return type >= DTYPE_COUNT && type < DTYPE_LIMIT;
}

static inline bool dtype_is_affine(enum dtype type)
{
    return type >= DTYPE_AFFINE_2 && type <= DTYPE_AFFINE_8;
}

/* A matrix is up to three arrays: its values, scales for a bare type, and a bias per scale for an affine
 * type. */
enum plane { PLANE_VALUES, PLANE_SCALES, PLANE_BIASES, PLANES };

/* FP4's scales are E8M0 exponents, and FP4_16's are unsigned E4M3. Other bare types have float scales,
 * numbered as in enum dtype, and FP8 may have either those or E8M0. */
enum scale_type {
    SCALE_F32 = DTYPE_F32,
    SCALE_F16 = DTYPE_F16,
    SCALE_BF16 = DTYPE_BF16,
    SCALE_E8M0,
    SCALE_E4M3
};

/* A quantized matrix that is not affine may also have a factor: one F32 that applies to all of its weights.
 */
enum factor { FACTOR_NONE, FACTOR_MULTIPLIES, FACTOR_DIVIDES };

/* The factor takes the first plane that the type leaves free. */
static inline enum plane factor_plane(enum dtype type)
{
    return dtype_is_bare(type) ? PLANE_BIASES : PLANE_SCALES;
}

/* A group's rows or columns, where it spans the whole tensor that way. */
#define GROUP_WHOLE (UINT32_C(1) << 31)

/* A group of [rows, columns] weights shares one scale. Groups at the edge of a matrix may be smaller. All but
 * `factor` is zero unless the type is bare. */
struct grouping {
    enum scale_type type;
    uint32_t rows, columns; /* `columns` is a power of two from 32, or 16 for FP4_16 */
    uint32_t skipped_rows;  /* rows of the first group that precede a matrix sliced from a larger one */
    enum factor factor;
};

/* The grouping that most published checkpoints of the type have. */
struct grouping dtype_usual_grouping(enum dtype type);

static inline uint32_t scale_size(enum scale_type type)
{
    if (type == SCALE_E8M0 || type == SCALE_E4M3)
        return 1;
    return type == SCALE_F32 ? 4 : 2;
}

/* The bytes in one row of scales, for a matrix that is `columns` wide. */
static inline uint64_t grouping_stride(struct grouping grouping, uint64_t columns)
{
    return (columns + grouping.columns - 1) / grouping.columns * scale_size(grouping.type);
}

/* The row of scales that applies to a row of weights. */
static inline uint64_t grouping_row(struct grouping grouping, uint64_t row)
{
    return (grouping.skipped_rows + row) / grouping.rows;
}
