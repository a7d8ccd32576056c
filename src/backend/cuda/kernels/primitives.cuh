/* All that the kernels ask of the hardware beyond CUDA's plainest built-ins, for sm_75 and later.
 *
 * In the tensor-core products, lane 4 g + t of a warp gives some columns of rows g and g + 8 of the left
 * matrix, gives the same columns of row g of the right one, and holds the sums of left rows g and g + 8 with
 * right rows 2 t and 2 t + 1, in that order. */
#pragma once

#include <stdint.h>

#define DEVICE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_BY_4 _Pragma("unroll 4")
#define UNROLL_BY_8 _Pragma("unroll 8")
#define NO_UNROLL _Pragma("unroll 1")
#define DEFINE_KERNEL(name, threads, type)                                                                   \
    extern "C" __global__ void __launch_bounds__(threads)                                                    \
        sluice_##name(const __grid_constant__ struct type argument)                                          \
    {                                                                                                        \
        name(argument);                                                                                      \
    }

/* From Hopper on a kernel starts while the one before it still runs, and may touch no result before this. */
DEVICE void await_earlier_kernels()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void prefetch(const void *memory)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(memory));
}

DEVICE float from_half(uint32_t bits)
{
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16_t)bits));
    return value;
}

DEVICE uint32_t to_half(float value)
{
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

/* Four signed bytes from each lane. */
DEVICE void multiply_bytes(int (&sums)[4], uint32_t upper, uint32_t lower, uint32_t right)
{
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(upper), "r"(lower), "r"(right));
#else
    UNROLL
    for (int half = 0; half < 2; half++)
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
            : "+r"(sums[2 * half]), "+r"(sums[2 * half + 1])
            : "r"(half ? lower : upper), "r"(right));
#endif
}

/* Two halves from each lane. On the left they come in two parts, which are added. */
DEVICE void multiply_halves(float (&sums)[4], uint2 upper, uint2 lower, uint32_t right)
{
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%8}, "
        "{%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(right));
#else
    UNROLL
    for (int part = 0; part < 2; part++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(part ? upper.y : upper.x), "r"(part ? lower.y : lower.x), "r"(right));
#endif
}

/* The bits of a float that tensor cores read: 11 significant ones. */
DEVICE float leading_part(float value)
{
    return __uint_as_float(__float_as_uint(value) & 0xffffe000);
}

#if __CUDA_ARCH__ >= 800
DEVICE void multiply_leading(float (&sums)[4], float2 upper, float2 lower, float2 right)
{
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(__float_as_uint(upper.x)), "r"(__float_as_uint(lower.x)), "r"(__float_as_uint(upper.y)),
          "r"(__float_as_uint(lower.y)), "r"(__float_as_uint(right.x)), "r"(__float_as_uint(right.y)));
}

DEVICE float2 leading_parts(float2 pair)
{
    return {leading_part(pair.x), leading_part(pair.y)};
}

DEVICE float2 trailing_parts(float2 pair)
{
    return {pair.x - leading_part(pair.x), pair.y - leading_part(pair.y)};
}
#endif

/* Two floats from each lane. Those on the left have only leading parts, unless they are `full`. */
template <bool full> DEVICE void multiply_floats(float (&sums)[4], float2 upper, float2 lower, float2 right)
{
#if __CUDA_ARCH__ >= 800
    if (full) {
        multiply_leading(sums, trailing_parts(upper), trailing_parts(lower), leading_parts(right));
        upper = leading_parts(upper);
        lower = leading_parts(lower);
    }
    multiply_leading(sums, upper, lower, trailing_parts(right));
    multiply_leading(sums, upper, lower, leading_parts(right));
#else
    /* Turing's tensor cores take no floats. */
    const unsigned all = ~0U, lane = threadIdx.x % 32;
    NO_UNROLL
    for (unsigned t = 0; t < 4; t++) {
        float2 left[2] = {{__shfl_sync(all, upper.x, t, 4), __shfl_sync(all, upper.y, t, 4)},
                          {__shfl_sync(all, lower.x, t, 4), __shfl_sync(all, lower.y, t, 4)}};
        UNROLL
        for (unsigned i = 0; i < 2; i++) {
            unsigned holder = (lane % 4 * 2 + i) * 4 + t;
            float x = __shfl_sync(all, right.x, holder), y = __shfl_sync(all, right.y, holder);
            sums[i] = fmaf(left[0].y, y, fmaf(left[0].x, x, sums[i]));
            sums[2 + i] = fmaf(left[1].y, y, fmaf(left[1].x, x, sums[2 + i]));
        }
    }
#endif
}
