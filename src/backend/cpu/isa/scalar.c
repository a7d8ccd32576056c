/* The kernel set for any CPU: one lane, in plain C. */
#define LANES 1
#define ATTENTION_VECTORS 4

#include "backend/cpu/simd/loops.h"
#include "backend/half.h"

INLINE floats vec_fma(floats a, floats b, floats sum)
{
    return (floats){fmaf(a[0], b[0], sum[0])};
}

INLINE floats vec_max(floats a, floats b)
{
    return a[0] > b[0] ? a : b;
}

INLINE floats vec_min(floats a, floats b)
{
    return a[0] < b[0] ? a : b;
}

INLINE float reduce_max(floats values)
{
    return values[0];
}

INLINE int32_t reduce_add(integers values)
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

const struct kernel_set reference_kernels = {"reference", .matmul = reference_matmul, SHARED_LOOPS};
