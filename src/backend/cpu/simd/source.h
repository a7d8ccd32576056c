/* Reading LANES weight rows side by side, a row to a lane. */
#pragma once

#include "backend/cpu/simd/vector.h"

/* The same place in LANES consecutive weight rows. */
struct source {
    const uint8_t *bytes;
    size_t stride;
    const uint8_t **ahead; /* how far the next band has been prefetched */
    size_t quarters;       /* of that prefetching, which are done while unpacking */
    struct strip *strip;   /* the scales of bare codes */
};

/* More primitives for the kernel set to define. */

/* Lane i of out[j] is word j after `offset` in row i. */
INLINE void load_4_words(words *out, struct source rows, size_t offset);
INLINE void load_8_words(words *out, struct source rows, size_t offset);
/* The 16-bit float in the low half of each lane. */
INLINE floats low_halves(words values);

/* Each word has two floats of 16 bits. */
INLINE void widen_pairs(floats *out, const words *pairs, unsigned count, enum dtype type)
{
    UNROLL
    for (unsigned j = 0; j < count; j++) {
        out[2 * j] = type == DTYPE_F16 ? low_halves(pairs[j]) : (floats)(pairs[j] << 16);
        out[2 * j + 1] = type == DTYPE_F16 ? low_halves(pairs[j] >> 16) : (floats)(pairs[j] & 0xffff0000);
    }
}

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

/* Takes at least four words, and reads nothing beyond them. */
INLINE void load_words(words *out, struct source rows, size_t offset, size_t count)
{
    UNROLL
    for (size_t j = 0; j + 8 <= count; j += 8)
        load_8_words(out + j, rows, offset + 4 * j);
    if (count % 8)
        load_4_words(out + count - 4, rows, offset + 4 * (count - 4));
    if (count % 8 > 4)
        load_4_words(out + count / 8 * 8, rows, offset + count / 8 * 32);
}

INLINE void stream_words(words *out, struct source rows, size_t offset, size_t count)
{
    prefetch(rows.ahead, 4 * count, rows.quarters);
    load_words(out, rows, offset, count);
}
