/* Qwen3.5: three Gated DeltaNet layers to each layer of gated attention. Its mixture weighs a shared expert
 * by a sigmoid. */
#include "model/families/family.h"

#include "base/path.h"

/* MLX adds the one to the norms as it converts a model. The only sign of that is the shape that it gives the
 * convolutions, with the taps in the middle. */
static bool is_from_mlx(const struct catalog *catalog)
{
    for (const struct tensor *t = catalog->tensors; t && t < catalog->tensors + catalog->tensor_count; t++)
        if (path_ends_with(t->name, "linear_attn.conv1d.weight"))
            return t->rank == 3 && t->shape[1] > 1;
    return false;
}

static void configure_mixers(struct settings *s, struct model_config *cfg)
{
    static const char listed[] = "attention.recurrent_layers";
    configure_layer_types(s, cfg, "linear_attention",
                          settings_count(s, "full_attention_interval", "full_attention_interval", 4));
    for (uint32_t i = 0; settings_find(s, NULL, listed) && i < cfg->layer_count; i++)
        cfg->layers[i].blocks[MIXER] =
            settings_layer_has(s, listed, i) ? BLOCK_GATED_DELTANET : BLOCK_ATTENTION;
}

static void configure_qwen3_5(struct settings *s, struct model_config *cfg)
{
    configure_mixers(s, cfg);
    uint32_t value_heads = settings_count(s, "linear_num_value_heads", "ssm.time_step_rank", 32);
    cfg->ssm = (struct ssm_shape){
        .rule = SSM_GATED_DELTA,
        .key_heads = settings_count(s, "linear_num_key_heads", "ssm.group_count", 16),
        .value_heads = value_heads,
        .key_dim = settings_count(s, "linear_key_head_dim", "ssm.state_size", 128),
        .value_dim = s->architecture ? settings_count(s, NULL, "ssm.inner_size", REQUIRED) / value_heads
                                     : settings_count(s, "linear_value_head_dim", NULL, 128),
        /* The converter reorders the value heads. */
        .tiled = settings_flag(s, NULL, "ssm.v_head_reordered", s->architecture != NULL),
        .negative_rates = s->architecture != NULL,
    };
    cfg->conv_kernel = settings_count(s, "linear_conv_kernel_dim", "ssm.conv_kernel", 4);
    cfg->gguf_names[TENSOR_FEED_FORWARD_NORM] = "post_attention_norm";
    cfg->norms_add_one = !is_from_mlx(s->catalog);
}

#define QWEN3_5_DEFAULTS                                                                                     \
    .max_positions = 32768, .head_dim = 256, .partial_rotary_factor = 0.25, .norms_add_one = true,           \
    .qk_norms = true, .attention_gate = true

const struct family qwen3_5_family = {"qwen3_5", "qwen35", {QWEN3_5_DEFAULTS}, configure_qwen3_5};

static void configure_moe(struct settings *s, struct model_config *cfg)
{
    configure_qwen3_5(s, cfg);
    configure_experts(s, cfg, moe_intermediate_size_of(s));
    cfg->shared_intermediate_size =
        settings_count(s, "shared_expert_intermediate_size", "expert_shared_feed_forward_length", REQUIRED);
    cfg->norm_topk_prob = cfg->weighted_shared = true;
    cfg->checkpoint_names[TENSOR_SHARED_GATE] = "mlp.shared_expert.gate_proj";
    cfg->checkpoint_names[TENSOR_SHARED_UP] = "mlp.shared_expert.up_proj";
    cfg->checkpoint_names[TENSOR_SHARED_DOWN] = "mlp.shared_expert.down_proj";
}

const struct family qwen3_5_moe_family = {
    "qwen3_5_moe", "qwen35moe", {QWEN3_5_DEFAULTS, .intermediate_size = NO_MLP}, configure_moe};
