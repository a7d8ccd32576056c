/* A mixture of experts. Each runs once for all the rows that chose it, as soon as the store has it. The
 * outputs are added at the end in each row's own order, so the order of arrival cannot show in the result. */
#include "model/blocks/mlp.h"
#include "model/blocks/moe_bind.h"
#include "model/blocks/routing.h"

#include <math.h>
#include <string.h>

/* A use is one row's choice of one expert. Uses have places, sorted by expert, in the device's buffers. */
struct work {
    struct rows scores, shared_weights, gates, outputs;
    struct operand inner, early_input, narrowed;
    float *host_scores, *ranks, *e_score_correction_bias; /* experts are chosen by their ranks */
    uint32_t *choices, *places;                           /* of each use, row by row */
    float *weights;
    uint32_t *rows_by_place;
    uint32_t *first_place; /* of each expert, and one past the last */
};

static struct work take_scratch(struct pass *pass, const struct layer *layer)
{
    const struct moe_config *cfg = &layer->config->moe;
    uint32_t uses = pass->count * cfg->active_experts;
    struct work work;
    work.scores = pass_rows(pass, pass->count, cfg->experts);
    work.shared_weights = pass_rows(pass, pass->count, cfg->shared_gate);
    work.narrowed = pass_operand(pass, pass->count, cfg->latent_size);
    work.gates = pass_rows(pass, uses, layer->config->mlp.form == MLP_GATED ? cfg->intermediate_size : 0);
    work.outputs = pass_rows(pass, uses, expert_row_width(cfg, pass->config->hidden_size));
    work.inner = pass_operand(pass, uses, cfg->intermediate_size);
    work.early_input = pass_operand(pass, 1, pass->config->hidden_size);
    work.host_scores = pass_host(pass, (uint64_t)pass->count * cfg->experts, sizeof(float));
    work.ranks = cfg->router == ROUTER_SIGMOID
                     ? pass_host(pass, (uint64_t)pass->count * cfg->experts, sizeof(float))
                     : work.host_scores;
    work.e_score_correction_bias =
        pass_host(pass, cfg->router == ROUTER_SIGMOID ? cfg->experts : 0, sizeof(float));
    work.choices = pass_host(pass, uses, sizeof(uint32_t));
    work.places = pass_host(pass, uses, sizeof(uint32_t));
    work.weights = pass_host(pass, uses, sizeof(float));
    work.rows_by_place = pass_host(pass, uses, sizeof(uint32_t));
    work.first_place = pass_host(pass, cfg->experts + 1, sizeof(uint32_t));
    return work;
}

static void measure(struct pass *pass, const struct layer *layer)
{
    take_scratch(pass, layer);
    mlp_measure(pass, &layer->moe.shared);
}

static void read_scores(struct pass *pass, const struct layer *layer, const struct work *work)
{
    const struct moe_weights *w = &layer->moe;
    const struct moe_config *cfg = &layer->config->moe;
    if (w->e_score_correction_bias.length)
        pass->device->read(pass->device, work->e_score_correction_bias,
                           model_vector(pass->model, w->e_score_correction_bias),
                           cfg->experts * sizeof(float));
    pass_read(pass, work->host_scores, work->scores);
    for (size_t row = 0; cfg->router == ROUTER_SIGMOID && row < pass->count; row++)
        routing_rank(cfg, work->host_scores + row * cfg->experts, work->e_score_correction_bias,
                     work->ranks + row * cfg->experts);
}

static void assign_places(const struct moe_config *cfg, const struct work *work, uint32_t uses)
{
    uint32_t *first = work->first_place;
    memset(first, 0, (cfg->experts + 1) * sizeof *first);
    for (uint32_t use = 0; use < uses; use++)
        first[work->choices[use]]++;
    for (uint32_t expert = 0; expert < cfg->experts; expert++)
        first[expert + 1] += first[expert];
    for (uint32_t use = uses; use--;) {
        work->places[use] = --first[work->choices[use]];
        work->rows_by_place[work->places[use]] = use / cfg->active_experts;
    }
}

static bool route(struct pass *pass, const struct layer *layer, const struct work *work)
{
    const struct moe_config *cfg = &layer->config->moe;
    if (cfg->own_norms)
        pass_norm_input(pass, layer->moe.router_norm);
    struct projection scores[] = {{&layer->moe.router, work->scores},
                                  {&layer->moe.shared_weight, work->shared_weights}};
    if (!project(pass, &pass->normed, scores, COUNT_OF(scores)))
        return false;
    if (cfg->own_norms)
        pass->device->scale(pass->device, work->scores, 1 / sqrtf((float)pass->config->hidden_size));
    /* A GPU then has it ready by the time that the host has chosen. */
    if (pass->device->caps.asynchronous && !cfg->own_norms && !cfg->latent_size)
        pass->device->quantize_input(pass->device, &pass->normed, layer->moe.types[EXPERT_UP]);
    read_scores(pass, layer, work);
    for (size_t row = 0; row < pass->count; row++) {
        uint32_t *choices = work->choices + row * cfg->active_experts;
        routing_choose(work->ranks + row * cfg->experts, cfg->experts, choices, cfg->active_experts);
        routing_weigh(cfg, work->host_scores + row * cfg->experts, choices,
                      work->weights + row * cfg->active_experts);
    }
    store_request_experts(pass->model->store, layer->moe.group, work->choices, pass->count,
                          cfg->active_experts);
    assign_places(cfg, work, pass->count * cfg->active_experts);
    return true;
}

/* A layer's router, applied to the hidden state as it is now, already names most of its choices. */
static void guess(struct pass *pass, const struct layer *layer, const struct work *work, struct operand input,
                  enum prefetch_level level, uint32_t each)
{
    const struct moe_config *cfg = &layer->config->moe;
    pass_rms_norm(pass, input.rows, pass->hidden, layer->moe.router_norm);
    input.prepared = 0;
    if (!each || !project_if_resident(pass, &input, (struct projection){&layer->moe.router, work->scores}))
        return;
    read_scores(pass, layer, work);
    for (size_t row = 0; row < pass->count; row++)
        routing_choose(work->ranks + row * cfg->experts, cfg->experts, work->choices + row * each, each);
    store_prefetch(pass->model->store, layer->moe.group, work->choices, pass->count * each, level);
}

/* Before the layer's own mixer, nearly all are right. The last choices are the doubtful ones. */
static void prefetch(struct pass *pass, const struct layer *layer)
{
    enum prefetch_level wanted = store_prefetch_level(pass->model->store);
    uint32_t active = layer->config->moe.active_experts;
    /* A GPU is through the mixer too soon. */
    if (wanted == PREFETCH_NONE || pass->device->caps.asynchronous)
        return;
    struct work work = take_scratch(pass, layer);
    guess(pass, layer, &work, pass->normed, PREFETCH_SURE,
          active - active / (wanted == PREFETCH_SURE ? 4 : 8));
}

static bool routes_alike(const struct layer *a, const struct layer *b)
{
    const struct moe_config *x = &a->config->moe, *y = &b->config->moe;
    return x->experts == y->experts && x->active_experts == y->active_experts && x->router == y->router;
}

/* A whole layer early, only the first choices are worth a read, and only a single row has time to spare. */
static void look_ahead(struct pass *pass, const struct layer *layer, const struct work *work)
{
    const struct layer *next = pass_next_feed_forward(pass, layer + 1);
    /* It routes in this layer's scratch. */
    if (pass->count == 1 && next && next->config->blocks[FEED_FORWARD] == BLOCK_MOE &&
        routes_alike(layer, next) && store_prefetch_level(pass->model->store) == PREFETCH_LIKELY)
        guess(pass, next, work, work->early_input, PREFETCH_LIKELY, next->config->moe.active_experts / 2);
}

static void activate(struct pass *pass, const struct layer *layer, uint64_t expert, struct rows gates,
                     struct rows inner)
{
    const struct moe_weights *w = &layer->moe;
    pass_add_bias(pass, gates, w->biases[EXPERT_GATE], expert * gates.width);
    pass_add_bias(pass, inner, w->biases[EXPERT_UP], expert * inner.width);
    mlp_activate(pass, &layer->config->mlp, gates, inner);
}

static void finish_expert(struct pass *pass, const struct moe_weights *w, uint64_t expert,
                          struct rows outputs)
{
    pass_add_bias(pass, outputs, w->biases[EXPERT_DOWN], expert * outputs.width);
    if (w->scales.length)
        pass->device->scale_by(pass->device, outputs,
                               buffer_at(model_vector(pass->model, w->scales), expert * sizeof(float)));
}

static struct weights part_of(const struct moe_weights *w, const struct loaded_expert *expert, size_t part,
                              uint32_t rows, uint32_t columns)
{
    return weights_in(expert->data + part, EXPERT_MATRICES, w->types[part], w->groupings[part], rows,
                      columns);
}

static void run_transposed(struct pass *pass, const struct layer *layer, struct work *work,
                           const struct loaded_expert *experts, uint32_t count)
{
    const struct moe_weights *w = &layer->moe;
    const struct moe_config *cfg = &layer->config->moe;
    for (const struct loaded_expert *expert = experts; expert < experts + count; expert++) {
        uint32_t first = work->first_place[expert->expert],
                 uses = work->first_place[expert->expert + 1] - first;
        struct rows gates = rows_range(work->gates, first, uses),
                    inner = rows_range(work->inner.rows, first, uses);
        struct transposed_matmul inward = {
            part_of(w, expert, EXPERT_GATE, pass->config->hidden_size, 2 * cfg->intermediate_size),
            pass->normed.rows,
            work->rows_by_place + first,
            {gates, inner},
            2};
        struct transposed_matmul outward = {
            part_of(w, expert, EXPERT_DOWN, cfg->intermediate_size, pass->config->hidden_size),
            inner,
            NULL,
            {rows_range(work->outputs, first, uses)},
            1};
        pass->device->matmul_transposed(pass->device, &inward);
        activate(pass, layer, expert->expert, gates, inner);
        pass->device->matmul_transposed(pass->device, &outward);
        finish_expert(pass, w, expert->expert, *outward.outputs);
    }
}

static void run_experts(struct pass *pass, const struct layer *layer, struct work *work,
                        const struct loaded_expert *experts, uint32_t count)
{
    const struct moe_weights *w = &layer->moe;
    const struct moe_config *cfg = &layer->config->moe;
    struct matmul inward[2 * COLLECT_LIMIT], outward[COLLECT_LIMIT];
    struct operand inner[COLLECT_LIMIT];
    struct rows gates[COLLECT_LIMIT];
    uint32_t products = 0, width = expert_row_width(cfg, pass->config->hidden_size);
    if (!count)
        return;
    for (size_t i = 0; i < count; i++) {
        uint32_t first = work->first_place[experts[i].expert];
        uint32_t uses = work->first_place[experts[i].expert + 1] - first;
        gates[i] = rows_range(work->gates, first, uses);
        inner[i] = (struct operand){
            rows_range(work->inner.rows, first, uses),
            buffer_at(work->inner.workspace, first * operand_bytes(cfg->intermediate_size)), 0};
        for (size_t part = EXPERT_GATE; part <= EXPERT_UP; part++)
            if (experts[i].data[part])
                inward[products++] = (struct matmul){
                    part_of(w, &experts[i], part, cfg->intermediate_size << w->interleaved, width),
                    cfg->latent_size ? &work->narrowed : &pass->normed, work->rows_by_place + first,
                    part == EXPERT_UP ? inner[i].rows : gates[i], w->interleaved ? inner[i].rows.data : NULL};
        outward[i] = (struct matmul){part_of(w, &experts[i], EXPERT_DOWN, width, cfg->intermediate_size),
                                     &inner[i], .output = rows_range(work->outputs, first, uses)};
    }
    pass->device->matmul(pass->device, inward, products);
    for (size_t i = 0; i < count; i++)
        activate(pass, layer, experts[i].expert, gates[i], inner[i].rows);
    pass->device->matmul(pass->device, outward, count);
    for (size_t i = 0; i < count; i++)
        finish_expert(pass, w, experts[i].expert, outward[i].output);
}

/* Into `update`, while the chosen experts are being read. */
static bool run_shared(struct pass *pass, const struct layer *layer, const struct work *work)
{
    const struct moe_weights *w = &layer->moe;
    bool own_norms = layer->config->moe.own_norms;
    if (own_norms)
        pass_norm_input(pass, layer->sublayers[FEED_FORWARD].norm);
    if (!mlp_run(pass, &layer->config->mlp, &w->shared))
        return false;
    if (w->shared_weight.rows)
        pass->device->glu(pass->device, pass->update, work->shared_weights, pass->update, ACTIVATION_SIGMOID);
    if (own_norms) {
        pass_rms_norm(pass, pass->update, pass->update, w->shared_post_norm);
        pass_norm_input(pass, w->norm);
    }
    return true;
}

static bool blend(struct pass *pass, const struct layer *layer, const struct work *work)
{
    const struct moe_weights *w = &layer->moe;
    const struct moe_config *cfg = &layer->config->moe;
    struct rows sum = cfg->shared_intermediate_size ? pass->normed.rows : pass->update;
    struct operand narrow = {work->narrowed.rows, work->narrowed.workspace, 0};
    pass->device->moe_combine(pass->device, cfg->latent_size ? narrow.rows : sum, work->outputs, work->places,
                              work->weights, cfg->active_experts);
    if (cfg->latent_size && !project(pass, &narrow, &(struct projection){&w->latent_out, sum}, 1))
        return false;
    if (cfg->own_norms)
        pass_rms_norm(pass, sum, sum, w->post_norm);
    if (cfg->shared_intermediate_size)
        pass->device->add(pass->device, pass->update, sum, 1);
    return true;
}

static bool run(struct pass *pass, const struct layer *layer)
{
    struct store *store = pass->model->store;
    struct work work = take_scratch(pass, layer);
    if (!route(pass, layer, &work))
        return false;
    look_ahead(pass, layer, &work);
    if (layer->config->moe.shared_intermediate_size && !run_shared(pass, layer, &work))
        return false;
    if (layer->config->moe.latent_size &&
        !project(pass, &pass->normed, &(struct projection){&layer->moe.latent_in, work.narrowed.rows}, 1))
        return false;
    for (;;) {
        struct loaded_expert experts[COLLECT_LIMIT];
        uint32_t count;
        if (!store_collect(store, experts, &count, pass->error))
            return false;
        if (!count)
            break;
        if (layer->config->moe.transposed && !layer->moe.interleaved)
            run_transposed(pass, layer, &work, experts, count);
        else
            run_experts(pass, layer, &work, experts, count);
        store_return(store);
    }
    return blend(pass, layer, &work);
}

static void count_work(const struct layer *layer, struct model_work *work)
{
    const struct moe_config *cfg = &layer->config->moe;
    const struct moe_weights *w = &layer->moe;
    COUNT_WEIGHTS(work->dense, &w->router, &w->shared_weight, &w->latent_in, &w->latent_out, &w->shared.gate,
                  &w->shared.up, &w->shared.down);
    double matrix = (double)cfg->intermediate_size * expert_row_width(cfg, w->router.columns);
    if (layer->config->mlp.form == MLP_GATED)
        work->expert[w->types[EXPERT_GATE]] += matrix;
    work->expert[w->types[cfg->transposed ? EXPERT_GATE : EXPERT_UP]] += matrix;
    work->expert[w->types[EXPERT_DOWN]] += matrix;
    work->expert_layers++;
}

const struct block moe_block = {
    .bind = moe_bind, .measure = measure, .run = run, .count_work = count_work, .prefetch = prefetch};
