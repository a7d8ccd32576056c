/* OLMo 2 and OLMoE normalize queries and keys across all heads. OLMo 2 has norms after its blocks only. */
#include "model/families/family.h"

#define OLMO_DEFAULTS                                                                                        \
    .rms_norm_eps = 1e-5F, .attention.qk_norms = true, .attention.qk_norm_place = QK_NORM_ALL_HEADS

/* GGUF calls OLMo 3 by the same name, and that has a window. */
static void configure_olmo2(struct settings *s, struct model_config *cfg)
{
    cfg->no_pre_norms = cfg->post_norms = true;
    cfg->checkpoint_names[TENSOR_MIXER_POST_NORM] = "post_attention_layernorm";
    settings_refuse(s, NULL, "attention.sliding_window");
}

const struct family olmo2_family = {"olmo2", "olmo2", .defaults = {OLMO_DEFAULTS, .max_positions = 2048},
                                    .configure = configure_olmo2};

static void configure_olmoe(struct settings *s, struct model_config *cfg)
{
    configure_experts(s, cfg, cfg->mlp.intermediate_size);
    cfg->moe.norm_topk_prob = settings_flag(s, "norm_topk_prob", "expert_weights_norm", false);
    settings_refuse(s, "clip_qkv", "attention.clamp_kqv");
}

const struct family olmoe_family = {"olmoe", "olmoe", .defaults = {OLMO_DEFAULTS, .max_positions = 4096},
                                    .configure = configure_olmoe};
