/* The SIMD matmul, for any weight type and any number of inputs. A band of TILES * LANES weight rows goes
 * along the columns. At each step it unpacks TILES tiles and runs every input past them. A matvec skips the
 * store to the tile, and multiplies as it unpacks.
 *
 * The kernel set defines INPUTS_AT_ONCE, how many inputs' sums fit in its registers, and MATVEC_INPUTS, how
 * many inputs are faster as a matvec. */
#pragma once

#include "backend/cpu/simd/unpack.h"

/* Inputs to multiply by the tiles that hold `columns` columns from `column` on. `sums` is [inputs, TILES]. */
struct tile_args {
    const struct weight_tile *tiles;
    const void *const *inputs;
    floats (*sums)[TILES];
    uint32_t column, columns;
    const uint8_t *ahead;
};

INLINE const struct q8_block *q8_of(struct tile_args args, unsigned input)
{
    return (const struct q8_block *)args.inputs[input] + args.column / SUPER_BLOCK;
}

INLINE void dot_words(words (*partial)[TILES], struct tile_args args, size_t first, struct tile_layout layout,
                      unsigned count)
{
    EACH_INPUT(i)
        EACH_TILE(t)
            partial[i][t] = partial_start(q8_of(args, i), first, layout);
    UNROLL
    for (unsigned j = 0; j < partial_words(layout); j++)
        EACH_INPUT(i) {
            words inputs = splat_word(q8_of(args, i)->values + 4 * (first + j));
            EACH_TILE(t)
                partial[i][t] = dot_step(partial[i][t], args.tiles[t].values[first + j], inputs, layout.bits);
        }
}

INLINE void matmul_super_block(struct tile_args args, struct tile_layout layout, unsigned count)
{
    words dots[INPUTS_AT_ONCE][TILES], partial[INPUTS_AT_ONCE][TILES];
    EACH_INPUT(i)
        EACH_TILE(t)
            dots[i][t] = (words){0};
    for (size_t word = 0; word < SUPER_BLOCK / 4; word += partial_words(layout)) {
        if (word % 8 == 0)
            prefetch(&args.ahead, divide_up(layout.tile_bytes, 8), TILES);
        dot_words(partial, args, word, layout, count);
        EACH_INPUT(i)
            EACH_TILE(t)
                dots[i][t] +=
                    dot_scaled(partial[i][t], args.tiles[t].scales[word / layout.group_words], layout.bits);
    }
    EACH_INPUT(i)
        EACH_TILE(t)
            args.sums[i][t] =
                add_super_block(args.sums[i][t], dots[i][t], &args.tiles[t], q8_of(args, i), layout);
}

INLINE void matmul_small_blocks(struct tile_args args, struct tile_layout layout, unsigned count)
{
    for (size_t b = 0; b < args.columns / 32; b++) {
        words dots[INPUTS_AT_ONCE][TILES], partial[INPUTS_AT_ONCE][TILES];
        prefetch(&args.ahead, layout.tile_bytes / 8, TILES);
        EACH_INPUT(i)
            EACH_TILE(t)
                dots[i][t] = (words){0};
        UNROLL
        for (unsigned word = 0; word < 8; word += partial_words(layout)) {
            dot_words(partial, args, 8 * b + word, layout, count);
            EACH_INPUT(i)
                EACH_TILE(t)
                    dots[i][t] += dot_value(partial[i][t], layout.bits);
        }
        EACH_INPUT(i)
            EACH_TILE(t)
                args.sums[i][t] =
                    add_small_block(args.sums[i][t], dots[i][t], &args.tiles[t], q8_of(args, i), b, layout);
    }
}

/* Keeps GCC from holding the sums in registers from block to block, which leaves too few for the work. */
INLINE void flush_sums(void)
{
    __asm__ volatile("" ::: "memory");
}

INLINE void matmul_split_blocks(struct tile_args args, struct tile_layout layout, unsigned count)
{
    for (size_t b = 0; b < args.columns / 32; b++) {
        words partial[INPUTS_AT_ONCE][TILES];
        floats blocks[INPUTS_AT_ONCE][TILES];
        prefetch(&args.ahead, layout.tile_bytes / 8, TILES);
        UNROLL
        for (size_t half = 0; half < 2; half++) {
            dot_words(partial, args, 8 * b + 4 * half, layout, count);
            EACH_INPUT(i)
                EACH_TILE(t)
                    blocks[i][t] = add_half_block(half ? blocks[i][t] : (floats){0}, partial[i][t],
                                                  &args.tiles[t], q8_of(args, i), 2 * b + half, layout);
        }
        EACH_INPUT(i)
            EACH_TILE(t)
                args.sums[i][t] =
                    vec_fma(blocks[i][t], splat(q8_of(args, i)->small.scales[b]), args.sums[i][t]);
        flush_sums();
    }
}

INLINE void matmul_floats(struct tile_args args, struct tile_layout layout, unsigned count)
{
    const bool in_blocks = layout.group_words; /* as FP8 is */
    size_t length = in_blocks ? FP8_BLOCK : args.columns;
    prefetch(&args.ahead, layout.tile_bytes, TILES);
    for (size_t first = 0; first < args.columns; first += length) {
        floats dots[INPUTS_AT_ONCE][TILES];
        EACH_INPUT(i)
            EACH_TILE(t)
                dots[i][t] = in_blocks ? (floats){0} : args.sums[i][t];
        for (size_t c = first; c < first + length; c++)
            EACH_INPUT(i) {
                floats input = splat(((const float *)args.inputs[i] + args.column)[c]);
                EACH_TILE(t)
                    dots[i][t] = vec_fma(args.tiles[t].columns[c], input, dots[i][t]);
            }
        EACH_INPUT(i)
            EACH_TILE(t)
                args.sums[i][t] =
                    in_blocks ? vec_fma(dots[i][t], args.tiles[t].d[first / FP8_BLOCK], args.sums[i][t])
                              : dots[i][t];
        flush_sums();
    }
}

/* Takes the next `count` inputs. */
INLINE void matmul_inputs(struct tile_args *args, struct tile_layout layout, unsigned count)
{
    if (layout.format == INPUT_Q8_K)
        matmul_super_block(*args, layout, count);
    else if (has_split_blocks(layout))
        matmul_split_blocks(*args, layout, count);
    else if (layout.format == INPUT_Q8)
        matmul_small_blocks(*args, layout, count);
    else
        matmul_floats(*args, layout, count);
    args->inputs += count;
    args->sums += count;
}

INLINE void matmul_tiles(struct tile_args args, struct tile_layout layout, uint32_t count)
{
    for (; count >= INPUTS_AT_ONCE; count -= INPUTS_AT_ONCE)
        matmul_inputs(&args, layout, INPUTS_AT_ONCE);
    if (INPUTS_AT_ONCE > 4 && count & 4)
        matmul_inputs(&args, layout, 4);
    if (INPUTS_AT_ONCE > 2 && count & 2)
        matmul_inputs(&args, layout, 2);
    if (count & 1)
        matmul_inputs(&args, layout, 1);
}

/* The weight rows that go along the columns together. */
struct row_band {
    uint32_t rows[TILES]; /* the first of each tile */
    uint32_t tile_rows;   /* LANES, or 1 if all the lanes repeat one row */
    size_t stride;
    const uint8_t *next;
    struct scale_strip *strips; /* one for each tile */
    floats (*sums)[TILES];      /* the results, [inputs, TILES] */
};

INLINE void matmul_band(const struct matmul_part *part, enum dtype type, const struct row_band *band,
                        void (*loops)(const struct tile_args *, uint32_t))
{
    struct tile_layout layout = layout_of(type);
    struct weight_tile tiles[TILES];
    floats(*sums)[TILES] = band->sums;
    for (uint32_t i = 0; i < part->input_count; i++)
        EACH_TILE(t)
            sums[i][t] = (floats){0};

    const uint8_t *weights = cpu_memory(part->weights.data), *ahead = band->next;
    size_t lane_stride = band->tile_rows == 1 ? 0 : band->stride;
    for (uint32_t column = 0; column < part->weights.columns; column += layout.tile_columns) {
        uint32_t columns = MIN(part->weights.columns - column, layout.tile_columns);
        /* The last quarter of the prefetching is done while multiplying. */
        for (unsigned t = 0; t < TILES; t++) {
            struct lane_rows rows = {weights + band->rows[t] * band->stride, lane_stride, &ahead,
                                     .quarters = 3, .strip = band->strips + t};
            unpack(&(struct tile_consumer){.tile = &tiles[t]}, rows, type, column, columns);
        }
        struct tile_args args = {tiles,         part->inputs, sums, .column = column, .columns = columns,
                                 .ahead = ahead};
        loops(&args, part->input_count);
        weights += layout.tile_bytes;
        ahead += (size_t)layout.tile_bytes * columns / layout.tile_columns * LANES * TILES / 4;
    }
}

/* In a matvec, the unpacker does the prefetching. */
INLINE struct lane_rows matvec_rows(const struct matmul_part *part, const struct row_band *band, unsigned t,
                                    const uint8_t **ahead)
{
    return (struct lane_rows){cpu_memory(part->weights.data) + band->rows[t] * band->stride,
                              band->tile_rows == 1 ? 0 : band->stride, ahead, .quarters = 4,
                              .strip = band->strips + t};
}

INLINE void matvec_band_of_halves(const struct matmul_part *part, enum dtype type,
                                  const struct row_band *band)
{
    const uint8_t *ahead = band->next;
    struct half_matvec matvec = {0};
    EACH_TILE(t) {
        matvec.rows[t] = matvec_rows(part, band, t, &ahead);
        matvec.rows[t].quarters = 2; /* the other half is prefetched among the FMAs */
    }
    matvec_halves(&matvec, part->inputs[0], part->weights.columns, type);
    EACH_TILE(t)
        band->sums[0][t] = matvec.sums[t];
}

INLINE void matvec_band(const struct matmul_part *part, enum dtype type, const struct row_band *band,
                        unsigned count)
{
    struct tile_layout layout = layout_of(type);
    const uint8_t *ahead = band->next;
    for (unsigned t = 0; t < TILES; t++) {
        struct weight_tile tile;
        struct tile_consumer out = {&tile, .count = count};
        EACH_INPUT(i)
            out.inputs[i] = part->inputs[i];
        struct lane_rows rows = matvec_rows(part, band, t, &ahead);
        for (uint32_t column = 0; column < part->weights.columns; column += SUPER_BLOCK) {
            EACH_INPUT(i)
                out.dots[i] = (words){0};
            unpack(&out, rows, type, column, MIN(part->weights.columns - column, SUPER_BLOCK));
            EACH_INPUT(i) {
                if (layout.format == INPUT_Q8_K)
                    out.sums[i] = add_super_block(out.sums[i], out.dots[i], &tile, out.inputs[i], layout);
                out.inputs[i]++;
            }
            rows.bytes += layout.tile_bytes;
        }
        EACH_INPUT(i)
            band->sums[i][t] = out.sums[i];
    }
}

/* The most inputs that go as a matvec. Each count is another copy of the unpacker, so only the commonest
 * types go past one. Float types never do, since matvec_band takes one tile at a time. */
INLINE unsigned matvec_inputs(enum dtype type)
{
    if (type == DTYPE_Q4_K || type == DTYPE_Q6_K || type == DTYPE_AFFINE_4)
        return MATVEC_INPUTS;
    return layout_of(type).format == INPUT_F32 ? 0 : 1;
}

INLINE void run_band(const struct matmul_part *part, enum dtype type, const struct row_band *band,
                     void (*loops)(const struct tile_args *, uint32_t))
{
    unsigned limit = matvec_inputs(type), count = part->input_count;
    if (goes_by_halves(type) && count == 1)
        matvec_band_of_halves(part, type, band);
    else if (limit >= 1 && count == 1)
        matvec_band(part, type, band, 1);
    else if (limit >= 2 && count == 2)
        matvec_band(part, type, band, 2);
    else if (limit >= 3 && count == 3)
        matvec_band(part, type, band, 3);
    else if (limit >= 4 && count == 4)
        matvec_band(part, type, band, 4);
    else
        matmul_band(part, type, band, loops);
}

/* The compiler drops the loops that no type in EACH_TYPE uses. */
#define LOOPS_OF(type, shared)                                                                               \
    __attribute__((unused)) static void loops_of_##type(const struct tile_args *args, uint32_t count)        \
    {                                                                                                        \
        matmul_tiles(*args, layout_of(DTYPE_##type), count);                                                 \
    }
EACH_TYPE(LOOPS_OF)

#define BAND_OF(type, shared)                                                                                \
    static void run_band_##type(const struct matmul_part *part, const struct row_band *band)                 \
    {                                                                                                        \
        run_band(part, DTYPE_##type, band, loops_of_##shared);                                               \
    }
#define TABLE_ENTRY(type, shared) [DTYPE_##type] = run_band_##type,
EACH_TYPE(BAND_OF)

static void store_sums(const struct matmul_part *part, const struct row_band *band)
{
    for (uint32_t i = 0; i < part->input_count; i++)
        EACH_TILE(t) {
            if (band->tile_rows == LANES) {
                store(matmul_output(part, i, band->rows[t]), band->sums[i][t]);
                continue;
            }
            for (uint32_t lane = 0; lane < band->tile_rows; lane++)
                *matmul_output(part, i, band->rows[t] + lane) = band->sums[i][t][lane];
        }
}

static void matmul_bands(const struct matmul_part *part)
{
    static void (*const by_type[DTYPE_LIMIT])(const struct matmul_part *,
                                              const struct row_band *) = {EACH_TYPE(TABLE_ENTRY)};
    const struct weights *weights = &part->weights;
    /* No real model has such rows, and the reference gives the same bits. */
    if (weights->columns % column_multiple(weights->type)) {
        reference_matmul(part);
        return;
    }
    struct scale_strip strips[TILES];
    floats sums[MATMUL_INPUT_LIMIT][TILES];
    struct row_band band = {.tile_rows = weights->rows < LANES ? 1 : LANES,
                            .stride = dtype_bytes(weights->type, weights->columns),
                            .strips = strips,
                            .sums = sums};
    for (unsigned t = 0; t < TILES && dtype_is_bare(weights->type); t++)
        strip_init(&strips[t], weights, band.tile_rows == LANES);
    for (uint32_t row = 0; row < weights->rows;) {
        /* A tile that would pass the last row backs up, and computes some rows twice. */
        for (unsigned t = 0; t < TILES; t++, row += band.tile_rows) {
            band.rows[t] = MIN(row, weights->rows - band.tile_rows);
            if (dtype_is_bare(weights->type))
                strip_set_row(&strips[t], band.rows[t]);
        }
        band.next = row < weights->rows ? cpu_memory(weights->data) + row * band.stride : part->next_weights;
        by_type[weights->type](part, &band);
        store_sums(part, &band);
    }
}

static void matmul(const struct matmul_part *part)
{
    /* F8_E4M3 is FP8 with a single scale of one. */
    static const float one = 1;
    struct matmul_part own = *part;
    if (own.weights.type == DTYPE_F8_E4M3) {
        own.weights.type = DTYPE_FP8;
        own.weights.scales =
            (struct scales){{SCALE_F32, GROUP_WHOLE, .columns = GROUP_WHOLE}, .steps = cpu_buffer(&one)};
    }
    matmul_bands(&own);
}
