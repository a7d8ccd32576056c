#include "model/binder.h"
#include "model/blocks/per_layer_embed.h"
#include "model/unbound.h"

#include <stdlib.h>

enum { VOCABULARY_LIMIT = 1 << 24 };

static void bind_embedding(struct binder *binder)
{
    struct model_layout *layout = binder->layout;
    const struct tensor *tensor = bind_required(binder, TENSOR_EMBEDDING, 0);
    if (!tensor)
        return;
    layout->vocab_size = (uint32_t)MIN(MAX(tensor->shape[0], 2), VOCABULARY_LIMIT);
    layout->embedding = bind_table(binder, TENSOR_EMBEDDING, binder->config->hidden_size);
    if (binder->config->per_layer_embed_size)
        per_layer_embed_bind(binder);
}

static void bind_layer(struct binder *binder, struct layer *layer)
{
    static const enum tensor_role norms[SUBLAYERS][2] = {
        {TENSOR_MIXER_NORM, TENSOR_MIXER_POST_NORM},
        {TENSOR_FEED_FORWARD_NORM, TENSOR_FEED_FORWARD_POST_NORM},
    };
    const struct model_config *cfg = binder->config;
    layer->config = cfg->layers[binder->layer];
    for (size_t half = 0; half < SUBLAYERS; half++) {
        if (layer->config.blocks[half] == BLOCK_NONE)
            continue;
        if (!cfg->no_pre_norms)
            layer->norms[half] = bind_norm(binder, norms[half][0], cfg->hidden_size);
        blocks[layer->config.blocks[half]]->bind(binder, layer);
        if (cfg->post_norms)
            layer->post_norms[half] = bind_norm(binder, norms[half][1], cfg->hidden_size);
    }
    if (cfg->per_layer_embed_size)
        per_layer_embed_block.bind(binder, layer);
    if (cfg->layer_scales)
        layer->scale = bind_vector(binder, TENSOR_LAYER_SCALE, 1);
}

void layout_bind_layer(struct binder *binder)
{
    bind_layer(binder, &binder->layout->layers[binder->layer]);
}

/* A layer that runs again has the same weights, and keys and values of its own. */
static void repeat_loop(struct model_layout *layout)
{
    const struct model_config *cfg = &layout->config;
    for (uint32_t i = cfg->loop_length; cfg->loop_length && i < cfg->layer_count; i++) {
        layout->layers[i] = layout->layers[i - cfg->loop_length];
        layout->layers[i].loop_norm = (struct vector){0};
        if (cfg->loop_norms && i % cfg->loop_length == 0)
            layout->layers[i - 1].loop_norm = layout->final_norm;
    }
}

static void bind_divisors(struct binder *binder, const char *name)
{
    const struct tensor *tensor = catalog_find(binder->layout->catalog, name);
    bind_take(binder, tensor);
    bind_check(binder, tensor, 1, 1, binder->config->ropes[ATTN_FULL].dims / 2);
}

static bool bind_all(struct model_layout *layout, sl_error *error)
{
    const struct model_config *cfg = &layout->config;
    struct binder binder = {layout, cfg, tensor_names_for(layout->catalog, cfg), .error = error,
                            .taken = allocate(layout->catalog->tensor_count, sizeof(bool), error)};
    if (!binder.taken)
        return false;
    bind_embedding(&binder);
    for (; binder.layer < stored_layer_count(cfg) && !binder.failed; binder.layer++)
        bind_layer(&binder, &layout->layers[binder.layer]);

    layout->final_norm =
        (cfg->plain_final_norm ? bind_vector : bind_norm)(&binder, TENSOR_FINAL_NORM, cfg->hidden_size);
    repeat_loop(layout);
    layout->output_is_embedding = cfg->tie_embeddings && !bind_optional(&binder, TENSOR_OUTPUT, 0);
    layout->output = bind_matrix(&binder, layout->output_is_embedding ? TENSOR_EMBEDDING : TENSOR_OUTPUT,
                                 layout->vocab_size, cfg->hidden_size);
    if (cfg->ropes[ATTN_FULL].scaling == ROPE_LONG) {
        bind_divisors(&binder, SHORT_DIVISORS);
        bind_divisors(&binder, LONG_DIVISORS);
    } else {
        bind_divisors(&binder, ROPE_DIVISORS);
    }
    unbound_refuse(&binder);
    free(binder.taken);
    layout_choose_window(layout, cfg->max_positions);
    return !binder.failed;
}

void layout_choose_window(struct model_layout *layout, uint32_t tokens)
{
    const struct rope *rope = &layout->config.ropes[ATTN_FULL];
    layout->short_rope = rope->scaling == ROPE_LONG && tokens <= rope->original_context;
    const char *name = layout->short_rope ? SHORT_DIVISORS : LONG_DIVISORS;
    layout->rope_divisors = catalog_find(layout->catalog, rope->scaling == ROPE_LONG ? name : ROPE_DIVISORS);
}

bool layout_choose_kv(struct model_layout *layout, uint32_t bits, uint64_t budget, sl_error *error)
{
    if (bits != 16 && bits != 8 && bits != 4)
        return FAIL(error, SL_ERROR_ARGUMENT,
                    "keys and values cannot have %u bits; set --kv-bits to 16, 8 or 4", bits);
    layout->kv_bits = bits;
    layout->kv_budget = budget;
    layout->page_bytes[ATTN_FULL] = layout->page_bytes[ATTN_SLIDING] = 0;
    for (uint32_t i = 0; i < layout->config.layer_count; i++) {
        struct layer *layer = &layout->layers[i];
        if (!layer_attends(layer->config))
            continue;
        uint64_t *bytes = &layout->page_bytes[layer->config.attn_kind],
                 share = layout_layer_page_bytes(layout, layer->config.attn_kind);
        *bytes += layer->config.shares_kv ? 0 : share;
        layer->attention.page_offset = *bytes - share;
    }
    return true;
}

static struct model_layout *create(const struct catalog *catalog, bool for_gpu, sl_error *error)
{
    struct model_layout *layout = allocate(1, sizeof *layout, error);
    if (!layout)
        return NULL;
    layout->catalog = catalog;
    layout->for_gpu = for_gpu;
    if (config_read(catalog, &layout->config, error))
        layout->layers = allocate(layout->config.layer_count, sizeof *layout->layers, error);
    if (layout->layers && bind_all(layout, error) && layout_choose_kv(layout, 16, 0, error))
        return layout;
    layout_free(layout);
    return NULL;
}

struct model_layout *layout_create(const struct catalog *catalog, sl_error *error)
{
    return create(catalog, false, error);
}

struct model_layout *layout_create_for_gpu(const struct catalog *catalog, sl_error *error)
{
    return create(catalog, true, error);
}

void layout_free(struct model_layout *layout)
{
    if (!layout)
        return;
    weight_index_free(&layout->weight_index);
    free(layout->vectors.items);
    free(layout->layers);
    free(layout);
}
