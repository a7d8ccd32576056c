/* Warp-level helpers and scalar functions that all the kernels use. */
#pragma once

#include "backend/cuda/arguments.h"

#include <float.h>
#include <math.h>

/* The bits of 1.5 * 2^23. A small integer that is added to this float, or to its bits, lies in its low bits.
 * That converts between integers and floats with one addition. */
enum { FLOAT_BASE_BITS = 0x4b400000 };

DEVICE unsigned lane_index()
{
    return threadIdx.x % WARP;
}

DEVICE unsigned warp_index()
{
    return threadIdx.x / WARP;
}

template <class T> DEVICE T min_of(T a, T b)
{
    return a < b ? a : b;
}

template <class T> DEVICE T max_of(T a, T b)
{
    return a > b ? a : b;
}

DEVICE uint32_t divide_up_32(uint32_t value, uint32_t step)
{
    return (value + step - 1) / step;
}

/* Bypasses the SM's L1 cache, which may be stale until the earlier kernels have finished. */
template <class T> DEVICE T load_uncached(const T *from)
{
    return *(const volatile T *)from;
}

/* Writes four columns of a row, from a multiple of four on, and none past its end. */
DEVICE void store_four(float *row, uint32_t width, uint32_t column, float4 values)
{
    if (column + 4 <= width && (uintptr_t)row % sizeof(float4) == 0) {
        *(float4 *)(row + column) = values;
        return;
    }
    UNROLL
    for (unsigned i = 0; i < 4; i++)
        if (column + i < width)
            row[column + i] = (&values.x)[i];
}

/* The value of the lane whose number differs from this one's by the bits of `distance`. */
template <class T> DEVICE T shuffle_xor(T value, unsigned distance)
{
    return __shfl_xor_sync(~0U, value, distance);
}

/* Sums over each group of `lanes` neighbours, which all get the result. The nearest lanes are added first.
 * Only lanes that are a multiple of `apart` apart are added. */
template <class T> DEVICE T warp_sum(T value, unsigned lanes, unsigned apart = 1)
{
    UNROLL
    for (unsigned distance = apart; distance < lanes; distance *= 2)
        value += shuffle_xor(value, distance);
    return value;
}

/* Sums term(column) over a row that one warp takes. */
template <class F> DEVICE float row_sum(uint32_t width, F term)
{
    float sum = 0;
    NO_UNROLL
    for (uint32_t column = lane_index(); column < width; column += WARP)
        sum += term(column);
    return warp_sum(sum, WARP);
}

/* Returns `total` plus the values of the lower lanes, and adds those of all lanes to `total`. */
DEVICE uint32_t warp_scan(uint32_t value, uint32_t &total)
{
    uint32_t before = total;
    UNROLL
    for (unsigned distance = 1; distance < WARP; distance *= 2) {
        uint32_t other = shuffle_xor(value, distance);
        before += lane_index() & distance ? other : 0;
        value += other;
    }
    total += value;
    return before;
}

/* The maximum over each group of `lanes`. Groups of `agreeing` lanes must have one value already. */
DEVICE float warp_max(float value, unsigned lanes, unsigned agreeing = 1)
{
    UNROLL
    for (unsigned distance = agreeing; distance < lanes; distance *= 2)
        value = fmaxf(value, shuffle_xor(value, distance));
    return value;
}

/* Adds PARTIAL_SUMS values that lie `stride` apart, in the same tree as warp_sum. */
DEVICE float add_partial_sums(const float *s, unsigned stride)
{
    return ((s[0] + s[stride]) + (s[2 * stride] + s[3 * stride])) +
           ((s[4 * stride] + s[5 * stride]) + (s[6 * stride] + s[7 * stride]));
}

DEVICE float sigmoid(float x)
{
    return __fdividef(1, 1 + __expf(-x));
}

/* A NaN becomes a finite value too. */
DEVICE float clamp_to_half(float x)
{
    return fminf(fmaxf(x, -65504.0F), 65504.0F);
}
