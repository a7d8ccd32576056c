#include "model/blocks/block.h"

enum { SCRATCH_ALIGNMENT = 64 };

const struct block *const blocks[BLOCK_KINDS] = {
    [BLOCK_ATTENTION] = &attention_block,
    [BLOCK_MLA] = &mla_block,
    [BLOCK_GATED_DELTANET] = &gated_deltanet_block,
    [BLOCK_MAMBA] = &mamba_block,
    [BLOCK_SHORT_CONV] = &short_conv_block,
    [BLOCK_MLP] = &mlp_block,
    [BLOCK_MOE] = &moe_block,
};

static buffer *take(struct scratch *scratch, uint64_t bytes)
{
    buffer *memory = scratch->base ? buffer_at(scratch->base, scratch->used) : NULL;
    scratch->used += round_up(bytes, SCRATCH_ALIGNMENT);
    scratch->peak = MAX(scratch->peak, scratch->used);
    return memory;
}

void *pass_host(struct pass *pass, uint64_t count, size_t size)
{
    return take(&pass->host_scratch, count * size);
}

struct rows pass_rows(struct pass *pass, uint32_t count, uint32_t width)
{
    return (struct rows){take(&pass->device_scratch, sizeof(float) * count * width), count, width, width};
}

buffer *pass_workspace(struct pass *pass, uint32_t count, uint32_t width)
{
    return take(&pass->device_scratch, count * operand_bytes(width));
}

struct operand pass_operand(struct pass *pass, uint32_t count, uint32_t width)
{
    struct rows rows = pass_rows(pass, count, width);
    return (struct operand){rows, pass_workspace(pass, count, width), 0};
}

const struct layer *pass_next_feed_forward(const struct pass *pass, const struct layer *layer)
{
    for (; layer < pass->layout->layers + pass->config->layer_count; layer++)
        if (layer->config->blocks[FEED_FORWARD] != BLOCK_NONE)
            return layer;
    return NULL;
}

void pass_read(struct pass *pass, float *to, struct rows rows)
{
    struct device *device = pass->device;
    device->read(device, to, rows.data, sizeof(float) * rows.count * rows.width);
    device_finish(device);
}

void pass_rms_norm(struct pass *pass, struct rows output, struct rows input, struct vector gain)
{
    pass->device->rms_norm(pass->device, output, input, gain.length ? model_vector(pass->model, gain) : NULL,
                           pass->config->rms_norm_eps);
}

void pass_norm_input(struct pass *pass, struct vector gain)
{
    if (gain.length)
        pass_rms_norm(pass, pass->normed.rows, pass->hidden, gain);
    else
        pass->device->copy(pass->device, pass->normed.rows.data, pass->hidden.data,
                           sizeof(float) * pass->count * pass->hidden.width);
    pass->normed.prepared = 0;
}

void pass_add_bias(struct pass *pass, struct rows rows, struct vector biases, uint64_t first)
{
    if (!biases.length)
        return;
    buffer *bias = buffer_at(model_vector(pass->model, biases), first * sizeof(float));
    pass->device->add(pass->device, rows, (struct rows){bias, 1, rows.width, 0}, 1);
}

static void read_normed(struct pass *pass, const struct sublayer *sublayer)
{
    pass_norm_input(pass, sublayer->norm);
}

static void add_update(struct pass *pass, const struct sublayer *sublayer)
{
    const struct model_config *cfg = pass->config;
    if (sublayer->post_norm.length)
        pass->device->rms_norm(pass->device, pass->update, pass->update,
                               model_vector(pass->model, sublayer->post_norm),
                               cfg->post_norm_eps ? cfg->post_norm_eps : cfg->rms_norm_eps);
    pass->device->add(pass->device, pass->hidden, pass->update, cfg->residual_scale);
}

const struct residual additive_residual = {.read = read_normed, .write = add_update};
const struct residual unnormed_residual = {.write = add_update};

void count_weights(double by_type[DTYPE_LIMIT], const struct matrix *const *matrices)
{
    for (; *matrices; matrices++)
        by_type[(*matrices)->type] += (double)(*matrices)->rows * (*matrices)->columns;
}
