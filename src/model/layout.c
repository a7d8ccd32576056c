#include "model/binder.h"
#include "model/blocks/per_layer_embed.h"
#include "model/unbound.h"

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
        if (layer->is.blocks[half] == BLOCK_NONE)
            continue;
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

void blueprint_bind_layer(struct binder *binder)
{
    bind_layer(binder, &binder->blueprint->layers[binder->layer]);
}

/* A layer that runs again has the same weights, and keys and values of its own. */
static void repeat_loop(struct blueprint *blueprint)
{
    const struct description *d = &blueprint->description;
    for (uint32_t i = d->loop_length; d->loop_length && i < d->layer_count; i++) {
        blueprint->layers[i] = blueprint->layers[i - d->loop_length];
        blueprint->layers[i].loop_norm = (struct vector){0};
        if (d->loop_norms && i % d->loop_length == 0)
            blueprint->layers[i - 1].loop_norm = blueprint->final_norm;
    }
}

static void bind_divisors(struct binder *binder, const char *name)
{
    const struct tensor *tensor = catalog_find(binder->blueprint->catalog, name);
    bind_take(binder, tensor);
    bind_check(binder, tensor, 1, 1, binder->description->ropes[REACH_ALL].columns / 2);
}

static bool bind_all(struct blueprint *blueprint, sl_error *error)
{
    const struct description *d = &blueprint->description;
    struct binder binder = {blueprint, d, names_for(blueprint->catalog, d), .error = error,
                            .taken = allocate(blueprint->catalog->tensor_count, sizeof(bool), error)};
    if (!binder.taken)
        return false;
    bind_embedding(&binder);
    for (; binder.layer < stored_layer_count(d) && !binder.failed; binder.layer++)
        bind_layer(&binder, &blueprint->layers[binder.layer]);

    blueprint->final_norm =
        (d->plain_final_norm ? bind_vector : bind_norm)(&binder, TENSOR_FINAL_NORM, d->width);
    repeat_loop(blueprint);
    blueprint->output_is_embedding = d->tied_output && !bind_optional(&binder, TENSOR_OUTPUT, 0);
    blueprint->output =
        bind_matrix(&binder, blueprint->output_is_embedding ? TENSOR_EMBEDDING : TENSOR_OUTPUT,
                    blueprint->vocabulary, d->width);
    if (d->ropes[REACH_ALL].scaling == ROPE_LONG) {
        bind_divisors(&binder, SHORT_DIVISORS);
        bind_divisors(&binder, LONG_DIVISORS);
    } else {
        bind_divisors(&binder, ROPE_DIVISORS);
    }
    unbound_refuse(&binder);
    free(binder.taken);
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
        if (!layer_attends(layer->is))
            continue;
        uint64_t *bytes = &blueprint->page_bytes[layer->is.reach],
                 share = blueprint_share_bytes(blueprint, layer->is.reach);
        *bytes += layer->is.borrows ? 0 : share;
        layer->attention.page_offset = *bytes - share;
    }
    return true;
}

static struct blueprint *create(const struct catalog *catalog, bool for_gpu, sl_error *error)
{
    struct blueprint *blueprint = allocate(1, sizeof *blueprint, error);
    if (!blueprint)
        return NULL;
    blueprint->catalog = catalog;
    blueprint->for_gpu = for_gpu;
    if (describe(catalog, &blueprint->description, error))
        blueprint->layers = allocate(blueprint->description.layer_count, sizeof *blueprint->layers, error);
    if (blueprint->layers && bind_all(blueprint, error) && blueprint_choose_kv(blueprint, 16, 0, error))
        return blueprint;
    blueprint_free(blueprint);
    return NULL;
}

struct blueprint *blueprint_create(const struct catalog *catalog, sl_error *error)
{
    return create(catalog, false, error);
}

struct blueprint *blueprint_create_for_gpu(const struct catalog *catalog, sl_error *error)
{
    return create(catalog, true, error);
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
