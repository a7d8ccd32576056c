/* gpt-oss: attention sinks, a window on every other layer, and experts with biases and a clamped gate. */
#include "model/families/family.h"

static void require_value(struct settings *s, const char *key, float value)
{
    if ((float)settings_positive(s, key, NULL, value) != value)
        settings_unsupported(s, "a %s other than %g", key, value);
}

static void configure_gpt_oss(struct settings *s, struct model_config *cfg)
{
    cfg->sliding.window = settings_count(s, "sliding_window", "attention.sliding_window", 128);

    cfg->attention.qkv_biases = cfg->attention.output_bias = settings_flag(s, "attention_bias", NULL, true);
    if (s->architecture) /* most files have no key for it */
        cfg->attention.rope.whole_ramp = cfg->sliding.rope.whole_ramp =
            settings_flag(s, NULL, "rope.scaling.yarn_truncate", false);
    else if (!settings_find(s, "rope_scaling", NULL) && !settings_find(s, "rope_parameters", NULL))
        settings_damaged(s, "the setting rope_scaling is missing");

    configure_experts(s, cfg,
                      settings_layer_count(s, "intermediate_size", "expert_feed_forward_length", REQUIRED));
    /* MLX takes gate and up apart, as GGUF does. */
    cfg->moe.transposed =
        !s->architecture && !catalog_find(s->catalog, "model.layers.0.mlp.experts.gate_proj.weight");
    require_value(s, "swiglu_alpha", CLAMPED_SLOPE);
    require_value(s, "swiglu_limit", CLAMPED_LIMIT);
}

static void configure_layer(struct settings *s, const struct model_config *cfg, struct layer_config *layer)
{
    if (layer_has_type(s, cfg, "sliding_attention", 2))
        layer_slide(s, cfg, layer);
}

const struct family gpt_oss_family = {
    "gpt_oss",
    "gpt-oss",
    .defaults =
        {
            .max_positions = 131072,
            .rms_norm_eps = 1e-5F,
            .attention.head_dim = 64,
            .attention.sinks = true,
            .attention.rope.theta = 150000,
            .mlp.activation = ACTIVATION_CLAMPED_SILU,
            .moe.norm_topk_prob = true,
            .moe.biases = true,
            .checkpoint_names[TENSOR_ROUTER] = "mlp.router",
            .checkpoint_names[TENSOR_EXPERTS_GATE_UP] =
                "mlp.experts.gate_up_proj$|mlp.experts.gate_up_proj_blocks",
            .checkpoint_names[TENSOR_EXPERTS_GATE] = "mlp.experts.gate_proj",
            .checkpoint_names[TENSOR_EXPERTS_UP] = "mlp.experts.up_proj",
            .checkpoint_names[TENSOR_EXPERTS_DOWN] = "mlp.experts.down_proj$|mlp.experts.down_proj_blocks",
            .gguf_names[TENSOR_FEED_FORWARD_NORM] = "post_attention_norm",
        },
    .configure = configure_gpt_oss,
    .configure_layer = configure_layer,
};
