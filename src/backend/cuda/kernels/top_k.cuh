/* The few logits that a sampler needs, so that the rest stay on the GPU. */
#pragma once

#include "backend/cuda/kernels/warp.cuh"

/* Calls visit(value, column) for a thread's share of the row. */
template <class F> DEVICE void each_value(const sifting &job, F visit)
{
    enum { TOGETHER = 24 };
    NO_UNROLL
    for (uint32_t first = threadIdx.x; first < job.width; first += TOGETHER * THREADS_sift) {
        float values[TOGETHER];
        UNROLL
        for (uint32_t i = 0; i < TOGETHER; i++)
            values[i] = job.row[least(first + i * THREADS_sift, job.width - 1)];
        UNROLL
        for (uint32_t i = 0; i < TOGETHER; i++)
            if (first + i * THREADS_sift < job.width)
                visit(values[i], first + i * THREADS_sift);
    }
}

/* The row is dealt out to buckets. If `wanted` of their peaks reach a value, so do that many of the row. */
DEVICE void sift(const sifting &job)
{
    enum { BUCKET_LANES = 4 };
    __shared__ float peaks[SIFT_BUCKETS], bar;
    __shared__ uint32_t count;
    await_earlier_kernels();
    float own = -INFINITY;
    bool sound = true;
    each_value(job, [&](float value, uint32_t) {
        own = fmaxf(own, value);
        sound &= value < INFINITY;
    });
    float peak = peak_over(own, BUCKET_LANES);
    uint32_t bucket = threadIdx.x / BUCKET_LANES, ahead = 0;
    if (threadIdx.x % BUCKET_LANES == 0)
        peaks[bucket] = peak;
    if (threadIdx.x == 0)
        count = 0;
    __syncthreads();
    for (uint32_t i = threadIdx.x % BUCKET_LANES; i < SIFT_BUCKETS; i += BUCKET_LANES)
        ahead += peaks[i] > peak || (peaks[i] == peak && i < bucket);
    if (sum_over(ahead, BUCKET_LANES) == job.wanted - 1 && threadIdx.x % BUCKET_LANES == 0)
        bar = peak;
    __syncthreads();

    if (!sound)
        atomicAdd(&count, TOP_K_CAPACITY + 1U);
    float lowest = bar;
    if (own >= lowest)
        each_value(job, [&](float value, uint32_t column) {
            uint32_t place = value >= lowest ? atomicAdd(&count, 1U) : (uint32_t)TOP_K_CAPACITY;
            if (place < TOP_K_CAPACITY)
                job.result->found[place] = {column, value};
        });
    __syncthreads();
    if (threadIdx.x == 0)
        job.result->count = count;
}
