/* Quantizes float weights: the inverse of reference_dequantize. The same weights give the same bytes on any
 * CPU. Any thread may call these functions. */
#pragma once

#include "base/dtype.h"

#include <stdbool.h>

static inline bool is_float_type(enum dtype type)
{
    return type == DTYPE_F32 || type == DTYPE_F16 || type == DTYPE_BF16;
}

/* `from` is a float type. `to` is Q8_0, Q5_0, Q4_K or Q6_K, and `count` is a whole number of its blocks.
 * Returns false if any weight is NaN or beyond the range of a half. Such a weight is stored as zero. */
bool quantize(uint8_t *out, enum dtype to, const uint8_t *weights, enum dtype from, uint64_t count);

/* Like quantize, but Q5_0 is rounded to nearest, with no search for the best scale. */
bool quantize_quickly(uint8_t *out, enum dtype to, const uint8_t *weights, enum dtype from, uint64_t count);
