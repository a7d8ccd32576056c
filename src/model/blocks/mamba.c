/* Mamba-2: a recurrence in place of attention, whose output is gated and then normalized in groups. */
#include "model/blocks/recurrent.h"

static void bind(struct binder *binder, struct layer *layer)
{
    const struct model_config *cfg = binder->config;
    struct recurrent_weights *w = &layer->recurrent;
    recurrent_bind(binder, layer);
    uint32_t heads = layer->config->recurrent.ssm.value_heads, gates = w->output_width,
             inputs = w->input_width;
    w->gate = bind_rows(binder, TENSOR_RECURRENT_INPUT, gates + inputs, 0, gates, cfg->hidden_size);
    w->input = bind_rows(binder, TENSOR_RECURRENT_INPUT, gates + inputs, gates, inputs, cfg->hidden_size);
    w->output = bind_matrix(binder, TENSOR_RECURRENT_OUTPUT, cfg->hidden_size, gates);
    w->decay_bias = bind_vector(binder, TENSOR_RECURRENT_DECAY_BIAS, heads);
    w->rates = bind_groups(binder, TENSOR_RECURRENT_RATES, heads, heads);
    w->skips = bind_groups(binder, TENSOR_RECURRENT_SKIPS, heads, heads);
    w->norm = bind_groups(binder, TENSOR_RECURRENT_NORM, layer->config->recurrent.ssm.key_heads, gates);
}

static bool run(struct pass *pass, const struct layer *layer)
{
    const struct recurrent_weights *w = &layer->recurrent;
    struct device *device = pass->device;
    struct recurrent_work work = recurrent_scratch(pass, layer);
    struct projection inputs[] = {{&w->gate, work.gates}, {&w->input, work.inputs}};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)) || !recurrent_scan(pass, layer, &work))
        return false;

    struct rows outputs = work.outputs.rows,
                groups = rows_split(outputs, outputs.width / layer->config->recurrent.ssm.key_heads);
    struct rows gains = {(buffer *)model_vector(pass->model, w->norm), 1, outputs.width, 0};
    device->glu(device, outputs, work.gates, outputs, ACTIVATION_SILU);
    pass_rms_norm(pass, groups, groups, (struct vector){0});
    device->glu(device, outputs, gains, outputs, ACTIVATION_NONE);
    return project(pass, &work.outputs, &(struct projection){&w->output, pass->update}, 1);
}

const struct block mamba_block = {
    .bind = bind, .measure = recurrent_measure, .run = run, .count_work = recurrent_count_work};
