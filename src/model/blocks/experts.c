/* A mixture of experts. Each runs once for all the rows that chose it, as soon as the store has it. The
 * outputs are added at the end in each row's own order, so the order of arrival cannot show in the result. */
#include "model/blocks/experts_bind.h"
#include "model/blocks/mlp.h"

#include <math.h>
#include <string.h>

/* A use is one row's choice of one expert. Uses have places, sorted by expert, in the device's buffers. */
struct work {
    struct rows scores, gates, outputs;
    struct operand inner, early_input;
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
    work.gates = pass_rows(pass, uses, d->expert_width);
    work.outputs = pass_rows(pass, uses, d->width);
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

/* Best first; the lower number wins a tie. */
static void choose_best(const float *scores, uint32_t count, uint32_t *best, uint32_t wanted)
{
    for (uint32_t candidate = 0; candidate < count; candidate++) {
        uint32_t rank = MIN(candidate, wanted);
        for (; rank && scores[candidate] > scores[best[rank - 1]]; rank--)
            if (rank < wanted)
                best[rank] = best[rank - 1];
        if (rank < wanted)
            best[rank] = candidate;
    }
}

static void read_scores(struct pass *pass, const struct expert_weights *w, const struct work *work)
{
    uint32_t biased = w->choice_bias.length;
    if (biased)
        pass->device->read(pass->device, work->choice_bias, model_vector(pass->model, w->choice_bias),
                           biased * sizeof(float));
    pass_read(pass, work->host_scores, work->scores);
    for (size_t i = 0; i < (size_t)pass->count * biased; i++) {
        work->host_scores[i] = 1 / (1 + expf(-work->host_scores[i]));
        work->ranks[i] = work->host_scores[i] + work->choice_bias[i % biased];
    }
}

static void weigh_sigmoids(const struct description *d, const float *sigmoids, const uint32_t *choices,
                           float *weights)
{
    float total = 1e-20F;
    for (uint32_t i = 0; i < d->active_experts; i++)
        total += sigmoids[choices[i]];
    for (uint32_t i = 0; i < d->active_experts; i++)
        weights[i] = sigmoids[choices[i]] / (d->renormalize_experts ? total : 1) * d->sigmoid_weight;
}

static void weigh_softmax(const struct description *d, const float *scores, const uint32_t *choices,
                          float *weights)
{
    float peak = scores[choices[0]], total = 0;
    for (uint32_t i = 0; i < (d->renormalize_experts ? d->active_experts : d->experts); i++)
        total += expf(scores[d->renormalize_experts ? choices[i] : i] - peak);
    for (uint32_t i = 0; i < d->active_experts; i++)
        weights[i] = expf(scores[choices[i]] - peak) / total;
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
    if (!project(pass, &pass->normed, &(struct projection){&layer->experts.router, work->scores}, 1))
        return false;
    if (d->expert_norms)
        pass->device->scale(pass->device, work->scores, 1 / sqrtf((float)d->width));
    read_scores(pass, &layer->experts, work);
    for (size_t row = 0; row < pass->count; row++) {
        uint32_t *choices = work->choices + row * d->active_experts;
        choose_best(work->ranks + row * d->experts, d->experts, choices, d->active_experts);
        (d->sigmoid_weight ? weigh_sigmoids : weigh_softmax)(d, work->host_scores + row * d->experts, choices,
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
        choose_best(work->ranks + row * d->experts, d->experts, work->choices + row * each, each);
    store_hint(pass->model->store, layer->experts.group, work->choices, pass->count * each, certainty);
}

/* Before the layer's own mixer, nearly all are right. The last choices are the doubtful ones. */
static void anticipate(struct pass *pass, const struct layer *layer)
{
    enum certainty wanted = store_hints_wanted(pass->model->store);
    uint32_t active = pass->description->active_experts;
    if (wanted == HINTS_NONE)
        return;
    struct work work = take_scratch(pass);
    guess(pass, layer, &work, pass->normed, HINTS_SURE, active - active / (wanted == HINTS_SURE ? 4 : 8));
}

/* A whole layer early, only the first choices are worth a read, and only a single row has time to spare. */
static void look_ahead(struct pass *pass, const struct layer *layer, const struct work *work)
{
    const struct layer *next = layer + 1;
    if (pass->count == 1 && next < pass->blueprint->layers + pass->description->layer_count &&
        next->is.blocks[FEED_FORWARD] == BLOCK_EXPERTS &&
        store_hints_wanted(pass->model->store) == HINTS_LIKELY)
        guess(pass, next, work, work->early_input, HINTS_LIKELY, pass->description->active_experts / 2);
}

static void activate(struct pass *pass, const struct expert_weights *w, uint64_t expert, struct rows gates,
                     struct rows inner)
{
    pass_add_bias(pass, gates, w->biases[EXPERT_GATE], expert * gates.width);
    pass_add_bias(pass, inner, w->biases[EXPERT_UP], expert * inner.width);
    pass->device->gate(pass->device, inner, gates, inner, pass->description->activation);
}

static void finish_expert(struct pass *pass, const struct expert_weights *w, uint64_t expert,
                          struct rows outputs)
{
    pass_add_bias(pass, outputs, w->biases[EXPERT_DOWN], expert * outputs.width);
    if (w->scales.length)
        pass->device->scale_by(pass->device, outputs,
                               buffer_at(model_vector(pass->model, w->scales), expert * sizeof(float)));
}

static void run_transposed(struct pass *pass, const struct expert_weights *w, const struct work *work,
                           const struct delivery *experts, uint32_t count)
{
    const struct description *d = pass->description;
    for (const struct delivery *expert = experts; expert < experts + count; expert++) {
        uint32_t first = work->first_place[expert->choice],
                 uses = work->first_place[expert->choice + 1] - first;
        struct rows gates = rows_range(work->gates, first, uses),
                    inner = rows_range(work->inner.rows, first, uses);
        struct transposed_product inward = {
            {w->types[EXPERT_GATE], expert->data[EXPERT_GATE], d->width, 2 * d->expert_width},
            pass->normed.rows,
            work->rows_by_place + first,
            {gates, inner},
            2};
        struct transposed_product outward = {
            {w->types[EXPERT_DOWN], expert->data[EXPERT_DOWN], d->expert_width, d->width},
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

static void run_experts(struct pass *pass, const struct expert_weights *w, const struct work *work,
                        const struct delivery *experts, uint32_t count)
{
    const struct description *d = pass->description;
    struct product inward[2 * DELIVERY_LIMIT], outward[DELIVERY_LIMIT];
    struct operand inner[DELIVERY_LIMIT];
    if (!count)
        return;
    for (size_t i = 0; i < count; i++) {
        const buffer *const *data = experts[i].data;
        uint32_t first = work->first_place[experts[i].choice];
        uint32_t uses = work->first_place[experts[i].choice + 1] - first;
        inner[i] =
            (struct operand){rows_range(work->inner.rows, first, uses),
                             buffer_at(work->inner.workspace, first * operand_bytes(d->expert_width)), 0};
        for (size_t part = EXPERT_GATE; part <= EXPERT_UP; part++)
            inward[2 * i + part] =
                (struct product){{w->types[part], data[part], d->expert_width, d->width},
                                 &pass->normed,
                                 work->rows_by_place + first,
                                 part == EXPERT_UP ? inner[i].rows : rows_range(work->gates, first, uses)};
        outward[i] = (struct product){{w->types[EXPERT_DOWN], data[EXPERT_DOWN], d->width, d->expert_width},
                                      &inner[i],
                                      NULL,
                                      rows_range(work->outputs, first, uses)};
    }
    pass->device->multiply(pass->device, inward, 2 * count);
    for (size_t i = 0; i < count; i++)
        activate(pass, w, experts[i].choice, inward[2 * i].output, inner[i].rows);
    pass->device->multiply(pass->device, outward, count);
    for (size_t i = 0; i < count; i++)
        finish_expert(pass, w, experts[i].choice, outward[i].output);
}

/* Into `update`, while the chosen experts are being read. */
static bool run_shared(struct pass *pass, const struct layer *layer)
{
    const struct expert_weights *w = &layer->experts;
    bool own_norms = pass->description->expert_norms;
    if (own_norms)
        pass_normalize_input(pass, layer->norms[FEED_FORWARD]);
    if (!mlp_run(pass, &w->shared))
        return false;
    if (own_norms) {
        pass_normalize(pass, pass->update, pass->update, w->shared_post_norm);
        pass_normalize_input(pass, w->norm);
    }
    return true;
}

static void blend(struct pass *pass, const struct expert_weights *w, const struct work *work)
{
    const struct description *d = pass->description;
    struct rows sum = d->shared_width ? pass->normed.rows : pass->update;
    pass->device->blend(pass->device, sum, work->outputs, work->places, work->weights, d->active_experts);
    if (d->expert_norms)
        pass_normalize(pass, sum, sum, w->post_norm);
    if (d->shared_width)
        pass->device->add(pass->device, pass->update, sum, 1);
}

static bool run(struct pass *pass, const struct layer *layer)
{
    struct store *store = pass->model->store;
    struct work work = take_scratch(pass);
    if (!route(pass, layer, &work))
        return false;
    look_ahead(pass, layer, &work);
    if (pass->description->shared_width && !run_shared(pass, layer))
        return false;
    for (;;) {
        struct delivery experts[DELIVERY_LIMIT];
        uint32_t count;
        if (!store_collect(store, experts, &count, pass->error))
            return false;
        if (!count)
            break;
        (pass->description->transposed_experts ? run_transposed : run_experts)(pass, &layer->experts, &work,
                                                                               experts, count);
        store_return(store);
    }
    blend(pass, &layer->experts, &work);
    return true;
}

const struct block experts_block = {experts_bind, measure, run, anticipate};
