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
    float *host_scores, *ranks, *choice_bias; /* experts are chosen by their ranks */
    uint32_t *choices, *places;               /* of each use, row by row */
    float *weights;
    uint32_t *rows_by_place;
    uint32_t *first_place; /* of each expert, and one past the last */
};

static struct work take_scratch(struct pass *pass)
{
    const struct description *d = pass->description;
    uint32_t uses = pass->count * d->active_experts;
    struct work work;
    work.scores = pass_rows(pass, pass->count, d->experts);
    work.shared_weights = pass_rows(pass, pass->count, d->weighted_shared);
    work.narrowed = pass_operand(pass, pass->count, d->narrow_width);
    work.gates = pass_rows(pass, uses, d->mlp_form == MLP_GATED ? d->expert_width : 0);
    work.outputs = pass_rows(pass, uses, expert_row_width(d));
    work.inner = pass_operand(pass, uses, d->expert_width);
    work.early_input = pass_operand(pass, 1, d->width);
    work.host_scores = pass_host(pass, (uint64_t)pass->count * d->experts, sizeof(float));
    work.ranks = d->sigmoid_weight ? pass_host(pass, (uint64_t)pass->count * d->experts, sizeof(float))
                                   : work.host_scores;
    work.choice_bias = pass_host(pass, d->sigmoid_weight ? d->experts : 0, sizeof(float));
    work.choices = pass_host(pass, uses, sizeof(uint32_t));
    work.places = pass_host(pass, uses, sizeof(uint32_t));
    work.weights = pass_host(pass, uses, sizeof(float));
    work.rows_by_place = pass_host(pass, uses, sizeof(uint32_t));
    work.first_place = pass_host(pass, d->experts + 1, sizeof(uint32_t));
    return work;
}

static void measure(struct pass *pass, const struct layer *layer)
{
    take_scratch(pass);
    mlp_measure(pass, &layer->experts.shared);
}

static void read_scores(struct pass *pass, const struct expert_weights *w, const struct work *work)
{
    const struct description *d = pass->description;
    if (w->choice_bias.length)
        pass->device->read(pass->device, work->choice_bias, model_vector(pass->model, w->choice_bias),
                           d->experts * sizeof(float));
    pass_read(pass, work->host_scores, work->scores);
    for (size_t row = 0; d->sigmoid_weight && row < pass->count; row++)
        routing_rank(d, work->host_scores + row * d->experts, work->choice_bias,
                     work->ranks + row * d->experts);
}

static void assign_places(const struct description *d, const struct work *work, uint32_t uses)
{
    uint32_t *first = work->first_place;
    memset(first, 0, (d->experts + 1) * sizeof *first);
    for (uint32_t use = 0; use < uses; use++)
        first[work->choices[use]]++;
    for (uint32_t expert = 0; expert < d->experts; expert++)
        first[expert + 1] += first[expert];
    for (uint32_t use = uses; use--;) {
        work->places[use] = --first[work->choices[use]];
        work->rows_by_place[work->places[use]] = use / d->active_experts;
    }
}

static bool route(struct pass *pass, const struct layer *layer, const struct work *work)
{
    const struct description *d = pass->description;
    if (d->expert_norms)
        pass_normalize_input(pass, layer->experts.router_norm);
    struct projection scores[] = {{&layer->experts.router, work->scores},
                                  {&layer->experts.shared_weight, work->shared_weights}};
    if (!project(pass, &pass->normed, scores, COUNT_OF(scores)))
        return false;
    if (d->expert_norms)
        pass->device->scale(pass->device, work->scores, 1 / sqrtf((float)d->width));
    /* A GPU then has it ready by the time that the host has chosen. */
    if (pass->device->link && !d->expert_norms && !d->narrow_width)
        pass->device->prepare(pass->device, &pass->normed, layer->experts.types[EXPERT_UP]);
    read_scores(pass, &layer->experts, work);
    for (size_t row = 0; row < pass->count; row++) {
        uint32_t *choices = work->choices + row * d->active_experts;
        routing_choose(work->ranks + row * d->experts, d->experts, choices, d->active_experts);
        routing_weigh(d, work->host_scores + row * d->experts, choices,
                      work->weights + row * d->active_experts);
    }
    store_choose(pass->model->store, layer->experts.group, work->choices, pass->count, d->active_experts);
    assign_places(d, work, pass->count * d->active_experts);
    return true;
}

/* A layer's router, applied to the hidden state as it is now, already names most of its choices. */
static void guess(struct pass *pass, const struct layer *layer, const struct work *work, struct operand input,
                  enum certainty certainty, uint32_t each)
{
    const struct description *d = pass->description;
    pass_normalize(pass, input.rows, pass->hidden, layer->experts.router_norm);
    input.prepared = 0;
    if (!each || !project_at_hand(pass, &input, (struct projection){&layer->experts.router, work->scores}))
        return;
    read_scores(pass, &layer->experts, work);
    for (size_t row = 0; row < pass->count; row++)
        routing_choose(work->ranks + row * d->experts, d->experts, work->choices + row * each, each);
    store_hint(pass->model->store, layer->experts.group, work->choices, pass->count * each, certainty);
}

/* Before the layer's own mixer, nearly all are right. The last choices are the doubtful ones. */
static void anticipate(struct pass *pass, const struct layer *layer)
{
    enum certainty wanted = store_hints_wanted(pass->model->store);
    uint32_t active = pass->description->active_experts;
    /* A GPU is through the mixer too soon. */
    if (wanted == HINTS_NONE || pass->device->link)
        return;
    struct work work = take_scratch(pass);
    guess(pass, layer, &work, pass->normed, HINTS_SURE, active - active / (wanted == HINTS_SURE ? 4 : 8));
}

/* A whole layer early, only the first choices are worth a read, and only a single row has time to spare. */
static void look_ahead(struct pass *pass, const struct layer *layer, const struct work *work)
{
    const struct layer *next = pass_next_feed_forward(pass, layer + 1);
    if (pass->count == 1 && next && next->is.blocks[FEED_FORWARD] == BLOCK_EXPERTS &&
        store_hints_wanted(pass->model->store) == HINTS_LIKELY)
        guess(pass, next, work, work->early_input, HINTS_LIKELY, pass->description->active_experts / 2);
}

static void activate(struct pass *pass, const struct expert_weights *w, uint64_t expert, struct rows gates,
                     struct rows inner)
{
    pass_add_bias(pass, gates, w->biases[EXPERT_GATE], expert * gates.width);
    pass_add_bias(pass, inner, w->biases[EXPERT_UP], expert * inner.width);
    mlp_activate(pass, gates, inner);
}

static void finish_expert(struct pass *pass, const struct expert_weights *w, uint64_t expert,
                          struct rows outputs)
{
    pass_add_bias(pass, outputs, w->biases[EXPERT_DOWN], expert * outputs.width);
    if (w->scales.length)
        pass->device->scale_by(pass->device, outputs,
                               buffer_at(model_vector(pass->model, w->scales), expert * sizeof(float)));
}

static struct weights part_of(const struct expert_weights *w, const struct delivery *expert, size_t part,
                              uint32_t rows, uint32_t columns)
{
    return weights_in(expert->data + part, BUNDLE_PARTS, w->types[part], w->groupings[part], rows, columns);
}

static void run_transposed(struct pass *pass, const struct expert_weights *w, struct work *work,
                           const struct delivery *experts, uint32_t count)
{
    const struct description *d = pass->description;
    for (const struct delivery *expert = experts; expert < experts + count; expert++) {
        uint32_t first = work->first_place[expert->choice],
                 uses = work->first_place[expert->choice + 1] - first;
        struct rows gates = rows_range(work->gates, first, uses),
                    inner = rows_range(work->inner.rows, first, uses);
        struct transposed_product inward = {part_of(w, expert, EXPERT_GATE, d->width, 2 * d->expert_width),
                                            pass->normed.rows,
                                            work->rows_by_place + first,
                                            {gates, inner},
                                            2};
        struct transposed_product outward = {part_of(w, expert, EXPERT_DOWN, d->expert_width, d->width),
                                             inner,
                                             NULL,
                                             {rows_range(work->outputs, first, uses)},
                                             1};
        pass->device->multiply_transposed(pass->device, &inward);
        activate(pass, w, expert->choice, gates, inner);
        pass->device->multiply_transposed(pass->device, &outward);
        finish_expert(pass, w, expert->choice, *outward.outputs);
    }
}

static void run_experts(struct pass *pass, const struct expert_weights *w, struct work *work,
                        const struct delivery *experts, uint32_t count)
{
    const struct description *d = pass->description;
    struct product inward[2 * DELIVERY_LIMIT], outward[DELIVERY_LIMIT];
    struct operand inner[DELIVERY_LIMIT];
    struct rows gates[DELIVERY_LIMIT];
    uint32_t products = 0, width = expert_row_width(d);
    if (!count)
        return;
    for (size_t i = 0; i < count; i++) {
        uint32_t first = work->first_place[experts[i].choice];
        uint32_t uses = work->first_place[experts[i].choice + 1] - first;
        gates[i] = rows_range(work->gates, first, uses);
        inner[i] =
            (struct operand){rows_range(work->inner.rows, first, uses),
                             buffer_at(work->inner.workspace, first * operand_bytes(d->expert_width)), 0};
        for (size_t part = EXPERT_GATE; part <= EXPERT_UP; part++)
            if (experts[i].data[part])
                inward[products++] = (struct product){
                    part_of(w, &experts[i], part, d->expert_width << w->interleaved, width),
                    d->narrow_width ? &work->narrowed : &pass->normed, work->rows_by_place + first,
                    part == EXPERT_UP ? inner[i].rows : gates[i], w->interleaved ? inner[i].rows.data : NULL};
        outward[i] = (struct product){part_of(w, &experts[i], EXPERT_DOWN, width, d->expert_width), &inner[i],
                                      .output = rows_range(work->outputs, first, uses)};
    }
    pass->device->multiply(pass->device, inward, products);
    for (size_t i = 0; i < count; i++)
        activate(pass, w, experts[i].choice, gates[i], inner[i].rows);
    pass->device->multiply(pass->device, outward, count);
    for (size_t i = 0; i < count; i++)
        finish_expert(pass, w, experts[i].choice, outward[i].output);
}

/* Into `update`, while the chosen experts are being read. */
static bool run_shared(struct pass *pass, const struct layer *layer, const struct work *work)
{
    const struct expert_weights *w = &layer->experts;
    bool own_norms = pass->description->expert_norms;
    if (own_norms)
        pass_normalize_input(pass, layer->norms[FEED_FORWARD]);
    if (!mlp_run(pass, &w->shared))
        return false;
    if (w->shared_weight.rows)
        pass->device->gate(pass->device, pass->update, work->shared_weights, pass->update,
                           ACTIVATION_SIGMOID);
    if (own_norms) {
        pass_normalize(pass, pass->update, pass->update, w->shared_post_norm);
        pass_normalize_input(pass, w->norm);
    }
    return true;
}

static bool blend(struct pass *pass, const struct expert_weights *w, const struct work *work)
{
    const struct description *d = pass->description;
    struct rows sum = d->shared_width ? pass->normed.rows : pass->update;
    struct operand narrow = {work->narrowed.rows, work->narrowed.workspace, 0};
    pass->device->blend(pass->device, d->narrow_width ? narrow.rows : sum, work->outputs, work->places,
                        work->weights, d->active_experts);
    if (d->narrow_width && !project(pass, &narrow, &(struct projection){&w->widening, sum}, 1))
        return false;
    if (d->expert_norms)
        pass_normalize(pass, sum, sum, w->post_norm);
    if (d->shared_width)
        pass->device->add(pass->device, pass->update, sum, 1);
    return true;
}

static bool run(struct pass *pass, const struct layer *layer)
{
    struct store *store = pass->model->store;
    struct work work = take_scratch(pass);
    if (!route(pass, layer, &work))
        return false;
    look_ahead(pass, layer, &work);
    if (pass->description->shared_width && !run_shared(pass, layer, &work))
        return false;
    if (pass->description->narrow_width &&
        !project(pass, &pass->normed, &(struct projection){&layer->experts.narrowing, work.narrowed.rows}, 1))
        return false;
    for (;;) {
        struct delivery experts[DELIVERY_LIMIT];
        uint32_t count;
        if (!store_collect(store, experts, &count, pass->error))
            return false;
        if (!count)
            break;
        bool transposed = pass->description->transposed_experts && !layer->experts.interleaved;
        (transposed ? run_transposed : run_experts)(pass, &layer->experts, &work, experts, count);
        store_return(store);
    }
    return blend(pass, &layer->experts, &work);
}

const struct block experts_block = {experts_bind, measure, run, anticipate};
