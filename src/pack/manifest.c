#include "pack/manifest.h"

#include "pack/lister.h"

static void list_layer(struct lister *l, const struct layer *layer)
{
    list_vector(l, TENSOR_MIXER_NORM, layer->norms[MIXER]);
    list_mixer(l, layer);
    list_vector(l, TENSOR_MIXER_POST_NORM, layer->post_norms[MIXER]);

    list_vector(l, TENSOR_FEED_FORWARD_NORM, layer->norms[FEED_FORWARD]);
    list_feed_forward(l, layer);
    list_vector(l, TENSOR_FEED_FORWARD_POST_NORM, layer->post_norms[FEED_FORWARD]);

    list_matrix(l, TENSOR_INPUT_GATE, layer->input.gate);
    list_matrix(l, TENSOR_INPUT_OUTPUT, layer->input.output);
    list_vector(l, TENSOR_INPUT_POST_NORM, layer->input.post_norm);
    list_vector(l, TENSOR_LAYER_SCALE, layer->scale);
}

/* A row for each token. */
static void list_table(struct lister *l, enum tensor_role role, enum tensor_role source, uint32_t columns)
{
    uint32_t rows = l->blueprint->vocabulary;
    if (columns)
        list_entry(l, role, entry_of(source, rows, columns), (uint32_t[]){rows, columns}, 2);
}

static void list_divisors(struct manifest *manifest, const struct rope *rope, struct gguf_writer *writer)
{
    unsigned lists = pack_rope_divisors(rope, manifest->divisors);
    for (unsigned i = 0; i < lists; i++)
        manifest->divisor_offsets[i] =
            gguf_put_tensor(writer, manifest->divisors[i].name, DTYPE_F32, &manifest->divisors[i].count, 1);
}

bool manifest_make(struct manifest *manifest, const struct blueprint *blueprint, const struct form *form,
                   const struct mixture *mixture, struct gguf_writer *writer, sl_error *error)
{
    const struct description *d = &blueprint->description;
    struct lister l = {manifest, blueprint, d, form, mixture, writer, .error = error};
    manifest->source = names_for(blueprint->catalog, d);
    list_table(&l, TENSOR_EMBEDDING, TENSOR_EMBEDDING, d->width);
    list_table(&l, TENSOR_INPUTS_EMBEDDING, TENSOR_INPUTS_EMBEDDING, d->layer_count * d->input_width);
    list_matrix(&l, TENSOR_INPUTS_PROJECTION, blueprint->inputs_projection);
    list_vector(&l, TENSOR_INPUTS_NORM, blueprint->inputs_norm);
    for (; l.layer < d->layer_count; l.layer++)
        list_layer(&l, &blueprint->layers[l.layer]);
    list_vector(&l, TENSOR_FINAL_NORM, blueprint->final_norm);
    if (!blueprint->output_is_embedding)
        list_matrix(&l, TENSOR_OUTPUT, blueprint->output);
    else if (form->takes & FORM_OWN_OUTPUT)
        list_table(&l, TENSOR_OUTPUT, TENSOR_EMBEDDING, d->width);
    list_divisors(manifest, &d->ropes[REACH_ALL], writer);
    return !l.failed;
}
