/* The kernels that take any weights as floats. */
#pragma once

#include "backend/cuda/kernels/unpack.cuh"

DEVICE void decode_rows(const decoding &job)
{
    await_earlier_kernels();
    const matrix_view &m = job.weights;
    for (uint32_t column = 8 * threadIdx.x; column < m.columns; column += 8 * blockDim.x) {
        float values[8] = {};
        decode_eight(values, m, row_of(m, blockIdx.x), column);
        UNROLL
        for (unsigned i = 0; i < 8; i++)
            if (column + i < m.columns)
                row_at(job.output, blockIdx.x)[column + i] = values[i];
    }
}

/* A block takes TRANSPOSED_COLUMNS columns, and its warps take the rows in turn. */
DEVICE void multiply_transposed(const transposed_job &job)
{
    __shared__ float strands[STRANDS][TRANSPOSED_COLUMNS];
    await_earlier_kernels();
    const matrix_view &m = job.weights;
    uint32_t first = blockIdx.y * TRANSPOSED_INPUTS, count = job.outputs->count;
    const float *inputs[TRANSPOSED_INPUTS];
    UNROLL
    for (unsigned i = 0; i < TRANSPOSED_INPUTS; i++) {
        uint32_t input = least(first + i, count - 1);
        inputs[i] = row_at(job.input, job.picks ? job.picks[input] : input);
    }
    float sums[TRANSPOSED_INPUTS][8] = {};
    uint32_t column = blockIdx.x * TRANSPOSED_COLUMNS + 8 * lane_index();
    NO_UNROLL
    for (uint32_t row = warp_index(); row < m.rows && column < m.columns; row += STRANDS) {
        float values[8] = {};
        decode_eight(values, m, row_of(m, row), column);
        UNROLL
        for (unsigned i = 0; i < 8 * TRANSPOSED_INPUTS; i++)
            sums[i / 8][i % 8] = fmaf(values[i % 8], inputs[i / 8][row], sums[i / 8][i % 8]);
    }
    column = blockIdx.x * TRANSPOSED_COLUMNS + threadIdx.x;
    UNROLL
    for (unsigned i = 0; i < TRANSPOSED_INPUTS; i++) {
        UNROLL
        for (unsigned c = 0; c < 8; c++)
            strands[warp_index()][8 * lane_index() + c] = sums[i][c];
        __syncthreads();
        if (first + i < count && column < m.columns)
            row_at(job.outputs[column % job.ways], first + i)[column / job.ways] =
                join_strands(&strands[0][threadIdx.x], TRANSPOSED_COLUMNS);
        __syncthreads();
    }
}
