/* Small things that all the kernels use. */
#pragma once

#include "backend/cuda/arguments.h"

#include <float.h>
#include <math.h>

/* Small integers that are added to this float, or to its bits, lie in its lowest bits. */
enum { FLOAT_BASE_BITS = 0x4b400000 };

DEVICE unsigned lane_index()
{
    return threadIdx.x % WARP;
}

DEVICE unsigned warp_index()
{
    return threadIdx.x / WARP;
}

template <class T> DEVICE T least(T a, T b)
{
    return a < b ? a : b;
}

template <class T> DEVICE T most(T a, T b)
{
    return a > b ? a : b;
}

/* The value of the lane whose number differs from this one's by the bits of `distance`. */
template <class T> DEVICE T exchange(T value, unsigned distance)
{
    return __shfl_xor_sync(~0U, value, distance);
}

/* Over each `lanes` neighbours, which all get the result. The nearest are joined first. */
template <class T> DEVICE T sum_over(T value, unsigned lanes)
{
    UNROLL
    for (unsigned distance = 1; distance < lanes; distance *= 2)
        value += exchange(value, distance);
    return value;
}

/* Each `agreeing` neighbours have the same value already. */
DEVICE float peak_over(float value, unsigned lanes, unsigned agreeing = 1)
{
    UNROLL
    for (unsigned distance = agreeing; distance < lanes; distance *= 2)
        value = fmaxf(value, exchange(value, distance));
    return value;
}

/* The same tree as sum_over's, for values that lie `stride` apart. */
DEVICE float join_strands(const float *s, unsigned stride)
{
    return ((s[0] + s[stride]) + (s[2 * stride] + s[3 * stride])) +
           ((s[4 * stride] + s[5 * stride]) + (s[6 * stride] + s[7 * stride]));
}

DEVICE float *row_at(const rows &all, size_t row)
{
    return (float *)all.data + row * all.stride;
}

DEVICE float sigmoid(float x)
{
    return __fdividef(1, 1 + __expf(-x));
}

DEVICE float softplus(float x)
{
    return x > 20 ? x : log1pf(expf(x));
}

/* It also turns a NaN into a number. */
DEVICE float within_half(float x)
{
    return fminf(fmaxf(x, -65504.0F), 65504.0F);
}
