/* A tile is some columns of LANES weight rows, unpacked so that lane i holds row i. This is its arithmetic
 * with one input. Each lane does exactly what reference/product.c does for its weight row. */
#pragma once

#include "kernels/lanes/vector.h"

/* More primitives for the kernel set to define. */

/* A small signed integer in the form that dot_scaled takes. */
INLINE words dot_factor(words scale);
/* A partial dot product starts at zero and takes up to dot_run(bits) steps of four columns. */
INLINE unsigned dot_run(unsigned bits);
INLINE words dot_step(words partial, words weights, words inputs, unsigned bits);
/* Its value as 32 bits, or that times a dot_factor. */
INLINE words dot_value(words partial, unsigned bits);
INLINE words dot_scaled(words partial, words factor);
/* Adds the products of two signed 16-bit pairs. */
INLINE words add_pair_products(words sum, words a, words b);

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

INLINE words splat_word(const void *from)
{
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (words){0};
}

/* Adds a super-block to `sum`. `dots` are its groups' dot products, scaled and added. */
INLINE floats add_super_block(floats sum, words dots, const struct tile *tile, const struct chunk *input,
                              struct layout layout)
{
    const int16_t *sums = layout.group_words == 8 ? input->super.sums_of_32 : input->super.sums_of_16;
    words offset = {0};
    UNROLL
    for (unsigned pair = 0; pair < CHUNK / 8 / layout.group_words; pair++)
        offset = add_pair_products(offset, tile->mins[pair], splat_word(sums + 2 * pair));
    floats block = multiply_add(to_floats(dots), tile->steps[0], to_floats(offset) * tile->negated_base);
    return multiply_add(block, splat(input->super.scale), sum);
}

INLINE floats add_small_block(floats sum, words dots, floats step, const struct chunk *input, size_t block,
                              struct layout layout)
{
    words raised = splat_word(input->small.sums + block) * layout.raise;
    return multiply_add(to_floats(dots - raised), step * input->small.scales[block], sum);
}

/* Where an unpacker's values go. Several inputs share them through the tile. A lone input takes them while
 * they are still in registers, and then the tile holds only scales. */
struct sink {
    struct tile *tile;
    bool lone; /* a constant, which `input` is not, so that each loop is compiled for one case */
    const struct chunk *input;
    words dots;
    floats sum;
};

/* Takes `count` of the tile's words from `first` on: whole groups, whose scales the tile already has. */
INLINE void sink_words(struct sink *sink, const words *values, size_t first, size_t count,
                       struct layout layout)
{
    if (!sink->lone) {
        UNROLL
        for (size_t j = 0; j < count; j++)
            sink->tile->values[first + j] = values[j];
        return;
    }
    const int8_t *inputs = sink->input->values + 4 * first;
    unsigned run = MIN(dot_run(layout.bits), layout.group_words);
    words dots = {0};
    UNROLL
    for (size_t word = 0; word < count; word += run) {
        words partial = {0};
        UNROLL
        for (size_t j = word; j < word + run; j++)
            partial = dot_step(partial, values[j], splat_word(inputs + 4 * j), layout.bits);
        dots += layout.form == FORM_SMALL
                    ? dot_value(partial, layout.bits)
                    : dot_scaled(partial,
                                 sink->tile->scales[first / layout.group_words + word / layout.group_words]);
    }
    if (layout.form == FORM_SMALL)
        sink->sum =
            add_small_block(sink->sum, dots, sink->tile->steps[first / 8], sink->input, first / 8, layout);
    else
        sink->dots += dots;
}
