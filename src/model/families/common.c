/* The settings that several families share. */
#include "model/families/family.h"

#include "base/arith.h"

#include <string.h>

void configure_names(struct model_config *cfg, const struct renaming *names, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        cfg->gguf_names[names[i].role] = names[i].gguf;
        cfg->checkpoint_names[names[i].role] = names[i].checkpoint;
    }
}

void configure_layer_types(struct settings *settings, struct model_config *cfg, const char *usual,
                           uint32_t period)
{
    json_object *types = settings_find(settings, "layer_types", "attention.sliding_window_pattern");
    if (settings->architecture && !json_length(types)) {
        period = settings_count(settings, NULL, "attention.sliding_window_pattern", period);
        types = NULL;
    }
    if (types && json_length(types) != cfg->layer_count) {
        settings_damaged(settings, "%s does not list %u layers",
                         settings->architecture ? "sliding_window_pattern" : "layer_types", cfg->layer_count);
        return;
    }
    for (uint32_t i = 0; i < cfg->layer_count; i++) {
        json_object *entry = types ? json_object_array_get_idx(types, i) : NULL;
        bool full = types ? !json_object_get_boolean(entry) : (i + 1) % period == 0;
        const char *type = full ? "full_attention" : usual;
        if (types && !settings->architecture)
            type = entry ? json_object_get_string(entry) : "null";
        if (strcmp(type, "full_attention") == 0)
            cfg->layers[i].attn_kind = ATTN_FULL;
        else if (strcmp(type, usual) != 0)
            settings_unsupported(settings, "a layer of type '%.40s'", type);
        else if (strcmp(type, "linear_attention") == 0)
            cfg->layers[i].blocks[MIXER] = BLOCK_GATED_DELTANET;
        else if (strcmp(type, "conv") == 0)
            cfg->layers[i].blocks[MIXER] = BLOCK_SHORT_CONV;
        else
            cfg->layers[i].attn_kind = ATTN_SLIDING;
    }
}

/* The first of these names that the settings have, or else the last. */
static const char *name_in_use(const struct settings *settings, const char *const *names)
{
    while (names[1] && !settings_find(settings, *names, NULL))
        names++;
    return *names;
}

void configure_experts(struct settings *settings, struct model_config *cfg, uint32_t width)
{
    static const char *const all[] = {"num_experts", "n_routed_experts", "num_local_experts", NULL};
    static const char *const active[] = {"top_k_experts", "num_experts_per_tok", NULL};
    cfg->experts = settings_count(settings, name_in_use(settings, all), "expert_count", REQUIRED);
    cfg->active_experts =
        settings_layer_count(settings, name_in_use(settings, active), "expert_used_count", REQUIRED);
    cfg->moe_intermediate_size = width;
    for (uint32_t i = 0; i < cfg->layer_count; i++)
        cfg->layers[i].blocks[FEED_FORWARD] = BLOCK_MOE;
}

void configure_dense_layers(struct model_config *cfg, uint32_t count)
{
    for (uint32_t i = 0; i < MIN(count, cfg->layer_count); i++)
        cfg->layers[i].blocks[FEED_FORWARD] = BLOCK_MLP;
}

static void configure_groups(struct settings *s, struct model_config *cfg)
{
    uint32_t groups = settings_count(s, "n_group", "expert_group_count", cfg->expert_groups);
    cfg->active_groups = settings_count(s, "topk_group", "expert_group_used_count", cfg->active_groups);
    cfg->expert_groups = groups > 1 && cfg->active_groups != groups ? groups : 0;
    if (!cfg->expert_groups)
        return;
    uint64_t size = cfg->experts / groups;
    if (cfg->experts % groups || size < 2 || cfg->active_groups > groups ||
        cfg->active_groups * size < cfg->active_experts)
        settings_damaged(s, "%u of %u experts cannot be chosen from %u of %u groups", cfg->active_experts,
                         cfg->experts, cfg->active_groups, groups);
    if (groups > EXPERT_GROUP_LIMIT)
        settings_unsupported(s, "a router with %u groups", groups);
}

void configure_sigmoid_router(struct settings *s, struct model_config *cfg)
{
    cfg->sigmoid_weight = (float)settings_positive(s, "routed_scaling_factor", "expert_weights_scale",
                                                   cfg->sigmoid_weight ? cfg->sigmoid_weight : 1);
    cfg->norm_topk_prob =
        settings_flag(s, "norm_topk_prob", "expert_weights_norm", !s->architecture || cfg->norm_topk_prob);
    if (settings_count(s, NULL, "expert_gating_func", GGUF_SIGMOID) != GGUF_SIGMOID ||
        strcmp(settings_text(s, "scoring_func", NULL, "sigmoid"), "sigmoid") != 0)
        settings_unsupported(s, "%s other than the sigmoid",
                             s->architecture ? "an expert_gating_func" : "a scoring_func");
    configure_groups(s, cfg);
}

void configure_shared_experts(struct settings *s, struct model_config *cfg)
{
    uint64_t shared = settings_count_or_zero(s, "n_shared_experts", "expert_shared_count", 1);
    cfg->shared_intermediate_size = (uint32_t)MIN(shared * cfg->moe_intermediate_size, UINT32_MAX);
}

uint32_t moe_intermediate_size_of(struct settings *settings)
{
    return settings_layer_count(settings, "moe_intermediate_size", "expert_feed_forward_length", REQUIRED);
}

void configure_window(struct model_config *cfg, uint32_t width, uint32_t first)
{
    cfg->window = width;
    for (uint32_t i = first; width && i < cfg->layer_count; i++)
        cfg->layers[i].attn_kind = ATTN_SLIDING;
}
