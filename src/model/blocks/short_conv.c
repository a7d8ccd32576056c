/* LFM2's mixer: a convolution over the last few rows, with a gate before it and another after. */
#include "model/blocks/recurrent.h"

static void bind(struct binder *binder, struct layer *layer)
{
    uint32_t width = binder->config->hidden_size;
    struct recurrent_weights *w = &layer->recurrent;
    recurrent_bind(binder, layer);
    w->beta = bind_rows(binder, TENSOR_RECURRENT_INPUT, 3 * width, 0, width, width);
    w->gate = bind_rows(binder, TENSOR_RECURRENT_INPUT, 3 * width, width, width, width);
    w->input = bind_rows(binder, TENSOR_RECURRENT_INPUT, 3 * width, 2 * width, width, width);
    w->output = bind_matrix(binder, TENSOR_RECURRENT_OUTPUT, width, width);
}

static bool run(struct pass *pass, const struct layer *layer)
{
    const struct recurrent_weights *w = &layer->recurrent;
    struct device *device = pass->device;
    struct recurrent_work work = recurrent_scratch(pass, layer);
    struct rows outputs = work.outputs.rows, betas = outputs; /* which are free until the scan */
    struct projection inputs[] = {{&w->beta, betas}, {&w->gate, work.gates}, {&w->input, work.inputs}};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;
    device->glu(device, work.inputs, betas, work.inputs, ACTIVATION_NONE);
    if (!recurrent_scan(pass, layer, &work))
        return false;
    device->glu(device, outputs, work.gates, outputs, ACTIVATION_NONE);
    return project(pass, &work.outputs, &(struct projection){&w->output, pass->update}, 1);
}

const struct block short_conv_block = {
    .bind = bind, .measure = recurrent_measure, .run = run, .count_work = recurrent_count_work};
