/* The element types of weights. Formats name them and kernels compute on them; both need their sizes. */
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
    DTYPE_COUNT, /* of the types whose bytes are all that it takes to decode them */
    /* The rest are bare codes, whose scales lie apart. A row is one little-endian stream of bits. */
    DTYPE_AFFINE_2 = DTYPE_COUNT, /* MLX's: scale * code + bias */
    DTYPE_AFFINE_3,
    DTYPE_AFFINE_4,
    DTYPE_AFFINE_5,
    DTYPE_AFFINE_6,
    DTYPE_AFFINE_8,
    DTYPE_FP4, /* E2M1: MXFP4 as checkpoints have it */
    DTYPE_FP8, /* E4M3 */
    DTYPE_LIMIT,
    DTYPE_UNSUPPORTED = DTYPE_LIMIT,
};

struct dtype_info {
    const char *name;
    uint32_t block_length; /* elements */
    uint32_t block_bytes;
};

extern const struct dtype_info dtypes[DTYPE_LIMIT];

/* `length` is a whole number of blocks. */
static inline uint64_t dtype_bytes(enum dtype type, uint64_t length)
{
    return length / dtypes[type].block_length * dtypes[type].block_bytes;
}

static inline bool dtype_is_bare(enum dtype type)
{
    return type >= DTYPE_COUNT && type < DTYPE_LIMIT;
}

static inline bool dtype_is_affine(enum dtype type)
{
    return type >= DTYPE_AFFINE_2 && type <= DTYPE_AFFINE_8;
}

/* A matrix is up to three arrays. Bare codes have scales, and affine ones have as many biases too. */
enum plane { PLANE_VALUES, PLANE_SCALES, PLANE_BIASES, PLANES };

/* FP4's scales are exponents. The others' are floats, which are numbered as in dtype. */
enum scale_type { SCALE_F32 = DTYPE_F32, SCALE_F16 = DTYPE_F16, SCALE_BF16 = DTYPE_BF16, SCALE_E8M0 };

/* The weights that share a scale. Those at an edge may be fewer. All zero unless codes are bare. */
struct grouping {
    enum scale_type type;
    uint32_t rows, columns; /* the second is a power of two, and at least 32 */
    uint32_t skipped_rows;  /* of the first groups, where the matrix is a part of another */
};

static inline uint32_t scale_size(enum scale_type type)
{
    return type == SCALE_F32 ? 4 : type == SCALE_E8M0 ? 1 : 2;
}

/* Of one row of scales, for a matrix of `columns`. */
static inline uint64_t grouping_stride(struct grouping grouping, uint64_t columns)
{
    return (columns + grouping.columns - 1) / grouping.columns * scale_size(grouping.type);
}

/* The row of scales that a row of weights has. */
static inline uint64_t grouping_row(struct grouping grouping, uint64_t row)
{
    return (grouping.skipped_rows + row) / grouping.rows;
}
