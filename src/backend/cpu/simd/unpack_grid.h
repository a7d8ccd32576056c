/* Unpackers for the types that store indices into a grid. Each type only sorts its fields into one form. */
#pragma once

#include "backend/codebooks.h"
#include "backend/cpu/simd/fields.h"
#include "backend/cpu/simd/source.h"

struct grid_block {
    union {
        words entries[SUPER_BLOCK / 4]; /* indices at first */
        uint32_t entry_lanes[SUPER_BLOCK / 4 * LANES];
    };
    words signs[SUPER_BLOCK / 32];  /* a bit for each column */
    words scales[SUPER_BLOCK / 64]; /* a byte for each of the layout's groups */
    words step;
};

/* Four indices. Each has a byte of `low`, and above it `width` bits from every `stride` of `high`. */
INLINE void join_indices(words *out, words low, words high, unsigned width, unsigned stride)
{
    UNROLL
    for (unsigned i = 0; i < 4; i++)
        out[i] = (low >> 8 * i & 255) | (high >> stride * i & ((1U << width) - 1)) << 8;
}

/* Item i of an array of `bits`-bit items, and what is above it in its word. */
INLINE words item(const words *array, unsigned i, unsigned bits)
{
    return array[i * bits / 32] >> i * bits % 32;
}

/* Four 16-bit values, each below 256, as bytes. */
INLINE words narrowed(words first, words second)
{
    return ((first | first >> 8) & 0xffff) | (second | second >> 8) << 16;
}

/* Fills in the top bit of each byte, which makes the number of its minuses even. */
INLINE words with_parities(words signs)
{
    words parities = signs ^ signs << 4;
    parities ^= parities << 2;
    parities ^= parities << 1;
    return signs | (parities & BYTES(128));
}

/* The XXS types have a word for each 32 columns: four times seven signs, and a scale. */
INLINE void read_xxs_words(struct grid_block *block, const words *w, size_t stride)
{
    for (size_t g = 0; g < 8; g++)
        block->signs[g] = with_parities(spread_fields(w[g * stride], 7));
    for (size_t i = 0; i < 4; i++) {
        words two = w[2 * i * stride] >> 28 | w[(2 * i + 1) * stride] >> 28 << 16;
        block->scales[i] = two | two << 8;
    }
}

INLINE void read_nibble_scales(struct grid_block *block, const words *w, unsigned groups)
{
    UNROLL
    for (unsigned i = 0; i < groups / 4; i++)
        block->scales[i] = spread_fields(item(w, i, 16), 4);
}

static void read_iq3_s(struct grid_block *block, const words *w)
{
    for (unsigned i = 0; i < 16; i++)
        join_indices(block->entries + 4 * i, w[i], item(w + 16, i, 4), 1, 1);
    memcpy(block->signs, w + 18, sizeof block->signs);
    read_nibble_scales(block, w + 26, 8);
}

static void read_iq3_xxs(struct grid_block *block, const words *w)
{
    for (unsigned i = 0; i < 16; i++)
        join_indices(block->entries + 4 * i, w[i], (words){0}, 0, 0);
    read_xxs_words(block, w + 16, 1);
}

static void read_iq2_s(struct grid_block *block, const words *w)
{
    for (unsigned g = 0; g < 8; g++)
        join_indices(block->entries + 4 * g, w[g], item(w + 16, g, 8), 2, 2);
    memcpy(block->signs, w + 8, sizeof block->signs);
    read_nibble_scales(block, w + 18, 16);
}

static void read_iq2_xs(struct grid_block *block, const words *w)
{
    for (unsigned g = 0; g < 8; g++) {
        const words *pairs = w + 2 * g;
        UNROLL
        for (unsigned i = 0; i < 4; i++)
            block->entries[4 * g + i] = item(pairs, i, 16) & 511;
        block->signs[g] = with_parities(narrowed(pairs[0] >> 9 & 0x007f007f, pairs[1] >> 9 & 0x007f007f));
    }
    read_nibble_scales(block, w + 16, 16);
}

static void read_iq2_xxs(struct grid_block *block, const words *w)
{
    for (unsigned g = 0; g < 8; g++)
        join_indices(block->entries + 4 * g, w[2 * g], (words){0}, 0, 0);
    read_xxs_words(block, w + 1, 2);
}

static void read_iq1_s(struct grid_block *block, const words *w)
{
    for (unsigned g = 0; g < 8; g++) {
        words high = item(w + 8, g, 16);
        join_indices(block->entries + 4 * g, w[g], high, 3, 3);
        block->signs[g] = -(high >> 15 & 1);
    }
    for (unsigned i = 0; i < 2; i++)
        block->scales[i] = narrowed(w[8 + 2 * i] >> 12 & 0x00070007, w[9 + 2 * i] >> 12 & 0x00070007);
}

static void read_iq1_m(struct grid_block *block, const words *w)
{
    for (unsigned g = 0; g < 8; g++) {
        words high = item(w + 8, g, 16);
        join_indices(block->entries + 4 * g, w[g], high, 3, 4);
        block->signs[g] = (spread_fields(high, 4) >> 3 & BYTES(1)) * 255;
    }
    block->step = (words){0};
    UNROLL
    for (unsigned i = 0; i < 4; i++) {
        block->scales[i] = spread_fields(item(w + 12, i, 16), 3);
        block->step |= (item(w + 12, i, 16) >> 12 & 15) << 4 * i;
    }
}

INLINE void read_grid_block(struct grid_block *block, struct source rows, enum dtype type)
{
    words w[27];
    size_t start = type == DTYPE_IQ1_M ? 0 : 2;
    if (start) {
        load_4_words(w, rows, 0);
        block->step = w[0];
    }
    load_words(w, rows, start, (layout_of(type).tile_bytes - start) / 4);
    switch (type) {
    case DTYPE_IQ3_S: read_iq3_s(block, w); break;
    case DTYPE_IQ3_XXS: read_iq3_xxs(block, w); break;
    case DTYPE_IQ2_S: read_iq2_s(block, w); break;
    case DTYPE_IQ2_XS: read_iq2_xs(block, w); break;
    case DTYPE_IQ2_XXS: read_iq2_xxs(block, w); break;
    case DTYPE_IQ1_S: read_iq1_s(block, w); break;
    default: read_iq1_m(block, w);
    }
}

/* In one scalar pass: NEON has no gather, and on many x86 CPUs it is slower than this. Without
 * `volatile`, GCC assembles vectors a lane at a time, which is slower too. */
__attribute__((noinline)) static void fetch_entries(volatile uint32_t *lanes, const uint16_t *grid,
                                                    size_t count)
{
    for (; count; count -= 16, lanes += 16) {
        UNROLL
        for (unsigned i = 0; i < 16; i++)
            lanes[i] = grid[lanes[i]];
    }
}

INLINE void unpack_grid(struct sink *sink, struct source rows, enum dtype type)
{
    struct layout layout = layout_of(type);
    struct codebook book = codebook_of(type);
    struct grid_block block;
    read_grid_block(&block, rows, type);
    fetch_entries(block.entry_lanes, book.grid, SUPER_BLOCK / book.entry_columns * LANES);

    struct tile *tile = sink->tile;
    tile->steps[0] = low_halves(block.step) * book.unit;
    tile->negated_base = -(tile->steps[0] * (float)book.raise);
    UNROLL
    for (unsigned i = 0; i < SUPER_BLOCK / 16 / layout.group_words; i++)
        block.scales[i] = 2 * block.scales[i] + BYTES(1);
    set_scales(tile, block.scales, block.scales, layout);

    bool whole_signs = type == DTYPE_IQ1_S || type == DTYPE_IQ1_M; /* eight columns agree */
    prefetch(rows.ahead, layout.tile_bytes % 8, rows.quarters);
    for (size_t g = 0; g < 8; g++) {
        prefetch(rows.ahead, layout.tile_bytes / 8, rows.quarters);
        const words *entries = block.entries + g * (32 / book.entry_columns);
        words values[8];
        UNROLL
        for (unsigned j = 0; j < 8; j++) {
            words entry = entries[4 * j / book.entry_columns], nibbles = entry | entry << 12;
            words codes = book.entry_columns == 4 ? nibbles & BYTES(7) : nibbles >> j % 2 * 2 & BYTES(3);
            words signs = whole_signs ? splat_byte(block.signs[g], j / 2) : spread_bits(block.signs[g], j);
            values[j] = raised_levels(book.levels, book.raise, codes | (signs & BYTES(GRID_SIGN)));
        }
        sink_words(sink, values, 8 * g, 8, layout);
    }
}
