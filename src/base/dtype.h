/* The element types of weights. Formats name them and kernels compute on them; both need their sizes. */
#pragma once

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
    DTYPE_COUNT,
    DTYPE_UNSUPPORTED = DTYPE_COUNT,
};

struct dtype_info {
    const char *name;
    uint32_t block_length; /* elements */
    uint32_t block_bytes;
};

extern const struct dtype_info dtypes[DTYPE_COUNT];

/* `length` is a whole number of blocks. */
static inline uint64_t dtype_bytes(enum dtype type, uint64_t length)
{
    return length / dtypes[type].block_length * dtypes[type].block_bytes;
}
