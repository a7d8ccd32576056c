/* Quantized weights by many inputs. A block takes TILE_ROWS weight rows by up to TILE_INPUTS inputs, and goes
 * along them a super-block at a time. The tensor cores give each group's dot products, and the next weights
 * are copied meanwhile. */
#pragma once

#include "backend/cuda/kernels/matmul/matmul.cuh"

/* A super-block of one weight row, with its words in the order of gpu_q8_block's. */
struct alignas(16) unpacked_block {
    uint32_t words[8][GROUP / 4];
    union {
        struct {
            int8_t scales[16], mins[16];
            float d, dmin;
        } super;
        float2 small[8]; /* each group's d and dmin, or NVFP4's two scales */
        uint8_t padding[sizeof(gpu_q8_block) - SUPER_COLUMNS];
    };
};

static_assert(sizeof(unpacked_block) == sizeof(gpu_q8_block), "the host sizes the shared memory so");

template <unsigned type> DEVICE void store_group(unpacked_block &to, const weight_group &g, uint32_t group)
{
    const uint32_t *w = g.words;
    ((uint4 *)to.words[group])[0] = {w[0], w[4], w[1], w[5]};
    ((uint4 *)to.words[group])[1] = {w[2], w[6], w[3], w[7]};
    if (has_super_blocks(terms_of(type))) {
        ((uint16_t *)to.super.scales)[group] = (g.scales[0] & 255) | g.scales[1] << 8;
        ((uint16_t *)to.super.mins)[group] = (g.mins[0] & 255) | g.mins[1] << 8;
        if (group == 0)
            *(float2 *)&to.super.d = {g.d, g.dmin};
    } else if (terms_of(type) == TERMS_NVFP4) {
        to.small[group] = {(float)g.scales[0], (float)g.scales[1]};
    } else {
        to.small[group] = {g.d, g.dmin};
    }
}

/* A thread takes two groups of a row. */
DEVICE void unpack_tile(unpacked_block *unpacked, const matrix_view &m, const weight_stage &stage,
                        uint32_t groups)
{
    static_assert(THREADS_matmul_quantized == 4 * TILE_ROWS, "four threads take a row");
    uint32_t row = threadIdx.x % TILE_ROWS, first = threadIdx.x / TILE_ROWS % 4 * 2;
    weight_row weights = staged_row(m, stage, row);
    with_block_type(m, [&](auto k) {
        UNROLL
        for (uint32_t i = 0; i < 2; i++)
            if (has_super_blocks(terms_of(k.type)) || first + i < groups)
                store_group<k.type>(unpacked[row],
                                    unpack<k.type, k.aligned>(m, weights, 0, {first / 4, first / 2 % 2, i}),
                                    first + i);
    });
}

/* A warp has 32 weight rows, and every fourth eight of the inputs. So all the warps are busy with few inputs
 * too. Lane 4 g + t has the rows g + 8 i, and the inputs 2 t and 2 t + 1 of each eight. */
enum { WARP_EIGHTS = TILE_INPUTS / 32 };

struct warp_tile {
    const unpacked_block *weights; /* the lane's first row */
    const gpu_q8_block *inputs;    /* the warp's first */
    float sums[WARP_EIGHTS][4][2];
};

DEVICE const gpu_q8_block &lane_input(const warp_tile &tile, unsigned eight, unsigned which)
{
    return tile.inputs[32 * eight + lane_index() % 4 * 2 + which];
}

/* Calls visit(eight, i, which, first, second) with the dot products of a group's halves, each plus `base`. If
 * they are not `split`, `first` has the whole. */
template <unsigned eights, bool split, class F>
DEVICE void each_dot(const warp_tile &tile, uint32_t group, int base, F visit)
{
    unsigned g = lane_index() / 4, t = lane_index() % 4;
    uint2 left[4];
    UNROLL
    for (unsigned i = 0; i < 4; i++)
        left[i] = ((const uint2 *)tile.weights[8 * i].words[group])[t];
    UNROLL
    for (unsigned eight = 0; eight < eights; eight++) {
        uint2 right = ((const uint2 *)tile.inputs[32 * eight + g].words[group])[t];
        UNROLL
        for (unsigned i = 0; i < 4; i += 2) {
            int first[4] = {base, base, base, base}, second[4] = {base, base, base, base};
            if (split) {
                mma_s8(first, left[i].x, left[i + 1].x, right.x);
                mma_s8(second, left[i].y, left[i + 1].y, right.y);
            } else {
                mma_s8_wide(first, left[i], left[i + 1], right);
            }
            UNROLL
            for (unsigned j = 0; j < 4; j++)
                visit(eight, i + j / 2, j % 2, first[j], second[j]);
        }
    }
}

template <unsigned eights, bool split> DEVICE void add_super_block(warp_tile &tile)
{
    unsigned g = lane_index() / 4, t = lane_index() % 4;
    int dots[eights][4][2] = {};
    UNROLL_BY_2
    for (uint32_t group = 0; group < 8; group++) {
        int scales[4][2];
        UNROLL
        for (unsigned i = 0; i < 8; i++)
            scales[i / 2][i % 2] =
                split || i % 2 == 0 ? tile.weights[i / 2 * 8].super.scales[2 * group + i % 2] : 0;
        each_dot<eights, split>(tile, group, 0,
                                [&](unsigned eight, unsigned i, unsigned which, int a, int b) {
                                    dots[eight][i][which] += scales[i][0] * a;
                                    dots[eight][i][which] += scales[i][1] * b;
                                });
    }
    /* The mins by the inputs' sums are a small matmul too. */
    UNROLL
    for (unsigned n = 0; n < 2 * eights; n++) {
        unsigned eight = n / 2, i = n % 2 * 2;
        uint32_t upper = ((const uint32_t *)tile.weights[8 * i].super.mins)[t];
        uint32_t lower = ((const uint32_t *)tile.weights[8 * i + 8].super.mins)[t];
        uint2 parts = *(const uint2 *)tile.inputs[32 * eight + g].sum_parts[t];
        int low[4] = {}, high[4] = {};
        mma_s8(low, upper, lower, parts.x);
        mma_s8(high, upper, lower, parts.y);
        UNROLL
        for (unsigned j = 0; j < 4; j++) {
            float2 d = *(const float2 *)&tile.weights[8 * (i + j / 2)].super.d;
            float &sum = tile.sums[eight][i + j / 2][j % 2];
            sum = add_term(sum, term_with_mins((float)dots[eight][i + j / 2][j % 2],
                                               (float)(128 * high[j] + low[j]), d.x, d.y,
                                               lane_input(tile, eight, j % 2).scales[0]));
        }
    }
}

template <unsigned eights, unsigned terms>
DEVICE void add_small_blocks(warp_tile &tile, uint32_t groups, float lift)
{
    NO_UNROLL
    for (uint32_t group = 0; group < groups; group++) {
        float2 d[4];
        float scales[eights][2], sums[eights][2];
        UNROLL
        for (unsigned i = 0; i < 4; i++)
            d[i] = tile.weights[8 * i].small[group];
        UNROLL
        for (unsigned n = 0; n < 2 * eights; n++) {
            const gpu_q8_block &input = lane_input(tile, n / 2, n % 2);
            scales[n / 2][n % 2] = input.scales[group];
            sums[n / 2][n % 2] = (float)(input.sums[2 * group] + input.sums[2 * group + 1]);
        }
        auto add = [&](unsigned eight, unsigned i, unsigned which, int a, int b) {
            const float base = __int_as_float(FLOAT_BASE_BITS), dot = __int_as_float(a) - base;
            float scale = scales[eight][which], sum = sums[eight][which];
            term own = plain_term(dot, d[i].x, scale);
            if (terms == TERMS_NVFP4)
                own = nvfp4_term(dot, __int_as_float(b) - base, d[i].x, d[i].y, scale);
            if (terms == TERMS_SMALL_MINS)
                own = term_with_mins(fmaf(lift, sum, dot), sum, d[i].x, d[i].y, scale);
            tile.sums[eight][i][which] = add_term(tile.sums[eight][i][which], own);
        };
        each_dot<eights, terms == TERMS_NVFP4>(tile, group, FLOAT_BASE_BITS, add);
    }
}

template <unsigned eights> DEVICE void add_blocks(warp_tile &tile, const matrix_view &m, uint32_t groups)
{
    if (m.terms == TERMS_SUPER)
        add_super_block<eights, false>(tile);
    else if (m.terms == TERMS_SUPER_SPLIT)
        add_super_block<eights, true>(tile);
    else if (m.terms == TERMS_SMALL)
        add_small_blocks<eights, TERMS_SMALL>(tile, groups, 0);
    else if (m.terms == TERMS_SMALL_MINS)
        add_small_blocks<eights, TERMS_SMALL_MINS>(tile, groups, (float)lift_of(m.type));
    else
        add_small_blocks<eights, TERMS_NVFP4>(tile, groups, 0);
}

/* Starts the copies of a super-block of each input. Eight threads take one. */
DEVICE void stage_inputs(gpu_q8_block *to, const uint8_t *const *inputs, uint32_t count, uint32_t block)
{
    NO_UNROLL
    for (uint32_t input = threadIdx.x / 8; input < count; input += blockDim.x / 8) {
        const uint8_t *from = inputs[input] + block * sizeof *to;
        UNROLL
        for (uint32_t first = 0; first < sizeof *to; first += 8 * 16)
            if (uint32_t at = first + threadIdx.x % 8 * 16; at < sizeof *to)
                copy_async((uint8_t *)&to[input] + at, from + at);
    }
}

/* The grid is [bands, tiles of inputs, matmuls]. Shared memory has the unpacked weights, the inputs, the
 * stage and the list of rows. */
DEVICE void matmul_quantized(const matmul_list &list)
{
    matmul_block b;
    bool busy = find_block(b, list, blockIdx.y) && blockIdx.x * TILE_ROWS < b.weights.rows;
    const matrix_view &m = b.weights;
    unpacked_block *unpacked = (unpacked_block *)dynamic_shared_memory();
    gpu_q8_block *inputs = (gpu_q8_block *)(unpacked + TILE_ROWS);
    weight_stage stage = {(uint8_t *)(inputs + list.tile_inputs), list.matmuls[blockIdx.z].pitch,
                          blockIdx.x * TILE_ROWS, TILE_ROWS, 0};
    auto &rows = *(block_rows<TILE_INPUTS> *)(stage.memory + TILE_ROWS * stage.pitch);
    static_assert(sizeof rows == TILE_LIST_BYTES, "the host sizes the shared memory so");
    if (busy)
        stage_weights<16>(m, stage, SUPER_COLUMNS);
    await_earlier_kernels();
    if (!busy)
        return;
    list_rows(rows, list, b);

    uint32_t first_row = warp_index() % 2 * 32 + lane_index() / 4, first_input = warp_index() / 2 * 8;
    warp_tile tile = {unpacked + first_row, inputs + first_input, {}};
    NO_UNROLL
    while (stage.column < m.columns) {
        uint32_t groups = min_of(m.columns - stage.column, (uint32_t)SUPER_COLUMNS) / GROUP;
        await_copies();
        __syncthreads();
        stage_inputs(inputs, rows.inputs, b.count, stage.column / SUPER_COLUMNS);
        unpack_tile(unpacked, m, stage, groups);
        await_copies();
        __syncthreads();
        stage.column += SUPER_COLUMNS;
        if (stage.column < m.columns)
            stage_weights<16>(m, stage, SUPER_COLUMNS);
        if (b.count > 64 + first_input)
            add_blocks<4>(tile, m, groups);
        else if (b.count > 32 + first_input)
            add_blocks<2>(tile, m, groups);
        else if (b.count > first_input)
            add_blocks<1>(tile, m, groups);
    }

    float multiplier = multiplier_of(m);
    first_row += stage.first_row;
    UNROLL
    for (unsigned n = 0; n < 2 * WARP_EIGHTS; n++) {
        uint32_t input = first_input + n / 2 * 32 + lane_index() % 4 * 2 + n % 2;
        float *output = output_of(list, rows.outputs[input]) + first_row;
        UNROLL
        for (unsigned i = 0; i < 4; i++)
            if (input < b.count && first_row + 8 * i < m.rows)
                output[8 * i] = tile.sums[n / 2][i][n % 2] * multiplier;
    }
}

/* FP8's inputs are floats, and the tensor cores would not add those as the CPU does. A block takes a group of
 * columns at a time, and a thread four weight rows by four inputs. */
DEVICE void matmul_fp8(const matmul_list &list)
{
    static_assert(TILE_ROWS == 64 && FLOAT_TILE_INPUTS == 64, "four threads load a row");
    __shared__ float4 codes[GROUP][TILE_ROWS / 4], inputs[GROUP][FLOAT_TILE_INPUTS / 4],
        factors[TILE_ROWS / 4];
    __shared__ block_rows<FLOAT_TILE_INPUTS> rows;
    matmul_block b;
    bool busy = find_block(b, list, blockIdx.y) && blockIdx.x * TILE_ROWS < b.weights.rows;
    await_earlier_kernels();
    if (!busy)
        return;
    list_rows(rows, list, b);
    const matrix_view &m = b.weights;
    uint32_t own = threadIdx.x % 64, part = threadIdx.x / 64 * 8, across = threadIdx.x % 16,
             down = threadIdx.x / 16;
    weight_row weights = row_of(m, blockIdx.x * TILE_ROWS + own);
    float sums[4][4] = {};
    NO_UNROLL
    for (uint32_t column = 0; column < m.columns; column += GROUP) {
        float w[8], x[8], factor = fp8_factor(m, weights, column), dots[4][4] = {};
        unpack_fp8_codes(w, weights.data, m.columns, column + part);
        load_eight(x, (const float *)rows.inputs[own], m.columns, column + part);
        __syncthreads();
        UNROLL
        for (unsigned i = 0; i < 8; i++) {
            ((float *)codes[part + i])[own] = w[i];
            ((float *)inputs[part + i])[own] = x[i];
        }
        if (part == 0)
            ((float *)factors)[own] = factor;
        __syncthreads();
        if (4 * down >= b.count)
            continue;
        UNROLL_BY_8
        for (unsigned c = 0; c < GROUP; c++) {
            float4 left = codes[c][across], right = inputs[c][down];
            UNROLL
            for (unsigned i = 0; i < 16; i++)
                dots[i / 4][i % 4] = fmaf((&left.x)[i % 4], (&right.x)[i / 4], dots[i / 4][i % 4]);
        }
        UNROLL
        for (unsigned i = 0; i < 16; i++)
            sums[i / 4][i % 4] =
                add_term(sums[i / 4][i % 4], {dots[i / 4][i % 4], (&factors[across].x)[i % 4]});
    }
    float multiplier = multiplier_of(m);
    UNROLL
    for (unsigned i = 0; i < 16; i++)
        if (uint32_t input = 4 * down + i / 4, row = blockIdx.x * TILE_ROWS + 4 * across + i % 4;
            input < b.count && row < m.rows)
            output_of(list, rows.outputs[input])[row] = sums[i / 4][i % 4] * multiplier;
}
