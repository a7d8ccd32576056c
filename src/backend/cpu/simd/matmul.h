/* Products of any weight type and any number of inputs: unpack two tiles, run every input past them, move on.
 *
 * The kernel set defines INPUTS_AT_ONCE: how many inputs' sums for two tiles fit in its registers; and
 * FEW_INPUTS: how many are better multiplied while unpacking. */
#pragma once

#include "backend/cpu/simd/unpack.h"

/* Some inputs against the tiles that hold `columns` columns from `column` on. */
struct step {
    const struct tile *tiles;
    const void *const *inputs;
    floats (*sums)[TILES];
    uint32_t column, columns;
    const uint8_t *ahead;
};

// NOLINTBEGIN(bugprone-macro-parentheses): this declares its argument
#define EACH_TILE(t)                                                                                         \
    UNROLL                                                                                                   \
    for (unsigned t = 0; (t) < TILES; (t)++)
// NOLINTEND(bugprone-macro-parentheses)

INLINE const struct q8_block *chunk_of(struct step step, unsigned input)
{
    return (const struct q8_block *)step.inputs[input] + step.column / SUPER_BLOCK;
}

INLINE void dot_words(words (*partial)[TILES], struct step step, size_t first, struct layout layout,
                      unsigned count)
{
    EACH_INPUT(i)
        EACH_TILE(t)
            partial[i][t] = partial_start(chunk_of(step, i), first, layout);
    UNROLL
    for (unsigned j = 0; j < partial_words(layout); j++)
        EACH_INPUT(i) {
            words inputs = splat_word(chunk_of(step, i)->values + 4 * (first + j));
            EACH_TILE(t)
                partial[i][t] = dot_step(partial[i][t], step.tiles[t].values[first + j], inputs, layout.bits);
        }
}

INLINE void multiply_super(struct step step, struct layout layout, unsigned count)
{
    words dots[INPUTS_AT_ONCE][TILES], partial[INPUTS_AT_ONCE][TILES];
    EACH_INPUT(i)
        EACH_TILE(t)
            dots[i][t] = (words){0};
    for (size_t word = 0; word < SUPER_BLOCK / 4; word += partial_words(layout)) {
        if (word % 8 == 0)
            prefetch(&step.ahead, divide_up(layout.tile_bytes, 8), TILES);
        dot_words(partial, step, word, layout, count);
        EACH_INPUT(i)
            EACH_TILE(t)
                dots[i][t] +=
                    dot_scaled(partial[i][t], step.tiles[t].scales[word / layout.group_words], layout.bits);
    }
    EACH_INPUT(i)
        EACH_TILE(t)
            step.sums[i][t] =
                add_super_block(step.sums[i][t], dots[i][t], &step.tiles[t], chunk_of(step, i), layout);
}

INLINE void multiply_small(struct step step, struct layout layout, unsigned count)
{
    for (size_t b = 0; b < step.columns / 32; b++) {
        words dots[INPUTS_AT_ONCE][TILES], partial[INPUTS_AT_ONCE][TILES];
        prefetch(&step.ahead, layout.tile_bytes / 8, TILES);
        EACH_INPUT(i)
            EACH_TILE(t)
                dots[i][t] = (words){0};
        UNROLL
        for (unsigned word = 0; word < 8; word += partial_words(layout)) {
            dot_words(partial, step, 8 * b + word, layout, count);
            EACH_INPUT(i)
                EACH_TILE(t)
                    dots[i][t] += dot_value(partial[i][t], layout.bits);
        }
        EACH_INPUT(i)
            EACH_TILE(t)
                step.sums[i][t] = add_small_block(step.sums[i][t], dots[i][t], &step.tiles[t],
                                                  chunk_of(step, i), b, layout);
    }
}

INLINE void multiply_floats(struct step step, struct layout layout, unsigned count)
{
    prefetch(&step.ahead, layout.tile_bytes, TILES);
    floats sums[INPUTS_AT_ONCE][TILES];
    EACH_INPUT(i)
        EACH_TILE(t)
            sums[i][t] = step.sums[i][t];
    for (size_t c = 0; c < step.columns; c++)
        EACH_INPUT(i) {
            floats input = splat(((const float *)step.inputs[i] + step.column)[c]);
            EACH_TILE(t)
                sums[i][t] = multiply_add(step.tiles[t].columns[c], input, sums[i][t]);
        }
    EACH_INPUT(i)
        EACH_TILE(t)
            step.sums[i][t] = sums[i][t];
}

/* Takes the next `count` inputs. */
INLINE void multiply_inputs(struct step *step, struct layout layout, unsigned count)
{
    if (layout.form == FORM_SUPER)
        multiply_super(*step, layout, count);
    else if (layout.form == FORM_SMALL)
        multiply_small(*step, layout, count);
    else
        multiply_floats(*step, layout, count);
    step->inputs += count;
    step->sums += count;
}

INLINE void multiply_tiles(struct step step, struct layout layout, uint32_t count)
{
    for (; count >= INPUTS_AT_ONCE; count -= INPUTS_AT_ONCE)
        multiply_inputs(&step, layout, INPUTS_AT_ONCE);
    if (INPUTS_AT_ONCE > 4 && count & 4)
        multiply_inputs(&step, layout, 4);
    if (INPUTS_AT_ONCE > 2 && count & 2)
        multiply_inputs(&step, layout, 2);
    if (count & 1)
        multiply_inputs(&step, layout, 1);
}

/* The weight rows that go through the columns together. */
struct band {
    uint32_t rows[TILES]; /* the first of each tile */
    uint32_t tile_rows;   /* LANES, or one that all the lanes repeat */
    size_t stride;
    const uint8_t *next;
    struct strip *strips;  /* one for each tile */
    floats (*sums)[TILES]; /* the results, for each input */
};

INLINE void multiply_band_by_many(const struct matmul_part *part, enum dtype type, const struct band *band,
                                  void (*loops)(const struct step *, uint32_t))
{
    struct layout layout = layout_of(type);
    struct tile tiles[TILES];
    floats(*sums)[TILES] = band->sums;
    for (uint32_t i = 0; i < part->input_count; i++)
        EACH_TILE(t)
            sums[i][t] = (floats){0};

    const uint8_t *weights = cpu_memory(part->weights.data), *ahead = band->next;
    size_t lane_stride = band->tile_rows == 1 ? 0 : band->stride;
    for (uint32_t column = 0; column < part->weights.columns; column += layout.tile_columns) {
        uint32_t columns = MIN(part->weights.columns - column, layout.tile_columns);
        /* The last quarter of the prefetching is done while multiplying. */
        for (unsigned t = 0; t < TILES; t++)
            unpack(&(struct sink){.tile = &tiles[t]},
                   (struct source){weights + band->rows[t] * band->stride, lane_stride, &ahead, 3,
                                   band->strips + t},
                   type, column, columns);
        loops(&(struct step){tiles, part->inputs, sums, column, columns, ahead}, part->input_count);
        weights += layout.tile_bytes;
        ahead += (size_t)layout.tile_bytes * columns / layout.tile_columns * LANES * TILES / 4;
    }
}

INLINE void multiply_band_by_few(const struct matmul_part *part, enum dtype type, const struct band *band,
                                 unsigned count)
{
    struct layout layout = layout_of(type);
    const uint8_t *ahead = band->next;
    for (unsigned t = 0; t < TILES; t++) {
        struct tile tile;
        struct sink sink = {&tile, .count = count};
        EACH_INPUT(i)
            sink.inputs[i] = part->inputs[i];
        struct source rows = {cpu_memory(part->weights.data) + band->rows[t] * band->stride,
                              band->tile_rows == 1 ? 0 : band->stride, &ahead, 4, band->strips + t};
        for (uint32_t column = 0; column < part->weights.columns; column += SUPER_BLOCK) {
            EACH_INPUT(i)
                sink.dots[i] = (words){0};
            unpack(&sink, rows, type, column, MIN(part->weights.columns - column, SUPER_BLOCK));
            EACH_INPUT(i) {
                if (layout.form == FORM_SUPER)
                    sink.sums[i] = add_super_block(sink.sums[i], sink.dots[i], &tile, sink.inputs[i], layout);
                sink.inputs[i]++;
            }
            rows.bytes += layout.tile_bytes;
        }
        EACH_INPUT(i)
            band->sums[i][t] = sink.sums[i];
    }
}

/* Each count is another copy of the unpacker, so only the types of GGUF's and MLX's usual models go past one.
 * Floats always take two tiles at once: the sum of one is a single chain, and would wait on every step. */
INLINE unsigned few_inputs(enum dtype type)
{
    return type == DTYPE_Q4_K || type == DTYPE_Q6_K || type == DTYPE_AFFINE_4
               ? FEW_INPUTS
               : layout_of(type).form != FORM_FLOAT;
}

INLINE void multiply_band(const struct matmul_part *part, enum dtype type, const struct band *band,
                          void (*loops)(const struct step *, uint32_t))
{
    unsigned few = few_inputs(type), count = part->input_count;
    if (few >= 1 && count == 1)
        multiply_band_by_few(part, type, band, 1);
    else if (few >= 2 && count == 2)
        multiply_band_by_few(part, type, band, 2);
    else if (few >= 3 && count == 3)
        multiply_band_by_few(part, type, band, 3);
    else if (few >= 4 && count == 4)
        multiply_band_by_few(part, type, band, 4);
    else
        multiply_band_by_many(part, type, band, loops);
}

/* Only those that some type names are compiled. */
#define LOOPS_OF(type, owner)                                                                                \
    __attribute__((unused)) static void loops_of_##type(const struct step *step, uint32_t count)             \
    {                                                                                                        \
        multiply_tiles(*step, layout_of(DTYPE_##type), count);                                               \
    }
EACH_TYPE(LOOPS_OF)

#define MULTIPLY_AS(type, owner)                                                                             \
    static void multiply_##type(const struct matmul_part *part, const struct band *band)                     \
    {                                                                                                        \
        multiply_band(part, DTYPE_##type, band, loops_of_##owner);                                           \
    }
#define TABLE_ENTRY(type, owner) [DTYPE_##type] = multiply_##type,
EACH_TYPE(MULTIPLY_AS)

static void put_sums(const struct matmul_part *part, const struct band *band)
{
    for (uint32_t i = 0; i < part->input_count; i++)
        EACH_TILE(t) {
            if (band->tile_rows == LANES && !part->odd_output) {
                store(matmul_output(part, i, band->rows[t]), band->sums[i][t]);
                continue;
            }
            for (uint32_t lane = 0; lane < band->tile_rows; lane++)
                *matmul_output(part, i, band->rows[t] + lane) = band->sums[i][t][lane];
        }
}

static void multiply(const struct matmul_part *part)
{
    static void (*const by_type[DTYPE_LIMIT])(const struct matmul_part *,
                                              const struct band *) = {EACH_TYPE(TABLE_ENTRY)};
    const struct weights *weights = &part->weights;
    /* No real model has such rows, and the reference gives the same bits. */
    if (weights->columns % column_step(weights->type)) {
        reference_matmul(part);
        return;
    }
    struct strip strips[TILES];
    floats sums[MATMUL_INPUT_LIMIT][TILES];
    struct band band = {.tile_rows = weights->rows < LANES ? 1 : LANES,
                        .stride = dtype_bytes(weights->type, weights->columns),
                        .strips = strips,
                        .sums = sums};
    for (unsigned t = 0; t < TILES && dtype_is_bare(weights->type); t++)
        strip_init(&strips[t], weights, band.tile_rows == LANES);
    for (uint32_t row = 0; row < weights->rows;) {
        /* A tile that would pass the last row backs up, and does some rows again. */
        for (unsigned t = 0; t < TILES; t++, row += band.tile_rows)
            strips[t].row = band.rows[t] = MIN(row, weights->rows - band.tile_rows);
        band.next = row < weights->rows ? cpu_memory(weights->data) + row * band.stride : part->upcoming;
        by_type[weights->type](part, &band);
        put_sums(part, &band);
    }
}
