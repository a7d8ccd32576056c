/* Matmuls whose bits differ from the CPU's: those with float weights, and with transposed ones. Eight warps
 * each make a partial sum, and a fixed tree adds those. */
#pragma once

#include "backend/cuda/kernels/matmul.cuh"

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

/* matvec_float for a matrix of so few rows, such as a router, that most SMs have no block. Each of 32 warps
 * takes two groups at once, whose weights it loads before the earlier kernels have ended. The groups'
 * products are then added in the same order as there. */
DEVICE void matvec_float_split(const matmul_list &list)
{
    enum {
        WARPS = THREADS_matvec_float_split / WARP,
        GROUPS = 2 * WARPS,
        OUTPUTS = (int)FLOAT_MATVEC_ROWS * FLOAT_MATVEC_INPUTS
    };
    static_assert(OUTPUTS * (int)PARTIAL_SUMS == THREADS_matvec_float_split, "a thread has a partial sum");
    __shared__ float4 products[GROUPS][WARP];
    matmul_block b;
    bool busy = find_block(b, list, blockIdx.y) && blockIdx.x * FLOAT_MATVEC_ROWS < b.weights.rows;
    if (!busy)
        return await_earlier_kernels();
    const matrix_view &m = b.weights;
    unsigned g = lane_index() / 4, output = threadIdx.x % OUTPUTS, partial = threadIdx.x / OUTPUTS;
    const uint8_t *input = input_of(list, output_row(list, b, g));
    prefetch_rows(m, blockIdx.x * FLOAT_MATVEC_ROWS, FLOAT_MATVEC_ROWS);
    float sum = 0;
    with_float_type(m, [&](auto k) {
        NO_UNROLL
        for (uint32_t first = 0; first < m.columns; first += GROUPS * GROUP) {
            uint32_t column = first + warp_index() * GROUP + lane_index() % 4 * 8;
            float left[2][2][8], right[2][8];
            UNROLL
            for (unsigned i = 0; i < 4; i++)
                unpack_floats<k.type, k.aligned>(
                    left[i / 2][i % 2], row_of(m, blockIdx.x * FLOAT_MATVEC_ROWS + i % 2 * 8 + g).data,
                    m.columns, column + i / 2 * WARPS * GROUP);
            await_earlier_kernels();
            UNROLL
            for (unsigned j = 0; j < 2; j++)
                unpack_floats<DTYPE_F32, k.aligned>(right[j], input, m.columns, column + j * WARPS * GROUP);
            UNROLL
            for (unsigned j = 0; j < 2; j++) {
                float fresh[1][4] = {};
                mma_float_group<k.type == DTYPE_F32>(fresh, left[j], right[j]);
                products[j * WARPS + warp_index()][lane_index()] = {fresh[0][0], fresh[0][1], fresh[0][2],
                                                                    fresh[0][3]};
            }
            __syncthreads();
            UNROLL
            for (unsigned group = 0; group < GROUPS; group += PARTIAL_SUMS)
                sum += ((const float *)products[group + partial])[output];
            __syncthreads();
        }
    });
    ((float *)products)[threadIdx.x] = sum;
    __syncthreads();
    /* Output 4 lane + i is that lane's sum i, as primitives.cuh has them. */
    uint32_t row = blockIdx.x * FLOAT_MATVEC_ROWS + output / 16 + output / 2 % 2 * 8,
             which = output / 4 % 4 * 2 + output % 2;
    if (partial == 0 && which < b.count && row < m.rows)
        output_of(list, output_row(list, b, which))[row] =
            add_partial_sums((const float *)products + output, OUTPUTS) * multiplier_of(m);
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
