/* The layouts are those that kernels/reference/product.c reads. */
#include "backend/quantize/quantize.h"

#include "backend/cpu/kernels.h"
#include "backend/half.h"
#include "backend/quantize/group.h"
#include "base/arith.h"

enum { SMALL = 32, LARGEST_HALF = 65504 };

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

/* Products round their inputs in just this way, and with 8 bits a search gains next to nothing. */
static void put_q8_0(uint8_t *out, const float *weights, uint32_t count)
{
    struct q8_block chunk;
    kernel_set_at(0)->quantize(&chunk, weights, count, FORM_SMALL);
    for (size_t block = 0; block < count / SMALL; block++, out += dtypes[DTYPE_Q8_0].block_bytes) {
        put_half(out, chunk.small.scales[block]);
        memcpy(out + 2, chunk.values + block * SMALL, SMALL);
    }
}

static void put_five_bits(uint8_t *block, const uint8_t *codes)
{
    for (unsigned byte = 0; byte < SMALL / 8; byte++) {
        unsigned high = 0;
        for (unsigned c = 0; c < 8; c++)
            high |= (unsigned)(codes[8 * byte + c] >> 4) << c;
        block[2 + byte] = (uint8_t)high;
    }
    put_nibbles(block + 6, codes, SMALL, SMALL / 2);
}

static void put_q5_0(uint8_t *out, const float *weights)
{
    struct group group;
    uint8_t codes[SMALL];
    group_init(&group, weights, SMALL, -16, 15);
    group_round(&group, (struct grid){put_half(out, group_fit_step(&group).step), 0}, codes);
    put_five_bits(out, codes);
}

/* Drops three of the eight bits. The largest weight goes on the side that has a level more. */
static void round_q5_0(uint8_t *out, const float *weights, uint32_t count)
{
    struct q8_block chunk;
    kernel_set_at(0)->quantize(&chunk, weights, count, FORM_SMALL);
    for (size_t block = 0; block < count / SMALL; block++, out += dtypes[DTYPE_Q5_0].block_bytes) {
        const int8_t *values = chunk.values + block * SMALL;
        int sign = memchr(values, INT8_MAX, SMALL) ? -1 : 1;
        uint8_t codes[SMALL];
        for (unsigned c = 0; c < SMALL; c++)
            codes[c] = (uint8_t)MIN((sign * values[c] + 128 + 4) >> 3, 31);
        put_half(out, chunk.small.scales[block] * (float)(8 * sign));
        put_five_bits(out, codes);
    }
}

/* In the K types, a group's grid is a whole multiple of its block's. */
struct multiples {
    int step, base;
};

static int multiple_below(float value, float unit, int lowest, int highest)
{
    return unit == 0 ? 0 : (int)fmaxf(fminf(floorf(value / unit), (float)highest - 1), (float)lowest);
}

/* Tries the multiples on both sides of the ideal grid, and rounds the group to the best. */
static struct multiples settle(const struct group *group, struct grid ideal, struct grid unit, int lowest,
                               int highest, uint8_t *codes)
{
    struct multiples below = {multiple_below(ideal.step, unit.step, lowest, highest),
                              multiple_below(ideal.base, unit.base, lowest, highest)};
    struct multiples best = below;
    float least = INFINITY;
    for (int step = below.step; step <= below.step + 1; step++) {
        for (int base = below.base; base <= below.base + (unit.base != 0); base++) {
            float error = group_error(group, (struct grid){unit.step * step, unit.base * base});
            if (error < least) {
                least = error;
                best = (struct multiples){step, base};
            }
        }
    }
    group_round(group, (struct grid){unit.step * best.step, unit.base * best.base}, codes);
    return best;
}

static void put_q4_k(uint8_t *out, const float *weights)
{
    enum { LENGTH = 32, GROUPS = SUPER_BLOCK / LENGTH, MOST = 63 };
    struct group groups[GROUPS];
    struct grid ideals[GROUPS], largest = {0};
    for (size_t g = 0; g < GROUPS; g++) {
        group_init(&groups[g], weights + g * LENGTH, LENGTH, 0, 15);
        ideals[g] = group_fit_grid(&groups[g]);
        largest = (struct grid){MAX(largest.step, ideals[g].step), MAX(largest.base, ideals[g].base)};
    }
    struct grid unit = {put_half(out, largest.step / MOST), put_half(out + 2, largest.base / MOST)};
    struct multiples chosen[GROUPS];
    uint8_t codes[SUPER_BLOCK];
    for (size_t g = 0; g < GROUPS; g++)
        chosen[g] = settle(&groups[g], ideals[g], unit, 0, MOST, codes + g * LENGTH);
    for (size_t g = 0; g < GROUPS / 2; g++) {
        struct multiples early = chosen[g], late = chosen[g + GROUPS / 2];
        out[4 + g] = (uint8_t)(early.step | late.step >> 4 << 6);
        out[8 + g] = (uint8_t)(early.base | late.base >> 4 << 6);
        out[12 + g] = (uint8_t)((late.step & 15) | late.base << 4);
    }
    put_nibbles(out + 16, codes, SUPER_BLOCK, LENGTH);
}

static void put_q6_k(uint8_t *out, const float *weights)
{
    enum { LENGTH = 16, GROUPS = SUPER_BLOCK / LENGTH, HIGH_BITS = 128, MULTIPLES = 192, STEP = 208 };
    struct group groups[GROUPS];
    struct grid ideals[GROUPS];
    float largest = 0;
    for (size_t g = 0; g < GROUPS; g++) {
        group_init(&groups[g], weights + g * LENGTH, LENGTH, -32, 31);
        ideals[g] = group_fit_step(&groups[g]);
        largest = fabsf(ideals[g].step) > fabsf(largest) ? ideals[g].step : largest;
    }
    struct grid unit = {put_half(out + STEP, largest / INT8_MIN), 0};
    uint8_t codes[SUPER_BLOCK];
    for (size_t g = 0; g < GROUPS; g++)
        out[MULTIPLES + g] =
            (uint8_t)settle(&groups[g], ideals[g], unit, INT8_MIN, INT8_MAX, codes + g * LENGTH).step;
    put_nibbles(out, codes, SUPER_BLOCK, 64);
    memset(out + HIGH_BITS, 0, SUPER_BLOCK / 4);
    for (unsigned c = 0; c < SUPER_BLOCK; c++)
        out[HIGH_BITS + c / 128 * 32 + c % 32] |= (uint8_t)(codes[c] >> 4 << c % 128 / 32 * 2);
}

static void put_chunk(uint8_t *out, enum dtype type, const float *weights, uint32_t count)
{
    if (type == DTYPE_Q8_0)
        put_q8_0(out, weights, count);
    else if (type == DTYPE_Q4_K)
        put_q4_k(out, weights);
    else if (type == DTYPE_Q6_K)
        put_q6_k(out, weights);
    else
        for (uint32_t at = 0; at < count; at += SMALL)
            put_q5_0(out + dtype_bytes(DTYPE_Q5_0, at), weights + at);
}

static bool convert(uint8_t *out, enum dtype to, const uint8_t *weights, enum dtype from, uint64_t count,
                    bool searching)
{
    bool sound = true;
    float values[SUPER_BLOCK] = {0};
    for (uint64_t done = 0; done < count; done += SUPER_BLOCK) {
        uint32_t length = (uint32_t)MIN(count - done, SUPER_BLOCK);
        reference_dequantize(values, from, weights + dtype_bytes(from, done), length);
        for (uint32_t i = 0; i < length; i++) {
            if (!(fabsf(values[i]) <= LARGEST_HALF)) {
                values[i] = 0;
                sound = false;
            }
        }
        if (to == DTYPE_Q5_0 && !searching)
            round_q5_0(out + dtype_bytes(to, done), values, length);
        else
            put_chunk(out + dtype_bytes(to, done), to, values, length);
    }
    return sound;
}

bool quantize(uint8_t *out, enum dtype to, const uint8_t *weights, enum dtype from, uint64_t count)
{
    return convert(out, to, weights, from, count, true);
}

bool quantize_quickly(uint8_t *out, enum dtype to, const uint8_t *weights, enum dtype from, uint64_t count)
{
    return convert(out, to, weights, from, count, false);
}
