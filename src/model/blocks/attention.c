/* Grouped-query attention, over all the past or a window of it. */
#include "model/blocks/attention.h"

#include "model/blocks/kv_stream.h"

/* Binds the first `count` of queries, keys and values. */
static void bind_inputs(struct binder *binder, struct attention_weights *w, enum reach reach, unsigned count)
{
    const struct description *d = binder->description;
    uint32_t size = head_size_of(d, reach), queries = d->heads * size * (d->attention_gate ? 2 : 1);
    uint32_t keys = kv_heads_of(d, reach) * size;
    bool fused = bind_optional(binder, TENSOR_QUERY_KEY_VALUE, 0);
    struct matrix *matrices[] = {&w->query, &w->key, &w->value};
    for (uint32_t i = 0, first = 0; i < count; first += matrices[i++]->rows) {
        enum tensor_role role = fused ? TENSOR_QUERY_KEY_VALUE : TENSOR_QUERY + i;
        uint32_t rows = i ? keys : queries;
        *matrices[i] = fused ? bind_rows(binder, role, queries + 2 * keys, first, rows, d->width)
                             : bind_matrix(binder, role, rows, d->width << d->twin_inputs);
        if (d->qkv_biases)
            bind_require_bias(binder, role);
    }
}

static void bind(struct binder *binder, struct layer *layer)
{
    const struct description *d = binder->description;
    struct attention_weights *w = &layer->attention;
    uint32_t size = head_size_of(d, layer->is.reach);
    bool has_values = !d->keys_are_values || layer->is.reach == REACH_WINDOW;
    bind_inputs(binder, w, layer->is.reach, layer->is.borrows ? 1 : has_values ? 3 : 2);
    if (d->gate_matrix)
        w->gate = bind_matrix(binder, TENSOR_ATTENTION_GATE, d->heads * size, d->width);
    w->output = bind_matrix(binder, TENSOR_ATTENTION_OUTPUT, d->width, d->heads * size);
    if (d->output_bias)
        bind_require_bias(binder, TENSOR_ATTENTION_OUTPUT);
    bool whole = d->qk_norm_place == NORM_ROWS;
    if (d->qk_norms)
        w->query_norm = bind_norm(binder, TENSOR_QUERY_NORM, whole ? w->query.rows : size);
    if (d->qk_norms && !layer->is.borrows)
        w->key_norm = bind_norm(binder, TENSOR_KEY_NORM, whole ? w->key.rows : size);
    /* Gemma 4 was first published with weights for the keys and values that these layers borrow. */
    if (layer->is.borrows) {
        bind_take_role(binder, TENSOR_KEY);
        bind_take_role(binder, TENSOR_VALUE);
        bind_take_role(binder, TENSOR_KEY_NORM);
    }
    if (d->query_gain) {
        w->query_norm = bind_constant(binder, d->query_gain, size);
        w->key_norm = bind_constant(binder, 1, size);
    }
    if (d->sinks)
        w->sinks = bind_vector(binder, TENSOR_SINKS, d->heads);
}

struct work {
    struct rows queries, keys, values, gates;
    struct operand mixed;
    struct attention_scratch shared;
};

struct attention_scratch attention_scratch(struct pass *pass, enum reach reach)
{
    struct attention_scratch scratch;
    scratch.carry = pass_rows(pass, pass->blueprint->kv_budget ? pass->count * pass->description->heads : 0,
                              kv_carry_width(blueprint_kv(pass->blueprint, reach, 0)));
    scratch.spans = pass_host(pass, pass->count, sizeof *scratch.spans);
    return scratch;
}

static struct work take_scratch(struct pass *pass, const struct layer *layer)
{
    const struct attention_weights *w = &layer->attention;
    struct work work;
    work.queries = pass_rows(pass, pass->count, w->query.rows);
    work.keys = pass_rows(pass, pass->count, w->key.rows);
    work.values = pass_rows(pass, pass->count, w->key.rows);
    work.mixed = pass_operand(pass, pass->count, w->output.columns);
    work.gates = pass_rows(pass, pass->count, w->gate.rows);
    work.shared = attention_scratch(pass, layer->is.reach);
    return work;
}

static void measure(struct pass *pass, const struct layer *layer)
{
    take_scratch(pass, layer);
}

/* `heads` are those of `rows`. */
static void position_heads(struct pass *pass, const struct layer *layer, struct rows rows, struct rows heads,
                           struct vector norm)
{
    enum qk_norm_place place = pass->description->qk_norm_place;
    struct rows normed = place == NORM_ROWS ? rows : heads;
    if (norm.length && place != NORM_TURNED_HEADS)
        pass_normalize(pass, normed, normed, norm);
    if (pass->turns[layer->is.reach].width)
        pass->device->rotate(pass->device, heads, pass->turns[layer->is.reach], pass->description->pairing);
    if (norm.length && place == NORM_TURNED_HEADS)
        pass_normalize(pass, normed, normed, norm);
}

static struct span span_of(const struct run *run, const struct layer *layer)
{
    enum reach reach = layer->is.reach;
    const struct sequence *sequence = run->sequence;
    return (struct span){
        .pages = sequence->pages[reach].items,
        .row = run->row,
        .count = run->count,
        .position = sequence->nodes.items[run->node].position,
        .slot = sequence->length + (uint32_t)run->node,
        .fork = sequence->length,
        .detour = run->detour,
        .floor = sequence->floor,
        .horizon = layer->is.sees_ahead ? sequence->horizon : 0,
    };
}

/* The spans of each sequence come together, so that they share the reading of its pages. */
static void list_spans(const struct pass *pass, const struct layer *layer, struct span *spans)
{
    for (uint32_t first = 0; first < pass->run_count; first++) {
        if (!recall_leads(pass, first))
            continue;
        for (uint32_t i = first; i < pass->run_count; i++)
            if (pass->runs[i].sequence == pass->runs[first].sequence)
                *spans++ = span_of(&pass->runs[i], layer);
    }
}

struct attention attention_plan(struct pass *pass, const struct layer *layer,
                                struct attention_scratch scratch, struct rows queries, struct rows output)
{
    const struct description *d = pass->description;
    const struct attention_weights *w = &layer->attention;
    list_spans(pass, layer, scratch.spans);
    return (struct attention){
        .kv = blueprint_kv(pass->blueprint, layer->is.reach, w->page_offset),
        .heads = d->heads,
        .window = layer->is.reach == REACH_WINDOW ? d->window : 0,
        .scale = d->attention_scale,
        .sinks = w->sinks.length ? model_vector(pass->model, w->sinks) : NULL,
        .spans = scratch.spans,
        .span_count = pass->run_count,
        .queries = queries,
        .output = output,
        .carry = scratch.carry,
    };
}

static void remember(struct pass *pass, const struct layer *layer, const struct attention *attention,
                     const struct work *work)
{
    const struct attention_weights *w = &layer->attention;
    struct rows keys = rows_split(work->keys, attention->kv.head_size);
    struct rows values = rows_split(work->values, attention->kv.head_size);
    if (pass->description->value_norms)
        pass_normalize(pass, values, w->value.rows ? values : keys, (struct vector){0});
    position_heads(pass, layer, work->keys, keys, w->key_norm);
    pass->device->remember(pass->device, attention, work->keys, work->values);
}

bool attention_remember(struct pass *pass, const struct layer *layer)
{
    const struct attention_weights *w = &layer->attention;
    struct work work = take_scratch(pass, layer);
    struct projection inputs[] = {{&w->key, work.keys}, {&w->value, work.values}};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;
    struct attention attention = attention_plan(pass, layer, work.shared, (struct rows){0}, (struct rows){0});
    remember(pass, layer, &attention, &work);
    return true;
}

static bool run(struct pass *pass, const struct layer *layer)
{
    const struct description *d = pass->description;
    const struct attention_weights *w = &layer->attention;
    struct device *device = pass->device;
    struct work work = take_scratch(pass, layer);
    /* A matrix that the layer lacks has no rows. */
    struct projection inputs[] = {
        {&w->query, work.queries}, {&w->key, work.keys}, {&w->value, work.values}, {&w->gate, work.gates}};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;

    uint32_t size = head_size_of(d, layer->is.reach);
    struct rows heads = rows_split(work.queries, w->query.rows / d->heads);
    struct attention attention = attention_plan(pass, layer, work.shared, rows_columns(heads, 0, size),
                                                rows_split(work.mixed.rows, size));
    position_heads(pass, layer, work.queries, attention.queries, w->query_norm);
    if (!layer->is.borrows)
        remember(pass, layer, &attention, &work);
    if (!recall(pass, layer, &attention, work.shared.spans))
        return false;
    device->attend(device, &attention);
    if (d->attention_gate)
        device->gate(device, attention.output, rows_columns(heads, size, size), attention.output,
                     ACTIVATION_SIGMOID);
    if (d->gate_matrix)
        device->gate(device, work.mixed.rows, work.gates, work.mixed.rows, ACTIVATION_SIGMOID);
    return project(pass, &work.mixed, &(struct projection){&w->output, pass->update}, 1);
}

const struct block attention_block = {.bind = bind, .measure = measure, .run = run};
