/* Loops along one row of floats. */
#pragma once

#include "backend/cpu/simd/vector.h"

static float sum_of_squares(const float *row, uint32_t width)
{
    floats sums[SUM_LANES / LANES] = {0};
    for (uint32_t i = 0; i < width; i += SUM_LANES) {
        UNROLL
        for (uint32_t v = 0; v < SUM_LANES / LANES; v++) {
            uint32_t at = MIN(i + v * LANES, width);
            floats x = load_some(row + at, width - at);
            sums[v] = multiply_add(x, x, sums[v]);
        }
    }
    float lanes[SUM_LANES];
    memcpy(lanes, sums, sizeof lanes);
    return join_lanes(lanes);
}

static void scale(float *out, const float *in, float factor, const float *gain, uint32_t width)
{
    for (uint32_t i = 0; i < width; i += LANES) {
        floats x = load_some(in + i, width - i) * factor;
        store_some(out + i, gain ? x * load_some(gain + i, width - i) : x, width - i);
    }
}

static void add(float *sum, const float *addend, float factor, uint32_t width)
{
    for (uint32_t i = 0; i < width; i += LANES) {
        uint32_t left = width - i;
        store_some(sum + i,
                   multiply_add(load_some(addend + i, left), splat(factor), load_some(sum + i, left)), left);
    }
}

static void softcap(float *row, float limit, uint32_t width)
{
    for (uint32_t i = 0; i < width; i += LANES) {
        floats x = load_some(row + i, width - i);
        /* The sigmoid would hide a NaN. */
        store_some(row + i, (2.0F * sigmoid(x * (2 / limit)) - 1.0F) * limit + 0.0F * x, width - i);
    }
}

INLINE floats gated(floats x, floats value, enum activation activation)
{
    if (activation == ACTIVATION_SILU)
        return x * sigmoid(x) * value;
    /* (1 + tanh u) / 2 is the sigmoid of 2u. */
    if (activation == ACTIVATION_GELU_TANH)
        return x * sigmoid(1.59576912F * multiply_add(0.044715F * x * x, x, x)) * value;
    if (activation == ACTIVATION_SIGMOID)
        return sigmoid(x) * value;
    if (activation == ACTIVATION_RELU)
        return larger(splat(0), x) * value;
    if (activation == ACTIVATION_NONE)
        return x * value;
    floats limit = splat(CLAMPED_LIMIT);
    x = smaller(limit, x);
    return x * sigmoid(CLAMPED_SLOPE * x) * (larger(-limit, smaller(limit, value)) + 1.0F);
}

static void glu(float *out, const float *gates, const float *value, uint32_t width,
                enum activation activation)
{
    for (uint32_t i = 0; i < width; i += LANES) {
        uint32_t left = width - i;
        store_some(out + i, gated(load_some(gates + i, left), load_some(value + i, left), activation), left);
    }
}

static void xielu(float *row, const float *factors, uint32_t width)
{
    for (uint32_t i = 0; i < width; i += LANES) {
        floats x = load_some(row + i, width - i);
        floats above = x * x * factors[XIELU_ABOVE];
        floats below =
            (exponential(smaller(x, splat(factors[XIELU_EDGE]))) - 1.0F - x) * factors[XIELU_BELOW];
        words positive = (words)(x > splat(0));
        floats curve = (floats)(((words)above & positive) | ((words)below & ~positive));
        store_some(row + i, curve + x * factors[XIELU_SLOPE], width - i);
    }
}

static void rope(float *x, float *y, const float *cosines, const float *sines, uint32_t width)
{
    for (uint32_t i = 0; i < width; i += LANES) {
        uint32_t left = width - i;
        floats a = load_some(x + i, left), b = load_some(y + i, left);
        floats cosine = load_some(cosines + i, left), sine = load_some(sines + i, left);
        store_some(x + i, a * cosine - b * sine, left);
        store_some(y + i, b * cosine + a * sine, left);
    }
}

static void to_halves(uint16_t *out, const float *in, uint32_t width)
{
    for (uint32_t i = 0; i < width; i += LANES) {
        floats x = smaller(larger(load_some(in + i, width - i), splat(-65504)), splat(65504));
        uint16_t halves[LANES];
        store_halves(halves, x);
        if (width - i >= LANES)
            memcpy(out + i, halves, sizeof halves);
        else
            memcpy(out + i, halves, (width - i) * sizeof *out);
    }
}

/* Quantizes `length` floats to [-127, 127]. Gives the sum of every 16 values, and returns the scale. */
INLINE float quantize_group(int8_t *out, int32_t *sums, const float *in, uint32_t length)
{
    floats peaks = {0};
    for (uint32_t i = 0; i < length; i += LANES)
        peaks = larger((floats)((words)load(in + i) & 0x7fffffff), peaks);
    float peak = largest_lane(peaks);
    float inverse = peak > 1e-30F ? 127 / peak : 0;

    for (uint32_t i = 0; i < length; i += 16) {
        integers sum = {0};
        UNROLL
        for (uint32_t at = 0; at < 16; at += LANES) {
            /* The floor turns a NaN into a value that the integer sums can take. */
            floats scaled = larger(load(in + i + at) * inverse, splat(-127));
            integers values = (integers)(scaled + ROUNDER) - (integers)splat(ROUNDER);
            store_bytes(out + i + at, values);
            sum += values;
        }
        sums[i / 16] = sum_of_lanes(sum);
    }
    return peak / 127;
}

/* Puts 32 values in the order of paired_slot. */
INLINE void pair_up(int8_t *values)
{
    for (unsigned i = 0; i < 32; i += 8) {
        uint64_t eight;
        memcpy(&eight, values + i, sizeof eight);
        /* Swaps the middle bytes of each half, and then the middle pairs. */
        uint64_t change = (eight ^ eight >> 8) & 0x0000ff000000ff00;
        eight ^= change | change << 8;
        change = (eight ^ eight >> 16) & 0x00000000ffff0000;
        eight ^= change | change << 16;
        memcpy(values + i, &eight, sizeof eight);
    }
}

static void quantize(struct q8_block *out, const float *row, uint32_t width, enum input_form form)
{
    int32_t sums[SUPER_BLOCK / 16];
    if (form != FORM_SUPER) {
        for (uint32_t i = 0; i < width; i += 32) {
            struct q8_block *chunk = out + i / SUPER_BLOCK;
            uint32_t at = i % SUPER_BLOCK;
            chunk->small.scales[at / 32] = quantize_group(chunk->values + at, sums, row + i, 32);
            chunk->small.sums[at / 32] = sums[0] + sums[1];
            if (form == FORM_PAIRED)
                pair_up(chunk->values + at);
        }
        return;
    }
    for (uint32_t i = 0; i < width; i += SUPER_BLOCK, out++) {
        out->super.scale = quantize_group(out->values, sums, row + i, SUPER_BLOCK);
        for (unsigned g = 0; g < SUPER_BLOCK / 16; g++) {
            int32_t first_pairs = 0;
            UNROLL
            for (unsigned c = 16 * g; c < 16 * g + 16; c += 4)
                first_pairs += out->values[c] + out->values[c + 1];
            out->super.centres[g][0] = (int16_t)(-CENTRE * first_pairs);
            out->super.centres[g][1] = (int16_t)(-CENTRE * (sums[g] - first_pairs));
            out->super.sums_of_16[sum_slot(g)] = (int16_t)sums[g];
        }
        for (unsigned g = 0; g < SUPER_BLOCK / 32; g++)
            out->super.sums_of_32[sum_slot(g)] = (int16_t)(sums[2 * g] + sums[2 * g + 1]);
    }
}
