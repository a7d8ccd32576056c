/* Granite MoE: Llama with experts and four multipliers. */
#include "model/families/family.h"

static void configure_granite(struct settings *meta, struct model_config *cfg)
{
    llama_family.configure(meta, cfg);
    configure_experts(meta, cfg, cfg->mlp.intermediate_size);
    cfg->embedding_scale = (float)settings_positive(meta, "embedding_multiplier", "embedding_scale", 1);
    cfg->residual_scale = (float)settings_positive(meta, "residual_multiplier", "residual_scale", 1);
    cfg->attention.scale = (float)settings_positive(meta, "attention_multiplier", "attention.scale",
                                                    meta->architecture ? cfg->attention.scale : 1);
    cfg->logit_scale = (float)(1 / settings_positive(meta, "logits_scaling", "logit_scale", 1));
    settings_refuse(meta, "shared_intermediate_size", "expert_shared_feed_forward_length");
}

const struct family granitemoe_family = {
    "granitemoe",
    "granitemoe",
    .defaults.max_positions = 2048,
    .defaults.moe.norm_topk_prob = true,
    .defaults.names[TENSOR_ROUTER].checkpoint = "block_sparse_moe.router.layer|block_sparse_moe.router",
    .defaults.names[TENSOR_EXPERTS_GATE_UP].checkpoint =
        "block_sparse_moe.input_linear|block_sparse_moe.experts.gate_up_proj",
    .defaults.names[TENSOR_EXPERTS_GATE].checkpoint = "block_sparse_moe.switch_mlp.gate_proj",
    .defaults.names[TENSOR_EXPERTS_UP].checkpoint = "block_sparse_moe.switch_mlp.up_proj",
    .defaults.names[TENSOR_EXPERTS_DOWN].checkpoint =
        ("block_sparse_moe.output_linear|block_sparse_moe.experts.down_proj|"
         "block_sparse_moe.switch_mlp.down_proj"),
    .configure = configure_granite,
};
