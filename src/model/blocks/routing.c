#include "model/blocks/routing.h"

#include "base/arith.h"

#include <math.h>

void routing_choose(const float *ranks, uint32_t count, uint32_t *best, uint32_t wanted)
{
    for (uint32_t candidate = 0; candidate < count; candidate++) {
        uint32_t rank = MIN(candidate, wanted);
        for (; rank && ranks[candidate] > ranks[best[rank - 1]]; rank--)
            if (rank < wanted)
                best[rank] = best[rank - 1];
        if (rank < wanted)
            best[rank] = candidate;
    }
}

static void keep_best_groups(const struct description *d, float *ranks)
{
    size_t size = d->experts / d->expert_groups;
    float merits[EXPERT_GROUP_LIMIT] = {0};
    uint32_t order[EXPERT_GROUP_LIMIT] = {0};
    for (size_t group = 0; group < d->expert_groups; group++) {
        uint32_t pair[2] = {0};
        routing_choose(ranks + group * size, (uint32_t)size, pair, 2);
        merits[group] = ranks[group * size + pair[0]] + ranks[group * size + pair[1]];
    }
    routing_choose(merits, d->expert_groups, order, d->expert_groups);
    for (uint32_t place = d->active_groups; place < d->expert_groups; place++)
        for (size_t i = 0; i < size; i++)
            ranks[order[place] * size + i] = -INFINITY;
}

void routing_rank(const struct description *d, float *scores, const float *bias, float *ranks)
{
    for (uint32_t i = 0; i < d->experts; i++) {
        scores[i] = 1 / (1 + expf(-scores[i]));
        ranks[i] = scores[i] + (d->unbiased_choice ? 0 : bias[i]);
    }
    if (d->expert_groups)
        keep_best_groups(d, ranks);
}

static void weigh_sigmoids(const struct description *d, const float *sigmoids, const uint32_t *choices,
                           float *weights)
{
    float total = 1e-20F;
    for (uint32_t i = 0; i < d->active_experts; i++)
        total += sigmoids[choices[i]];
    for (uint32_t i = 0; i < d->active_experts; i++)
        weights[i] = sigmoids[choices[i]] / (d->renormalize_experts ? total : 1) * d->sigmoid_weight;
}

static void weigh_softmax(const struct description *d, const float *scores, const uint32_t *choices,
                          float *weights)
{
    float peak = scores[choices[0]], total = 0;
    for (uint32_t i = 0; i < (d->renormalize_experts ? d->active_experts : d->experts); i++)
        total += expf(scores[d->renormalize_experts ? choices[i] : i] - peak);
    for (uint32_t i = 0; i < d->active_experts; i++)
        weights[i] = expf(scores[choices[i]] - peak) / total;
}

void routing_weigh(const struct description *d, const float *scores, const uint32_t *choices, float *weights)
{
    (d->sigmoid_weight ? weigh_sigmoids : weigh_softmax)(d, scores, choices, weights);
}
