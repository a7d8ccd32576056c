/* Llama, and Mistral and Mixtral, which GGUF files call Llama too. */
#include "model/families/family.h"

#include <string.h>

static void configure_mixtral(struct settings *settings, struct model_config *cfg)
{
    cfg->family = "mixtral";
    cfg->sliding.window = settings_count(settings, "sliding_window", "attention.sliding_window", 0);
    configure_experts(settings, cfg, cfg->mlp.intermediate_size);
    cfg->moe.norm_topk_prob = true;
}

const struct family mixtral_family = {
    "mixtral",
    "llama",
    .defaults =
        {
            .max_positions = 131072,
            .rms_norm_eps = 1e-5F,
            .attention.kv_heads = 8,
            .attention.rope.theta = 1e6,
            .checkpoint_names =
                {
                    [TENSOR_ROUTER] = "block_sparse_moe.gate|mlp.gate",
                    [TENSOR_EXPERTS_GATE] =
                        "block_sparse_moe.experts.#.w1|block_sparse_moe.switch_mlp.gate_proj",
                    [TENSOR_EXPERTS_UP] = "block_sparse_moe.experts.#.w3|block_sparse_moe.switch_mlp.up_proj",
                    [TENSOR_EXPERTS_DOWN] = ("block_sparse_moe.experts.#.w2|mlp.experts.down_proj|"
                                             "block_sparse_moe.switch_mlp.down_proj"),
                },
        },
    .configure = configure_mixtral,
    .configure_layer = layer_slide_if_windowed,
};

static void configure_llama(struct settings *settings, struct model_config *cfg)
{
    /* The converter reorders each head's rows so that RoPE pairs neighbours. */
    if (settings->architecture)
        cfg->attention.rope_style = ROPE_INTERLEAVED;
    if (settings->architecture && cfg->attention.rope.dims != cfg->attention.head_dim)
        settings_unsupported(settings, "a rope.dimension_count of %u in heads of size %u",
                             cfg->attention.rope.dims, cfg->attention.head_dim);
    cfg->sliding.window = settings_count(settings, NULL, "attention.sliding_window", 0);
    if (strcmp(cfg->family, "llama") == 0 && settings_count(settings, NULL, "expert_count", 0))
        configure_mixtral(settings, cfg);
}

const struct family llama_family = {"llama", "llama", .defaults = {.max_positions = 2048},
                                    .configure = configure_llama, .configure_layer = layer_slide_if_windowed};

static void configure_mistral(struct settings *settings, struct model_config *cfg)
{
    /* Null switches the window off, but leaving it out does not. */
    bool given = json_object_object_get_ex(settings->object, "sliding_window", NULL);
    cfg->sliding.window = given ? settings_count(settings, "sliding_window", NULL, 0) : 4096;
}

static void configure_mistral_layer(struct settings *s, const struct model_config *cfg,
                                    struct layer_config *layer)
{
    if (cfg->sliding.window && layer_has_type(s, cfg, "sliding_attention", UINT32_MAX))
        layer_slide(s, cfg, layer);
}

const struct family mistral_family = {
    "mistral", "llama", .defaults = {.max_positions = 131072, .attention.kv_heads = 8},
    .configure = configure_mistral, .configure_layer = configure_mistral_layer};
