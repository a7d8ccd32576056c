/* Recurrences run their rows in order, and share out columns. */
#pragma once

#include "backend/cuda/kernels/warp.cuh"

DEVICE void convolve(const conv1d &c)
{
    enum { TAPS = CONV_KERNEL_LIMIT };
    await_earlier_kernels();
    size_t column = blockIdx.x * blockDim.x + threadIdx.x, width = c.input.width;
    if (column >= width)
        return;
    /* The taps in use are the last ones, so that every index is a constant. */
    unsigned unused = TAPS - c.kernel_size;
    float window[TAPS] = {}, weights[TAPS] = {}, bias = c.bias ? ((const float *)c.bias)[column] : 0;
    UNROLL
    for (unsigned t = 0; t < TAPS; t++) {
        if (t >= unused)
            weights[t] = ((const float *)c.weights)[(t - unused) * width + column];
        if (t > unused)
            window[t] = ((const float *)c.from)[(t - unused - 1) * width + column];
    }
    for (uint32_t row = 0; row < c.input.count; row++) {
        float sum = bias;
        UNROLL
        for (unsigned t = 0; t < TAPS; t++) {
            window[t] = t + 1 < TAPS ? window[t + 1] : row_at(c.input, row)[column];
            sum = t >= unused ? fmaf(window[t], weights[t], sum) : sum;
        }
        row_at(c.output, row)[column] = c.then_silu ? sum * sigmoid(sum) : sum;
    }
    UNROLL
    for (unsigned t = 0; t < TAPS; t++)
        if (t > unused)
            ((float *)c.to)[(t - unused - 1) * width + column] = window[t];
}

DEVICE float inverse_length(const float *vector, uint32_t size)
{
    float sum = 0;
    for (uint32_t i = lane_index(); i < size; i += WARP)
        sum = fmaf(vector[i], vector[i], sum);
    return 1 / sqrtf(sum_over(sum, WARP) + 1e-6F);
}

/* Over the block's warps, lane by lane. */
DEVICE float sum_over_warps(float value)
{
    __shared__ float strands[STRANDS][WARP];
    __syncthreads();
    strands[warp_index()][lane_index()] = value;
    __syncthreads();
    return join_strands(&strands[0][lane_index()], WARP);
}

/* A block takes 32 columns of one head's state, and its warps take that state's rows in turn. */
DEVICE void recur(const ssm_scan &r)
{
    await_earlier_kernels();
    const ssm_shape shape = r.shape;
    const bool delta = shape.rule == SSM_GATED_DELTA;
    uint32_t head = blockIdx.y, column = blockIdx.x * WARP + lane_index();
    uint32_t key_head = shape.tiled ? head % shape.key_heads : head / (shape.value_heads / shape.key_heads);
    uint32_t depth = column < shape.value_dim ? shape.key_dim : 0;
    size_t start = (size_t)head * shape.value_dim * shape.key_dim + column;
    const float *from = (const float *)r.from + start;
    float *state = (float *)r.to + start;
    float rate = ((const float *)r.rates)[head], bias = ((const float *)r.decay_bias)[head];
    rate = shape.negative_rates ? -rate : expf(rate);

    for (uint32_t row = 0; row < r.values.count; row++, from = state) {
        const float *query = row_at(r.queries, row) + key_head * shape.key_dim;
        const float *key = row_at(r.keys, row) + key_head * shape.key_dim;
        float value = depth ? row_at(r.values, row)[head * shape.value_dim + column] : 0;
        float time = softplus(row_at(r.decay, row)[head] + bias), decay = expf(-rate * time);
        float written = value * time, key_scale = 1, query_scale = 1, sum = 0;
        if (delta) {
            key_scale = inverse_length(key, shape.key_dim);
            query_scale = inverse_length(query, shape.key_dim) / sqrtf((float)shape.key_dim);
            UNROLL_BY_8
            for (uint32_t k = warp_index(); k < depth; k += STRANDS)
                sum = fmaf(from[k * shape.value_dim], key[k] * key_scale, sum);
            written = (value - sum_over_warps(sum) * decay) * sigmoid(row_at(r.beta, row)[head]);
            sum = 0;
        }
        UNROLL_BY_4
        for (uint32_t k = warp_index(); k < depth; k += STRANDS) {
            float now = fmaf(written, key[k] * key_scale, from[k * shape.value_dim] * decay);
            sum = fmaf(now, query[k] * query_scale, sum);
            state[k * shape.value_dim] = now;
        }
        sum = sum_over_warps(sum);
        if (depth && warp_index() == 0)
            row_at(r.output, row)[head * shape.value_dim + column] =
                delta ? sum : fmaf(value, ((const float *)r.skips)[head], sum);
    }
}
