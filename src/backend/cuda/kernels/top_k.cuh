/* Top-k. It finds the few logits that a sampler needs, so that the rest stay on the GPU.
 *
 * The row is split into buckets. At least k values reach the k-th largest of the buckets' maxima, so it is
 * enough to collect every value from that threshold up. A NaN or a positive infinity fails the search. */
#pragma once

#include "backend/cuda/kernels/warp.cuh"

/* Calls visit(value, column) for a thread's share of one slice of the row. */
template <class F> DEVICE void each_value(const top_k_args &args, uint32_t slice, F visit)
{
    enum { BATCH = 8, STEP = (int)TOP_K_SLICES * THREADS_top_k };
    NO_UNROLL
    for (uint32_t first = slice * THREADS_top_k + threadIdx.x; first < args.width; first += BATCH * STEP) {
        float values[BATCH];
        UNROLL
        for (uint32_t i = 0; i < BATCH; i++)
            values[i] = args.row[min_of(first + i * STEP, args.width - 1)];
        UNROLL
        for (uint32_t i = 0; i < BATCH; i++)
            if (first + i * STEP < args.width)
                visit(values[i], first + i * STEP);
    }
}

/* A block takes a slice. A NaN counts as infinite. */
DEVICE void slice_maxima(const top_k_args &args)
{
    await_earlier_kernels();
    float own = -INFINITY;
    each_value(args, blockIdx.x, [&](float value, uint32_t) { own = fmaxf(own, fminf(value, INFINITY)); });
    args.maxima[blockIdx.x * THREADS_top_k + threadIdx.x] = own;
}

DEVICE void top_k(const top_k_args &args)
{
    enum { BUCKET_LANES = 4 };
    __shared__ float maxima[TOP_K_BUCKETS], threshold;
    __shared__ uint32_t count;
    await_earlier_kernels();
    float slices[TOP_K_SLICES], own = -INFINITY;
    UNROLL
    for (unsigned i = 0; i < TOP_K_SLICES; i++) {
        slices[i] = args.maxima[i * THREADS_top_k + threadIdx.x];
        own = fmaxf(own, slices[i]);
    }
    float bucket_max = warp_max(own, BUCKET_LANES);
    uint32_t bucket = threadIdx.x / BUCKET_LANES, rank = 0;
    if (threadIdx.x % BUCKET_LANES == 0)
        maxima[bucket] = bucket_max;
    if (threadIdx.x == 0)
        count = 0;
    __syncthreads();
    for (uint32_t i = threadIdx.x % BUCKET_LANES; i < TOP_K_BUCKETS; i += BUCKET_LANES)
        rank += maxima[i] > bucket_max || (maxima[i] == bucket_max && i < bucket);
    if (warp_sum(rank, BUCKET_LANES) == args.k - 1 && threadIdx.x % BUCKET_LANES == 0)
        threshold = bucket_max;
    __syncthreads();

    if (own == INFINITY)
        atomicAdd(&count, TOP_K_CAPACITY + 1U);
    float lowest = threshold;
    uint32_t reaching = 0;
    UNROLL
    for (unsigned i = 0; i < TOP_K_SLICES; i++)
        reaching |= (uint32_t)(slices[i] >= lowest) << i;
    for (; reaching; reaching &= reaching - 1)
        each_value(args, __popc(~reaching & (reaching - 1)), [&](float value, uint32_t column) {
            uint32_t place = value >= lowest ? atomicAdd(&count, 1U) : (uint32_t)TOP_K_CAPACITY;
            if (place < TOP_K_CAPACITY)
                args.result->entries[place] = {column, value};
        });
    __syncthreads();
    if (threadIdx.x == 0)
        args.result->count = count;
}
