/* Products. A row's groups of 32 columns are dealt out to STRANDS sums, which are joined in a fixed tree. For
 * a few quantized inputs a strand is a lane, and otherwise it is a warp on the tensor cores. Sums within a
 * group are exact integers, and group_term does the rest for both, so their bits are the same. */
#pragma once

#include "backend/cuda/kernels/unpack.cuh"

DEVICE const uint8_t *input_of(const product_job &job, uint32_t input)
{
    input = least(input, job.inputs - 1);
    return job.input + (size_t)(job.picks ? job.picks[input] : input) * job.input_bytes;
}

DEVICE void put_output(const product_job &job, uint32_t input, uint32_t row, float value)
{
    if (input >= job.inputs || row >= job.weights.rows)
        return;
    float *output = job.odd_output && row % 2 ? job.odd_output : job.output;
    output[(size_t)input * job.output_stride + (job.odd_output ? row / 2 : row)] = value;
}

/* Weights depend on no kernel, so they can be on their way while the last one ends. */
DEVICE void prefetch_rows(const matrix_view &m, uint32_t first, uint32_t count)
{
    enum { LINE = 128 };
    const uint8_t *start = m.data + (size_t)first * m.row_bytes;
    size_t bytes = (size_t)least(count, m.rows - first) * m.row_bytes;
    for (size_t at = threadIdx.x * LINE; at < bytes; at += blockDim.x * LINE)
        prefetch(start + at);
}

/* False if the block has nothing to do. */
DEVICE bool begin_product(const product_job &job, uint32_t rows, uint32_t inputs)
{
    bool busy = blockIdx.x * rows < job.weights.rows && blockIdx.y * inputs < job.inputs;
    if (busy && blockIdx.y == 0)
        prefetch_rows(job.weights, blockIdx.x * rows, rows);
    await_earlier_kernels();
    return busy;
}

/* What a group adds to its strand, but for the input's scale. `weights` has the steps and then the offsets,
 * and `input` that scale and then the sums. */
DEVICE float group_term(float first_dot, float second_dot, float4 weights, float4 input)
{
    float offset = fmaf(weights.z, input.y, weights.w * input.z);
    return fmaf(weights.x, first_dot, fmaf(weights.y, second_dot, -offset));
}

DEVICE float4 scales_of(const group &g)
{
    return {g.steps[0], g.steps[1], g.offsets[0], g.offsets[1]};
}

DEVICE float4 scales_of(const input_group *g)
{
    return *(const float4 *)&g->scale;
}

struct term {
    float value, scale;
};

DEVICE term term_of(const group &g, const input_group *input)
{
    uint32_t values[8];
    load_words<true>(values, input);
    int dots[2] = {};
    UNROLL
    for (unsigned i = 0; i < 8; i++)
        dots[i % 2] = __dp4a((int)g.words[i % 2 * 4 + i / 2], (int)values[i], dots[i % 2]);
    return {group_term((float)dots[0], (float)dots[1], scales_of(g), scales_of(input)), input->scale};
}

/* Where a whole warp takes a row, four lanes have successive terms of each strand. */
DEVICE float add_term(float sum, term own, unsigned lanes)
{
    if (lanes == STRANDS)
        return fmaf(own.scale, own.value, sum);
    UNROLL
    for (unsigned lane = 0; lane < WARP; lane += STRANDS)
        sum = fmaf(__shfl_sync(~0U, own.scale, lane + lane_index() % STRANDS),
                   __shfl_sync(~0U, own.value, lane + lane_index() % STRANDS), sum);
    return sum;
}

DEVICE void multiply_few(const product_list &list)
{
    const product_job &job = list.jobs[blockIdx.z];
    const matrix_view &m = job.weights;
    const unsigned lanes = list.rows == FEW_ROWS ? +STRANDS : +WARP, lane = threadIdx.x & (lanes - 1);
    uint32_t row = blockIdx.x * list.rows + (lanes == WARP ? warp_index() : threadIdx.x / STRANDS);
    uint32_t groups = m.columns / GROUP;
    weight_row weights = row_of(m, row);
    if (!begin_product(job, list.rows, 1))
        return;
    const input_group *input = (const input_group *)input_of(job, blockIdx.y);
    float sum = 0;
    with_block_type(m, [&](auto k) {
        /* Several at once hide the wait for memory. Rare types are not worth the code. */
        constexpr unsigned together = k.aligned ? 4 : k.type <= DTYPE_Q6_K ? 2 : 1;
        NO_UNROLL
        for (uint32_t first = 0; first < groups; first += together * lanes) {
            term terms[together];
            UNROLL
            for (uint32_t i = 0, index = first + lane; i < together; i++, index += lanes) {
                uint32_t within = least(index, groups - 1);
                terms[i] = term_of(unpack<k.type, k.aligned>(m, weights, within), input + within);
                terms[i] = index < groups ? terms[i] : term{};
            }
            UNROLL
            for (term own : terms)
                sum = add_term(sum, own, lanes);
        }
    });
    sum = sum_over(sum, STRANDS);
    if (lane == 0)
        put_output(job, blockIdx.y, row, sum);
}

/* A warp's sums for 16 rows of weights `tall` times, by 8 inputs `wide` times. */
template <unsigned tall, unsigned wide> struct tile {
    float sums[wide][tall][4];
};

/* Of the tile's columns of 8 inputs. */
template <unsigned wide> DEVICE unsigned columns_in_use(const product_job &job)
{
    return least((job.inputs - blockIdx.y * 8 * wide + 7) / 8, wide);
}

template <unsigned tall, unsigned wide>
DEVICE void join_tiles(const product_job &job, const tile<tall, wide> &own)
{
    constexpr unsigned height = 16 * tall, pitch = height + 4;
    __shared__ float strands[STRANDS][8][pitch];
    unsigned g = lane_index() / 4, t = lane_index() % 4;
    UNROLL
    for (unsigned n = 0; n < wide; n++) {
        if (n >= columns_in_use<wide>(job))
            break;
        UNROLL
        for (unsigned i = 0; i < 4 * tall; i++)
            strands[warp_index()][2 * t + i % 2][8 * (i / 2) + g] = own.sums[n][i / 4][i % 4];
        __syncthreads();
        unsigned input = threadIdx.x / height, row = threadIdx.x % height;
        if (input < 8)
            put_output(job, (blockIdx.y * wide + n) * 8 + input, blockIdx.x * height + row,
                       join_strands(&strands[0][input][row], 8 * pitch));
        __syncthreads();
    }
}

/* Where the block's inputs are. */
template <unsigned count> DEVICE const uint8_t *const *list_inputs(const product_job &job)
{
    __shared__ const uint8_t *inputs[count];
    if (threadIdx.x < count)
        inputs[threadIdx.x] = input_of(job, blockIdx.y * count + threadIdx.x);
    __syncthreads();
    return inputs;
}

struct alignas(16) unpacked_group {
    uint2 words[4]; /* of the two halves */
    float4 scales;
};

DEVICE void add_strand(tile<2, 8> &own, const unpacked_group *weights, const uint8_t *const *inputs,
                       uint32_t index, unsigned columns)
{
    unsigned g = lane_index() / 4, t = lane_index() % 4;
    uint2 left[4];
    float4 scales[4];
    UNROLL
    for (unsigned i = 0; i < 4; i++) {
        left[i] = weights[8 * i + g].words[t];
        scales[i] = weights[8 * i + g].scales;
    }
    auto group_of = [&](unsigned input) { return (const input_group *)inputs[input] + index; };
    UNROLL
    for (unsigned n = 0; n < 8; n++) {
        if (n >= columns)
            break;
        uint2 right = ((const uint2 *)group_of(8 * n + g)->words)[t];
        float4 input[2] = {scales_of(group_of(8 * n + 2 * t)), scales_of(group_of(8 * n + 2 * t + 1))};
        UNROLL
        for (unsigned m = 0; m < 2; m++) {
            const int base = FLOAT_BASE_BITS;
            int first[4] = {base, base, base, base}, second[4] = {base, base, base, base};
            multiply_bytes(first, left[2 * m].x, left[2 * m + 1].x, right.x);
            multiply_bytes(second, left[2 * m].y, left[2 * m + 1].y, right.y);
            UNROLL
            for (unsigned i = 0; i < 4; i++) {
                float value = group_term(__int_as_float(first[i]) - __int_as_float(base),
                                         __int_as_float(second[i]) - __int_as_float(base),
                                         scales[2 * m + i / 2], input[i % 2]);
                own.sums[n][m][i] = fmaf(input[i % 2].x, value, own.sums[n][m][i]);
            }
        }
    }
}

DEVICE void multiply_many(const product_list &list)
{
    const product_job &job = list.jobs[blockIdx.z];
    const matrix_view &m = job.weights;
    if (!begin_product(job, TILE_ROWS, TILE_INPUTS))
        return;
    /* One is filled while the other is read. The spare row keeps the strands on different banks. */
    __shared__ unpacked_group unpacked[2][STRANDS][TILE_ROWS + 1];
    const uint8_t *const *inputs = list_inputs<TILE_INPUTS>(job);
    uint32_t row = threadIdx.x / STRANDS, strand = threadIdx.x % STRANDS, groups = m.columns / GROUP;
    weight_row weights = row_of(m, blockIdx.x * TILE_ROWS + row);
    tile<2, 8> own = {};
    NO_UNROLL
    for (uint32_t first = 0, turn = 0; first < groups; first += STRANDS, turn ^= 1) {
        group g = unpack_any(m, weights, least(first + strand, groups - 1));
        const uint32_t *w = g.words;
        unpacked[turn][strand][row] = {{{w[0], w[4]}, {w[1], w[5]}, {w[2], w[6]}, {w[3], w[7]}},
                                       scales_of(g)};
        __syncthreads();
        if (first + warp_index() < groups)
            add_strand(own, unpacked[turn][warp_index()], inputs, first + warp_index(),
                       columns_in_use<8>(job));
    }
    join_tiles(job, own);
}

template <bool full, unsigned tall>
DEVICE void add_floats(float (&sums)[tall][4], const float (&left)[2 * tall][8], const float (&right)[8])
{
    /* Apart from the sums, so that one group need not wait for another. */
    float fresh[tall][4] = {};
    UNROLL
    for (unsigned i = 0; i < 4 * tall; i++) {
        const float *upper = left[i % tall * 2], *lower = left[i % tall * 2 + 1];
        unsigned c = i / tall * 2;
        multiply_floats<full>(fresh[i % tall], {upper[c], upper[c + 1]}, {lower[c], lower[c + 1]},
                              {right[c], right[c + 1]});
    }
    UNROLL
    for (unsigned i = 0; i < 4 * tall; i++)
        sums[i / 4][i % 4] += fresh[i / 4][i % 4];
}

/* Float weights take float inputs, and the tensor cores however few those are. */
template <unsigned tall, unsigned wide> DEVICE void multiply_float_tile(const product_list &list)
{
    const product_job &job = list.jobs[blockIdx.z];
    const matrix_view &m = job.weights;
    if (!begin_product(job, 16 * tall, 8 * wide))
        return;
    const uint8_t *const *inputs = list_inputs<8 * wide>(job);
    unsigned g = lane_index() / 4, t = lane_index() % 4, columns = columns_in_use<wide>(job);
    weight_row weights[2 * tall];
    UNROLL
    for (unsigned i = 0; i < 2 * tall; i++)
        weights[i] = row_of(m, blockIdx.x * 16 * tall + 8 * i + g);
    tile<tall, wide> own = {};
    with_float_type(m, [&](auto k) {
        constexpr bool full = k.type == DTYPE_F32 || k.type == DTYPE_FP8;
        /* A narrow tile waits for memory more than it computes, so it loads several groups at once. */
        constexpr unsigned together = wide == 1 && k.aligned ? 4 : 1, stride = STRANDS * GROUP;
        NO_UNROLL
        for (uint32_t first = warp_index() * GROUP; first < m.columns; first += together * stride) {
            float left[together][2 * tall][8], right[together][8];
            UNROLL
            for (unsigned i = 0; i < together * 2 * tall; i++)
                unpack_floats<k.type, k.aligned>(left[i % together][i / together], m, weights[i / together],
                                                 first + i % together * stride + 8 * t);
            UNROLL
            for (unsigned n = 0; n < wide; n++) {
                if (n && n >= columns)
                    break;
                UNROLL
                for (unsigned j = 0; j < together; j++)
                    unpack_floats<DTYPE_F32, k.aligned>(right[j], m, {inputs[8 * n + g], nullptr, nullptr},
                                                        first + j * stride + 8 * t);
                UNROLL
                for (unsigned j = 0; j < together; j++)
                    add_floats<full>(own.sums[n], left[j], right[j]);
            }
        }
    });
    join_tiles(job, own);
}

DEVICE void multiply_few_floats(const product_list &list)
{
    multiply_float_tile<FEW_ROWS / 16, FEW_FLOAT_INPUTS / 8>(list);
}

DEVICE void multiply_many_floats(const product_list &list)
{
    multiply_float_tile<TILE_ROWS / 16, TILE_INPUTS / 8>(list);
}
