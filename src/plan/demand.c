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

static void add_attention(struct demand *demand, const struct description *d, const struct layer *layer)
{
    const struct attention_weights *w = &layer->attention;
    demand->attention_layers[layer->is.reach]++;
    ADD(demand->dense, &w->query_down, &w->query, &w->key, &w->gate, &w->output);
    if (layer->is.blocks[MIXER] != BLOCK_LATENT) {
        ADD(demand->dense, &w->value);
        return;
    }
    /* The two may be one fused matrix, of which each uses its part. */
    demand->dense[w->absorb.type] += (double)d->heads * d->unturned_size * d->latent_width;
    demand->dense[w->value.type] += (double)d->heads * d->value_size * d->latent_width;
}

static void add_recurrence(struct demand *demand, const struct description *d,
                           const struct recurrent_weights *w)
{
    ADD(demand->dense, &w->input, &w->decay, &w->strength, &w->gate, &w->output);
    demand->state += (double)d->memory.value_heads * d->memory.value_size * d->memory.key_size;
}

static void add_experts(struct demand *demand, const struct description *d, const struct expert_weights *w)
{
    double matrix = (double)d->expert_width * expert_row_width(d);
    demand->expert_layers++;
    ADD(demand->dense, &w->router, &w->shared_weight, &w->narrowing, &w->widening, &w->shared.gate,
        &w->shared.up, &w->shared.down);
    if (d->mlp_form == MLP_GATED)
        demand->expert[w->types[EXPERT_GATE]] += matrix;
    demand->expert[w->types[d->transposed_experts ? EXPERT_GATE : EXPERT_UP]] += matrix;
    demand->expert[w->types[EXPERT_DOWN]] += matrix;
}

struct demand demand_of(const struct blueprint *blueprint)
{
    const struct description *d = &blueprint->description;
    struct demand demand = {0};
    ADD(demand.dense, &blueprint->inputs_projection);
    ADD(demand.output, &blueprint->output);
    for (const struct layer *layer = blueprint->layers; layer < blueprint->layers + d->layer_count; layer++) {
        if (layer_attends(layer->is))
            add_attention(&demand, d, layer);
        if (layer_recurs(layer->is))
            add_recurrence(&demand, d, &layer->recurrent);
        if (layer->is.blocks[FEED_FORWARD] == BLOCK_MLP)
            ADD(demand.dense, &layer->mlp.gate, &layer->mlp.up, &layer->mlp.down);
        if (layer->is.blocks[FEED_FORWARD] == BLOCK_EXPERTS)
            add_experts(&demand, d, &layer->experts);
        ADD(demand.dense, &layer->input.gate, &layer->input.output);
    }
    return demand;
}
