/* Keys and values as small integers. Mapping a group's peak to the last code is seldom the best use of so few
 * codes, so several scales near that one are tried, a lane for each. */
#pragma once

#include "backend/cpu/simd/vector.h"

enum { SCALE_TRIALS = 16 };

/* Codes run from -limit to limit - 1. */
INLINE floats nearest_code(floats x, float limit)
{
    return smaller(larger(x, splat(-limit)), splat(limit - 1)) + ROUNDER - ROUNDER;
}

/* The scale has the sign that puts `peak` on the negative side, which has one more code. */
static float best_scale(const float *group, float peak, float limit)
{
    static const float overshoots[SCALE_TRIALS] = {-1.6F, -1.4F, -1.2F, -1.0F, -0.8F, -0.6F, -0.4F, -0.2F,
                                                   0,     0.2F,  0.4F,  0.6F,  0.8F,  1.0F,  1.3F,  1.6F};
    float scales[SCALE_TRIALS], merits[SCALE_TRIALS];
    for (unsigned trial = 0; trial < SCALE_TRIALS; trial += LANES) {
        floats inverse = (load(overshoots + trial) + limit) / -peak, products = {0}, squares = {0};
        for (unsigned i = 0; i < KV_GROUP; i++) {
            floats code = nearest_code(group[i] * inverse, limit);
            products = multiply_add(code, splat(group[i]), products);
            squares = multiply_add(code, code, squares);
        }
        /* The least-squares scale for these codes, and how much of the group's energy it explains. */
        store(scales + trial, products / squares);
        store(merits + trial, products / squares * products);
    }
    unsigned best = 0;
    for (unsigned trial = 1; trial < SCALE_TRIALS; trial++)
        best = merits[trial] > merits[best] ? trial : best;
    return scales[best];
}

static uint16_t encode_group(int8_t *codes, const float *in, float limit)
{
    float group[KV_GROUP];
    floats highs = {0}, lows = {0};
    for (unsigned i = 0; i < KV_GROUP; i += LANES) {
        floats x = smaller(larger(load(in + i), splat(-65504)), splat(65504));
        highs = larger(x, highs);
        lows = larger(-x, lows);
        store(group + i, x);
    }
    float high = largest_lane(highs), low = largest_lane(lows);
    uint16_t halves[LANES];
    store_halves(halves,
                 splat(MAX(high, low) > 1e-9F ? best_scale(group, high > low ? high : -low, limit) : 0));

    float scale = load_halves(halves)[0], inverse = scale != 0 ? 1 / scale : 0;
    for (unsigned i = 0; i < KV_GROUP; i += LANES)
        store_bytes(codes + i,
                    __builtin_convertvector(nearest_code(load(group + i) * inverse, limit), integers));
    return halves[0];
}

static void to_codes(int8_t *codes, uint16_t *scales, const float *in, uint32_t width, unsigned bits)
{
    for (uint32_t i = 0; i < width; i += KV_GROUP)
        scales[i / KV_GROUP] = encode_group(codes + i, in + i, (float)(1U << (bits - 1)));
}
