/* DeepSeek-V3 and its kin: latent attention, and after some dense layers, experts beside a shared one. */
#include "model/families/family.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* GGUF once gave the heads' sizes under the usual keys, and now gives the latent's there. */
static uint32_t gguf_size(struct settings *s, const char *key, const char *old_key)
{
    return settings_count(s, NULL, settings_find(s, NULL, key) ? key : old_key, REQUIRED);
}

static void configure_latent(struct settings *s, struct model_config *cfg)
{
    struct rope *rope = &cfg->attention.rope;
    rope->dims = settings_count(s, "qk_rope_head_dim", "rope.dimension_count", REQUIRED);

    cfg->attention.kv_lora_rank = settings_count(s, "kv_lora_rank", "attention.kv_lora_rank", REQUIRED);
    cfg->attention.q_lora_rank = settings_count(s, "q_lora_rank", "attention.q_lora_rank", 0);
    if (s->architecture) {
        cfg->attention.qk_nope_head_dim =
            gguf_size(s, "attention.key_length_mla", "attention.key_length") - rope->dims;
        cfg->attention.v_head_dim = gguf_size(s, "attention.value_length_mla", "attention.value_length");
    } else {
        cfg->attention.qk_nope_head_dim = settings_count(s, "qk_nope_head_dim", NULL, REQUIRED);
        cfg->attention.v_head_dim = settings_count(s, "v_head_dim", NULL, REQUIRED);
    }
    cfg->attention.kv_heads = 1;
    cfg->attention.head_dim = cfg->attention.kv_lora_rank + rope->dims;
    cfg->attention.scale =
        (float)(pow(1 + rope->yarn_mscale, 2) / sqrt(cfg->attention.qk_nope_head_dim + rope->dims));
    cfg->attention.rope_style =
        settings_flag(s, "rope_interleave", NULL, true) ? ROPE_INTERLEAVED : ROPE_NEOX;

    settings_refuse(s, NULL, "attention.temperature_scale");
    /* llama.cpp puts it into the scale of the scores as well. */
    if (settings_positive(s, NULL, "rope.scaling.attn_factor", 1) != 1)
        settings_refuse(s, NULL, "rope.scaling.attn_factor");
}

static void configure_mixture(struct settings *s, struct model_config *cfg, uint32_t dense)
{
    configure_latent(s, cfg);
    dense = settings_count_or_zero(s, "first_k_dense_replace", "leading_dense_block_count", dense);
    if (dense >= cfg->layer_count)
        return;
    configure_experts(s, cfg, moe_intermediate_size_of(s));
    configure_shared_experts(s, &cfg->moe);
    cfg->dense_layers = dense;
    if (settings_count(s, "moe_layer_freq", NULL, 1) != 1)
        settings_refuse(s, "moe_layer_freq", NULL);
}

/* Only the Lite model's router, which is a plain softmax. */
static void configure_softmax_router(struct settings *s, struct model_config *cfg)
{
    cfg->moe.norm_topk_prob = settings_flag(s, NULL, "expert_weights_norm", false);
    settings_refuse(s, "norm_topk_prob", NULL);
    if (settings_positive(s, "routed_scaling_factor", "expert_weights_scale", 1) != 1)
        settings_refuse(s, "routed_scaling_factor", "expert_weights_scale");
    if (settings_count(s, "n_group", NULL, 0) > 1)
        settings_refuse(s, "n_group", NULL);
}

static void configure_v2(struct settings *s, struct model_config *cfg)
{
    configure_mixture(s, cfg, 0);
    configure_softmax_router(s, cfg);
}

/* GGUF has one name for them all. A file that names no router has a sigmoid if it has a bias for it. */
static bool has_softmax(struct settings *s, const struct model_config *cfg)
{
    char name[64];
    snprintf(name, sizeof name, "blk.%u.exp_probs_b.bias", cfg->layer_count - 1);
    return s->architecture &&
           settings_count(s, NULL, "expert_gating_func",
                          catalog_find(s->catalog, name) ? GGUF_SIGMOID : GGUF_SOFTMAX) == GGUF_SOFTMAX;
}

static void configure_v3(struct settings *s, struct model_config *cfg)
{
    configure_mixture(s, cfg, s->architecture ? 0 : 3);
    if (!cfg->moe.experts)
        return;
    /* The class's defaults. GGUF leaves these out where they do nothing. */
    if (!s->architecture) {
        cfg->moe.routed_scaling_factor = 2.5F;
        cfg->moe.groups = 8;
        cfg->moe.active_groups = 4;
    }
    if (has_softmax(s, cfg))
        configure_softmax_router(s, cfg);
    else
        configure_sigmoid_router(s, &cfg->moe);
}

/* GLM-4.7-Flash. */
static void configure_lite(struct settings *s, struct model_config *cfg)
{
    configure_mixture(s, cfg, 1);
    cfg->moe.routed_scaling_factor = 1.8F;
    configure_sigmoid_router(s, &cfg->moe);
}

static void configure_lite_layer(struct settings *s, const struct model_config *cfg,
                                 struct layer_config *layer)
{
    json_object *types = settings_find(s, "mlp_layer_types", NULL);
    if (!cfg->moe.experts || s->layer >= json_length(types))
        return;
    const char *type = json_object_get_string(json_object_array_get_idx(types, s->layer));
    layer->blocks[FEED_FORWARD] = type && strcmp(type, "sparse") == 0 ? BLOCK_MOE : BLOCK_MLP;
}

const struct family deepseek_v3_family = {"deepseek_v3", "deepseek2", .defaults = {.max_positions = 4096},
                                          .configure = configure_v3};
const struct family deepseek_v2_family = {"deepseek_v2", "deepseek2", .defaults = {.max_positions = 2048},
                                          .configure = configure_v2};
const struct family kimi_k2_family = {"kimi_k2", "deepseek2", .defaults = {.max_positions = 4096},
                                      .configure = configure_v3};
const struct family kimi_k25_family = {"kimi_k25", "deepseek2", .defaults = {.max_positions = 4096},
                                       .configure = configure_v3};
const struct family glm4_moe_lite_family = {
    "glm4_moe_lite", "deepseek2", .defaults = {.max_positions = 202752, .rms_norm_eps = 1e-5F},
    .configure = configure_lite, .configure_layer = configure_lite_layer};
const struct family youtu_family = {"youtu", "deepseek2",
                                    .defaults = {.max_positions = 131072, .tie_embeddings = true},
                                    .configure = configure_latent};
const struct family youtu_llm_family = {"youtu_llm", "deepseek2",
                                        .defaults = {.max_positions = 131072, .tie_embeddings = true},
                                        .configure = configure_latent};
