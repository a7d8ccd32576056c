/* The meaning of each quantized type, as one form of block. */
#pragma once

#include "kernels/set.h"

/* The weight in column c of group g is step * scales[g] * values[c] - base * mins[g]. A block of 32 is one
 * group, with a scale of 1 and a min of 0 or 1. */
struct block {
    float step, base;
    unsigned group_length;
    int scales[16], mins[16];
    int8_t values[CHUNK];
};

static inline uint16_t load_16(const uint8_t *bytes)
{
    return (uint16_t)(bytes[0] | bytes[1] << 8);
}

void block_read(struct block *block, enum dtype type, const uint8_t *row, size_t index);
