/* CUDA's built-ins and those of primitives.cuh, for a C++ compiler. Each thread of a block is a fiber. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define DEVICE static inline
#define UNROLL
#define UNROLL_BY_2
#define UNROLL_BY_4
#define UNROLL_BY_8
#define NO_UNROLL
#define __device__
#define __noinline__
#define __shared__ static
#define DEFINE_KERNEL(name, threads, blocks, type)

struct uint3 {
    unsigned x, y, z;
};
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

extern uint3 threadIdx, blockIdx, blockDim, gridDim;

/* Runs `body` on each thread of the block that blockIdx and blockDim describe. */
void run_block(void (*body)(const void *), const void *argument);

void __syncthreads();

/* Every lane of a warp passes some words. The result has those of all lanes, and is valid until the next
 * call. */
struct lane_words {
    uint32_t words[6];
};
const lane_words *exchange_in_warp(lane_words own);

template <class To, class From> static inline To same_bits(From from)
{
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

#define __float_as_uint same_bits<uint32_t, float>
#define __uint_as_float same_bits<float, uint32_t>
#define __int_as_float same_bits<float, int>
#define __popc __builtin_popcount
#define __expf expf
#define __fdividef(a, b) ((a) / (b))
#define rsqrtf(x) (1 / sqrtf(x))

template <class T> static inline T __shfl_sync(unsigned, T value, unsigned lane)
{
    return same_bits<T>(exchange_in_warp({{same_bits<uint32_t>(value)}})[lane].words[0]);
}

template <class T> static inline T __shfl_xor_sync(unsigned mask, T value, unsigned distance)
{
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

static inline uint32_t __ballot_sync(unsigned, bool vote)
{
    const lane_words *all = exchange_in_warp({{vote}});
    static uint32_t votes;
    /* The first lane counts for all. */
    for (unsigned lane = 32; threadIdx.x % 32 == 0 && lane--;)
        votes = votes << 1 | *all[lane].words;
    return votes;
}

static inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, unsigned by)
{
    return (uint32_t)(((uint64_t)high << 32 | low) >> by % 32);
}

static inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t choices)
{
    uint32_t result = 0;
    for (unsigned i = 0; i < 4; i++)
        result |= (uint32_t)(uint8_t)(((uint64_t)high << 32 | low) >> 8 * (choices >> 4 * i & 7)) << 8 * i;
    return result;
}

static inline int __dp4a(int a, int b, int sum)
{
    for (unsigned i = 0; i < 32; i += 8)
        sum += (int8_t)(a >> i) * (int8_t)(b >> i);
    return sum;
}

static inline uint32_t atomicAdd(uint32_t *sum, uint32_t addend)
{
    return (*sum += addend) - addend;
}

static inline bool arrives_last(uint32_t *count, uint32_t blocks)
{
    *count = (*count + 1) % blocks;
    return *count == 0;
}

static inline void __syncwarp()
{
    exchange_in_warp({});
}

static inline uint32_t warp_max_u32(uint32_t value)
{
    const lane_words *all = exchange_in_warp({{value}});
    for (unsigned lane = 0; lane < 32; lane++)
        value = *all[lane].words > value ? *all[lane].words : value;
    return value;
}

static inline float4 load_four_uncached(const float *from)
{
    return *(const float4 *)from;
}

static inline uint64_t nanoseconds()
{
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ULL + now.tv_nsec;
}

static inline void pause_briefly()
{
    usleep(20);
}

/* It ends where the launch's bytes do, at a page that cannot be touched. */
extern uint8_t *dynamic_bytes;

static inline uint8_t *dynamic_shared_memory()
{
    return dynamic_bytes;
}

/* Until they are waited for, the bytes are NaNs. */
void copy_async(void *to, const void *from);
void await_copies();

static inline void __threadfence_system()
{
}

static inline void await_earlier_kernels()
{
}

static inline void prefetch(const void *)
{
}

extern float floats_of_halves[1 << 16];

static inline float from_half(uint32_t bits)
{
    return floats_of_halves[(uint16_t)bits];
}

static inline uint32_t to_half(float value)
{
    return same_bits<uint16_t>((_Float16)value);
}

/* Calls add(index, left, right) for each of this lane's four sums, with the words of each of the four lanes
 * that feed it. A lane passes `size` words of the upper row, as many of the lower, and then the right
 * row's. */
template <unsigned size, class F> static inline void mma_in_warp(lane_words own, F add)
{
    const lane_words *all = exchange_in_warp(own);
    unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (unsigned i = 0; i < 4; i++)
        for (unsigned k = 0; k < 4; k++)
            add(i, all[4 * g + k].words + i / 2 * size, all[4 * (2 * t + i % 2) + k].words + 2 * size);
}

static inline void mma_s8(int (&sums)[4], uint32_t upper, uint32_t lower, uint32_t right)
{
    mma_in_warp<1>({{upper, lower, right}}, [&](unsigned i, const uint32_t *a, const uint32_t *b) {
        sums[i] = __dp4a((int)*a, (int)*b, sums[i]);
    });
}

static inline void mma_s8_wide(int (&sums)[4], uint2 upper, uint2 lower, uint2 right)
{
    mma_in_warp<2>({{upper.x, upper.y, lower.x, lower.y, right.x, right.y}},
                   [&](unsigned i, const uint32_t *a, const uint32_t *b) {
                       sums[i] = __dp4a((int)a[0], (int)b[0], __dp4a((int)a[1], (int)b[1], sums[i]));
                   });
}

static inline void mma_f16(float (&sums)[4], uint2 upper, uint2 lower, uint32_t right)
{
    mma_in_warp<2>({{upper.x, upper.y, lower.x, lower.y, right}},
                   [&](unsigned i, const uint32_t *a, const uint32_t *b) {
                       sums[i] += (from_half(a[0]) + from_half(a[1])) * from_half(*b) +
                                  (from_half(a[0] >> 16) + from_half(a[1] >> 16)) * from_half(*b >> 16);
                   });
}

template <bool full> static inline void mma_f32(float (&sums)[4], float2 upper, float2 lower, float2 right)
{
    const float values[] = {upper.x, upper.y, lower.x, lower.y, right.x, right.y};
    lane_words own;
    memcpy(&own, values, sizeof own);
    const uint32_t read = full ? ~0U : 0xffffe000;
    mma_in_warp<2>(own, [&](unsigned i, const uint32_t *a, const uint32_t *b) {
        sums[i] += __uint_as_float(a[0] & read) * __uint_as_float(b[0]) +
                   __uint_as_float(a[1] & read) * __uint_as_float(b[1]);
    });
}
