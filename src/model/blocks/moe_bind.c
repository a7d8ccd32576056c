#include "model/blocks/moe_bind.h"

#include "model/blocks/mlp.h"

#include <string.h>

/* A part is of one kind for all the experts, and the first sets that. */
static bool match_kind(struct moe_weights *w, uint32_t expert, unsigned part, const struct tensor *tensor,
                       uint64_t first_row)
{
    struct grouping grouping = tensor_grouping(tensor, first_row);
    if (expert == 0) {
        w->types[part] = tensor->type;
        w->groupings[part] = grouping;
    }
    return tensor->type == w->types[part] && memcmp(&grouping, &w->groupings[part], sizeof grouping) == 0;
}

static void refuse_mismatch(struct binder *binder, const struct tensor *tensor)
{
    error_set(binder->error, SL_ERROR_FORMAT,
              "%s: %s does not match the layer's other experts; download the model again",
              binder->layout->catalog->path, tensor->name);
    binder->failed = true;
}

static struct slab bind_part(struct binder *binder, struct layer *layer, uint32_t expert, unsigned part)
{
    struct moe_weights *w = &layer->moe;
    const struct moe_config *cfg = &layer->config->moe;
    if (part == EXPERT_GATE && layer->config->mlp.form != MLP_GATED)
        return (struct slab){0};
    uint32_t rows =
        part == EXPERT_DOWN ? expert_row_width(cfg, binder->config->hidden_size) : cfg->intermediate_size;
    uint32_t columns =
        part == EXPERT_DOWN ? cfg->intermediate_size : expert_row_width(cfg, binder->config->hidden_size);
    bool fused = part != EXPERT_DOWN && bind_optional(binder, TENSOR_EXPERTS_GATE_UP, 0);
    const struct tensor *tensor =
        bind_required(binder, fused ? TENSOR_EXPERTS_GATE_UP : TENSOR_EXPERTS_GATE + part, expert);
    if (!tensor)
        return (struct slab){0};
    bool stacked = tensor->rank == 3;
    uint64_t stored_rows = fused ? 2 * rows : rows;
    if (!bind_check(binder, tensor, stacked ? cfg->experts : 1, stored_rows, columns))
        return (struct slab){0};

    uint64_t first = (stacked ? expert * stored_rows : 0) + (fused ? part * rows : 0);
    /* One matrix under a name that all the experts share is a stack with experts missing. */
    if (!match_kind(w, expert, part, tensor, first) ||
        (!stacked && expert && tensor == bind_optional(binder, TENSOR_EXPERTS_GATE + part, 0)) ||
        (!stacked && fused && cfg->experts > 1))
        refuse_mismatch(binder, tensor);
    return tensor_rows(tensor, first, rows);
}

/* Gate and up cannot be read apart, so the first part has both and the second is empty. In MXFP4 the
 * matrices are not transposed after all, and it is their rows that alternate. */
static struct slab bind_transposed_part(struct binder *binder, struct layer *layer, uint32_t expert,
                                        unsigned part)
{
    struct moe_weights *w = &layer->moe;
    const struct moe_config *cfg = &layer->config->moe;
    bool down = part == EXPERT_DOWN;
    uint32_t inputs = down ? cfg->intermediate_size : binder->config->hidden_size,
             outputs = down ? binder->config->hidden_size : 2 * cfg->intermediate_size;
    const struct tensor *tensor =
        bind_required(binder, down ? TENSOR_EXPERTS_DOWN : TENSOR_EXPERTS_GATE_UP, 0);
    if (!tensor || part == EXPERT_UP)
        return (struct slab){0};
    if (!down)
        w->interleaved = tensor->type == DTYPE_FP4;
    uint64_t rows = w->interleaved ? outputs : inputs;
    if (!bind_check(binder, tensor, cfg->experts, rows, w->interleaved ? inputs : outputs))
        return (struct slab){0};
    if (!match_kind(w, expert, part, tensor, expert * rows) || w->interleaved != (tensor->type == DTYPE_FP4))
        refuse_mismatch(binder, tensor);
    return tensor_rows(tensor, expert * rows, rows);
}

static void bind_expert_biases(struct binder *binder, struct layer *layer)
{
    struct vector *biases = layer->moe.biases;
    const struct moe_config *cfg = &layer->config->moe;
    bind_require_bias(binder, TENSOR_ROUTER);
    if (cfg->transposed) {
        struct vector both =
            bind_biases(binder, TENSOR_EXPERTS_GATE_UP, cfg->experts, cfg->intermediate_size, 2);
        for (unsigned part = EXPERT_GATE; part <= EXPERT_UP; part++)
            biases[part] =
                (struct vector){both.offset + sizeof(float) * part * (both.length / 2), both.length / 2};
    } else {
        for (unsigned part = EXPERT_GATE; part <= EXPERT_UP; part++)
            biases[part] =
                bind_biases(binder, TENSOR_EXPERTS_GATE + part, cfg->experts, cfg->intermediate_size, 1);
    }
    biases[EXPERT_DOWN] =
        bind_biases(binder, TENSOR_EXPERTS_DOWN, cfg->experts, binder->config->hidden_size, 1);
}

static void bind_expert_norms(struct binder *binder, struct layer *layer)
{
    struct moe_weights *w = &layer->moe;
    const struct moe_config *cfg = &layer->config->moe;
    w->router_norm = bind_norm(binder, TENSOR_ROUTER_NORM, binder->config->hidden_size);
    w->norm = bind_norm(binder, TENSOR_EXPERTS_NORM, binder->config->hidden_size);
    w->post_norm = bind_norm(binder, TENSOR_EXPERTS_POST_NORM, binder->config->hidden_size);
    w->shared_post_norm = bind_norm(binder, TENSOR_SHARED_POST_NORM, binder->config->hidden_size);
    w->scales = bind_vector(binder, TENSOR_EXPERTS_SCALE, cfg->experts);
}

void moe_bind(struct binder *binder, struct layer *layer)
{
    const struct moe_config *cfg = &layer->config->moe;
    struct weight_index *weight_index = &binder->layout->weight_index;
    struct moe_weights *w = &layer->moe;
    w->router = bind_matrix(binder, TENSOR_ROUTER, cfg->experts, binder->config->hidden_size);
    if (cfg->shared_gate)
        w->shared_weight = bind_matrix(binder, TENSOR_SHARED_WEIGHT, 1, binder->config->hidden_size);
    w->router_norm = layer->sublayers[FEED_FORWARD].norm;
    if (cfg->shared_intermediate_size)
        w->shared = mlp_bind(binder, layer, cfg->own_norms ? TENSOR_GATE : TENSOR_SHARED_GATE,
                             cfg->shared_intermediate_size);
    if (cfg->latent_size) {
        w->latent_in =
            bind_matrix(binder, TENSOR_MOE_LATENT_IN, cfg->latent_size, binder->config->hidden_size);
        w->latent_out =
            bind_matrix(binder, TENSOR_MOE_LATENT_OUT, binder->config->hidden_size, cfg->latent_size);
    }
    if (cfg->score_bias)
        w->e_score_correction_bias = bind_vector(binder, TENSOR_SCORE_CORRECTION_BIAS, cfg->experts);
    if (cfg->own_norms)
        bind_expert_norms(binder, layer);
    if (cfg->biases)
        bind_expert_biases(binder, layer);
    w->group = (uint32_t)(weight_index->experts.count / cfg->experts);
    weight_index->group_size = cfg->experts;
    for (uint32_t expert = 0; expert < cfg->experts && !binder->failed; expert++) {
        struct expert_ranges ranges;
        for (unsigned part = 0; part < EXPERT_MATRICES; part++)
            expert_ranges_set(&ranges, part,
                              cfg->transposed ? bind_transposed_part(binder, layer, expert, part)
                                              : bind_part(binder, layer, expert, part));
        binder->failed = binder->failed || !ARRAY_PUSH(&weight_index->experts, ranges, binder->error);
    }
}
