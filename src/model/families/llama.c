/* Llama, and Mistral and Mixtral, which GGUF files call Llama too. */
#include "model/families/family.h"

#include <string.h>

static void configure_mixtral(struct settings *settings, struct model_config *cfg)
{
    cfg->family = "mixtral";
    configure_window(cfg, settings_count(settings, "sliding_window", "attention.sliding_window", 0), 0);
    configure_experts(settings, cfg, cfg->intermediate_size);
    cfg->norm_topk_prob = true;
}

const struct family mixtral_family = {
    "mixtral",
    "llama",
    {
        .max_positions = 131072,
        .rms_norm_eps = 1e-5F,
        .kv_heads = 8,
        .ropes[ATTN_FULL].theta = 1e6,
        .checkpoint_names =
            {
                [TENSOR_ROUTER] = "block_sparse_moe.gate|mlp.gate",
                [TENSOR_EXPERTS_GATE] = "block_sparse_moe.experts.#.w1|block_sparse_moe.switch_mlp.gate_proj",
                [TENSOR_EXPERTS_UP] = "block_sparse_moe.experts.#.w3|block_sparse_moe.switch_mlp.up_proj",
                [TENSOR_EXPERTS_DOWN] = ("block_sparse_moe.experts.#.w2|mlp.experts.down_proj|"
                                         "block_sparse_moe.switch_mlp.down_proj"),
            },
    },
    configure_mixtral,
};

static void configure_llama(struct settings *settings, struct model_config *cfg)
{
    /* The converter reorders each head's rows so that RoPE pairs neighbours. */
    if (settings->architecture)
        cfg->rope_style = ROPE_INTERLEAVED;
    if (settings->architecture && cfg->ropes[ATTN_FULL].dims != cfg->head_dim)
        settings_unsupported(settings, "a rope.dimension_count of %u in heads of size %u",
                             cfg->ropes[ATTN_FULL].dims, cfg->head_dim);
    configure_window(cfg, settings_count(settings, NULL, "attention.sliding_window", 0), 0);
    if (strcmp(cfg->family, "llama") == 0 && settings_count(settings, NULL, "expert_count", 0))
        configure_mixtral(settings, cfg);
}

const struct family llama_family = {"llama", "llama", {.max_positions = 2048}, configure_llama};

static void configure_mistral(struct settings *settings, struct model_config *cfg)
{
    /* Null switches the window off, but leaving it out does not. */
    bool given = json_object_object_get_ex(settings->object, "sliding_window", NULL);
    configure_window(cfg, given ? settings_count(settings, "sliding_window", NULL, 0) : 4096, 0);
    if (cfg->window)
        configure_layer_types(settings, cfg, "sliding_attention", UINT32_MAX);
}

const struct family mistral_family = {
    "mistral", "llama", {.max_positions = 131072, .kv_heads = 8}, configure_mistral};
