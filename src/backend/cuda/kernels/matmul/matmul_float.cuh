/* Matmuls whose bits differ from the CPU's: those with float weights, and with transposed ones. Eight warps
 * each make a partial sum, and a fixed tree adds those. */
#pragma once

#include "backend/cuda/kernels/matmul/matmul.cuh"

/* Weights can be prefetched while the previous kernel finishes. */
DEVICE void prefetch_rows(const matrix_view &m, uint32_t first, uint32_t count)
{
    const uint8_t *start = m.data + (size_t)first * m.row_bytes;
    size_t bytes = (size_t)min_of(count, m.rows - first) * m.row_bytes;
    for (size_t at = threadIdx.x * CACHE_LINE; at < bytes; at += blockDim.x * CACHE_LINE)
        prefetch(start + at);
}

/* One warp's partial sums for [16 * m_tiles] weight rows by [8 * n_tiles] inputs. */
template <unsigned m_tiles, unsigned n_tiles> struct mma_tile {
    float sums[n_tiles][m_tiles][4];
};

/* Adds the warps' partial sums, and stores the block's output. */
template <unsigned m_tiles, unsigned n_tiles>
DEVICE void reduce_tiles(const matmul_list &list, const matmul_block &b, const uint32_t *outputs,
                         const mma_tile<m_tiles, n_tiles> &own)
{
    constexpr unsigned height = 16 * m_tiles, pitch = height + 4;
    __shared__ float partial_sums[PARTIAL_SUMS][8][pitch];
    unsigned g = lane_index() / 4, t = lane_index() % 4;
    UNROLL
    for (unsigned n = 0; n < n_tiles; n++) {
        if (8 * n >= b.count)
            break;
        UNROLL
        for (unsigned i = 0; i < 4 * m_tiles; i++)
            partial_sums[warp_index()][2 * t + i % 2][8 * (i / 2) + g] = own.sums[n][i / 4][i % 4];
        __syncthreads();
        unsigned input = threadIdx.x / height, row = threadIdx.x % height;
        if (input < 8 && 8 * n + input < b.count && blockIdx.x * height + row < b.weights.rows)
            output_of(list, outputs[8 * n + input])[blockIdx.x * height + row] =
                add_partial_sums(&partial_sums[0][input][row], 8 * pitch) * multiplier_of(b.weights);
        __syncthreads();
    }
}

/* One group's products. Summing them from zero keeps a group's instructions from waiting for the last one's.
 */
template <bool full, unsigned m_tiles>
DEVICE void mma_float_group(float (&fresh)[m_tiles][4], const float (&left)[2 * m_tiles][8],
                            const float (&right)[8])
{
    UNROLL
    for (unsigned i = 0; i < 4 * m_tiles; i++) {
        const float *upper = left[i % m_tiles * 2], *lower = left[i % m_tiles * 2 + 1];
        unsigned c = i / m_tiles * 2;
        mma_f32<full>(fresh[i % m_tiles], {upper[c], upper[c + 1]}, {lower[c], lower[c + 1]},
                      {right[c], right[c + 1]});
    }
}

/* Float weights take float inputs, and use the tensor cores however few the inputs are. Group g of a row's
 * columns goes to warp g % PARTIAL_SUMS. */
template <unsigned m_tiles, unsigned n_tiles> DEVICE void matmul_float_tile(const matmul_list &list)
{
    __shared__ block_rows<8 * n_tiles> rows;
    matmul_block b;
    bool busy = find_block(b, list, blockIdx.y) && blockIdx.x * 16 * m_tiles < b.weights.rows;
    const matrix_view &m = b.weights;
    if (busy && (blockIdx.y == 0 || list.groups.table))
        prefetch_rows(m, blockIdx.x * 16 * m_tiles, 16 * m_tiles);
    await_earlier_kernels();
    if (!busy)
        return;
    list_rows(rows, list, b);
    unsigned g = lane_index() / 4, t = lane_index() % 4;
    weight_row weights[2 * m_tiles];
    UNROLL
    for (unsigned i = 0; i < 2 * m_tiles; i++)
        weights[i] = row_of(m, blockIdx.x * 16 * m_tiles + 8 * i + g);
    mma_tile<m_tiles, n_tiles> own = {};
    with_float_type(m, [&](auto k) {
        /* A matvec is bound by the memory's latency, so it loads several groups at once. */
        constexpr unsigned batch = n_tiles == 1 && k.aligned ? 4 : 1, stride = PARTIAL_SUMS * GROUP;
        NO_UNROLL
        for (uint32_t first = warp_index() * GROUP; first < m.columns; first += batch * stride) {
            float left[batch][2 * m_tiles][8], right[batch][8];
            UNROLL
            for (unsigned i = 0; i < batch * 2 * m_tiles; i++)
                unpack_floats<k.type, k.aligned>(left[i % batch][i / batch], weights[i / batch].data,
                                                 m.columns, first + i % batch * stride + 8 * t);
            UNROLL
            for (unsigned n = 0; n < n_tiles; n++) {
                if (n && 8 * n >= b.count)
                    break;
                UNROLL
                for (unsigned j = 0; j < batch; j++)
                    unpack_floats<DTYPE_F32, k.aligned>(right[j], rows.inputs[8 * n + g], m.columns,
                                                        first + j * stride + 8 * t);
                UNROLL
                for (unsigned j = 0; j < batch; j++) {
                    float fresh[m_tiles][4] = {};
                    mma_float_group<k.type == DTYPE_F32>(fresh, left[j], right[j]);
                    UNROLL
                    for (unsigned i = 0; i < 4 * m_tiles; i++)
                        own.sums[n][i / 4][i % 4] += fresh[i / 4][i % 4];
                }
            }
        }
    });
    reduce_tiles(list, b, rows.outputs, own);
}

DEVICE void matvec_float(const matmul_list &list)
{
    matmul_float_tile<FLOAT_MATVEC_ROWS / 16, FLOAT_MATVEC_INPUTS / 8>(list);
}

/* One partial sum of a band, for thread 4 lane + i: that lane's sum i, as primitives.cuh has them. The warps
 * share the groups, whose weights they load before the earlier kernels have ended. */
DEVICE float split_partial_sum(const matrix_view &m, const uint8_t *input, uint32_t first_row,
                               uint32_t partial)
{
    enum { WARPS = THREADS_matvec_float_split / WARP, BATCH = 5, STRIDE = WARPS * (int)PARTIAL_SUMS * GROUP };
    __shared__ float4 products[BATCH * WARPS][WARP];
    const float *terms = (const float *)products + threadIdx.x % SPLIT_OUTPUTS;
    float sum = 0;
    with_float_type(m, [&](auto k) {
        NO_UNROLL
        for (uint32_t first = 0; first < m.columns; first += BATCH * STRIDE) {
            uint32_t column = first + (warp_index() * PARTIAL_SUMS + partial) * GROUP + lane_index() % 4 * 8;
            uint32_t steps = min_of<uint32_t>(divide_up_32(m.columns - first, STRIDE), BATCH);
            float left[BATCH][2][8], right[BATCH][8];
            UNROLL
            for (unsigned i = 0; i < 2 * BATCH; i++)
                unpack_floats<k.type, k.aligned>(left[i / 2][i % 2],
                                                 row_of(m, first_row + i % 2 * 8 + lane_index() / 4).data,
                                                 m.columns, column + i / 2 * STRIDE);
            await_earlier_kernels();
            UNROLL
            for (unsigned j = 0; j < BATCH; j++)
                unpack_floats<DTYPE_F32, k.aligned>(right[j], input, m.columns, column + j * STRIDE);
            UNROLL
            for (unsigned j = 0; j < BATCH && j < steps; j++) {
                float fresh[1][4] = {};
                mma_float_group<k.type == DTYPE_F32>(fresh, left[j], right[j]);
                products[j * WARPS + warp_index()][lane_index()] = {fresh[0][0], fresh[0][1], fresh[0][2],
                                                                    fresh[0][3]};
            }
            __syncthreads();
            UNROLL_BY_8
            for (uint32_t group = 0; group < steps * WARPS; group++)
                sum += terms[group * SPLIT_OUTPUTS];
            __syncthreads();
        }
    });
    return sum;
}

/* matvec_float, with the same bits, for a matrix of so few rows that most SMs would have no block, such as a
 * router. Each partial sum of a band has a block, and the last of them to finish adds them up. */
DEVICE void matvec_float_split(const matmul_list &list)
{
    __shared__ bool is_last;
    const uint32_t first_row = blockIdx.x / PARTIAL_SUMS * FLOAT_MATVEC_ROWS,
                   partial = blockIdx.x % PARTIAL_SUMS;
    const uint32_t band = ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) / PARTIAL_SUMS;
    matmul_block b;
    if (!find_block(b, list, blockIdx.y) || first_row >= b.weights.rows)
        return await_earlier_kernels();
    float sum = split_partial_sum(b.weights, input_of(list, output_row(list, b, lane_index() / 4)), first_row,
                                  partial);

    const uint32_t output = threadIdx.x, row = first_row + output / 16 + output / 2 % 2 * 8;
    const uint32_t input = output / 4 % 4 * 2 + output % 2;
    const bool wanted = output < SPLIT_OUTPUTS && input < b.count && row < b.weights.rows;
    float *sums = list.partial_sums + band * PARTIAL_SUMS * SPLIT_OUTPUTS + output;
    if (wanted)
        sums[partial * SPLIT_OUTPUTS] = sum;
    __syncthreads();
    if (threadIdx.x == 0)
        is_last = arrives_last(&list.finished[band], PARTIAL_SUMS);
    __syncthreads();
    if (!is_last || !wanted)
        return;
    float all[PARTIAL_SUMS];
    UNROLL
    for (unsigned i = 0; i < PARTIAL_SUMS; i++)
        all[i] = load_uncached(&sums[i * SPLIT_OUTPUTS]);
    output_of(list, output_row(list, b, input))[row] = add_partial_sums(all, 1) * multiplier_of(b.weights);
}

DEVICE void matmul_float(const matmul_list &list)
{
    matmul_float_tile<FLOAT_TILE_ROWS / 16, FLOAT_TILE_INPUTS / 8>(list);
}

/* The grid is [rows, matrices]. */
DEVICE void dequantize_rows(const dequantize_list &list)
{
    await_earlier_kernels();
    const dequantize_args &args = list.matrices[blockIdx.y];
    const matrix_view &m = args.weights;
    for (uint32_t column = 8 * threadIdx.x; column < m.columns && blockIdx.x < m.rows;
         column += 8 * blockDim.x) {
        float values[8] = {};
        dequantize_eight(values, m, row_of(m, blockIdx.x), column);
        UNROLL
        for (unsigned i = 0; i < 8; i++)
            if (column + i < m.columns)
                row_at(args.output, blockIdx.x)[column + i] = values[i];
    }
}

/* A block takes TRANSPOSED_COLUMNS columns. Warp w takes the weight rows w, w + 8 and so on. */
DEVICE void matmul_transposed(const matmul_list &list)
{
    __shared__ float partial_sums[PARTIAL_SUMS][TRANSPOSED_COLUMNS];
    matmul_block b;
    bool busy = find_block(b, list, blockIdx.y) && blockIdx.x * TRANSPOSED_COLUMNS < b.weights.columns;
    await_earlier_kernels();
    if (!busy)
        return;
    const matrix_view &m = b.weights;
    const float *inputs[TRANSPOSED_INPUTS];
    UNROLL
    for (unsigned i = 0; i < TRANSPOSED_INPUTS; i++)
        inputs[i] = (const float *)input_of(list, output_row(list, b, i));
    float sums[TRANSPOSED_INPUTS][8] = {};
    uint32_t column = blockIdx.x * TRANSPOSED_COLUMNS + 8 * lane_index();
    NO_UNROLL
    for (uint32_t row = warp_index(); row < m.rows && column < m.columns; row += PARTIAL_SUMS) {
        float values[8] = {};
        dequantize_eight(values, m, row_of(m, row), column);
        UNROLL
        for (unsigned i = 0; i < 8 * TRANSPOSED_INPUTS; i++)
            sums[i / 8][i % 8] = fmaf(values[i % 8], inputs[i / 8][row], sums[i / 8][i % 8]);
    }
    column = blockIdx.x * TRANSPOSED_COLUMNS + threadIdx.x;
    UNROLL
    for (unsigned i = 0; i < TRANSPOSED_INPUTS; i++) {
        UNROLL
        for (unsigned c = 0; c < 8; c++)
            partial_sums[warp_index()][8 * lane_index() + c] = sums[i][c];
        __syncthreads();
        if (i < b.count && column < m.columns)
            output_of(list, output_row(list, b, i))[column] =
                add_partial_sums(&partial_sums[0][threadIdx.x], TRANSPOSED_COLUMNS);
        __syncthreads();
    }
}
