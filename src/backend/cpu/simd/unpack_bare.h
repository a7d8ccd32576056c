/* Unpackers for bare codes, whose scales come from a strip. */
#pragma once

#include "backend/codebooks.h"
#include "backend/cpu/simd/fields.h"
#include "backend/cpu/simd/strip.h"

/* The narrowest codes take two blocks to fill the four words that a load needs. */
INLINE unsigned blocks_at_once(enum dtype type)
{
    return type == DTYPE_AFFINE_2 || type == DTYPE_AFFINE_3 ? 2 : 1;
}

/* `count` bits of a stream from number `first` on, and whatever is above them. */
INLINE words stream_bits(const words *stream, unsigned first, unsigned count)
{
    words low = stream[first / 32] >> first % 32;
    return first % 32 + count > 32 ? low | stream[first / 32 + 1] << (32 - first % 32) : low;
}

/* Moves the codes of a block to a byte each. Paired ones move two together, and are then masked apart. */
INLINE void spread_codes(words *values, const words *stream, unsigned bits, enum dtype type)
{
    unsigned together = is_paired(type) ? 2 : 1, width = together * bits;
    UNROLL
    for (unsigned j = 0; j < 8; j++) {
        words fields = stream_bits(stream, j / together * 4 * width, 4 * width);
        words codes = width == 8 ? fields : spread_fields(fields, width);
        if (together == 2)
            codes = codes >> j % 2 * bits & BYTES((1U << bits) - 1);
        values[j] = type == DTYPE_FP4 ? raised_levels(mxfp4_levels, layout_of(type).raise, codes)
                                      : codes ^ BYTES(layout_of(type).raise & 128);
    }
}

INLINE void unpack_bare(struct sink *sink, struct source rows, enum dtype type, uint32_t columns)
{
    struct layout layout = layout_of(type);
    unsigned bits = layout.tile_bytes / 32, blocks = blocks_at_once(type);
    for (unsigned first = 0; first < columns / 32; first += blocks, rows.bytes += 4 * bits * blocks) {
        words stream[8], values[8];
        stream_words(stream, rows, 0, bits * blocks);
        UNROLL
        for (unsigned i = 0; i < blocks; i++) {
            unsigned block = first + i, slot = strip_slot(rows.strip, 32 * block);
            sink->tile->steps[block] = rows.strip->steps[slot];
            if (layout.mins)
                sink->tile->small_mins[block] = rows.strip->biases[slot];
            spread_codes(values, stream + i * bits, bits, type);
            sink_words(sink, values, 8 * block, 8, layout);
        }
    }
}

/* With its bits moved into place, a code is the float that is 2^120 times too small, subnormal or not. That
 * loses only the NaNs, and one of those spoils the row's sum anyway, so it may spoil the scale. */
INLINE void unpack_fp8(struct tile *tile, struct source rows, uint32_t columns)
{
    for (uint32_t c = 0; c < columns; c += 32) {
        words w[8], nans = {0};
        stream_words(w, rows, c, 8);
        UNROLL
        for (unsigned j = 0; j < 8; j++)
            nans |= (words)((chars)(w[j] | BYTES(128)) == 255);
        floats scale = (floats)((words)rows.strip->steps[strip_slot(rows.strip, c)] | (words)(nans != 0));
        for (unsigned j = 0; j < 8; j++) {
            UNROLL
            for (unsigned byte = 0; byte < 4; byte++) {
                words small = (words)((integers)(w[j] << (24 - 8 * byte)) >> 4) & 0x87f00000;
                tile->columns[c + 4 * j + byte] = (floats)small * 0x1p120F * scale;
            }
        }
    }
}
