/* Portable SIMD. The loops in this folder are written once, on GNU vectors of LANES lanes, and each file in
 * isa/ compiles them for one instruction set. That file defines LANES and its tuning constants, includes the
 * loops, and defines the primitives that this header and tile.h declare. */
#pragma once

#include "backend/cpu/kernels.h"
#include "base/arith.h"

#include <string.h>

/* The loops take their shapes as arguments, and are fast only when inlined and unrolled with those as
 * constants. That is turned off under sanitizers, where it would take minutes to compile. */
#if defined(__OPTIMIZE__) && !defined(SLUICE_SANITIZED)
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#else
#define INLINE static inline
#define UNROLL
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));

INLINE floats vec_fma(floats a, floats b, floats sum);
/* These two return `b` when either argument is NaN, as x86 does. */
INLINE floats vec_max(floats a, floats b);
INLINE floats vec_min(floats a, floats b);
INLINE float reduce_max(floats values);
INLINE int32_t reduce_add(integers values);
INLINE floats load_halves(const uint16_t *from);
INLINE void store_halves(uint16_t *to, floats values);
INLINE void store_bytes(int8_t *to, integers values);

INLINE floats splat(float value)
{
    return value - (floats){0};
}

INLINE floats to_floats(words values)
{
    return __builtin_convertvector((integers)values, floats);
}

INLINE floats load(const float *from)
{
    floats values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE void store(float *to, floats values)
{
    memcpy(to, &values, sizeof values);
}

/* For the end of a row, where only `left` floats may remain. The missing lanes are zero. */
INLINE floats load_partial(const float *from, uint32_t left)
{
    if (left >= LANES)
        return load(from);
    float lanes[LANES] = {0};
    memcpy(lanes, from, left * sizeof *from);
    return load(lanes);
}

INLINE void store_partial(float *to, floats values, uint32_t left)
{
    if (left >= LANES) {
        store(to, values);
        return;
    }
    float lanes[LANES];
    store(lanes, values);
    memcpy(to, lanes, left * sizeof *to);
}

/* Adding this to a float leaves the nearest integer in the low bits of the sum. */
#define ROUNDER 0x1.8p23F

/* e^x, to about one ulp. It returns zero below e^-64, which keeps slow subnormals out of later sums. */
INLINE floats vec_exp(floats x)
{
    integers in_range = x > -64.0F;
    x = vec_min(vec_max(x, splat(-64)), splat(64));
    floats shifted = vec_fma(x, splat(1.44269504F), splat(ROUNDER));
    floats n = shifted - ROUNDER;
    /* rest = x - n ln 2, with ln 2 in two parts so that the first product is exact. */
    floats rest = vec_fma(n, splat(2.12194440e-4F), vec_fma(n, splat(-0.693359375F), x));
    static const float taylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    floats power = splat(1.0F / 5040);
    UNROLL
    for (size_t i = 0; i < COUNT_OF(taylor); i++)
        power = vec_fma(power, rest, splat(taylor[i]));
    return (floats)(((words)power + ((words)shifted << 23)) & (words)in_range);
}

INLINE floats sigmoid(floats x)
{
    return 1.0F / (1.0F + vec_exp(-x));
}
