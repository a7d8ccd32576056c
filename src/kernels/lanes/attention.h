/* Attention over one page, with a running softmax. A lane is a position for the scores and a column for the
 * values, so both are plain sums in order. Pages are cut by logical position, and a slot that a query does
 * not see changes nothing for it, so a query's result does not depend on its company.
 *
 * The kernel set defines ATTENTION_VECTORS: how many sums for each of four queries fit in its registers. */
#pragma once

#include "kernels/lanes/vector.h"

#include <math.h>

/* sums[q][c] += factors[q][k] * halves[k][c], for k below `depth` and c below `width`. */
struct accumulation {
    float *sums;
    const float *factors;
    const uint16_t *halves;
    uint32_t width, factor_stride, depth;
    const uint16_t *prefetch; /* as large as `halves` and needed next, or NULL */
};

INLINE void accumulate_block(struct accumulation a, uint32_t column, unsigned queries, unsigned vectors)
{
    floats sums[4][ATTENTION_VECTORS];
    UNROLL
    for (unsigned q = 0; q < queries; q++) {
        UNROLL
        for (unsigned v = 0; v < vectors; v++)
            sums[q][v] = load(a.sums + q * a.width + column + v * LANES);
    }
    for (size_t k = 0; k < a.depth; k++) {
        floats row[ATTENTION_VECTORS];
        UNROLL
        for (unsigned v = 0; v < vectors; v++) {
            row[v] = load_halves(a.halves + k * a.width + column + v * LANES);
            if (a.prefetch && v * LANES % 32 == 0)
                __builtin_prefetch(a.prefetch + column * a.depth + (k * vectors + v) * LANES, 0, 2);
        }
        UNROLL
        for (unsigned q = 0; q < queries; q++) {
            floats factor = splat(a.factors[q * (size_t)a.factor_stride + k]);
            UNROLL
            for (unsigned v = 0; v < vectors; v++)
                sums[q][v] = multiply_add(factor, row[v], sums[q][v]);
        }
    }
    UNROLL
    for (unsigned q = 0; q < queries; q++) {
        UNROLL
        for (unsigned v = 0; v < vectors; v++)
            store(a.sums + q * a.width + column + v * LANES, sums[q][v]);
    }
}

INLINE void accumulate_queries(struct accumulation *a, unsigned queries)
{
    uint32_t column = 0;
    for (; column + ATTENTION_VECTORS * LANES <= a->width; column += ATTENTION_VECTORS * LANES)
        accumulate_block(*a, column, queries, ATTENTION_VECTORS);
    for (; column < a->width; column += LANES)
        accumulate_block(*a, column, queries, 1);
    a->sums += queries * a->width;
    a->factors += queries * a->factor_stride;
    a->prefetch = NULL;
}

static void accumulate(struct accumulation a, uint32_t queries)
{
    for (; queries >= 4; queries -= 4)
        accumulate_queries(&a, 4);
    if (queries & 2)
        accumulate_queries(&a, 2);
    if (queries & 1)
        accumulate_queries(&a, 1);
}

/* Turns one query's scores into weights, first rescaling what it has summed if they hold a new peak. */
static void weigh_scores(struct attention_state *state, uint32_t q)
{
    float *scores = state->scores[q], *totals = state->totals[q];
    for (unsigned i = 0; i < state->first[q]; i++)
        scores[i] = -INFINITY;
    for (unsigned i = state->end[q]; i < PAGE_TOKENS; i++)
        scores[i] = -INFINITY;

    floats peaks = splat(state->peaks[q]);
    for (unsigned i = 0; i < PAGE_TOKENS; i += LANES)
        peaks = larger(load(scores + i), peaks);
    float peak = largest_lane(peaks);
    if (peak > state->peaks[q]) {
        uint32_t width = kv_padded_size(state->head_size);
        floats shrink = exponential(splat(state->peaks[q] - peak));
        for (float *sum = state->sums + q * width, *end = sum + width; sum < end; sum += LANES)
            store(sum, load(sum) * shrink);
        for (unsigned i = 0; i < SUM_LANES; i += LANES)
            store(totals + i, load(totals + i) * shrink);
        state->peaks[q] = peak;
    }
    for (unsigned i = 0; i < PAGE_TOKENS; i += LANES) {
        floats weights = exponential(load(scores + i) - peak);
        store(scores + i, weights);
        store(totals + i % SUM_LANES, load(totals + i % SUM_LANES) + weights);
    }
}

static void attend_page(struct attention_state *state, const uint16_t *page, const uint16_t *next_page)
{
    uint32_t width = kv_padded_size(state->head_size), seen = 0;
    const uint16_t *values = page + state->head_size * PAGE_TOKENS;
    float *scores = (float *)state->scores;

    memset(scores, 0, state->count * sizeof *state->scores);
    accumulate(
        (struct accumulation){scores, state->queries, page, PAGE_TOKENS, width, state->head_size, values},
        state->count);
    for (uint32_t q = 0; q < state->count; q++) {
        weigh_scores(state, q);
        seen = MAX(seen, state->end[q]);
    }
    accumulate((struct accumulation){state->sums, scores, values, width, PAGE_TOKENS, seen, next_page},
               state->count);
}
