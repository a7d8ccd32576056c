/* IEEE float16 ("half") in plain C, with the same rounding as the hardware's conversions. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

static inline float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float half_to_float(uint16_t half)
{
    uint32_t exponent = half >> 10 & 31, fraction = half & 1023;
    float magnitude = (float)fraction * 0x1p-24F; /* subnormal */
    if (exponent)
        magnitude = float_from_bits((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
    return half & 0x8000 ? -magnitude : magnitude;
}

/* `value` must be finite, and within the range of a half. */
static inline uint16_t half_from_float(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint32_t sign = bits >> 16 & 0x8000;
    if (fabsf(value) < 0x1p-14F)
        return (uint16_t)(sign | (uint32_t)lrintf(fabsf(value) * 0x1p24F));
    uint32_t rebased = (bits & 0x7fffffff) - (112U << 23);
    return (uint16_t)(sign | (rebased + 0xfff + (rebased >> 13 & 1)) >> 13);
}
