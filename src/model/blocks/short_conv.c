/* LFM2's gated short convolution. It has no scan, so its whole state is the convolution's last inputs.
 *
 *     B, C, x = input @ Win^T                 [rows, hidden_size] each
 *     update = (C * conv1d(B * x)) @ Wout^T */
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
    struct recurrent_scratch s = recurrent_take_scratch(pass, layer);
    struct rows b = s.outputs.rows; /* the outputs' memory is free until the convolution */
    struct projection inputs[] = {{&w->beta, b}, {&w->gate, s.gates}, {&w->input, s.inputs}};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;
    pass->device->glu(pass->device, s.inputs, b, s.inputs, ACTIVATION_NONE);
    if (!recurrent_scan(pass, layer, &s))
        return false;
    pass->device->glu(pass->device, s.outputs.rows, s.gates, s.outputs.rows, ACTIVATION_NONE);
    return project_one(pass, &s.outputs, &w->output, pass->update);
}

const struct block short_conv_block = {.bind = bind, .measure = recurrent_measure, .run = run};
