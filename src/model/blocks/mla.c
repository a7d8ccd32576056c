/* Latent attention. All heads' keys and values are linear in one short latent, and that is all a page keeps.
 * Each query absorbs its head's key matrix and attends to the latents themselves, and the head's value matrix
 * comes last. Prompts take the same form, for the same bits. */
#include "model/blocks/attention.h"
#include "model/blocks/kv_stream.h"

/* These two norms do not follow the model's setting. */
#define LATENT_EPSILON 1e-6F

static uint32_t query_size(const struct attention_config *cfg)
{
    return cfg->qk_nope_head_dim + cfg->rope.dims;
}

/* A fused matrix is needed before attention and after it, so the store lists it twice. */
static void bind_heads(struct binder *binder, struct layer *layer)
{
    struct attention_weights *w = &layer->attention;
    const struct attention_config *cfg = &layer->config->attention;
    if (bind_optional(binder, TENSOR_MLA_KEYS, 0)) {
        w->absorb = bind_stack(binder, TENSOR_MLA_KEYS, cfg->heads, cfg->kv_lora_rank, cfg->qk_nope_head_dim);
        w->value = bind_stack(binder, TENSOR_MLA_VALUES, cfg->heads, cfg->v_head_dim, cfg->kv_lora_rank);
        bind_take(binder, bind_optional(binder, TENSOR_MLA_UP, 0)); /* some files keep both forms */
    } else {
        w->absorb = bind_stack(binder, TENSOR_MLA_UP, cfg->heads, cfg->qk_nope_head_dim + cfg->v_head_dim,
                               cfg->kv_lora_rank);
        w->value = bind_stack(binder, TENSOR_MLA_UP, cfg->heads, cfg->qk_nope_head_dim + cfg->v_head_dim,
                              cfg->kv_lora_rank);
    }
}

static void bind(struct binder *binder, struct layer *layer)
{
    const struct attention_config *cfg = &layer->config->attention;
    struct attention_weights *w = &layer->attention;
    w->key = bind_matrix(binder, TENSOR_MLA_DOWN, cfg->head_dim, binder->config->hidden_size);
    w->key_norm = bind_norm(binder, TENSOR_MLA_NORM, cfg->kv_lora_rank);
    if (cfg->qkv_biases)
        bind_require_bias(binder, TENSOR_MLA_DOWN);
    if (cfg->q_lora_rank) {
        w->query_down =
            bind_matrix(binder, TENSOR_MLA_QUERY_DOWN, cfg->q_lora_rank, binder->config->hidden_size);
        w->query_norm = bind_norm(binder, TENSOR_MLA_QUERY_NORM, cfg->q_lora_rank);
        w->query = bind_matrix(binder, TENSOR_MLA_QUERY_UP, cfg->heads * query_size(cfg), cfg->q_lora_rank);
    } else {
        w->query =
            bind_matrix(binder, TENSOR_QUERY, cfg->heads * query_size(cfg), binder->config->hidden_size);
    }
    bind_heads(binder, layer);
    w->output = bind_matrix(binder, TENSOR_ATTENTION_OUTPUT, binder->config->hidden_size,
                            cfg->heads * cfg->v_head_dim);
}

struct work {
    struct rows latents, queries;
    struct rows absorbed; /* a row for each head, which attention replaces with its mix of latents */
    struct operand low_queries, mixed;
    buffer *head_workspace;
    struct attention_scratch shared;
};

static struct work take_scratch(struct pass *pass, const struct layer *layer)
{
    const struct attention_config *cfg = &layer->config->attention;
    struct work work;
    work.latents = pass_rows(pass, pass->count, cfg->head_dim);
    work.queries = pass_rows(pass, pass->count, cfg->heads * query_size(cfg));
    work.absorbed = pass_rows(pass, pass->count * cfg->heads, cfg->head_dim);
    work.low_queries = pass_operand(pass, pass->count, cfg->q_lora_rank);
    work.mixed = pass_operand(pass, pass->count, cfg->heads * cfg->v_head_dim);
    work.head_workspace = pass_workspace(pass, pass->count * MIN(cfg->heads, HEAD_BATCH),
                                         MAX(cfg->kv_lora_rank, cfg->qk_nope_head_dim));
    work.shared = attention_scratch(pass, layer);
    return work;
}

static void measure(struct pass *pass, const struct layer *layer)
{

    take_scratch(pass, layer);
}

static void normalize(struct pass *pass, struct rows rows, struct vector gain)
{
    pass->device->rms_norm(pass->device, rows, rows, model_vector(pass->model, gain), LATENT_EPSILON);
}

/* The columns after the latent's. */
static struct rows turned_part(const struct attention_config *cfg, struct rows rows)
{
    return rows_columns(rows, rows.width - cfg->rope.dims, cfg->rope.dims);
}

static bool project_inputs(struct pass *pass, const struct layer *layer, struct work *work)
{
    const struct attention_weights *w = &layer->attention;
    struct projection query = {&w->query, work->queries}, low = {&w->query_down, work->low_queries.rows};
    struct projection inputs[] = {{&w->key, work->latents}, w->query_down.rows ? low : query};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;
    normalize(pass, rows_columns(work->latents, 0, layer->config->attention.kv_lora_rank), w->key_norm);
    if (!w->query_down.rows)
        return true;
    normalize(pass, low.output, w->query_norm);
    return project(pass, &work->low_queries, &query, 1);
}

static bool absorb(struct pass *pass, const struct layer *layer, const struct work *work)
{
    const struct attention_weights *w = &layer->attention;
    const struct attention_config *cfg = &layer->config->attention;
    struct rows heads = rows_split(work->queries, query_size(cfg));
    struct operand unturned = {rows_columns(heads, 0, cfg->qk_nope_head_dim), work->head_workspace, 0};
    bool fused = w->value.rows > cfg->heads * cfg->v_head_dim;
    pass->device->copy_rows(pass->device, turned_part(cfg, work->absorbed), turned_part(cfg, heads));
    return project_heads(
        pass, unturned, (struct projection){&w->absorb, rows_columns(work->absorbed, 0, cfg->kv_lora_rank)},
        cfg->heads, (struct head_rows){0, fused ? cfg->qk_nope_head_dim : cfg->kv_lora_rank, fused});
}

static bool expand(struct pass *pass, const struct layer *layer, const struct work *work)
{
    const struct attention_weights *w = &layer->attention;
    const struct attention_config *cfg = &layer->config->attention;
    struct operand latents = {rows_columns(work->absorbed, 0, cfg->kv_lora_rank), work->head_workspace, 0};
    return project_heads(
        pass, latents, (struct projection){&w->value, rows_split(work->mixed.rows, cfg->v_head_dim)},
        cfg->heads, (struct head_rows){w->value.rows / cfg->heads - cfg->v_head_dim, cfg->v_head_dim, false});
}

static bool run(struct pass *pass, const struct layer *layer)
{
    const struct attention_config *cfg = &layer->config->attention;
    const struct attention_weights *w = &layer->attention;
    struct device *device = pass->device;
    struct work work = take_scratch(pass, layer);
    if (!project_inputs(pass, layer, &work) || !absorb(pass, layer, &work))
        return false;
    device->rope(device, turned_part(cfg, work.latents), pass->rope_cos_sin[w->rope], cfg->rope_style);
    device->rope(device, turned_part(cfg, work.absorbed), pass->rope_cos_sin[w->rope], cfg->rope_style);

    struct attention attention = attention_plan(pass, layer, work.shared, work.absorbed, work.absorbed);
    device->kv_store(device, &attention, work.latents, work.latents);
    if (!kv_stream_attend(pass, layer, &attention, work.shared.spans))
        return false;
    device->attend(device, &attention);
    return expand(pass, layer, &work) &&
           project(pass, &work.mixed, &(struct projection){&w->output, pass->update}, 1);
}

static void count_work(const struct layer *layer, struct model_work *work)
{
    const struct attention_config *cfg = &layer->config->attention;
    const struct attention_weights *w = &layer->attention;
    COUNT_WEIGHTS(work->dense, &w->query_down, &w->query, &w->key, &w->output);
    /* These two may be one fused matrix, of which each uses its part. */
    work->dense[w->absorb.type] += (double)cfg->heads * cfg->qk_nope_head_dim * cfg->kv_lora_rank;
    work->dense[w->value.type] += (double)cfg->heads * cfg->v_head_dim * cfg->kv_lora_rank;
    attention_count_columns(layer, work);
}

const struct block mla_block = {.bind = bind, .measure = measure, .run = run, .count_work = count_work};
