/* Grouped-query attention (GQA), over the whole context or a sliding window.
 *
 *     q = rope(norm(x @ Wq^T))                   [rows, heads, head_dim]
 *     k = rope(norm(x @ Wk^T))                   [rows, kv_heads, head_dim], stored in the KV cache
 *     v = x @ Wv^T                               [rows, kv_heads, head_dim], stored in the KV cache
 *     mixed = softmax(scale * q @ K^T) @ V       [rows, heads, head_dim], with K and V read from the cache
 *     update = (sigmoid(gate) * mixed) @ Wo^T    [rows, hidden_size]
 *
 * The norms, the gate and an indexer are optional. struct attention_config lists the other variations. */
#include "model/blocks/attention/attention.h"

#include <math.h>

/* Binding */

static uint32_t value_dim(const struct attention_config *cfg)
{
    return cfg->v_head_dim ? cfg->v_head_dim : cfg->head_dim;
}

static void bind_qkv(struct binder *binder, const struct attention_config *cfg, struct attention_weights *w)
{
    const uint32_t rows[] = {cfg->heads * cfg->head_dim * (cfg->fused_gate ? 2 : 1),
                             cfg->kv_heads * cfg->head_dim, cfg->kv_heads * value_dim(cfg)};
    uint32_t columns = binder->config->hidden_size * (cfg->double_width_input ? 2 : 1);
    struct matrix *matrices[] = {&w->query, &w->key, &w->value};
    unsigned count = cfg->keys_are_values ? 2 : 3;
    if (cfg->shares_kv)
        count = 1;
    bool fused = bind_optional(binder, TENSOR_QUERY_KEY_VALUE, 0);
    for (uint32_t i = 0, first = 0; i < count; i++) {
        *matrices[i] = bind_own_or_fused(binder, TENSOR_QUERY + i, TENSOR_QUERY_KEY_VALUE,
                                         rows[0] + rows[1] + rows[2], first, rows[i], columns);
        if (cfg->qkv_biases)
            bind_require_bias(binder, fused ? TENSOR_QUERY_KEY_VALUE : TENSOR_QUERY + i);
        first += rows[i];
    }
}

static void bind(struct binder *binder, struct layer *layer)
{
    const struct attention_config *cfg = &layer->config->attention;
    struct attention_weights *w = &layer->attention;
    uint32_t head_dim = cfg->head_dim, hidden_size = binder->config->hidden_size;
    attention_bind(binder, layer);
    bind_qkv(binder, cfg, w);
    if (cfg->gate_matrix)
        w->gate = bind_matrix(binder, TENSOR_ATTENTION_GATE, cfg->heads * head_dim, hidden_size);
    indexer_bind(binder, layer);
    w->output = bind_matrix(binder, TENSOR_ATTENTION_OUTPUT, hidden_size, cfg->heads * value_dim(cfg));
    if (cfg->output_bias)
        bind_require_bias(binder, TENSOR_ATTENTION_OUTPUT);

    bool all_heads = cfg->qk_norm_kind == QK_NORM_ALL_HEADS;
    if (cfg->qk_norms)
        w->query_norm = bind_norm(binder, TENSOR_QUERY_NORM, all_heads ? w->query.rows : head_dim);
    if (cfg->qk_norms && !cfg->shares_kv)
        w->key_norm = bind_norm(binder, TENSOR_KEY_NORM, all_heads ? w->key.rows : head_dim);
    if (cfg->query_gain) {
        w->query_norm = bind_constant(binder, cfg->query_gain, head_dim);
        w->key_norm = bind_constant(binder, 1, head_dim);
    }
    if (cfg->sinks)
        w->sinks = bind_vector(binder, TENSOR_SINKS, cfg->heads);
    /* Gemma 4 was first published with unused key and value weights in the layers that share a KV cache. */
    if (cfg->shares_kv) {
        bind_take_role(binder, TENSOR_KEY);
        bind_take_role(binder, TENSOR_VALUE);
        bind_take_role(binder, TENSOR_KEY_NORM);
    }
}

/* The block */

struct attention_scratch {
    struct rows queries;       /* [rows, heads, head_dim], or with fused gates [rows, heads, 2, head_dim] */
    struct rows keys, values;  /* [rows, kv_heads, head_dim] */
    struct rows gates;         /* [rows, heads, head_dim], from a gate matrix */
    struct rows narrow_values; /* [rows, kv_heads, v_head_dim], where that is less; otherwise `values` */
    struct matmul_input mixed; /* [rows, heads, v_head_dim] */
    struct attention attention;
};

/* The KV cache has one width for both sides, so narrower values are padded. */
static bool pads_values(const struct layer *layer)
{
    return value_dim(&layer->config->attention) < layer->config->attention.head_dim;
}

static struct attention_scratch take_scratch(struct pass *pass, const struct layer *layer)
{
    const struct attention_weights *w = &layer->attention;
    struct attention_scratch s;
    s.queries = pass_rows(pass, pass->count, w->query.rows);
    s.keys = pass_rows(pass, pass->count, w->key.rows);
    s.values = pass_rows(pass, pass->count, w->key.rows);
    s.narrow_values = pads_values(layer) ? pass_rows(pass, pass->count, w->value.rows) : s.values;
    s.mixed = pass_input(pass, pass->count, w->output.columns);
    s.gates = pass_rows(pass, pass->count, w->gate.rows);
    s.attention = attention_prepare(pass, layer);
    return s;
}

static void measure(struct pass *pass, const struct layer *layer)
{
    take_scratch(pass, layer);
    indexer_measure(pass, layer);
    attention_measure(pass, layer);
}

/* Applies the QK norm and RoPE to queries or keys. `heads` views `rows` with a row for each head. */
static void norm_and_rope(struct pass *pass, const struct layer *layer, struct rows rows, struct rows heads,
                          struct vector gain)
{
    const struct attention_config *cfg = &layer->config->attention;
    struct rows normed = cfg->qk_norm_kind == QK_NORM_ALL_HEADS ? rows : heads;
    if (gain.length && cfg->qk_norm_kind != QK_NORM_AFTER_ROPE)
        pass_rms_norm(pass, normed, normed, gain);
    attention_rope(pass, heads, layer->attention.rope, cfg->rope_style, false);
    if (gain.length && cfg->qk_norm_kind == QK_NORM_AFTER_ROPE)
        pass_rms_norm(pass, normed, normed, gain);
}

/* Makes the queries sharper far into a text. The factor changes only every few thousand positions. */
static void raise_temperature(struct pass *pass, const struct attention_config *cfg, struct rows queries)
{
    uint32_t period = cfg->temperature.period;
    for (const struct run *run = pass->runs; run < pass->runs + pass->run_count; run++)
        for (uint32_t done = 0, count; done < run->count; done += count) {
            uint32_t position = run_position(run) + done + cfg->temperature.offset,
                     periods = position / period;
            count = MIN(run->count - done, period - position % period);
            pass->device->scale(pass->device, rows_range(queries, run->row + done, count),
                                1 + cfg->temperature.slope * log1pf((float)periods));
        }
}

/* The padding must be finite, since a quantized cache mixes all the columns. */
static void pad_values(struct pass *pass, const struct attention_config *cfg,
                       const struct attention_scratch *s)
{
    struct rows values = rows_split(s->values, cfg->head_dim);
    pass->device->copy_rows(pass->device, values, rows_split(s->keys, cfg->head_dim));
    pass->device->scale(pass->device, values, 0);
    pass->device->copy_rows(pass->device, rows_columns(values, 0, cfg->v_head_dim),
                            rows_split(s->narrow_values, cfg->v_head_dim));
}

static void store_projected(struct pass *pass, const struct layer *layer, const struct attention_scratch *s)
{
    const struct attention_config *cfg = &layer->config->attention;
    struct rows keys = rows_split(s->keys, cfg->head_dim), values = rows_split(s->values, cfg->head_dim);
    if (cfg->value_scale)
        pass->device->scale(pass->device, s->narrow_values, cfg->value_scale);
    if (pads_values(layer))
        pad_values(pass, cfg, s);
    if (cfg->value_norms)
        pass_rms_norm(pass, values, cfg->keys_are_values ? keys : values, (struct vector){0});
    norm_and_rope(pass, layer, s->keys, keys, layer->attention.key_norm);
    pass->device->kv_store(pass->device, &s->attention, s->keys, s->values);
}

/* Whether the heads need no more than device.prepare_heads does. */
static bool has_plain_heads(const struct layer *layer)
{
    const struct attention_config *cfg = &layer->config->attention;
    bool plain_norms = !layer->attention.query_norm.length ||
                       (cfg->qk_norm_kind != QK_NORM_ALL_HEADS && cfg->qk_norm_kind != QK_NORM_AFTER_ROPE);
    return plain_norms && !cfg->temperature.slope && !cfg->shares_kv && !cfg->value_scale &&
           !cfg->value_norms && !pads_values(layer);
}

static void prepare_heads(struct pass *pass, const struct layer *layer, const struct attention_scratch *s)
{
    const struct attention_config *cfg = &layer->config->attention;
    const struct attention_weights *w = &layer->attention;
    if (pass->device->prepare_heads && has_plain_heads(layer)) {
        struct new_heads heads = {s->keys,
                                  s->values,
                                  model_vector(pass->model, w->query_norm),
                                  model_vector(pass->model, w->key_norm),
                                  pass->config->rms_norm_eps,
                                  pass->rope_cos_sin[w->rope],
                                  cfg->rope_style};
        pass->device->prepare_heads(pass->device, &s->attention, &heads);
        return;
    }
    norm_and_rope(pass, layer, s->queries, s->attention.queries, w->query_norm);
    if (cfg->temperature.slope)
        raise_temperature(pass, cfg, s->queries);
    if (!cfg->shares_kv)
        store_projected(pass, layer, s);
}

static bool store_kv(struct pass *pass, const struct layer *layer)
{
    struct attention_scratch s = take_scratch(pass, layer);
    struct projection inputs[] = {{&layer->attention.key, s.keys},
                                  {&layer->attention.value, s.narrow_values}};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;
    store_projected(pass, layer, &s);
    return true;
}

static bool run(struct pass *pass, const struct layer *layer)
{
    const struct attention_config *cfg = &layer->config->attention;
    const struct attention_weights *w = &layer->attention;
    struct device *device = pass->device;
    struct attention_scratch s = take_scratch(pass, layer);
    struct projection inputs[] = {
        {&w->query, s.queries}, {&w->key, s.keys}, {&w->value, s.narrow_values}, {&w->gate, s.gates}};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;

    struct rows heads = rows_split(s.queries, w->query.rows / cfg->heads);
    struct rows mixed = rows_split(s.mixed.rows, value_dim(cfg));
    s.attention.queries = rows_columns(heads, 0, cfg->head_dim);
    s.attention.output = pads_values(layer) ? s.attention.queries : mixed;
    prepare_heads(pass, layer, &s);
    if (!indexer_run(pass, layer, NULL, NULL) || !attention_attend(pass, layer, &s.attention))
        return false;

    if (pads_values(layer))
        device->copy_rows(device, mixed, rows_columns(heads, 0, mixed.width));
    if (cfg->fused_gate)
        device->glu(device, mixed, rows_columns(heads, cfg->head_dim, cfg->head_dim), mixed,
                    ACTIVATION_SIGMOID);
    if (cfg->gate_matrix)
        device->glu(device, s.mixed.rows, s.gates, s.mixed.rows, ACTIVATION_SIGMOID);
    return project_one(pass, &s.mixed, &w->output, pass->update);
}

const struct block attention_block = {.bind = bind, .measure = measure, .run = run, .store_kv = store_kv};
