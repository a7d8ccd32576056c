/* Attention for a prefill with narrow heads and a 16-bit cache. A block's warps each take TILE_QUERIES
 * queries, keep them and their softmax in registers, and share each page through shared memory. Every sum has
 * the order that it has in attention.cuh, so the bits are the same. */
#pragma once

#include "backend/cuda/kernels/attention.cuh"

/* The padding puts a warp's reads on different banks. */
struct alignas(16) wide_page {
    uint2 keys[PAGE_TOKENS][NARROW_HEAD / 4 + 4], values[PAGE_TOKENS][NARROW_HEAD / 4 + 2];
};

/* Lane 4 g + t has queries g and g + 8, and of each eight slots the two from 2 t on. */
struct wide_queries {
    uint2 halves[NARROW_HEAD / 16][2][2]; /* [steps of 16 columns, queries, pairs of columns] */
    visible_range visible[2];
    softmax_stats running[2];
    float acc[NARROW_HEAD / 32][2][8];
};

DEVICE void load_wide_queries(wide_queries &q, const attention_args &args, const query_tile &tile,
                              uint32_t first)
{
    UNROLL
    for (unsigned i = 0; i < 2; i++) {
        uint32_t query = min_of(first + 8 * i, tile.count - 1);
        const float *head = row_at(args.queries, row_of(args, tile, query));
        q.visible[i] = visible_to(args, tile, query);
        q.running[i] = {-FLT_MAX, 0};
        UNROLL
        for (unsigned n = 0; n < NARROW_HEAD / 8; n++) {
            uint32_t column = n / 2 * 16 + lane_index() % 4 * 4 + n % 2 * 2;
            auto at = [&](uint32_t c) { return (c < args.kv.head_dim ? head[c] : 0) * args.scale; };
            q.halves[n / 2][i][n % 2] = split_halves(at(column), at(column + 1));
        }
    }
}

/* Four threads copy a slot. */
DEVICE void stage_slot(uint2 *to, const uint8_t *from, gpu_kv_layout kv)
{
    UNROLL
    for (uint32_t first = 0; first < 2 * NARROW_HEAD; first += 64)
        if (uint32_t at = first + threadIdx.x % 4 * 16; at < 2U * kv.width)
            copy_async((uint8_t *)to + at, from + at);
}

DEVICE void score_wide(float (&scores)[8][4], const wide_queries &q, const wide_page &page, gpu_kv_layout kv)
{
    UNROLL
    for (unsigned step = 0; step < NARROW_HEAD / 16; step++) {
        if (16 * step >= kv.width)
            break;
        UNROLL
        for (unsigned n = 0; n < 8; n++) {
            uint2 key = page.keys[8 * n + lane_index() / 4][4 * step + lane_index() % 4];
            mma_f16(scores[n], q.halves[step][0][0], q.halves[step][1][0], key.x);
            mma_f16(scores[n], q.halves[step][0][1], q.halves[step][1][1], key.y);
        }
    }
}

/* Makes one query's probabilities, and returns the page's stats. */
template <bool masked>
DEVICE softmax_stats softmax_wide(uint2 (&probs)[8], const float (&scores)[8][4], unsigned i,
                                  visible_range visible, uint32_t start)
{
    start += lane_index() % 4 * 2;
    auto sees = [&](unsigned n, unsigned e) {
        return !masked || (start + 8 * n + e >= visible.start && start + 8 * n + e < visible.end);
    };
    float max = -FLT_MAX, sums[2] = {};
    UNROLL
    for (unsigned n = 0; n < 16; n++)
        max = sees(n / 2, n % 2) ? fmaxf(max, scores[n / 2][2 * i + n % 2]) : max;
    max = warp_max(max, 4);
    UNROLL
    for (unsigned n = 0; n < 8; n++) {
        float x = sees(n, 0) ? __expf(scores[n][2 * i] - max) : 0;
        float y = sees(n, 1) ? __expf(scores[n][2 * i + 1] - max) : 0;
        sums[n / 4] = sums[n / 4] + x + y;
        probs[n] = split_halves(x, y);
    }
    return {max, warp_sum(sums[0], 4) + warp_sum(sums[1], 4)};
}

DEVICE void accumulate_wide(wide_queries &q, const uint2 (&probs)[2][8], const rescale (&f)[2],
                            const wide_page &page, gpu_kv_layout kv)
{
    unsigned g = lane_index() / 4, t = lane_index() % 4;
    UNROLL
    for (unsigned band = 0; band < NARROW_HEAD / 32; band++) {
        if (32 * band >= kv.width)
            break;
        float pv[4][4] = {};
        UNROLL
        for (unsigned n = 0; n < 8; n++)
            accumulate_pair(pv, probs[0][n], probs[1][n], page.values[8 * n + 2 * t][8 * band + g],
                            page.values[8 * n + 2 * t + 1][8 * band + g]);
        fold_band(q.acc[band], pv, f);
    }
}

DEVICE void store_wide(const wide_queries &q, const attention_args &args, const query_tile &tile,
                       uint32_t first)
{
    UNROLL
    for (unsigned i = 0; i < 2; i++) {
        if (first + 8 * i >= tile.count)
            return;
        size_t row = row_of(args, tile, first + 8 * i);
        float factor = final_factor(args, row, q.running[i]), *output = row_at(args.output, row);
        UNROLL
        for (unsigned n = 0; n < NARROW_HEAD / 16; n++) {
            uint32_t column = n / 2 * 32 + lane_index() % 4 * 8 + n % 2 * 4;
            const float *acc = q.acc[n / 2][i] + n % 2 * 4;
            store_four(output, args.kv.head_dim, column,
                       {acc[0] * factor, acc[1] * factor, acc[2] * factor, acc[3] * factor});
        }
    }
}

/* The last tiles see the most pages, so they go first. The values are copied while the scores are made, and
 * the next keys while the values are added. */
DEVICE void attention_wide(const attention_args &args)
{
    __shared__ wide_page page;
    query_tile tile = find_tile(args, gridDim.x - 1 - blockIdx.x);
    uint32_t first = warp_index() * TILE_QUERIES + lane_index() / 4, slot = threadIdx.x / 4;
    uint32_t start = tile.all.start / PAGE_TOKENS * PAGE_TOKENS;
    kv_ref key = key_at(args, tile, start + slot);
    await_earlier_kernels();
    stage_slot(page.keys[slot], key.codes, args.kv);
    wide_queries q = {};
    load_wide_queries(q, args, tile, first);
    NO_UNROLL
    for (; start < tile.all.end; start += PAGE_TOKENS) {
        await_copies();
        __syncthreads();
        stage_slot(page.values[slot], value_beside(key, args.kv).codes, args.kv);
        key = key_at(args, tile, start + PAGE_TOKENS + slot);
        float scores[8][4] = {};
        score_wide(scores, q, page, args.kv);
        uint2 probs[2][8];
        rescale f[2];
        bool masked =
            __ballot_sync(~0U, start < q.visible[1].start || start + PAGE_TOKENS > q.visible[0].end);
        UNROLL
        for (unsigned i = 0; i < 2; i++)
            f[i] = fold(q.running[i], masked ? softmax_wide<true>(probs[i], scores, i, q.visible[i], start)
                                             : softmax_wide<false>(probs[i], scores, i, q.visible[i], start));
        await_copies();
        __syncthreads();
        if (start + PAGE_TOKENS < tile.all.end)
            stage_slot(page.keys[slot], key.codes, args.kv);
        accumulate_wide(q, probs, f, page, args.kv);
    }
    store_wide(q, args, tile, first);
}
