/* What the kernels need of the hardware beyond CUDA's basic built-ins, for sm_75 and later. The emulator
 * replaces this file.
 *
 * The mma functions compute sums [16, 8] += left [16, k] * right [8, k]^T on the tensor cores. Lane 4 g + t
 * of a warp supplies a quarter of the columns of left rows g (`upper`) and g + 8 (`lower`), and the same
 * columns of right row g. It holds the sums of those two left rows with right rows 2 t and 2 t + 1, in that
 * order. */
#pragma once

#include <stdint.h>

#define DEVICE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_BY_2 _Pragma("unroll 2")
#define UNROLL_BY_4 _Pragma("unroll 4")
#define UNROLL_BY_8 _Pragma("unroll 8")
#define NO_UNROLL _Pragma("unroll 1")
#define DEFINE_KERNEL(name, threads, blocks, type)                                                           \
    extern "C" __global__ void __launch_bounds__(threads, blocks)                                            \
        sluice_##name(const __grid_constant__ struct type argument)                                          \
    {                                                                                                        \
        name(argument);                                                                                      \
    }

/* Programmatic dependent launch: from Hopper on, a kernel starts while the one before it still runs. It must
 * call this before it touches any earlier result. */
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

/* As many bytes as the launch asked for. */
DEVICE uint8_t *dynamic_shared_memory()
{
    extern __shared__ __align__(16) uint8_t dynamic_bytes[];
    return dynamic_bytes;
}

/* Starts a copy of 16 aligned bytes to shared memory. It bypasses the L1 cache. */
DEVICE void copy_async(void *to, const void *from)
{
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((uint32_t)__cvta_generic_to_shared(to)),
                 "l"(from)
                 : "memory");
#else
    *(uint4 *)to = __ldcg((const uint4 *)from);
#endif
}

/* Waits for this thread's copies. */
DEVICE void await_copies()
{
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

DEVICE float4 load_four_uncached(const float *from)
{
    float4 v;
    asm volatile("ld.volatile.global.v4.f32 {%0,%1,%2,%3}, [%4];"
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
                 : "l"(from)
                 : "memory");
    return v;
}

/* Counts a block in, and resets the count after the last of `blocks`. That one sees what the others wrote. */
DEVICE bool arrives_last(uint32_t *count, uint32_t blocks)
{
    uint32_t before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(count), "r"(blocks - 1)
                 : "memory");
    return before == blocks - 1;
}

DEVICE uint64_t nanoseconds()
{
    uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

/* A wait that never pauses takes power which, in a laptop, the CPU needs. */
DEVICE void pause_briefly()
{
    __nanosleep(100);
}

DEVICE uint32_t warp_max_u32(uint32_t value)
{
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0U, value);
#else
    UNROLL
    for (unsigned distance = 1; distance < 32; distance *= 2)
        value = max(value, __shfl_xor_sync(~0U, value, distance));
    return value;
#endif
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

/* k = 16: four int8 values from each lane. */
DEVICE void mma_s8(int (&sums)[4], uint32_t upper, uint32_t lower, uint32_t right)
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

/* k = 32: four int8 values of each half from each lane. */
DEVICE void mma_s8_wide(int (&sums)[4], uint2 upper, uint2 lower, uint2 right)
{
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(right.x), "r"(right.y));
#else
    mma_s8(sums, upper.x, lower.x, right.x);
    mma_s8(sums, upper.y, lower.y, right.y);
#endif
}

/* k = 8: two halves from each lane. Each left value comes as a high and a low part, which are added. */
DEVICE void mma_f16(float (&sums)[4], uint2 upper, uint2 lower, uint32_t right)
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

/* The 11 significant bits of a float that TF32 keeps. */
DEVICE float tf32_high(float value)
{
    return __uint_as_float(__float_as_uint(value) & 0xffffe000);
}

#if __CUDA_ARCH__ >= 800
DEVICE void mma_tf32(float (&sums)[4], float2 upper, float2 lower, float2 right)
{
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(__float_as_uint(upper.x)), "r"(__float_as_uint(lower.x)), "r"(__float_as_uint(upper.y)),
          "r"(__float_as_uint(lower.y)), "r"(__float_as_uint(right.x)), "r"(__float_as_uint(right.y)));
}

DEVICE float2 tf32_high(float2 pair)
{
    return {tf32_high(pair.x), tf32_high(pair.y)};
}

DEVICE float2 tf32_low(float2 pair)
{
    return {pair.x - tf32_high(pair.x), pair.y - tf32_high(pair.y)};
}
#endif

/* k = 8: two floats from each lane. Splitting them into high and low parts keeps nearly float32's precision.
 * The left values must fit in TF32 unless `full` is set. */
template <bool full> DEVICE void mma_f32(float (&sums)[4], float2 upper, float2 lower, float2 right)
{
#if __CUDA_ARCH__ >= 800
    if (full) {
        mma_tf32(sums, tf32_low(upper), tf32_low(lower), tf32_high(right));
        upper = tf32_high(upper);
        lower = tf32_high(lower);
    }
    mma_tf32(sums, upper, lower, tf32_low(right));
    mma_tf32(sums, upper, lower, tf32_high(right));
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
