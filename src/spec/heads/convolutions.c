/* DFlash 2 convolves each block's input and output along the rows. A row's kernel is a fixed one for each
 * column, plus one for each group of columns that is made from the row's input. */
#include "spec/heads/binding.h"
#include "spec/heads/pass.h"

#include <stdio.h>

enum { SIDES = 2 };

struct work {
    struct rows kernels, sum, term;
};

static struct work take_scratch(struct head_pass *p)
{
    const struct block_weights *w = &p->design->backbone;
    struct pass *pass = &p->pass;
    struct work work;
    work.kernels = pass_rows(pass, pass->count, SIDES * w->conv_kernel * w->groups);
    work.sum = pass_rows(pass, pass->count, pass->config->hidden_size);
    work.term = pass_rows(pass, pass->count, pass->config->hidden_size);
    return work;
}

void convolutions_measure(struct head_pass *p)
{
    if (p->design->backbone.conv_kernel)
        take_scratch(p);
}

static void convolve(struct head_pass *p, const struct work *work, struct vector base, uint32_t side,
                     struct rows rows)
{
    const struct block_weights *w = &p->design->backbone;
    struct device *device = p->pass.device;
    for (uint32_t tap = 0; tap < MIN(w->conv_kernel, rows.count); tap++) {
        uint32_t kernel = side * w->conv_kernel + tap, count = rows.count - tap;
        struct rows term = rows_range(tap ? work->term : work->sum, 0, count);
        device->modulate(device, term, rows,
                         rows_columns(rows_range(work->kernels, tap, count), kernel * w->groups, w->groups),
                         buffer_at(model_vector(p->pass.model, base), sizeof(float) * kernel * rows.width));
        if (tap)
            device->add(device, rows_range(work->sum, tap, count), term, 1);
    }
    head_copy(p, rows, work->sum);
}

static bool run(struct pass *pass, const struct layer *layer, enum sublayer_kind sublayer)
{
    struct head_pass *p = (struct head_pass *)pass;
    const struct head_convolution *w =
        &p->design->backbone.convolutions[layer - pass->layout->layers][sublayer];
    struct work work = take_scratch(p);
    if (!head_project(p, &pass->normed, &w->projection, work.kernels))
        return false;
    convolve(p, &work, w->base, 0, pass->normed.rows);
    pass->normed.prepared = 0;
    if (!layer->sublayers[sublayer].block->run(pass, layer))
        return false;
    convolve(p, &work, w->base, 1, pass->update);
    return true;
}

static bool run_mixer(struct pass *pass, const struct layer *layer)
{
    return run(pass, layer, MIXER);
}

static bool run_feed_forward(struct pass *pass, const struct layer *layer)
{
    return run(pass, layer, FEED_FORWARD);
}

const struct block convolved_blocks[SUBLAYERS] = {{.run = run_mixer}, {.run = run_feed_forward}};

void convolutions_bind(struct binding *b)
{
    static const char *const modules[SUBLAYERS][2] = {{"attention", "attn"}, {"mlp", "ffn"}};
    struct block_weights *w = &b->design->backbone;
    uint32_t width = b->config->hidden_size;
    w->conv_kernel = binding_count(b, "conv_kernel_size", 0, CONV_KERNEL_LIMIT);
    if (!w->conv_kernel)
        return;
    uint32_t group = binding_count(b, "conv_group_size", REQUIRED, width);
    if (width % group)
        settings_damaged(&b->settings, "a conv_group_size of %u does not divide the width, %u", group, width);
    w->groups = width / group;
    for (uint32_t i = 0; i < b->config->layer_count; i++)
        for (size_t half = 0; half < SUBLAYERS; half++) {
            char name[NAME_LIMIT];
            const char *module = modules[half][0], *gguf = modules[half][1];
            snprintf(name, sizeof name, "layers.%u.%s_conv.base_kernel|blk.%u.%s_conv_base", i, module, i,
                     gguf);
            w->convolutions[i][half].base = binding_vector(b, name, SIDES, w->conv_kernel, width);
            snprintf(name, sizeof name, "layers.%u.%s_conv.kernel_projection|blk.%u.%s_conv_proj", i, module,
                     i, gguf);
            w->convolutions[i][half].projection =
                binding_matrix(b, name, SIDES * w->conv_kernel * w->groups, width);
        }
}
