/* Attention over one KV page with an online softmax, and quantizing of keys and values.
 *
 * A page takes two small matmuls: scores = Q K^T, where a lane is a slot, and acc += P V, where a lane is a
 * column. So both are plain sums in order. Pages are cut by position, and a masked slot changes nothing, so a
 * query's result does not depend on the other queries.
 *
 * Each matmul is cut into panels of [PANEL_DEPTH, PANEL_WIDTH]. The first few queries unpack a panel as they
 * use it, and leave it as floats for the queries that follow. The kernel set defines ATTENTION_VECTORS: how
 * many vectors of sums for each of six queries fit in its registers. */
#pragma once

#include "backend/cpu/simd/vector.h"

#include <float.h>
#include <math.h>

enum {
    PANEL_DEPTH = 64,
    PANEL_WIDTH = ATTENTION_VECTORS * LANES,
    UNPACKING_QUERIES = 4,
    FOLLOWING_QUERIES = 6,
    PREFETCH_BYTES = 64,
};

/* sums[q, c] += factors[q, k] * matrix[k, c], for k below `depth`. The matrix is all or part of one side of a
 * page. */
struct kv_panel {
    float *sums;
    const float *factors;
    size_t sum_stride, factor_stride; /* the first is also the matrix's width */
    uint32_t depth;
    uint32_t first_column, end_column; /* the sums that are needed */
    bool from_zero;                    /* the old sums are not read */
    const uint8_t *packed;
    const float *scales;
    float *unpacked; /* [PANEL_DEPTH, PANEL_WIDTH]; NULL if no queries follow */
    const uint8_t *prefetch;
};

/* How a panel is stored. The loops are compiled for each encoding. */
struct kv_encoding {
    unsigned bits; /* 32 for a panel that is already unpacked */
    enum kv_side side;
};

/* How many of a panel's rows share a word. */
INLINE unsigned rows_in_word(struct kv_encoding encoding)
{
    return encoding.bits < 16 ? 32 / encoding.bits : 1;
}

/* Rows must be loaded in order. `codes` holds what is left of the word that row `k` is in. */
INLINE floats panel_load(const struct kv_panel *p, struct kv_encoding encoding, size_t k, unsigned column,
                         words *codes)
{
    if (encoding.bits == 32)
        return load(p->unpacked + k * PANEL_WIDTH + column);
    if (encoding.bits == 16)
        return load_halves((const uint16_t *)p->packed + k * p->sum_stride + column);
    integers code = (integers)*codes >> (32 - encoding.bits);
    *codes <<= encoding.bits;
    floats scale = encoding.side == KV_KEYS ? load(p->scales + k / KV_GROUP * PAGE_TOKENS + column)
                                            : splat(p->scales[column / KV_GROUP * PAGE_TOKENS + k]);
    return to_floats((words)code) * scale;
}

/* Loads the words that begin at row `k`, and prefetches as many bytes of what comes next. */
INLINE void panel_fetch(const struct kv_panel *p, struct kv_encoding encoding, size_t k, unsigned vectors,
                        words *codes)
{
    size_t bytes = encoding.bits == 16 ? LANES * sizeof(uint16_t) : sizeof *codes,
           row = k / rows_in_word(encoding);
    UNROLL
    for (unsigned v = 0; v < vectors; v++) {
        if (encoding.bits < 16)
            memcpy(&codes[v], (const uint32_t *)p->packed + row * p->sum_stride + v * LANES, sizeof *codes);
        if (encoding.bits < 32 && v * bytes % PREFETCH_BYTES == 0)
            __builtin_prefetch(p->prefetch + (row * vectors + v) * bytes);
    }
}

INLINE void panel_step(const struct kv_panel *p, struct kv_encoding encoding, size_t k, unsigned queries,
                       unsigned vectors, words *codes, floats sums[][ATTENTION_VECTORS])
{
    floats row[ATTENTION_VECTORS];
    UNROLL
    for (unsigned v = 0; v < vectors; v++)
        row[v] = panel_load(p, encoding, k, v * LANES, &codes[v]);
    if (encoding.bits < 32 && queries == UNPACKING_QUERIES && p->unpacked) {
        UNROLL
        for (unsigned v = 0; v < vectors; v++)
            store(p->unpacked + k * PANEL_WIDTH + v * LANES, row[v]);
    }
    UNROLL
    for (unsigned q = 0; q < queries; q++) {
        floats factor = splat(p->factors[q * p->factor_stride + k]);
        UNROLL
        for (unsigned v = 0; v < vectors; v++)
            sums[q][v] = vec_fma(factor, row[v], sums[q][v]);
    }
}

/* The loop runs to the end of the last word. The extra rows are masked slots, whose factors are zero. */
INLINE void panel_matmul(struct kv_panel p, struct kv_encoding encoding, unsigned queries, unsigned vectors)
{
    floats sums[FOLLOWING_QUERIES][ATTENTION_VECTORS];
    UNROLL
    for (unsigned q = 0; q < queries; q++) {
        UNROLL
        for (unsigned v = 0; v < vectors; v++)
            sums[q][v] = p.from_zero ? (floats){0} : load(p.sums + q * p.sum_stride + v * LANES);
    }
    for (size_t k = 0; k < p.depth; k += rows_in_word(encoding)) {
        words codes[ATTENTION_VECTORS] = {0};
        panel_fetch(&p, encoding, k, vectors, codes);
        for (size_t i = 0; i < rows_in_word(encoding); i++)
            panel_step(&p, encoding, k + i, queries, vectors, codes, sums);
    }
    UNROLL
    for (unsigned q = 0; q < queries; q++) {
        UNROLL
        for (unsigned v = 0; v < vectors; v++)
            store(p.sums + q * p.sum_stride + v * LANES, sums[q][v]);
    }
}

/* Takes as many of the `left` queries as suit the registers, and returns that number. */
INLINE uint32_t panel_take(struct kv_panel *p, struct kv_encoding encoding, uint32_t left, unsigned vectors)
{
    /* Eight queries go faster as four and four than as six and two. */
    bool six = encoding.bits == 32 && left >= FOLLOWING_QUERIES && left != 8;
    uint32_t queries = six ? FOLLOWING_QUERIES : MIN(left, UNPACKING_QUERIES);
    if (six)
        panel_matmul(*p, encoding, FOLLOWING_QUERIES, vectors);
    else if (queries == 4)
        panel_matmul(*p, encoding, 4, vectors);
    else if (queries == 3)
        panel_matmul(*p, encoding, 3, vectors);
    else if (queries == 2)
        panel_matmul(*p, encoding, 2, vectors);
    else
        panel_matmul(*p, encoding, 1, vectors);
    p->sums += queries * p->sum_stride;
    p->factors += queries * p->factor_stride;
    return queries;
}

static __attribute__((noinline)) void panel_follow(struct kv_panel p, uint32_t left, bool whole)
{
    const struct kv_encoding unpacked = {.bits = 32};
    while (left)
        left -= whole ? panel_take(&p, unpacked, left, ATTENTION_VECTORS) : panel_take(&p, unpacked, left, 1);
}

/* Cuts `all`, which is a whole side of a page, into panels. */
INLINE void matmul_panels(struct kv_panel all, struct kv_encoding encoding, uint32_t queries)
{
    size_t width = all.sum_stride, element_bytes = encoding.bits == 16 ? sizeof(uint16_t) : sizeof(uint32_t);
    for (uint32_t k = 0; k < all.depth; k += PANEL_DEPTH)
        for (size_t column = round_down(all.first_column, PANEL_WIDTH); column < all.end_column;) {
            bool whole = encoding.side == KV_KEYS || column + PANEL_WIDTH <= width;
            struct kv_panel p = all;
            p.sums += column;
            p.factors += k;
            p.depth = MIN(all.depth - k, PANEL_DEPTH);
            p.from_zero = all.from_zero && !k;
            p.packed += k * width * encoding.bits / 8 + column * element_bytes;
            p.scales += encoding.side == KV_KEYS ? k / KV_GROUP * PAGE_TOKENS + column
                                                 : column / KV_GROUP * PAGE_TOKENS;
            p.prefetch += (k * width + column * p.depth) * encoding.bits / 8;
            uint32_t done = whole ? panel_take(&p, encoding, queries, ATTENTION_VECTORS)
                                  : panel_take(&p, encoding, queries, 1);
            if (done < queries)
                panel_follow(p, queries - done, whole);
            column += whole ? PANEL_WIDTH : LANES;
        }
}

INLINE void matmul_side(struct kv_panel all, struct kv_shape kv, enum kv_side side, uint32_t queries)
{
    alignas(64) float unpacked[PANEL_DEPTH * PANEL_WIDTH], scales[HEAD_DIM_LIMIT / KV_GROUP * PAGE_TOKENS];
    all.unpacked = queries > UNPACKING_QUERIES ? unpacked : NULL;
    all.scales = scales;
    if (kv.bits == 16) {
        matmul_panels(all, (struct kv_encoding){16, side}, queries);
        return;
    }
    size_t start = kv_code_bytes(kv);
    for (size_t i = 0; i < kv_padded_dim(kv) / KV_GROUP * PAGE_TOKENS; i += LANES) {
        store(scales + i, load_halves((const uint16_t *)(all.packed + start) + i));
        __builtin_prefetch(all.prefetch + start + i * sizeof(uint16_t));
    }
    if (kv.bits == 8)
        matmul_panels(all, (struct kv_encoding){8, side}, queries);
    else
        matmul_panels(all, (struct kv_encoding){4, side}, queries);
}

/* Masks the scores that a query does not see, and returns its new running maximum. */
INLINE float mask_scores(struct softmax_state *state, uint32_t q)
{
    float *scores = state->scores[q];
    for (unsigned i = 0; i < state->first[q]; i++)
        scores[i] = -INFINITY;
    for (unsigned i = state->end[q]; i < PAGE_TOKENS; i++)
        scores[i] = -INFINITY;
    floats maxima = splat(state->segment.max[q]);
    UNROLL
    for (unsigned i = 0; i < PAGE_TOKENS; i += LANES)
        maxima = vec_max(load(scores + i), maxima);
    return reduce_max(maxima);
}

/* Replaces one query's scores with exp(score - max). If the maximum has risen, it first rescales the running
 * sum and the accumulator. */
INLINE void softmax_update(struct softmax_state *state, uint32_t q, float max)
{
    struct softmax_sums *sums = &state->segment;
    float *scores = state->scores[q], *exp_sum = sums->sum[q];
    if (sums->max[q] != -FLT_MAX && max > sums->max[q]) {
        uint32_t width = kv_padded_dim(state->kv);
        floats rescale = vec_exp(splat(sums->max[q] - max));
        for (float *acc = sums->acc + q * width, *end = acc + width; acc < end; acc += LANES)
            store(acc, load(acc) * rescale);
        for (unsigned i = 0; i < SUM_LANES; i += LANES)
            store(exp_sum + i, load(exp_sum + i) * rescale);
    }
    sums->max[q] = max;
    UNROLL
    for (unsigned i = 0; i < PAGE_TOKENS; i += LANES) {
        floats weights = vec_exp(load(scores + i) - max);
        store(scores + i, weights);
        store(exp_sum + i % SUM_LANES, load(exp_sum + i % SUM_LANES) + weights);
    }
}

/* scores = Q K^T, for the queries from `first` up to `end`, and at least the slots that are `visible`. */
static void score_slots(struct softmax_state *state, uint32_t first, uint32_t end,
                        struct visible_range visible, const uint8_t *keys, const uint8_t *prefetch)
{
    uint32_t width = kv_padded_dim(state->kv);
    struct kv_panel qk = {.sums = (float *)state->scores + first * PAGE_TOKENS,
                          .factors = state->queries + first * width,
                          .sum_stride = PAGE_TOKENS,
                          .factor_stride = width,
                          .depth = width,
                          .first_column = visible.start,
                          .end_column = visible.end,
                          .from_zero = true,
                          .packed = keys,
                          .prefetch = prefetch};
    matmul_side(qk, state->kv, KV_KEYS, end - first);
}

static void score_page(struct softmax_state *state, uint32_t queries, const uint8_t *keys, bool relu)
{
    float *scores = (float *)state->scores;
    score_slots(state, 0, queries, (struct visible_range){0, PAGE_TOKENS}, keys, keys);
    for (uint32_t i = 0; relu && i < queries * PAGE_TOKENS; i += LANES)
        store(scores + i, vec_max(splat(0), load(scores + i)));
}

static void attend_page(struct softmax_state *state, uint32_t first, uint32_t end, const uint8_t *keys,
                        const uint8_t *values, const uint8_t *next_page)
{
    uint32_t width = kv_padded_dim(state->kv);
    float *scores = (float *)state->scores + first * PAGE_TOKENS, maxima[QUERY_LIMIT];
    struct visible_range visible = {PAGE_TOKENS, 0};
    for (uint32_t q = first; q < end; q++)
        visible = visible_union(visible, (struct visible_range){state->first[q], state->end[q]});

    score_slots(state, first, end, visible, keys, values);
    /* Two loops let the latencies of the queries' reductions overlap. */
    for (uint32_t q = first; q < end; q++)
        maxima[q] = mask_scores(state, q);
    for (uint32_t q = first; q < end; q++)
        softmax_update(state, q, maxima[q]);
    struct kv_panel pv = {.sums = state->segment.acc + first * width,
                          .factors = scores,
                          .sum_stride = width,
                          .factor_stride = PAGE_TOKENS,
                          .depth = visible.end,
                          .end_column = width,
                          .packed = values,
                          .prefetch = next_page};
    matmul_side(pv, state->kv, KV_VALUES, end - first);
}

/* total = total * total_factor + part * part_factor, and part = 0. */
INLINE void fold_row(float *total, float total_factor, float *part, float part_factor, uint32_t width)
{
    for (uint32_t i = 0; i < width; i += LANES) {
        store(total + i, vec_fma(load(part + i), splat(part_factor), load(total + i) * total_factor));
        store(part + i, (floats){0});
    }
}

static void fold_segment(struct softmax_state *state, uint32_t queries)
{
    struct softmax_sums *total = &state->total, *segment = &state->segment;
    uint32_t width = kv_padded_dim(state->kv);
    float total_factors[QUERY_LIMIT], segment_factors[QUERY_LIMIT];
    for (uint32_t q = 0; q < queries; q += LANES) {
        floats earlier = load(total->max + q), later = load(segment->max + q), max = vec_max(later, earlier);
        store(total_factors + q, vec_exp(earlier - max));
        store(segment_factors + q, vec_exp(later - max));
        store(total->max + q, max);
    }
    for (uint32_t q = 0; q < queries; q++) {
        /* A query's neighbours decide whether it meets a segment that it cannot see. Adding that segment's
         * zeros could flip the sign of a zero. */
        if (segment->max[q] == -FLT_MAX) {
            memset(segment->acc + q * width, 0, width * sizeof *segment->acc);
            memset(segment->sum[q], 0, sizeof *segment->sum);
            continue;
        }
        fold_row(total->acc + q * width, total_factors[q], segment->acc + q * width, segment_factors[q],
                 width);
        fold_row(total->sum[q], total_factors[q], segment->sum[q], segment_factors[q], SUM_LANES);
        segment->max[q] = -FLT_MAX;
    }
}

/* Quantizing keys and values. With so few codes, mapping a group's extreme to the last code seldom gives the
 * least error. So several scales near that one are tried, one in each lane. */

enum { SCALE_TRIALS = 16 };

/* Codes run from -limit to limit - 1. */
INLINE floats nearest_code(floats x, float limit)
{
    return vec_min(vec_max(x, splat(-limit)), splat(limit - 1)) + ROUNDER - ROUNDER;
}

/* The scale's sign puts `extreme` on the negative side, which has one more code. */
static float best_scale(const float *group, float extreme, float limit)
{
    static const float overshoots[SCALE_TRIALS] = {-1.6F, -1.4F, -1.2F, -1.0F, -0.8F, -0.6F, -0.4F, -0.2F,
                                                   0,     0.2F,  0.4F,  0.6F,  0.8F,  1.0F,  1.3F,  1.6F};
    float scales[SCALE_TRIALS], gains[SCALE_TRIALS];
    for (unsigned trial = 0; trial < SCALE_TRIALS; trial += LANES) {
        floats inverse = (load(overshoots + trial) + limit) / -extreme, products = {0}, squares = {0};
        for (unsigned i = 0; i < KV_GROUP; i++) {
            floats code = nearest_code(group[i] * inverse, limit);
            products = vec_fma(code, splat(group[i]), products);
            squares = vec_fma(code, code, squares);
        }
        /* The least-squares scale for these codes, and how much of the group's energy it explains. */
        store(scales + trial, products / squares);
        store(gains + trial, products / squares * products);
    }
    unsigned best = 0;
    for (unsigned trial = 1; trial < SCALE_TRIALS; trial++)
        best = gains[trial] > gains[best] ? trial : best;
    return scales[best];
}

static uint16_t encode_group(int8_t *codes, const float *in, float limit)
{
    float group[KV_GROUP];
    floats highs = {0}, lows = {0};
    for (unsigned i = 0; i < KV_GROUP; i += LANES) {
        floats x = vec_min(vec_max(load(in + i), splat(-65504)), splat(65504));
        highs = vec_max(x, highs);
        lows = vec_max(-x, lows);
        store(group + i, x);
    }
    float high = reduce_max(highs), low = reduce_max(lows);
    uint16_t halves[LANES];
    store_halves(halves,
                 splat(MAX(high, low) > 1e-9F ? best_scale(group, high > low ? high : -low, limit) : 0));

    float scale = load_halves(halves)[0], inverse = scale != 0 ? 1 / scale : 0;
    for (unsigned i = 0; i < KV_GROUP; i += LANES)
        store_bytes(codes + i,
                    __builtin_convertvector(nearest_code(load(group + i) * inverse, limit), integers));
    return halves[0];
}

static void quantize_kv(int8_t *codes, uint16_t *scales, const float *in, uint32_t width, unsigned bits)
{
    for (uint32_t i = 0; i < width; i += KV_GROUP)
        scales[i / KV_GROUP] = encode_group(codes + i, in + i, (float)(1U << (bits - 1)));
}
