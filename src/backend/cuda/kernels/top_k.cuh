/* Top-k. It finds the few logits that a sampler needs, so that the rest stay on the GPU. */
#pragma once

#include "backend/cuda/kernels/warp.cuh"

/* Calls visit(value, column) for a thread's share of the row. */
template <class F> DEVICE void each_value(const top_k_args &args, F visit)
{
    enum { BATCH = 24 };
    NO_UNROLL
    for (uint32_t first = threadIdx.x; first < args.width; first += BATCH * THREADS_top_k) {
        float values[BATCH];
        UNROLL
        for (uint32_t i = 0; i < BATCH; i++)
            values[i] = args.row[min_of(first + i * THREADS_top_k, args.width - 1)];
        UNROLL
        for (uint32_t i = 0; i < BATCH; i++)
            if (first + i * THREADS_top_k < args.width)
                visit(values[i], first + i * THREADS_top_k);
    }
}

/* The row is split into buckets. At least k values reach the k-th largest of the buckets' maxima, so one more
 * sweep collects every value from that threshold up. A NaN or a positive infinity fails the search. */
DEVICE void top_k(const top_k_args &args)
{
    enum { BUCKET_LANES = 4 };
    __shared__ float maxima[TOP_K_BUCKETS], threshold;
    __shared__ uint32_t count;
    await_earlier_kernels();
    float own = -INFINITY;
    bool all_finite = true;
    each_value(args, [&](float value, uint32_t) {
        own = fmaxf(own, value);
        all_finite &= value < INFINITY;
    });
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

    if (!all_finite)
        atomicAdd(&count, TOP_K_CAPACITY + 1U);
    float lowest = threshold;
    if (own >= lowest)
        each_value(args, [&](float value, uint32_t column) {
            uint32_t place = value >= lowest ? atomicAdd(&count, 1U) : (uint32_t)TOP_K_CAPACITY;
            if (place < TOP_K_CAPACITY)
                args.result->entries[place] = {column, value};
        });
    __syncthreads();
    if (threadIdx.x == 0)
        args.result->count = count;
}
