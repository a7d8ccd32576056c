/* OLMo 2 and OLMoE normalize queries and keys across all heads. OLMo 2 has norms after its blocks only. */
#include "model/families/family.h"

#define OLMO_DEFAULTS .norm_epsilon = 1e-5F, .qk_norms = true, .qk_norm_place = NORM_ROWS

/* GGUF calls OLMo 3 by the same name, and that has a window. */
static void describe_olmo2(struct settings *s, struct description *d)
{
    d->raw_inputs = d->post_norms = true;
    d->checkpoint_names[TENSOR_MIXER_POST_NORM] = "post_attention_layernorm";
    settings_refuse(s, NULL, "attention.sliding_window");
}

const struct family olmo2_family = {"olmo2", "olmo2", {OLMO_DEFAULTS, .context = 2048}, describe_olmo2};

static void describe_olmoe(struct settings *s, struct description *d)
{
    describe_experts(s, d, d->mlp_width);
    d->renormalize_experts = settings_flag(s, "norm_topk_prob", "expert_weights_norm", false);
    settings_refuse(s, "clip_qkv", "attention.clamp_kqv");
}

const struct family olmoe_family = {"olmoe", "olmoe", {OLMO_DEFAULTS, .context = 4096}, describe_olmoe};
