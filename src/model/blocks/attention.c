/* Grouped-query attention, over all the past or a window of it. */
#include "model/blocks/attention.h"

#include "model/blocks/kv_stream.h"

/* Binds the first `count` of queries, keys and values. */
static void bind_inputs(struct binder *binder, struct layer *layer, unsigned count)
{
    const struct attention_config *cfg = &layer->config->attention;
    struct attention_weights *w = &layer->attention;
    uint32_t queries = cfg->heads * cfg->head_dim * (cfg->fused_gate ? 2 : 1),
             keys = cfg->kv_heads * cfg->head_dim;
    uint32_t hidden_size = binder->config->hidden_size, first = 0;
    bool fused = bind_optional(binder, TENSOR_QUERY_KEY_VALUE, 0);
    struct matrix *matrices[] = {&w->query, &w->key, &w->value};
    for (unsigned i = 0; i < count; i++) {
        enum tensor_role role = fused ? TENSOR_QUERY_KEY_VALUE : TENSOR_QUERY + i;
        uint32_t rows = i == 0 ? queries : keys;
        if (fused)
            *matrices[i] = bind_rows(binder, role, queries + 2 * keys, first, rows, hidden_size);
        else
            *matrices[i] = bind_matrix(binder, role, rows, hidden_size * (cfg->double_width_input ? 2 : 1));
        if (cfg->qkv_biases)
            bind_require_bias(binder, role);
        first += rows;
    }
}

static void bind(struct binder *binder, struct layer *layer)
{
    const struct attention_config *cfg = &layer->config->attention;
    struct attention_weights *w = &layer->attention;
    uint32_t size = cfg->head_dim, hidden_size = binder->config->hidden_size;
    unsigned own_inputs = cfg->keys_are_values ? 2 : 3;
    bind_inputs(binder, layer, cfg->shares_kv ? 1 : own_inputs);
    if (cfg->gate_matrix)
        w->gate = bind_matrix(binder, TENSOR_ATTENTION_GATE, cfg->heads * size, hidden_size);
    w->output = bind_matrix(binder, TENSOR_ATTENTION_OUTPUT, hidden_size, cfg->heads * size);
    if (cfg->output_bias)
        bind_require_bias(binder, TENSOR_ATTENTION_OUTPUT);
    bool whole = cfg->qk_norm_place == QK_NORM_ALL_HEADS;
    if (cfg->qk_norms)
        w->query_norm = bind_norm(binder, TENSOR_QUERY_NORM, whole ? w->query.rows : size);
    if (cfg->qk_norms && !layer->config->attention.shares_kv)
        w->key_norm = bind_norm(binder, TENSOR_KEY_NORM, whole ? w->key.rows : size);
    /* Gemma 4 was first published with weights for the keys and values that these layers borrow. */
    if (layer->config->attention.shares_kv) {
        bind_take_role(binder, TENSOR_KEY);
        bind_take_role(binder, TENSOR_VALUE);
        bind_take_role(binder, TENSOR_KEY_NORM);
    }
    if (cfg->query_gain) {
        w->query_norm = bind_constant(binder, cfg->query_gain, size);
        w->key_norm = bind_constant(binder, 1, size);
    }
    if (cfg->sinks)
        w->sinks = bind_vector(binder, TENSOR_SINKS, cfg->heads);
}

struct work {
    struct rows queries, keys, values, gates;
    struct operand mixed;
    struct attention_scratch shared;
};

struct attention_scratch attention_scratch(struct pass *pass, const struct layer *layer)
{
    struct attention_scratch scratch;
    scratch.softmax_state =
        pass_rows(pass, pass->layout->kv.budget ? pass->count * layer->config->attention.heads : 0,
                  softmax_state_width(layer->attention.kv));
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
    work.shared = attention_scratch(pass, layer);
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
    enum qk_norm_place place = layer->config->attention.qk_norm_place;
    struct rows normed = place == QK_NORM_ALL_HEADS ? rows : heads;
    if (norm.length && place != QK_NORM_AFTER_ROPE)
        pass_rms_norm(pass, normed, normed, norm);
    if (pass->rope_cos_sin[layer->attention.rope].width)
        pass->device->rope(pass->device, heads, pass->rope_cos_sin[layer->attention.rope],
                           layer->config->attention.rope_style);
    if (norm.length && place == QK_NORM_AFTER_ROPE)
        pass_rms_norm(pass, normed, normed, norm);
}

static struct attn_span span_of(const struct run *run, const struct layer *layer)
{

    const struct sequence *sequence = run->sequence;
    return (struct attn_span){
        .pages = sequence->tables[layer->attention.group].buffers.items,
        .row = run->row,
        .count = run->count,
        .position = sequence->tentative.items[run->node].position,
        .slot = sequence->length + (uint32_t)run->node,
        .fork = sequence->length,
        .tree_slots = run->tree_slots,
        .floor = sequence->floor,
        .horizon = layer->config->attention.non_causal ? sequence->horizon : 0,
    };
}

/* The spans of each sequence come together, so that they share the reading of its pages. */
static void list_spans(const struct pass *pass, const struct layer *layer, struct attn_span *spans)
{
    for (uint32_t first = 0; first < pass->run_count; first++) {
        if (!run_is_first(pass, first))
            continue;
        for (uint32_t i = first; i < pass->run_count; i++)
            if (pass->runs[i].sequence == pass->runs[first].sequence)
                *spans++ = span_of(&pass->runs[i], layer);
    }
}

struct attention attention_plan(struct pass *pass, const struct layer *layer,
                                struct attention_scratch scratch, struct rows queries, struct rows output)
{
    const struct attention_config *cfg = &layer->config->attention;
    const struct attention_weights *w = &layer->attention;
    list_spans(pass, layer, scratch.spans);
    return (struct attention){
        .kv = w->kv,
        .heads = cfg->heads,
        .window = cfg->window,
        .scale = cfg->scale,
        .sinks = w->sinks.length ? model_vector(pass->model, w->sinks) : NULL,
        .spans = scratch.spans,
        .span_count = pass->run_count,
        .queries = queries,
        .output = output,
        .softmax_state = scratch.softmax_state,
    };
}

static void remember(struct pass *pass, const struct layer *layer, const struct attention *attention,
                     const struct work *work)
{
    const struct attention_weights *w = &layer->attention;
    struct rows keys = rows_split(work->keys, attention->kv.head_dim);
    struct rows values = rows_split(work->values, attention->kv.head_dim);
    if (layer->config->attention.value_norms)
        pass_rms_norm(pass, values, w->value.rows ? values : keys, (struct vector){0});
    position_heads(pass, layer, work->keys, keys, w->key_norm);
    pass->device->kv_store(pass->device, attention, work->keys, work->values);
}

bool attention_store_kv(struct pass *pass, const struct layer *layer)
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
    const struct attention_config *cfg = &layer->config->attention;
    const struct attention_weights *w = &layer->attention;
    struct device *device = pass->device;
    struct work work = take_scratch(pass, layer);
    /* A matrix that the layer lacks has no rows. */
    struct projection inputs[] = {
        {&w->query, work.queries}, {&w->key, work.keys}, {&w->value, work.values}, {&w->gate, work.gates}};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;

    uint32_t size = cfg->head_dim;
    struct rows heads = rows_split(work.queries, w->query.rows / cfg->heads);
    struct attention attention = attention_plan(pass, layer, work.shared, rows_columns(heads, 0, size),
                                                rows_split(work.mixed.rows, size));
    position_heads(pass, layer, work.queries, attention.queries, w->query_norm);
    if (!layer->config->attention.shares_kv)
        remember(pass, layer, &attention, &work);
    if (!kv_stream_attend(pass, layer, &attention, work.shared.spans))
        return false;
    device->attend(device, &attention);
    if (cfg->fused_gate)
        device->glu(device, attention.output, rows_columns(heads, size, size), attention.output,
                    ACTIVATION_SIGMOID);
    if (cfg->gate_matrix)
        device->glu(device, work.mixed.rows, work.gates, work.mixed.rows, ACTIVATION_SIGMOID);
    return project(pass, &work.mixed, &(struct projection){&w->output, pass->update}, 1);
}

void attention_count_columns(const struct layer *layer, struct model_work *work)
{
    const struct attention_weights *w = &layer->attention;
    work->query_columns[w->group] += layer->config->attention.heads * w->kv.head_dim;
    work->key_columns[w->group] += w->kv.heads * w->kv.head_dim;
}

static void count_work(const struct layer *layer, struct model_work *work)
{
    const struct attention_weights *w = &layer->attention;
    COUNT_WEIGHTS(work->dense, &w->query, &w->key, &w->value, &w->gate, &w->output);
    attention_count_columns(layer, work);
}

const struct block attention_block = {.bind = bind, .measure = measure, .run = run, .count_work = count_work};
