/* Latent attention. All heads' keys and values are linear in one short latent, and that is all a page keeps.
 * Each query absorbs its head's key matrix and attends to the latents themselves, and the head's value matrix
 * comes last. Prompts take the same form, for the same bits. */
#include "model/blocks/attention.h"
#include "model/blocks/kv_stream.h"

/* These two norms do not follow the model's setting. */
#define LATENT_EPSILON 1e-6F

static uint32_t query_size(const struct description *d)
{
    return d->unturned_size + d->ropes[REACH_ALL].columns;
}

/* A fused matrix is needed before attention and after it, so the store lists it twice. */
static void bind_heads(struct binder *binder, struct attention_weights *w)
{
    const struct description *d = binder->description;
    if (bind_optional(binder, TENSOR_LATENT_KEYS, 0)) {
        w->absorb = bind_stack(binder, TENSOR_LATENT_KEYS, d->heads, d->latent_width, d->unturned_size);
        w->value = bind_stack(binder, TENSOR_LATENT_VALUES, d->heads, d->value_size, d->latent_width);
        bind_take(binder, bind_optional(binder, TENSOR_LATENT_UP, 0)); /* some files keep both forms */
    } else {
        w->absorb =
            bind_stack(binder, TENSOR_LATENT_UP, d->heads, d->unturned_size + d->value_size, d->latent_width);
        w->value =
            bind_stack(binder, TENSOR_LATENT_UP, d->heads, d->unturned_size + d->value_size, d->latent_width);
    }
}

static void bind(struct binder *binder, struct layer *layer)
{
    const struct description *d = binder->description;
    struct attention_weights *w = &layer->attention;
    w->key = bind_matrix(binder, TENSOR_LATENT_DOWN, d->head_size, d->width);
    w->key_norm = bind_norm(binder, TENSOR_LATENT_NORM, d->latent_width);
    if (d->qkv_biases)
        bind_require_bias(binder, TENSOR_LATENT_DOWN);
    if (d->query_rank) {
        w->query_down = bind_matrix(binder, TENSOR_LATENT_QUERY_DOWN, d->query_rank, d->width);
        w->query_norm = bind_norm(binder, TENSOR_LATENT_QUERY_NORM, d->query_rank);
        w->query = bind_matrix(binder, TENSOR_LATENT_QUERY_UP, d->heads * query_size(d), d->query_rank);
    } else {
        w->query = bind_matrix(binder, TENSOR_QUERY, d->heads * query_size(d), d->width);
    }
    bind_heads(binder, w);
    w->output = bind_matrix(binder, TENSOR_ATTENTION_OUTPUT, d->width, d->heads * d->value_size);
}

struct work {
    struct rows latents, queries;
    struct rows absorbed; /* a row for each head, which attention replaces with its mix of latents */
    struct operand low_queries, mixed;
    buffer *head_workspace;
    struct attention_scratch shared;
};

static struct work take_scratch(struct pass *pass)
{
    const struct description *d = pass->description;
    struct work work;
    work.latents = pass_rows(pass, pass->count, d->head_size);
    work.queries = pass_rows(pass, pass->count, d->heads * query_size(d));
    work.absorbed = pass_rows(pass, pass->count * d->heads, d->head_size);
    work.low_queries = pass_operand(pass, pass->count, d->query_rank);
    work.mixed = pass_operand(pass, pass->count, d->heads * d->value_size);
    work.head_workspace =
        pass_workspace(pass, pass->count * MIN(d->heads, HEAD_BATCH), MAX(d->latent_width, d->unturned_size));
    work.shared = attention_scratch(pass, REACH_ALL);
    return work;
}

static void measure(struct pass *pass, const struct layer *layer)
{
    (void)layer;
    take_scratch(pass);
}

static void normalize(struct pass *pass, struct rows rows, struct vector gain)
{
    pass->device->normalize(pass->device, rows, rows, model_vector(pass->model, gain), LATENT_EPSILON);
}

/* The columns after the latent's. */
static struct rows turned_part(const struct description *d, struct rows rows)
{
    return rows_columns(rows, rows.width - d->ropes[REACH_ALL].columns, d->ropes[REACH_ALL].columns);
}

static bool project_inputs(struct pass *pass, const struct attention_weights *w, struct work *work)
{
    struct projection query = {&w->query, work->queries}, low = {&w->query_down, work->low_queries.rows};
    struct projection inputs[] = {{&w->key, work->latents}, w->query_down.rows ? low : query};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;
    normalize(pass, rows_columns(work->latents, 0, pass->description->latent_width), w->key_norm);
    if (!w->query_down.rows)
        return true;
    normalize(pass, low.output, w->query_norm);
    return project(pass, &work->low_queries, &query, 1);
}

static bool absorb(struct pass *pass, const struct attention_weights *w, const struct work *work)
{
    const struct description *d = pass->description;
    struct rows heads = rows_split(work->queries, query_size(d));
    struct operand unturned = {rows_columns(heads, 0, d->unturned_size), work->head_workspace, 0};
    bool fused = w->value.rows > d->heads * d->value_size;
    pass->device->copy_rows(pass->device, turned_part(d, work->absorbed), turned_part(d, heads));
    return project_heads(pass, unturned,
                         (struct projection){&w->absorb, rows_columns(work->absorbed, 0, d->latent_width)},
                         (struct share){0, fused ? d->unturned_size : d->latent_width, fused});
}

static bool expand(struct pass *pass, const struct attention_weights *w, const struct work *work)
{
    const struct description *d = pass->description;
    struct operand latents = {rows_columns(work->absorbed, 0, d->latent_width), work->head_workspace, 0};
    return project_heads(pass, latents,
                         (struct projection){&w->value, rows_split(work->mixed.rows, d->value_size)},
                         (struct share){w->value.rows / d->heads - d->value_size, d->value_size, false});
}

static bool run(struct pass *pass, const struct layer *layer)
{
    const struct description *d = pass->description;
    const struct attention_weights *w = &layer->attention;
    struct device *device = pass->device;
    struct work work = take_scratch(pass);
    if (!project_inputs(pass, w, &work) || !absorb(pass, w, &work))
        return false;
    device->rotate(device, turned_part(d, work.latents), pass->turns[REACH_ALL], d->pairing);
    device->rotate(device, turned_part(d, work.absorbed), pass->turns[REACH_ALL], d->pairing);

    struct attention attention = attention_plan(pass, layer, work.shared, work.absorbed, work.absorbed);
    device->remember(device, &attention, work.latents, work.latents);
    if (!recall(pass, layer, &attention, work.shared.spans))
        return false;
    device->attend(device, &attention);
    return expand(pass, w, &work) &&
           project(pass, &work.mixed, &(struct projection){&w->output, pass->update}, 1);
}

const struct block latent_block = {.bind = bind, .measure = measure, .run = run};
