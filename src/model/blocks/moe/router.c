/* The router of an MoE block. */
#include "model/blocks/moe/moe.h"

#include <math.h>
#include <string.h>

bool router_logits(struct pass *pass, const struct layer *layer, const struct moe_scratch *s)
{
    const struct moe_weights *w = &layer->moe;
    bool own_norms = layer->config->moe.own_norms;
    if (own_norms)
        pass_norm_input(pass, w->router_norm);
    struct projection gates[] = {{&w->router, s->logits}, {&w->shared_weight, s->shared_gate}};
    if (!project(pass, &pass->normed, gates, COUNT_OF(gates)))
        return false;
    if (own_norms)
        pass->device->scale(pass->device, s->logits, 1 / sqrtf((float)pass->config->hidden_size));
    return true;
}

/* Lists each row's experts on the host, for a layer that routes by token. */
static const uint32_t *token_experts(const struct pass *pass, const struct layer *layer,
                                     const struct moe_scratch *s)
{
    const uint32_t *table = pass->model->integers + layer->moe.token_experts.offset;
    uint32_t *ids = (uint32_t *)s->report.ids;
    size_t k = layer->config->moe.active_experts;
    for (size_t row = 0; row < pass->count; row++)
        memcpy(ids + row * k, table + (size_t)pass->tokens[row] * k, k * sizeof *table);
    return ids;
}

struct route router_prepare(struct pass *pass, const struct layer *layer, const struct moe_scratch *s,
                            struct routing routing)
{
    const struct moe_config *cfg = &layer->config->moe;
    if (cfg->by_token)
        pass->device->write(pass->device, routing.ids, token_experts(pass, layer, s),
                            routing_assignments(routing) * sizeof(uint32_t));
    struct router router = {cfg->router,
                            cfg->norm_topk_prob,
                            cfg->routed_scaling_factor,
                            model_vector(pass->model, layer->moe.e_score_correction_bias),
                            cfg->groups,
                            cfg->active_groups};
    return (struct route){router, s->logits, s->choices, routing, .preset = cfg->by_token};
}

/* Prefetching. The hidden state changes little from block to block, so a router that is run early already
 * names most of its experts. The lowest-ranked are the likeliest to change, so they are left out. */

void router_predict(struct pass *pass, const struct layer *layer, const struct moe_scratch *s,
                    struct matmul_input input, enum prefetch_level level, uint32_t k)
{
    const struct sublayer *sublayer = &layer->sublayers[FEED_FORWARD];
    struct expert_loader *loader = store_experts(pass->model->store);
    if (layer->config->moe.by_token) {
        loader_prefetch(loader, layer->moe.group, token_experts(pass, layer, s),
                        pass->count * layer->config->moe.active_experts, PREFETCH_SURE);
        return;
    }
    struct scratch_mark mark = pass_mark(pass);
    sublayer->residual->estimate(pass, sublayer, layer->moe.router_norm, input.rows);
    pass_rewind(pass, mark);
    input.quantized = 0;
    if (!k || !project_if_resident(pass, &input, &layer->moe.router, s->logits))
        return;
    struct route route = router_prepare(pass, layer, s, s->guess);
    route.routing.top_k = k;
    pass->device->route(pass->device, &route);
    uint32_t *ids = (uint32_t *)s->report.ids;
    pass->device->read(pass->device, ids, s->guess.ids, sizeof *ids * pass->count * k);
    device_finish(pass->device);
    /* A device that has failed gives any bytes. The pass learns of that later. */
    for (uint32_t i = 0; i < pass->count * k; i++)
        ids[i] %= s->guess.experts;
    loader_prefetch(loader, layer->moe.group, ids, pass->count * k, level);
}
