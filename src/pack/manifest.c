#include "pack/manifest.h"

#include "pack/lister.h"

static void list_layer(struct lister *l, const struct layer *layer)
{
    list_vector(l, TENSOR_MIXER_NORM, layer->sublayers[MIXER].norm);
    list_mixer(l, layer);
    list_vector(l, TENSOR_MIXER_POST_NORM, layer->sublayers[MIXER].post_norm);

    list_vector(l, TENSOR_FEED_FORWARD_NORM, layer->sublayers[FEED_FORWARD].norm);
    list_feed_forward(l, layer);
    list_vector(l, TENSOR_FEED_FORWARD_POST_NORM, layer->sublayers[FEED_FORWARD].post_norm);

    list_matrix(l, TENSOR_PER_LAYER_GATE, layer->per_layer.gate);
    list_matrix(l, TENSOR_PER_LAYER_OUTPUT, layer->per_layer.output);
    list_vector(l, TENSOR_PER_LAYER_POST_NORM, layer->per_layer_step.post_norm);
    list_vector(l, TENSOR_LAYER_SCALE, layer->scale);
}

/* A row for each token. */
static void list_table(struct lister *l, enum tensor_role role, enum tensor_role source, uint32_t columns)
{
    uint32_t rows = l->layout->vocab_size;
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

bool manifest_make(struct manifest *manifest, const struct model_layout *layout, const struct form *form,
                   const struct mixture *mixture, struct gguf_writer *writer, sl_error *error)
{
    const struct model_config *cfg = &layout->config;
    struct lister l = {manifest, layout, cfg, form, mixture, writer, .error = error};
    manifest->source = tensor_names_for(layout->catalog, cfg);
    list_table(&l, TENSOR_EMBEDDING, TENSOR_EMBEDDING, cfg->hidden_size);
    list_table(&l, TENSOR_PER_LAYER_EMBEDDING, TENSOR_PER_LAYER_EMBEDDING,
               cfg->layer_count * cfg->per_layer_embed_size);
    list_matrix(&l, TENSOR_PER_LAYER_PROJECTION, layout->per_layer_projection);
    list_vector(&l, TENSOR_PER_LAYER_NORM, layout->per_layer_norm);
    for (; l.layer < cfg->layer_count; l.layer++)
        list_layer(&l, &layout->layers[l.layer]);
    list_vector(&l, TENSOR_FINAL_NORM, layout->final_norm);
    if (!layout->output_is_embedding)
        list_matrix(&l, TENSOR_OUTPUT, layout->output);
    else if (form->takes & FORM_OWN_OUTPUT)
        list_table(&l, TENSOR_OUTPUT, TENSOR_EMBEDDING, cfg->hidden_size);
    list_divisors(manifest, &cfg->attention.rope, writer);
    return !l.failed;
}
