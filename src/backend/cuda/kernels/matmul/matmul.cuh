/* What the matmul kernels share: finding a block's weights and inputs, and the arithmetic of quantized
 * weights.
 *
 * That arithmetic is cpu/reference/matmul.c's. A block of weights gives exact integers, which become one
 * term, and a row's terms are added in order. So the terms may be worked out in any order and by any means,
 * and every kernel has the CPU's bits. */
#pragma once

#include "backend/cuda/kernels/activation.cuh"
#include "backend/cuda/kernels/matmul/unpack.cuh"

/* A block's matrix, and its `count` inputs from number `first` on. */
struct matmul_block {
    matrix_view weights;
    uint32_t first, count, expert;
};

DEVICE bool find_expert(matmul_block &b, const matmul_list &list, uint32_t tile)
{
    const expert_groups &groups = list.groups;
    if (groups.tiles) {
        b.expert = load_uncached(&groups.tiles[tile].expert);
        b.first = load_uncached(&groups.tiles[tile].first);
        b.count = load_uncached(&groups.tiles[tile].count);
    } else {
        b.expert = load_uncached(&groups.ids[tile]);
        b.first = tile;
        b.count = 1;
    }
    const buffer *const *planes = groups.table[b.expert].data + list.matmuls[blockIdx.z].matrix;
    auto plane = [&](unsigned index) {
        return (const uint8_t *)load_uncached(planes + index * EXPERT_MATRICES);
    };
    matrix_view &m = b.weights;
    m.data = plane(PLANE_VALUES);
    m.scales = plane(PLANE_SCALES);
    m.biases = plane(PLANE_BIASES);
    m.aligned &= (uintptr_t)m.data % 16 == 0;
    return b.count && m.data;
}

/* Returns false if the block has nothing to do. */
DEVICE bool find_block(matmul_block &b, const matmul_list &list, uint32_t tile)
{
    const matmul_args &args = list.matmuls[blockIdx.z];
    b.weights = args.weights;
    if (!list.groups.table) {
        b.first = tile * list.tile_inputs;
        b.count = min_of(args.inputs - b.first, list.tile_inputs);
        return b.first < args.inputs;
    }
    if (!list.groups.settled) {
        if (uint32_t at = threadIdx.x * CACHE_LINE; !tile && at < list.groups.experts * sizeof(loaded_expert))
            prefetch((const uint8_t *)list.groups.table + at);
        await_earlier_kernels();
    }
    return find_expert(b, list, tile);
}

/* For experts this is an assignment. An input past the block's last stands for that one. */
DEVICE uint32_t output_row(const matmul_list &list, const matmul_block &b, uint32_t input)
{
    uint32_t index = b.first + min_of(input, b.count - 1);
    return list.groups.tiles ? list.groups.order[index] : index;
}

DEVICE const uint8_t *input_of(const matmul_list &list, uint32_t output_row)
{
    const matmul_args &args = list.matmuls[blockIdx.z];
    return args.input +
           (size_t)(list.fan_out > 1 ? output_row / list.fan_out : output_row) * args.input_bytes;
}

DEVICE float *output_of(const matmul_list &list, uint32_t output_row)
{
    return list.matmuls[blockIdx.z].output + (size_t)output_row * list.matmuls[blockIdx.z].output_stride;
}

/* Where a block's inputs and outputs are, for shared memory. */
template <unsigned count> struct block_rows {
    const uint8_t *inputs[count];
    uint32_t outputs[count];
};

template <unsigned count>
DEVICE void list_rows(block_rows<count> &rows, const matmul_list &list, const matmul_block &b)
{
    if (threadIdx.x < count) {
        rows.outputs[threadIdx.x] = output_row(list, b, threadIdx.x);
        rows.inputs[threadIdx.x] = input_of(list, rows.outputs[threadIdx.x]);
    }
    __syncthreads();
}

/* Weights lie at any address, and their blocks have odd sizes. So a block copies some columns of its rows to
 * shared memory in whole 16-byte units, and unpacks them from there. */
struct weight_stage {
    uint8_t *memory; /* [rows, pitch] */
    uint32_t pitch, first_row, rows;
    uint32_t column; /* the first that it holds: a multiple of SUPER_COLUMNS */
};

DEVICE const uint8_t *staged_from(const matrix_view &m, const weight_stage &stage, uint32_t row)
{
    return m.data + (size_t)min_of(stage.first_row + row, m.rows - 1) * m.row_bytes +
           stage.column / SUPER_COLUMNS * m.super_bytes;
}

/* Starts the copies of up to `columns` columns. `lanes` threads take a row. */
template <unsigned lanes>
DEVICE void stage_weights(const matrix_view &m, const weight_stage &stage, uint32_t columns)
{
    uint32_t bytes = min_of(columns / SUPER_COLUMNS * m.super_bytes,
                            m.row_bytes - stage.column / SUPER_COLUMNS * m.super_bytes);
    NO_UNROLL
    for (uint32_t row = threadIdx.x / lanes; row < stage.rows; row += blockDim.x / lanes) {
        const uint8_t *from = staged_from(m, stage, row);
        uint32_t lead = (uintptr_t)from % 16;
        NO_UNROLL
        for (uint32_t at = threadIdx.x % lanes * 16; at < lead + bytes; at += lanes * 16)
            copy_async(stage.memory + row * stage.pitch + at, from - lead + at);
    }
}

DEVICE weight_row staged_row(const matrix_view &m, const weight_stage &stage, uint32_t row)
{
    weight_row staged = row_of(m, stage.first_row + row);
    staged.data = stage.memory + row * stage.pitch + (uintptr_t)staged_from(m, stage, row) % 16;
    staged.first_group = stage.column / GROUP;
    return staged;
}

/* What a block of weights adds to a row's sum: value * factor, in one fused step. */
struct alignas(8) term {
    float value, factor;
};

DEVICE term term_with_mins(float dot, float min_dot, float d, float dmin, float input_scale)
{
    return {fmaf(dot, d, min_dot * -dmin), input_scale};
}

DEVICE term plain_term(float dot, float d, float input_scale)
{
    return {dot, d * input_scale};
}

/* NVFP4's scaled dot product may not fit 32 bits. Each half's is exact as a float, so this rounds once. */
DEVICE term nvfp4_term(float first, float second, float first_scale, float second_scale, float input_scale)
{
    return plain_term(fmaf(second, second_scale, fmaf(first, first_scale, 0)), NVFP4_UNIT, input_scale);
}

DEVICE float add_term(float sum, term t)
{
    return fmaf(t.value, t.factor, sum);
}
