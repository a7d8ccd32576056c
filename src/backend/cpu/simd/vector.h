/* Vectors of LANES lanes. The loops in this folder are written once against these types, and each kernel
 * set's one source file compiles them for its instruction set. That file defines LANES, includes this header,
 * defines the primitives that are declared here, and then includes the loops. */
#pragma once

#include "backend/cpu/kernels.h"
#include "base/arith.h"

#include <string.h>

/* Loops take their shape as arguments, and are fast only when inlined and unrolled where those are constants.
 * With sanitizers' checks in them, that would take minutes to compile. */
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

INLINE floats multiply_add(floats a, floats b, floats sum);
/* Each gives `b` when either is a NaN. */
INLINE floats larger(floats a, floats b);
INLINE floats smaller(floats a, floats b);
INLINE float largest_lane(floats values);
INLINE int32_t sum_of_lanes(integers values);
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

/* For the end of a row, where only `left` floats may remain. Missing lanes are zero. */
INLINE floats load_some(const float *from, uint32_t left)
{
    if (left >= LANES)
        return load(from);
    float lanes[LANES] = {0};
    memcpy(lanes, from, left * sizeof *from);
    return load(lanes);
}

INLINE void store_some(float *to, floats values, uint32_t left)
{
    if (left >= LANES) {
        store(to, values);
        return;
    }
    float lanes[LANES];
    store(lanes, values);
    memcpy(to, lanes, left * sizeof *to);
}

/* Adding this leaves the nearest integer in the low bits of the sum. */
#define ROUNDER 0x1.8p23F

/* e^x to about one unit in the last place. Zero below e^-64, which keeps slow subnormals out of later sums.
 */
INLINE floats exponential(floats x)
{
    integers in_range = x > -64.0F;
    x = smaller(larger(x, splat(-64)), splat(64));
    floats shifted = multiply_add(x, splat(1.44269504F), splat(ROUNDER));
    floats n = shifted - ROUNDER;
    /* ln 2 in two parts, the first of which times n is exact. */
    floats rest = multiply_add(n, splat(2.12194440e-4F), multiply_add(n, splat(-0.693359375F), x));
    static const float taylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    floats power = splat(1.0F / 5040);
    UNROLL
    for (size_t i = 0; i < COUNT_OF(taylor); i++)
        power = multiply_add(power, rest, splat(taylor[i]));
    return (floats)(((words)power + ((words)shifted << 23)) & (words)in_range);
}

INLINE floats sigmoid(floats x)
{
    return 1.0F / (1.0F + exponential(-x));
}
