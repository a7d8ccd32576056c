/* Muse Glimmer: gated attention, with RoPE on its windowed layers alone, and norms on both sides of a block.
 */
#include "model/families/family.h"

static void configure_layer(struct settings *s, const struct model_config *cfg, struct layer_config *layer)
{
    /* Unless they are listed, a checkpoint's global layers are counted from the last. */
    bool usually = (cfg->layer_count - 1 - s->layer) % 4 != 0;
    bool listed = s->architecture || settings_find(s, "layer_types", NULL);
    bool slides = listed ? layer_has_type(s, cfg, "sliding_attention", 4) : usually;
    if (slides)
        layer_slide(s, cfg, layer);

    json_object *thetas = settings_find(s, "layer_rope_theta", NULL);
    bool has_rope = s->layer < json_length(thetas)
                        ? json_object_get_boolean(json_object_array_get_idx(thetas, s->layer))
                        : usually;
    if (!s->architecture && has_rope != slides)
        settings_unsupported(s, "a layer_rope_theta that does not follow layer_types");
}

static void configure_muse(struct settings *s, struct model_config *cfg)
{
    cfg->sliding.window = settings_count(s, "sliding_window", "attention.sliding_window", 2048);
    cfg->attention.rope = (struct rope){.scaling = ROPE_NONE};
    cfg->post_norm_eps = (float)settings_positive(s, "post_norm_eps", NULL, 1e-8);
    cfg->logit_scale = (float)settings_positive(s, "output_multiplier", "logit_scale", 0.19611613513818404);
    cfg->logit_softcap =
        (float)settings_positive(s, "final_logit_softcapping", "final_logit_softcapping", 20);
    /* The converter reorders each head's rows, and writes the gains out as tensors. */
    if (s->architecture) {
        cfg->attention.rope_style = ROPE_INTERLEAVED;
        cfg->attention.qk_norms = true;
    } else {
        cfg->attention.query_gain = (float)settings_positive(s, "qk_scale_factor", NULL, 3.87);
    }
}

const struct family muse_glimmer_family = {
    "muse_glimmer",
    "muse-glimmer",
    .defaults =
        {
            .max_positions = 131072,
            .rms_norm_eps = 1e-5F,
            .attention.kv_heads = 2,
            .attention.head_dim = 128,
            .norms_add_one = true,
            .plain_final_norm = true,
            .normed_embedding = true,
            .post_norms = true,
            .attention.gate_matrix = true,
            .checkpoint_names =
                {
                    [TENSOR_MIXER_POST_NORM] = "post_attention_layernorm",
                    [TENSOR_FEED_FORWARD_NORM] = "pre_feedforward_layernorm",
                },
        },
    .configure = configure_muse,
    .configure_layer = configure_layer,
};
