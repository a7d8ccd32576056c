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

static void keep_best_groups(const struct moe_config *cfg, float *ranks)
{
    size_t size = cfg->experts / cfg->groups;
    float merits[EXPERT_GROUP_LIMIT] = {0};
    uint32_t order[EXPERT_GROUP_LIMIT] = {0};
    for (size_t group = 0; group < cfg->groups; group++) {
        uint32_t pair[2] = {0};
        routing_choose(ranks + group * size, (uint32_t)size, pair, 2);
        merits[group] = ranks[group * size + pair[0]] + ranks[group * size + pair[1]];
    }
    routing_choose(merits, cfg->groups, order, cfg->groups);
    for (uint32_t place = cfg->active_groups; place < cfg->groups; place++)
        for (size_t i = 0; i < size; i++)
            ranks[order[place] * size + i] = -INFINITY;
}

void routing_rank(const struct moe_config *cfg, float *scores, const float *bias, float *ranks)
{
    for (uint32_t i = 0; i < cfg->experts; i++) {
        scores[i] = 1 / (1 + expf(-scores[i]));
        ranks[i] = scores[i] + (cfg->score_bias ? bias[i] : 0);
    }
    if (cfg->groups)
        keep_best_groups(cfg, ranks);
}

static void weigh_sigmoids(const struct moe_config *cfg, const float *sigmoids, const uint32_t *choices,
                           float *weights)
{
    float total = 1e-20F;
    for (uint32_t i = 0; i < cfg->active_experts; i++)
        total += sigmoids[choices[i]];
    for (uint32_t i = 0; i < cfg->active_experts; i++)
        weights[i] = sigmoids[choices[i]] / (cfg->norm_topk_prob ? total : 1) * cfg->routed_scaling_factor;
}

static void weigh_softmax(const struct moe_config *cfg, const float *scores, const uint32_t *choices,
                          float *weights)
{
    float peak = scores[choices[0]], total = 0;
    for (uint32_t i = 0; i < (cfg->norm_topk_prob ? cfg->active_experts : cfg->experts); i++)
        total += expf(scores[cfg->norm_topk_prob ? choices[i] : i] - peak);
    for (uint32_t i = 0; i < cfg->active_experts; i++)
        weights[i] = expf(scores[choices[i]] - peak) / total;
}

void routing_weigh(const struct moe_config *cfg, const float *scores, const uint32_t *choices, float *weights)
{
    if (cfg->router == ROUTER_SIGMOID)
        weigh_sigmoids(cfg, scores, choices, weights);
    else
        weigh_softmax(cfg, scores, choices, weights);
}
