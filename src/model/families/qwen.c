/* Qwen2 has biases on queries, keys and values. Qwen3 has norms on queries and keys, and may have experts. */
#include "model/families/family.h"

static void configure_window(struct settings *s, struct model_config *cfg)
{
    if (settings_flag(s, "use_sliding_window", NULL, false))
        cfg->sliding.window = settings_count(s, "sliding_window", NULL, 0);
}

static void configure_dense_layer(struct settings *s, const struct model_config *cfg,
                                  struct layer_config *layer)
{
    bool given = json_object_is_type(settings_find(s, "max_window_layers", NULL), json_type_int);
    uint32_t first = given ? settings_count(s, "max_window_layers", NULL, 0) : 28;
    bool slides = cfg->sliding.window && s->layer >= first;
    if (settings_find(s, "layer_types", NULL))
        slides = layer_has_type(s, cfg, "sliding_attention", 1);
    if (slides)
        layer_slide(s, cfg, layer);
}

const struct family qwen2_family = {"qwen2", "qwen2",
                                    .defaults = {.max_positions = 32768, .attention.qkv_biases = true},
                                    .configure = configure_window, .configure_layer = configure_dense_layer};

const struct family mimo_family = {"mimo", "qwen2",
                                   .defaults = {.max_positions = 32768, .attention.qkv_biases = true},
                                   .configure = configure_window, .configure_layer = configure_dense_layer};

const struct family qwen3_family = {
    "qwen3", "qwen3",
    .defaults = {.max_positions = 32768, .attention.head_dim = 128, .attention.qk_norms = true},
    .configure = configure_window, .configure_layer = configure_dense_layer};

static void configure_moe(struct settings *settings, struct model_config *cfg)
{
    configure_window(settings, cfg);
    configure_experts(settings, cfg, moe_intermediate_size_of(settings));
    cfg->moe.norm_topk_prob =
        settings_flag(settings, "norm_topk_prob", "expert_weights_norm", settings->architecture != NULL);
}

static void configure_moe_layer(struct settings *s, const struct model_config *cfg,
                                struct layer_config *layer)
{
    layer_slide_if_windowed(s, cfg, layer);
    if ((s->layer + 1) % settings_count(s, "decoder_sparse_step", NULL, 1) ||
        settings_lists_layer(s, "mlp_only_layers"))
        layer->blocks[FEED_FORWARD] = BLOCK_MLP;
}

const struct family qwen3_moe_family = {"qwen3_moe", "qwen3moe",
                                        .defaults = {.max_positions = 32768, .attention.qk_norms = true},
                                        .configure = configure_moe, .configure_layer = configure_moe_layer};
