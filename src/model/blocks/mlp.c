/* The gated feed-forward block. */
#include "model/blocks/block.h"

static void bind(struct binder *binder, struct layer *layer)
{
    const struct description *d = binder->description;
    layer->mlp.gate = bind_matrix(binder, TENSOR_GATE, d->mlp_width, d->width);
    layer->mlp.up = bind_matrix(binder, TENSOR_UP, d->mlp_width, d->width);
    layer->mlp.down = bind_matrix(binder, TENSOR_DOWN, d->width, d->mlp_width);
}

struct work {
    struct rows gates;
    struct operand inner;
};

static struct work take_scratch(struct pass *pass)
{
    struct work work;
    work.gates = pass_rows(pass, pass->count, pass->description->mlp_width);
    work.inner = pass_operand(pass, pass->count, pass->description->mlp_width);
    return work;
}

static void measure(struct pass *pass)
{
    take_scratch(pass);
}

static bool run(struct pass *pass, const struct layer *layer)
{
    struct work work = take_scratch(pass);
    struct projection inputs[] = {{&layer->mlp.gate, work.gates}, {&layer->mlp.up, work.inner.rows}};
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;
    pass->device->gate(pass->device, work.inner.rows, work.gates, work.inner.rows,
                       pass->description->activation);
    return project(pass, &work.inner, &(struct projection){&layer->mlp.down, pass->update}, 1);
}

const struct block mlp_block = {.bind = bind, .measure = measure, .run = run};
