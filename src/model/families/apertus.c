/* Apertus: QK norms, and an ungated MLP with the xIELU activation. */
#include "model/families/family.h"

static void configure_apertus(struct settings *meta, struct model_config *cfg)
{
    static const char *const keys[XIELU_PARAMS] = {"xielu.alpha_p", "xielu.alpha_n", "xielu.beta",
                                                   "xielu.eps"};
    for (size_t i = 0; meta->architecture && i < XIELU_PARAMS; i++) {
        cfg->mlp.xielu_lists[i] = json_member(meta->object, keys[i]);
        require_layer_list(meta, cfg, keys[i], json_length(cfg->mlp.xielu_lists[i]));
    }
    require_rope_scaling(meta);
    settings_refuse(meta, "post_norm", NULL);
}

const struct family apertus_family = {
    "apertus",
    "apertus",
    .defaults.max_positions = 65536,
    .defaults.rms_norm_eps = 1e-5F,
    .defaults.attention.qk_norms = true,
    .defaults.mlp.form = MLP_XIELU,
    .defaults.attention.rope.theta = 1.2e7,
    .defaults.names[TENSOR_MIXER_NORM].checkpoint = "attention_layernorm",
    .defaults.names[TENSOR_FEED_FORWARD_NORM].checkpoint = "feedforward_layernorm",
    .configure = configure_apertus,
};
