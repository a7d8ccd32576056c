/* Muse Glimmer: gated attention, with RoPE on its windowed layers alone, and norms on both sides of a block.
 */
#include "model/families/family.h"

static void configure_layers(struct settings *s, struct model_config *cfg)
{
    cfg->window = settings_count(s, "sliding_window", "attention.sliding_window", 2048);
    configure_layer_types(s, cfg, "sliding_attention", 4);
    /* Unless they are listed, the global layers are counted from the last. */
    for (uint32_t i = 0; !s->architecture && !settings_find(s, "layer_types", NULL) && i < cfg->layer_count;
         i++)
        cfg->layers[i].attn_kind = (cfg->layer_count - 1 - i) % 4 ? ATTN_SLIDING : ATTN_FULL;

    json_object *bases = settings_find(s, "layer_rope_theta", NULL);
    for (uint32_t i = 0; !s->architecture && i < cfg->layer_count; i++) {
        bool turns = i < json_length(bases) ? json_object_get_boolean(json_object_array_get_idx(bases, i))
                                            : (cfg->layer_count - 1 - i) % 4 != 0;
        if (turns != (cfg->layers[i].attn_kind == ATTN_SLIDING))
            settings_unsupported(s, "a layer_rope_theta that does not follow layer_types");
    }
    cfg->ropes[ATTN_FULL] = (struct rope){.scaling = ROPE_NONE};
}

static void configure_muse(struct settings *s, struct model_config *cfg)
{
    configure_layers(s, cfg);
    cfg->post_norm_eps = (float)settings_positive(s, "post_norm_eps", NULL, 1e-8);
    cfg->logit_scale = (float)settings_positive(s, "output_multiplier", "logit_scale", 0.19611613513818404);
    cfg->logit_softcap =
        (float)settings_positive(s, "final_logit_softcapping", "final_logit_softcapping", 20);
    /* The converter reorders each head's rows, and writes the gains out as tensors. */
    if (s->architecture) {
        cfg->rope_style = ROPE_INTERLEAVED;
        cfg->qk_norms = true;
    } else {
        cfg->query_gain = (float)settings_positive(s, "qk_scale_factor", NULL, 3.87);
    }
}

const struct family muse_glimmer_family = {
    "muse_glimmer",
    "muse-glimmer",
    {
        .max_positions = 131072,
        .rms_norm_eps = 1e-5F,
        .kv_heads = 2,
        .head_dim = 128,
        .norms_add_one = true,
        .plain_final_norm = true,
        .normed_embedding = true,
        .post_norms = true,
        .gate_matrix = true,
        .checkpoint_names =
            {
                [TENSOR_MIXER_POST_NORM] = "post_attention_layernorm",
                [TENSOR_FEED_FORWARD_NORM] = "pre_feedforward_layernorm",
            },
    },
    configure_muse,
};
