/* An unpacker for each weight type. It turns the on-disk blocks of LANES weight rows into a tile, and from
 * there on products are the same for all types of one layout. */
#pragma once

#include "backend/cpu/simd/unpack_bare.h"
#include "backend/cpu/simd/unpack_grid.h"
#include "backend/cpu/simd/unpack_small.h"
#include "backend/cpu/simd/unpack_super.h"

INLINE void unpack_floats(struct tile *tile, struct source rows, enum dtype type, uint32_t columns)
{
    uint32_t size = type == DTYPE_F32 ? 4 : 2, run = 32 / size;
    for (uint32_t c = 0; c < columns; c += run) {
        words w[8];
        stream_words(w, rows, c * size, 8);
        if (type != DTYPE_F32) {
            widen_pairs(tile->columns + c, w, 8, type);
            continue;
        }
        UNROLL
        for (unsigned j = 0; j < 8; j++)
            tile->columns[c + j] = (floats)w[j];
    }
}

/* Unpackers take whole words, which come to a multiple of this many columns. */
INLINE uint32_t column_step(enum dtype type)
{
    return dtype_is_bare(type) ? 32 * blocks_at_once(type) : 16;
}

/* Takes `columns` columns, which only the last tile of a row may have fewer of. `rows` are at `first`. */
INLINE void unpack(struct sink *sink, struct source rows, enum dtype type, uint32_t first, uint32_t columns)
{
    struct layout layout = layout_of(type);
    if (dtype_is_bare(type))
        strip_seek(rows.strip, first);
    if (type == DTYPE_FP8)
        unpack_fp8(sink->tile, rows, columns);
    else if (dtype_is_bare(type))
        unpack_bare(sink, rows, type, columns);
    else if (layout.form == FORM_FLOAT)
        unpack_floats(sink->tile, rows, type, columns);
    else if (layout.form == FORM_SMALL)
        for (unsigned b = 0; b < columns / 32; b++, rows.bytes += layout.tile_bytes / 8)
            unpack_small_block(sink, b, rows, type);
    else if (type == DTYPE_Q2_K)
        unpack_q2_k(sink, rows);
    else if (type == DTYPE_Q3_K)
        unpack_q3_k(sink, rows);
    else if (type == DTYPE_Q4_K || type == DTYPE_Q5_K)
        unpack_q4_k_or_q5_k(sink, rows, type);
    else if (type == DTYPE_Q6_K)
        unpack_q6_k(sink, rows);
    else if (type == DTYPE_IQ4_XS)
        unpack_iq4_xs(sink, rows);
    else
        unpack_grid(sink, rows, type);
}
