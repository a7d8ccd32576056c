#include "sample/sampler.h"

#include <math.h>
#include <stdlib.h>

/* Gumbel noise lies between -3.7 and 37.5, so a token this far below the best can never win. */
static const float HOPELESS = -42;

/* Better first; the lower token wins a tie. */
static int compare(const void *left, const void *right)
{
    const struct candidate *a = left, *b = right;
    if (a->score != b->score)
        return (a->score < b->score) - (a->score > b->score);
    return a->token - b->token;
}

/* Sorts 2k candidates at a time, and skips any below the k-th best so far. */
static uint32_t keep_top_k(struct candidate *candidates, uint32_t count, uint32_t k)
{
    uint32_t kept = 0;
    float floor = -INFINITY;
    for (uint32_t i = 0; i < count; i++) {
        if (candidates[i].score > floor)
            candidates[kept++] = candidates[i];
        if (kept == 2 * k || (i + 1 == count && kept > k)) {
            qsort(candidates, kept, sizeof *candidates, compare);
            kept = k;
            floor = candidates[k - 1].score;
        }
    }
    return kept;
}

static uint32_t keep_top_p(struct candidate *candidates, uint32_t count, float top_p)
{
    double total = 0;
    for (uint32_t i = 0; i < count; i++)
        total += expf(candidates[i].score);
    /* The tokens below this floor together weigh less than the tail that is cut, so they need no sorting. */
    float floor = fminf((float)log((1 - top_p) * total / count), 0);
    uint32_t likely = 0;
    for (uint32_t i = 0; i < count; i++)
        if (candidates[i].score >= floor)
            candidates[likely++] = candidates[i];
    qsort(candidates, likely, sizeof *candidates, compare);

    uint32_t kept = 0;
    for (double mass = 0; kept < likely && (kept == 0 || mass < top_p * total); kept++)
        mass += expf(candidates[kept].score);
    return kept;
}

/* The SplitMix64 finaliser. Seeded text depends on it, so it must never change. */
static uint64_t splitmix64(uint64_t x)
{
    x += 0x9e3779b97f4a7c15U;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
    x = (x ^ x >> 27) * 0x94d049bb133111ebU;
    return x ^ x >> 31;
}

/* The k best tokens so far, best first. A token must score above `floor` to join them. */
struct sampler_top_k {
    struct scored_token *best;
    uint32_t count, k;
    double floor;
};

static void top_k_insert(struct sampler_top_k *top, struct scored_token entry)
{
    if (entry.score <= top->floor)
        return;
    if (top->count < top->k)
        top->count++;
    struct scored_token *at = top->best + top->count - 1;
    for (; at > top->best && at[-1].score < entry.score; at--)
        *at = at[-1];
    *at = entry;
    if (top->count == top->k)
        top->floor = top->best[top->k - 1].score;
}

static void insert_with_noise(struct sampler_top_k *top, const struct candidate *candidates, uint32_t count,
                              float min_score, uint64_t key)
{
    for (const struct candidate *c = candidates; c < candidates + count; c++) {
        uint64_t bits = splitmix64(key + (uint64_t)c->token * 0x9e3779b97f4a7c15U) >> 11 | 1;
        /* The noise is below minus the log of `bits` as a fraction, which rules most tokens out cheaply. */
        if (c->score >= min_score && c->score + (__builtin_clzll(bits) - 10) * M_LN2 >= top->floor)
            top_k_insert(top,
                         (struct scored_token){c->token, c->score - log(-log1p(-(double)bits * 0x1p-53))});
    }
}

static sl_token token_at(struct shortlist list, uint32_t index)
{
    return list.tokens ? list.tokens[index] : (sl_token)index;
}

/* Both lists are sorted by token id. */
static uint32_t drop_suppressed(const struct tokens *suppressed, struct candidate *candidates, uint32_t count)
{
    uint32_t kept = 0;
    for (size_t i = 0, next = 0; i < count; i++) {
        while (next < suppressed->count && suppressed->items[next] < candidates[i].token)
            next++;
        if (next == suppressed->count || suppressed->items[next] != candidates[i].token)
            candidates[kept++] = candidates[i];
    }
    return kept;
}

static uint32_t filter(const struct sampling *sampling, struct shortlist list, float peak,
                       struct candidate *candidates)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < list.count; i++) {
        candidates[count] =
            (struct candidate){(list.logits[i] - peak) / sampling->temperature, token_at(list, i)};
        count += candidates[count].score > HOPELESS;
    }
    if (sampling->suppressed.count)
        count = drop_suppressed(&sampling->suppressed, candidates, count);
    if (sampling->top_k && sampling->top_k < count)
        count = keep_top_k(candidates, count, sampling->top_k);
    return sampling->top_p < 1 ? keep_top_p(candidates, count, sampling->top_p) : count;
}

uint32_t sampler_rank(const struct sampling *sampling, struct shortlist list, uint32_t position,
                      struct candidate *candidates, struct scored_token *best, uint32_t wanted)
{
    bool greedy = sampling->temperature == 0;
    struct sampler_top_k top = {.best = best, .k = greedy ? wanted : 1, .floor = -INFINITY};
    for (uint32_t i = 0; i < list.count; i++)
        if (!(list.logits[i] <= top.floor)) { /* true of a NaN too */
            if (!isfinite(list.logits[i]))
                return 0;
            if (!suppression_covers(&sampling->suppressed, token_at(list, i)))
                top_k_insert(&top, (struct scored_token){token_at(list, i), list.logits[i]});
        }
    if (greedy || !top.count)
        return top.count;

    uint32_t count = filter(sampling, list, (float)best->score, candidates);
    top = (struct sampler_top_k){.best = best, .k = wanted, .floor = -INFINITY};
    insert_with_noise(&top, candidates, count, logf(sampling->min_p),
                      splitmix64(splitmix64(sampling->seed) + position));
    return top.count;
}

uint32_t sampler_needs(const struct sampling *sampling, uint32_t wanted)
{
    if (penalties_are_set(sampling))
        return 0;
    uint32_t suppressed = (uint32_t)sampling->suppressed.count;
    if (sampling->temperature == 0)
        return wanted ? wanted + suppressed : 0;
    /* With one more than top-k keeps, the list is cut and sorted just as the whole row would be. */
    return sampling->top_k ? sampling->top_k + 1 + suppressed : 0;
}
