#include "model/binder.h"
#include "model/blocks/inputs.h"

#include <stdlib.h>

enum { VOCABULARY_LIMIT = 1 << 24 };

static void bind_embedding(struct binder *binder)
{
    struct blueprint *blueprint = binder->blueprint;
    const struct tensor *tensor = bind_required(binder, TENSOR_EMBEDDING, 0);
    if (!tensor)
        return;
    blueprint->vocabulary = (uint32_t)MIN(MAX(tensor->shape[0], 2), VOCABULARY_LIMIT);
    blueprint->embedding = bind_table(binder, TENSOR_EMBEDDING, binder->description->width);
    if (binder->description->input_width)
        inputs_bind(binder);
}

static void bind_layer(struct binder *binder, struct layer *layer)
{
    static const enum tensor_role norms[HALVES][2] = {
        {TENSOR_MIXER_NORM, TENSOR_MIXER_POST_NORM},
        {TENSOR_FEED_FORWARD_NORM, TENSOR_FEED_FORWARD_POST_NORM},
    };
    const struct description *d = binder->description;
    layer->is = d->layers[binder->layer];
    for (size_t half = 0; half < HALVES; half++) {
        if (!d->raw_inputs)
            layer->norms[half] = bind_norm(binder, norms[half][0], d->width);
        blocks[layer->is.blocks[half]]->bind(binder, layer);
        if (d->post_norms)
            layer->post_norms[half] = bind_norm(binder, norms[half][1], d->width);
    }
    if (d->input_width)
        input_block.bind(binder, layer);
    if (d->layer_scales)
        layer->scale = bind_vector(binder, TENSOR_LAYER_SCALE, 1);
}

static bool bind_all(struct blueprint *blueprint, sl_error *error)
{
    const struct description *d = &blueprint->description;
    struct binder binder = {blueprint, d, names_for(blueprint->catalog, d), .error = error};
    bind_embedding(&binder);
    for (; binder.layer < d->layer_count && !binder.failed; binder.layer++)
        bind_layer(&binder, &blueprint->layers[binder.layer]);

    blueprint->final_norm = bind_norm(&binder, TENSOR_FINAL_NORM, d->width);
    blueprint->output_is_embedding = d->tied_output && !bind_optional(&binder, TENSOR_OUTPUT, 0);
    blueprint->output =
        bind_matrix(&binder, blueprint->output_is_embedding ? TENSOR_EMBEDDING : TENSOR_OUTPUT,
                    blueprint->vocabulary, d->width);
    static const char *const divisors[] = {ROPE_DIVISORS, SHORT_DIVISORS, LONG_DIVISORS};
    for (size_t i = 0; i < COUNT_OF(divisors); i++)
        bind_check(&binder, catalog_find(blueprint->catalog, divisors[i]), 1, 1,
                   d->ropes[REACH_ALL].columns / 2);
    blueprint_choose_window(blueprint, d->context);
    return !binder.failed;
}

void blueprint_choose_window(struct blueprint *blueprint, uint32_t tokens)
{
    const struct rope *rope = &blueprint->description.ropes[REACH_ALL];
    blueprint->short_rope = rope->scaling == ROPE_LONG && tokens <= rope->original_context;
    const char *name = blueprint->short_rope ? SHORT_DIVISORS : LONG_DIVISORS;
    blueprint->rope_divisors =
        catalog_find(blueprint->catalog, rope->scaling == ROPE_LONG ? name : ROPE_DIVISORS);
}

bool blueprint_choose_kv(struct blueprint *blueprint, uint32_t bits, uint64_t budget, sl_error *error)
{
    if (bits != 16 && bits != 8 && bits != 4)
        return FAIL(error, SL_ERROR_ARGUMENT,
                    "keys and values cannot have %u bits; set --kv-bits to 16, 8 or 4", bits);
    blueprint->kv_bits = bits;
    blueprint->kv_budget = budget;
    blueprint->page_bytes[REACH_ALL] = blueprint->page_bytes[REACH_WINDOW] = 0;
    for (uint32_t i = 0; i < blueprint->description.layer_count; i++) {
        struct layer *layer = &blueprint->layers[i];
        if (layer->is.blocks[MIXER] != BLOCK_ATTENTION)
            continue;
        uint64_t *bytes = &blueprint->page_bytes[layer->is.reach],
                 share = blueprint_share_bytes(blueprint, layer->is.reach);
        *bytes += layer->is.borrows ? 0 : share;
        layer->attention.page_offset = *bytes - share;
    }
    return true;
}

struct blueprint *blueprint_create(const struct catalog *catalog, sl_error *error)
{
    struct blueprint *blueprint = allocate(1, sizeof *blueprint, error);
    if (!blueprint)
        return NULL;
    blueprint->catalog = catalog;
    if (describe(catalog, &blueprint->description, error))
        blueprint->layers = allocate(blueprint->description.layer_count, sizeof *blueprint->layers, error);
    if (blueprint->layers && bind_all(blueprint, error) && blueprint_choose_kv(blueprint, 16, 0, error))
        return blueprint;
    blueprint_free(blueprint);
    return NULL;
}

void blueprint_free(struct blueprint *blueprint)
{
    if (!blueprint)
        return;
    inventory_free(&blueprint->inventory);
    free(blueprint->vectors.items);
    free(blueprint->layers);
    free(blueprint);
}
