#include "model/blocks/per_layer_embed.h"

#include <math.h>

void per_layer_embed_bind(struct binder *binder)
{
    const struct model_config *cfg = binder->config;
    struct model_layout *layout = binder->layout;
    uint32_t width = cfg->layer_count * cfg->per_layer_embed_size;
    layout->per_layer_embedding = bind_table(binder, TENSOR_PER_LAYER_EMBEDDING, width);
    layout->per_layer_projection = bind_matrix(binder, TENSOR_PER_LAYER_PROJECTION, width, cfg->hidden_size);
    layout->per_layer_norm = bind_norm(binder, TENSOR_PER_LAYER_NORM, cfg->per_layer_embed_size);
}

static void bind(struct binder *binder, struct layer *layer)
{
    const struct model_config *cfg = binder->config;
    layer->per_layer.gate =
        bind_matrix(binder, TENSOR_PER_LAYER_GATE, cfg->per_layer_embed_size, cfg->hidden_size);
    layer->per_layer.output =
        bind_matrix(binder, TENSOR_PER_LAYER_OUTPUT, cfg->hidden_size, cfg->per_layer_embed_size);
    layer->per_layer_step =
        (struct sublayer){&per_layer_embed_block, &unnormed_residual,
                          .post_norm = bind_norm(binder, TENSOR_PER_LAYER_POST_NORM, cfg->hidden_size)};
}

static void measure(struct pass *pass, const struct layer *layer)
{
    (void)layer;
    pass_operand(pass, pass->count, pass->per_layer_inputs.width);
}

static bool project_hidden(struct pass *pass, const struct matrix *matrix, struct rows output)
{
    struct operand hidden = {pass->hidden, pass->normed.workspace, 0};
    return project(pass, &hidden, &(struct projection){matrix, output}, 1);
}

bool per_layer_embed(struct pass *pass, const struct row *rows)
{
    const struct model_config *cfg = pass->config;
    const struct model_layout *layout = pass->layout;
    struct device *device = pass->device;
    uint64_t used = pass->device_scratch.used;
    struct rows stored = pass_rows(pass, pass->count, pass->per_layer_inputs.width),
                each = rows_split(pass->per_layer_inputs, cfg->per_layer_embed_size);
    if (!embedding_lookup(pass, layout->per_layer_embedding, rows, stored) ||
        !project_hidden(pass, &layout->per_layer_projection, pass->per_layer_inputs))
        return false;
    device->scale(device, pass->per_layer_inputs, 1 / sqrtf((float)cfg->hidden_size));
    pass_rms_norm(pass, each, each, layout->per_layer_norm);
    device->add(device, pass->per_layer_inputs, stored, sqrtf((float)cfg->per_layer_embed_size));
    device->scale(device, pass->per_layer_inputs, (float)M_SQRT1_2);
    pass->device_scratch.used = used;
    return true;
}

static bool run(struct pass *pass, const struct layer *layer)
{
    uint32_t width = pass->config->per_layer_embed_size, index = (uint32_t)(layer - pass->layout->layers);
    struct operand inner = pass_operand(pass, pass->count, width);
    if (!project_hidden(pass, &layer->per_layer.gate, inner.rows))
        return false;
    pass->device->glu(pass->device, inner.rows, inner.rows,
                      rows_columns(pass->per_layer_inputs, index * width, width),
                      layer->config->mlp.activation);
    return project(pass, &inner, &(struct projection){&layer->per_layer.output, pass->update}, 1);
}

static void count_work(const struct layer *layer, struct model_work *work)
{
    COUNT_WEIGHTS(work->dense, &layer->per_layer.gate, &layer->per_layer.output);
}

const struct block per_layer_embed_block = {
    .bind = bind, .measure = measure, .run = run, .count_work = count_work};
