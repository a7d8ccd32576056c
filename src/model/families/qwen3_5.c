/* Qwen3.5: three Gated DeltaNet layers to each layer of gated attention. Its MoE has a shared expert with a
 * sigmoid gate. */
#include "model/families/family.h"

#include "base/file.h"

/* MLX adds the one to the norms' gains as it converts a model. The only sign of such a model is the shape of
 * its convolutions: [columns, kernel_size, 1]. */
static bool is_from_mlx(const struct catalog *catalog)
{
    for (const struct tensor *t = catalog->tensors; t && t < catalog->tensors + catalog->tensor_count; t++)
        if (path_ends_with(t->name, "linear_attn.conv1d.weight"))
            return t->rank == 3 && t->shape[1] > 1;
    return false;
}

static void configure_layer(struct settings *meta, const struct model_config *cfg, struct layer_config *layer)
{
    static const char listed[] = "attention.recurrent_layers";
    uint32_t period = settings_count(meta, "full_attention_interval", "full_attention_interval", 4);
    if (settings_find(meta, NULL, listed) ? settings_layer_has(meta, listed)
                                          : layer_has_type(meta, cfg, "linear_attention", period))
        layer->blocks[MIXER] = BLOCK_GATED_DELTANET;
}

static void configure_qwen3_5(struct settings *meta, struct model_config *cfg)
{
    uint32_t value_heads = settings_count(meta, "linear_num_value_heads", "ssm.time_step_rank", 32);
    cfg->recurrent.ssm = (struct ssm_shape){
        .rule = SSM_GATED_DELTA,
        .key_heads = settings_count(meta, "linear_num_key_heads", "ssm.group_count", 16),
        .value_heads = value_heads,
        .key_dim = settings_count(meta, "linear_key_head_dim", "ssm.state_size", 128),
        .value_dim = meta->architecture ? settings_count(meta, NULL, "ssm.inner_size", REQUIRED) / value_heads
                                        : settings_count(meta, "linear_value_head_dim", NULL, 128),
        /* GGUF's converter reorders the value heads. */
        .tiled = settings_flag(meta, NULL, "ssm.v_head_reordered", meta->architecture != NULL),
        .negative_rates = meta->architecture != NULL,
    };
    cfg->recurrent.conv_kernel = settings_count(meta, "linear_conv_kernel_dim", "ssm.conv_kernel", 4);
    cfg->names[TENSOR_FEED_FORWARD_NORM].gguf = "post_attention_norm";
    cfg->norms_add_one = !is_from_mlx(meta->catalog);
}

#define QWEN3_5_DEFAULTS                                                                                     \
    .max_positions = 32768, .attention.head_dim = 256, .partial_rotary_factor = 0.25,                        \
    .attention.qk_norms = true, .attention.fused_gate = true

const struct family qwen3_5_family = {"qwen3_5", "qwen35", .defaults = {QWEN3_5_DEFAULTS},
                                      .configure = configure_qwen3_5, .configure_layer = configure_layer};

static void configure_moe(struct settings *meta, struct model_config *cfg)
{
    configure_qwen3_5(meta, cfg);
    configure_experts(meta, cfg, moe_intermediate_size_of(meta));
    cfg->moe.shared_intermediate_size = settings_count(meta, "shared_expert_intermediate_size",
                                                       "expert_shared_feed_forward_length", REQUIRED);
    cfg->moe.norm_topk_prob = cfg->moe.shared_gate = true;
    cfg->names[TENSOR_SHARED_GATE].checkpoint = "mlp.shared_expert.gate_proj";
    cfg->names[TENSOR_SHARED_UP].checkpoint = "mlp.shared_expert.up_proj";
    cfg->names[TENSOR_SHARED_DOWN].checkpoint = "mlp.shared_expert.down_proj";
}

/* These have no MLP, so their metadata may have no intermediate_size. Any default makes it optional. */
const struct family qwen3_5_moe_family = {"qwen3_5_moe", "qwen35moe",
                                          .defaults = {QWEN3_5_DEFAULTS, .mlp.intermediate_size = 1},
                                          .configure = configure_moe, .configure_layer = configure_layer};
