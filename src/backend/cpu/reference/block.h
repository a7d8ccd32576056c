/* The meaning of each quantized type, as one form of block. */
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/half.h"

/* The weight in column c of group g is step * scales[g] * values[c] - base * mins[g]. A block of 32 is one
 * group, with a scale of 1 and a min of 0 or 1. */
struct block {
    float step, base;
    unsigned group_length;
    int scales[16], mins[16];
    int16_t values[SUPER_BLOCK];
};

static inline uint16_t load_16(const uint8_t *bytes)
{
    return (uint16_t)(bytes[0] | bytes[1] << 8);
}

static inline float load_float(enum dtype type, const uint8_t *floats, size_t index)
{
    if (type == DTYPE_F16)
        return half_to_float(load_16(floats + 2 * index));
    if (type == DTYPE_BF16)
        return float_from_bits((uint32_t)load_16(floats + 2 * index) << 16);
    float value;
    memcpy(&value, floats + 4 * index, sizeof value);
    return value;
}

/* A block of the first row. */
void block_read(struct block *block, const struct weights *row, size_t index);

float fp8_read(const struct weights *row, size_t column);

/* A weight of the first row, for the types that have no blocks. */
static inline float weight_read(const struct weights *row, size_t column)
{
    return row->type == DTYPE_FP8 ? fp8_read(row, column)
                                  : load_float(row->type, cpu_memory(row->data), column);
}
