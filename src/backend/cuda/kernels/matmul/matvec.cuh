/* Quantized weights by a few inputs. A block takes one input and a band of weight rows, a chunk of columns at
 * a time. All its threads work out the terms, and then a thread for each row adds them up.
 *
 * A matvec takes microseconds, so the time is mostly latency. The weights are on their way before the earlier
 * kernels have ended, and the block quantizes its own input, or makes an expert's `inner`, to save a launch.
 */
#pragma once

#include "backend/cuda/kernels/matmul/matmul.cuh"

struct matvec_chunk {
    weight_stage stage;
    uint32_t columns;
    uint8_t *input; /* gpu_q8_blocks, or floats for FP8 */
    term *terms;    /* [rows, term_pitch] */
    uint32_t term_pitch;
};

DEVICE void load_input(const matvec_chunk &chunk, const matmul_list &list, const matmul_block &b)
{
    const matmul_args &args = list.matmuls[blockIdx.z];
    const uint8_t *input = input_of(list, b.first);
    uint32_t blocks = divide_up_32(chunk.columns, SUPER_COLUMNS);
    if (args.input_form == INPUT_QUANTIZED) {
        input += chunk.stage.column / SUPER_COLUMNS * sizeof(gpu_q8_block);
        for (uint32_t at = threadIdx.x * 16; at < blocks * sizeof(gpu_q8_block); at += blockDim.x * 16)
            copy_async(chunk.input + at, input + at);
        return;
    }
    NO_UNROLL
    for (uint32_t block = warp_index(); block < blocks; block += blockDim.x / WARP) {
        uint32_t own = block * SUPER_COLUMNS + 8 * lane_index(), column = chunk.stage.column + own;
        float x[8];
        if (args.input_form == INPUT_GATE_UP)
            load_inner(x, list.inner, (const float *)input, b.first, b.expert, column);
        else
            load_eight(x, (const float *)input, b.weights.columns, column);
        if (b.weights.terms != TERMS_FP8) {
            quantize_block(((gpu_q8_block *)chunk.input)[block], x, has_super_blocks(b.weights.terms));
            continue;
        }
        UNROLL
        for (unsigned i = 0; i < 8; i++)
            ((float *)chunk.input)[own + i] = x[i];
    }
}

/* The dot products of a group's two halves, and the sums of the input's. */
struct group_dots {
    int dots[2], sums[2];
};

DEVICE group_dots dot_group(const weight_group &g, const gpu_q8_block &input, uint32_t group)
{
    uint32_t values[8], sums = ((const uint32_t *)input.sums)[group];
    load_words<true>(values, input.words[group]);
    group_dots d = {{}, {(int16_t)sums, (int)sums >> 16}};
    UNROLL
    for (unsigned i = 0; i < 8; i++)
        d.dots[i % 2] = __dp4a((int)g.words[i % 2 * 4 + i / 2], (int)values[i], d.dots[i % 2]);
    return d;
}

/* Some lanes share a super-block. Neighbours take different rows, so that they read the same input. */
template <unsigned type, bool aligned>
DEVICE void super_block_terms(const matrix_view &m, const matvec_chunk &chunk)
{
    /* A thread's groups share bytes and scales. The other types would gain less, for much more code. */
    constexpr unsigned own = type >= DTYPE_Q4_K && type <= DTYPE_Q6_K ? 4 : 2, width = WARP * own / 8;
    uint32_t rows = chunk.stage.rows, count = chunk.columns / SUPER_COLUMNS * rows, shift = __popc(rows - 1);
    NO_UNROLL
    for (uint32_t first = warp_index() * width; first < count; first += blockDim.x / WARP * width) {
        uint32_t index = min_of(first + lane_index() % width, count - 1), row = index & (rows - 1);
        uint32_t block = index >> shift, part = lane_index() / width;
        const gpu_q8_block &input = ((const gpu_q8_block *)chunk.input)[block];
        weight_row weights = staged_row(m, chunk.stage, row);
        weight_group g;
        int dot = 0, min_dot = 0;
        UNROLL
        for (unsigned i = 0; i < own; i++) {
            g = unpack<type, aligned>(m, weights, block,
                                      {part * own / 4, own == 4 ? i / 2 : part % 2, i % 2});
            group_dots d = dot_group(g, input, part * own + i);
            if (terms_of(type) == TERMS_SUPER) {
                dot += g.scales[0] * (d.dots[0] + d.dots[1]);
                min_dot += g.mins[0] * (d.sums[0] + d.sums[1]);
            } else {
                dot += g.scales[0] * d.dots[0] + g.scales[1] * d.dots[1];
                min_dot += g.mins[0] * d.sums[0] + g.mins[1] * d.sums[1];
            }
        }
        dot = warp_sum(dot, WARP, width);
        min_dot = has_super_mins(type) ? warp_sum(min_dot, WARP, width) : 0;
        if (first + lane_index() < count && part == 0)
            chunk.terms[row * chunk.term_pitch + block] =
                term_with_mins((float)dot, (float)min_dot, g.d, g.dmin, input.scales[0]);
    }
}

template <unsigned type>
DEVICE term small_block_term(const matrix_view &m, const matvec_chunk &chunk, weight_row row, uint32_t group)
{
    const gpu_q8_block &input = ((const gpu_q8_block *)chunk.input)[group / 8];
    weight_group g = unpack<type, false>(m, row, group);
    group_dots d = dot_group(g, input, group % 8);
    int dot = d.dots[0] + d.dots[1], sum = d.sums[0] + d.sums[1];
    float scale = input.scales[group % 8];
    if (terms_of(type) == TERMS_NVFP4)
        return nvfp4_term((float)d.dots[0], (float)d.dots[1], (float)g.scales[0], (float)g.scales[1], scale);
    if (terms_of(type) == TERMS_SMALL_MINS)
        return term_with_mins((float)(dot + lift_of(type) * sum), (float)sum, g.d, g.dmin, scale);
    return plain_term((float)dot, g.d, scale);
}

DEVICE term fp8_term(const matrix_view &m, const matvec_chunk &chunk, weight_row row, uint32_t group)
{
    float dot = 0;
    UNROLL
    for (uint32_t first = 0; first < GROUP; first += 8) {
        float codes[8], x[8];
        unpack_fp8_codes(codes, row.data, chunk.columns, group * GROUP + first);
        load_eight(x, (const float *)chunk.input, UINT32_MAX, group * GROUP + first);
        UNROLL
        for (unsigned i = 0; i < 8; i++)
            dot = fmaf(codes[i], x[i], dot);
    }
    return {dot, fp8_factor(m, row, (row.first_group + group) * GROUP)};
}

/* Calls term_at(weights, group) for each group of each row. */
template <class F> DEVICE void group_terms(const matrix_view &m, const matvec_chunk &chunk, F term_at)
{
    uint32_t rows = chunk.stage.rows, row = threadIdx.x & (rows - 1), shift = __popc(rows - 1);
    weight_row weights = staged_row(m, chunk.stage, row);
    NO_UNROLL
    for (uint32_t group = threadIdx.x >> shift; group * GROUP < chunk.columns; group += blockDim.x >> shift)
        chunk.terms[row * chunk.term_pitch + group] = term_at(weights, group);
}

DEVICE void compute_terms(const matrix_view &m, const matvec_chunk &chunk)
{
    if (m.terms == TERMS_FP8)
        return group_terms(m, chunk, [&](weight_row row, uint32_t g) { return fp8_term(m, chunk, row, g); });
    with_block_type(m, [&](auto k) {
        constexpr unsigned type = k.type;
        if constexpr (has_super_blocks(terms_of(type)))
            super_block_terms<type, k.aligned>(m, chunk);
        else
            group_terms(m, chunk,
                        [&](weight_row row, uint32_t g) { return small_block_term<type>(m, chunk, row, g); });
    });
}

/* The grid is [inputs, bands, matmuls], so that the blocks which read the same weights run together. */
DEVICE void matvec_quantized(const matmul_list &list)
{
    const matmul_args &args = list.matmuls[blockIdx.z];
    const matvec_shape &shape = args.matvec;
    matmul_block b;
    bool busy = find_block(b, list, blockIdx.x) && blockIdx.y * shape.rows < b.weights.rows;
    uint8_t *memory = dynamic_shared_memory();
    matvec_chunk chunk = {{memory, args.pitch, blockIdx.y * shape.rows, shape.rows, 0},
                          0,
                          memory + shape.input_offset,
                          (term *)(memory + shape.terms_offset),
                          shape.term_pitch};
    const matrix_view &m = b.weights;
    if (busy)
        stage_weights<WARP>(m, chunk.stage, shape.columns);
    await_earlier_kernels();
    if (!busy)
        return;

    float sum = 0;
    NO_UNROLL
    for (; chunk.stage.column < m.columns; chunk.stage.column += shape.columns) {
        chunk.columns = min_of(shape.columns, m.columns - chunk.stage.column);
        if (chunk.stage.column)
            stage_weights<WARP>(m, chunk.stage, shape.columns);
        load_input(chunk, list, b);
        await_copies();
        __syncthreads();
        compute_terms(m, chunk);
        __syncthreads();
        uint32_t count =
            has_super_blocks(m.terms) ? chunk.columns / SUPER_COLUMNS : divide_up_32(chunk.columns, GROUP);
        UNROLL_BY_8
        for (uint32_t i = 0; i < (threadIdx.x < shape.rows ? count : 0); i++)
            sum = add_term(sum, chunk.terms[threadIdx.x * chunk.term_pitch + i]);
    }
    if (uint32_t row = chunk.stage.first_row + threadIdx.x; threadIdx.x < shape.rows && row < m.rows)
        output_of(list, b.first)[row] = sum * multiplier_of(m);
}
