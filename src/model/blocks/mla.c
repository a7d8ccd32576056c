/* Multi-head latent attention (MLA), from DeepSeek-V2. Every head's key and value is linear in one short
 * latent, so the KV cache holds only that latent and one RoPE key that all heads share.
 *
 *     c, k_rope = x @ Wkv_a^T                           [rows, kv_lora_rank + rope.dims]
 *     cache <- RMSNorm(c), rope(k_rope)                 one head of head_dim columns
 *     q_nope, q_rope = RMSNorm(x @ Wq_a^T) @ Wq_b^T     [rows, heads, qk_nope_head_dim + rope.dims]
 *     q = q_nope @ Wk_b[head], rope(q_rope)             [rows, heads, head_dim]
 *     mixed = softmax(scale * q @ cache^T) @ cache.c    [rows, heads, kv_lora_rank]
 *     update = (mixed @ Wv_b[head]^T) @ Wo^T            [rows, hidden_size]
 *
 * This is the absorbed form: Wk_b moves to the query's side, and Wv_b comes after attention. Prefill uses it
 * too, so that prefill and decoding give the same bits. */
#include "model/blocks/block.h"

/* The norms of the two latents have a fixed epsilon, whatever rms_norm_eps is. */
#define LATENT_EPSILON 1e-6F

/* The heads whose matmuls go to the device together. */
enum { HEAD_BATCH = 16 };

static uint32_t qk_head_dim(const struct attention_config *cfg)
{
    return cfg->qk_nope_head_dim + cfg->rope.dims;
}

static void bind(struct binder *binder, struct layer *layer)
{
    const struct attention_config *cfg = &layer->config->attention;
    struct attention_weights *w = &layer->attention;
    uint32_t hidden_size = binder->config->hidden_size, heads = cfg->heads, rank = cfg->kv_lora_rank;
    w->key = bind_matrix(binder, TENSOR_MLA_DOWN, cfg->head_dim, hidden_size);
    w->key_norm = bind_norm(binder, TENSOR_MLA_NORM, rank);
    if (cfg->qkv_biases)
        bind_require_bias(binder, TENSOR_MLA_DOWN);
    if (cfg->q_lora_rank) {
        w->query_down = bind_matrix(binder, TENSOR_MLA_QUERY_DOWN, cfg->q_lora_rank, hidden_size);
        w->query_norm = bind_norm(binder, TENSOR_MLA_QUERY_NORM, cfg->q_lora_rank);
        w->query = bind_matrix(binder, TENSOR_MLA_QUERY_UP, heads * qk_head_dim(cfg), cfg->q_lora_rank);
    } else {
        w->query = bind_matrix(binder, TENSOR_QUERY, heads * qk_head_dim(cfg), hidden_size);
    }
    if (bind_optional(binder, TENSOR_MLA_KEYS, 0)) {
        w->absorb = bind_stack(binder, TENSOR_MLA_KEYS, heads, rank, cfg->qk_nope_head_dim);
        w->value = bind_stack(binder, TENSOR_MLA_VALUES, heads, cfg->v_head_dim, rank);
        bind_take(binder, bind_optional(binder, TENSOR_MLA_UP, 0)); /* some files keep both forms */
    } else {
        /* The fused kv_b_proj is needed both before attention and after it, so the store lists it twice. */
        w->absorb = bind_stack(binder, TENSOR_MLA_UP, heads, cfg->qk_nope_head_dim + cfg->v_head_dim, rank);
        w->value = bind_stack(binder, TENSOR_MLA_UP, heads, cfg->qk_nope_head_dim + cfg->v_head_dim, rank);
    }
    double *dense = binder->layout->work.dense, latents = (double)binder->uses * heads * rank;
    dense[w->absorb.type] += latents * cfg->qk_nope_head_dim;
    dense[w->value.type] += latents * cfg->v_head_dim;
    w->output = bind_matrix(binder, TENSOR_ATTENTION_OUTPUT, hidden_size, heads * cfg->v_head_dim);
}

struct mla_scratch {
    struct rows latents;               /* [rows, head_dim] */
    struct matmul_input query_latents; /* [rows, q_lora_rank] */
    struct rows queries;               /* [rows, heads, qk_head_dim] */
    struct rows absorbed;       /* [rows * heads, head_dim]: q, which attention overwrites with `mixed` */
    struct matmul_input values; /* [rows, heads, v_head_dim] */
    buffer *head_workspace;     /* for the inputs of HEAD_BATCH heads */
    struct attention attention;
};

static struct mla_scratch take_scratch(struct pass *pass, const struct layer *layer)
{
    const struct attention_config *cfg = &layer->config->attention;
    struct mla_scratch s;
    s.latents = pass_rows(pass, pass->count, cfg->head_dim);
    s.queries = pass_rows(pass, pass->count, cfg->heads * qk_head_dim(cfg));
    s.absorbed = pass_rows(pass, pass->count * cfg->heads, cfg->head_dim);
    s.query_latents = pass_input(pass, pass->count, cfg->q_lora_rank);
    s.values = pass_input(pass, pass->count, cfg->heads * cfg->v_head_dim);
    s.head_workspace = pass_workspace(pass, pass->count * MIN(cfg->heads, HEAD_BATCH),
                                      MAX(cfg->kv_lora_rank, cfg->qk_nope_head_dim));
    s.attention = attention_prepare(pass, layer);
    s.attention.queries = s.attention.output = s.absorbed;
    return s;
}

static void measure(struct pass *pass, const struct layer *layer)
{
    take_scratch(pass, layer);
}

/* A projection in which each head has a matrix of its own. */
struct head_projection {
    const struct matrix *stack; /* [heads, n, columns] */
    uint32_t heads;
    uint32_t first, rows;      /* the part of each head's n rows that is used */
    bool transposed;           /* those rows stand for the input's columns */
    struct rows input, output; /* [rows * heads, width] */
    buffer *workspace;
};

static struct rows rows_of_head(struct rows all, uint32_t heads, uint32_t head)
{
    return (struct rows){rows_range(all, head, 1).data, all.count / heads, all.width,
                         .stride = all.stride * heads};
}

/* Runs `count` heads from `first` on, at most HEAD_BATCH, whose matrices are all in `slab`. */
static void matmul_heads(struct pass *pass, const struct head_projection *p, struct weights slab,
                         uint32_t first, uint32_t count)
{
    struct matmul_input inputs[HEAD_BATCH];
    struct matmul matmuls[HEAD_BATCH];
    for (uint32_t i = 0; i < count; i++) {
        uint32_t head = first + i, row = head * (p->stack->rows / p->heads) % p->stack->slab_rows;
        struct weights weights = weights_range(slab, row + p->first, p->rows);
        struct rows input = rows_of_head(p->input, p->heads, head),
                    output = rows_of_head(p->output, p->heads, head);
        if (p->transposed) {
            struct transposed_matmul matmul = {weights, input, .outputs = {output}, .ways = 1};
            pass->device->matmul_transposed(pass->device, &matmul);
        } else {
            buffer *workspace = buffer_at(p->workspace, matmul_input_bytes(input.width) * pass->count * i);
            inputs[i] = (struct matmul_input){input, .workspace = workspace};
            matmuls[i] = (struct matmul){weights, &inputs[i], .output = output};
        }
    }
    if (!p->transposed)
        pass->device->matmul(pass->device, matmuls, count);
}

static bool project_heads(struct pass *pass, const struct head_projection *p)
{
    const struct matrix *stack = p->stack;
    uint32_t slab_heads = stack->slab_rows / (stack->rows / p->heads);
    for (uint32_t first = 0, index = 0; first < p->heads; first += slab_heads, index++) {
        struct slab_data data;
        if (!store_take(pass->model->store, stack->first_slab + index, true, &data, pass->error))
            return false;
        struct weights slab = matrix_slab(stack, index * stack->slab_rows, data.ranges);
        uint32_t end = MIN(first + slab_heads, p->heads);
        for (uint32_t head = first; head < end; head += HEAD_BATCH)
            matmul_heads(pass, p, slab, head, MIN(end - head, HEAD_BATCH));
        store_return(pass->model->store);
    }
    return true;
}

static void norm_latent(struct pass *pass, struct rows rows, struct vector gain)
{
    pass->device->rms_norm(pass->device, rows, rows, model_vector(pass->model, gain), LATENT_EPSILON);
}

static bool project_inputs(struct pass *pass, const struct layer *layer, struct mla_scratch *s)
{
    const struct attention_config *cfg = &layer->config->attention;
    const struct attention_weights *w = &layer->attention;
    struct projection inputs[] = {{&w->key, s->latents}, {&w->query, s->queries}};
    if (cfg->q_lora_rank)
        inputs[1] = (struct projection){&w->query_down, s->query_latents.rows};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;
    norm_latent(pass, rows_columns(s->latents, 0, cfg->kv_lora_rank), w->key_norm);
    if (!cfg->q_lora_rank)
        return true;
    norm_latent(pass, s->query_latents.rows, w->query_norm);
    return project_one(pass, &s->query_latents, &w->query, s->queries);
}

/* The last columns of a head, which RoPE rotates. */
static struct rows rope_columns(const struct attention_config *cfg, struct rows rows)
{
    return rows_columns(rows, rows.width - cfg->rope.dims, cfg->rope.dims);
}

static bool run(struct pass *pass, const struct layer *layer)
{
    const struct attention_config *cfg = &layer->config->attention;
    const struct attention_weights *w = &layer->attention;
    struct device *device = pass->device;
    struct mla_scratch s = take_scratch(pass, layer);
    struct rows queries = rows_split(s.queries, qk_head_dim(cfg));
    /* In a fused kv_b_proj, each head has its key rows and then its value rows. */
    uint32_t key_rows = w->value.rows / cfg->heads - cfg->v_head_dim;
    struct head_projection absorb = {.stack = &w->absorb,
                                     .heads = cfg->heads,
                                     .rows = key_rows ? key_rows : cfg->kv_lora_rank,
                                     .transposed = key_rows != 0,
                                     .input = rows_columns(queries, 0, cfg->qk_nope_head_dim),
                                     .output = rows_columns(s.absorbed, 0, cfg->kv_lora_rank),
                                     .workspace = s.head_workspace};
    struct head_projection expand = {.stack = &w->value,
                                     .heads = cfg->heads,
                                     .first = key_rows,
                                     .rows = cfg->v_head_dim,
                                     .input = absorb.output,
                                     .output = rows_split(s.values.rows, cfg->v_head_dim),
                                     .workspace = s.head_workspace};
    if (!project_inputs(pass, layer, &s))
        return false;
    device->copy_rows(device, rope_columns(cfg, s.absorbed), rope_columns(cfg, queries));
    if (!project_heads(pass, &absorb))
        return false;
    device->rope(device, rope_columns(cfg, s.latents), pass->rope_cos_sin[w->rope], cfg->rope_style);
    device->rope(device, rope_columns(cfg, s.absorbed), pass->rope_cos_sin[w->rope], cfg->rope_style);
    device->kv_store(device, &s.attention, s.latents, s.latents);
    return attention_attend(pass, layer, &s.attention) && project_heads(pass, &expand) &&
           project_one(pass, &s.values, &w->output, pass->update);
}

const struct block mla_block = {.bind = bind, .measure = measure, .run = run};
