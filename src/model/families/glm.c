/* GLM turns half of each head. The dense models pair neighbours and fuse gate and up, and GLM-4-0414 adds
 * norms after its blocks. GLM-4.5 chooses experts by sigmoids, and has one more that every row takes. */
#include "model/families/family.h"

#define GLM_DEFAULTS                                                                                         \
    .context = 131072, .norm_epsilon = 1.5625e-7F, .kv_heads = 2, .head_size = 128,                          \
    .pairing = PAIRING_NEIGHBOURS, .rope_share = 0.5, .fused_gate_up = true

const struct family glm_family = {"glm", "chatglm", {GLM_DEFAULTS}, NULL};

static void describe_glm4(struct settings *s, struct description *d)
{
    d->post_norms = true;
    d->checkpoint_names[TENSOR_FEED_FORWARD_POST_NORM] = "post_mlp_layernorm";
    /* The converter reorders the heads of the models that see images. */
    if (settings_find(s, NULL, "rope.dimension_sections"))
        d->pairing = PAIRING_HALVES;
}

const struct family glm4_family = {"glm4", "glm4", {GLM_DEFAULTS}, describe_glm4};

static void describe_moe(struct settings *s, struct description *d)
{
    describe_experts(s, d, expert_width_of(s));
    describe_sigmoid_router(s, d);
    describe_shared_experts(s, d);
    describe_dense_layers(
        d, settings_count_or_zero(s, "first_k_dense_replace", "leading_dense_block_count", !s->architecture));
    d->qk_norms = settings_flag(s, "use_qk_norm", NULL, catalog_find(s->catalog, "blk.0.attn_q_norm.weight"));
    d->gguf_names[TENSOR_FEED_FORWARD_NORM] = "post_attention_norm";
}

#define MOE_DEFAULTS .norm_epsilon = 1e-5F, .kv_heads = 8, .rope_share = 0.5

const struct family glm4_moe_family = {
    "glm4_moe", "glm4moe", {MOE_DEFAULTS, .context = 131072}, describe_moe};

const struct family glm4v_moe_family = {"glm4v_moe", NULL, {MOE_DEFAULTS, .context = 65536}, describe_moe};
