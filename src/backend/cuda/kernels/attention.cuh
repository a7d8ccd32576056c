/* Attention on the tensor cores, with an online softmax as in FlashAttention.
 *
 * Each page of 64 positions gets a softmax of its own, and those are folded together in order. In a prefill,
 * one block goes through all the pages. In decoding, each page has a block and attention_combine folds them,
 * as in flash decoding. The bits are the same either way. */
#pragma once

#include "backend/cuda/kernels/kv_cache.cuh"

/* The largest score, and the sum of exp(score - max). */
struct softmax_stats {
    float max, sum;
};

/* The factors for the accumulator so far, and for the new page's. */
struct rescale {
    float old, fresh;
};

DEVICE rescale fold(softmax_stats &running, softmax_stats page)
{
    float max = fmaxf(running.max, page.max);
    rescale f = {__expf(running.max - max), __expf(page.max - max)};
    running = {max, fmaf(running.sum, f.old, page.sum * f.fresh)};
    return f;
}

DEVICE float fold_acc(float old, float fresh, rescale f)
{
    return fmaf(old, f.old, fresh * f.fresh);
}

/* A partial result, like a row of softmax_state, is the accumulator [kv.width] and then its stats. */
DEVICE softmax_stats &stats_in(float *state, gpu_kv_layout kv)
{
    return *(softmax_stats *)(state + kv.width);
}

struct query_tile {
    span_view span;
    uint32_t head, first, count; /* its queries, numbered token by token within the span */
    visible_range all;
};

/* As attention_visible on the host. */
DEVICE visible_range visible_to(const attention_args &args, const query_tile &tile, uint32_t query)
{
    uint32_t position = tile.span.position + (tile.first + min_of(query, tile.count - 1)) / args.group;
    uint32_t first = window_start(position, args.window, args.chunked);
    uint32_t start = args.chunk ? args.chunk_start : tile.span.streamed;
    uint32_t end = args.chunk ? args.chunk_end : (tile.span.horizon ? tile.span.horizon : position + 1);
    return {min_of(max_of(max_of(first, tile.span.floor), start), end), end};
}

DEVICE query_tile find_tile(const attention_args &args, uint32_t block)
{
    if (!args.table_ready || args.gather.rows)
        await_earlier_kernels();
    uint32_t number = args.first_block + block, tile_index = number / args.kv.heads, low = 0;
    for (uint32_t high = args.span_count; low + 1 < high;) {
        uint32_t middle = (low + high) / 2;
        if (load_uncached(&args.spans[middle].first_tile) <= tile_index)
            low = middle;
        else
            high = middle;
    }
    query_tile tile;
    UNROLL
    for (unsigned i = 0; i < sizeof tile.span / 4; i++)
        ((uint32_t *)&tile.span)[i] = load_uncached((const uint32_t *)&args.spans[low] + i);
    tile.head = number % args.kv.heads;
    tile.first = (tile_index - tile.span.first_tile) * args.tile_size;
    tile.count = min_of(tile.span.count * args.group - tile.first, args.tile_size);
    tile.all = {visible_to(args, tile, 0).start, visible_to(args, tile, tile.count - 1).end};
    return tile;
}

DEVICE uint32_t pages_of(visible_range s)
{
    return s.start < s.end ? (s.end - 1) / PAGE_TOKENS - s.start / PAGE_TOKENS + 1 : 0;
}

/* A query's row in the queries, the output and softmax_state. */
DEVICE size_t row_of(const attention_args &args, const query_tile &tile, uint32_t query)
{
    uint32_t index = tile.first + query;
    return ((size_t)(tile.span.row + index / args.group) * args.kv.heads + tile.head) * args.group +
           index % args.group;
}

DEVICE float *state_of(const attention_args &args, uint32_t split, uint32_t query)
{
    size_t index = ((size_t)blockIdx.x * args.splits + split) * args.tile_queries + query;
    return args.states + index * (args.kv.width + STATS_FLOATS);
}

/* A position that no query sees is read from one that some query does, and is masked later. */
DEVICE kv_ref key_at(const attention_args &args, const query_tile &tile, uint32_t position)
{
    uint32_t slot = min_of(max_of(position, tile.all.start), tile.all.end - 1);
    if (args.chunk) {
        size_t page_bytes = (size_t)args.kv.heads * args.kv.sides * args.kv.side_bytes;
        return kv_ref_at(args.chunk + (slot - args.chunk_start) / PAGE_TOKENS * page_bytes, args.kv,
                         tile.head, 0, slot % PAGE_TOKENS);
    }
    if (tile.span.tree_slots != NO_TREE_SLOTS && slot >= tile.span.fork &&
        slot < tile.span.position + tile.span.count)
        slot = load_uncached(&args.tree_slots[tile.span.tree_slots + slot - tile.span.fork]);
    return kv_ref_at(load_uncached(&args.pages[tile.span.pages + slot / PAGE_TOKENS]) + args.offset, args.kv,
                     tile.head, 0, slot % PAGE_TOKENS);
}

DEVICE kv_ref gathered_key_at(const attention_args &args, const query_tile &tile, uint32_t position)
{
    uint32_t row = tile.span.row - args.spans->row, index = min_of(position, tile.all.end - 1);
    kv_place place = kv_view_find(&args.gather.from, gather_entry(&args.gather, row, tile.head, index));
    return kv_ref_at(place.part, args.kv, tile.head, 0, place.slot);
}

DEVICE kv_ref value_beside(kv_ref key, gpu_kv_layout kv)
{
    uint32_t distance = (kv.sides - 1) * kv.side_bytes;
    return {key.codes + distance, key.scales + distance / 2};
}

/* Two floats as a pair of halves, and a second pair for their rounding errors. */
DEVICE uint2 split_halves(float x, float y)
{
    uint32_t first = to_half(x), second = to_half(y);
    return {first | second << 16, to_half(x - from_half(first)) | to_half(y - from_half(second)) << 16};
}

/* A block's shared memory. Rows are padded so that a warp's reads fall on different banks. */
template <unsigned max_dim> struct alignas(16) attention_smem {
    uint2 queries[TILE_QUERIES][max_dim / 2 + 8];
    union {
        float scores[TILE_QUERIES][PAGE_TOKENS + 8];
        uint2 probs[TILE_QUERIES][PAGE_TOKENS / 2 + 4];
    };
    kv_ref keys[PAGE_TOKENS];
    softmax_stats page[TILE_QUERIES];
};

template <unsigned max_dim>
DEVICE void load_queries(attention_smem<max_dim> &smem, const attention_args &args, const query_tile &tile)
{
    constexpr unsigned warps = 4, batch = max_dim <= NARROW_HEAD ? TILE_QUERIES / warps : 1;
    NO_UNROLL
    for (uint32_t first = warp_index(); first < TILE_QUERIES; first += batch * warps) {
        head_row<max_dim> heads[batch];
        UNROLL
        for (uint32_t i = 0, q = first; i < batch; i++, q += warps)
            heads[i] = load_head<max_dim>(row_at(args.queries, row_of(args, tile, q)),
                                          q < tile.count ? args.kv.head_dim : 0);
        UNROLL
        for (uint32_t i = 0, q = first; i < batch; i++, q += warps) {
            each_column(heads[i], max_dim, [&](float &x, uint32_t) { x *= args.scale; });
            hadamard(heads[i], args.kv);
            each_column(heads[i], max_dim, [&](float x, uint32_t column) {
                uint16_t *pair = (uint16_t *)&smem.queries[q][column / 2];
                pair[column % 2] = to_half(x);
                pair[2 + column % 2] = to_half(x - from_half(to_half(x)));
            });
        }
    }
}

/* scores [TILE_QUERIES, PAGE_TOKENS] = Q K^T. A warp takes 16 slots. */
template <bool quantized, unsigned max_dim>
DEVICE void score_page(attention_smem<max_dim> &smem, gpu_kv_layout kv)
{
    unsigned g = lane_index() / 4, t = lane_index() % 4, first = 16 * warp_index();
    kv_ref keys[2] = {smem.keys[first + g], smem.keys[first + 8 + g]};
    float scores[2][4] = {};
    UNROLL_BY_8
    for (uint32_t start = 0; start < kv.width; start += 16) {
        uint32_t column = start + 4 * t;
        const uint2 *upper = &smem.queries[g][column / 2], *lower = &smem.queries[g + 8][column / 2];
        UNROLL
        for (unsigned n = 0; n < 2; n++) {
            uint2 key = load_four<quantized>(keys[n], kv, column);
            mma_f16(scores[n], upper[0], lower[0], key.x);
            mma_f16(scores[n], upper[1], lower[1], key.y);
        }
    }
    UNROLL
    for (unsigned i = 0; i < 8; i++)
        smem.scores[g + i / 2 % 2 * 8][first + i / 4 * 8 + 2 * t + i % 2] = scores[i / 4][i % 4];
}

/* probs = exp(scores - the page's maximum), with the mask. Eight threads take a query. Each has two of
 * every eight slots in one half of the page, which is how attention_wide has them. */
template <unsigned max_dim>
DEVICE void softmax_page(attention_smem<max_dim> &smem, visible_range visible, uint32_t start)
{
    unsigned query = threadIdx.x / 8, first = threadIdx.x % 8 / 4 * 32 + threadIdx.x % 4 * 2;
    auto slot = [&](unsigned i) { return first + i / 2 * 8 + i % 2; };
    auto sees = [&](unsigned i) { return start + slot(i) >= visible.start && start + slot(i) < visible.end; };
    float values[8], max = -FLT_MAX, sum = 0;
    UNROLL
    for (unsigned i = 0; i < 8; i++) {
        values[i] = smem.scores[query][slot(i)];
        max = sees(i) ? fmaxf(max, values[i]) : max;
    }
    max = warp_max(max, 8);
    UNROLL
    for (unsigned i = 0; i < 8; i++) {
        values[i] = sees(i) ? __expf(values[i] - max) : 0;
        sum += values[i];
    }
    sum = warp_sum(sum, 8);
    UNROLL
    for (unsigned i = 0; i < 8; i += 2)
        smem.probs[query][slot(i) / 2] = split_halves(values[i], values[i + 1]);
    if (first == 0)
        smem.page[query] = {max, sum};
}

/* Adds eight slots to P V. The lane has two of them, and `a` and `b` are four columns of their values. */
DEVICE void accumulate_pair(float (&pv)[4][4], uint2 upper, uint2 lower, uint2 a, uint2 b)
{
    UNROLL
    for (unsigned j = 0; j < 4; j++)
        mma_f16(pv[j], upper, lower,
                __byte_perm(j < 2 ? a.x : a.y, j < 2 ? b.x : b.y, j % 2 ? 0x7632 : 0x5410));
}

DEVICE void fold_band(float (&acc)[2][8], const float (&pv)[4][4], const rescale (&f)[2])
{
    UNROLL
    for (unsigned i = 0; i < 16; i++)
        acc[i / 8][i % 8] = fold_acc(acc[i / 8][i % 8], pv[i % 4][i / 4], f[i / 8]);
}

/* Folds P V into the accumulator, for a band of 32 columns that one warp takes. Lane 4 g + t has eight of
 * them, from 8 t on, for queries g and g + 8. */
template <bool quantized, unsigned max_dim>
DEVICE void accumulate_band(float (&acc)[2][8], const attention_smem<max_dim> &smem, gpu_kv_layout kv,
                            uint32_t first, const rescale (&f)[2])
{
    unsigned g = lane_index() / 4, t = lane_index() % 4;
    uint32_t column = min_of(first + 4 * g, kv.width - 4U);
    float pv[4][4] = {};
    UNROLL
    for (unsigned pair = 0; pair < PAGE_TOKENS / 2; pair += 4) {
        uint2 a = load_four<quantized>(value_beside(smem.keys[2 * (pair + t)], kv), kv, column);
        uint2 b = load_four<quantized>(value_beside(smem.keys[2 * (pair + t) + 1], kv), kv, column);
        accumulate_pair(pv, smem.probs[g][pair + t], smem.probs[g + 8][pair + t], a, b);
    }
    fold_band(acc, pv, f);
}

/* A thread's part of the online softmax of two queries. */
template <unsigned max_dim> struct online_softmax {
    static constexpr unsigned bands = (max_dim + 127) / 128;
    float acc[bands][2][8];
    softmax_stats running[2];
};

/* Calls visit(sum, i, column) for each of the thread's accumulators that is in use. Its query is g + 8 i. */
template <unsigned max_dim, class F>
DEVICE void each_acc(online_softmax<max_dim> &p, const query_tile &tile, gpu_kv_layout kv, F visit)
{
    UNROLL
    for (unsigned n = 0; n < 16 * p.bands; n++) {
        uint32_t i = n / 8 % 2, column = n / 16 * 128 + 32 * warp_index() + lane_index() % 4 * 8 + n % 8;
        if (lane_index() / 4 + 8 * i < tile.count && column < kv.width)
            visit(p.acc[n / 16][i][n % 8], i, column);
    }
}

template <bool quantized, unsigned max_dim>
DEVICE void add_page(online_softmax<max_dim> &p, attention_smem<max_dim> &smem, const attention_args &args,
                     visible_range visible, uint32_t start)
{
    __syncthreads();
    score_page<quantized>(smem, args.kv);
    __syncthreads();
    softmax_page(smem, visible, start);
    __syncthreads();
    unsigned g = lane_index() / 4;
    rescale f[2] = {fold(p.running[0], smem.page[g]), fold(p.running[1], smem.page[g + 8])};
    UNROLL
    for (unsigned band = 0; band < p.bands; band++)
        if (128 * band + 32 * warp_index() < args.kv.width)
            accumulate_band<quantized>(p.acc[band], smem, args.kv, 128 * band + 32 * warp_index(), f);
    __syncthreads();
}

/* The grid is [query tiles * KV heads, splits]. Each block leaves a partial result for attention_combine. */
template <unsigned max_dim> DEVICE void attend(const attention_args &args)
{
    __shared__ attention_smem<max_dim> smem;
    query_tile tile = find_tile(args, blockIdx.x);
    uint32_t pages = pages_of(tile.all), split = blockIdx.y, g = lane_index() / 4;
    uint32_t first_page = tile.all.start / PAGE_TOKENS, slot = threadIdx.x % PAGE_TOKENS;
    /* Each page's addresses are looked up, and its keys and values prefetched, one iteration early. */
    auto find_key = [&](uint32_t page) {
        kv_ref key = {};
        if (uint32_t position = (first_page + page) * PAGE_TOKENS + slot; page < pages)
            key = args.gather.rows ? gathered_key_at(args, tile, position) : key_at(args, tile, position);
        const uint8_t *codes = threadIdx.x < PAGE_TOKENS ? key.codes : value_beside(key, args.kv).codes;
        for (uint32_t at = 0; page < pages && args.splits > 1 && at < args.kv.width * args.kv.bits / 8U;
             at += 128)
            prefetch(codes + at);
        return key;
    };
    kv_ref next = find_key(split);
    visible_range visible = visible_to(args, tile, threadIdx.x / 8);
    await_earlier_kernels();
    if (args.splits > 1 && split >= pages)
        return;
    load_queries(smem, args, tile);

    online_softmax<max_dim> p = {{}, {{-FLT_MAX, 0}, {-FLT_MAX, 0}}};
    if (args.splits == 1 && tile.span.streamed)
        each_acc(p, tile, args.kv, [&](float &sum, uint32_t i, uint32_t column) {
            sum = row_at(args.softmax_state, row_of(args, tile, g + 8 * i))[column];
            p.running[i] = stats_in(row_at(args.softmax_state, row_of(args, tile, g + 8 * i)), args.kv);
        });
    NO_UNROLL
    for (uint32_t page = split; page < pages; page += args.splits) {
        uint32_t start = (first_page + page) * PAGE_TOKENS;
        if (threadIdx.x < PAGE_TOKENS)
            smem.keys[slot] = next;
        next = find_key(page + args.splits);
        if (args.kv.bits < 16)
            add_page<true>(p, smem, args, visible, start);
        else
            add_page<false>(p, smem, args, visible, start);
    }
    float *states[2] = {state_of(args, split, g), state_of(args, split, g + 8)};
    each_acc(p, tile, args.kv, [&](float sum, uint32_t i, uint32_t column) {
        states[i][column] = sum;
        if (column == 0)
            stats_in(states[i], args.kv) = p.running[i];
    });
}

DEVICE void attention_128(const attention_args &args)
{
    attend<NARROW_HEAD>(args);
}

DEVICE void attention_256(const attention_args &args)
{
    attend<WIDE_HEAD>(args);
}

DEVICE void attention_576(const attention_args &args)
{
    attend<HEAD_DIM_LIMIT>(args);
}

/* The factor that normalizes a query's accumulator. A sink is one more key, whose value is zero. */
DEVICE float final_factor(const attention_args &args, size_t row, softmax_stats running)
{
    rescale f = {1, 0};
    if (args.sinks)
        f = fold(running, {args.sinks[row % (args.kv.heads * args.group)], 1});
    return __fdividef(f.old, running.sum);
}

DEVICE float fold_splits(const attention_args &args, uint32_t splits, uint32_t column, float sum,
                         softmax_stats &running)
{
    enum { BATCH = 16 };
    const float *first_state = state_of(args, 0, blockIdx.y);
    uint32_t stride = args.tile_queries * (args.kv.width + STATS_FLOATS);
    NO_UNROLL
    for (uint32_t first = 0; first < splits; first += BATCH) {
        float acc[BATCH];
        softmax_stats pages[BATCH];
        UNROLL
        for (unsigned i = 0; i < BATCH; i++) {
            float *state = (float *)first_state + (first + i) * stride;
            acc[i] = first + i < splits ? state[column] : 0;
            pages[i] = first + i < splits ? stats_in(state, args.kv) : softmax_stats{-FLT_MAX, 0};
        }
        /* An empty page changes nothing, and without a branch the exponentials overlap. */
        UNROLL
        for (unsigned i = 0; i < BATCH; i++)
            sum = fold_acc(sum, acc[i], fold(running, pages[i]));
    }
    return sum;
}

/* A block takes one query, and folds its splits into the output, or for a chunk into softmax_state. */
DEVICE void attention_combine(const attention_args &args)
{
    __shared__ float acc[HEAD_DIM_LIMIT];
    query_tile tile = find_tile(args, blockIdx.x);
    size_t row = row_of(args, tile, blockIdx.y);
    uint32_t splits = args.splits > 1 ? pages_of(tile.all) : 1;
    float *saved = row_at(args.softmax_state, row), *output = row_at(args.output, row);
    bool resumes = args.splits > 1 && tile.span.streamed, is_final = !args.chunk && args.kv.bits == 16;
    await_earlier_kernels();
    if (blockIdx.y >= tile.count)
        return;
    softmax_stats running = {};
    NO_UNROLL
    for (uint32_t start = 0; start < args.kv.width; start += blockDim.x) {
        uint32_t own = start + threadIdx.x, column = min_of(own, args.kv.width - 1U);
        running = resumes ? stats_in(saved, args.kv) : softmax_stats{-FLT_MAX, 0};
        float sum = fold_splits(args, splits, column, resumes ? saved[column] : 0, running);
        if (is_final && own < args.kv.head_dim)
            output[own] = sum * final_factor(args, row, running);
        else if (own < args.kv.width)
            acc[own] = sum;
    }
    if (is_final)
        return;
    __syncthreads();
    if (args.chunk) {
        for (uint32_t column = threadIdx.x; column < args.kv.width; column += blockDim.x)
            saved[column] = acc[column];
        if (threadIdx.x == 0)
            stats_in(saved, args.kv) = running;
    } else if (warp_index() == 0) {
        auto head = load_head(acc, args.kv.width);
        float factor = final_factor(args, row, running);
        hadamard(head, args.kv);
        each_column(head, args.kv.width, [&](float x, uint32_t column) {
            if (column < args.kv.head_dim)
                output[column] = x * factor;
        });
    }
}
