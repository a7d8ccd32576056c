/* Mixture of experts (MoE). A router picks k = active_experts MLPs for each row.
 *
 *     scores = softmax, sigmoid or the like of x @ Wrouter^T        [rows, experts]
 *     ids, weights = top_k(scores)                                  [rows, k]
 *     update = shared(x) + sum of weights[i] * expert[ids[i]](x)    [rows, hidden_size]
 *
 * Each expert runs once over all the rows that picked it, as soon as its weights are at hand, on the device
 * or on the CPU beside it. The outputs are added at the end, in each row's own order. So neither the order in
 * which experts arrive nor who runs them can change the result. */
#include "model/blocks/moe/moe.h"

#include <string.h>

/* Binding */

/* The rows of a tensor that are one of an expert's matrices. A layer's experts must agree in the type and
 * grouping of each matrix, and the first expert sets those. `ok` is the result of the caller's own checks. */
static struct slab expert_slab(struct binder *binder, struct moe_weights *w, uint32_t expert, unsigned part,
                               const struct tensor *tensor, uint64_t first, uint64_t rows, bool ok)
{
    struct grouping grouping = tensor_grouping(tensor, first);
    if (expert == 0) {
        w->types[part] = tensor->type;
        w->groupings[part] = grouping;
        uint64_t weights = rows * tensor->shape[tensor->rank - 1];
        binder->layout->work.expert[tensor->type] += (double)(binder->uses * weights);
    }
    if (!ok || tensor->type != w->types[part] || memcmp(&grouping, &w->groupings[part], sizeof grouping) != 0)
        BIND_FAIL(binder, SL_ERROR_FORMAT,
                  "%s: %s does not match the layer's other experts; download the model again",
                  binder->layout->catalog->path, tensor->name);
    return tensor_rows(tensor, first, rows);
}

/* Experts come as a tensor each, or stacked as [experts, rows, columns]. A stack may fuse gate and up. */
static struct slab bind_part(struct binder *binder, struct layer *layer, uint32_t expert, unsigned part)
{
    const struct moe_config *cfg = &layer->config->moe;
    if (part == EXPERT_GATE && layer->config->mlp.form != MLP_GATED)
        return (struct slab){0};
    bool down = part == EXPERT_DOWN, fused = !down && bind_optional(binder, TENSOR_EXPERTS_GATE_UP, 0);
    uint32_t width = expert_row_width(cfg, binder->config->hidden_size);
    uint32_t rows = down ? width : cfg->intermediate_size, columns = down ? cfg->intermediate_size : width;
    enum tensor_role role = fused ? TENSOR_EXPERTS_GATE_UP : TENSOR_EXPERTS_GATE + part;
    const struct tensor *tensor = bind_required(binder, role, expert);
    bool stacked = tensor && tensor->rank == 3;
    uint64_t stored_rows = fused ? 2 * rows : rows;
    if (!tensor || !bind_check(binder, tensor, stacked ? cfg->experts : 1, stored_rows, columns))
        return (struct slab){0};

    uint64_t first = (stacked ? expert * stored_rows : 0) + (fused ? part * rows : 0);
    /* One matrix under a name that all the experts share is a stack with experts missing. */
    bool complete = stacked || expert == 0 || tensor != bind_optional(binder, role, 0);
    return expert_slab(binder, &layer->moe, expert, part, tensor, first, rows, complete);
}

/* gpt-oss stores [experts, inputs, outputs], with the columns of gate and up alternating. They cannot be read
 * apart, so the gate's part has both and the up's is empty. In MXFP4 it stores [experts, outputs, inputs],
 * and the rows alternate. */
static struct slab bind_transposed_part(struct binder *binder, struct layer *layer, uint32_t expert,
                                        unsigned part)
{
    const struct moe_config *cfg = &layer->config->moe;
    struct moe_weights *w = &layer->moe;
    bool down = part == EXPERT_DOWN;
    uint32_t inputs = down ? cfg->intermediate_size : binder->config->hidden_size;
    uint32_t outputs = down ? binder->config->hidden_size : 2 * cfg->intermediate_size;
    const struct tensor *tensor =
        bind_required(binder, down ? TENSOR_EXPERTS_DOWN : TENSOR_EXPERTS_GATE_UP, 0);
    if (!tensor || part == EXPERT_UP)
        return (struct slab){0};
    bool is_fp4 = tensor->type == DTYPE_FP4 && !cfg->halves;
    if (!down)
        w->interleaved = is_fp4;
    uint64_t rows = w->interleaved ? outputs : inputs;
    if (!bind_check(binder, tensor, cfg->experts, rows, w->interleaved ? inputs : outputs))
        return (struct slab){0};
    return expert_slab(binder, w, expert, part, tensor, expert * rows, rows, w->interleaved == is_fp4);
}

static void bind_expert_biases(struct binder *binder, const struct moe_config *cfg, struct vector *biases)
{
    bind_require_bias(binder, TENSOR_ROUTER);
    if (cfg->transposed) {
        struct vector both =
            bind_biases(binder, TENSOR_EXPERTS_GATE_UP, cfg->experts, cfg->intermediate_size, 2);
        uint32_t length = both.length / 2;
        biases[EXPERT_GATE] = (struct vector){both.offset, length};
        biases[EXPERT_UP] = (struct vector){both.offset + sizeof(float) * length, length};
    } else {
        biases[EXPERT_GATE] =
            bind_biases(binder, TENSOR_EXPERTS_GATE, cfg->experts, cfg->intermediate_size, 1);
        biases[EXPERT_UP] = bind_biases(binder, TENSOR_EXPERTS_UP, cfg->experts, cfg->intermediate_size, 1);
    }
    biases[EXPERT_DOWN] =
        bind_biases(binder, TENSOR_EXPERTS_DOWN, cfg->experts, binder->config->hidden_size, 1);
}

static void bind_experts(struct binder *binder, struct layer *layer)
{
    const struct moe_config *cfg = &layer->config->moe;
    struct weight_index *index = &binder->layout->weight_index;
    layer->moe.group = (uint32_t)(index->experts.count / cfg->experts);
    index->group_size = cfg->experts;
    binder->layout->work.expert_layers += binder->uses;
    for (uint32_t expert = 0; expert < cfg->experts && !binder->failed; expert++) {
        struct expert_ranges ranges;
        for (unsigned part = 0; part < EXPERT_MATRICES; part++)
            expert_ranges_set(&ranges, part,
                              cfg->transposed ? bind_transposed_part(binder, layer, expert, part)
                                              : bind_part(binder, layer, expert, part));
        binder->failed = binder->failed || !weight_index_add_expert(index, ranges, binder->error);
    }
}

static void bind(struct binder *binder, struct layer *layer)
{
    const struct moe_config *cfg = &layer->config->moe;
    struct moe_weights *w = &layer->moe;
    uint32_t hidden_size = binder->config->hidden_size;
    w->router = bind_matrix(binder, TENSOR_ROUTER, cfg->experts, hidden_size);
    w->router_norm = layer->sublayers[FEED_FORWARD].norm;
    if (cfg->shared_gate)
        w->shared_weight = bind_matrix(binder, TENSOR_SHARED_WEIGHT, 1, hidden_size);
    if (cfg->shared_intermediate_size)
        mlp_bind(binder, layer, cfg->own_norms ? TENSOR_GATE : TENSOR_SHARED_GATE,
                 cfg->shared_intermediate_size);
    if (cfg->latent_size) {
        w->latent_in = bind_matrix(binder, TENSOR_MOE_LATENT_IN, cfg->latent_size, hidden_size);
        w->latent_out = bind_matrix(binder, TENSOR_MOE_LATENT_OUT, hidden_size, cfg->latent_size);
    }
    if (cfg->latent_norm)
        w->latent_norm = bind_norm(binder, TENSOR_MOE_LATENT_NORM, cfg->latent_size);
    if (cfg->by_token) {
        w->token_experts =
            bind_integers(binder, TENSOR_TOKEN_EXPERTS, (struct integer_source){.limit = cfg->experts},
                          (uint64_t)binder->layout->vocab_size * cfg->active_experts);
        bind_take_role(binder, TENSOR_SCORE_CORRECTION_BIAS); /* it could only change the choice */
    }
    if (cfg->score_bias)
        w->e_score_correction_bias = bind_vector(binder, TENSOR_SCORE_CORRECTION_BIAS, cfg->experts);
    if (cfg->own_norms) {
        w->router_norm = bind_norm(binder, TENSOR_ROUTER_NORM, hidden_size);
        w->norm = bind_norm(binder, TENSOR_EXPERTS_NORM, hidden_size);
        w->post_norm = bind_norm(binder, TENSOR_EXPERTS_POST_NORM, hidden_size);
        w->shared_post_norm = bind_norm(binder, TENSOR_SHARED_POST_NORM, hidden_size);
        w->scales = bind_vector(binder, TENSOR_EXPERTS_SCALE, cfg->experts);
    }
    if (cfg->biases)
        bind_expert_biases(binder, cfg, w->biases);
    bind_experts(binder, layer);
}

/* Scratch */

static enum gate_layout gate_layout_of(const struct layer_config *layer)
{
    if (layer->moe.transposed)
        return layer->moe.halves ? GATE_HALVES : GATE_INTERLEAVED;
    return layer->mlp.form == MLP_GATED ? GATE_SEPARATE : GATE_NONE;
}

struct expert_shape moe_expert_shape(const struct pass *pass, const struct layer *layer,
                                     const buffer *vectors)
{
    const struct moe_config *cfg = &layer->config->moe;
    const struct moe_weights *w = &layer->moe;
    struct expert_shape shape = {.width = expert_row_width(cfg, pass->config->hidden_size),
                                 .inner_size = cfg->intermediate_size,
                                 .gate = gate_layout_of(layer->config),
                                 .transposed = cfg->transposed && !w->interleaved,
                                 .weighs_inputs = cfg->weighs_inputs,
                                 .activation = mlp_activation_of(&layer->config->mlp)};
    memcpy(shape.types, w->types, sizeof shape.types);
    memcpy(shape.groupings, w->groupings, sizeof shape.groupings);
    for (unsigned side = EXPERT_GATE; side <= EXPERT_UP; side++)
        if (vectors && w->biases[side].length)
            shape.biases[side] = buffer_at(vectors, w->biases[side].offset);
    return shape;
}

static struct routing take_routing(struct pass *pass, const struct moe_config *cfg)
{
    struct routing routing = {pass->count, cfg->active_experts, .experts = cfg->experts};
    routing.ids = pass_rows(pass, routing.rows, routing.top_k).data;
    routing.weights = pass_rows(pass, routing.rows, routing.top_k).data;
    routing.workspace = pass_bytes(pass, routing_workspace_bytes(routing));
    return routing;
}

struct expert_run moe_take_run(struct pass *pass, const struct layer *layer, uint32_t assignments)
{
    struct expert_shape shape = moe_expert_shape(pass, layer, NULL);
    struct expert_run run = {.routing = take_routing(pass, &layer->config->moe)};
    run.gate_up = pass_rows(pass, assignments, expert_gate_up(&shape).width);
    run.inner = pass_rows(pass, assignments, expert_inner_width(&shape));
    run.outputs = pass_rows(pass, assignments, shape.width);
    return run;
}

static struct moe_scratch take_scratch(struct pass *pass, const struct layer *layer)
{
    const struct moe_config *cfg = &layer->config->moe;
    struct moe_scratch s;
    s.logits = pass_rows(pass, pass->count, cfg->experts);
    s.choices = pass_rows(pass, pass->count, cfg->router == ROUTER_SOFTMAX ? 0 : cfg->experts);
    s.shared_gate = pass_rows(pass, pass->count, layer->moe.shared_weight.rows);
    s.latent = pass_input(pass, pass->count, cfg->latent_size);
    s.lookahead_input = pass_input(pass, 1, pass->config->hidden_size);
    s.run = moe_take_run(pass, layer, pass->count * cfg->active_experts);
    s.guess = take_routing(pass, cfg);
    s.report = (struct routing){pass->count, cfg->active_experts, .experts = cfg->experts};
    s.report.ids = pass_host(pass, routing_assignments(s.report), sizeof(uint32_t));
    s.chosen = pass_host(pass, cfg->experts, sizeof *s.chosen);
    return s;
}

static void measure(struct pass *pass, const struct layer *layer)
{
    const struct residual *residual = layer->sublayers[FEED_FORWARD].residual;
    take_scratch(pass, layer);
    struct scratch_mark mark = pass_mark(pass);
    if (residual->measure)
        residual->measure(pass); /* for router_predict */
    pass_rewind(pass, mark);
    mlp_block.measure(pass, layer);
}

/* Prefetching */

/* Runs the router before the layer's mixer. Not on a GPU: there attention ends before a read could. But a
 * wide pass picks nearly all the experts, so the link can bring those in unasked. */
static void prefetch(struct pass *pass, const struct layer *layer)
{
    const struct moe_config *cfg = &layer->config->moe;
    bool picks_most = pass->count > FEW_ROWS && pass->count * cfg->active_experts >= 4 * cfg->experts;
    if (pass->device->caps.asynchronous && picks_most)
        loader_prefetch_group(store_experts(pass->model->store), layer->moe.group);
    enum prefetch_level level = store_prefetch_level(pass->model->store);
    if (level == PREFETCH_NONE || pass->device->caps.asynchronous)
        return;
    uint32_t k = cfg->active_experts, doubtful = k / (level == PREFETCH_SURE ? 4 : 8);
    struct moe_scratch s = take_scratch(pass, layer);
    router_predict(pass, layer, &s, pass->normed, PREFETCH_SURE, k - doubtful);
}

/* Runs the next layer's router a whole layer early. Only a pass of one row leaves the disk idle for that. */
static void look_ahead(struct pass *pass, const struct layer *layer, const struct moe_scratch *s)
{
    const struct layer *next = layout_next_feed_forward(pass->layout, layer + 1);
    if (pass->count != 1 || !next || next->config->blocks[FEED_FORWARD] != BLOCK_MOE ||
        store_prefetch_level(pass->model->store) != PREFETCH_LIKELY)
        return;
    /* The next layer routes in this layer's scratch, so their sizes must agree. */
    const struct moe_config *own = &layer->config->moe, *cfg = &next->config->moe;
    if (cfg->experts == own->experts && cfg->active_experts == own->active_experts &&
        cfg->router == own->router)
        router_predict(pass, next, s, s->lookahead_input, PREFETCH_LIKELY, cfg->active_experts / 2);
}

/* The block */

/* Writes the shared expert's output to `update`. */
static bool run_shared_expert(struct pass *pass, const struct layer *layer, const struct moe_scratch *s)
{
    const struct moe_config *cfg = &layer->config->moe;
    const struct moe_weights *w = &layer->moe;
    if (cfg->own_norms)
        pass_norm_input(pass, layer->sublayers[FEED_FORWARD].norm);
    if (!mlp_block.run(pass, layer))
        return false;
    if (cfg->shared_gate)
        pass->device->glu(pass->device, pass->update, s->shared_gate, pass->update, ACTIVATION_SIGMOID);
    if (cfg->own_norms) {
        pass_rms_norm(pass, pass->update, pass->update, w->shared_post_norm);
        pass_norm_input(pass, w->norm);
    }
    return true;
}

static bool combine(struct pass *pass, const struct layer *layer, const struct moe_scratch *s,
                    const struct dispatch *d)
{
    const struct moe_config *cfg = &layer->config->moe;
    /* With a shared expert `update` is taken, and `normed` is free by now. */
    struct rows sum = cfg->shared_intermediate_size ? pass->normed.rows : pass->update;
    struct matmul_input latent = {s->latent.rows, .workspace = s->latent.workspace};
    struct moe_combine all = {cfg->latent_size ? latent.rows : sum,
                              s->run.outputs,
                              s->run.routing,
                              .weighted = !cfg->weighs_inputs,
                              .biases = model_vector(pass->model, layer->moe.biases[EXPERT_DOWN]),
                              .scales = model_vector(pass->model, layer->moe.scales)};
    cpu_share_receive(d, &all);
    pass->device->moe_combine(pass->device, &all);
    if (cfg->latent_norm)
        pass_rms_norm(pass, latent.rows, latent.rows, layer->moe.latent_norm);
    if (cfg->latent_size && !project_one(pass, &latent, &layer->moe.latent_out, sum))
        return false;
    if (cfg->own_norms)
        pass_rms_norm(pass, sum, sum, layer->moe.post_norm);
    if (cfg->shared_intermediate_size)
        pass->device->add(pass->device, pass->update, sum, 1);
    return true;
}

/* What the block does besides routed experts. Some models make those experts' input only after it. */
static bool run_dense_part(struct pass *pass, const struct layer *layer, const struct moe_scratch *s)
{
    const struct moe_config *cfg = &layer->config->moe;
    return (!cfg->shared_intermediate_size || run_shared_expert(pass, layer, s)) &&
           (!cfg->latent_size || project_one(pass, &pass->normed, &layer->moe.latent_in, s->latent.rows));
}

/* The dense part runs while the misses are being seen to, unless the device needs its result to route. */
static bool run(struct pass *pass, const struct layer *layer)
{
    const struct moe_config *cfg = &layer->config->moe;
    struct device *device = pass->device;
    struct moe_scratch s = take_scratch(pass, layer);
    struct dispatch d;
    dispatch_begin(&d, pass, layer, &s, cfg->latent_size ? &s.latent : &pass->normed);
    bool dense_first = device->caps.asynchronous && (cfg->own_norms || cfg->latent_size);
    /* This joins the launch that has the norm. */
    if (device->caps.asynchronous && !dense_first && !d.shape.transposed)
        device->quantize_input(device, &pass->normed,
                               d.shape.types[d.shape.gate == GATE_NONE ? EXPERT_UP : EXPERT_GATE]);
    if (!router_logits(pass, layer, &s) || (dense_first && !run_dense_part(pass, layer, &s)))
        return false;
    dispatch_route(&d);
    if (!device->caps.asynchronous)
        look_ahead(pass, layer, &s);
    if ((!dense_first && !run_dense_part(pass, layer, &s)) || !dispatch_request(&d))
        return false;
    if (device->caps.asynchronous)
        look_ahead(pass, layer, &s);
    return dispatch_finish(&d) && combine(pass, layer, &s, &d);
}

const struct block moe_block = {.bind = bind, .measure = measure, .run = run, .prefetch = prefetch};
