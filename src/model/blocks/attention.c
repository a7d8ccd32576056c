/* Grouped-query attention, over all the past or a window of it. */
#include "model/blocks/recall.h"

static void bind(struct binder *binder, struct layer *layer)
{
    const struct description *d = binder->description;
    struct attention_weights *w = &layer->attention;
    uint32_t size = head_size_of(d, layer->is.reach), kv_width = kv_heads_of(d, layer->is.reach) * size;
    enum tensor_role last = TENSOR_VALUE;
    if (d->keys_are_values && layer->is.reach == REACH_ALL)
        last = TENSOR_KEY;
    if (layer->is.borrows)
        last = TENSOR_QUERY;

    w->query = bind_matrix(binder, TENSOR_QUERY, d->heads * size * (d->attention_gate ? 2 : 1), d->width);
    if (last >= TENSOR_KEY)
        w->key = bind_matrix(binder, TENSOR_KEY, kv_width, d->width);
    if (last >= TENSOR_VALUE)
        w->value = bind_matrix(binder, TENSOR_VALUE, kv_width, d->width);
    w->output = bind_matrix(binder, TENSOR_ATTENTION_OUTPUT, d->width, d->heads * size);
    for (enum tensor_role role = TENSOR_QUERY; d->qkv_biases && role <= last; role++)
        bind_require_bias(binder, role);
    if (d->output_bias)
        bind_require_bias(binder, TENSOR_ATTENTION_OUTPUT);
    if (d->qk_norms)
        w->query_norm = bind_norm(binder, TENSOR_QUERY_NORM, size);
    if (d->qk_norms && last >= TENSOR_KEY)
        w->key_norm = bind_norm(binder, TENSOR_KEY_NORM, size);
    if (d->sinks)
        w->sinks = bind_vector(binder, TENSOR_SINKS, d->heads);
}

struct work {
    struct rows queries, keys, values, carry;
    struct operand mixed;
    struct span *spans;
};

static struct work take_scratch(struct pass *pass, const struct layer *layer)
{
    const struct attention_weights *w = &layer->attention;
    struct work work;
    work.queries = pass_rows(pass, pass->count, w->query.rows);
    work.keys = pass_rows(pass, pass->count, w->key.rows);
    work.values = pass_rows(pass, pass->count, w->key.rows);
    work.mixed = pass_operand(pass, pass->count, w->output.columns);
    work.carry = pass_rows(pass, pass->blueprint->kv_budget ? pass->count * pass->description->heads : 0,
                           kv_carry_width(blueprint_kv(pass->blueprint, layer->is.reach, 0)));
    work.spans = pass_host(pass, pass->count, sizeof *work.spans);
    return work;
}

static void measure(struct pass *pass, const struct layer *layer)
{
    take_scratch(pass, layer);
}

static void position_heads(struct pass *pass, const struct layer *layer, struct rows heads,
                           struct vector norm)
{
    if (norm.length)
        pass_normalize(pass, heads, heads, norm);
    pass->device->rotate(pass->device, heads, pass->turns[layer->is.reach], pass->description->pairing);
}

static struct span span_of(const struct run *run, enum reach reach)
{
    const struct sequence *sequence = run->sequence;
    return (struct span){
        .pages = sequence->pages[reach].items,
        .row = run->row,
        .count = run->count,
        .position = sequence->nodes.items[run->node].position,
        .slot = sequence->length + (uint32_t)run->node,
        .fork = sequence->length,
        .detour = run->detour,
    };
}

/* The spans of each sequence come together, so that they share the reading of its pages. */
static void list_spans(const struct pass *pass, enum reach reach, struct span *spans)
{
    for (uint32_t first = 0; first < pass->run_count; first++) {
        if (!recall_leads(pass, first))
            continue;
        for (uint32_t i = first; i < pass->run_count; i++)
            if (pass->runs[i].sequence == pass->runs[first].sequence)
                *spans++ = span_of(&pass->runs[i], reach);
    }
}

static void remember(struct pass *pass, const struct layer *layer, const struct attention *attention,
                     const struct work *work)
{
    const struct attention_weights *w = &layer->attention;
    struct rows keys = rows_split(work->keys, attention->kv.head_size);
    struct rows values = rows_split(work->values, attention->kv.head_size);
    if (pass->description->value_norms)
        pass_normalize(pass, values, w->value.rows ? values : keys, (struct vector){0});
    position_heads(pass, layer, keys, w->key_norm);
    pass->device->remember(pass->device, attention, work->keys, work->values);
}

static bool run(struct pass *pass, const struct layer *layer)
{
    const struct description *d = pass->description;
    const struct attention_weights *w = &layer->attention;
    struct device *device = pass->device;
    struct work work = take_scratch(pass, layer);
    /* A matrix that the layer lacks has no rows. */
    struct projection inputs[] = {{&w->query, work.queries}, {&w->key, work.keys}, {&w->value, work.values}};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;

    uint32_t size = head_size_of(d, layer->is.reach);
    struct rows heads = rows_split(work.queries, w->query.rows / d->heads);
    list_spans(pass, layer->is.reach, work.spans);
    struct attention attention = {
        .kv = blueprint_kv(pass->blueprint, layer->is.reach, w->page_offset),
        .heads = d->heads,
        .window = layer->is.reach == REACH_WINDOW ? d->window : 0,
        .scale = d->attention_scale,
        .sinks = w->sinks.length ? model_vector(pass->model, w->sinks) : NULL,
        .spans = work.spans,
        .span_count = pass->run_count,
        .queries = rows_columns(heads, 0, size),
        .output = rows_split(work.mixed.rows, size),
        .carry = work.carry,
    };
    position_heads(pass, layer, attention.queries, w->query_norm);
    if (!layer->is.borrows)
        remember(pass, layer, &attention, &work);
    if (!recall(pass, layer, &attention, work.spans))
        return false;
    device->attend(device, &attention);
    if (d->attention_gate)
        device->gate(device, attention.output, rows_columns(heads, size, size), attention.output,
                     ACTIVATION_SIGMOID);
    return project(pass, &work.mixed, &(struct projection){&w->output, pass->update}, 1);
}

const struct block attention_block = {.bind = bind, .measure = measure, .run = run};
