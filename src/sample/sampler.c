#include "sample/sampler.h"

#include "base/os/thread.h"
#include "sample/sweep.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Gumbel noise lies between -3.7 and 37.5, so a token this far below the best can never win. */
static const float HOPELESS = -42;

/* A task can hold this many of its part's best tokens. If more are wanted, it passes on all of them. */
enum { PART_BEST_LIMIT = 64 };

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

static double mass_of(const struct candidate *candidates, uint32_t count)
{
    double mass = 0;
    for (uint32_t i = 0; i < count; i++)
        mass += expf(candidates[i].score);
    return mass;
}

/* The tokens below this score together weigh less than the tail that top-p cuts, so they need no sorting. */
static float top_p_floor(float top_p, double total, uint32_t count)
{
    return fminf((float)log((1 - top_p) * total / count), 0);
}

static uint32_t keep_from(struct candidate *candidates, uint32_t count, float floor)
{
    uint32_t kept = 0;
    for (uint32_t i = 0; i < count; i++)
        if (candidates[i].score >= floor)
            candidates[kept++] = candidates[i];
    return kept;
}

/* Keeps the best candidates that together weigh `wanted`, and at least one. */
static uint32_t keep_mass(struct candidate *candidates, uint32_t count, double wanted)
{
    qsort(candidates, count, sizeof *candidates, compare);
    uint32_t kept = 0;
    for (double mass = 0; kept < count && (kept == 0 || mass < wanted); kept++)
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

/* Returns whether the entry joined. */
static bool top_k_insert(struct sampler_top_k *top, struct scored_token entry)
{
    if (entry.score <= top->floor)
        return false;
    if (top->count < top->k)
        top->count++;
    struct scored_token *at = top->best + top->count - 1;
    for (; at > top->best && at[-1].score < entry.score; at--)
        *at = at[-1];
    *at = entry;
    if (top->count == top->k)
        top->floor = top->best[top->k - 1].score;
    return true;
}

/* Keeps only the candidates that joined, if just for a while, and returns how many those are. */
static uint32_t insert_with_noise(struct sampler_top_k *top, struct candidate *candidates, uint32_t count,
                                  float min_score, uint64_t key)
{
    uint32_t kept = 0;
    for (const struct candidate *c = candidates; c < candidates + count; c++) {
        uint64_t bits = splitmix64(key + (uint64_t)c->token * 0x9e3779b97f4a7c15U) >> 11 | 1;
        /* The noise is below minus the log of `bits` as a fraction, which rules most tokens out cheaply. */
        if (c->score >= min_score && c->score + (__builtin_clzll(bits) - 10) * M_LN2 >= top->floor &&
            top_k_insert(top,
                         (struct scored_token){c->token, c->score - log(-log1p(-(double)bits * 0x1p-53))}))
            candidates[kept++] = *c;
    }
    return kept;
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

/* One ranking. Each part of the row keeps its candidates at its own offset, until they are gathered. */
struct ranking {
    const struct sampling *sampling;
    struct shortlist list;
    struct sweep sweep;
    struct candidate *candidates;
    uint32_t wanted;
    uint64_t noise_key;
    float peak;  /* the best logit */
    float floor; /* the next loop keeps no score below this */
    uint32_t counts[SWEEP_PART_LIMIT];
    double masses[SWEEP_PART_LIMIT];
};

/* A logit below this cannot be among the k best of the tokens that may be picked. */
static float top_k_bound(const struct ranking *r, uint32_t k)
{
    return sweep_bound(&r->sweep, (uint64_t)k + r->sampling->suppressed.count);
}

/* Returns false if a logit is a NaN or plus infinity. */
static bool insert_logits(struct sampler_top_k *top, const struct ranking *r)
{
    float bound = top_k_bound(r, top->k);
    for (uint32_t block = 0; block < r->sweep.blocks; block++) {
        float max = r->sweep.maxima[block];
        if (max == INFINITY)
            return false;
        if (max < bound || max <= top->floor)
            continue;
        struct sweep_range range = sweep_block(&r->sweep, block);
        for (uint32_t i = range.first; i < range.end; i++)
            if (r->list.logits[i] > top->floor &&
                !suppression_covers(&r->sampling->suppressed, token_at(r->list, i)))
                top_k_insert(top, (struct scored_token){token_at(r->list, i), r->list.logits[i]});
    }
    return true;
}

static float score_of(const struct ranking *r, float logit)
{
    return (logit - r->peak) / r->sampling->temperature;
}

static struct candidate *part_candidates(const struct ranking *r, uint32_t part)
{
    return r->candidates + sweep_part(&r->sweep, part).first;
}

static void list_part(struct ranking *r, uint32_t part)
{
    struct candidate *candidates = part_candidates(r, part);
    struct sweep_range blocks = sweep_part_blocks(&r->sweep, part);
    uint32_t count = 0;
    for (uint32_t block = blocks.first; block < blocks.end; block++) {
        if (score_of(r, r->sweep.maxima[block]) < r->floor)
            continue;
        struct sweep_range range = sweep_block(&r->sweep, block);
        for (uint32_t i = range.first; i < range.end; i++) {
            float score = score_of(r, r->list.logits[i]);
            candidates[count] = (struct candidate){score, token_at(r->list, i)};
            count += score > HOPELESS && score >= r->floor;
        }
    }
    const struct tokens *suppressed = &r->sampling->suppressed;
    r->counts[part] = suppressed->count ? drop_suppressed(suppressed, candidates, count) : count;
}

/* Moves all the parts' candidates to the front, and returns how many they are. */
static uint32_t gather_parts(const struct ranking *r)
{
    uint32_t count = 0;
    for (uint32_t part = 0; part < r->sweep.parts; count += r->counts[part++])
        memmove(r->candidates + count, part_candidates(r, part), r->counts[part] * sizeof *r->candidates);
    return count;
}

/* Top-k leaves so few blocks to read that one thread does it. It lists one token more than it keeps, so that
 * the list is cut and sorted just as the whole row would be. */
static uint32_t filter_top_k(struct ranking *r)
{
    const struct sampling *s = r->sampling;
    r->floor = score_of(r, top_k_bound(r, MIN(s->top_k, r->list.count) + 1));
    for (uint32_t part = 0; part < r->sweep.parts; part++)
        list_part(r, part);
    uint32_t count = gather_parts(r);
    if (s->top_k < count)
        count = keep_top_k(r->candidates, count, s->top_k);
    if (s->top_p >= 1)
        return count;
    double total = mass_of(r->candidates, count);
    count = keep_from(r->candidates, count, top_p_floor(s->top_p, total, count));
    return keep_mass(r->candidates, count, s->top_p * total);
}

static void weigh_task(void *context, uint32_t part, unsigned thread)
{
    (void)thread;
    struct ranking *r = context;
    list_part(r, part);
    r->masses[part] = mass_of(part_candidates(r, part), r->counts[part]);
}

static void thin_task(void *context, uint32_t part, unsigned thread)
{
    (void)thread;
    struct ranking *r = context;
    r->counts[part] = keep_from(part_candidates(r, part), r->counts[part], r->floor);
}

static uint32_t filter_top_p(struct ranking *r)
{
    r->floor = HOPELESS;
    pool_run(r->sweep.pool, r->sweep.parts, weigh_task, r);
    double total = 0;
    uint32_t count = 0;
    for (uint32_t part = 0; part < r->sweep.parts; part++) {
        total += r->masses[part];
        count += r->counts[part];
    }
    r->floor = top_p_floor(r->sampling->top_p, total, count);
    pool_run(r->sweep.pool, r->sweep.parts, thin_task, r);
    return keep_mass(r->candidates, gather_parts(r), r->sampling->top_p * total);
}

/* A token that is among the row's best after the noise is also among its part's. */
static void draw_task(void *context, uint32_t part, unsigned thread)
{
    (void)thread;
    struct ranking *r = context;
    list_part(r, part);
    struct scored_token best[PART_BEST_LIMIT];
    struct sampler_top_k top = {.best = best, .k = r->wanted, .floor = -INFINITY};
    if (r->wanted <= PART_BEST_LIMIT)
        r->counts[part] =
            insert_with_noise(&top, part_candidates(r, part), r->counts[part], r->floor, r->noise_key);
}

/* Leaves at the front the candidates that pass top-k and top-p and may win, and returns how many. */
static uint32_t filter(struct ranking *r)
{
    if (r->sampling->top_k)
        return filter_top_k(r);
    if (r->sampling->top_p < 1)
        return filter_top_p(r);
    r->floor = fmaxf(logf(r->sampling->min_p), HOPELESS);
    pool_run(r->sweep.pool, r->sweep.parts, draw_task, r);
    return gather_parts(r);
}

uint32_t sampler_rank(struct pool *pool, const struct sampling *sampling, struct shortlist list,
                      uint32_t position, struct candidate *candidates, struct scored_token *best,
                      uint32_t wanted)
{
    struct ranking r = {sampling, list, .candidates = candidates, .wanted = wanted,
                        .noise_key = splitmix64(splitmix64(sampling->seed) + position)};
    sweep_open(&r.sweep, pool, list.logits, list.count);
    bool greedy = sampling->temperature == 0;
    struct sampler_top_k top = {.best = best, .k = greedy ? wanted : 1, .floor = -INFINITY};
    if (!insert_logits(&top, &r))
        return 0;
    if (greedy || !top.count)
        return top.count;

    r.peak = (float)best->score;
    uint32_t count = filter(&r);
    top = (struct sampler_top_k){.best = best, .k = wanted, .floor = -INFINITY};
    insert_with_noise(&top, candidates, count, logf(sampling->min_p), r.noise_key);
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
