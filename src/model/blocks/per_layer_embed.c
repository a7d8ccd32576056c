#include "model/blocks/per_layer_embed.h"

#include <math.h>

void inputs_bind(struct binder *binder)
{
    const struct description *d = binder->description;
    struct blueprint *blueprint = binder->blueprint;
    uint32_t width = d->layer_count * d->input_width;
    blueprint->inputs_embedding = bind_table(binder, TENSOR_INPUTS_EMBEDDING, width);
    blueprint->inputs_projection = bind_matrix(binder, TENSOR_INPUTS_PROJECTION, width, d->width);
    blueprint->inputs_norm = bind_norm(binder, TENSOR_INPUTS_NORM, d->input_width);
}

static void bind(struct binder *binder, struct layer *layer)
{
    const struct description *d = binder->description;
    layer->input.gate = bind_matrix(binder, TENSOR_INPUT_GATE, d->input_width, d->width);
    layer->input.output = bind_matrix(binder, TENSOR_INPUT_OUTPUT, d->width, d->input_width);
    layer->input.post_norm = bind_norm(binder, TENSOR_INPUT_POST_NORM, d->width);
}

static void measure(struct pass *pass, const struct layer *layer)
{
    (void)layer;
    pass_operand(pass, pass->count, pass->inputs.width);
}

static bool project_hidden(struct pass *pass, const struct matrix *matrix, struct rows output)
{
    struct operand hidden = {pass->hidden, pass->normed.workspace, 0};
    return project(pass, &hidden, &(struct projection){matrix, output}, 1);
}

bool inputs_embed(struct pass *pass, const struct row *rows)
{
    const struct description *d = pass->description;
    const struct blueprint *blueprint = pass->blueprint;
    struct device *device = pass->device;
    uint64_t used = pass->device_scratch.used;
    struct rows stored = pass_rows(pass, pass->count, pass->inputs.width),
                each = rows_split(pass->inputs, d->input_width);
    if (!look_up(pass, blueprint->inputs_embedding, rows, stored) ||
        !project_hidden(pass, &blueprint->inputs_projection, pass->inputs))
        return false;
    device->scale(device, pass->inputs, 1 / sqrtf((float)d->width));
    pass_normalize(pass, each, each, blueprint->inputs_norm);
    device->add(device, pass->inputs, stored, sqrtf((float)d->input_width));
    device->scale(device, pass->inputs, (float)M_SQRT1_2);
    pass->device_scratch.used = used;
    return true;
}

static bool run(struct pass *pass, const struct layer *layer)
{
    uint32_t width = pass->description->input_width, index = (uint32_t)(layer - pass->blueprint->layers);
    struct operand inner = pass_operand(pass, pass->count, width);
    if (!project_hidden(pass, &layer->input.gate, inner.rows))
        return false;
    pass->device->gate(pass->device, inner.rows, inner.rows, rows_columns(pass->inputs, index * width, width),
                       pass->description->activation);
    return project(pass, &inner, &(struct projection){&layer->input.output, pass->update}, 1);
}

const struct block input_block = {.bind = bind, .measure = measure, .run = run};
