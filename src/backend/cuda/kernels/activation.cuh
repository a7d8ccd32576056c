/* Activations and the rounding of a matmul's input. They repeat the CPU's arithmetic in cpu/simd step by
 * step, so that an expert has the same bits on both. */
#pragma once

#include "backend/cuda/kernels/warp.cuh"

/* As vec_exp. */
DEVICE float exact_exp(float x)
{
    const float rounder = __int_as_float(FLOAT_BASE_BITS);
    float clamped = min_of(max_of(x, -64.0F), 64.0F);
    float shifted = fmaf(clamped, 1.44269504F, rounder), n = shifted - rounder;
    float rest = fmaf(n, 2.12194440e-4F, fmaf(n, -0.693359375F, clamped)), power = 1.0F / 5040;
    const float taylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    UNROLL
    for (float coefficient : taylor)
        power = fmaf(power, rest, coefficient);
    return x > -64.0F ? __uint_as_float(__float_as_uint(power) + (__float_as_uint(shifted) << 23)) : 0;
}

DEVICE float exact_sigmoid(float x)
{
    return 1 / (1 + exact_exp(-x));
}

/* The last term keeps a NaN, which the sigmoid would hide. */
DEVICE float softcap(float x, float limit)
{
    return (2 * exact_sigmoid(x * (2 / limit)) - 1) * limit + 0 * x;
}

DEVICE float gated(float x, float value, uint32_t function)
{
    if (function == ACTIVATION_RELU || function == ACTIVATION_NONE)
        return (function == ACTIVATION_RELU ? max_of(0.0F, x) : x) * value;
    float inner = x;
    if (function == ACTIVATION_GELU_TANH) {
        inner = 1.59576912F * fmaf(0.044715F * x * x, x, x);
    } else if (function == ACTIVATION_CLAMPED_SILU) {
        x = min_of(CLAMPED_LIMIT, x);
        inner = CLAMPED_SLOPE * x;
        value = max_of(-CLAMPED_LIMIT, min_of(CLAMPED_LIMIT, value)) + 1;
    } else if (function == ACTIVATION_ROOT_SIGMOID) {
        inner = copysignf(sqrtf(max_of(ROOT_FLOOR, fabsf(x))), x);
    }
    bool only_gates = function == ACTIVATION_SIGMOID || function == ACTIVATION_ROOT_SIGMOID;
    return (only_gates ? 1 : x) * exact_sigmoid(inner) * value;
}

/* The rare activations are kept out of line, since they would multiply the code of every caller. */
static __device__ __noinline__ float activate_rare(float gate, float up, mlp_activation a)
{
    if (a.limit != 0)
        return gated(min_of(a.limit, gate), max_of(-a.limit, min_of(a.limit, up)), ACTIVATION_SILU);
    if (a.gate_cap == 0)
        return gated(gate, up, a.function);
    up = a.up_cap != 0 ? softcap(up, a.up_cap) : up;
    return softcap(gate, a.gate_cap) * gated(gate, up, ACTIVATION_SIGMOID);
}

template <unsigned count>
DEVICE void activate(float (&out)[count], const float (&gates)[count], const float (&ups)[count],
                     const mlp_activation &a)
{
    if (a.function == ACTIVATION_SILU && a.limit == 0 && a.gate_cap == 0) {
        UNROLL
        for (unsigned i = 0; i < count; i++)
            out[i] = gated(gates[i], ups[i], ACTIVATION_SILU);
    } else {
        UNROLL
        for (unsigned i = 0; i < count; i++)
            out[i] = activate_rare(gates[i], ups[i], a);
    }
}

/* Eight columns of a row, from a multiple of eight on, each `step` floats after the last. Those past the
 * row's end are zero. */
DEVICE void load_eight(float (&out)[8], const float *row, uint32_t width, uint32_t column, uint32_t step = 1)
{
    if (step == 1 && column + 8 <= width && (uintptr_t)row % sizeof(float4) == 0) {
        float4 a = *(const float4 *)(row + column), b = *(const float4 *)(row + column + 4);
        out[0] = a.x, out[1] = a.y, out[2] = a.z, out[3] = a.w;
        out[4] = b.x, out[5] = b.y, out[6] = b.z, out[7] = b.w;
        return;
    }
    UNROLL
    for (unsigned i = 0; i < 8; i++)
        out[i] = column + i < width ? row[(column + i) * step] : 0;
}

/* Eight columns of an assignment's `inner`, from its row of gate and up. */
DEVICE void load_inner(float (&out)[8], const inner_args &args, const float *gate_up, uint32_t assignment,
                       uint32_t expert, uint32_t column)
{
    float both[2][8];
    UNROLL
    for (unsigned side = 0; side < 2; side++)
        load_eight(both[side], gate_up + side * args.layout.up_offset, args.size, column, args.layout.step);
    if (args.weights) {
        float weight = args.weights[assignment];
        UNROLL
        for (unsigned i = 0; i < 16; i++)
            both[i / 8][i % 8] *= weight;
    }
    UNROLL
    for (unsigned side = 0; side < 2; side++)
        if (args.biases[side]) {
            float biases[8];
            load_eight(biases, args.biases[side] + (size_t)expert * args.size, args.size, column);
            UNROLL
            for (unsigned i = 0; i < 8; i++)
                both[side][i] += biases[i];
        }
    activate(out, both[0], both[1], args.activation);
}

/* A warp quantizes a super-block, of which a lane has eight columns in a row. There is one scale for all, or
 * one for each group. */
DEVICE void quantize_block(gpu_q8_block &out, const float (&x)[8], bool one_scale)
{
    const unsigned lane = lane_index(), quarter = lane % 4;
    /* Compared as integers, a NaN is the largest. It counts as infinite. */
    uint32_t largest = 0;
    UNROLL
    for (float value : x)
        largest = max_of(largest, __float_as_uint(value) & 0x7fffffff);
    largest = min_of(largest, __float_as_uint(INFINITY));
    float amax = one_scale ? __uint_as_float(warp_max_u32(largest)) : warp_max(__uint_as_float(largest), 4);
    float inverse = amax > 1e-30F ? 127 / amax : 0;
    uint32_t words[2] = {};
    UNROLL
    for (unsigned i = 0; i < 8; i++) {
        float rounded = fmaxf(x[i] * inverse, -127.0F) + __int_as_float(FLOAT_BASE_BITS);
        words[i / 4] |= (__float_as_uint(rounded) & 255) << i % 4 * 8;
    }
    int sum = warp_sum(__dp4a((int)words[0], 0x01010101, __dp4a((int)words[1], 0x01010101, 0)), 2);
    UNROLL
    for (unsigned i = 0; i < 2; i++)
        out.words[lane / 4][(quarter % 2 * 2 + i) * 2 + quarter / 2] = words[i];
    out.sum_parts[lane / 8][lane % 2][lane / 2 % 4] = (int8_t)(lane % 2 ? sum >> 7 : sum & 127);
    if (lane % 2 == 0)
        out.sums[lane / 2] = (int16_t)sum;
    if (quarter == 1)
        out.scales[lane / 4] = amax / 127;
}
