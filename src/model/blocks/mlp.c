#include "model/blocks/mlp.h"

struct mlp_weights mlp_bind(struct binder *binder, const struct layer *layer, enum tensor_role gate,
                            uint32_t width)
{
    const struct description *d = binder->description;
    if (layer->is.borrows)
        width = d->borrower_mlp_width;
    struct mlp_weights w;
    if (d->fused_gate_up) {
        w.gate = bind_rows(binder, TENSOR_GATE_UP, 2 * width, 0, width, d->width);
        w.up = bind_rows(binder, TENSOR_GATE_UP, 2 * width, width, width, d->width);
    } else {
        w.gate = bind_matrix(binder, gate, width, d->width);
        w.up = bind_matrix(binder, gate + 1, width, d->width);
    }
    w.down = bind_matrix(binder, gate + 2, d->width, width);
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
    work.inner = pass_operand(pass, pass->count, w->gate.rows);
    return work;
}

void mlp_measure(struct pass *pass, const struct mlp_weights *w)
{
    take_scratch(pass, w);
}

bool mlp_run(struct pass *pass, const struct mlp_weights *w)
{
    struct work work = take_scratch(pass, w);
    struct projection inputs[] = {{&w->gate, work.gates}, {&w->up, work.inner.rows}};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;
    pass->device->gate(pass->device, work.inner.rows, work.gates, work.inner.rows,
                       pass->description->activation);
    return project(pass, &work.inner, &(struct projection){&w->down, pass->update}, 1);
}

static void bind(struct binder *binder, struct layer *layer)
{
    layer->mlp = mlp_bind(binder, layer, TENSOR_GATE, binder->description->mlp_width);
}

static void measure(struct pass *pass, const struct layer *layer)
{
    mlp_measure(pass, &layer->mlp);
}

static bool run(struct pass *pass, const struct layer *layer)
{
    return mlp_run(pass, &layer->mlp);
}

const struct block mlp_block = {.bind = bind, .measure = measure, .run = run};
