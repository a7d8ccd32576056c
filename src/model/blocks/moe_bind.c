#include "model/blocks/moe_bind.h"

#include "model/blocks/mlp.h"

#include <string.h>

/* A part is of one kind for all the experts, and the first sets that. */
static bool match_kind(struct expert_weights *w, uint32_t expert, unsigned part, const struct tensor *tensor,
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
              binder->blueprint->catalog->path, tensor->name);
    binder->failed = true;
}

static struct slab bind_part(struct binder *binder, struct expert_weights *w, uint32_t expert, unsigned part)
{
    const struct description *d = binder->description;
    if (part == EXPERT_GATE && d->mlp_form != MLP_GATED)
        return (struct slab){0};
    uint32_t rows = part == EXPERT_DOWN ? expert_row_width(d) : d->expert_width;
    uint32_t columns = part == EXPERT_DOWN ? d->expert_width : expert_row_width(d);
    bool fused = part != EXPERT_DOWN && bind_optional(binder, TENSOR_EXPERTS_GATE_UP, 0);
    const struct tensor *tensor =
        bind_required(binder, fused ? TENSOR_EXPERTS_GATE_UP : TENSOR_EXPERTS_GATE + part, expert);
    if (!tensor)
        return (struct slab){0};
    bool stacked = tensor->rank == 3;
    uint64_t stored_rows = fused ? 2 * rows : rows;
    if (!bind_check(binder, tensor, stacked ? d->experts : 1, stored_rows, columns))
        return (struct slab){0};

    uint64_t first = (stacked ? expert * stored_rows : 0) + (fused ? part * rows : 0);
    /* One matrix under a name that all the experts share is a stack with experts missing. */
    if (!match_kind(w, expert, part, tensor, first) ||
        (!stacked && expert && tensor == bind_optional(binder, TENSOR_EXPERTS_GATE + part, 0)) ||
        (!stacked && fused && d->experts > 1))
        refuse_mismatch(binder, tensor);
    return tensor_rows(tensor, first, rows);
}

/* Gate and up cannot be read apart, so the first part has both and the second is empty. In MXFP4 the
 * matrices are not transposed after all, and it is their rows that alternate. */
static struct slab bind_transposed_part(struct binder *binder, struct expert_weights *w, uint32_t expert,
                                        unsigned part)
{
    const struct description *d = binder->description;
    bool down = part == EXPERT_DOWN;
    uint32_t inputs = down ? d->expert_width : d->width, outputs = down ? d->width : 2 * d->expert_width;
    const struct tensor *tensor =
        bind_required(binder, down ? TENSOR_EXPERTS_DOWN : TENSOR_EXPERTS_GATE_UP, 0);
    if (!tensor || part == EXPERT_UP)
        return (struct slab){0};
    if (!down)
        w->interleaved = tensor->type == DTYPE_FP4;
    uint64_t rows = w->interleaved ? outputs : inputs;
    if (!bind_check(binder, tensor, d->experts, rows, w->interleaved ? inputs : outputs))
        return (struct slab){0};
    if (!match_kind(w, expert, part, tensor, expert * rows) || w->interleaved != (tensor->type == DTYPE_FP4))
        refuse_mismatch(binder, tensor);
    return tensor_rows(tensor, expert * rows, rows);
}

static void bind_expert_biases(struct binder *binder, struct vector *biases)
{
    const struct description *d = binder->description;
    bind_require_bias(binder, TENSOR_ROUTER);
    if (d->transposed_experts) {
        struct vector both = bind_biases(binder, TENSOR_EXPERTS_GATE_UP, d->experts, d->expert_width, 2);
        for (unsigned part = EXPERT_GATE; part <= EXPERT_UP; part++)
            biases[part] =
                (struct vector){both.offset + sizeof(float) * part * (both.length / 2), both.length / 2};
    } else {
        for (unsigned part = EXPERT_GATE; part <= EXPERT_UP; part++)
            biases[part] = bind_biases(binder, TENSOR_EXPERTS_GATE + part, d->experts, d->expert_width, 1);
    }
    biases[EXPERT_DOWN] = bind_biases(binder, TENSOR_EXPERTS_DOWN, d->experts, d->width, 1);
}

static void bind_expert_norms(struct binder *binder, struct expert_weights *w)
{
    const struct description *d = binder->description;
    w->router_norm = bind_norm(binder, TENSOR_ROUTER_NORM, d->width);
    w->norm = bind_norm(binder, TENSOR_EXPERTS_NORM, d->width);
    w->post_norm = bind_norm(binder, TENSOR_EXPERTS_POST_NORM, d->width);
    w->shared_post_norm = bind_norm(binder, TENSOR_SHARED_POST_NORM, d->width);
    w->scales = bind_vector(binder, TENSOR_EXPERTS_SCALE, d->experts);
}

void experts_bind(struct binder *binder, struct layer *layer)
{
    const struct description *d = binder->description;
    struct inventory *inventory = &binder->blueprint->inventory;
    struct expert_weights *w = &layer->experts;
    w->router = bind_matrix(binder, TENSOR_ROUTER, d->experts, d->width);
    if (d->weighted_shared)
        w->shared_weight = bind_matrix(binder, TENSOR_SHARED_WEIGHT, 1, d->width);
    w->router_norm = layer->norms[FEED_FORWARD];
    if (d->shared_width)
        w->shared =
            mlp_bind(binder, layer, d->expert_norms ? TENSOR_GATE : TENSOR_SHARED_GATE, d->shared_width);
    if (d->narrow_width) {
        w->narrowing = bind_matrix(binder, TENSOR_NARROWING, d->narrow_width, d->width);
        w->widening = bind_matrix(binder, TENSOR_WIDENING, d->width, d->narrow_width);
    }
    if (d->sigmoid_weight && !d->unbiased_choice)
        w->choice_bias = bind_vector(binder, TENSOR_CHOICE_BIAS, d->experts);
    if (d->expert_norms)
        bind_expert_norms(binder, w);
    if (d->expert_biases)
        bind_expert_biases(binder, w->biases);
    w->group = (uint32_t)(inventory->bundles.count / d->experts);
    inventory->group_size = d->experts;
    for (uint32_t expert = 0; expert < d->experts && !binder->failed; expert++) {
        struct bundle bundle;
        for (unsigned part = 0; part < BUNDLE_PARTS; part++)
            bundle_put(&bundle, part,
                       (d->transposed_experts ? bind_transposed_part : bind_part)(binder, w, expert, part));
        binder->failed = binder->failed || !ARRAY_PUSH(&inventory->bundles, bundle, binder->error);
    }
}
