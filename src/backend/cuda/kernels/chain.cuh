/* The steps between two blocks, in one kernel. cuda/chain.c says which. A block takes a row, and a thread
 * four columns at a time. */
#pragma once

#include "backend/cuda/kernels/rows.cuh"

/* The process may be stopped while the GPU waits here, and a GPU that drives a display must not be kept busy
 * for long. So the wait ends in any case, and the host then runs the pass again. */
DEVICE void await_flag(const chain_args &args)
{
    for (uint64_t start = nanoseconds(); nanoseconds() - start < args.patience; pause_briefly())
        if (load_uncached((const uint32_t *)args.combine.host_done))
            return;
    *args.gave_up = 1;
}

/* Where each of the row's outputs is, for shared memory. */
struct picked_output {
    const float *row;
    float weight, scale;
    uint32_t expert;
};

/* The host wrote the places before the launch, so they may be read before the earlier kernels have ended. */
DEVICE uint32_t host_place(const moe_combine &c)
{
    if (!c.host_places || threadIdx.x >= c.routing.top_k)
        return NOT_PLACED;
    return load_uncached((const uint32_t *)c.host_places + blockIdx.x * c.routing.top_k + threadIdx.x);
}

/* A thread lists a pick, and waits for the CPU if that runs it. */
DEVICE void list_picks(picked_output *picks, const chain_args &args, uint32_t place)
{
    const moe_combine &c = args.combine;
    if (uint32_t assignment = blockIdx.x * c.routing.top_k + threadIdx.x; threadIdx.x < c.routing.top_k) {
        uint32_t expert = c.biases || c.scales ? ((const uint32_t *)c.routing.ids)[assignment] : 0;
        picks[threadIdx.x] = {place == NOT_PLACED ? row_at(c.outputs, assignment)
                                                  : row_at(c.host_outputs, place),
                              c.weighted ? ((const float *)c.routing.weights)[assignment] : 1,
                              c.scales ? ((const float *)c.scales)[expert] : 1, expert};
    }
    if (place != NOT_PLACED && c.host_done)
        await_flag(args);
    __syncthreads();
}

/* Columns past the end are zero. The row may be in the host's memory, and newer than any cache. */
DEVICE quad load_fresh_quad(const float *row, uint32_t width, uint32_t column, bool whole)
{
    if (!whole)
        return quad_of([&](unsigned i) { return column + i < width ? load_uncached(row + column + i) : 0; });
    float4 four = load_four_uncached(row + column);
    return {{four.x, four.y, four.z, four.w}};
}

DEVICE quad combine_quad(const moe_combine &c, const picked_output *picks, uint32_t column)
{
    enum { BATCH = 8 };
    const uint32_t top_k = c.routing.top_k, width = c.output.width;
    const bool whole = (width | c.outputs.stride) % 4 == 0 &&
                       ((uintptr_t)c.outputs.data | (uintptr_t)c.host_outputs.data) % sizeof(float4) == 0;
    quad sum = {};
    NO_UNROLL
    for (uint32_t first = 0; first < top_k && column < width; first += BATCH) {
        quad terms[BATCH];
        if (whole && !c.biases) {
            UNROLL
            for (unsigned j = 0; j < BATCH; j++)
                terms[j] = load_fresh_quad(picks[min_of(first + j, top_k - 1)].row, width, column, true);
        } else {
            UNROLL
            for (unsigned j = 0; j < BATCH; j++) {
                const picked_output &pick = picks[min_of(first + j, top_k - 1)];
                quad term = load_fresh_quad(pick.row, width, column, whole);
                quad bias = load_quad((const float *)c.biases + (size_t)pick.expert * width,
                                      c.biases ? width : 0, column);
                terms[j] = quad_of([&](unsigned i) { return term.at[i] + bias.at[i]; });
            }
        }
        UNROLL
        for (unsigned j = 0; j < BATCH; j++)
            if (first + j < top_k)
                sum = quad_of([&](unsigned i) {
                    return fmaf(terms[j].at[i] * picks[first + j].scale, picks[first + j].weight, sum.at[i]);
                });
    }
    return sum;
}

DEVICE void store_row_quad(const rows &all, uint32_t column, quad x)
{
    store_four(row_at(all, blockIdx.x), all.width, column, {x.at[0], x.at[1], x.at[2], x.at[3]});
}

/* The steps before the norm. */
DEVICE quad sum_quad(const chain_args &args, const picked_output *picks, uint32_t column)
{
    const uint32_t width = args.value.width;
    quad sums[CHAIN_ADDS], x;
    UNROLL
    for (unsigned i = 0; i < CHAIN_ADDS; i++)
        if (i < args.add_count)
            sums[i] = load_quad(row_at(args.adds[i].sum, blockIdx.x), width, column);
    if (args.combine.outputs.data) {
        x = combine_quad(args.combine, picks, column);
        store_row_quad(args.value, column, x);
    } else {
        x = load_quad(row_at(args.value, blockIdx.x), width, column);
    }
    UNROLL
    for (unsigned i = 0; i < CHAIN_ADDS; i++)
        if (i < args.add_count) {
            x = quad_of([&](unsigned c) { return fmaf(x.at[c], args.adds[i].factor, sums[i].at[c]); });
            store_row_quad(args.adds[i].sum, column, x);
        }
    return x;
}

DEVICE float block_total(float value)
{
    constexpr unsigned warps = THREADS_run_chain / WARP;
    __shared__ float sums[warps];
    value = warp_sum(value, WARP);
    if (lane_index() == 0)
        sums[warp_index()] = value;
    __syncthreads();
    UNROLL
    for (unsigned i = 0; i < warps; i++)
        value = i ? value + sums[i] : sums[0];
    return value;
}

/* A warp quantizes a super-block, so the columns change hands in shared memory. */
DEVICE void quantize_stretch(const chain_args &args, uint32_t first, quad normed)
{
    __shared__ float4 stretch[THREADS_run_chain];
    if (first)
        __syncthreads();
    stretch[threadIdx.x] = {normed.at[0], normed.at[1], normed.at[2], normed.at[3]};
    __syncthreads();
    uint32_t column = first + warp_index() * SUPER_COLUMNS;
    if (2 * threadIdx.x >= THREADS_run_chain || column >= args.value.width)
        return;
    float4 a = stretch[2 * threadIdx.x], b = stretch[2 * threadIdx.x + 1];
    quantize_block(((gpu_q8_block *)row_at(args.quantized, blockIdx.x))[column / SUPER_COLUMNS],
                   {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}, args.one_scale);
}

DEVICE void run_chain(const chain_args &args)
{
    static_assert((int)ACTIVE_EXPERT_LIMIT <= THREADS_run_chain, "a thread lists a pick");
    __shared__ picked_output picks[ACTIVE_EXPERT_LIMIT];
    const uint32_t width = args.value.width, own = 4 * threadIdx.x, step = 4 * THREADS_run_chain;
    auto weight_at = [&](uint32_t column) {
        return args.weight ? load_quad(args.weight, width, column) : quad{{1, 1, 1, 1}};
    };
    /* A norm's weight was last read a whole pass ago, so it is not in the cache. */
    for (uint32_t column = own; args.weight && column < width; column += step)
        prefetch(args.weight + column);
    uint32_t place = host_place(args.combine);
    await_earlier_kernels();
    quad weight = weight_at(own), x = {};
    if (args.combine.outputs.data)
        list_picks(picks, args, place);

    /* Going backwards leaves the first columns in registers. */
    float squares = 0;
    NO_UNROLL
    for (uint32_t first = divide_up_32(width, step) * step; first;) {
        first -= step;
        x = sum_quad(args, picks, first + own);
        squares += square_sum(x);
    }
    if (blockIdx.x == 0 && warp_index() < args.write_count && lane_index() < args.writes[warp_index()].count)
        args.writes[warp_index()].to[lane_index()] = args.writes[warp_index()].words[lane_index()];
    if (!args.normed.data)
        return;

    float factor = rms_factor(block_total(squares), width, args.epsilon);
    const rows &last = args.add_count ? args.adds[args.add_count - 1].sum : args.value;
    NO_UNROLL
    for (uint32_t first = 0; first < width; first += step) {
        if (first) {
            x = load_quad(row_at(last, blockIdx.x), width, first + own);
            weight = weight_at(first + own);
        }
        quad normed = quad_of([&](unsigned i) { return x.at[i] * factor * weight.at[i]; });
        store_row_quad(args.normed, first + own, normed);
        if (args.quantized.data)
            quantize_stretch(args, first, normed);
    }
}
