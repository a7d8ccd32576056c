/* Attention on the tensor cores. Each page of 64 positions gets a softmax of its own, and those are folded
 * together in order. So it makes no difference to the bits whether one block goes through the pages, as in a
 * prefill, or each page has a block and join_attention folds them, as in decoding. */
#pragma once

#include "backend/cuda/kernels/kv_cache.cuh"

struct softmax {
    float peak, total;
};

/* What the sums so far and the new ones are each multiplied by. */
struct factors {
    float old, fresh;
};

DEVICE factors fold(softmax &running, softmax page)
{
    float peak = fmaxf(running.peak, page.peak);
    factors f = {__expf(running.peak - peak), __expf(page.peak - peak)};
    running = {peak, fmaf(running.total, f.old, page.total * f.fresh)};
    return f;
}

DEVICE float fold_sum(float old, float fresh, factors f)
{
    return fmaf(old, f.old, fresh * f.fresh);
}

/* A state, like a row of the carry, has the sums and then this. */
DEVICE softmax &softmax_in(float *state, slot_layout kv)
{
    return *(softmax *)(state + kv.width);
}

struct unit {
    span_view span;
    uint32_t head, first, count; /* its queries, numbered row by row within the span */
    visible_range all;
};

DEVICE visible_range sight_of(const attention_job &job, const unit &u, uint32_t query)
{
    uint32_t position = u.span.position + (u.first + least(query, u.count - 1)) / job.group;
    uint32_t first = job.window && position >= job.window ? position + 1 - job.window : 0;
    uint32_t start = job.stretch ? job.stretch_start : u.span.carried;
    uint32_t end = job.stretch ? job.stretch_end : u.span.horizon ? u.span.horizon : position + 1;
    return {least(most(most(first, u.span.floor), start), end), end};
}

/* Past this processor's cache, which is not to be trusted before the earlier kernels are done. */
template <class T> DEVICE T load_fresh(const T *from)
{
    return *(const volatile T *)from;
}

DEVICE unit find_unit(const attention_job &job)
{
    if (!job.is_listed)
        await_earlier_kernels();
    uint32_t number = job.first_unit + blockIdx.x, tile = number / job.kv.heads, low = 0;
    for (uint32_t high = job.span_count; low + 1 < high;) {
        uint32_t middle = (low + high) / 2;
        (load_fresh(&job.spans[middle].first_tile) <= tile ? low : high) = middle;
    }
    unit u;
    UNROLL
    for (unsigned i = 0; i < sizeof u.span / 4; i++)
        ((uint32_t *)&u.span)[i] = load_fresh((const uint32_t *)&job.spans[low] + i);
    u.head = number % job.kv.heads;
    u.first = (tile - u.span.first_tile) * TILE_QUERIES;
    u.count = least(u.span.count * job.group - u.first, (uint32_t)TILE_QUERIES);
    u.all = {sight_of(job, u, 0).start, sight_of(job, u, u.count - 1).end};
    return u;
}

DEVICE uint32_t pages_of(visible_range s)
{
    return s.start < s.end ? (s.end - 1) / PAGE_TOKENS - s.start / PAGE_TOKENS + 1 : 0;
}

/* Among the queries, the output and the carry. */
DEVICE size_t row_of(const attention_job &job, const unit &u, uint32_t query)
{
    uint32_t index = u.first + query;
    return ((size_t)(u.span.row + index / job.group) * job.kv.heads + u.head) * job.group + index % job.group;
}

DEVICE float *state_of(const attention_job &job, uint32_t part, uint32_t query)
{
    size_t index = ((size_t)blockIdx.x * job.parts + part) * job.tile_queries + query;
    return job.states + index * (job.kv.width + STATE_EXTRA);
}

/* A position that no query sees is read from one that some query does, and gets no weight. */
DEVICE entry key_at(const attention_job &job, const unit &u, uint32_t position)
{
    uint32_t slot = least(most(position, u.all.start), u.all.end - 1);
    if (job.stretch) {
        size_t share_bytes = (size_t)job.kv.heads * job.kv.sides * job.kv.side_bytes;
        return entry_at(job.stretch + (slot - job.stretch_start) / PAGE_TOKENS * share_bytes, job.kv, u.head,
                        0, slot % PAGE_TOKENS);
    }
    if (u.span.tree_slots != NO_DETOUR && slot >= u.span.fork && slot < u.span.position + u.span.count)
        slot = load_fresh(&job.detours[u.span.tree_slots + slot - u.span.fork]);
    return entry_at(load_fresh(&job.pages[u.span.pages + slot / PAGE_TOKENS]) + job.offset, job.kv, u.head, 0,
                    slot % PAGE_TOKENS);
}

DEVICE entry value_beside(entry key, slot_layout kv)
{
    uint32_t distance = (kv.sides - 1) * kv.side_bytes;
    return {key.codes + distance, key.scales + distance / 2};
}

/* Two floats as two halves, and as two more for what those leave out. */
DEVICE uint2 split(float x, float y)
{
    uint32_t first = to_half(x), second = to_half(y);
    return {first | second << 16, to_half(x - from_half(first)) | to_half(y - from_half(second)) << 16};
}

/* A block's shared memory. Rows are padded so that a warp's reads fall on different banks. */
template <unsigned widest> struct alignas(16) desk {
    uint2 queries[TILE_QUERIES][widest / 2 + 8];
    union {
        float scores[TILE_QUERIES][PAGE_TOKENS + 8];
        uint2 weights[TILE_QUERIES][PAGE_TOKENS / 2 + 4];
    };
    entry keys[PAGE_TOKENS];
    softmax page[TILE_QUERIES];
};

template <unsigned widest> DEVICE void load_queries(desk<widest> &d, const attention_job &job, const unit &u)
{
    constexpr unsigned warps = 4, together = widest <= NARROW_HEAD ? TILE_QUERIES / warps : 1;
    NO_UNROLL
    for (uint32_t first = warp_index(); first < TILE_QUERIES; first += together * warps) {
        head_row<widest> heads[together];
        UNROLL
        for (uint32_t i = 0, q = first; i < together; i++, q += warps)
            heads[i] =
                load_head<widest>(row_at(job.queries, row_of(job, u, q)), q < u.count ? job.kv.head_dim : 0);
        UNROLL
        for (uint32_t i = 0, q = first; i < together; i++, q += warps) {
            each_column(heads[i], widest, [&](float &x, uint32_t) { x *= job.scale; });
            rotate_slot(heads[i], job.kv);
            each_column(heads[i], widest, [&](float x, uint32_t column) {
                uint16_t *pair = (uint16_t *)&d.queries[q][column / 2];
                pair[column % 2] = to_half(x);
                pair[2 + column % 2] = to_half(x - from_half(to_half(x)));
            });
        }
    }
}

/* A warp takes 16 slots. */
template <bool quantized, unsigned widest> DEVICE void score_page(desk<widest> &d, slot_layout kv)
{
    unsigned g = lane_index() / 4, t = lane_index() % 4, first = 16 * warp_index();
    entry keys[2] = {d.keys[first + g], d.keys[first + 8 + g]};
    float scores[2][4] = {};
    UNROLL_BY_8
    for (uint32_t start = 0; start < kv.width; start += 16) {
        uint32_t column = start + 4 * t;
        const uint2 *upper = &d.queries[g][column / 2], *lower = &d.queries[g + 8][column / 2];
        UNROLL
        for (unsigned n = 0; n < 2; n++) {
            uint2 key = read_four<quantized>(keys[n], kv, column);
            multiply_halves(scores[n], upper[0], lower[0], key.x);
            multiply_halves(scores[n], upper[1], lower[1], key.y);
        }
    }
    UNROLL
    for (unsigned i = 0; i < 8; i++)
        d.scores[g + i / 2 % 2 * 8][first + i / 4 * 8 + 2 * t + i % 2] = scores[i / 4][i % 4];
}

/* Eight threads take a query. */
template <unsigned widest> DEVICE void weigh_page(desk<widest> &d, visible_range seen, uint32_t start)
{
    unsigned query = threadIdx.x / 8, first = threadIdx.x % 8 * 8;
    auto sees = [&](unsigned i) { return start + first + i >= seen.start && start + first + i < seen.end; };
    float values[8], peak = -FLT_MAX, total = 0;
    UNROLL
    for (unsigned i = 0; i < 8; i++) {
        values[i] = d.scores[query][first + i];
        peak = sees(i) ? fmaxf(peak, values[i]) : peak;
    }
    peak = peak_over(peak, 8);
    UNROLL
    for (unsigned i = 0; i < 8; i++) {
        values[i] = sees(i) ? __expf(values[i] - peak) : 0;
        total += values[i];
    }
    total = sum_over(total, 8);
    UNROLL
    for (unsigned i = 0; i < 8; i += 2)
        d.weights[query][(first + i) / 2] = split(values[i], values[i + 1]);
    if (first == 0)
        d.page[query] = {peak, total};
}

/* A warp takes bands of 32 columns. Lane 4 g + t has eight of them, from 8 t on, for queries g and g + 8. */
template <bool quantized, unsigned widest>
DEVICE void mix_band(float (&sums)[2][8], const desk<widest> &d, slot_layout kv, uint32_t first,
                     const factors (&f)[2])
{
    unsigned g = lane_index() / 4, t = lane_index() % 4;
    uint32_t column = least(first + 4 * g, kv.width - 4U);
    float mixed[4][4] = {};
    UNROLL
    for (unsigned pair = 0; pair < PAGE_TOKENS / 2; pair += 4) {
        uint2 a = read_four<quantized>(value_beside(d.keys[2 * (pair + t)], kv), kv, column);
        uint2 b = read_four<quantized>(value_beside(d.keys[2 * (pair + t) + 1], kv), kv, column);
        UNROLL
        for (unsigned j = 0; j < 4; j++)
            multiply_halves(mixed[j], d.weights[g][pair + t], d.weights[g + 8][pair + t],
                            __byte_perm(j < 2 ? a.x : a.y, j < 2 ? b.x : b.y, j % 2 ? 0x7632 : 0x5410));
    }
    UNROLL
    for (unsigned i = 0; i < 16; i++)
        sums[i / 8][i % 8] = fold_sum(sums[i / 8][i % 8], mixed[i % 4][i / 4], f[i / 8]);
}

/* A thread's share of the running softmaxes of two queries. */
template <unsigned widest> struct progress {
    static constexpr unsigned bands = (widest + 127) / 128;
    float sums[bands][2][8];
    softmax running[2];
};

/* Calls visit(sum, i, column) for each sum that stands for a column of query number g + 8 i. */
template <unsigned widest, class F>
DEVICE void each_sum(progress<widest> &p, const unit &u, slot_layout kv, F visit)
{
    UNROLL
    for (unsigned n = 0; n < 16 * p.bands; n++) {
        uint32_t i = n / 8 % 2, column = n / 16 * 128 + 32 * warp_index() + lane_index() % 4 * 8 + n % 8;
        if (lane_index() / 4 + 8 * i < u.count && column < kv.width)
            visit(p.sums[n / 16][i][n % 8], i, column);
    }
}

template <bool quantized, unsigned widest>
DEVICE void add_page(progress<widest> &p, desk<widest> &d, const attention_job &job, visible_range seen,
                     uint32_t start)
{
    __syncthreads();
    score_page<quantized>(d, job.kv);
    __syncthreads();
    weigh_page(d, seen, start);
    __syncthreads();
    unsigned g = lane_index() / 4;
    factors f[2] = {fold(p.running[0], d.page[g]), fold(p.running[1], d.page[g + 8])};
    UNROLL
    for (unsigned band = 0; band < p.bands; band++)
        if (128 * band + 32 * warp_index() < job.kv.width)
            mix_band<quantized>(p.sums[band], d, job.kv, 128 * band + 32 * warp_index(), f);
    __syncthreads();
}

template <unsigned widest> DEVICE void attend(const attention_job &job)
{
    __shared__ desk<widest> d;
    unit u = find_unit(job);
    uint32_t pages = pages_of(u.all), part = blockIdx.y, g = lane_index() / 4;
    uint32_t first_page = u.all.start / PAGE_TOKENS, slot = threadIdx.x % PAGE_TOKENS;
    /* Each page's entries are found, and sent for, a turn early. */
    auto find_entry = [&](uint32_t page) {
        entry key = page < pages ? key_at(job, u, (first_page + page) * PAGE_TOKENS + slot) : entry{};
        const uint8_t *codes = threadIdx.x < PAGE_TOKENS ? key.codes : value_beside(key, job.kv).codes;
        for (uint32_t at = 0; page < pages && job.parts > 1 && at < job.kv.width * job.kv.bits / 8U;
             at += 128)
            prefetch(codes + at);
        return key;
    };
    entry next = find_entry(part);
    visible_range seen = sight_of(job, u, threadIdx.x / 8);
    await_earlier_kernels();
    if (job.parts > 1 && part >= pages)
        return;
    load_queries(d, job, u);

    progress<widest> p = {{}, {{-FLT_MAX, 0}, {-FLT_MAX, 0}}};
    if (job.parts == 1 && u.span.carried)
        each_sum(p, u, job.kv, [&](float &sum, uint32_t i, uint32_t column) {
            sum = row_at(job.carry, row_of(job, u, g + 8 * i))[column];
            p.running[i] = softmax_in(row_at(job.carry, row_of(job, u, g + 8 * i)), job.kv);
        });
    NO_UNROLL
    for (uint32_t page = part; page < pages; page += job.parts) {
        uint32_t start = (first_page + page) * PAGE_TOKENS;
        if (threadIdx.x < PAGE_TOKENS)
            d.keys[slot] = next;
        next = find_entry(page + job.parts);
        if (job.kv.bits < 16)
            add_page<true>(p, d, job, seen, start);
        else
            add_page<false>(p, d, job, seen, start);
    }
    float *states[2] = {state_of(job, part, g), state_of(job, part, g + 8)};
    each_sum(p, u, job.kv, [&](float sum, uint32_t i, uint32_t column) {
        states[i][column] = sum;
        if (column == 0)
            softmax_in(states[i], job.kv) = p.running[i];
    });
}

DEVICE void attend_narrow(const attention_job &job)
{
    attend<NARROW_HEAD>(job);
}

DEVICE void attend_wide(const attention_job &job)
{
    attend<WIDE_HEAD>(job);
}

DEVICE void attend_widest(const attention_job &job)
{
    attend<HEAD_DIM_LIMIT>(job);
}

/* What a query's sums are multiplied by in the end. A sink is one more key, whose value is zero. */
DEVICE float final_factor(const attention_job &job, size_t row, softmax running)
{
    factors f = {1, 0};
    if (job.sinks)
        f = fold(running, {job.sinks[row % (job.kv.heads * job.group)], 1});
    return __fdividef(f.old, running.total);
}

DEVICE float fold_parts(const attention_job &job, uint32_t parts, uint32_t column, float sum,
                        softmax &running)
{
    enum { TOGETHER = 16 };
    const float *first_state = state_of(job, 0, blockIdx.y);
    uint32_t stride = job.tile_queries * (job.kv.width + STATE_EXTRA);
    NO_UNROLL
    for (uint32_t first = 0; first < parts; first += TOGETHER) {
        float sums[TOGETHER];
        softmax pages[TOGETHER];
        UNROLL
        for (unsigned i = 0; i < TOGETHER; i++) {
            float *state = (float *)first_state + (first + i) * stride;
            sums[i] = first + i < parts ? state[column] : 0;
            pages[i] = first + i < parts ? softmax_in(state, job.kv) : softmax{};
        }
        UNROLL
        for (unsigned i = 0; i < TOGETHER; i++)
            if (first + i < parts)
                sum = fold_sum(sum, sums[i], fold(running, pages[i]));
    }
    return sum;
}

/* A block takes a query, and folds its parts into the output, or for a stretch into the carry. */
DEVICE void join_attention(const attention_job &job)
{
    __shared__ float sums[HEAD_DIM_LIMIT];
    unit u = find_unit(job);
    size_t row = row_of(job, u, blockIdx.y);
    uint32_t parts = job.parts > 1 ? pages_of(u.all) : 1;
    float *carry = row_at(job.carry, row), *output = row_at(job.output, row);
    bool resumes = job.parts > 1 && u.span.carried, is_final = !job.stretch && job.kv.bits == 16;
    await_earlier_kernels();
    if (blockIdx.y >= u.count)
        return;
    softmax running = {};
    NO_UNROLL
    for (uint32_t start = 0; start < job.kv.width; start += blockDim.x) {
        uint32_t own = start + threadIdx.x, column = least(own, job.kv.width - 1U);
        running = resumes ? softmax_in(carry, job.kv) : softmax{-FLT_MAX, 0};
        float sum = fold_parts(job, parts, column, resumes ? carry[column] : 0, running);
        if (is_final && own < job.kv.head_dim)
            output[own] = sum * final_factor(job, row, running);
        else if (own < job.kv.width)
            sums[own] = sum;
    }
    if (is_final)
        return;
    __syncthreads();
    if (job.stretch) {
        for (uint32_t column = threadIdx.x; column < job.kv.width; column += blockDim.x)
            carry[column] = sums[column];
        if (threadIdx.x == 0)
            softmax_in(carry, job.kv) = running;
    } else if (warp_index() == 0) {
        auto head = load_head(sums, job.kv.width);
        float factor = final_factor(job, row, running);
        rotate_slot(head, job.kv);
        each_column(head, job.kv.width, [&](float x, uint32_t column) {
            if (column < job.kv.head_dim)
                output[column] = x * factor;
        });
    }
}
