/* An unpacker for each weight type. It turns the on-disk blocks of LANES weight rows into a tile, and from
 * there on products are the same for all types of one layout. */
#pragma once

#include "kernels/lanes/unpack_grid.h"
#include "kernels/lanes/unpack_small.h"
#include "kernels/lanes/unpack_super.h"

INLINE void unpack_floats(struct tile *tile, struct source rows, enum dtype type, uint32_t columns)
{
    uint32_t size = type == DTYPE_F32 ? 4 : 2, run = 32 / size;
    for (uint32_t c = 0; c < columns; c += run) {
        words w[8];
        stream_words(w, rows, c * size, 8);
        floats *out = tile->columns + c;
        UNROLL
        for (unsigned j = 0; j < 8; j++) {
            if (type == DTYPE_F32) {
                out[j] = (floats)w[j];
                continue;
            }
            out[2 * j] = type == DTYPE_F16 ? low_halves(w[j]) : (floats)(w[j] << 16);
            out[2 * j + 1] = type == DTYPE_F16 ? low_halves(w[j] >> 16) : (floats)(w[j] & 0xffff0000);
        }
    }
}

/* Takes `columns` columns, which only the last tile of a row may have fewer of. */
INLINE void unpack(struct sink *sink, struct source rows, enum dtype type, uint32_t columns)
{
    struct layout layout = layout_of(type);
    if (layout.form == FORM_FLOAT)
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
