/* gpt-oss: attention sinks, a window on every other layer, and experts with biases and a clamped gate. */
#include "model/families/family.h"

static void require_value(struct settings *s, const char *key, float value)
{
    if ((float)settings_positive(s, key, NULL, value) != value)
        settings_unsupported(s, "a %s other than %g", key, value);
}

static void describe_gpt_oss(struct settings *s, struct description *d)
{
    d->window = settings_count(s, "sliding_window", "attention.sliding_window", 128);
    describe_layer_types(s, d, "sliding_attention", 2);
    d->qkv_biases = d->output_bias = settings_flag(s, "attention_bias", NULL, true);
    if (s->architecture) /* most files have no key for it */
        d->ropes[REACH_ALL].whole_ramp = d->ropes[REACH_WINDOW].whole_ramp =
            settings_flag(s, NULL, "rope.scaling.yarn_truncate", false);
    else if (!settings_find(s, "rope_scaling", NULL) && !settings_find(s, "rope_parameters", NULL))
        settings_damaged(s, "the setting rope_scaling is missing");

    describe_experts(s, d,
                     settings_layer_count(s, "intermediate_size", "expert_feed_forward_length", REQUIRED));
    /* MLX takes gate and up apart, as GGUF does. */
    d->transposed_experts =
        !s->architecture && !catalog_find(s->catalog, "model.layers.0.mlp.experts.gate_proj.weight");
    require_value(s, "swiglu_alpha", CLAMPED_SLOPE);
    require_value(s, "swiglu_limit", CLAMPED_LIMIT);
}

const struct family gpt_oss_family = {
    "gpt_oss",
    "gpt-oss",
    {
        .context = 131072,
        .norm_epsilon = 1e-5F,
        .head_size = 64,
        .sinks = true,
        .ropes[REACH_ALL].base = 150000,
        .activation = ACTIVATION_CLAMPED_SILU,
        .renormalize_experts = true,
        .expert_biases = true,
        .checkpoint_names[TENSOR_ROUTER] = "mlp.router",
        .checkpoint_names[TENSOR_EXPERTS_GATE_UP] =
            "mlp.experts.gate_up_proj$|mlp.experts.gate_up_proj_blocks",
        .checkpoint_names[TENSOR_EXPERTS_GATE] = "mlp.experts.gate_proj",
        .checkpoint_names[TENSOR_EXPERTS_UP] = "mlp.experts.up_proj",
        .checkpoint_names[TENSOR_EXPERTS_DOWN] = "mlp.experts.down_proj$|mlp.experts.down_proj_blocks",
        .gguf_names[TENSOR_FEED_FORWARD_NORM] = "post_attention_norm",
    },
    describe_gpt_oss,
};
