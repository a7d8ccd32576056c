#include "model/blocks/mlp.h"

/* GGUF lists them among the settings, with an entry for each layer. */
static void bind_xielu(struct binder *binder, const struct mlp_config *cfg, struct vector *numbers)
{
    for (size_t i = 0; i < XIELU_NUMBERS; i++) {
        const json_object *list = cfg->xielu_lists[i];
        numbers[i] =
            list
                ? bind_constant(binder,
                                (float)json_object_get_double(json_object_array_get_idx(list, binder->layer)),
                                1)
                : bind_vector(binder, TENSOR_XIELU + i, 1);
    }
}

struct mlp_weights mlp_bind(struct binder *binder, const struct layer *layer, enum tensor_role gate,
                            uint32_t width)
{
    const struct mlp_config *cfg = &layer->config->mlp;
    uint32_t hidden_size = binder->config->hidden_size;
    struct mlp_weights w = {0};
    if (cfg->fused_gate_up) {
        w.gate = bind_rows(binder, TENSOR_GATE_UP, 2 * width, 0, width, hidden_size);
        w.up = bind_rows(binder, TENSOR_GATE_UP, 2 * width, width, width, hidden_size);
    } else {
        if (cfg->form == MLP_GATED)
            w.gate = bind_matrix(binder, gate, width, hidden_size);
        w.up = bind_matrix(binder, gate + 1, width, hidden_size);
    }
    w.down = bind_matrix(binder, gate + 2, hidden_size, width);
    if (cfg->form == MLP_XIELU)
        bind_xielu(binder, cfg, w.xielu);
    return w;
}

struct work {
    struct rows gates;
    struct operand inner;
};

static struct work take_scratch(struct pass *pass, const struct mlp_weights *w)
{
    struct work work;
    work.gates = pass_rows(pass, pass->count, w->gate.rows);
    work.inner = pass_operand(pass, pass->count, w->up.rows);
    return work;
}

void mlp_measure(struct pass *pass, const struct mlp_weights *w)
{
    take_scratch(pass, w);
}

void mlp_activate(struct pass *pass, const struct mlp_config *cfg, struct rows gates, struct rows inner)
{
    bool gated = cfg->form == MLP_GATED;
    pass->device->glu(pass->device, inner, gated ? gates : inner, inner,
                      gated ? cfg->activation : ACTIVATION_RELU);
}

static void apply_xielu(struct pass *pass, const struct mlp_weights *w, struct rows inner)
{
    const buffer *numbers[XIELU_NUMBERS];
    for (size_t i = 0; i < XIELU_NUMBERS; i++)
        numbers[i] = model_vector(pass->model, w->xielu[i]);
    pass->device->xielu(pass->device, inner, numbers);
}

bool mlp_run(struct pass *pass, const struct mlp_config *cfg, const struct mlp_weights *w)
{
    struct work work = take_scratch(pass, w);
    struct projection inputs[] = {{&w->gate, work.gates}, {&w->up, work.inner.rows}};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;
    if (cfg->form == MLP_XIELU)
        apply_xielu(pass, w, work.inner.rows);
    else
        mlp_activate(pass, cfg, work.gates, work.inner.rows);
    return project(pass, &work.inner, &(struct projection){&w->down, pass->update}, 1);
}

static void bind(struct binder *binder, struct layer *layer)
{
    layer->mlp = mlp_bind(binder, layer, TENSOR_GATE, layer->config->mlp.intermediate_size);
}

static void measure(struct pass *pass, const struct layer *layer)
{
    mlp_measure(pass, &layer->mlp);
}

static bool run(struct pass *pass, const struct layer *layer)
{
    return mlp_run(pass, &layer->config->mlp, &layer->mlp);
}

static void count_work(const struct layer *layer, struct model_work *work)
{
    COUNT_WEIGHTS(work->dense, &layer->mlp.gate, &layer->mlp.up, &layer->mlp.down);
}

const struct block mlp_block = {.bind = bind, .measure = measure, .run = run, .count_work = count_work};
