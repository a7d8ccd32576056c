#include "plan/demand.h"

static void add(double *weights, const struct matrix *const *matrices, size_t count)
{
    for (size_t i = 0; i < count; i++)
        weights[matrices[i]->type] += (double)matrices[i]->rows * matrices[i]->columns;
}

/* A matrix that a layer lacks has no rows. */
#define ADD(weights, ...)                                                                                    \
    add(weights, (const struct matrix *[]){__VA_ARGS__},                                                     \
        sizeof((const struct matrix *[]){__VA_ARGS__}) / sizeof(struct matrix *))

static void add_attention(struct model_work *demand, const struct model_config *cfg,
                          const struct layer *layer)
{
    const struct attention_weights *w = &layer->attention;
    demand->attention_layers[layer->config.attn_kind]++;
    ADD(demand->dense, &w->query_down, &w->query, &w->key, &w->gate, &w->output);
    if (layer->config.blocks[MIXER] != BLOCK_MLA) {
        ADD(demand->dense, &w->value);
        return;
    }
    /* The two may be one fused matrix, of which each uses its part. */
    demand->dense[w->absorb.type] += (double)cfg->heads * cfg->qk_nope_head_dim * cfg->kv_lora_rank;
    demand->dense[w->value.type] += (double)cfg->heads * cfg->v_head_dim * cfg->kv_lora_rank;
}

static void add_recurrence(struct model_work *demand, const struct model_config *cfg,
                           const struct recurrent_weights *w)
{
    ADD(demand->dense, &w->input, &w->decay, &w->beta, &w->gate, &w->output);
    demand->state += (double)cfg->ssm.value_heads * cfg->ssm.value_dim * cfg->ssm.key_dim;
}

static void add_experts(struct model_work *demand, const struct model_config *cfg,
                        const struct moe_weights *w)
{
    double matrix = (double)cfg->moe_intermediate_size * expert_row_width(cfg);
    demand->expert_layers++;
    ADD(demand->dense, &w->router, &w->shared_weight, &w->latent_in, &w->latent_out, &w->shared.gate,
        &w->shared.up, &w->shared.down);
    if (cfg->mlp_form == MLP_GATED)
        demand->expert[w->types[EXPERT_GATE]] += matrix;
    demand->expert[w->types[cfg->transposed_experts ? EXPERT_GATE : EXPERT_UP]] += matrix;
    demand->expert[w->types[EXPERT_DOWN]] += matrix;
}

struct model_work model_work_of(const struct model_layout *layout)
{
    const struct model_config *cfg = &layout->config;
    struct model_work demand = {0};
    ADD(demand.dense, &layout->per_layer_projection);
    ADD(demand.output, &layout->output);
    for (const struct layer *layer = layout->layers; layer < layout->layers + cfg->layer_count; layer++) {
        if (layer_attends(layer->config))
            add_attention(&demand, cfg, layer);
        if (layer_recurs(layer->config))
            add_recurrence(&demand, cfg, &layer->recurrent);
        if (layer->config.blocks[FEED_FORWARD] == BLOCK_MLP)
            ADD(demand.dense, &layer->mlp.gate, &layer->mlp.up, &layer->mlp.down);
        if (layer->config.blocks[FEED_FORWARD] == BLOCK_MOE)
            add_experts(&demand, cfg, &layer->moe);
        ADD(demand.dense, &layer->per_layer.gate, &layer->per_layer.output);
    }
    return demand;
}
