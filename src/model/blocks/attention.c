/* Grouped-query attention, over all the past or a window of it. */
#include "model/blocks/recall.h"

static uint32_t query_width(const struct description *d)
{
    return d->heads * d->head_size * (d->attention_gate ? 2 : 1);
}

static void bind(struct binder *binder, struct layer *layer)
{
    const struct description *d = binder->description;
    struct attention_weights *w = &layer->attention;
    w->query = bind_matrix(binder, TENSOR_QUERY, query_width(d), d->width);
    w->key = bind_matrix(binder, TENSOR_KEY, d->kv_heads * d->head_size, d->width);
    w->value = bind_matrix(binder, TENSOR_VALUE, d->kv_heads * d->head_size, d->width);
    w->output = bind_matrix(binder, TENSOR_ATTENTION_OUTPUT, d->width, d->heads * d->head_size);
    for (enum tensor_role role = TENSOR_QUERY; d->qkv_biases && role <= TENSOR_VALUE; role++)
        bind_require_bias(binder, role);
    if (d->qk_norms) {
        w->query_norm = bind_norm(binder, TENSOR_QUERY_NORM, d->head_size);
        w->key_norm = bind_norm(binder, TENSOR_KEY_NORM, d->head_size);
    }
}

struct work {
    struct rows queries, keys, values, carry;
    struct operand mixed;
    struct span *spans;
};

static struct work take_scratch(struct pass *pass)
{
    const struct description *d = pass->description;
    struct work work;
    work.queries = pass_rows(pass, pass->count, query_width(d));
    work.keys = pass_rows(pass, pass->count, d->kv_heads * d->head_size);
    work.values = pass_rows(pass, pass->count, d->kv_heads * d->head_size);
    work.mixed = pass_operand(pass, pass->count, d->heads * d->head_size);
    work.carry = pass_rows(pass, pass->blueprint->kv_budget ? pass->count * d->heads : 0,
                           kv_carry_width(blueprint_kv(pass->blueprint, 0)));
    work.spans = pass_host(pass, pass->count, sizeof *work.spans);
    return work;
}

static void measure(struct pass *pass)
{
    take_scratch(pass);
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

static bool run(struct pass *pass, const struct layer *layer)
{
    const struct description *d = pass->description;
    const struct attention_weights *w = &layer->attention;
    struct device *device = pass->device;
    struct work work = take_scratch(pass);
    struct projection inputs[] = {{&w->query, work.queries}, {&w->key, work.keys}, {&w->value, work.values}};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;

    struct rows heads = rows_split(work.queries, query_width(d) / d->heads);
    list_spans(pass, layer->is.reach, work.spans);
    struct attention attention = {
        .kv = blueprint_kv(pass->blueprint, w->page_offset),
        .heads = d->heads,
        .window = layer->is.reach == REACH_WINDOW ? d->window : 0,
        .scale = d->attention_scale,
        .spans = work.spans,
        .span_count = pass->run_count,
        .queries = rows_columns(heads, 0, d->head_size),
        .output = rows_split(work.mixed.rows, d->head_size),
        .carry = work.carry,
    };
    position_heads(pass, layer, attention.queries, w->query_norm);
    position_heads(pass, layer, rows_split(work.keys, d->head_size), w->key_norm);
    device->remember(device, &attention, work.keys, work.values);
    if (!recall(pass, layer, &attention, work.spans))
        return false;
    device->attend(device, &attention);
    if (d->attention_gate)
        device->gate(device, attention.output, rows_columns(heads, d->head_size, d->head_size),
                     attention.output, ACTIVATION_SIGMOID);
    return project(pass, &work.mixed, &(struct projection){&w->output, pass->update}, 1);
}

const struct block attention_block = {.bind = bind, .measure = measure, .run = run};
