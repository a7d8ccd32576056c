/* The keys of a packed file's header, and the checks that they give the model back when they are read. */
#include "pack/job.h"

#include "base/arith.h"
#include "model/rope.h"
#include "sample/sampler.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Architectures */

static bool put_deepseek(const struct model_config *cfg, struct gguf_writer *writer)
{
    const struct rope *rope = &cfg->attention.rope;
    gguf_put_count(writer, "attention.q_lora_rank", cfg->attention.q_lora_rank);
    gguf_put_count(writer, "attention.kv_lora_rank", cfg->attention.kv_lora_rank);
    gguf_put_count(writer, "attention.key_length_mla", cfg->attention.qk_nope_head_dim + rope->dims);
    gguf_put_count(writer, "attention.value_length_mla", cfg->attention.v_head_dim);
    if (rope->yarn_mscale)
        gguf_put_float(writer, "rope.scaling.yarn_log_multiplier",
                       (float)(rope->yarn_mscale / log(rope->factor)));
    if (!cfg->moe.experts) { /* llama.cpp requires these keys of a dense model too */
        gguf_put_count(writer, "leading_dense_block_count", cfg->layer_count);
        gguf_put_count(writer, "expert_feed_forward_length", cfg->mlp.intermediate_size);
        gguf_put_count(writer, "expert_shared_count", 0);
    }
    return cfg->attention.rope_style == ROPE_INTERLEAVED ||
           UNWRITABLE(writer->error, "latent attention without rope_interleave");
}

static bool put_gemma4(const struct model_config *cfg, struct gguf_writer *writer)
{
    uint32_t shared_layers = 0;
    gguf_put_array(writer, "attention.sliding_window_pattern", CATALOG_INTEGERS, cfg->layer_count);
    for (uint32_t i = 0; i < cfg->layer_count; i++) {
        gguf_add_integer(writer, cfg->layers[i].attention.window != 0);
        shared_layers += cfg->layers[i].attention.shares_kv;
    }
    gguf_put_count(writer, "attention.shared_kv_layers", shared_layers);
    gguf_put_count(writer, "attention.key_length_swa", cfg->sliding.head_dim);
    gguf_put_count(writer, "attention.value_length_swa", cfg->sliding.head_dim);
    gguf_put_count(writer, "rope.dimension_count_swa", cfg->sliding.head_dim);
    gguf_put_count(writer, "embedding_length_per_layer_input", cfg->per_layer_embed_size);
    /* Readers assume a softcap where there is no key, and require the RoPE divisors. */
    return (cfg->logit_softcap || UNWRITABLE(writer->error, "Gemma 4 without final_logit_softcapping")) &&
           (cfg->attention.rope.nope_pairs || UNWRITABLE(writer->error, "Gemma 4 without proportional RoPE"));
}

static bool put_lfm2(const struct model_config *cfg, struct gguf_writer *writer)
{
    gguf_put_count(writer, "shortconv.l_cache", cfg->recurrent.conv_kernel);
    return !cfg->moe.experts || cfg->moe.score_bias ||
           UNWRITABLE(writer->error, "a router without use_expert_bias");
}

static void put_ssm(const struct model_config *cfg, struct gguf_writer *writer)
{
    gguf_put_count(writer, "ssm.conv_kernel", cfg->recurrent.conv_kernel);
    gguf_put_count(writer, "ssm.group_count", cfg->recurrent.ssm.key_heads);
    gguf_put_count(writer, "ssm.state_size", cfg->recurrent.ssm.key_dim);
    gguf_put_count(writer, "ssm.time_step_rank", cfg->recurrent.ssm.value_heads);
    gguf_put_count(writer, "ssm.inner_size", cfg->recurrent.ssm.value_heads * cfg->recurrent.ssm.value_dim);
}

static bool put_nemotron(const struct model_config *cfg, struct gguf_writer *writer)
{
    put_ssm(cfg, writer);
    if (cfg->moe.latent_size)
        gguf_put_count(writer, "moe_latent_size", cfg->moe.latent_size);
    return cfg->recurrent.conv_bias || UNWRITABLE(writer->error, "Mamba without use_conv_bias");
}

static bool put_qwen3_5(const struct model_config *cfg, struct gguf_writer *writer)
{
    put_ssm(cfg, writer);
    uint32_t recurrent = 0;
    while (recurrent < cfg->layer_count && layer_recurs(&cfg->layers[recurrent]))
        recurrent++;
    gguf_put_count(writer, "full_attention_interval", recurrent + 1);
    /* M-RoPE deals the pairs out to an image's three axes. In text the three positions are equal. */
    uint32_t pairs = cfg->attention.rope.dims / 2;
    gguf_put_array(writer, "rope.dimension_sections", CATALOG_INTEGERS, 4);
    for (uint32_t axis = 0; axis < 4; axis++)
        gguf_add_integer(writer, axis < 3 ? (int32_t)(pairs + 2 - axis) / 3 : 0);
    return cfg->recurrent.ssm.key_dim == cfg->recurrent.ssm.value_dim ||
           UNWRITABLE(writer->error, "a linear_value_head_dim unlike the linear_key_head_dim");
}

enum {
    DEEPSEEK = ARCH_PARTIAL_ROPE | ARCH_ROUTER_SETTINGS,
    GEMMA4 = ARCH_WINDOWS | ARCH_ROPE_DIVISORS | ARCH_FUSED_EXPERTS,
    GLM = ARCH_QKV_BIASES | ARCH_PARTIAL_ROPE,
};

static const struct pack_arch architectures[] = {
    {&deepseek_v2_family, DEEPSEEK, put_deepseek},
    {&deepseek_v3_family, DEEPSEEK, put_deepseek},
    {&ernie4_5_family, 0, NULL},
    {&gemma3_family, ARCH_WINDOWS, NULL},
    {&gemma4_family, GEMMA4, put_gemma4},
    {&gemma4_unified_family, GEMMA4, put_gemma4},
    {&glm_family, GLM, NULL},
    {&glm4_family, GLM, NULL},
    {&glm4_moe_family, GLM | ARCH_ROUTER_SETTINGS, NULL},
    {&glm4_moe_lite_family, DEEPSEEK, put_deepseek},
    {&gpt_oss_family, ARCH_ALL_BIASES | ARCH_WINDOWS | ARCH_OWN_OUTPUT, NULL},
    {&granitemoe_family, ARCH_MULTIPLIERS, NULL},
    {&hunyuan_family, 0, NULL},
    {&internlm3_family, 0, NULL},
    {&kimi_k2_family, DEEPSEEK, put_deepseek},
    {&kimi_k25_family, DEEPSEEK, put_deepseek},
    {&lfm2_family, 0, put_lfm2},
    {&lfm2_moe_family, 0, put_lfm2},
    {&lfm2_vl_family, 0, put_lfm2},
    {&llama_family, ARCH_ALL_BIASES | ARCH_ROPE_DIVISORS, NULL},
    {&mimo_family, ARCH_QKV_BIASES, NULL},
    {&mistral_family, ARCH_ROPE_DIVISORS, NULL},
    {&mixtral_family, ARCH_ROPE_DIVISORS, NULL},
    {&nemotron_h_family, ARCH_DENSE_ONLY, put_nemotron},
    {&nemotron_h_moe_family, ARCH_ROUTER_SETTINGS, put_nemotron},
    {&olmo2_family, ARCH_OWN_OUTPUT, NULL},
    {&olmoe_family, ARCH_OWN_OUTPUT, NULL},
    {&phi3_family, ARCH_FUSED_ATTENTION | ARCH_LONG_ROPE | ARCH_PARTIAL_ROPE, NULL},
    {&qwen2_family, ARCH_QKV_BIASES, NULL},
    {&qwen3_family, 0, NULL},
    {&qwen3_moe_family, 0, NULL},
    {&qwen3_5_family, ARCH_PARTIAL_ROPE, put_qwen3_5},
    {&qwen3_5_moe_family, ARCH_PARTIAL_ROPE, put_qwen3_5},
    {&seed_oss_family, ARCH_QKV_BIASES, NULL},
    {&youtu_family, DEEPSEEK, put_deepseek},
    {&youtu_llm_family, DEEPSEEK, put_deepseek},
};

static const struct pack_arch *find_arch(const char *model_type, bool has_experts)
{
    for (size_t i = 0; i < COUNT_OF(architectures); i++)
        if (strcmp(architectures[i].family->model_type, model_type) == 0 &&
            !(has_experts && architectures[i].features & ARCH_DENSE_ONLY))
            return &architectures[i];
    return NULL;
}

bool pack_supports(const char *model_type)
{
    return find_arch(model_type, false) != NULL;
}

/* RoPE */

/* The divisor of a pair that is not rotated. */
#define NOPE_DIVISOR 1e30F

static bool needs_divisors(const struct rope *rope)
{
    return rope->scaling == ROPE_LLAMA3 || rope->nope_pairs;
}

static bool put_rope(const struct model_config *cfg, const struct pack_arch *arch, struct gguf_writer *writer)
{
    const struct rope *rope = &cfg->attention.rope;
    if (rope->scaling == ROPE_NONE)
        return true;
    gguf_put_count(writer, "rope.dimension_count",
                   arch->features & ARCH_PARTIAL_ROPE ? rope->dims : cfg->attention.head_dim);
    gguf_put_float(writer, "rope.freq_base", (float)rope->theta);
    if (cfg->sliding.rope.undivided)
        gguf_put_float(writer, "rope.freq_base_swa", (float)cfg->sliding.rope.theta);
    if (needs_divisors(rope))
        return arch->features & ARCH_ROPE_DIVISORS ||
               UNWRITABLE(writer->error, "RoPE scaling of type '%s' in this family",
                          rope->nope_pairs ? "proportional" : "llama3");

    if (rope->scaling == ROPE_LINEAR || rope->scaling == ROPE_YARN) {
        gguf_put_name(writer, "rope.scaling.type", rope->scaling == ROPE_YARN ? "yarn" : "linear");
        gguf_put_float(writer, "rope.scaling.factor", (float)rope->factor);
    }
    if (rope->scaling == ROPE_YARN || rope->scaling == ROPE_LONG)
        gguf_put_count(writer, "rope.scaling.original_context_length",
                       (uint32_t)fmin(ceil(rope->original_context), UINT32_MAX));
    if (rope->scaling != ROPE_LONG)
        return true;
    gguf_put_float(writer, "rope.scaling.attn_factor", (float)rope->attention_factor);
    return arch->features & ARCH_LONG_ROPE || UNWRITABLE(writer->error, "LongRoPE in this family");
}

static struct rope_divisors divisors_from_list(const char *name, const json_object *list)
{
    struct rope_divisors divisors = {name, .count = (uint32_t)json_length(list)};
    for (uint32_t pair = 0; pair < divisors.count; pair++)
        divisors.values[pair] = (float)json_object_get_double(json_object_array_get_idx(list, pair));
    return divisors;
}

static struct rope_divisors divisors_from_scaling(const struct rope *rope)
{
    struct rope_divisors divisors = {ROPE_DIVISORS, .count = rope->dims / 2};
    float scaled[HEAD_DIM_LIMIT / 2];
    rope_frequencies(rope, false, scaled);
    rope_frequencies(&(struct rope){.dims = rope->dims, .theta = rope->theta}, false, divisors.values);
    for (uint32_t pair = 0; pair < divisors.count; pair++)
        divisors.values[pair] = scaled[pair] ? divisors.values[pair] / scaled[pair] : NOPE_DIVISOR;
    return divisors;
}

/* Fills in as many of the zeroed lists as the RoPE needs. */
static void make_divisors(const struct rope *rope, struct rope_divisors lists[DIVISOR_TENSOR_LIMIT])
{
    if (rope->scaling == ROPE_LONG) {
        lists[0] = divisors_from_list(LONG_DIVISORS, rope->long_divisors);
        lists[1] = divisors_from_list(SHORT_DIVISORS, rope->short_divisors);
    } else if (needs_divisors(rope)) {
        lists[0] = divisors_from_scaling(rope);
    }
}

/* GGUF keeps numbers in single precision. */
static bool is_close(double a, double b)
{
    return fabs(a - b) <= 1e-6 * fabs(a);
}

static bool same_frequencies(const struct rope *original, const struct rope *packed)
{
    float expected[HEAD_DIM_LIMIT / 2], actual[HEAD_DIM_LIMIT / 2];
    rope_frequencies(original, false, expected);
    rope_frequencies(packed, false, actual);
    struct rope_divisors lists[DIVISOR_TENSOR_LIMIT] = {0};
    if (!packed->undivided)
        make_divisors(original, lists);
    for (uint32_t pair = 0; pair < original->dims / 2; pair++) {
        float divisor = lists->name ? lists->values[pair] : 1;
        if (!is_close(expected[pair], divisor == NOPE_DIVISOR ? 0 : actual[pair] / divisor))
            return false;
    }
    return true;
}

/* Returns the name of a setting that was lost, or NULL. */
static const char *rope_difference(const struct rope *original, const struct rope *packed)
{
    if (original->dims != packed->dims)
        return "a partial_rotary_factor";
    if (!is_close(original->attention_factor, packed->attention_factor))
        return "YaRN's attention_factor";
    return same_frequencies(original, packed) ? NULL
                                              : "this RoPE scaling (factor, beta_fast, beta_slow, truncate)";
}

/* The config */

static bool has_sliding_layer(const struct model_config *cfg)
{
    for (uint32_t i = 0; i < cfg->layer_count; i++)
        if (cfg->layers[i].attention.window)
            return true;
    return false;
}

/* Readers tell a layer's blocks by which of these two counts is zero. Qwen3.5 has a key for that instead. */
static uint32_t kv_heads_in(const struct layer_config *layer)
{
    return layer_attends(layer) || layer->blocks[MIXER] == BLOCK_GATED_DELTANET ? layer->attention.kv_heads
                                                                                : 0;
}

static uint32_t intermediate_size_in(const struct layer_config *layer)
{
    return layer->blocks[FEED_FORWARD] == BLOCK_NONE ? 0 : layer->mlp.intermediate_size;
}

/* Writes one number if all layers agree, and otherwise a list. */
static void put_by_layer(struct gguf_writer *writer, const char *key, const struct model_config *cfg,
                         uint32_t (*value)(const struct layer_config *layer))
{
    uint32_t same = 1;
    while (same < cfg->layer_count && value(&cfg->layers[same]) == value(&cfg->layers[0]))
        same++;
    if (same == cfg->layer_count) {
        gguf_put_count(writer, key, value(&cfg->layers[0]));
        return;
    }
    gguf_put_array(writer, key, CATALOG_INTEGERS, cfg->layer_count);
    for (uint32_t i = 0; i < cfg->layer_count; i++)
        gguf_add_integer(writer, (int32_t)value(&cfg->layers[i]));
}

static void put_router(const struct model_config *cfg, struct gguf_writer *writer)
{
    gguf_put_float(writer, "expert_weights_scale",
                   cfg->moe.router == ROUTER_SIGMOID ? cfg->moe.routed_scaling_factor : 1);
    gguf_put_flag(writer, "expert_weights_norm", cfg->moe.norm_topk_prob);
    if (!cfg->moe.groups)
        return;
    gguf_put_count(writer, "expert_group_count", cfg->moe.groups);
    gguf_put_count(writer, "expert_group_used_count", cfg->moe.active_groups);
}

static void put_experts(const struct model_config *cfg, const struct pack_arch *arch,
                        struct gguf_writer *writer)
{
    uint32_t dense = 0;
    while (dense < cfg->layer_count && cfg->layers[dense].blocks[FEED_FORWARD] == BLOCK_MLP)
        dense++;
    gguf_put_count(writer, "leading_dense_block_count", dense);
    gguf_put_count(writer, "expert_count", cfg->moe.experts);
    gguf_put_count(writer, "expert_used_count", cfg->moe.active_experts);
    gguf_put_count(writer, "expert_feed_forward_length", cfg->moe.intermediate_size);
    gguf_put_count(writer, "expert_gating_func",
                   cfg->moe.router == ROUTER_SIGMOID ? GGUF_SIGMOID : GGUF_SOFTMAX);
    /* An architecture reads one of these two, or neither. */
    gguf_put_count(writer, "expert_shared_count",
                   (uint32_t)divide_up(cfg->moe.shared_intermediate_size, cfg->moe.intermediate_size));
    if (cfg->moe.shared_intermediate_size)
        gguf_put_count(writer, "expert_shared_feed_forward_length", cfg->moe.shared_intermediate_size);
    if (arch->features & ARCH_ROUTER_SETTINGS)
        put_router(cfg, writer);
}

static void put_multipliers(const struct model_config *cfg, struct gguf_writer *writer)
{
    gguf_put_float(writer, "embedding_scale", cfg->embedding_scale);
    gguf_put_float(writer, "residual_scale", cfg->residual_scale);
    gguf_put_float(writer, "attention.scale", cfg->attention.scale);
    gguf_put_float(writer, "logit_scale", 1 / cfg->logit_scale);
}

static bool put_config(const struct model_layout *layout, const struct pack_arch *arch,
                       struct gguf_writer *writer)
{
    const struct model_config *cfg = &layout->config;
    writer->section = arch->family->architecture;
    gguf_put_count(writer, "vocab_size", layout->vocab_size);
    gguf_put_count(writer, "block_count", cfg->layer_count);
    gguf_put_count(writer, "context_length", cfg->max_positions);
    gguf_put_count(writer, "embedding_length", cfg->hidden_size);
    put_by_layer(writer, "feed_forward_length", cfg, intermediate_size_in);
    gguf_put_count(writer, "attention.head_count", cfg->attention.heads);
    put_by_layer(writer, "attention.head_count_kv", cfg, kv_heads_in);
    gguf_put_count(writer, "attention.key_length", cfg->attention.head_dim);
    gguf_put_count(writer, "attention.value_length",
                   cfg->attention.kv_lora_rank ? cfg->attention.kv_lora_rank : cfg->attention.head_dim);
    gguf_put_float(writer, "attention.layer_norm_rms_epsilon", cfg->rms_norm_eps);
    /* A window is written even where llama.cpp ignores it, since only long texts reach it. */
    if (has_sliding_layer(cfg) || arch->features & ARCH_WINDOWS)
        gguf_put_count(writer, "attention.sliding_window", cfg->sliding.window);
    if (cfg->logit_softcap)
        gguf_put_float(writer, "final_logit_softcapping", cfg->logit_softcap);
    if (cfg->moe.experts)
        put_experts(cfg, arch, writer);
    if (arch->features & ARCH_MULTIPLIERS)
        put_multipliers(cfg, writer);
    return put_rope(cfg, arch, writer) && (!arch->put_arch_keys || arch->put_arch_keys(cfg, writer));
}

static bool check_config(const struct model_config *a, const struct model_config *b, sl_error *error)
{
    for (uint32_t i = 0; i < a->layer_count; i++) {
        const struct attention_config *x = &a->layers[i].attention, *y = &b->layers[i].attention;
        if (!x->window != !y->window)
            return UNWRITABLE(error, "this use of sliding_window");
        if (a->layers[i].blocks[MIXER] != b->layers[i].blocks[MIXER])
            return UNWRITABLE(error, "this order of layer_types");
        if (a->layers[i].blocks[FEED_FORWARD] != b->layers[i].blocks[FEED_FORWARD])
            return UNWRITABLE(error, "a dense layer among experts (mlp_only_layers, decoder_sparse_step)");
        const char *lost = rope_difference(&x->rope, &y->rope);
        if (lost)
            return UNWRITABLE(error, "%s", lost);
    }
    const struct {
        bool same;
        const char *name;
    } settings[] = {
        {a->mlp.activation == b->mlp.activation, "this hidden_act"},
        {a->moe.router == b->moe.router, "this scoring_func"},
        {a->moe.norm_topk_prob == b->moe.norm_topk_prob, "this norm_topk_prob"},
        {a->moe.routed_scaling_factor == b->moe.routed_scaling_factor, "this routed_scaling_factor"},
        {a->moe.groups == b->moe.groups, "this n_group"},
        {a->recurrent.conv_bias == b->recurrent.conv_bias, "this conv_bias"},
        {a->attention.output_bias == b->attention.output_bias, "this attention_bias"},
        {is_close(a->embedding_scale, b->embedding_scale), "the scale of the embeddings"},
        {is_close(a->residual_scale, b->residual_scale), "the scale of the residuals"},
        {is_close(a->attention.scale, b->attention.scale), "the scale of attention (query_pre_attn_scalar)"},
        {is_close(a->logit_scale, b->logit_scale), "the scale of the logits"},
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        if (!settings[i].same)
            return UNWRITABLE(error, "%s", settings[i].name);
    return true;
}

/* Chat templates and sampling defaults */

static void put_templates(const struct chat_source *source, struct gguf_writer *writer)
{
    static const char tool_use[] = "tool_use";
    writer->section = "tokenizer";
    if (source->default_template.items)
        gguf_put_text(writer, "chat_template", source->default_template.items,
                      source->default_template.count);
    if (!source->tool_template.items)
        return;
    gguf_put_text(writer, "chat_template.tool_use", source->tool_template.items, source->tool_template.count);
    gguf_put_array(writer, "chat_templates", CATALOG_STRINGS, 1);
    gguf_add_text(writer, tool_use, strlen(tool_use));
}

static bool mentions(const struct string *template, const char *name)
{
    return template->items && strstr(template->items, name);
}

/* Fails if a template of `one` uses a special token that differs in `other`. */
static bool check_tokens(const struct chat_source *one, const struct chat_source *other, sl_error *error)
{
    json_object_object_foreach(one->special_tokens, name, token)
    {
        if ((mentions(&one->default_template, name) || mentions(&one->tool_template, name)) &&
            !json_object_equal(token, json_member(other->special_tokens, name)))
            return UNWRITABLE(error, "the chat template's %.60s", name);
    }
    return true;
}

static bool put_suppressed_tokens(const struct catalog *catalog, uint32_t vocab_size,
                                  struct gguf_writer *writer, sl_error *error)
{
    struct tokens suppressed = {0};
    bool ok = suppression_load(catalog, vocab_size, &suppressed, error);
    if (ok && suppressed.count) {
        writer->section = "tokenizer.ggml";
        gguf_put_array(writer, "suppress_tokens", CATALOG_INTEGERS, suppressed.count);
        for (size_t i = 0; i < suppressed.count; i++)
            gguf_add_integer(writer, suppressed.items[i]);
    }
    free(suppressed.items);
    return ok;
}

static bool put_sampling(const struct catalog *catalog, uint32_t vocab_size, struct gguf_writer *writer,
                         sl_error *error)
{
    struct sampling sampling;
    if (!sampling_defaults(catalog, &sampling, error) ||
        !put_suppressed_tokens(catalog, vocab_size, writer, error))
        return false;
    /* A reader takes llama.cpp's default for a setting that is left out. */
    writer->section = "general.sampling";
    if (sampling.temperature != usual_sampling.temperature)
        gguf_put_float(writer, "temp", sampling.temperature);
    if (sampling.top_k != usual_sampling.top_k)
        gguf_put_integer(writer, "top_k", (int32_t)sampling.top_k);
    if (sampling.top_p != usual_sampling.top_p)
        gguf_put_float(writer, "top_p", sampling.top_p);
    if (sampling.min_p != usual_sampling.min_p)
        gguf_put_float(writer, "min_p", sampling.min_p);
    if (sampling.repetition_penalty != usual_sampling.repetition_penalty)
        gguf_put_float(writer, "penalty_repeat", sampling.repetition_penalty);
    return true;
}

/* The whole header */

bool metadata_write(struct pack_job *job)
{
    enum { QUANTIZATION_VERSION = 2 };
    const struct model_layout *layout = job->layout;
    job->arch = find_arch(layout->config.family, layout->config.moe.experts);
    if (!job->arch)
        return UNWRITABLE(job->error, "the family '%s'", layout->config.family);
    make_divisors(&layout->config.attention.rope, job->divisors);
    struct gguf_writer *writer = &job->writer;
    gguf_start(writer, job->error);
    gguf_put_name(writer, "architecture", job->arch->family->architecture);
    gguf_put_name(writer, "type", "model");
    gguf_put_count(writer, "file_type", recipe_file_type(job->recipe, layout->output.type));
    gguf_put_count(writer, "quantization_version", QUANTIZATION_VERSION);
    put_templates(&job->chat, writer);
    return put_config(layout, job->arch, writer) &&
           put_sampling(job->catalog, layout->vocab_size, writer, job->error) &&
           tokenizer_save(job->tokenizer, layout->vocab_size, job->chat.special_tokens, writer, job->error);
}

bool metadata_check(struct pack_job *job)
{
    sl_error *error = job->error;
    const struct model_config *original = &job->layout->config;
    struct catalog *catalog = catalog_open(staged_path(&job->file), error);
    struct tokenizer *tokenizer = catalog ? tokenizer_load(catalog, error) : NULL;
    struct model_config packed = {0};
    struct chat_source chat = {0};
    bool ok = tokenizer && config_read(catalog, &packed, error) && check_config(original, &packed, error);
    struct model_layout *layout =
        ok ? layout_create(catalog, error) : NULL; /* fails if a tensor is missing */
    ok = layout && tokenizer_check_saved(job->tokenizer, tokenizer, error) &&
         chat_source_load(catalog, tokenizer, &chat, error) && check_tokens(&job->chat, &chat, error) &&
         check_tokens(&chat, &job->chat, error);
    if (packed.attention.rope_style != original->attention.rope_style)
        job->interleaved_head = original->attention.head_dim;
    chat_source_free(&chat);
    layout_free(layout);
    config_free(&packed);
    tokenizer_free(tokenizer);
    catalog_close(catalog);
    return ok;
}

void metadata_notify(const struct pack_job *job)
{
    const struct model_config *cfg = &job->layout->config;
    if (has_sliding_layer(cfg) && cfg->sliding.window < cfg->max_positions &&
        !(job->arch->features & ARCH_WINDOWS))
        observer_notice(job->options->observer,
                        "llama.cpp ignores this model's sliding window, and will differ beyond %u tokens",
                        cfg->sliding.window);
    if (tokenizer_has_prepend_scheme(job->tokenizer))
        observer_notice(job->options->observer,
                        "llama.cpp ignores this tokenizer's prepend_scheme, and will put a space before all "
                        "text at the start or after a control token");
}
