/* An unpacker for each weight type. It turns the on-disk blocks of LANES weight rows into a tile in which
 * lane i holds row i, and from there on products are the same for all types of one form. */
#pragma once

#include "kernels/lanes/vector.h"

/* The same place in LANES consecutive weight rows. */
struct source {
    const uint8_t *bytes;
    size_t stride;
    const uint8_t **ahead; /* how far the next band has been prefetched */
};

/* More primitives for the kernel set to define. */

/* Lane i of out[j] is word j after `offset` in row i. */
INLINE void load_4_words(words *out, struct source rows, size_t offset);
INLINE void load_8_words(words *out, struct source rows, size_t offset);
/* The 16-bit float in the low half of each lane. */
INLINE floats low_halves(words values);
/* A small signed integer in the form that dot_scaled takes. */
INLINE words dot_factor(words scale);

/* Tiles read across the rows, which defeats the hardware's prefetcher. So the next band is fetched in address
 * order and at an even pace, since bursts stall and pauses leave the memory idle: three quarters while
 * unpacking, and the rest while multiplying. This takes some quarters of `length` bytes of each row. */
INLINE void prefetch(const uint8_t **ahead, size_t length, size_t quarters)
{
    size_t bytes = length * LANES * quarters / 4;
    UNROLL
    for (size_t line = 0; line < bytes; line += 64)
        __builtin_prefetch(*ahead + line, 0, 2);
    *ahead += bytes;
}

INLINE void stream_8_words(words *out, struct source rows, size_t offset)
{
    prefetch(rows.ahead, 32, 3);
    load_8_words(out, rows, offset);
}

enum { FLOAT_TILE_COLUMNS = 64 };

struct tile {
    union {
        words values[CHUNK / 4]; /* four columns to a lane */
        floats columns[FLOAT_TILE_COLUMNS];
    };
    floats steps[CHUNK / 32]; /* one for each small block, or one in all */
    floats negated_base;
    words scales[CHUNK / 16];
    words mins[CHUNK / 32]; /* 16-bit pairs, in the order of sum_slot */
};

#define BYTES(value) ((value)*0x01010101U)

typedef int16_t shorts __attribute__((vector_size(4 * LANES)));

INLINE void unpack_floats(struct tile *tile, struct source rows, enum dtype type, uint32_t columns)
{
    uint32_t size = type == DTYPE_F32 ? 4 : 2, run = 32 / size;
    for (uint32_t c = 0; c < columns; c += run) {
        words w[8];
        stream_8_words(w, rows, c * size);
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

/* Moves four bits to bit 4 of four bytes. */
INLINE words spread_bits(words bits)
{
    return (bits & 15) * (0x00204081 << 4) & BYTES(16);
}

/* Values come out raised by a constant, which the product takes off again. */
INLINE void unpack_small_block(words *values, floats *step, struct source rows, enum dtype type)
{
    words head[4], w[8];
    prefetch(rows.ahead, type == DTYPE_Q8_0 ? 34 : type == DTYPE_Q4_0 ? 18 : 22, 3);
    load_4_words(head, rows, 0);
    *step = low_halves(head[0]);
    if (type == DTYPE_Q8_0) {
        load_8_words(w, rows, 2);
        UNROLL
        for (unsigned j = 0; j < 8; j++)
            values[j] = w[j] ^ BYTES(RAISE_8_BITS);
        return;
    }
    load_4_words(w, rows, type == DTYPE_Q4_0 ? 2 : 6);
    UNROLL
    for (unsigned j = 0; j < 4; j++) {
        values[j] = w[j] & BYTES(15);
        values[j + 4] = w[j] >> 4 & BYTES(15);
        if (type == DTYPE_Q5_0) {
            values[j] |= spread_bits(head[0] >> (16 + 4 * j));
            values[j + 4] |= spread_bits(head[1] >> 4 * j);
        }
    }
}

INLINE void unpack_q4_k_or_q5_k(struct tile *tile, struct source rows, enum dtype type)
{
    words head[4];
    prefetch(rows.ahead, 16, 3);
    load_4_words(head, rows, 0);
    tile->steps[0] = low_halves(head[0]);
    tile->negated_base = -low_halves(head[0] >> 16);
    words scales[2] = {head[1] & BYTES(63), (head[3] & BYTES(15)) | (head[1] >> 2 & BYTES(48))};
    words mins[2] = {head[2] & BYTES(63), (head[3] >> 4 & BYTES(15)) | (head[2] >> 2 & BYTES(48))};
    UNROLL
    for (unsigned g = 0; g < 8; g++)
        tile->scales[g] = dot_factor(scales[g / 4] >> g % 4 * 8 & 255);
    UNROLL
    for (unsigned pair = 0; pair < 4; pair++)
        tile->mins[pair] = mins[pair / 2] >> pair % 2 * 8 & 0x00ff00ff;

    words high[8] = {0}, w[8];
    if (type == DTYPE_Q5_K)
        stream_8_words(high, rows, 16);
    for (unsigned run = 0; run < 4; run++) {
        stream_8_words(w, rows, (type == DTYPE_Q5_K ? 48 : 16) + 32 * run);
        UNROLL
        for (unsigned j = 0; j < 8; j++) {
            words bits = high[j] >> 2 * run;
            tile->values[16 * run + j] = (w[j] & BYTES(15)) | (bits << 4 & BYTES(16));
            tile->values[16 * run + j + 8] = (w[j] >> 4 & BYTES(15)) | (bits << 3 & BYTES(16));
        }
    }
}

INLINE void unpack_q6_k(struct tile *tile, struct source rows)
{
    words w[8], high[8];
    prefetch(rows.ahead, 18, 3);
    load_4_words(w, rows, 194); /* these end with the block, at its step */
    tile->steps[0] = low_halves(w[3] >> 16);
    tile->negated_base = tile->steps[0] * -32.0F;
    load_4_words(w, rows, 192);
    UNROLL
    for (unsigned g = 0; g < 16; g++)
        tile->scales[g] = dot_factor((words)((integers)(w[g / 4] << (24 - g % 4 * 8)) >> 24));
    UNROLL
    for (unsigned pair = 0; pair < 8; pair++)
        tile->mins[pair] = (words)((shorts)(w[pair / 2] << (8 - pair % 2 * 8)) >> 8);

    for (unsigned half = 0; half < 2; half++) {
        stream_8_words(high, rows, 128 + 32 * half);
        UNROLL
        for (unsigned run = 0; run < 2; run++) {
            stream_8_words(w, rows, 64 * half + 32 * run);
            words *out = tile->values + 32 * half + 8 * run;
            UNROLL
            for (unsigned j = 0; j < 8; j++) {
                out[j] = (w[j] & BYTES(15)) | (high[j] << (4 - 2 * run) & BYTES(48));
                out[j + 16] = (w[j] >> 4 & BYTES(15)) | (high[j] >> 2 * run & BYTES(48));
            }
        }
    }
}

/* What the loops need to know of a type, as constants. */
struct layout {
    enum input_form form;
    unsigned bits;
    unsigned tile_columns, tile_bytes; /* of each weight row */
    unsigned group_words;              /* that share a scale */
    unsigned raise;                    /* of a small block's values */
};

INLINE struct layout layout_of(enum dtype type)
{
    switch (type) {
    case DTYPE_Q8_0: return (struct layout){FORM_SMALL, 8, CHUNK, 8 * 34, 8, RAISE_8_BITS};
    case DTYPE_Q4_0: return (struct layout){FORM_SMALL, 4, CHUNK, 8 * 18, 8, 8};
    case DTYPE_Q5_0: return (struct layout){FORM_SMALL, 5, CHUNK, 8 * 22, 8, 16};
    case DTYPE_Q4_K: return (struct layout){FORM_SUPER, 4, CHUNK, 144, 8, 0};
    case DTYPE_Q5_K: return (struct layout){FORM_SUPER, 5, CHUNK, 176, 8, 0};
    case DTYPE_Q6_K: return (struct layout){FORM_SUPER, 6, CHUNK, 210, 4, 0};
    case DTYPE_F32: return (struct layout){FORM_FLOAT, 32, FLOAT_TILE_COLUMNS, 4 * FLOAT_TILE_COLUMNS, 0, 0};
    default: return (struct layout){FORM_FLOAT, 16, FLOAT_TILE_COLUMNS, 2 * FLOAT_TILE_COLUMNS, 0, 0};
    }
}

/* Takes `columns` columns, which only the last tile of a row may have fewer of. */
INLINE void unpack(struct tile *tile, struct source rows, enum dtype type, uint32_t columns)
{
    struct layout layout = layout_of(type);
    if (layout.form == FORM_FLOAT)
        unpack_floats(tile, rows, type, columns);
    else if (type == DTYPE_Q6_K)
        unpack_q6_k(tile, rows);
    else if (layout.form == FORM_SUPER)
        unpack_q4_k_or_q5_k(tile, rows, type);
    else
        for (unsigned b = 0; b < columns / 32; b++, rows.bytes += layout.tile_bytes / 8)
            unpack_small_block(tile->values + 8 * b, tile->steps + b, rows, type);
}
