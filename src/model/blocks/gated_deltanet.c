/* Gated DeltaNet, the linear attention of Qwen3.5.
 *
 *     q, k, v = silu(conv1d(x @ Wqkv^T))           q, k: [key_heads, key_dim]; v: [value_heads, value_dim]
 *     q, k = l2norm(q) / sqrt(key_dim), l2norm(k)
 *     beta = sigmoid(x @ Wb^T)                     [value_heads]
 *     S *= exp(-exp(A_log) * softplus(x @ Wa^T + dt_bias))
 *     S += beta * k (v - S^T k)^T                  [value_heads, key_dim, value_dim], row by row
 *     update = (silu(x @ Wz^T) * RMSNorm(S^T q)) @ Wout^T */
#include "model/blocks/recurrent.h"

/* A matrix that has a tensor of its own, or is the `rows` from `first` on of a fused one with `total`. */
static struct matrix bind_part(struct binder *binder, enum tensor_role own, enum tensor_role fused,
                               uint32_t total, uint32_t first, uint32_t rows)
{
    if (bind_optional(binder, fused, 0))
        return bind_rows(binder, fused, total, first, rows, binder->config->hidden_size);
    return bind_matrix(binder, own, rows, binder->config->hidden_size);
}

static void bind(struct binder *binder, struct layer *layer)
{
    const struct ssm_shape *ssm = &layer->config->recurrent.ssm;
    struct recurrent_weights *w = &layer->recurrent;
    recurrent_bind(binder, layer);
    uint32_t heads = ssm->value_heads, qkv = w->conv_width, z = w->output_width;
    w->input = bind_part(binder, TENSOR_RECURRENT_INPUT, TENSOR_RECURRENT_INPUT_GATE, qkv + z, 0, qkv);
    w->decay =
        bind_part(binder, TENSOR_RECURRENT_DECAY, TENSOR_RECURRENT_BETA_DECAY, 2 * heads, heads, heads);
    w->beta = bind_part(binder, TENSOR_RECURRENT_STRENGTH, TENSOR_RECURRENT_BETA_DECAY, 2 * heads, 0, heads);
    w->gate = bind_part(binder, TENSOR_RECURRENT_GATE, TENSOR_RECURRENT_INPUT_GATE, qkv + z, qkv, z);
    w->output = bind_matrix(binder, TENSOR_RECURRENT_OUTPUT, binder->config->hidden_size, w->output_width);
    w->decay_bias = bind_vector(binder, TENSOR_RECURRENT_DECAY_BIAS, heads);
    w->rates = bind_vector(binder, TENSOR_RECURRENT_RATES, heads);
    w->norm = bind_vector(binder, TENSOR_RECURRENT_NORM, ssm->value_dim);
}

static bool run(struct pass *pass, const struct layer *layer)
{
    const struct recurrent_weights *w = &layer->recurrent;
    struct recurrent_scratch s = recurrent_take_scratch(pass, layer);
    struct projection inputs[] = {
        {&w->input, rows_columns(s.inputs, 0, w->conv_width)},
        {&w->decay, recurrent_decays(layer, s.inputs)},
        {&w->beta, recurrent_betas(layer, s.inputs)},
        {&w->gate, s.gates},
    };
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)) || !recurrent_scan(pass, layer, &s))
        return false;

    struct rows heads = rows_split(s.outputs.rows, layer->config->recurrent.ssm.value_dim);
    pass_rms_norm(pass, heads, heads, w->norm);
    pass->device->glu(pass->device, s.outputs.rows, s.gates, s.outputs.rows, ACTIVATION_SILU);
    return project_one(pass, &s.outputs, &w->output, pass->update);
}

const struct block gated_deltanet_block = {.bind = bind, .measure = recurrent_measure, .run = run};
