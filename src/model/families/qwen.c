/* Qwen2 has biases on queries, keys and values. Qwen3 has norms on queries and keys, and may have experts. */
#include "model/families/family.h"

static uint32_t window_of(struct settings *settings)
{
    bool used = settings_flag(settings, "use_sliding_window", NULL, false);
    return used ? settings_count(settings, "sliding_window", NULL, 0) : 0;
}

static void configure_dense(struct settings *settings, struct model_config *cfg)
{
    bool from_first = json_object_is_type(settings_find(settings, "max_window_layers", NULL), json_type_int);
    configure_window(cfg, window_of(settings),
                     from_first ? settings_count(settings, "max_window_layers", NULL, 0) : 28);
    if (settings_find(settings, "layer_types", NULL))
        configure_layer_types(settings, cfg, "sliding_attention", 1);
}

const struct family qwen2_family = {
    "qwen2", "qwen2", {.max_positions = 32768, .qkv_biases = true}, configure_dense};

const struct family mimo_family = {
    "mimo", "qwen2", {.max_positions = 32768, .qkv_biases = true}, configure_dense};

const struct family qwen3_family = {
    "qwen3", "qwen3", {.max_positions = 32768, .head_dim = 128, .qk_norms = true}, configure_dense};

static void configure_moe(struct settings *settings, struct model_config *cfg)
{
    configure_window(cfg, window_of(settings), 0);
    configure_experts(settings, cfg, moe_intermediate_size_of(settings));
    cfg->norm_topk_prob =
        settings_flag(settings, "norm_topk_prob", "expert_weights_norm", settings->architecture != NULL);

    uint32_t step = settings_count(settings, "decoder_sparse_step", NULL, 1);
    for (uint32_t i = 0; i < cfg->layer_count; i++)
        if ((i + 1) % step)
            cfg->layers[i].blocks[FEED_FORWARD] = BLOCK_MLP;
    json_object *dense = settings_find(settings, "mlp_only_layers", NULL);
    for (size_t i = 0; json_object_is_type(dense, json_type_array) && i < json_object_array_length(dense);
         i++) {
        uint64_t layer = (uint64_t)json_object_get_int64(json_object_array_get_idx(dense, i));
        if (layer < cfg->layer_count)
            cfg->layers[layer].blocks[FEED_FORWARD] = BLOCK_MLP;
    }
}

const struct family qwen3_moe_family = {
    "qwen3_moe", "qwen3moe", {.max_positions = 32768, .qk_norms = true}, configure_moe};
