/* The quantizers. For each group of 16 or 32 weights, a search finds the scale and minimum with the least
 * squared error, in which a larger weight counts for more. The block layouts are those that
 * cpu/reference/matmul.c reads. */
#include "backend/quantize.h"

#include "backend/cpu/kernels.h"
#include "backend/half.h"
#include "base/arith.h"

#include <math.h>
#include <string.h>

enum { GROUP_LIMIT = 32 };

/* Level n stands for the weight scale * n - min. */
struct quant_params {
    float scale, min;
};

struct quant_group {
    const float *weights;
    unsigned length;
    float lowest, highest;   /* levels */
    float smallest, largest; /* of the weights and zero */
    float importances[GROUP_LIMIT];
    float importance, weight_sum; /* the sums of the importances, and of the weights times those */
};

/* The sums use four lanes on every CPU, so that they have one order. */
typedef float f32x4 __attribute__((vector_size(16)));
typedef int32_t i32x4 __attribute__((vector_size(16)));

static const float ROUNDER = 0x1.8p23F; /* adding and subtracting it rounds to an integer */
static const float NEGLIGIBLE = 1e-12F; /* far below the smallest half */

static inline f32x4 load(const float *from)
{
    f32x4 value;
    memcpy(&value, from, sizeof value);
    return value;
}

static inline float reduce_add(f32x4 lanes)
{
    return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
}

static inline f32x4 replace(f32x4 value, i32x4 where, float with)
{
    return (f32x4)(((i32x4)value & ~where) | ((i32x4)(f32x4){with, with, with, with} & where));
}

/* `length` is a multiple of 4. */
static void group_init(struct quant_group *group, const float *weights, unsigned length, int lowest,
                       int highest)
{
    *group = (struct quant_group){weights, length, (float)lowest, .highest = (float)highest};
    float squares = 0;
    for (unsigned i = 0; i < length; i++) {
        group->smallest = MIN(group->smallest, weights[i]);
        group->largest = MAX(group->largest, weights[i]);
        squares += weights[i] * weights[i];
    }
    float inverse_rms = 1 / (sqrtf(squares / (float)length) + NEGLIGIBLE);
    for (unsigned i = 0; i < length; i++) {
        group->importances[i] = 1 + fabsf(weights[i]) * inverse_rms;
        group->importance += group->importances[i];
        group->weight_sum += group->importances[i] * weights[i];
    }
}

static inline float inverse_of(float scale)
{
    return fabsf(scale) > NEGLIGIBLE ? 1 / scale : 0;
}

static inline f32x4 nearest_level(const struct quant_group *group, f32x4 weights, float min,
                                  float inverse_scale)
{
    f32x4 levels = (weights + min) * inverse_scale;
    levels = replace(levels, levels < group->lowest, group->lowest);
    return (replace(levels, levels > group->highest, group->highest) + ROUNDER) - ROUNDER;
}

/* The importance-weighted sums that a least-squares fit needs: of level, level^2 and level * weight. */
struct level_moments {
    float levels, squares, products;
};

static struct level_moments moments_of(const struct quant_group *group, struct quant_params params)
{
    float inverse_scale = inverse_of(params.scale);
    f32x4 levels = {0}, squares = {0}, products = {0};
    for (unsigned i = 0; i < group->length; i += 4) {
        f32x4 weights = load(group->weights + i),
              level = nearest_level(group, weights, params.min, inverse_scale);
        f32x4 weighted = level * load(group->importances + i);
        levels += weighted;
        squares += weighted * level;
        products += weighted * weights;
    }
    return (struct level_moments){reduce_add(levels), reduce_add(squares), reduce_add(products)};
}

static float error_of(const struct quant_group *group, struct level_moments m, struct quant_params params)
{
    return params.scale * (params.scale * m.squares - 2 * (m.products + params.min * m.levels)) +
           params.min * (params.min * group->importance + 2 * group->weight_sum);
}

/* The error of rounding to the nearest levels, less a constant that depends only on the group. */
static float group_error(const struct quant_group *group, struct quant_params params)
{
    return error_of(group, moments_of(group, params), params);
}

/* Writes the nearest levels as codes, which count from the lowest level. */
static void group_round(const struct quant_group *group, struct quant_params params, uint8_t *codes)
{
    float inverse_scale = inverse_of(params.scale);
    for (unsigned i = 0; i < group->length; i += 4) {
        f32x4 levels =
            nearest_level(group, load(group->weights + i), params.min, inverse_scale) - group->lowest;
        for (unsigned lane = 0; lane < 4; lane++)
            codes[i + lane] = (uint8_t)levels[lane];
    }
}

struct quant_fit {
    struct quant_params params;
    float error;
};

/* Rounds with the trial parameters, solves for the parameters that suit those levels best, and keeps them if
 * they beat `best`. */
static void try_params(const struct quant_group *group, struct quant_params trial, struct quant_fit *best)
{
    struct level_moments m = moments_of(group, trial);
    if (m.squares == 0)
        return;
    struct quant_params params = {m.products / m.squares, 0};
    float determinant = group->importance * m.squares - m.levels * m.levels;
    if (group->lowest == 0 && determinant >= 1) {
        float scale = (group->importance * m.products - m.levels * group->weight_sum) / determinant;
        float min = (scale * m.levels - group->weight_sum) / group->importance;
        if (min > 0)
            params = (struct quant_params){scale, min};
    }
    float error = error_of(group, m, params);
    if (error < best->error && (group->lowest < 0 || params.scale >= 0))
        *best = (struct quant_fit){params, error};
}

/* Fits a scale, which may be negative, for levels on both sides of zero. The weight of largest magnitude goes
 * on or near the lowest level, because that side has one level more. */
static struct quant_params fit_symmetric(const struct quant_group *group)
{
    float extreme = -group->smallest > group->largest ? group->smallest : group->largest;
    struct quant_fit best = {0};
    for (int shift = -3; shift <= 10; shift++)
        try_params(group, (struct quant_params){extreme / (group->lowest + 0.25F * (float)shift), 0}, &best);
    return best.params;
}

/* Fits a scale and a minimum, neither negative, for levels from zero up. Each end of the weights' range goes
 * on or near the outermost level. */
static struct quant_params fit_asymmetric(const struct quant_group *group)
{
    static const float overhangs[] = {-0.4F, 0, 0.3F, 0.6F}; /* in levels */
    float range = group->largest - group->smallest;
    struct quant_params plain = {range / group->highest, -group->smallest};
    struct quant_fit best = {plain, group_error(group, plain)};
    for (size_t low = 0; low < COUNT_OF(overhangs); low++) {
        for (size_t high = 0; high < COUNT_OF(overhangs); high++) {
            float scale = range / (group->highest + overhangs[low] + overhangs[high]);
            try_params(group, (struct quant_params){scale, -group->smallest - overhangs[low] * scale}, &best);
        }
    }
    try_params(group, best.params, &best);
    return best.params;
}

/* Writing blocks */

enum { SMALL_BLOCK = 32, LARGEST_HALF = 65504 };

/* Returns the value as it is stored. */
static float put_half(uint8_t *out, float value)
{
    uint16_t half = half_from_float(fmaxf(fminf(value, LARGEST_HALF), -LARGEST_HALF));
    memcpy(out, &half, sizeof half);
    return half_to_float(half);
}

/* A byte holds the low four bits of code c and of code c + `run`, run after run. */
static void put_nibbles(uint8_t *out, const uint8_t *codes, unsigned count, unsigned run)
{
    for (const uint8_t *end = codes + count; codes < end; codes += 2 * run)
        for (unsigned c = 0; c < run; c++)
            *out++ = (uint8_t)((codes[c] & 15) | codes[c + run] << 4);
}

/* Q8_0 is what a matmul makes of its input. With 8 bits, a search would gain next to nothing. */
static void put_q8_0(uint8_t *out, const float *weights, uint32_t count)
{
    struct q8_block q8;
    kernel_set_at(0)->quantize(&q8, weights, count, INPUT_Q8);
    for (size_t block = 0; block < count / SMALL_BLOCK; block++, out += dtypes[DTYPE_Q8_0].block_bytes) {
        put_half(out, q8.small.scales[block]);
        memcpy(out + 2, q8.values + block * SMALL_BLOCK, SMALL_BLOCK);
    }
}

static void put_q5_0_codes(uint8_t *block, const uint8_t *codes)
{
    for (unsigned byte = 0; byte < SMALL_BLOCK / 8; byte++) {
        unsigned high = 0;
        for (unsigned c = 0; c < 8; c++)
            high |= (unsigned)(codes[8 * byte + c] >> 4) << c;
        block[2 + byte] = (uint8_t)high;
    }
    put_nibbles(block + 6, codes, SMALL_BLOCK, SMALL_BLOCK / 2);
}

static void put_q5_0(uint8_t *out, const float *weights)
{
    struct quant_group group;
    uint8_t codes[SMALL_BLOCK] = {0};
    group_init(&group, weights, SMALL_BLOCK, -16, 15);
    group_round(&group, (struct quant_params){put_half(out, fit_symmetric(&group).scale), 0}, codes);
    put_q5_0_codes(out, codes);
}

/* Rounds to 8 bits and drops three. The largest weight goes on the side that has a level more. */
static void round_q5_0(uint8_t *out, const float *weights, uint32_t count)
{
    struct q8_block q8;
    kernel_set_at(0)->quantize(&q8, weights, count, INPUT_Q8);
    for (size_t block = 0; block < count / SMALL_BLOCK; block++, out += dtypes[DTYPE_Q5_0].block_bytes) {
        const int8_t *values = q8.values + block * SMALL_BLOCK;
        int sign = memchr(values, INT8_MAX, SMALL_BLOCK) ? -1 : 1;
        uint8_t codes[SMALL_BLOCK];
        for (unsigned c = 0; c < SMALL_BLOCK; c++)
            codes[c] = (uint8_t)MIN((sign * values[c] + 128 + 4) >> 3, 31);
        put_half(out, q8.small.scales[block] * (float)(8 * sign));
        put_q5_0_codes(out, codes);
    }
}

/* In the K-quants, a group's scale and minimum are small integer multiples of the super-block's. */
struct group_scales {
    int scale, min;
};

static int multiple_below(float value, float unit, int lowest, int highest)
{
    return unit == 0 ? 0 : (int)fmaxf(fminf(floorf(value / unit), (float)highest - 1), (float)lowest);
}

/* Tries the multiples on both sides of the ideal parameters, and rounds the group with the best. */
static struct group_scales round_group(const struct quant_group *group, struct quant_params ideal,
                                       struct quant_params unit, int lowest, int highest, uint8_t *codes)
{
    struct group_scales below = {multiple_below(ideal.scale, unit.scale, lowest, highest),
                                 multiple_below(ideal.min, unit.min, lowest, highest)};
    struct group_scales best = below;
    float best_error = INFINITY;
    int last_min = unit.min != 0 ? below.min + 1 : below.min;
    for (int scale = below.scale; scale <= below.scale + 1; scale++) {
        for (int min = below.min; min <= last_min; min++) {
            float error = group_error(group, (struct quant_params){unit.scale * scale, unit.min * min});
            if (error < best_error) {
                best_error = error;
                best = (struct group_scales){scale, min};
            }
        }
    }
    group_round(group, (struct quant_params){unit.scale * best.scale, unit.min * best.min}, codes);
    return best;
}

static void put_q4_k(uint8_t *out, const float *weights)
{
    enum { LENGTH = 32, GROUPS = SUPER_BLOCK / LENGTH, SCALE_LIMIT = 63 };
    struct quant_group groups[GROUPS];
    struct quant_params ideals[GROUPS], largest = {0};
    for (size_t g = 0; g < GROUPS; g++) {
        group_init(&groups[g], weights + g * LENGTH, LENGTH, 0, 15);
        ideals[g] = fit_asymmetric(&groups[g]);
        largest = (struct quant_params){MAX(largest.scale, ideals[g].scale), MAX(largest.min, ideals[g].min)};
    }
    struct quant_params unit = {put_half(out, largest.scale / SCALE_LIMIT),
                                put_half(out + 2, largest.min / SCALE_LIMIT)};
    struct group_scales chosen[GROUPS];
    uint8_t codes[SUPER_BLOCK];
    for (size_t g = 0; g < GROUPS; g++)
        chosen[g] = round_group(&groups[g], ideals[g], unit, 0, SCALE_LIMIT, codes + g * LENGTH);
    for (size_t g = 0; g < GROUPS / 2; g++) {
        struct group_scales early = chosen[g], late = chosen[g + GROUPS / 2];
        out[4 + g] = (uint8_t)(early.scale | late.scale >> 4 << 6);
        out[8 + g] = (uint8_t)(early.min | late.min >> 4 << 6);
        out[12 + g] = (uint8_t)((late.scale & 15) | late.min << 4);
    }
    put_nibbles(out + 16, codes, SUPER_BLOCK, LENGTH);
}

static void put_q6_k(uint8_t *out, const float *weights)
{
    enum { LENGTH = 16, GROUPS = SUPER_BLOCK / LENGTH, HIGH_BITS = 128, SCALES = 192, D = 208 };
    struct quant_group groups[GROUPS];
    struct quant_params ideals[GROUPS];
    float largest = 0;
    for (size_t g = 0; g < GROUPS; g++) {
        group_init(&groups[g], weights + g * LENGTH, LENGTH, -32, 31);
        ideals[g] = fit_symmetric(&groups[g]);
        largest = fabsf(ideals[g].scale) > fabsf(largest) ? ideals[g].scale : largest;
    }
    struct quant_params unit = {put_half(out + D, largest / INT8_MIN), 0};
    uint8_t codes[SUPER_BLOCK];
    for (size_t g = 0; g < GROUPS; g++)
        out[SCALES + g] =
            (uint8_t)round_group(&groups[g], ideals[g], unit, INT8_MIN, INT8_MAX, codes + g * LENGTH).scale;
    put_nibbles(out, codes, SUPER_BLOCK, 64);
    memset(out + HIGH_BITS, 0, SUPER_BLOCK / 4);
    for (unsigned c = 0; c < SUPER_BLOCK; c++)
        out[HIGH_BITS + c / 128 * 32 + c % 32] |= (uint8_t)(codes[c] >> 4 << c % 128 / 32 * 2);
}

static void put_blocks(uint8_t *out, enum dtype type, const float *weights, uint32_t count)
{
    if (type == DTYPE_Q8_0)
        put_q8_0(out, weights, count);
    else if (type == DTYPE_Q4_K)
        put_q4_k(out, weights);
    else if (type == DTYPE_Q6_K)
        put_q6_k(out, weights);
    else
        for (uint32_t at = 0; at < count; at += SMALL_BLOCK)
            put_q5_0(out + dtype_bytes(DTYPE_Q5_0, at), weights + at);
}

static bool convert(uint8_t *out, enum dtype to, const uint8_t *weights, enum dtype from, uint64_t count,
                    bool search)
{
    bool in_range = true;
    float values[SUPER_BLOCK] = {0};
    for (uint64_t done = 0; done < count; done += SUPER_BLOCK) {
        uint32_t length = (uint32_t)MIN(count - done, SUPER_BLOCK);
        reference_dequantize(values, from, weights + dtype_bytes(from, done), length);
        for (uint32_t i = 0; i < length; i++) {
            if (!(fabsf(values[i]) <= LARGEST_HALF)) {
                values[i] = 0;
                in_range = false;
            }
        }
        if (to == DTYPE_Q5_0 && !search)
            round_q5_0(out + dtype_bytes(to, done), values, length);
        else
            put_blocks(out + dtype_bytes(to, done), to, values, length);
    }
    return in_range;
}

bool quantize(uint8_t *out, enum dtype to, const uint8_t *weights, enum dtype from, uint64_t count)
{
    return convert(out, to, weights, from, count, true);
}

bool quantize_quickly(uint8_t *out, enum dtype to, const uint8_t *weights, enum dtype from, uint64_t count)
{
    return convert(out, to, weights, from, count, false);
}
