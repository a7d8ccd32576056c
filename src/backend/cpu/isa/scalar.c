/* The kernel set for any CPU: one lane, in plain C. */
#define LANES 1
#define ATTENTION_VECTORS 4

#include "backend/cpu/simd/vector.h"
#include "backend/half.h"

INLINE floats multiply_add(floats a, floats b, floats sum)
{
    return (floats){fmaf(a[0], b[0], sum[0])};
}

INLINE floats larger(floats a, floats b)
{
    return a[0] > b[0] ? a : b;
}

INLINE floats smaller(floats a, floats b)
{
    return a[0] < b[0] ? a : b;
}

INLINE float largest_lane(floats values)
{
    return values[0];
}

INLINE int32_t sum_of_lanes(integers values)
{
    return values[0];
}

INLINE floats load_halves(const uint16_t *from)
{
    return (floats){half_to_float(*from)};
}

INLINE void store_halves(uint16_t *to, floats values)
{
    *to = half_from_float(values[0]);
}

INLINE void store_bytes(int8_t *to, integers values)
{
    *to = (int8_t)values[0];
}

#include "backend/cpu/simd/loops.h"

const struct kernel_set reference_kernels = {"reference", .matmul = reference_matmul, SHARED_LOOPS};
