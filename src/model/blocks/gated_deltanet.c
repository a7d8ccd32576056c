/* Gated DeltaNet: a recurrence in place of attention, whose heads are normalized and then gated. */
#include "model/blocks/recurrent.h"

/* A matrix that may be stored in one tensor with another, after `before` rows and ahead of `behind`. */
static struct matrix bind_part(struct binder *binder, enum tensor_role own, enum tensor_role fused,
                               uint32_t before, uint32_t rows, uint32_t behind)
{
    uint32_t width = binder->config->hidden_size;
    return bind_optional(binder, fused, 0)
               ? bind_rows(binder, fused, before + rows + behind, before, rows, width)
               : bind_matrix(binder, own, rows, width);
}

static void bind(struct binder *binder, struct layer *layer)
{
    const struct model_config *cfg = binder->config;
    struct recurrent_weights *w = &layer->recurrent;
    recurrent_bind(binder, layer);
    uint32_t heads = layer->config->recurrent.ssm.value_heads, inputs = w->conv_width,
             gates = w->output_width;
    w->input = bind_part(binder, TENSOR_RECURRENT_INPUT, TENSOR_RECURRENT_INPUT_GATE, 0, inputs, gates);
    w->decay = bind_part(binder, TENSOR_RECURRENT_DECAY, TENSOR_RECURRENT_STRENGTH_DECAY, heads, heads, 0);
    w->beta = bind_part(binder, TENSOR_RECURRENT_STRENGTH, TENSOR_RECURRENT_STRENGTH_DECAY, 0, heads, heads);
    w->gate = bind_part(binder, TENSOR_RECURRENT_GATE, TENSOR_RECURRENT_INPUT_GATE, inputs, gates, 0);
    w->output = bind_matrix(binder, TENSOR_RECURRENT_OUTPUT, cfg->hidden_size, w->output_width);
    w->decay_bias = bind_vector(binder, TENSOR_RECURRENT_DECAY_BIAS, heads);
    w->rates = bind_vector(binder, TENSOR_RECURRENT_RATES, heads);
    w->norm = bind_vector(binder, TENSOR_RECURRENT_NORM, layer->config->recurrent.ssm.value_dim);
}

static bool run(struct pass *pass, const struct layer *layer)
{

    const struct recurrent_weights *w = &layer->recurrent;
    struct recurrent_work work = recurrent_scratch(pass, layer);
    struct projection inputs[] = {
        {&w->input, rows_columns(work.inputs, 0, w->conv_width)},
        {&w->decay, recurrent_decays(layer, work.inputs)},
        {&w->beta, recurrent_betas(layer, work.inputs)},
        {&w->gate, work.gates},
    };
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)) || !recurrent_scan(pass, layer, &work))
        return false;

    struct rows heads = rows_split(work.outputs.rows, layer->config->recurrent.ssm.value_dim);
    pass_rms_norm(pass, heads, heads, w->norm);
    pass->device->glu(pass->device, work.outputs.rows, work.gates, work.outputs.rows, ACTIVATION_SILU);
    return project(pass, &work.outputs, &(struct projection){&w->output, pass->update}, 1);
}

const struct block gated_deltanet_block = {
    .bind = bind, .measure = recurrent_measure, .run = run, .count_work = recurrent_count_work};
