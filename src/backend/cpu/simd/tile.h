/* A tile is some columns of LANES weight rows, unpacked so that lane i holds row i. This is its arithmetic
 * with an input. Each lane does exactly what reference/product.c does for its weight row. */
#pragma once

#include "backend/cpu/simd/layout.h"

/* More primitives for the kernel set to define. */

/* A small signed integer in the form that dot_scaled takes. */
INLINE words dot_factor(words scale, unsigned bits);
/* A partial dot product starts at zero and takes up to dot_run(bits) steps of four columns. */
INLINE unsigned dot_run(unsigned bits);
INLINE words dot_step(words partial, words weights, words inputs, unsigned bits);
/* Its value as 32 bits, or that times a dot_factor. */
INLINE words dot_value(words partial, unsigned bits);
INLINE words dot_scaled(words partial, words factor, unsigned bits);
/* Adds the products of two signed 16-bit pairs. */
INLINE words add_pair_products(words sum, words a, words b);

enum { TILES = 2 }; /* that go through the columns together */

struct tile {
    union {
        words values[SUPER_BLOCK / 4]; /* four columns to a lane */
        floats columns[FLOAT_TILE_COLUMNS];
    };
    floats steps[SUPER_BLOCK / 32]; /* one for each small block, or one in all */
    floats negated_base;
    union {
        floats small_mins[SUPER_BLOCK / 32];
        words scales[SUPER_BLOCK / 16];
    };
    words mins[SUPER_BLOCK / 32]; /* 16-bit pairs, in the order of sum_slot */
};

INLINE words splat_word(const void *from)
{
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (words){0};
}

/* Where a partial is two 16-bit sums, a whole group of raised 6-bit weights would overflow it. But one that
 * starts from the input's centres only wraps on the way, and ends in range with the raise taken off. */
INLINE bool is_centred(struct layout layout)
{
    return layout.raise == CENTRE && dot_run(layout.bits) < layout.group_words;
}

/* The words that one partial takes. */
INLINE unsigned partial_words(struct layout layout)
{
    return is_centred(layout) ? layout.group_words : MIN(dot_run(layout.bits), layout.group_words);
}

INLINE words partial_start(const struct q8_block *input, size_t word, struct layout layout)
{
    return is_centred(layout) ? splat_word(input->super.centres[word / 4]) : (words){0};
}

/* Adds a super-block to `sum`. `dots` are its groups' dot products, scaled and added. */
INLINE floats add_super_block(floats sum, words dots, const struct tile *tile, const struct q8_block *input,
                              struct layout layout)
{
    const int16_t *sums = layout.group_words == 8 ? input->super.sums_of_32 : input->super.sums_of_16;
    unsigned pairs = is_centred(layout) ? 0 : SUPER_BLOCK / 8 / layout.group_words;
    words offset = {0};
    UNROLL
    for (unsigned pair = 0; pair < pairs; pair++)
        offset = add_pair_products(offset, tile->mins[pair], splat_word(sums + 2 * pair));
    floats block = layout.mins
                       ? multiply_add(to_floats(dots), tile->steps[0], to_floats(offset) * tile->negated_base)
                       : to_floats(dots - offset * layout.raise) * tile->steps[0];
    return multiply_add(block, splat(input->super.scale), sum);
}

INLINE floats add_small_block(floats sum, words dots, const struct tile *tile, const struct q8_block *input,
                              size_t block, struct layout layout)
{
    words total = splat_word(input->small.sums + block);
    floats step = tile->steps[block], scale = splat(input->small.scales[block]);
    floats exact = to_floats(dots - total * layout.raise);
    if (layout.mins)
        return multiply_add(multiply_add(exact, step, to_floats(total) * tile->small_mins[block]), scale,
                            sum);
    return multiply_add(exact, step * scale, sum);
}

// NOLINTBEGIN(bugprone-macro-parentheses): this declares its argument
#define EACH_INPUT(i)                                                                                        \
    UNROLL                                                                                                   \
    for (unsigned i = 0; (i) < count; (i)++)
// NOLINTEND(bugprone-macro-parentheses)

enum { SINK_INPUT_LIMIT = 4 };

/* Where an unpacker's values go. Many inputs share them through the tile. A few take them while they are
 * still in registers, so that unpacking and multiplying overlap, and then the tile holds only scales. */
struct sink {
    struct tile *tile;
    unsigned count; /* of those few: a constant, so that each loop is compiled for one case */
    const struct q8_block *inputs[SINK_INPUT_LIMIT];
    words dots[SINK_INPUT_LIMIT];
    floats sums[SINK_INPUT_LIMIT];
};

/* Takes `length` of the tile's words from `first` on: whole groups, whose scales the tile already has. */
INLINE void sink_words(struct sink *sink, const words *values, size_t first, size_t length,
                       struct layout layout)
{
    const unsigned count = sink->count, run = partial_words(layout);
    struct tile *tile = sink->tile;
    if (!count) {
        UNROLL
        for (size_t j = 0; j < length; j++)
            tile->values[first + j] = values[j];
        return;
    }
    const words *scales = tile->scales + first / layout.group_words;
    words dots[SINK_INPUT_LIMIT] = {0}, partial[SINK_INPUT_LIMIT];
    UNROLL
    for (size_t word = 0; word < length; word += run) {
        EACH_INPUT(i)
            partial[i] = partial_start(sink->inputs[i], first + word, layout);
        UNROLL
        for (size_t j = word; j < word + run; j++)
            EACH_INPUT(i)
                partial[i] = dot_step(partial[i], values[j],
                                      splat_word(sink->inputs[i]->values + 4 * (first + j)), layout.bits);
        EACH_INPUT(i)
            dots[i] += layout.form == FORM_SMALL
                           ? dot_value(partial[i], layout.bits)
                           : dot_scaled(partial[i], scales[word / layout.group_words], layout.bits);
    }
    EACH_INPUT(i) {
        if (layout.form == FORM_SMALL)
            sink->sums[i] = add_small_block(sink->sums[i], dots[i], tile, sink->inputs[i], first / 8, layout);
        else
            sink->dots[i] += dots[i];
    }
}
