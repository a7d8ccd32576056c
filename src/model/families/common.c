/* The settings that several families share. */
#include "model/families/family.h"

#include "base/arith.h"

#include <string.h>

void describe_names(struct description *d, const struct renaming *names, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        d->gguf_names[names[i].role] = names[i].gguf;
        d->checkpoint_names[names[i].role] = names[i].checkpoint;
    }
}

void describe_layer_types(struct settings *settings, struct description *d, const char *usual,
                          uint32_t period)
{
    json_object *types = settings_find(settings, "layer_types", "attention.sliding_window_pattern");
    if (settings->architecture && !json_length(types)) {
        period = settings_count(settings, NULL, "attention.sliding_window_pattern", period);
        types = NULL;
    }
    if (types && json_length(types) != d->layer_count) {
        settings_damaged(settings, "%s does not list %u layers",
                         settings->architecture ? "sliding_window_pattern" : "layer_types", d->layer_count);
        return;
    }
    for (uint32_t i = 0; i < d->layer_count; i++) {
        json_object *entry = types ? json_object_array_get_idx(types, i) : NULL;
        bool full = types ? !json_object_get_boolean(entry) : (i + 1) % period == 0;
        const char *type = full ? "full_attention" : usual;
        if (types && !settings->architecture)
            type = entry ? json_object_get_string(entry) : "null";
        if (strcmp(type, "full_attention") == 0)
            d->layers[i].reach = REACH_ALL;
        else if (strcmp(type, usual) != 0)
            settings_unsupported(settings, "a layer of type '%.40s'", type);
        else if (strcmp(type, "linear_attention") == 0)
            d->layers[i].blocks[MIXER] = BLOCK_DELTA;
        else if (strcmp(type, "conv") == 0)
            d->layers[i].blocks[MIXER] = BLOCK_SHORT_CONVOLUTION;
        else
            d->layers[i].reach = REACH_WINDOW;
    }
}

/* The first of these names that the settings have, or else the last. */
static const char *name_in_use(const struct settings *settings, const char *const *names)
{
    while (names[1] && !settings_find(settings, *names, NULL))
        names++;
    return *names;
}

void describe_experts(struct settings *settings, struct description *d, uint32_t width)
{
    static const char *const all[] = {"num_experts", "n_routed_experts", "num_local_experts", NULL};
    static const char *const active[] = {"top_k_experts", "num_experts_per_tok", NULL};
    d->experts = settings_count(settings, name_in_use(settings, all), "expert_count", REQUIRED);
    d->active_experts =
        settings_layer_count(settings, name_in_use(settings, active), "expert_used_count", REQUIRED);
    d->expert_width = width;
    for (uint32_t i = 0; i < d->layer_count; i++)
        d->layers[i].blocks[FEED_FORWARD] = BLOCK_EXPERTS;
}

void describe_dense_layers(struct description *d, uint32_t count)
{
    for (uint32_t i = 0; i < MIN(count, d->layer_count); i++)
        d->layers[i].blocks[FEED_FORWARD] = BLOCK_MLP;
}

static void describe_groups(struct settings *s, struct description *d)
{
    uint32_t groups = settings_count(s, "n_group", "expert_group_count", d->expert_groups);
    d->active_groups = settings_count(s, "topk_group", "expert_group_used_count", d->active_groups);
    d->expert_groups = groups > 1 && d->active_groups != groups ? groups : 0;
    if (!d->expert_groups)
        return;
    uint64_t size = d->experts / groups;
    if (d->experts % groups || size < 2 || d->active_groups > groups ||
        d->active_groups * size < d->active_experts)
        settings_damaged(s, "%u of %u experts cannot be chosen from %u of %u groups", d->active_experts,
                         d->experts, d->active_groups, groups);
    if (groups > EXPERT_GROUP_LIMIT)
        settings_unsupported(s, "a router with %u groups", groups);
}

void describe_sigmoid_router(struct settings *s, struct description *d)
{
    d->sigmoid_weight = (float)settings_positive(s, "routed_scaling_factor", "expert_weights_scale",
                                                 d->sigmoid_weight ? d->sigmoid_weight : 1);
    d->renormalize_experts =
        settings_flag(s, "norm_topk_prob", "expert_weights_norm", !s->architecture || d->renormalize_experts);
    if (settings_count(s, NULL, "expert_gating_func", GGUF_SIGMOID) != GGUF_SIGMOID ||
        strcmp(settings_text(s, "scoring_func", NULL, "sigmoid"), "sigmoid") != 0)
        settings_unsupported(s, "%s other than the sigmoid",
                             s->architecture ? "an expert_gating_func" : "a scoring_func");
    describe_groups(s, d);
}

void describe_shared_experts(struct settings *s, struct description *d)
{
    uint64_t shared = settings_count_or_zero(s, "n_shared_experts", "expert_shared_count", 1);
    d->shared_width = (uint32_t)MIN(shared * d->expert_width, UINT32_MAX);
}

uint32_t expert_width_of(struct settings *settings)
{
    return settings_layer_count(settings, "moe_intermediate_size", "expert_feed_forward_length", REQUIRED);
}

void describe_window(struct description *d, uint32_t width, uint32_t first)
{
    d->window = width;
    for (uint32_t i = first; width && i < d->layer_count; i++)
        d->layers[i].reach = REACH_WINDOW;
}
