/* Moving the bit fields of blocks into bytes, and their scales into a tile. */
#pragma once

#include "backend/cpu/simd/tile.h"

#define BYTES(value) ((value)*0x01010101U)

typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint8_t chars __attribute__((vector_size(4 * LANES)));

/* One more primitive for the kernel set to define. Each byte of `picks` is below 16, and chooses among the 16
 * bytes of `table` that it lies beside. */
INLINE words pick_bytes(words table, words picks);

INLINE words repeat_16_bytes(const void *from)
{
    uint32_t four[4];
    memcpy(four, from, sizeof four);
    words all;
    UNROLL
    for (unsigned i = 0; i < LANES; i++)
        all[i] = four[i % 4];
    return all;
}

INLINE words raised_levels(const int8_t *levels, unsigned raise, words codes)
{
    return pick_bytes((words)((chars)repeat_16_bytes(levels) + (uint8_t)raise), codes);
}

/* Fills each lane with its own byte i. */
INLINE words splat_byte(words values, unsigned i)
{
    static const uint32_t firsts[4] = {BYTES(0), BYTES(4), BYTES(8), BYTES(12)};
    return pick_bytes(values, repeat_16_bytes(firsts) + BYTES(i));
}

/* A byte of all ones for each set bit of nibble j. */
INLINE words spread_bits(words bits, unsigned j)
{
    words each = (0x08040201U << j % 2 * 4) + (words){0};
    return (words)((chars)(splat_byte(bits, j / 2) & each) == (chars)each);
}

/* Moves the lowest four fields of `width` bits to four bytes. */
INLINE words spread_fields(words fields, unsigned width)
{
    uint32_t two = (1U << 2 * width) - 1, one = ((1U << width) - 1) * 0x10001;
    words pairs = (fields & two) | (fields << (16 - 2 * width) & two << 16);
    return (pairs & one) | (pairs << (8 - width) & one << 8);
}

/* Takes 32 from each byte, which is below 64. */
INLINE words centred(words bytes)
{
    return (bytes + BYTES(128 - 32)) ^ BYTES(128);
}

/* These take a byte for each group. */
INLINE void set_scales(struct tile *tile, const words *scales, const words *mins, struct layout layout)
{
    unsigned groups = SUPER_BLOCK / 4 / layout.group_words;
    UNROLL
    for (unsigned g = 0; g < groups; g++)
        tile->scales[g] = dot_factor(scales[g / 4] >> g % 4 * 8 & 255, layout.bits);
    UNROLL
    for (unsigned pair = 0; pair < groups / 2; pair++)
        tile->mins[pair] = mins[pair / 2] >> pair % 2 * 8 & 0x00ff00ff;
}

/* Signed scales are the mins as well. */
INLINE void set_signed_scales(struct tile *tile, const words *scales, struct layout layout)
{
    unsigned groups = SUPER_BLOCK / 4 / layout.group_words;
    UNROLL
    for (unsigned g = 0; g < groups; g++)
        tile->scales[g] =
            dot_factor((words)((integers)(scales[g / 4] << (24 - g % 4 * 8)) >> 24), layout.bits);
    if (is_centred(layout))
        return;
    UNROLL
    for (unsigned pair = 0; pair < groups / 2; pair++)
        tile->mins[pair] = (words)((shorts)(scales[pair / 2] << (8 - pair % 2 * 8)) >> 8);
}
