/* Moving the bit fields of blocks into bytes, and their scales into a tile. */
#pragma once

#include "kernels/lanes/tile.h"

#define BYTES(value) ((value)*0x01010101U)

typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint8_t byte_table __attribute__((vector_size(16)));

/* One more primitive for the kernel set to define. Each byte of `codes` is below 16. */
INLINE words look_up(byte_table table, words codes);

INLINE words raised_levels(const int8_t *levels, unsigned raise, words codes)
{
    byte_table table;
    memcpy(&table, levels, sizeof table);
    return look_up(table + (uint8_t)raise, codes);
}

/* Moves the lowest four bits to four bytes, where each is worth `value`, a power of two. */
INLINE words spread_bits(words bits, unsigned value)
{
    return (bits & 15) * (0x00204081 * value) & BYTES(value);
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
    unsigned groups = CHUNK / 4 / layout.group_words;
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
    unsigned groups = CHUNK / 4 / layout.group_words;
    UNROLL
    for (unsigned g = 0; g < groups; g++)
        tile->scales[g] =
            dot_factor((words)((integers)(scales[g / 4] << (24 - g % 4 * 8)) >> 24), layout.bits);
    UNROLL
    for (unsigned pair = 0; pair < groups / 2; pair++)
        tile->mins[pair] = (words)((shorts)(scales[pair / 2] << (8 - pair % 2 * 8)) >> 8);
}
