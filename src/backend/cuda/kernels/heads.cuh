/* From projections to attention in one kernel: the norms of queries and keys, RoPE, and the store in the KV
 * cache. A warp takes a head of one row. */
#pragma once

#include "backend/cuda/kernels/rows.cuh"

/* The spans need not be in the order of their rows. */
DEVICE kv_ref slot_of_row(const heads_args &args, uint32_t row, uint32_t head, uint32_t side)
{
    const attention_args &a = args.attention;
    uint32_t found = 0;
    for (uint32_t i = lane_index(); i < a.span_count; i += WARP)
        if (row - load_uncached(&a.spans[i].row) < load_uncached(&a.spans[i].count))
            found = i;
    const span_view *span = &a.spans[warp_max_u32(found)];
    uint32_t slot = load_uncached(&span->slot) + row - load_uncached(&span->row);
    return kv_ref_at(load_uncached(&a.pages[load_uncached(&span->pages) + slot / PAGE_TOKENS]) + a.offset,
                     a.kv, head, side, slot % PAGE_TOKENS);
}

struct head_smem {
    float x[HEAD_DIM_LIMIT], weight[HEAD_DIM_LIMIT], cos_sin[HEAD_DIM_LIMIT];
};

DEVICE void norm_and_rope(head_smem &s, const heads_args &args, const float *head, const float *weight,
                          uint32_t row)
{
    const uint32_t dim = args.attention.kv.head_dim, pairs = args.cos_sin.width / 2;
    float squares = 0;
    NO_UNROLL
    for (uint32_t first = lane_index(); first < dim; first += 4 * WARP) {
        float loaded[4][3];
        UNROLL
        for (uint32_t i = 0, c = first; i < 4; i++, c += WARP) {
            loaded[i][0] = c < dim ? head[c] : 0;
            loaded[i][1] = c < dim && weight ? weight[c] : 1;
            loaded[i][2] = c < 2 * pairs ? row_at(args.cos_sin, row)[c] : 0;
        }
        UNROLL
        for (uint32_t i = 0, c = first; i < 4; i++, c += WARP) {
            squares = fmaf(loaded[i][0], loaded[i][0], squares);
            if (c < dim)
                s.x[c] = loaded[i][0], s.weight[c] = loaded[i][1], s.cos_sin[c] = loaded[i][2];
        }
    }
    float factor = weight ? rms_factor(warp_sum(squares, WARP), dim, args.epsilon) : 1;
    __syncwarp();
    uint32_t spacing = args.style == ROPE_NEOX ? 1 : 2, partner = args.style == ROPE_NEOX ? pairs : 1;
    auto normed = [&](uint32_t c) { return s.x[c] * factor * s.weight[c]; };
    NO_UNROLL
    for (uint32_t i = lane_index(); i < pairs; i += WARP) {
        float x = normed(i * spacing), y = normed(i * spacing + partner);
        s.x[i * spacing] = x * s.cos_sin[i] - y * s.cos_sin[pairs + i];
        s.x[i * spacing + partner] = y * s.cos_sin[i] + x * s.cos_sin[pairs + i];
    }
    NO_UNROLL
    for (uint32_t c = 2 * pairs + lane_index(); c < dim; c += WARP)
        s.x[c] = normed(c);
    __syncwarp();
}

/* The grid is [rows, heads / warps], where the heads are the queries', the keys' and then the values'. */
DEVICE void prepare_heads(const heads_args &args)
{
    __shared__ head_smem smem[THREADS_prepare_heads / WARP];
    const attention_args &a = args.attention;
    const uint32_t row = blockIdx.x, queries = a.kv.heads * a.group, dim = a.kv.head_dim;
    uint32_t head = blockIdx.y * (blockDim.x / WARP) + warp_index();
    bool is_query = head < queries, is_value = head >= queries + a.kv.heads;
    head -= is_query ? 0 : queries + is_value * a.kv.heads;
    bool busy = is_query || head < a.kv.heads;
    const float *weight = is_query ? args.query_norm : args.key_norm;
    if (weight && 32 * lane_index() < dim)
        prefetch(weight + 32 * lane_index());
    if (!a.table_ready)
        await_earlier_kernels();
    kv_ref slot = busy && !is_query ? slot_of_row(args, row, head, is_value) : kv_ref{};
    await_earlier_kernels();
    if (!busy)
        return;

    float *x = is_query ? row_at(a.queries, (size_t)row * queries + head)
                        : row_at(is_value ? args.values : args.keys, row) + head * dim;
    head_smem &s = smem[warp_index()];
    if (!is_value)
        norm_and_rope(s, args, x, weight, row);
    if (!is_query)
        return store_head(slot, is_value ? x : s.x, a.kv);
    UNROLL_BY_4
    for (uint32_t c = lane_index(); c < dim; c += WARP)
        x[c] = s.x[c];
}
