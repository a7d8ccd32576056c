/* Reading and writing the slots of a KV page. arguments.h has the layout. */
#pragma once

#include "backend/cuda/kernels/warp.cuh"

/* One head's vector, spread over a warp: column c is in lane c % WARP. Columns past its end are zero. */
template <unsigned max_dim> struct head_row {
    float at[max_dim / WARP];
};

/* Calls visit(value, column) for a lane's part of the first `width` columns, rounded up to a whole warp. */
template <unsigned max_dim, class F> DEVICE void each_column(head_row<max_dim> &row, uint32_t width, F visit)
{
    UNROLL
    for (unsigned j = 0; j < max_dim / WARP; j++)
        if (j * WARP < width)
            visit(row.at[j], j * WARP + lane_index());
}

template <unsigned max_dim = HEAD_DIM_LIMIT>
DEVICE head_row<max_dim> load_head(const float *from, uint32_t size)
{
    head_row<max_dim> row;
    UNROLL
    for (unsigned j = 0; j < max_dim / WARP; j++)
        row.at[j] = j * WARP + lane_index() < size ? from[j * WARP + lane_index()] : 0;
    return row;
}

/* The Hadamard transform of a quantized cache. See hadamard in cpu/attention.c. */
template <unsigned max_dim> DEVICE void hadamard(head_row<max_dim> &row, gpu_kv_layout kv)
{
    if (kv.bits == 16)
        return;
    uint32_t order = kv.width & -kv.width;
    float norm = 1 / sqrtf((float)order);
    each_column(row, kv.width, [&](float &x, uint32_t column) {
        x *= norm;
        NO_UNROLL
        for (unsigned distance = 1; distance < WARP; distance *= 2) {
            float other = shuffle_xor(x, distance);
            x = column & distance ? other - x : x + other;
        }
    });
    UNROLL
    for (unsigned step = 1; 2 * step * WARP <= max_dim; step *= 2) {
        UNROLL
        for (unsigned j = 0; j + step < max_dim / WARP; j++)
            if (!(j & step) && step * WARP < order) {
                float a = row.at[j], b = row.at[j + step];
                row.at[j] = a + b;
                row.at[j + step] = a - b;
            }
    }
}

/* Where one slot's key or value is. */
struct kv_ref {
    uint8_t *codes;
    uint16_t *scales;
};

DEVICE kv_ref kv_ref_at(const void *page, gpu_kv_layout kv, uint32_t head, uint32_t side, uint32_t slot)
{
    uint8_t *start = (uint8_t *)page + (size_t)(head * kv.sides + side) * kv.side_bytes;
    uint32_t row_bytes = kv.width * kv.bits / 8;
    return {start + slot * row_bytes,
            (uint16_t *)(start + PAGE_TOKENS * row_bytes) + slot * (kv.width / KV_GROUP)};
}

DEVICE float nearest_code(float value, float limit)
{
    return rintf(fminf(fmaxf(value, -limit), limit - 1));
}

/* The scale for a warp's 32 values, chosen as the CPU's best_scale does. Each of 16 lanes tries one. */
static __device__ __noinline__ float best_scale(float x, float limit)
{
    float high = warp_max(fmaxf(x, 0), WARP), low = warp_max(fmaxf(-x, 0), WARP);
    unsigned trial = lane_index() % 16;
    float overshoot = (trial < 14 ? 2.0F * trial - 16 : 3.0F * trial - 29) / 10;
    float inverse = (overshoot + limit) / (high > low ? -high : low), products = 0, squares = 0;
    for (unsigned i = 0; i < KV_GROUP; i++) {
        float value = __shfl_sync(~0U, x, i), code = nearest_code(value * inverse, limit);
        products = fmaf(code, value, products);
        squares = fmaf(code, code, squares);
    }
    float scale = products / squares, gain = scale * products;
    float first_best = -warp_max(gain == warp_max(gain, 16) ? -(float)trial : -15.0F, 16);
    scale = __shfl_sync(~0U, scale, (int)first_best);
    return fmaxf(high, low) > 1e-9F ? scale : 0;
}

DEVICE void quantize_kv(kv_ref to, const float *head, gpu_kv_layout kv)
{
    auto row = load_head(head, kv.head_dim);
    hadamard(row, kv);
    float limit = 1 << (kv.bits - 1);
    each_column(row, kv.width, [&](float x, uint32_t column) {
        x = clamp_to_half(x);
        uint32_t half = to_half(best_scale(x, limit));
        float scale = from_half(half);
        int code = (int)nearest_code(x * (scale != 0 ? 1 / scale : 0), limit),
            neighbour = shuffle_xor(code, 1);
        if (kv.bits == 8)
            to.codes[column] = code;
        else if (column % 2 == 0)
            to.codes[column / 2] = (code & 15) | (neighbour & 15) << 4;
        if (lane_index() == 0)
            to.scales[column / KV_GROUP] = half;
    });
}

DEVICE void copy_kv(kv_ref to, kv_ref from, gpu_kv_layout kv)
{
    for (uint32_t i = lane_index(); i < kv.width * kv.bits / 32U; i += WARP)
        ((uint32_t *)to.codes)[i] = ((const uint32_t *)from.codes)[i];
    if (kv.bits < 16 && lane_index() < kv.width / (unsigned)KV_GROUP)
        to.scales[lane_index()] = from.scales[lane_index()];
}

/* Four columns, from a multiple of four on, as halves. */
template <bool quantized> DEVICE uint2 load_four(kv_ref from, gpu_kv_layout kv, uint32_t column)
{
    if (!quantized)
        return ((const uint2 *)from.codes)[column / 4];
    uint32_t codes = kv.bits == 8 ? ((const uint32_t *)from.codes)[column / 4]
                                  : ((const uint16_t *)from.codes)[column / 4];
    float scale = from_half(from.scales[column / KV_GROUP]);
    auto half = [&](unsigned i) {
        int code = (int)(codes << (32 - (i + 1) * kv.bits)) >> (32 - kv.bits);
        return to_half(clamp_to_half(code * scale));
    };
    return {half(0) | half(1) << 16, half(2) | half(3) << 16};
}
