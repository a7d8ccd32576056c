/* OLMo 2 and OLMoE normalize queries and keys across all heads. OLMo 2 has norms after its blocks only. */
#include "model/families/family.h"

#define OLMO_DEFAULTS                                                                                        \
    .rms_norm_eps = 1e-5F, .attention.qk_norms = true, .attention.qk_norm_kind = QK_NORM_ALL_HEADS

static void configure_olmo2(struct settings *meta, struct model_config *cfg)
{
    cfg->no_pre_norms = cfg->post_norms = true;
    cfg->names[TENSOR_MIXER_POST_NORM].checkpoint = "post_attention_layernorm";
    settings_refuse(meta, NULL, "attention.sliding_window"); /* OLMo 3, which GGUF calls olmo2 too */
}

const struct family olmo2_family = {"olmo2", "olmo2", .defaults = {OLMO_DEFAULTS, .max_positions = 2048},
                                    .configure = configure_olmo2};

static void configure_olmoe(struct settings *meta, struct model_config *cfg)
{
    configure_experts(meta, cfg, cfg->mlp.intermediate_size);
    cfg->moe.norm_topk_prob = settings_flag(meta, "norm_topk_prob", "expert_weights_norm", false);
    settings_refuse(meta, "clip_qkv", "attention.clamp_kqv");
}

const struct family olmoe_family = {"olmoe", "olmoe", .defaults = {OLMO_DEFAULTS, .max_positions = 4096},
                                    .configure = configure_olmoe};
