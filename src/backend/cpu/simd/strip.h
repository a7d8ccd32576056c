/* The scales of bare codes, as floats with a weight row to a lane. They are read STRIP groups at a time. */
#pragma once

#include "backend/cpu/simd/source.h"
#include "backend/cpu/simd/tile.h"

enum { STRIP = 16, STRIP_BYTES = STRIP * sizeof(float) };

struct strip {
    floats steps[STRIP], biases[STRIP];
    const struct weights *weights;
    size_t stride, bytes;    /* of a row of scales, and of all */
    unsigned shift;          /* from a column to its group */
    uint32_t row, lane_rows; /* of the first lane, and from each to the next */
    uint32_t column;         /* the first of the tile that is being unpacked */
};

static void strip_init(struct strip *strip, const struct weights *weights, uint32_t lane_rows)
{
    strip->weights = weights;
    strip->stride = grouping_stride(weights->scales.grouping, weights->columns);
    strip->bytes = weights_plane_bytes(*weights, PLANE_SCALES);
    strip->shift = (unsigned)__builtin_ctz(weights->scales.grouping.columns);
    strip->lane_rows = lane_rows;
}

/* An exponent gives half its power, as in the reference. Only the smallest is not a float's own. */
INLINE void widen_exponents(floats *out, const words *exponents)
{
    UNROLL
    for (unsigned g = 0; g < STRIP; g++) {
        words placed = g % 4 == 3 ? exponents[g / 4] >> 1 : exponents[g / 4] << (23 - g % 4 * 8);
        out[g] = larger((floats)(placed & 0x7f800000) * 0.5F, splat(0x1p-128F));
    }
}

INLINE void widen_scales(floats *out, struct source rows, enum scale_type type)
{
    words w[STRIP];
    if (type == SCALE_F32) {
        load_words(w, rows, 0, STRIP);
        memcpy(out, w, sizeof w);
    } else if (type == SCALE_E8M0) {
        load_words(w, rows, 0, STRIP / 4);
        widen_exponents(out, w);
    } else {
        load_words(w, rows, 0, STRIP / 2);
        if (type == SCALE_F16)
            widen_pairs(out, w, STRIP / 2, DTYPE_F16);
        else
            widen_pairs(out, w, STRIP / 2, DTYPE_BF16);
    }
}

/* For lanes that share rows of scales, and for the last rows, where whole words would pass the end. */
static void copy_scales(uint8_t (*out)[STRIP_BYTES], const struct strip *strip, const uint8_t *plane,
                        size_t offset)
{
    for (unsigned lane = 0; lane < LANES; lane++) {
        uint64_t row = grouping_row(strip->weights->scales.grouping, strip->row + lane * strip->lane_rows);
        size_t at = row * strip->stride + offset;
        if (at + STRIP_BYTES <= strip->bytes) {
            memcpy(out[lane], plane + at, STRIP_BYTES);
        } else {
            memset(out[lane], 0, STRIP_BYTES);
            memcpy(out[lane], plane + at, strip->bytes - at);
        }
    }
}

/* Groups past the end of a row come from the next one, and are never used. */
__attribute__((noinline)) static void strip_read(struct strip *strip)
{
    const struct scales *scales = &strip->weights->scales;
    size_t size = scale_size(scales->grouping.type), offset = (strip->column >> strip->shift) * size;
    size_t start = strip->row * strip->stride, lane_stride = strip->lane_rows * strip->stride;
    bool in_place = scales->grouping.rows == 1 &&
                    start + (LANES - 1) * lane_stride + offset + STRIP * size <= strip->bytes;
    for (unsigned biases = 0; biases <= dtype_is_affine(strip->weights->type); biases++) {
        const uint8_t *plane = cpu_memory(biases ? scales->biases : scales->steps);
        uint8_t copy[LANES][STRIP_BYTES];
        struct source rows = {*copy, .stride = STRIP_BYTES};
        if (in_place)
            rows = (struct source){plane + start + offset, .stride = lane_stride};
        else
            copy_scales(copy, strip, plane, offset);
        widen_scales(biases ? strip->biases : strip->steps, rows, scales->grouping.type);
        /* As much again of the next band, in address order. */
        for (size_t line = 0; scales->grouping.rows == 1 && line < STRIP * size * LANES; line += 64)
            __builtin_prefetch(plane + start + (TILES * strip->stride + offset) * LANES + line, 0, 2);
    }
}

/* A row's tiles come in order, and none is wider than a strip. */
INLINE void strip_seek(struct strip *strip, uint32_t column)
{
    strip->column = column;
    if (!(column & (((uint32_t)STRIP << strip->shift) - 1)))
        strip_read(strip);
}

/* Where the strip has the group of one of the tile's columns. */
INLINE unsigned strip_slot(const struct strip *strip, uint32_t column)
{
    return ((strip->column + column) >> strip->shift) % STRIP;
}
