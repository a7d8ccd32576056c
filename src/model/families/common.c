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

bool layer_has_type(struct settings *s, const struct model_config *cfg, const char *type, uint32_t period)
{
    json_object *types = settings_find(s, "layer_types", "attention.sliding_window_pattern");
    if (!types || (s->architecture && !json_length(types)))
        return (s->layer + 1) % settings_count(s, NULL, "attention.sliding_window_pattern", period) != 0;
    if (json_length(types) != cfg->layer_count) {
        settings_damaged(s, "%s does not list %u layers",
                         s->architecture ? "sliding_window_pattern" : "layer_types", cfg->layer_count);
        return false;
    }
    json_object *entry = json_object_array_get_idx(types, s->layer);
    if (s->architecture)
        return json_object_get_boolean(entry);
    const char *name = entry ? json_object_get_string(entry) : "null";
    if (strcmp(name, type) != 0 && strcmp(name, "full_attention") != 0)
        settings_unsupported(s, "a layer of type '%.40s'", name);
    return strcmp(name, type) == 0;
}

void layer_slide(struct settings *s, const struct model_config *cfg, struct layer_config *layer)
{
    struct attention_config *attention = &layer->attention;
    if (!cfg->sliding.window)
        settings_damaged(s, "layer %u slides, but there is no sliding_window", s->layer);
    attention->window = cfg->sliding.window;
    attention->rope = cfg->sliding.rope;
    if (cfg->sliding.kv_heads)
        attention->kv_heads = cfg->sliding.kv_heads;
    if (cfg->sliding.head_dim)
        attention->head_dim = cfg->sliding.head_dim;
}

void layer_slide_if_windowed(struct settings *s, const struct model_config *cfg, struct layer_config *layer)
{
    if (cfg->sliding.window)
        layer_slide(s, cfg, layer);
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
    cfg->moe.experts = settings_count(settings, name_in_use(settings, all), "expert_count", REQUIRED);
    cfg->moe.active_experts =
        settings_layer_count(settings, name_in_use(settings, active), "expert_used_count", REQUIRED);
    cfg->moe.intermediate_size = width;
}

static void configure_groups(struct settings *s, struct moe_config *moe)
{
    uint32_t groups = settings_count(s, "n_group", "expert_group_count", moe->groups);
    moe->active_groups = settings_count(s, "topk_group", "expert_group_used_count", moe->active_groups);
    moe->groups = groups > 1 && moe->active_groups != groups ? groups : 0;
    if (!moe->groups)
        return;
    uint64_t size = moe->experts / groups;
    if (moe->experts % groups || size < 2 || moe->active_groups > groups ||
        moe->active_groups * size < moe->active_experts)
        settings_damaged(s, "%u of %u experts cannot be chosen from %u of %u groups", moe->active_experts,
                         moe->experts, moe->active_groups, groups);
    if (groups > EXPERT_GROUP_LIMIT)
        settings_unsupported(s, "a router with %u groups", groups);
}

void configure_sigmoid_router(struct settings *s, struct moe_config *moe)
{
    moe->router = ROUTER_SIGMOID;
    moe->score_bias = true;
    moe->routed_scaling_factor =
        (float)settings_positive(s, "routed_scaling_factor", "expert_weights_scale",
                                 moe->routed_scaling_factor ? moe->routed_scaling_factor : 1);
    moe->norm_topk_prob =
        settings_flag(s, "norm_topk_prob", "expert_weights_norm", !s->architecture || moe->norm_topk_prob);
    if (settings_count(s, NULL, "expert_gating_func", GGUF_SIGMOID) != GGUF_SIGMOID ||
        strcmp(settings_text(s, "scoring_func", NULL, "sigmoid"), "sigmoid") != 0)
        settings_unsupported(s, "%s other than the sigmoid",
                             s->architecture ? "an expert_gating_func" : "a scoring_func");
    configure_groups(s, moe);
}

void configure_shared_experts(struct settings *s, struct moe_config *moe)
{
    uint64_t shared = settings_count_or_zero(s, "n_shared_experts", "expert_shared_count", 1);
    moe->shared_intermediate_size = (uint32_t)MIN(shared * moe->intermediate_size, UINT32_MAX);
}

uint32_t moe_intermediate_size_of(struct settings *settings)
{
    return settings_layer_count(settings, "moe_intermediate_size", "expert_feed_forward_length", REQUIRED);
}
