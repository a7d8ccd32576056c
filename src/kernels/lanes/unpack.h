/* An unpacker for each weight type. It turns the on-disk blocks of LANES weight rows into a tile, and from
 * there on products are the same for all types of one form.
 *
 * The kernel set defines PAIRED_WORDS, 4 or 8: how many words of low bits fit in its registers beside as many
 * of high bits. */
#pragma once

#include "kernels/lanes/tile.h"

/* The same place in LANES consecutive weight rows. */
struct source {
    const uint8_t *bytes;
    size_t stride;
    const uint8_t **ahead; /* how far the next band has been prefetched */
    size_t quarters;       /* of that prefetching, which are done while unpacking */
};

/* More primitives for the kernel set to define. */

/* Lane i of out[j] is word j after `offset` in row i. */
INLINE void load_4_words(words *out, struct source rows, size_t offset);
INLINE void load_8_words(words *out, struct source rows, size_t offset);
/* The 16-bit float in the low half of each lane. */
INLINE floats low_halves(words values);

/* Tiles read across the rows, which defeats the hardware's prefetcher. So the next band is fetched in address
 * order and at an even pace, since bursts stall and pauses leave the memory idle. This takes some quarters of
 * `length` bytes of each row. */
INLINE void prefetch(const uint8_t **ahead, size_t length, size_t quarters)
{
    size_t bytes = length * LANES * quarters / 4;
    UNROLL
    for (size_t line = 0; line < bytes; line += 64)
        __builtin_prefetch(*ahead + line, 0, 2);
    *ahead += bytes;
}

INLINE void stream_words(words *out, struct source rows, size_t offset, size_t count)
{
    prefetch(rows.ahead, 4 * count, rows.quarters);
    if (count == 8)
        load_8_words(out, rows, offset);
    else
        load_4_words(out, rows, offset);
}

#define BYTES(value) ((value)*0x01010101U)

typedef int16_t shorts __attribute__((vector_size(4 * LANES)));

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

/* Moves four bits to bit 4 of four bytes. */
INLINE words spread_bits(words bits)
{
    return (bits & 15) * (0x00204081 << 4) & BYTES(16);
}

/* Values come out raised by a constant, which the product takes off again. */
INLINE void unpack_small_block(struct sink *sink, size_t block, struct source rows, enum dtype type)
{
    words head[4], w[8];
    prefetch(rows.ahead, type == DTYPE_Q8_0 ? 34 : type == DTYPE_Q4_0 ? 18 : 22, rows.quarters);
    load_4_words(head, rows, 0);
    sink->tile->steps[block] = low_halves(head[0]);
    if (type == DTYPE_Q8_0) {
        load_8_words(w, rows, 2);
        UNROLL
        for (unsigned j = 0; j < 8; j++)
            w[j] ^= BYTES(RAISE_8_BITS);
    } else {
        load_4_words(w, rows, type == DTYPE_Q4_0 ? 2 : 6);
        UNROLL
        for (unsigned j = 0; j < 4; j++) {
            w[j + 4] = w[j] >> 4 & BYTES(15);
            w[j] &= BYTES(15);
            if (type == DTYPE_Q5_0) {
                w[j] |= spread_bits(head[0] >> (16 + 4 * j));
                w[j + 4] |= spread_bits(head[1] >> 4 * j);
            }
        }
    }
    sink_words(sink, w, 8 * block, 8, layout_of(type));
}

INLINE void unpack_q4_k_or_q5_k(struct sink *sink, struct source rows, enum dtype type)
{
    struct tile *tile = sink->tile;
    words head[4];
    prefetch(rows.ahead, 16, rows.quarters);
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
        stream_words(high, rows, 16, 8);
    for (size_t run = 0; run < 4; run++) {
        stream_words(w, rows, (type == DTYPE_Q5_K ? 48 : 16) + 32 * run, 8);
        UNROLL
        for (unsigned nibble = 0; nibble < 2; nibble++) {
            words values[8];
            UNROLL
            for (unsigned j = 0; j < 8; j++)
                values[j] =
                    (w[j] >> 4 * nibble & BYTES(15)) | (high[j] >> 2 * run << (4 - nibble) & BYTES(16));
            sink_words(sink, values, 16 * run + 8 * nibble, 8, layout_of(type));
        }
    }
}

/* Each byte of high bits serves four runs of 32 columns. This takes the same few words of all four. */
INLINE void unpack_q6_k_values(struct sink *sink, struct source rows, size_t half, size_t word)
{
    words high[8], low[8], values[8];
    stream_words(high, rows, 128 + 32 * half + 4 * word, PAIRED_WORDS);
    UNROLL
    for (size_t run = 0; run < 2; run++) {
        stream_words(low, rows, 64 * half + 32 * run + 4 * word, PAIRED_WORDS);
        UNROLL
        for (size_t nibble = 0; nibble < 2; nibble++) {
            UNROLL
            for (size_t j = 0; j < PAIRED_WORDS; j++) {
                words top = nibble ? high[j] >> 2 * run : high[j] << (4 - 2 * run);
                values[j] = (low[j] >> 4 * nibble & BYTES(15)) | (top & BYTES(48));
            }
            sink_words(sink, values, 32 * half + 16 * nibble + 8 * run + word, PAIRED_WORDS,
                       layout_of(DTYPE_Q6_K));
        }
    }
}

INLINE void unpack_q6_k(struct sink *sink, struct source rows)
{
    struct tile *tile = sink->tile;
    words w[4];
    prefetch(rows.ahead, 18, rows.quarters);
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

    for (size_t word = 0; word < 16; word += PAIRED_WORDS)
        unpack_q6_k_values(sink, rows, word / 8, word % 8);
}

/* Takes `columns` columns, which only the last tile of a row may have fewer of. */
INLINE void unpack(struct sink *sink, struct source rows, enum dtype type, uint32_t columns)
{
    struct layout layout = layout_of(type);
    if (layout.form == FORM_FLOAT)
        unpack_floats(sink->tile, rows, type, columns);
    else if (type == DTYPE_Q6_K)
        unpack_q6_k(sink, rows);
    else if (layout.form == FORM_SUPER)
        unpack_q4_k_or_q5_k(sink, rows, type);
    else
        for (unsigned b = 0; b < columns / 32; b++, rows.bytes += layout.tile_bytes / 8)
            unpack_small_block(sink, b, rows, type);
}
