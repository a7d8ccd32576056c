/* Attention over one page, with a running softmax. A lane is a position for the scores and a column for the
 * values, so both are plain sums in order. Pages are cut by logical position, and a slot that a query does
 * not see changes nothing for it, so a query's result does not depend on its company.
 *
 * The first few queries unpack a panel of the page as they use it, and leave it as floats for the others.
 * The kernel set defines ATTENTION_VECTORS: how many sums for each of six queries fit in its registers. */
#pragma once

#include "backend/cpu/simd/vector.h"

#include <math.h>

enum {
    PANEL_DEPTH = 64,
    PANEL_WIDTH = ATTENTION_VECTORS * LANES,
    UNPACKING_QUERIES = 4,
    FOLLOWING_QUERIES = 6,
    PREFETCH_BYTES = 64,
};

/* sums[q][c] += factors[q][k] * matrix[k][c], over one panel of one side of a page. */
struct panel {
    float *sums;
    const float *factors;
    size_t sum_stride, factor_stride; /* the first is also the matrix's width */
    uint32_t depth;
    bool fresh; /* the sums start at zero */
    const uint8_t *packed;
    const float *scales;
    float *unpacked; /* rows of PANEL_WIDTH; NULL if no queries follow */
    const uint8_t *prefetch;
};

/* What a panel is read from. Loops are compiled for each. */
struct coding {
    unsigned bits; /* 32 for a panel that is already unpacked */
    enum kv_side side;
};

/* The rows of a panel that share a word. */
INLINE unsigned rows_in_word(struct coding coding)
{
    return coding.bits < 16 ? 32 / coding.bits : 1;
}

/* Rows are taken in order. `codes` holds what is left of the word that row `k` is in. */
INLINE floats panel_load(const struct panel *p, struct coding coding, size_t k, unsigned column, words *codes)
{
    if (coding.bits == 32)
        return load(p->unpacked + k * PANEL_WIDTH + column);
    if (coding.bits == 16)
        return load_halves((const uint16_t *)p->packed + k * p->sum_stride + column);
    integers code = (integers)*codes >> (32 - coding.bits);
    *codes <<= coding.bits;
    floats scale = coding.side == KV_KEYS ? load(p->scales + k / KV_GROUP * PAGE_TOKENS + column)
                                          : splat(p->scales[column / KV_GROUP * PAGE_TOKENS + k]);
    return to_floats((words)code) * scale;
}

/* Loads the words that begin at row `k`, and prefetches as many bytes of what comes next. */
INLINE void panel_fetch(const struct panel *p, struct coding coding, size_t k, unsigned vectors, words *codes)
{
    size_t bytes = coding.bits == 16 ? LANES * sizeof(uint16_t) : sizeof *codes,
           row = k / rows_in_word(coding);
    UNROLL
    for (unsigned v = 0; v < vectors; v++) {
        if (coding.bits < 16)
            memcpy(&codes[v], (const uint32_t *)p->packed + row * p->sum_stride + v * LANES, sizeof *codes);
        if (coding.bits < 32 && v * bytes % PREFETCH_BYTES == 0)
            __builtin_prefetch(p->prefetch + (row * vectors + v) * bytes);
    }
}

INLINE void panel_step(const struct panel *p, struct coding coding, size_t k, unsigned queries,
                       unsigned vectors, words *codes, floats sums[][ATTENTION_VECTORS])
{
    floats row[ATTENTION_VECTORS];
    UNROLL
    for (unsigned v = 0; v < vectors; v++)
        row[v] = panel_load(p, coding, k, v * LANES, &codes[v]);
    if (coding.bits < 32 && queries == UNPACKING_QUERIES && p->unpacked) {
        UNROLL
        for (unsigned v = 0; v < vectors; v++)
            store(p->unpacked + k * PANEL_WIDTH + v * LANES, row[v]);
    }
    UNROLL
    for (unsigned q = 0; q < queries; q++) {
        floats factor = splat(p->factors[q * p->factor_stride + k]);
        UNROLL
        for (unsigned v = 0; v < vectors; v++)
            sums[q][v] = multiply_add(factor, row[v], sums[q][v]);
    }
}

/* It goes on to the end of the last word. Those rows are slots that nobody sees, so their factors are zero.
 */
INLINE void panel_multiply(struct panel p, struct coding coding, unsigned queries, unsigned vectors)
{
    floats sums[FOLLOWING_QUERIES][ATTENTION_VECTORS];
    UNROLL
    for (unsigned q = 0; q < queries; q++) {
        UNROLL
        for (unsigned v = 0; v < vectors; v++)
            sums[q][v] = p.fresh ? (floats){0} : load(p.sums + q * p.sum_stride + v * LANES);
    }
    for (size_t k = 0; k < p.depth; k += rows_in_word(coding)) {
        words codes[ATTENTION_VECTORS] = {0};
        panel_fetch(&p, coding, k, vectors, codes);
        for (size_t i = 0; i < rows_in_word(coding); i++)
            panel_step(&p, coding, k + i, queries, vectors, codes, sums);
    }
    UNROLL
    for (unsigned q = 0; q < queries; q++) {
        UNROLL
        for (unsigned v = 0; v < vectors; v++)
            store(p.sums + q * p.sum_stride + v * LANES, sums[q][v]);
    }
}

/* Takes as many of the `left` queries as suit the registers, and returns that number. */
INLINE uint32_t panel_take(struct panel *p, struct coding coding, uint32_t left, unsigned vectors)
{
    /* Eight go faster as four and four than as six and two. */
    bool six = coding.bits == 32 && left >= FOLLOWING_QUERIES && left != 8;
    uint32_t queries = six ? FOLLOWING_QUERIES : MIN(left, UNPACKING_QUERIES);
    if (six)
        panel_multiply(*p, coding, FOLLOWING_QUERIES, vectors);
    else if (queries == 4)
        panel_multiply(*p, coding, 4, vectors);
    else if (queries == 3)
        panel_multiply(*p, coding, 3, vectors);
    else if (queries == 2)
        panel_multiply(*p, coding, 2, vectors);
    else
        panel_multiply(*p, coding, 1, vectors);
    p->sums += queries * p->sum_stride;
    p->factors += queries * p->factor_stride;
    return queries;
}

static __attribute__((noinline)) void panel_follow(struct panel p, uint32_t left, bool whole)
{
    const struct coding unpacked = {.bits = 32};
    while (left)
        left -= whole ? panel_take(&p, unpacked, left, ATTENTION_VECTORS) : panel_take(&p, unpacked, left, 1);
}

/* Cuts `all`, which is a whole side of a page, into panels. */
INLINE void accumulate_coded(struct panel all, struct coding coding, uint32_t queries)
{
    size_t width = all.sum_stride, element_bytes = coding.bits == 16 ? sizeof(uint16_t) : sizeof(uint32_t);
    for (uint32_t k = 0; k < all.depth; k += PANEL_DEPTH)
        for (size_t column = 0; column < width;) {
            bool whole = coding.side == KV_KEYS || column + PANEL_WIDTH <= width;
            struct panel p = all;
            p.sums += column;
            p.factors += k;
            p.depth = MIN(all.depth - k, PANEL_DEPTH);
            p.fresh = all.fresh && !k;
            p.packed += k * width * coding.bits / 8 + column * element_bytes;
            p.scales += coding.side == KV_KEYS ? k / KV_GROUP * PAGE_TOKENS + column
                                               : column / KV_GROUP * PAGE_TOKENS;
            p.prefetch += (k * width + column * p.depth) * coding.bits / 8;
            uint32_t done = whole ? panel_take(&p, coding, queries, ATTENTION_VECTORS)
                                  : panel_take(&p, coding, queries, 1);
            if (done < queries)
                panel_follow(p, queries - done, whole);
            column += whole ? PANEL_WIDTH : LANES;
        }
}

INLINE void accumulate(struct panel all, struct kv_shape kv, enum kv_side side, uint32_t queries)
{
    alignas(64) float unpacked[PANEL_DEPTH * PANEL_WIDTH], scales[HEAD_DIM_LIMIT / KV_GROUP * PAGE_TOKENS];
    all.unpacked = queries > UNPACKING_QUERIES ? unpacked : NULL;
    all.scales = scales;
    if (kv.bits == 16) {
        accumulate_coded(all, (struct coding){16, side}, queries);
        return;
    }
    size_t start = kv_code_bytes(kv);
    for (size_t i = 0; i < kv_padded_dim(kv) / KV_GROUP * PAGE_TOKENS; i += LANES) {
        store(scales + i, load_halves((const uint16_t *)(all.packed + start) + i));
        __builtin_prefetch(all.prefetch + start + i * sizeof(uint16_t));
    }
    if (kv.bits == 8)
        accumulate_coded(all, (struct coding){8, side}, queries);
    else
        accumulate_coded(all, (struct coding){4, side}, queries);
}

/* Hides the scores that a query does not see, and returns its peak so far. */
INLINE float mask_scores(struct attention_state *state, uint32_t q)
{
    float *scores = state->scores[q];
    for (unsigned i = 0; i < state->first[q]; i++)
        scores[i] = -INFINITY;
    for (unsigned i = state->end[q]; i < PAGE_TOKENS; i++)
        scores[i] = -INFINITY;
    floats peaks = splat(state->peaks[q]);
    UNROLL
    for (unsigned i = 0; i < PAGE_TOKENS; i += LANES)
        peaks = larger(load(scores + i), peaks);
    return largest_lane(peaks);
}

/* Turns one query's scores into weights, first rescaling what it has summed if they hold a new peak. */
INLINE void weigh_scores(struct attention_state *state, uint32_t q, float peak)
{
    float *scores = state->scores[q], *totals = state->totals[q];
    if (peak > state->peaks[q]) {
        uint32_t width = kv_padded_dim(state->kv);
        floats shrink = exponential(splat(state->peaks[q] - peak));
        for (float *sum = state->sums + q * width, *end = sum + width; sum < end; sum += LANES)
            store(sum, load(sum) * shrink);
        for (unsigned i = 0; i < SUM_LANES; i += LANES)
            store(totals + i, load(totals + i) * shrink);
        state->peaks[q] = peak;
    }
    UNROLL
    for (unsigned i = 0; i < PAGE_TOKENS; i += LANES) {
        floats weights = exponential(load(scores + i) - peak);
        store(scores + i, weights);
        store(totals + i % SUM_LANES, load(totals + i % SUM_LANES) + weights);
    }
}

static void attend_page(struct attention_state *state, uint32_t first, uint32_t end, const uint8_t *keys,
                        const uint8_t *values, const uint8_t *next_page)
{
    uint32_t width = kv_padded_dim(state->kv), seen = 0;
    float *scores = (float *)state->scores + first * PAGE_TOKENS, peaks[QUERY_LIMIT];

    accumulate((struct panel){scores, state->queries + first * width, PAGE_TOKENS, width, width, true, keys,
                              .prefetch = values},
               state->kv, KV_KEYS, end - first);
    /* In two loops, so that the long waits for the peaks overlap. */
    for (uint32_t q = first; q < end; q++) {
        peaks[q] = mask_scores(state, q);
        seen = MAX(seen, state->end[q]);
    }
    for (uint32_t q = first; q < end; q++)
        weigh_scores(state, q, peaks[q]);
    accumulate((struct panel){state->sums + first * width, scores, width, PAGE_TOKENS, seen, false, values,
                              .prefetch = next_page},
               state->kv, KV_VALUES, end - first);
}
