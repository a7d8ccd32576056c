/* Muse Glimmer: gated attention, RoPE on its sliding layers alone, and norms on both sides of a block. */
#include "model/families/family.h"

static void configure_layer(struct settings *meta, const struct model_config *cfg, struct layer_config *layer)
{
    /* Unless they are listed, a checkpoint's global layers are counted from the last. */
    bool slides_by_default = (cfg->layer_count - 1 - meta->layer) % 4 != 0;
    bool listed = meta->architecture || settings_find(meta, "layer_types", NULL);
    bool slides = listed ? layer_has_type(meta, cfg, "sliding_attention", 4) : slides_by_default;
    if (slides)
        layer_slide(meta, cfg, layer);

    json_object *thetas = settings_find(meta, "layer_rope_theta", NULL);
    bool has_rope = meta->layer < json_length(thetas)
                        ? json_object_get_boolean(json_object_array_get_idx(thetas, meta->layer))
                        : slides_by_default;
    if (!meta->architecture && has_rope != slides)
        settings_unsupported(meta, "a layer_rope_theta that does not follow layer_types");
}

static void configure_muse(struct settings *meta, struct model_config *cfg)
{
    cfg->sliding.window = settings_count(meta, "sliding_window", "attention.sliding_window", 2048);
    cfg->attention.rope = (struct rope){.scaling = ROPE_NONE};
    cfg->post_norm_eps = (float)settings_positive(meta, "post_norm_eps", NULL, 1e-8);
    cfg->logit_scale =
        (float)settings_positive(meta, "output_multiplier", "logit_scale", 0.19611613513818404);
    cfg->logit_softcap =
        (float)settings_positive(meta, "final_logit_softcapping", "final_logit_softcapping", 20);
    /* GGUF's converter reorders each head's rows, and writes the QK norms' gains as tensors. */
    if (meta->architecture) {
        cfg->attention.rope_style = ROPE_INTERLEAVED;
        cfg->attention.qk_norms = true;
    } else {
        cfg->attention.query_gain = (float)settings_positive(meta, "qk_scale_factor", NULL, 3.87);
    }
}

const struct family muse_glimmer_family = {
    "muse_glimmer",
    "muse-glimmer",
    .defaults.max_positions = 131072,
    .defaults.rms_norm_eps = 1e-5F,
    .defaults.attention.kv_heads = 2,
    .defaults.attention.head_dim = 128,
    .defaults.norms_add_one = true,
    .defaults.plain_final_norm = true,
    .defaults.normed_embedding = true,
    .defaults.post_norms = true,
    .defaults.attention.gate_matrix = true,
    .defaults.names[TENSOR_MIXER_POST_NORM].checkpoint = "post_attention_layernorm",
    .defaults.names[TENSOR_FEED_FORWARD_NORM].checkpoint = "pre_feedforward_layernorm",
    .configure = configure_muse,
    .configure_layer = configure_layer,
};
