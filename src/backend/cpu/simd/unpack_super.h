/* Unpackers for the blocks of 256 columns that store each weight by itself.
 *
 * The kernel set defines PAIRED_WORDS, 4 or 8: how many words of low bits fit in its registers beside as many
 * of high bits. */
#pragma once

#include "backend/codebooks.h"
#include "backend/cpu/simd/fields.h"
#include "backend/cpu/simd/source.h"

/* Each byte of low bits serves four runs of 32 columns, and each of Q3_K's high bits serves all eight. */
INLINE void unpack_q2_k_or_q3_k_values(struct sink *sink, struct source rows, enum dtype type)
{
    for (size_t word = 0; word < 16; word += PAIRED_WORDS) {
        words low[8], high[8] = {0}, values[8];
        size_t half = word / 8;
        stream_words(low, rows, (type == DTYPE_Q3_K ? 32 : 16) + 4 * word, PAIRED_WORDS);
        if (type == DTYPE_Q3_K) {
            prefetch(rows.ahead, 2 * PAIRED_WORDS, rows.quarters);
            load_words(high, rows, word % 8 * 4, PAIRED_WORDS);
        }
        UNROLL
        for (size_t run = 0; run < 4; run++) {
            UNROLL
            for (size_t j = 0; j < PAIRED_WORDS; j++) {
                words top = high[j] >> 4 * half;
                values[j] =
                    (low[j] >> 2 * run & BYTES(3)) | ((run < 3 ? top << (2 - run) : top >> 1) & BYTES(4));
            }
            sink_words(sink, values, 32 * half + 8 * run + word % 8, PAIRED_WORDS, layout_of(type));
        }
    }
}

INLINE void unpack_q2_k(struct sink *sink, struct source rows)
{
    struct tile *tile = sink->tile;
    words w[4], scales[4], mins[4];
    prefetch(rows.ahead, 20, rows.quarters);
    load_4_words(w, rows, 68); /* these end with the block, at its step and base */
    tile->steps[0] = low_halves(w[3]);
    tile->negated_base = -low_halves(w[3] >> 16);
    load_4_words(w, rows, 0);
    UNROLL
    for (unsigned i = 0; i < 4; i++) {
        scales[i] = w[i] & BYTES(15);
        mins[i] = w[i] >> 4 & BYTES(15);
    }
    set_scales(tile, scales, mins, layout_of(DTYPE_Q2_K));
    unpack_q2_k_or_q3_k_values(sink, rows, DTYPE_Q2_K);
}

INLINE void unpack_q3_k(struct sink *sink, struct source rows)
{
    struct tile *tile = sink->tile;
    words w[4], scales[4];
    prefetch(rows.ahead, 14, rows.quarters);
    load_4_words(w, rows, 94); /* these end with the block, at its step */
    tile->steps[0] = low_halves(w[3] >> 16);
    tile->negated_base = tile->steps[0] * -4.0F;
    load_4_words(w, rows, 92);
    UNROLL
    for (unsigned i = 0; i < 4; i++)
        scales[i] = centred((w[1 + i % 2] >> i / 2 * 4 & BYTES(15)) | (w[3] >> 2 * i & BYTES(3)) << 4);
    set_signed_scales(tile, scales, layout_of(DTYPE_Q3_K));
    unpack_q2_k_or_q3_k_values(sink, rows, DTYPE_Q3_K);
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
    set_scales(tile, scales, mins, layout_of(type));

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
    load_4_words(w, rows, 192);
    set_signed_scales(tile, w, layout_of(DTYPE_Q6_K));

    for (size_t word = 0; word < 16; word += PAIRED_WORDS)
        unpack_q6_k_values(sink, rows, word / 8, word % 8);
}

INLINE void unpack_iq4_xs(struct sink *sink, struct source rows)
{
    struct layout layout = layout_of(DTYPE_IQ4_XS);
    words head[4], scales[2];
    prefetch(rows.ahead, 8, rows.quarters);
    load_4_words(head, rows, 0);
    sink->tile->steps[0] = low_halves(head[0]);
    UNROLL
    for (unsigned i = 0; i < 2; i++)
        scales[i] =
            centred(spread_fields(head[1] >> 16 * i, 4) | spread_fields(head[0] >> (16 + 8 * i), 2) << 4);
    set_signed_scales(sink->tile, scales, layout);

    for (size_t g = 0; g < 8; g++) {
        words w[4], values[8];
        stream_words(w, rows, 8 + 16 * g, 4);
        UNROLL
        for (unsigned j = 0; j < 8; j++)
            values[j] = raised_levels(iq4_levels, layout.raise, w[j % 4] >> j / 4 * 4 & BYTES(15));
        sink_words(sink, values, 8 * g, 8, layout);
    }
}
