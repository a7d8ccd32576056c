/* The CPU's router. backend/experts.h has the rules. */
#include "backend/cpu/cpu.h"

#include <math.h>

enum { TASK_ROWS = 16 };

/* Writes the indices of the k largest scores, best first. The lower index wins a tie. */
static void top_k(const float *scores, uint32_t count, uint32_t *best, uint32_t k)
{
    for (uint32_t candidate = 0; candidate < count; candidate++) {
        uint32_t rank = MIN(candidate, k);
        for (; rank && scores[candidate] > scores[best[rank - 1]]; rank--)
            if (rank < k)
                best[rank] = best[rank - 1];
        if (rank < k)
            best[rank] = candidate;
    }
}

static void mask_groups(const struct router *router, float *scores, uint32_t experts)
{
    size_t size = experts / router->groups;
    float group_scores[EXPERT_GROUP_LIMIT] = {0};
    uint32_t order[EXPERT_GROUP_LIMIT] = {0};
    for (size_t group = 0; group < router->groups; group++) {
        uint32_t pair[2] = {0};
        top_k(scores + group * size, (uint32_t)size, pair, 2);
        group_scores[group] = scores[group * size + pair[0]] + scores[group * size + pair[1]];
    }
    top_k(group_scores, router->groups, order, router->groups);
    for (uint32_t rank = router->active_groups; rank < router->groups; rank++)
        for (size_t i = 0; i < size; i++)
            scores[order[rank] * size + i] = -INFINITY;
}

/* Turns a row's logits into scores, and returns what top-k compares. */
static const float *score_row(const struct route *route, uint32_t row)
{
    const struct router *router = &route->router;
    float *scores = row_at(route->logits, row);
    if (router->kind == ROUTER_SOFTMAX)
        return scores;
    float *choices = row_at(route->choices, row);
    for (uint32_t i = 0; i < route->routing.experts; i++) {
        scores[i] = router_score(router->kind, scores[i]);
        choices[i] = scores[i] + (router->bias ? ((const float *)router->bias)[i] : 0);
    }
    if (router->groups)
        mask_groups(router, choices, route->routing.experts);
    return choices;
}

static void score_weights(const struct route *route, const float *scores, const uint32_t *ids, float *weights)
{
    float total = 1e-20F;
    for (uint32_t i = 0; i < route->routing.top_k; i++)
        total += scores[ids[i]];
    for (uint32_t i = 0; i < route->routing.top_k; i++)
        weights[i] = scores[ids[i]] / (route->router.normalizes ? total : 1) * route->router.scale;
}

/* A router that normalizes takes the softmax over the picked experts, and any other over all. */
static void softmax_weights(const struct route *route, const float *logits, const uint32_t *ids,
                            float *weights)
{
    bool picked = route->router.normalizes;
    float largest = logits[ids[0]], total = 0;
    for (uint32_t i = 0; i < (picked ? route->routing.top_k : route->routing.experts); i++)
        total += expf(logits[picked ? ids[i] : i] - largest);
    for (uint32_t i = 0; i < route->routing.top_k; i++)
        weights[i] = expf(logits[ids[i]] - largest) / total;
}

static void route_task(void *context, uint32_t task, unsigned thread)
{
    (void)thread;
    const struct route *route = context;
    struct routing routing = route->routing;
    for (uint32_t row = task * TASK_ROWS; row < MIN((task + 1) * TASK_ROWS, routing.rows); row++) {
        uint32_t *ids = (uint32_t *)routing.ids + (size_t)row * routing.top_k;
        float *weights = (float *)routing.weights + (size_t)row * routing.top_k;
        const float *choices = score_row(route, row);
        if (!route->preset)
            top_k(choices, routing.experts, ids, routing.top_k);
        if (route->router.kind == ROUTER_SOFTMAX)
            softmax_weights(route, row_at(route->logits, row), ids, weights);
        else
            score_weights(route, row_at(route->logits, row), ids, weights);
    }
}

fence cpu_route(struct device *device, const struct route *route)
{
    pool_run(cpu_of(device)->pool, (uint32_t)divide_up(route->routing.rows, TASK_ROWS), route_task,
             (void *)route);
    routing_sort(route->routing, NULL);
    return 0;
}
