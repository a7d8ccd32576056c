/* Routing, and the steps between experts' matmuls. backend/experts.h has the rules. */
#pragma once

#include "backend/cuda/kernels/activation.cuh"

/* A score and its index as one integer. The larger is the better, and none is zero. */
DEVICE uint64_t rank_of(float score, uint32_t index)
{
    uint32_t bits = __float_as_uint(score + 0);
    return (uint64_t)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~index;
}

/* A warp calls pick(i, index) for the best k scores in turn. Each lane holds the best few that it has left,
 * in order, and reads its scores again only when those are used up. */
template <class F> DEVICE void pick_best(const float *scores, uint32_t count, uint32_t k, F pick)
{
    enum { HELD = 4 };
    uint64_t best[HELD] = {}, limit = UINT64_MAX;
    NO_UNROLL
    for (uint32_t i = 0; i < k; i++) {
        NO_UNROLL
        for (uint32_t first = *best ? count : lane_index(); first < count; first += HELD * WARP) {
            uint64_t ranks[HELD];
            UNROLL
            for (uint32_t j = 0, at = first; j < HELD; j++, at += WARP)
                ranks[j] = at < count ? rank_of(scores[at], at) : 0;
            UNROLL
            for (uint64_t rank : ranks) {
                rank = rank <= limit ? rank : 0;
                UNROLL
                for (uint64_t &held : best) {
                    uint64_t lesser = min_of(held, rank);
                    held = max_of(held, rank);
                    rank = lesser;
                }
            }
        }
        uint32_t high = warp_max_u32((uint32_t)(*best >> 32));
        uint32_t low = warp_max_u32(*best >> 32 == high ? (uint32_t)*best : 0);
        if (*best == ((uint64_t)high << 32 | low)) {
            pick(i, ~low);
            limit = *best - 1;
            UNROLL
            for (unsigned j = 0; j < HELD; j++)
                best[j] = j + 1 < HELD ? best[j + 1] : 0;
        }
    }
    __syncwarp();
}

DEVICE void mask_groups(const router &r, float *choices, uint32_t experts)
{
    __shared__ float group_scores[EXPERT_GROUP_LIMIT];
    __shared__ bool active[EXPERT_GROUP_LIMIT];
    uint32_t size = experts / r.groups;
    for (uint32_t group = lane_index(); group < r.groups; group += WARP) {
        float best = -INFINITY, second = -INFINITY;
        for (uint32_t i = 0; i < size; i++) {
            second = fmaxf(second, fminf(best, choices[group * size + i]));
            best = fmaxf(best, choices[group * size + i]);
        }
        group_scores[group] = best + second;
        active[group] = false;
    }
    __syncwarp();
    pick_best(group_scores, r.groups, r.active_groups,
              [&](uint32_t, uint32_t group) { active[group] = true; });
    for (uint32_t i = lane_index(); i < experts; i += WARP)
        if (!active[i / size])
            choices[i] = -INFINITY;
}

/* Turns a row's logits into scores, and returns what top-k compares. */
DEVICE const float *score_row(const route &args, float *scores)
{
    const router &r = args.router;
    if (r.kind == ROUTER_SOFTMAX)
        return scores;
    float *choices = row_at(args.choices, blockIdx.x);
    UNROLL_BY_4
    for (uint32_t i = lane_index(); i < args.routing.experts; i += WARP) {
        float score = router_score(r.kind, scores[i]);
        choices[i] = score + (r.bias ? ((const float *)r.bias)[i] : 0);
        scores[i] = score;
    }
    __syncwarp();
    if (r.groups)
        mask_groups(r, choices, args.routing.experts);
    return choices;
}

DEVICE void route_row(const route &args)
{
    __shared__ uint32_t ids[ACTIVE_EXPERT_LIMIT];
    const router &r = args.router;
    const uint32_t k = args.routing.top_k, first = blockIdx.x * k;
    float *scores = row_at(args.logits, blockIdx.x);
    const float *choices = score_row(args, scores);
    for (uint32_t i = lane_index(); args.preset && i < k; i += WARP)
        ids[i] = ((const uint32_t *)args.routing.ids)[first + i];
    pick_best(choices, args.routing.experts, args.preset ? 0 : k,
              [&](uint32_t i, uint32_t id) { ids[i] = id; });

    bool softmax = r.kind == ROUTER_SOFTMAX, over_all = softmax && !r.normalizes;
    float largest = scores[ids[0]];
    auto unscaled = [&](uint32_t id) { return softmax ? expf(scores[id] - largest) : scores[id]; };
    float total = row_sum(over_all ? args.routing.experts : k,
                          [&](uint32_t i) { return unscaled(over_all ? i : ids[i]); });
    for (uint32_t i = lane_index(); i < k; i += WARP) {
        float weight = unscaled(ids[i]);
        weight = softmax ? weight / total : weight / (r.normalizes ? total + 1e-20F : 1) * r.scale;
        ((uint32_t *)args.routing.ids)[first + i] = ids[i];
        ((float *)args.routing.weights)[first + i] = weight;
        if (args.host_ids)
            ((uint32_t *)args.host_ids)[first + i] = ids[i];
        if (args.host_weights)
            ((float *)args.host_weights)[first + i] = weight;
    }
}

/* A block takes a row. Its first warp routes, while the others copy the row's input to the host. */
DEVICE void route_rows(const route_args &args)
{
    await_earlier_kernels();
    const route &r = args.route;
    if (warp_index() == 0) {
        route_row(r);
    } else if (r.host_inputs.data) {
        const float *from = row_at(r.inputs, blockIdx.x);
        float *to = row_at(r.host_inputs, blockIdx.x);
        bool wide = ((uintptr_t)from | (uintptr_t)to | sizeof(float) * r.inputs.width) % sizeof(float4) == 0;
        UNROLL_BY_4
        for (uint32_t i = threadIdx.x - WARP; wide && i < r.inputs.width / 4; i += blockDim.x - WARP)
            ((float4 *)to)[i] = ((const float4 *)from)[i];
        for (uint32_t i = threadIdx.x - WARP; !wide && i < r.inputs.width; i += blockDim.x - WARP)
            to[i] = from[i];
    }
    if (!args.signal.word)
        return;
    __syncthreads();
    if (threadIdx.x)
        return;
    __threadfence_system();
    if (gridDim.x > 1) {
        if (!arrives_last(args.finished, gridDim.x))
            return;
        __threadfence_system();
    }
    *args.signal.word = args.signal.serial;
}

/* A counting sort of the assignments of the table's experts, cut into tiles. The order within an expert is
 * left to chance, since no row's result depends on its neighbours. */
DEVICE void sort_assignments(const sort_args &args)
{
    uint32_t *counts = (uint32_t *)dynamic_shared_memory();
    const expert_groups &groups = args.groups;
    expert_tile *tiles = (expert_tile *)groups.tiles;
    const uint32_t ABSENT = 1U << 31;
    await_earlier_kernels();
    for (uint32_t expert = threadIdx.x; expert < groups.experts; expert += blockDim.x)
        counts[expert] = groups.table[expert].data[EXPERT_DOWN] ? 0 : ABSENT;
    for (uint32_t tile = threadIdx.x; tile < args.tile_limit; tile += blockDim.x)
        tiles[tile] = {};
    __syncthreads();
    UNROLL_BY_8
    for (uint32_t i = threadIdx.x; i < args.assignments; i += blockDim.x)
        atomicAdd(&counts[groups.ids[i]], 1U);
    __syncthreads();

    /* Each count becomes the place of the expert's first assignment. */
    uint32_t place = 0, tile = 0;
    for (uint32_t first = 0; warp_index() == 0 && first < groups.experts; first += WARP) {
        uint32_t expert = first + lane_index();
        bool present = expert < groups.experts && counts[expert] < ABSENT;
        uint32_t count = present ? counts[expert] : 0, own_place = warp_scan(count, place);
        uint32_t own_tile = warp_scan(divide_up_32(count, args.tile_inputs), tile);
        if (present)
            counts[expert] = own_place;
        for (uint32_t done = 0; done < count; done += args.tile_inputs)
            tiles[own_tile++] = {expert, own_place + done, min_of(count - done, args.tile_inputs)};
    }
    __syncthreads();
    UNROLL_BY_8
    for (uint32_t i = threadIdx.x; i < args.assignments; i += blockDim.x)
        if (uint32_t at = atomicAdd(&counts[groups.ids[i]], 1U); at < ABSENT)
            ((uint32_t *)groups.order)[at] = i;
}

/* A warp makes a super-block of an assignment's `inner`. */
DEVICE void activate_experts(const activate_args &args)
{
    await_earlier_kernels();
    uint32_t blocks = divide_up_32(args.inner.size, SUPER_COLUMNS);
    uint32_t item = blockIdx.x * (blockDim.x / WARP) + warp_index(), assignment = item / blocks;
    if (assignment >= args.output.count)
        return;
    uint32_t expert = args.groups.ids[assignment], column = item % blocks * SUPER_COLUMNS + 8 * lane_index();
    if (!args.groups.table[expert].data[EXPERT_DOWN])
        return;
    float x[8], *output = row_at(args.output, assignment);
    load_inner(x, args.inner, row_at(args.gate_up, assignment), assignment, expert, column);
    if (args.quantizes)
        return quantize_block(((gpu_q8_block *)output)[item % blocks], x, args.one_scale);
    UNROLL
    for (unsigned i = 0; i < 8; i++)
        if (column + i < args.inner.size)
            output[column + i] = x[i];
}
