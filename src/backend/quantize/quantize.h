/* Turning float weights into blocks: the inverse of reference_dequantize. The same weights give the same
 * bytes on any CPU. */
#pragma once

#include "base/dtype.h"

#include <stdbool.h>

static inline bool is_float_type(enum dtype type)
{
    return type == DTYPE_F32 || type == DTYPE_F16 || type == DTYPE_BF16;
}

/* `from` is a float type. `to` is Q8_0, Q5_0, Q4_K or Q6_K, and `count` a whole number of its blocks. Returns
 * false if a weight is not a number within the range of a half; such a one counts as zero. */
bool quantize(uint8_t *out, enum dtype to, const uint8_t *weights, enum dtype from, uint64_t count);

/* The same, but Q5_0 is only rounded, with no search for the best step. */
bool quantize_quickly(uint8_t *out, enum dtype to, const uint8_t *weights, enum dtype from, uint64_t count);
