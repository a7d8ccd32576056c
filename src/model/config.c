#include "base/arith.h"
#include "model/families/family.h"

#include <math.h>
#include <stdlib.h>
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

    cfg->hidden_size = settings_count(s, "hidden_size", "embedding_length", REQUIRED);
    cfg->mlp.intermediate_size = settings_layer_count(s, "intermediate_size", "feed_forward_length",
                                                      default_or(cfg->mlp.intermediate_size, REQUIRED));
    cfg->max_positions = settings_count(s, "max_position_embeddings", "context_length", cfg->max_positions);
    cfg->attention.heads = settings_layer_count(s, "num_attention_heads", "attention.head_count",
                                                default_or(cfg->attention.heads, REQUIRED));
    cfg->attention.kv_heads = settings_layer_count(s, "num_key_value_heads", "attention.head_count_kv",
                                                   default_or(cfg->attention.kv_heads, cfg->attention.heads));
    cfg->attention.head_dim = settings_count(
        s, "head_dim", "attention.key_length",
        default_or(s->architecture ? 0 : cfg->attention.head_dim, cfg->hidden_size / cfg->attention.heads));
}

static void read_activation(struct settings *s, struct model_config *cfg)
{
    /* Gemma has both keys, and means the first. */
    const char *name = settings_text(
        s, "hidden_activation", NULL,
        cfg->mlp.activation == ACTIVATION_GELU_TANH ? NULL : settings_text(s, "hidden_act", NULL, NULL));
    /* gpt-oss names an activation that it does not use. */
    if (!name || cfg->mlp.activation == ACTIVATION_CLAMPED_SILU ||
        (cfg->mlp.form == MLP_XIELU && strcmp(name, "xielu") == 0))
        return;
    if (cfg->mlp.form == MLP_XIELU)
        settings_unsupported(s, "the activation '%.40s' without a gate", name);
    else if (strcmp(name, "silu") == 0 || strcmp(name, "swish") == 0)
        cfg->mlp.activation = ACTIVATION_SILU;
    else if (strcmp(name, "gelu_pytorch_tanh") == 0 || strcmp(name, "gelu_new") == 0)
        cfg->mlp.activation = ACTIVATION_GELU_TANH;
    else
        settings_unsupported(s, "the activation '%.40s'", name);
}

static void read_rope(struct settings *s, struct model_config *cfg)
{
    struct rope *rope = &cfg->attention.rope;
    rope->theta = settings_positive(s, "rope_theta", "rope.freq_base", rope->theta ? rope->theta : 1e4);
    double share = fmin(settings_positive(s, "partial_rotary_factor", NULL,
                                          cfg->partial_rotary_factor ? cfg->partial_rotary_factor : 1),
                        2);
    rope->dims = settings_count(s, NULL, "rope.dimension_count", (int64_t)(cfg->attention.head_dim * share));
    rope->original_context = cfg->max_positions;
    json_object *scaling = settings_find(s, "rope_scaling", NULL);
    configure_rope(s, scaling ? scaling : settings_find(s, "rope_parameters", NULL), cfg->attention.head_dim,
                   rope);
    struct rope *windowed = &cfg->sliding.rope;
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
    cfg->attention.qkv_biases |= settings_flag(s, "attention_bias", NULL, false);
    cfg->embedding_scale = cfg->residual_scale = cfg->logit_scale = 1;
    cfg->attention.scale = (float)(1 / sqrt(cfg->attention.head_dim));
}

static void check_heads(struct settings *s, const char *kind, uint32_t heads, uint32_t shared, uint32_t size)
{
    if (heads % shared || !size)
        settings_damaged(s, "%u %s heads of size %u cannot share %u key heads", heads, kind, size, shared);
    if (heads > HEAD_LIMIT || size > HEAD_DIM_LIMIT)
        settings_unsupported(s, "a layer with %u %s heads of size %u", heads, kind, size);
}

static void check_attention(struct settings *s, const struct attention_config *attention)
{
    const struct rope *rope = &attention->rope;
    check_heads(s, "attention", attention->heads, attention->kv_heads, attention->head_dim);
    if ((!rope->dims && rope->scaling != ROPE_NONE) || rope->dims % 2 || rope->dims > attention->head_dim)
        settings_damaged(s, "RoPE cannot turn %u columns of %u", rope->dims, attention->head_dim);
    if (attention->kv_lora_rank) {
        check_heads(s, "latent", attention->heads, 1, attention->qk_nope_head_dim);
        check_heads(s, "latent", attention->heads, 1, attention->v_head_dim);
    }
}

static void check_recurrent(struct settings *s, const struct recurrent_config *recurrent)
{
    const struct ssm_shape *ssm = &recurrent->ssm;
    if (ssm->value_heads) {
        check_heads(s, "recurrent", ssm->value_heads, ssm->key_heads, ssm->key_dim);
        check_heads(s, "recurrent", ssm->value_heads, ssm->key_heads, ssm->value_dim);
    }
    if (recurrent->conv_kernel > CONV_KERNEL_LIMIT)
        settings_unsupported(s, "a convolution of %u taps", recurrent->conv_kernel);
}

static void check_moe(struct settings *s, const struct moe_config *moe)
{
    if (moe->active_experts > moe->experts)
        settings_damaged(s, "%u of only %u experts are to be active", moe->active_experts, moe->experts);
    if (moe->experts > EXPERT_LIMIT || moe->active_experts > ACTIVE_EXPERT_LIMIT)
        settings_unsupported(s, "a layer with %u of %u experts active", moe->active_experts, moe->experts);
    if (!moe->experts && settings_count(s, NULL, "expert_count", 0) > 1)
        settings_refuse(s, NULL, "expert_count");
    /* llama.cpp groups the experts of any router, and Sluice only those of a sigmoid. */
    if (moe->experts && moe->router != ROUTER_SIGMOID && settings_count(s, NULL, "expert_group_count", 0) > 1)
        settings_refuse(s, NULL, "expert_group_count");
}

static void check_widths(struct settings *s, const struct model_config *cfg, const struct layer_config *layer)
{
    const uint64_t widths[] = {cfg->hidden_size,
                               (uint64_t)cfg->per_layer_embed_size * cfg->layer_count,
                               layer->attention.q_lora_rank,
                               layer->mlp.intermediate_size,
                               layer->moe.intermediate_size,
                               layer->moe.shared_intermediate_size,
                               layer->moe.latent_size};
    for (size_t i = 0; i < COUNT_OF(widths); i++)
        if (widths[i] > WIDTH_LIMIT)
            settings_unsupported(s, "a width above %d", WIDTH_LIMIT);
}

/* A count that GGUF lists by layer must be the one that the layer runs with. */
static void check_listed_counts(struct settings *s, const struct layer_config *layer)
{
    if (layer_attends(layer))
        settings_expect_in_layer(s, "attention.head_count", layer->attention.heads);
    if (layer->blocks[MIXER] == BLOCK_ATTENTION && !layer->attention.shares_kv)
        settings_expect_in_layer(s, "attention.head_count_kv", layer->attention.kv_heads);
    if (layer->blocks[FEED_FORWARD] == BLOCK_MLP)
        settings_expect_in_layer(s, "feed_forward_length", layer->mlp.intermediate_size);
    if (layer->blocks[FEED_FORWARD] == BLOCK_MOE) {
        settings_expect_in_layer(s, "expert_used_count", layer->moe.active_experts);
        settings_expect_in_layer(s, "expert_feed_forward_length", layer->moe.intermediate_size);
    }
}

/* A layer has a zero in the list of a block that it lacks. */
static void take_listed_count(struct settings *s, const char *gguf_key, uint32_t *count)
{
    if (json_length(settings_find(s, NULL, gguf_key)) && settings_layer_has(s, gguf_key))
        *count = settings_layer_count(s, NULL, gguf_key, REQUIRED);
}

int config_kv_owner(const struct model_config *cfg, uint32_t count, bool sliding)
{
    for (int i = (int)count - 1; i >= 0; i--) {
        const struct attention_config *attention = &cfg->layers[i].attention;
        if (layer_attends(&cfg->layers[i]) && !attention->shares_kv && (attention->window != 0) == sliding)
            return i;
    }
    return -1;
}

static void share_kv(struct settings *s, const struct model_config *cfg, struct attention_config *attention)
{
    int owner = config_kv_owner(cfg, s->layer, attention->window != 0);
    if (owner < 0)
        settings_damaged(s, "layer %u shares keys and values, but no layer of its type has any", s->layer);
    else
        attention->kv_heads = cfg->layers[owner].attention.kv_heads;
}

/* Fills in the layer that the settings stand at. */
static void read_layer(const struct family *family, struct settings *s, const struct model_config *cfg)
{
    struct layer_config *layer = &cfg->layers[s->layer];
    bool is_moe = cfg->moe.experts && s->layer >= cfg->dense_layers;
    *layer = (struct layer_config){
        .blocks[MIXER] = cfg->attention.kv_lora_rank ? BLOCK_MLA : BLOCK_ATTENTION,
        .blocks[FEED_FORWARD] = is_moe ? BLOCK_MOE : BLOCK_MLP,
        .attention = cfg->attention,
        .recurrent = cfg->recurrent,
        .mlp = cfg->mlp,
        .moe = cfg->moe,
    };
    take_listed_count(s, "attention.head_count", &layer->attention.heads);
    if (layer->blocks[MIXER] == BLOCK_ATTENTION)
        take_listed_count(s, "attention.head_count_kv", &layer->attention.kv_heads);
    take_listed_count(s, "feed_forward_length", &layer->mlp.intermediate_size);
    if (family->configure_layer)
        family->configure_layer(s, cfg, layer);
    if (layer->attention.shares_kv)
        share_kv(s, cfg, &layer->attention);

    check_attention(s, &layer->attention);
    check_listed_counts(s, layer);
    check_recurrent(s, &layer->recurrent);
    check_widths(s, cfg, layer);
    check_moe(s, &layer->moe);
}

static bool read_layers(const struct family *family, struct settings *s, struct model_config *cfg)
{
    cfg->layers = allocate(cfg->layer_count, sizeof *cfg->layers, s->error);
    if (!cfg->layers) {
        cfg->layer_count = 0;
        return false;
    }
    check_attention(s, &cfg->attention);
    bool has_experts = false;
    for (s->layer = 0; s->layer < cfg->layer_count; s->layer++) {
        if (s->layer < stored_layer_count(cfg))
            read_layer(family, s, cfg);
        else
            cfg->layers[s->layer] = cfg->layers[s->layer - cfg->loop_length];
        has_experts |= cfg->layers[s->layer].blocks[FEED_FORWARD] == BLOCK_MOE;
    }
    /* transformers writes the settings of experts for some dense models too. */
    if (!has_experts)
        cfg->moe = (struct moe_config){0};
    return !s->failed;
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
    if (!config->sliding.head_dim)
        settings_refuse(&settings, "per_layer_config", NULL);
    return read_layers(family, &settings, config);
}

void config_free(struct model_config *config)
{
    free(config->layers);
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
