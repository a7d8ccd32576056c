/* Apertus: norms on queries and keys, and an MLP with an xIELU in place of a gate. */
#include "model/families/family.h"

static void configure_apertus(struct settings *s, struct model_config *cfg)
{
    static const char *const keys[XIELU_NUMBERS] = {"xielu.alpha_p", "xielu.alpha_n", "xielu.beta",
                                                    "xielu.eps"};
    for (size_t i = 0; s->architecture && i < XIELU_NUMBERS; i++) {
        cfg->mlp.xielu_lists[i] = json_member(s->object, keys[i]);
        if (json_length(cfg->mlp.xielu_lists[i]) != cfg->layer_count)
            settings_damaged(s, "%s does not list %u layers", keys[i], cfg->layer_count);
    }
    if (!s->architecture && !settings_find(s, "rope_scaling", NULL) &&
        !settings_find(s, "rope_parameters", NULL))
        settings_damaged(s, "the setting rope_scaling is missing");
    settings_refuse(s, "post_norm", NULL);
}

const struct family apertus_family = {
    "apertus",
    "apertus",
    .defaults =
        {
            .max_positions = 65536,
            .rms_norm_eps = 1e-5F,
            .attention.qk_norms = true,
            .mlp.form = MLP_XIELU,
            .attention.rope.theta = 1.2e7,
            .checkpoint_names =
                {
                    [TENSOR_MIXER_NORM] = "attention_layernorm",
                    [TENSOR_FEED_FORWARD_NORM] = "feedforward_layernorm",
                },
        },
    .configure = configure_apertus,
};
