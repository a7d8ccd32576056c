/* The feed-forward network. With SiLU as the activation it is SwiGLU, and with GELU it is GeGLU.
 *
 *     inner = activation(x @ Wgate^T) * (x @ Wup^T)    [rows, intermediate_size]
 *     update = inner @ Wdown^T                         [rows, hidden_size]
 *
 * The forms with no gate have inner = relu(x @ Wup^T)^2, or xielu(x @ Wup^T). */
#include "model/blocks/block.h"

/* xIELU's parameters are tensors in a checkpoint, and lists by layer in GGUF's metadata. */
static struct vector bind_xielu(struct binder *binder, const struct mlp_config *cfg, unsigned parameter)
{
    const json_object *list = cfg->xielu_lists[parameter];
    if (!list)
        return bind_vector(binder, TENSOR_XIELU + parameter, 1);
    return bind_constant(binder,
                         (float)json_object_get_double(json_object_array_get_idx(list, binder->layer)), 1);
}

void mlp_bind(struct binder *binder, struct layer *layer, enum tensor_role gate, uint32_t width)
{
    const struct mlp_config *cfg = &layer->config->mlp;
    struct mlp_weights *w = &layer->mlp;
    uint32_t hidden_size = binder->config->hidden_size;
    if (cfg->fused_gate_up) {
        w->gate = bind_rows(binder, TENSOR_GATE_UP, 2 * width, 0, width, hidden_size);
        w->up = bind_rows(binder, TENSOR_GATE_UP, 2 * width, width, width, hidden_size);
    } else {
        if (cfg->form == MLP_GATED)
            w->gate = bind_matrix(binder, gate, width, hidden_size);
        w->up = bind_matrix(binder, gate + 1, width, hidden_size);
    }
    w->down = bind_matrix(binder, gate + 2, hidden_size, width);
    for (unsigned i = 0; cfg->form == MLP_XIELU && i < XIELU_PARAMS; i++)
        w->xielu[i] = bind_xielu(binder, cfg, i);
}

static void bind(struct binder *binder, struct layer *layer)
{
    mlp_bind(binder, layer, TENSOR_GATE, layer->config->mlp.intermediate_size);
}

struct mlp_scratch {
    struct rows gate;
    struct matmul_input inner;
};

static struct mlp_scratch take_scratch(struct pass *pass, const struct mlp_weights *w)
{
    struct mlp_scratch s;
    s.gate = pass_rows(pass, pass->count, w->gate.rows);
    s.inner = pass_input(pass, pass->count, w->up.rows);
    return s;
}

static void measure(struct pass *pass, const struct layer *layer)
{
    take_scratch(pass, &layer->mlp);
}

struct mlp_activation mlp_activation_of(const struct mlp_config *cfg)
{
    if (cfg->form != MLP_GATED)
        return (struct mlp_activation){.function = ACTIVATION_RELU};
    return (struct mlp_activation){cfg->activation, cfg->limit, cfg->gate_cap, cfg->up_cap};
}

static bool run(struct pass *pass, const struct layer *layer)
{
    const struct mlp_config *cfg = &layer->config->mlp;
    const struct mlp_weights *w = &layer->mlp;
    struct mlp_scratch s = take_scratch(pass, w);
    struct projection inputs[] = {{&w->gate, s.gate}, {&w->up, s.inner.rows}};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;
    if (cfg->form == MLP_XIELU) {
        const buffer *parameters[XIELU_PARAMS];
        for (size_t i = 0; i < XIELU_PARAMS; i++)
            parameters[i] = model_vector(pass->model, w->xielu[i]);
        pass->device->xielu(pass->device, s.inner.rows, parameters);
    } else {
        pass->device->activate(pass->device, cfg->form == MLP_GATED ? s.gate : s.inner.rows, s.inner.rows,
                               mlp_activation_of(cfg));
    }
    return project_one(pass, &s.inner, &w->down, pass->update);
}

const struct block mlp_block = {.bind = bind, .measure = measure, .run = run};
