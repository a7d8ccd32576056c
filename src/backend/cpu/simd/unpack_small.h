/* Unpackers for blocks of 32 columns. */
#pragma once

#include "backend/codebooks.h"
#include "backend/cpu/simd/fields.h"
#include "backend/cpu/simd/source.h"

/* 2^(exponent - 128). The second form is the larger just where that is subnormal. */
INLINE floats mxfp4_step(words exponent)
{
    return larger((floats)((exponent - 1) << 23), (floats)((exponent + 1) << 21));
}

/* Turns the nibbles of word j into values. `head` is the start of the block. */
INLINE words small_values(words nibbles, const words *head, unsigned j, enum dtype type)
{
    switch (type) {
    case DTYPE_Q5_0: return nibbles | (spread_bits(head[j / 4], (j + 4) % 8) & BYTES(16));
    case DTYPE_Q5_1: return nibbles | (spread_bits(head[1], j) & BYTES(16));
    case DTYPE_IQ4_NL: return raised_levels(iq4_levels, layout_of(type).raise, nibbles);
    case DTYPE_MXFP4: return raised_levels(mxfp4_levels, layout_of(type).raise, nibbles);
    default: return nibbles;
    }
}

/* Values come out raised by a constant, which the product takes off again. */
INLINE void unpack_small_block(struct sink *sink, size_t block, struct source rows, enum dtype type)
{
    struct layout layout = layout_of(type);
    size_t bytes = layout.tile_bytes / 8;
    words head[4], w[8];
    prefetch(rows.ahead, bytes, rows.quarters);
    load_4_words(head, rows, 0);
    sink->tile->steps[block] = type == DTYPE_MXFP4 ? mxfp4_step(head[0] & 255) : low_halves(head[0]);
    if (layout.mins)
        sink->tile->small_mins[block] = low_halves(head[0] >> 16);
    if (type == DTYPE_Q8_0) {
        load_8_words(w, rows, 2);
        UNROLL
        for (unsigned j = 0; j < 8; j++)
            w[j] ^= BYTES(RAISE_8_BITS);
    } else {
        load_4_words(w, rows, bytes - 16);
        UNROLL
        for (unsigned j = 0; j < 4; j++) {
            w[j + 4] = small_values(w[j] >> 4 & BYTES(15), head, j + 4, type);
            w[j] = small_values(w[j] & BYTES(15), head, j, type);
        }
    }
    sink_words(sink, w, 8 * block, 8, layout);
}
