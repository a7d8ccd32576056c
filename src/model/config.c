#include "base/arith.h"
#include "model/families/family.h"

#include <math.h>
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

/* Within these, no product of sizes and rows overflows 32 bits where it has to fit in them. */
enum { HEAD_LIMIT = 1024, WIDTH_LIMIT = 1 << 20, EXPERT_LIMIT = 1 << 14, ACTIVE_EXPERT_LIMIT = 256 };

static const char *name_of(const struct family *family, enum format format)
{
    return format == FORMAT_GGUF ? family->architecture : family->model_type;
}

static const struct family *find_family(const struct catalog *catalog, sl_error *error)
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
        const char *name = name_of(families[i], catalog->format);
        const char *rest = name && strncmp(wanted, name, strlen(name)) == 0 ? wanted + strlen(name) : NULL;
        if (rest && (!*rest || (!gguf && strcmp(rest, "_text") == 0)))
            return families[i];
    }
    error_set(
        error, SL_ERROR_UNSUPPORTED,
        "%s: the model family '%.60s' is not supported%s; use one that `sluice models --families` lists",
        catalog->path, wanted, gguf ? " from GGUF" : "");
    return NULL;
}

static int64_t default_or(uint32_t family_default, int64_t otherwise)
{
    return family_default ? family_default : otherwise;
}

static void read_sizes(struct settings *s, struct model_config *cfg)
{
    cfg->layer_count = settings_count(
        s, "num_hidden_layers", "block_count",
        default_or((uint32_t)json_length(settings_find(s, "layers_block_type", NULL)), REQUIRED));
    /* GGUF counts the layers that predict later tokens, which do not run. */
    cfg->layer_count -= MIN(settings_count(s, NULL, "nextn_predict_layers", 0), cfg->layer_count - 1);
    if (cfg->layer_count > LAYER_LIMIT) {
        settings_unsupported(s, "a depth of %u layers", cfg->layer_count);
        cfg->layer_count = 1;
    }
    for (uint32_t i = 0; i < cfg->layer_count; i++)
        cfg->layers[i] = (struct layer_config){{BLOCK_ATTENTION, BLOCK_MLP}, .attn_kind = ATTN_FULL};
    cfg->hidden_size = settings_count(s, "hidden_size", "embedding_length", REQUIRED);
    cfg->intermediate_size = settings_layer_count(s, "intermediate_size", "feed_forward_length",
                                                  default_or(cfg->intermediate_size, REQUIRED));
    cfg->max_positions = settings_count(s, "max_position_embeddings", "context_length", cfg->max_positions);
    cfg->heads = settings_layer_count(s, "num_attention_heads", "attention.head_count",
                                      default_or(cfg->heads, REQUIRED));
    cfg->kv_heads = settings_layer_count(s, "num_key_value_heads", "attention.head_count_kv",
                                         default_or(cfg->kv_heads, cfg->heads));
    cfg->head_dim =
        settings_count(s, "head_dim", "attention.key_length",
                       default_or(s->architecture ? 0 : cfg->head_dim, cfg->hidden_size / cfg->heads));
}

static void read_activation(struct settings *s, struct model_config *cfg)
{
    /* Gemma has both keys, and means the first. */
    const char *name = settings_text(
        s, "hidden_activation", NULL,
        cfg->activation == ACTIVATION_GELU_TANH ? NULL : settings_text(s, "hidden_act", NULL, NULL));
    /* gpt-oss names an activation that it does not use. */
    if (!name || cfg->activation == ACTIVATION_CLAMPED_SILU ||
        (cfg->mlp_form == MLP_XIELU && strcmp(name, "xielu") == 0))
        return;
    if (cfg->mlp_form == MLP_XIELU)
        settings_unsupported(s, "the activation '%.40s' without a gate", name);
    else if (strcmp(name, "silu") == 0 || strcmp(name, "swish") == 0)
        cfg->activation = ACTIVATION_SILU;
    else if (strcmp(name, "gelu_pytorch_tanh") == 0 || strcmp(name, "gelu_new") == 0)
        cfg->activation = ACTIVATION_GELU_TANH;
    else
        settings_unsupported(s, "the activation '%.40s'", name);
}

static void read_rope(struct settings *s, struct model_config *cfg)
{
    struct rope *rope = &cfg->ropes[ATTN_FULL];
    rope->theta = settings_positive(s, "rope_theta", "rope.freq_base", rope->theta ? rope->theta : 1e4);
    double share = fmin(settings_positive(s, "partial_rotary_factor", NULL,
                                          cfg->partial_rotary_factor ? cfg->partial_rotary_factor : 1),
                        2);
    rope->dims = settings_count(s, NULL, "rope.dimension_count", (int64_t)(cfg->head_dim * share));
    rope->original_context = cfg->max_positions;
    json_object *scaling = settings_find(s, "rope_scaling", NULL);
    configure_rope(s, scaling ? scaling : settings_find(s, "rope_parameters", NULL), cfg->head_dim, rope);
    struct rope *windowed = &cfg->ropes[ATTN_SLIDING];
    *windowed = *rope;
    windowed->theta = settings_positive(s, NULL, "rope.freq_base_swa", rope->theta);
    windowed->dims = settings_count(s, NULL, "rope.dimension_count_swa", rope->dims);
    /* YaRN is switched on by editing the config, and people leave the old limit in place. */
    if (rope->scaling == ROPE_YARN)
        cfg->max_positions =
            (uint32_t)fmax(cfg->max_positions, fmin(rope->original_context * rope->factor, 1 << 28));
}

static void read_shared(struct settings *s, struct model_config *cfg)
{
    read_sizes(s, cfg);
    read_activation(s, cfg);
    read_rope(s, cfg);
    cfg->rms_norm_eps = (float)settings_positive(s, "rms_norm_eps", "attention.layer_norm_rms_epsilon",
                                                 cfg->rms_norm_eps ? cfg->rms_norm_eps : 1e-6);
    cfg->tie_embeddings = settings_flag(s, "tie_word_embeddings", NULL, cfg->tie_embeddings);
    cfg->qkv_biases |= settings_flag(s, "attention_bias", NULL, false);
    cfg->embedding_scale = cfg->residual_scale = cfg->logit_scale = 1;
    cfg->attention_scale = (float)(1 / sqrt(cfg->head_dim));
}

static void check_heads(struct settings *s, const char *kind, uint32_t heads, uint32_t shared, uint32_t size)
{
    if (heads % shared || !size)
        settings_damaged(s, "%u %s heads of size %u cannot share %u key heads", heads, kind, size, shared);
    if (heads > HEAD_LIMIT || size > HEAD_DIM_LIMIT)
        settings_unsupported(s, "a layer with %u %s heads of size %u", heads, kind, size);
}

static void check_attention(struct settings *s, const struct model_config *cfg)
{
    for (enum attn_kind attn_kind = 0; attn_kind < ATTN_KINDS; attn_kind++) {
        uint32_t size = head_dim_of(cfg, attn_kind), columns = cfg->ropes[attn_kind].dims;
        check_heads(s, "attention", cfg->heads, kv_heads_of(cfg, attn_kind), size);
        if ((!columns && cfg->ropes[attn_kind].scaling != ROPE_NONE) || columns % 2 || columns > size)
            settings_damaged(s, "RoPE cannot turn %u columns of %u", columns, size);
    }
    bool lent[ATTN_KINDS] = {0};
    for (uint32_t i = 0; i < cfg->layer_count; i++) {
        struct layer_config layer = cfg->layers[i];
        if (layer.attn_kind == ATTN_SLIDING && !cfg->window)
            settings_damaged(s, "layer %u slides, but there is no sliding_window", i);
        if (layer.shares_kv && !lent[layer.attn_kind])
            settings_damaged(s, "layer %u shares keys and values, but no layer of its type has any", i);
        lent[layer.attn_kind] = true;
    }
    if (!cfg->window_head_dim)
        settings_refuse(s, "per_layer_config", NULL);
}

/* The description has one count for all the layers of a kind, where GGUF may list each layer's. */
static void check_layer_lists(struct settings *s, const struct model_config *cfg)
{
    for (uint32_t i = 0; i < stored_layer_count(cfg); i++) {
        struct layer_config layer = cfg->layers[i];
        if (layer_attends(layer))
            settings_expect_in_layer(s, "attention.head_count", i, cfg->heads);
        if (layer.blocks[MIXER] == BLOCK_ATTENTION && !layer.shares_kv)
            settings_expect_in_layer(s, "attention.head_count_kv", i, kv_heads_of(cfg, layer.attn_kind));
        if (layer.blocks[FEED_FORWARD] == BLOCK_MLP)
            settings_expect_in_layer(s, "feed_forward_length", i,
                                     layer.shares_kv ? cfg->shared_kv_intermediate_size
                                                     : cfg->intermediate_size);
        if (layer.blocks[FEED_FORWARD] == BLOCK_MOE) {
            settings_expect_in_layer(s, "expert_used_count", i, cfg->active_experts);
            settings_expect_in_layer(s, "expert_feed_forward_length", i, cfg->moe_intermediate_size);
        }
    }
}

static void check(struct settings *s, const struct model_config *cfg)
{
    check_attention(s, cfg);
    check_layer_lists(s, cfg);
    if (cfg->kv_lora_rank) {
        check_heads(s, "latent", cfg->heads, 1, cfg->qk_nope_head_dim);
        check_heads(s, "latent", cfg->heads, 1, cfg->v_head_dim);
    }
    if (cfg->ssm.value_heads) {
        check_heads(s, "recurrent", cfg->ssm.value_heads, cfg->ssm.key_heads, cfg->ssm.key_dim);
        check_heads(s, "recurrent", cfg->ssm.value_heads, cfg->ssm.key_heads, cfg->ssm.value_dim);
    }
    if (cfg->conv_kernel > CONV_KERNEL_LIMIT)
        settings_unsupported(s, "a convolution of %u taps", cfg->conv_kernel);
    if (MAX(cfg->hidden_size, MAX(cfg->moe_intermediate_size, cfg->shared_intermediate_size)) > WIDTH_LIMIT ||
        MAX(cfg->intermediate_size, cfg->shared_kv_intermediate_size) > WIDTH_LIMIT ||
        MAX(cfg->q_lora_rank, cfg->moe_latent_size) > WIDTH_LIMIT ||
        (uint64_t)cfg->per_layer_embed_size * cfg->layer_count > WIDTH_LIMIT)
        settings_unsupported(s, "a width above %d", WIDTH_LIMIT);
    if (cfg->active_experts > cfg->experts)
        settings_damaged(s, "%u of only %u experts are to be active", cfg->active_experts, cfg->experts);
    if (cfg->experts > EXPERT_LIMIT || cfg->active_experts > ACTIVE_EXPERT_LIMIT)
        settings_unsupported(s, "a layer with %u of %u experts active", cfg->active_experts, cfg->experts);
    if (!cfg->experts && settings_count(s, NULL, "expert_count", 0) > 1)
        settings_refuse(s, NULL, "expert_count");
    /* llama.cpp groups the experts of any router, and Sluice only those of a sigmoid. */
    if (cfg->experts && !cfg->sigmoid_weight && settings_count(s, NULL, "expert_group_count", 0) > 1)
        settings_refuse(s, NULL, "expert_group_count");
}

static void refuse_quantization(struct settings *s)
{
    const char *method = json_string(settings_find(s, "quantization_config", NULL), "quant_method");
    if (method)
        settings_unsupported(s, "a quantization_config with the method '%.40s'", method);
    settings_refuse(s, "quantization_config", NULL);
    settings_refuse(s, "quantization", NULL);
}

bool config_read_as(const struct family *family, struct settings settings, struct model_config *config)
{
    *config = family->defaults;
    config->family = family->model_type;
    refuse_quantization(&settings);
    /* A multimodal checkpoint runs its text model. */
    bool tied_outside = settings_flag(&settings, "tie_word_embeddings", NULL, settings.architecture != NULL);
    json_object *text = settings_find(&settings, "text_config", NULL);
    if (text)
        settings.object = text;

    read_shared(&settings, config);
    config->tie_embeddings |= tied_outside;
    if (family->configure)
        family->configure(&settings, config);
    check(&settings, config);
    return !settings.failed;
}

/* Such weights need each product's input rotated too, and nothing in their names or shapes shows it. */
static void refuse_rotation(struct settings *s)
{
    static const char key[] = "prism.hadamard.version", file[] = "hadamard_packing.json";
    bool in_gguf = json_member(s->object, key);
    if (in_gguf || catalog_has_file(s->catalog, file))
        settings_unsupported(s, "a Hadamard rotation of the weights (%s)", in_gguf ? key : file);
}

/* Encoders share their decoders' architectures. */
static void refuse_encoder(struct settings *s)
{
    json_object *both_ways = settings_find(s, "use_bidirectional_attention", NULL);
    if (json_object_is_type(both_ways, json_type_boolean))
        settings_refuse(s, "use_bidirectional_attention", NULL);
    if (!settings_flag(s, "is_causal", "attention.causal", true))
        settings_unsupported(s, "attention that is not causal (%s)",
                             s->architecture ? "attention.causal" : "is_causal");
}

bool config_read(const struct catalog *catalog, struct model_config *config, sl_error *error)
{
    const struct family *family = find_family(catalog, error);
    if (!family)
        return false;
    struct settings settings = {catalog, catalog->settings,
                                catalog->format == FORMAT_GGUF ? family->architecture : NULL, .error = error};
    refuse_rotation(&settings);
    refuse_encoder(&settings);
    struct settings text = settings;
    text.object = settings_find(&settings, "text_config", NULL);
    refuse_encoder(&text);
    return !text.failed && config_read_as(family, settings, config);
}
