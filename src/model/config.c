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

static void read_sizes(struct settings *s, struct description *d)
{
    d->layer_count = settings_count(
        s, "num_hidden_layers", "block_count",
        default_or((uint32_t)json_length(settings_find(s, "layers_block_type", NULL)), REQUIRED));
    /* GGUF counts the layers that predict later tokens, which do not run. */
    d->layer_count -= MIN(settings_count(s, NULL, "nextn_predict_layers", 0), d->layer_count - 1);
    if (d->layer_count > LAYER_LIMIT) {
        settings_unsupported(s, "a depth of %u layers", d->layer_count);
        d->layer_count = 1;
    }
    for (uint32_t i = 0; i < d->layer_count; i++)
        d->layers[i] = (struct layer_description){{BLOCK_ATTENTION, BLOCK_MLP}, .reach = REACH_ALL};
    d->width = settings_count(s, "hidden_size", "embedding_length", REQUIRED);
    d->mlp_width = settings_layer_count(s, "intermediate_size", "feed_forward_length",
                                        default_or(d->mlp_width, REQUIRED));
    d->context = settings_count(s, "max_position_embeddings", "context_length", d->context);
    d->heads = settings_layer_count(s, "num_attention_heads", "attention.head_count",
                                    default_or(d->heads, REQUIRED));
    d->kv_heads = settings_layer_count(s, "num_key_value_heads", "attention.head_count_kv",
                                       default_or(d->kv_heads, d->heads));
    d->head_size = settings_count(s, "head_dim", "attention.key_length",
                                  default_or(s->architecture ? 0 : d->head_size, d->width / d->heads));
}

static void read_activation(struct settings *s, struct description *d)
{
    /* Gemma has both keys, and means the first. */
    const char *name = settings_text(
        s, "hidden_activation", NULL,
        d->activation == ACTIVATION_GELU_TANH ? NULL : settings_text(s, "hidden_act", NULL, NULL));
    /* gpt-oss names an activation that it does not use. */
    if (!name || d->activation == ACTIVATION_CLAMPED_SILU ||
        (d->mlp_form == MLP_XIELU && strcmp(name, "xielu") == 0))
        return;
    if (d->mlp_form == MLP_XIELU)
        settings_unsupported(s, "the activation '%.40s' without a gate", name);
    else if (strcmp(name, "silu") == 0 || strcmp(name, "swish") == 0)
        d->activation = ACTIVATION_SILU;
    else if (strcmp(name, "gelu_pytorch_tanh") == 0 || strcmp(name, "gelu_new") == 0)
        d->activation = ACTIVATION_GELU_TANH;
    else
        settings_unsupported(s, "the activation '%.40s'", name);
}

static void read_rope(struct settings *s, struct description *d)
{
    struct rope *rope = &d->ropes[REACH_ALL];
    rope->base = settings_positive(s, "rope_theta", "rope.freq_base", rope->base ? rope->base : 1e4);
    double share =
        fmin(settings_positive(s, "partial_rotary_factor", NULL, d->rope_share ? d->rope_share : 1), 2);
    rope->columns = settings_count(s, NULL, "rope.dimension_count", (int64_t)(d->head_size * share));
    rope->original_context = d->context;
    json_object *scaling = settings_find(s, "rope_scaling", NULL);
    describe_rope(s, scaling ? scaling : settings_find(s, "rope_parameters", NULL), d->head_size, rope);
    struct rope *windowed = &d->ropes[REACH_WINDOW];
    *windowed = *rope;
    windowed->base = settings_positive(s, NULL, "rope.freq_base_swa", rope->base);
    windowed->columns = settings_count(s, NULL, "rope.dimension_count_swa", rope->columns);
    /* YaRN is switched on by editing the config, and people leave the old limit in place. */
    if (rope->scaling == ROPE_YARN)
        d->context = (uint32_t)fmax(d->context, fmin(rope->original_context * rope->factor, 1 << 28));
}

static void read_shared(struct settings *s, struct description *d)
{
    read_sizes(s, d);
    read_activation(s, d);
    read_rope(s, d);
    d->norm_epsilon = (float)settings_positive(s, "rms_norm_eps", "attention.layer_norm_rms_epsilon",
                                               d->norm_epsilon ? d->norm_epsilon : 1e-6);
    d->tied_output = settings_flag(s, "tie_word_embeddings", NULL, d->tied_output);
    d->qkv_biases |= settings_flag(s, "attention_bias", NULL, false);
    d->embedding_scale = d->residual_scale = d->logit_scale = 1;
    d->attention_scale = (float)(1 / sqrt(d->head_size));
}

static void check_heads(struct settings *s, const char *kind, uint32_t heads, uint32_t shared, uint32_t size)
{
    if (heads % shared || !size)
        settings_damaged(s, "%u %s heads of size %u cannot share %u key heads", heads, kind, size, shared);
    if (heads > HEAD_LIMIT || size > HEAD_SIZE_LIMIT)
        settings_unsupported(s, "a layer with %u %s heads of size %u", heads, kind, size);
}

static void check_attention(struct settings *s, const struct description *d)
{
    for (enum reach reach = 0; reach < REACHES; reach++) {
        uint32_t size = head_size_of(d, reach), columns = d->ropes[reach].columns;
        check_heads(s, "attention", d->heads, kv_heads_of(d, reach), size);
        if ((!columns && d->ropes[reach].scaling != ROPE_NONE) || columns % 2 || columns > size)
            settings_damaged(s, "RoPE cannot turn %u columns of %u", columns, size);
    }
    bool lent[REACHES] = {0};
    for (uint32_t i = 0; i < d->layer_count; i++) {
        struct layer_description layer = d->layers[i];
        if (layer.reach == REACH_WINDOW && !d->window)
            settings_damaged(s, "layer %u slides, but there is no sliding_window", i);
        if (layer.borrows && !lent[layer.reach])
            settings_damaged(s, "layer %u shares keys and values, but no layer of its type has any", i);
        lent[layer.reach] = true;
    }
    if (!d->window_head_size)
        settings_refuse(s, "per_layer_config", NULL);
}

/* The description has one count for all the layers of a kind, where GGUF may list each layer's. */
static void check_layer_lists(struct settings *s, const struct description *d)
{
    for (uint32_t i = 0; i < stored_layer_count(d); i++) {
        struct layer_description layer = d->layers[i];
        if (layer_attends(layer))
            settings_expect_in_layer(s, "attention.head_count", i, d->heads);
        if (layer.blocks[MIXER] == BLOCK_ATTENTION && !layer.borrows)
            settings_expect_in_layer(s, "attention.head_count_kv", i, kv_heads_of(d, layer.reach));
        if (layer.blocks[FEED_FORWARD] == BLOCK_MLP)
            settings_expect_in_layer(s, "feed_forward_length", i,
                                     layer.borrows ? d->borrower_mlp_width : d->mlp_width);
        if (layer.blocks[FEED_FORWARD] == BLOCK_EXPERTS) {
            settings_expect_in_layer(s, "expert_used_count", i, d->active_experts);
            settings_expect_in_layer(s, "expert_feed_forward_length", i, d->expert_width);
        }
    }
}

static void check(struct settings *s, const struct description *d)
{
    check_attention(s, d);
    check_layer_lists(s, d);
    if (d->latent_width) {
        check_heads(s, "latent", d->heads, 1, d->unturned_size);
        check_heads(s, "latent", d->heads, 1, d->value_size);
    }
    if (d->memory.value_heads) {
        check_heads(s, "recurrent", d->memory.value_heads, d->memory.key_heads, d->memory.key_size);
        check_heads(s, "recurrent", d->memory.value_heads, d->memory.key_heads, d->memory.value_size);
    }
    if (d->taps > CONVOLUTION_TAP_LIMIT)
        settings_unsupported(s, "a convolution of %u taps", d->taps);
    if (MAX(d->width, MAX(d->expert_width, d->shared_width)) > WIDTH_LIMIT ||
        MAX(d->mlp_width, d->borrower_mlp_width) > WIDTH_LIMIT ||
        MAX(d->query_rank, d->narrow_width) > WIDTH_LIMIT ||
        (uint64_t)d->input_width * d->layer_count > WIDTH_LIMIT)
        settings_unsupported(s, "a width above %d", WIDTH_LIMIT);
    if (d->active_experts > d->experts)
        settings_damaged(s, "%u of only %u experts are to be active", d->active_experts, d->experts);
    if (d->experts > EXPERT_LIMIT || d->active_experts > ACTIVE_EXPERT_LIMIT)
        settings_unsupported(s, "a layer with %u of %u experts active", d->active_experts, d->experts);
    if (!d->experts && settings_count(s, NULL, "expert_count", 0) > 1)
        settings_refuse(s, NULL, "expert_count");
    /* llama.cpp groups the experts of any router, and Sluice only those of a sigmoid. */
    if (d->experts && !d->sigmoid_weight && settings_count(s, NULL, "expert_group_count", 0) > 1)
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

bool describe_as(const struct family *family, struct settings settings, struct description *description)
{
    *description = family->defaults;
    description->family = family->model_type;
    refuse_quantization(&settings);
    /* A multimodal checkpoint runs its text model. */
    bool tied_outside = settings_flag(&settings, "tie_word_embeddings", NULL, settings.architecture != NULL);
    json_object *text = settings_find(&settings, "text_config", NULL);
    if (text)
        settings.object = text;

    read_shared(&settings, description);
    description->tied_output |= tied_outside;
    if (family->describe)
        family->describe(&settings, description);
    check(&settings, description);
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

bool describe(const struct catalog *catalog, struct description *description, sl_error *error)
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
    return !text.failed && describe_as(family, settings, description);
}
