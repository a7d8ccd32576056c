/* Grouped-query attention (GQA), over the whole context or a sliding window.
 *
 *     q = rope(norm(x @ Wq^T))                   [rows, heads, head_dim]
 *     k = rope(norm(x @ Wk^T))                   [rows, kv_heads, head_dim], stored in the KV cache
 *     v = x @ Wv^T                               [rows, kv_heads, head_dim], stored in the KV cache
 *     mixed = softmax(scale * q @ K^T) @ V       [rows, heads, head_dim], with K and V read from the cache
 *     update = (sigmoid(gate) * mixed) @ Wo^T    [rows, hidden_size]
 *
 * The norms and the gate are optional. struct attention_config lists the other variations. */
#include "model/blocks/block.h"

/* Binding */

static void bind_qkv(struct binder *binder, const struct attention_config *cfg, struct attention_weights *w)
{
    uint32_t query_rows = cfg->heads * cfg->head_dim * (cfg->fused_gate ? 2 : 1);
    uint32_t kv_rows = cfg->kv_heads * cfg->head_dim, hidden_size = binder->config->hidden_size;
    struct matrix *matrices[] = {&w->query, &w->key, &w->value};
    unsigned count = cfg->keys_are_values ? 2 : 3;
    if (cfg->shares_kv)
        count = 1;
    bool fused = bind_optional(binder, TENSOR_QUERY_KEY_VALUE, 0);
    for (uint32_t i = 0, first = 0; i < count; i++) {
        enum tensor_role role = fused ? TENSOR_QUERY_KEY_VALUE : TENSOR_QUERY + i;
        uint32_t rows = i == 0 ? query_rows : kv_rows;
        if (fused)
            *matrices[i] = bind_rows(binder, role, query_rows + 2 * kv_rows, first, rows, hidden_size);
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
    uint32_t head_dim = cfg->head_dim, hidden_size = binder->config->hidden_size;
    bind_qkv(binder, cfg, w);
    if (cfg->gate_matrix)
        w->gate = bind_matrix(binder, TENSOR_ATTENTION_GATE, cfg->heads * head_dim, hidden_size);
    w->output = bind_matrix(binder, TENSOR_ATTENTION_OUTPUT, hidden_size, cfg->heads * head_dim);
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

/* Describing a pass to the device */

static struct attn_span run_to_span(const struct run *run, const struct layer *layer)
{
    const struct sequence *sequence = run->sequence;
    return (struct attn_span){
        .pages = sequence->tables[layer->attention.group].buffers.items,
        .row = run->row,
        .count = run->count,
        .position = run_position(run),
        .slot = sequence->length + (uint32_t)run->first,
        .fork = sequence->length,
        .tree_slots = run->tree_slots,
        .floor = sequence->floor,
        .horizon = layer->config->attention.non_causal ? sequence->horizon : 0,
    };
}

struct attention attention_prepare(struct pass *pass, const struct layer *layer)
{
    const struct attention_config *cfg = &layer->config->attention;
    const struct attention_weights *w = &layer->attention;
    uint32_t states = pass->layout->kv.budget ? pass->count * cfg->heads : 0; /* only spilling needs them */
    struct attn_span *spans = pass_host(pass, pass->count, sizeof *spans);
    for (uint32_t i = 0; i < pass->run_count; i++)
        spans[i] = run_to_span(&pass->runs[i], layer);
    return (struct attention){
        .kv = w->kv,
        .heads = cfg->heads,
        .window = cfg->window,
        .scale = cfg->scale,
        .sinks = pass->model ? model_vector(pass->model, w->sinks) : NULL,
        .spans = spans,
        .span_count = pass->run_count,
        .softmax_state = pass_rows(pass, states, softmax_state_width(w->kv)),
    };
}

/* Attention over spilled pages. A pass needs them layer by layer, within a layer sequence by sequence, and
 * oldest first. They are requested in that order, as far ahead as the spill file's ring allows. So each is
 * read once a pass, and the next layer's pages arrive while this layer computes. */

/* The number of runs of the sequence whose first run this is. */
static uint32_t runs_of_sequence(const struct pass *pass, uint32_t first)
{
    uint32_t end = first + 1;
    while (end < pass->run_count && pass->runs[end].sequence == pass->runs[first].sequence)
        end++;
    return end - first;
}

/* Requests the remaining pages of the cursor's run and layer. Returns false if the ring fills up first. */
static bool request_run_pages(const struct pass *pass, struct kv_stream_cursor *cursor)
{
    const struct layer *layer = &pass->layout->layers[cursor->layer];
    if (!layer_attends(layer->config))
        return true;
    const struct attention_weights *w = &layer->attention;
    const struct page_table *table = &pass->runs[cursor->run].sequence->tables[w->group];
    for (; table->first_page + cursor->page < table->first_resident; cursor->page++) {
        uint64_t page_offset = table->entries.items[table->first_page + cursor->page].spill_offset;
        if (!spill_request(pass->model->kv.spill, page_offset + w->kv.offset, layer_page_bytes(w->kv)))
            return false;
    }
    return true;
}

static void read_ahead(struct pass *pass)
{
    struct kv_stream_cursor *cursor = &pass->kv_stream;
    while (cursor->layer < pass->config->layer_count && request_run_pages(pass, cursor)) {
        cursor->page = 0;
        cursor->run = (cursor->run + runs_of_sequence(pass, cursor->run)) % pass->run_count;
        if (cursor->run == 0)
            cursor->layer++;
    }
    spill_poll(pass->model->kv.spill);
}

/* Folds one sequence's spilled pages into the softmax state. `attention` has only that sequence's spans. */
static bool attend_spilled(struct pass *pass, struct attention attention, const struct page_table *table)
{
    struct attn_span *spans = (struct attn_span *)attention.spans; /* they are in the pass's scratch */
    for (size_t page = table->first_page; page < table->first_resident;) {
        const buffer *layer_pages[SPILL_SLOT_LIMIT];
        struct kv_chunk chunk = {layer_pages, .position = (uint32_t)page * PAGE_TOKENS,
                                 .count = (uint32_t)MIN(table->first_resident - page, SPILL_SLOT_LIMIT)};
        if (!spill_take(pass->model->kv.spill, layer_pages, &chunk.count, pass->error))
            return false;
        attention.chunk = &chunk;
        pass->device->attend(pass->device, &attention);
        page += chunk.count;
        for (uint32_t i = 0; i < attention.span_count; i++)
            spans[i].streamed = (uint32_t)page * PAGE_TOKENS;
        read_ahead(pass);
    }
    return true;
}

bool attention_attend(struct pass *pass, const struct layer *layer, const struct attention *attention)
{
    struct spill *spill = pass->model->kv.spill;
    if (spill && !pass->kv_stream.started) {
        spill_reset(spill); /* a pass that failed may have left reads in flight */
        pass->kv_stream.started = true;
        read_ahead(pass);
    }
    struct attention part = *attention;
    for (uint32_t run = 0; spill && run < pass->run_count; run += part.span_count) {
        part.spans = attention->spans + run;
        part.span_count = runs_of_sequence(pass, run);
        if (!attend_spilled(pass, part, &pass->runs[run].sequence->tables[layer->attention.group]))
            return false;
    }
    pass->device->attend(pass->device, attention);
    return true;
}

/* The block */

struct attention_scratch {
    struct rows queries;       /* [rows, heads, head_dim], or with fused gates [rows, heads, 2, head_dim] */
    struct rows keys, values;  /* [rows, kv_heads, head_dim] */
    struct rows gates;         /* [rows, heads, head_dim], from a gate matrix */
    struct matmul_input mixed; /* [rows, heads, head_dim] */
    struct attention attention;
};

static struct attention_scratch take_scratch(struct pass *pass, const struct layer *layer)
{
    const struct attention_weights *w = &layer->attention;
    struct attention_scratch s;
    s.queries = pass_rows(pass, pass->count, w->query.rows);
    s.keys = pass_rows(pass, pass->count, w->key.rows);
    s.values = pass_rows(pass, pass->count, w->key.rows);
    s.mixed = pass_input(pass, pass->count, w->output.columns);
    s.gates = pass_rows(pass, pass->count, w->gate.rows);
    s.attention = attention_prepare(pass, layer);
    return s;
}

static void measure(struct pass *pass, const struct layer *layer)
{
    take_scratch(pass, layer);
}

/* Applies the QK norm and RoPE to queries or keys. `heads` views `rows` with a row for each head. */
static void norm_and_rope(struct pass *pass, const struct layer *layer, struct rows rows, struct rows heads,
                          struct vector gain)
{
    const struct attention_config *cfg = &layer->config->attention;
    struct rows normed = cfg->qk_norm_kind == QK_NORM_ALL_HEADS ? rows : heads;
    if (gain.length && cfg->qk_norm_kind != QK_NORM_AFTER_ROPE)
        pass_rms_norm(pass, normed, normed, gain);
    if (cfg->rope.dims)
        pass->device->rope(pass->device, heads, pass->rope_cos_sin[layer->attention.rope], cfg->rope_style);
    if (gain.length && cfg->qk_norm_kind == QK_NORM_AFTER_ROPE)
        pass_rms_norm(pass, normed, normed, gain);
}

static void store_kv(struct pass *pass, const struct layer *layer, const struct attention_scratch *s)
{
    const struct attention_config *cfg = &layer->config->attention;
    struct rows keys = rows_split(s->keys, cfg->head_dim), values = rows_split(s->values, cfg->head_dim);
    if (cfg->value_norms)
        pass_rms_norm(pass, values, cfg->keys_are_values ? keys : values, (struct vector){0});
    norm_and_rope(pass, layer, s->keys, keys, layer->attention.key_norm);
    pass->device->kv_store(pass->device, &s->attention, s->keys, s->values);
}

bool attention_store_kv(struct pass *pass, const struct layer *layer)
{
    struct attention_scratch s = take_scratch(pass, layer);
    struct projection inputs[] = {{&layer->attention.key, s.keys}, {&layer->attention.value, s.values}};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;
    store_kv(pass, layer, &s);
    return true;
}

static bool run(struct pass *pass, const struct layer *layer)
{
    const struct attention_config *cfg = &layer->config->attention;
    const struct attention_weights *w = &layer->attention;
    struct device *device = pass->device;
    struct attention_scratch s = take_scratch(pass, layer);
    struct projection inputs[] = {
        {&w->query, s.queries}, {&w->key, s.keys}, {&w->value, s.values}, {&w->gate, s.gates}};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;

    struct rows heads = rows_split(s.queries, w->query.rows / cfg->heads);
    struct rows mixed = rows_split(s.mixed.rows, cfg->head_dim);
    s.attention.queries = rows_columns(heads, 0, cfg->head_dim);
    s.attention.output = mixed;
    norm_and_rope(pass, layer, s.queries, s.attention.queries, w->query_norm);
    if (!cfg->shares_kv)
        store_kv(pass, layer, &s);
    if (!attention_attend(pass, layer, &s.attention))
        return false;

    if (cfg->fused_gate)
        device->glu(device, mixed, rows_columns(heads, cfg->head_dim, cfg->head_dim), mixed,
                    ACTIVATION_SIGMOID);
    if (cfg->gate_matrix)
        device->glu(device, s.mixed.rows, s.gates, s.mixed.rows, ACTIVATION_SIGMOID);
    return project_one(pass, &s.mixed, &w->output, pass->update);
}

const struct block attention_block = {.bind = bind, .measure = measure, .run = run};
