/* The list of families, and the parts of a config that several of them read alike. */
#include "model/families/family.h"

#include <string.h>

static const struct family *const families[] = {
    &apertus_family,   &deepseek_v3_family, &deepseek_v2_family,    &glm4_moe_lite_family,
    &kimi_k2_family,   &kimi_k25_family,    &youtu_family,          &youtu_llm_family,
    &ernie4_5_family,  &gemma3_family,      &gemma4_family,         &gemma4_unified_family,
    &glm_family,       &glm4_family,        &glm4_moe_family,       &glm4v_moe_family,
    &gpt_oss_family,   &granitemoe_family,  &helium_family,         &hunyuan_family,
    &lfm2_family,      &lfm2_vl_family,     &lfm2_moe_family,       &llama_family,
    &internlm3_family, &mistral_family,     &mixtral_family,        &muse_glimmer_family,
    &nanbeige_family,  &nemotron_h_family,  &nemotron_h_moe_family, &olmo2_family,
    &olmoe_family,     &phi3_family,        &qwen2_family,          &mimo_family,
    &qwen3_family,     &qwen3_moe_family,   &qwen3_5_family,        &qwen3_5_moe_family,
    &seed_oss_family,  &telechat3_family,
};

const struct family *family_at(size_t index)
{
    return index < COUNT_OF(families) ? families[index] : NULL;
}

const struct family *family_find(const struct catalog *catalog, sl_error *error)
{
    bool gguf = catalog->format == FORMAT_GGUF;
    const char *key = gguf ? "general.architecture" : "model_type";
    const char *wanted = json_string(catalog->settings, key);
    if (!wanted) {
        error_set(error, SL_ERROR_FORMAT, "%s has no %s%s; download the whole model again", catalog->path,
                  gguf ? "" : "config.json with a ", key);
        return NULL;
    }
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        const char *name = gguf ? families[i]->architecture : families[i]->model_type;
        if (!name || !text_starts_with(wanted, name))
            continue;
        const char *suffix = wanted + strlen(name);
        if (!*suffix || (!gguf && text_equals(suffix, "_text")))
            return families[i];
    }
    error_set(
        error, SL_ERROR_UNSUPPORTED,
        "%s: the model family '%.60s' is not supported%s; use one that `sluice models --families` lists",
        catalog->path, wanted, gguf ? " from GGUF" : "");
    return NULL;
}

void require_rope_scaling(struct settings *meta)
{
    if (!meta->architecture && !rope_parameters_of(meta))
        settings_damaged(meta, "the setting rope_scaling is missing");
}

/* Layers */

bool require_layer_list(struct settings *meta, const struct model_config *cfg, const char *key, size_t length)
{
    if (length != cfg->layer_count)
        settings_damaged(meta, "%s does not list %u layers", key, cfg->layer_count);
    return length == cfg->layer_count;
}

bool layer_has_tensor(const struct settings *meta, uint32_t layer, const char *gguf_name)
{
    return catalog_find(meta->catalog, phrase("blk.%u.%s", layer, gguf_name).text);
}

bool layer_has_type(struct settings *meta, const struct model_config *cfg, const char *type, uint32_t period)
{
    json_object *types = settings_find(meta, "layer_types", "attention.sliding_window_pattern");
    if (!types || (meta->architecture && !json_length(types))) {
        period = settings_count(meta, NULL, "attention.sliding_window_pattern", period);
        return (meta->layer + 1) % period != 0;
    }
    const char *key = meta->architecture ? "sliding_window_pattern" : "layer_types";
    if (!require_layer_list(meta, cfg, key, json_length(types)))
        return false;
    json_object *entry = json_object_array_get_idx(types, meta->layer);
    if (meta->architecture)
        return json_object_get_boolean(entry);
    const char *name = entry ? json_object_get_string(entry) : "null";
    if (!text_equals(name, type) && !text_equals(name, "full_attention"))
        settings_unsupported(meta, "a layer of type '%.40s'", name);
    return text_equals(name, type);
}

/* Experts */

/* The first of these keys that config.json has, or else the last. */
static const char *key_in_use(const struct settings *meta, const char *const *names)
{
    while (names[1] && !settings_find(meta, *names, NULL))
        names++;
    return *names;
}

void configure_experts(struct settings *meta, struct model_config *cfg, uint32_t intermediate_size)
{
    static const char *const all[] = {"num_experts", "n_routed_experts", "num_local_experts", NULL};
    static const char *const active[] = {"top_k_experts", "num_experts_per_tok", NULL};
    cfg->moe.experts = settings_count(meta, key_in_use(meta, all), "expert_count", REQUIRED);
    cfg->moe.active_experts =
        settings_layer_count(meta, key_in_use(meta, active), "expert_used_count", REQUIRED);
    cfg->moe.intermediate_size = intermediate_size;
}

static void configure_groups(struct settings *meta, struct moe_config *moe)
{
    uint32_t groups = settings_count(meta, "n_group", "expert_group_count", moe->groups);
    moe->active_groups = settings_count(meta, "topk_group", "expert_group_used_count", moe->active_groups);
    moe->groups = groups > 1 && moe->active_groups != groups ? groups : 0;
    if (!moe->groups)
        return;
    uint64_t size = moe->experts / groups;
    if (moe->experts % groups || size < 2 || moe->active_groups > groups ||
        moe->active_groups * size < moe->active_experts)
        settings_damaged(meta, "%u of %u experts cannot be chosen from %u of %u groups", moe->active_experts,
                         moe->experts, moe->active_groups, groups);
    if (groups > EXPERT_GROUP_LIMIT)
        settings_unsupported(meta, "a router with %u groups", groups);
}

void configure_sigmoid_router(struct settings *meta, struct moe_config *moe)
{
    moe->router = ROUTER_SIGMOID;
    moe->score_bias = true;
    moe->routed_scaling_factor =
        (float)settings_positive(meta, "routed_scaling_factor", "expert_weights_scale",
                                 moe->routed_scaling_factor ? moe->routed_scaling_factor : 1);
    moe->norm_topk_prob = settings_flag(meta, "norm_topk_prob", "expert_weights_norm",
                                        !meta->architecture || moe->norm_topk_prob);
    if (settings_count(meta, NULL, "expert_gating_func", GGUF_SIGMOID) != GGUF_SIGMOID ||
        !text_equals(settings_text(meta, "scoring_func", NULL, "sigmoid"), "sigmoid"))
        settings_unsupported(meta, "%s other than the sigmoid",
                             meta->architecture ? "an expert_gating_func" : "a scoring_func");
    configure_groups(meta, moe);
}

void configure_shared_experts(struct settings *meta, struct moe_config *moe)
{
    uint64_t shared = settings_count_or_zero(meta, "n_shared_experts", "expert_shared_count", 1);
    moe->shared_intermediate_size = (uint32_t)MIN(shared * moe->intermediate_size, UINT32_MAX);
}

uint32_t moe_intermediate_size_of(struct settings *meta)
{
    return settings_layer_count(meta, "moe_intermediate_size", "expert_feed_forward_length", REQUIRED);
}
