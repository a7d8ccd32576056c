/* GLM turns half of each head. The dense models pair neighbours and fuse gate and up, and GLM-4-0414 adds
 * norms after its blocks. GLM-4.5 chooses experts by sigmoids, and has one more that every row takes. */
#include "model/families/family.h"

#define GLM_DEFAULTS                                                                                         \
    .max_positions = 131072, .rms_norm_eps = 1.5625e-7F, .attention.kv_heads = 2, .attention.head_dim = 128, \
    .attention.rope_style = ROPE_INTERLEAVED, .partial_rotary_factor = 0.5, .mlp.fused_gate_up = true

const struct family glm_family = {"glm", "chatglm", .defaults = {GLM_DEFAULTS}};

static void configure_glm4(struct settings *s, struct model_config *cfg)
{
    cfg->post_norms = true;
    cfg->checkpoint_names[TENSOR_FEED_FORWARD_POST_NORM] = "post_mlp_layernorm";
    /* The converter reorders the heads of the models that see images. */
    if (settings_find(s, NULL, "rope.dimension_sections"))
        cfg->attention.rope_style = ROPE_NEOX;
}

const struct family glm4_family = {"glm4", "glm4", .defaults = {GLM_DEFAULTS}, .configure = configure_glm4};

static void configure_moe(struct settings *s, struct model_config *cfg)
{
    configure_experts(s, cfg, moe_intermediate_size_of(s));
    configure_sigmoid_router(s, &cfg->moe);
    configure_shared_experts(s, &cfg->moe);
    cfg->dense_layers = settings_count_or_zero(s, "first_k_dense_replace", "leading_dense_block_count",
                                               s->architecture ? 0 : 1);
    cfg->attention.qk_norms =
        settings_flag(s, "use_qk_norm", NULL, catalog_find(s->catalog, "blk.0.attn_q_norm.weight"));
    cfg->gguf_names[TENSOR_FEED_FORWARD_NORM] = "post_attention_norm";
}

#define MOE_DEFAULTS .rms_norm_eps = 1e-5F, .attention.kv_heads = 8, .partial_rotary_factor = 0.5

const struct family glm4_moe_family = {
    "glm4_moe", "glm4moe", .defaults = {MOE_DEFAULTS, .max_positions = 131072}, .configure = configure_moe};

const struct family glm4v_moe_family = {"glm4v_moe", NULL, .defaults = {MOE_DEFAULTS, .max_positions = 65536},
                                        .configure = configure_moe};
