#include "pack/settings.h"

#include "base/arith.h"
#include "format/unwritable.h"
#include "pack/nearly.h"
#include "pack/rope.h"

static bool slides(const struct model_config *cfg)
{
    for (uint32_t i = 0; i < cfg->layer_count; i++)
        if (cfg->layers[i].attn_kind == ATTN_SLIDING)
            return true;
    return false;
}

bool pack_window_is_ignored(const struct model_config *cfg, const struct form *form)
{
    return slides(cfg) && cfg->window < cfg->max_positions && !(form->takes & FORM_WINDOWS);
}

/* Readers tell a layer's block by which of these two counts is zero. Qwen3.5 has a key for that instead. */
static uint32_t kv_heads_in(const struct model_config *cfg, uint32_t layer)
{
    struct layer_config is = cfg->layers[layer];
    return layer_attends(is) || is.blocks[MIXER] == BLOCK_GATED_DELTANET ? kv_heads_of(cfg, is.attn_kind) : 0;
}

static uint32_t mlp_width_in(const struct model_config *cfg, uint32_t layer)
{
    struct layer_config is = cfg->layers[layer];
    return is.blocks[FEED_FORWARD] == BLOCK_NONE ? 0
           : is.shares_kv                        ? cfg->shared_kv_intermediate_size
                                                 : cfg->intermediate_size;
}

/* One number where the layers agree, and otherwise a list. */
static void put_by_layer(struct gguf_writer *writer, const char *key, const struct model_config *cfg,
                         uint32_t (*value)(const struct model_config *cfg, uint32_t layer))
{
    uint32_t alike = 1;
    while (alike < cfg->layer_count && value(cfg, alike) == value(cfg, 0))
        alike++;
    if (alike == cfg->layer_count) {
        gguf_put_count(writer, key, value(cfg, 0));
        return;
    }
    gguf_put_array(writer, key, CATALOG_INTEGERS, cfg->layer_count);
    for (uint32_t i = 0; i < cfg->layer_count; i++)
        gguf_add_integer(writer, (int32_t)value(cfg, i));
}

static void put_router(const struct model_config *cfg, struct gguf_writer *writer)
{
    gguf_put_float(writer, "expert_weights_scale", cfg->sigmoid_weight ? cfg->sigmoid_weight : 1);
    gguf_put_flag(writer, "expert_weights_norm", cfg->norm_topk_prob);
    if (!cfg->expert_groups)
        return;
    gguf_put_count(writer, "expert_group_count", cfg->expert_groups);
    gguf_put_count(writer, "expert_group_used_count", cfg->active_groups);
}

static void put_experts(const struct model_config *cfg, const struct form *form, struct gguf_writer *writer)
{
    uint32_t dense = 0;
    while (dense < cfg->layer_count && cfg->layers[dense].blocks[FEED_FORWARD] == BLOCK_MLP)
        dense++;
    gguf_put_count(writer, "leading_dense_block_count", dense);
    gguf_put_count(writer, "expert_count", cfg->experts);
    gguf_put_count(writer, "expert_used_count", cfg->active_experts);
    gguf_put_count(writer, "expert_feed_forward_length", cfg->moe_intermediate_size);
    gguf_put_count(writer, "expert_gating_func", cfg->sigmoid_weight ? GGUF_SIGMOID : GGUF_SOFTMAX);
    /* An architecture reads one of these two, or neither. */
    gguf_put_count(writer, "expert_shared_count",
                   (uint32_t)divide_up(cfg->shared_intermediate_size, cfg->moe_intermediate_size));
    if (cfg->shared_intermediate_size)
        gguf_put_count(writer, "expert_shared_feed_forward_length", cfg->shared_intermediate_size);
    if (form->takes & FORM_ROUTER_SETTINGS)
        put_router(cfg, writer);
}

static void put_multipliers(const struct model_config *cfg, struct gguf_writer *writer)
{
    gguf_put_float(writer, "embedding_scale", cfg->embedding_scale);
    gguf_put_float(writer, "residual_scale", cfg->residual_scale);
    gguf_put_float(writer, "attention.scale", cfg->attention_scale);
    gguf_put_float(writer, "logit_scale", 1 / cfg->logit_scale);
}

bool pack_settings(const struct model_layout *layout, const struct form *form, struct gguf_writer *writer,
                   sl_error *error)
{
    const struct model_config *cfg = &layout->config;
    writer->section = form->family->architecture;
    gguf_put_count(writer, "vocab_size", layout->vocab_size);
    gguf_put_count(writer, "block_count", cfg->layer_count);
    gguf_put_count(writer, "context_length", cfg->max_positions);
    gguf_put_count(writer, "embedding_length", cfg->hidden_size);
    put_by_layer(writer, "feed_forward_length", cfg, mlp_width_in);
    gguf_put_count(writer, "attention.head_count", cfg->heads);
    put_by_layer(writer, "attention.head_count_kv", cfg, kv_heads_in);
    gguf_put_count(writer, "attention.key_length", cfg->head_dim);
    gguf_put_count(writer, "attention.value_length", cfg->kv_lora_rank ? cfg->kv_lora_rank : cfg->head_dim);
    gguf_put_float(writer, "attention.layer_norm_rms_epsilon", cfg->rms_norm_eps);
    /* The one exception: a window that llama.cpp ignores is written, since only long texts reach it. */
    if (slides(cfg) || form->takes & FORM_WINDOWS)
        gguf_put_count(writer, "attention.sliding_window", cfg->window);
    if (cfg->logit_softcap)
        gguf_put_float(writer, "final_logit_softcapping", cfg->logit_softcap);
    if (cfg->experts)
        put_experts(cfg, form, writer);
    if (form->takes & FORM_MULTIPLIERS)
        put_multipliers(cfg, writer);
    return pack_rope(cfg, form, writer, error) &&
           (!form->put_own_keys || form->put_own_keys(cfg, writer, error));
}

static const char *first_difference(const struct model_config *a, const struct model_config *b)
{
    for (uint32_t i = 0; i < a->layer_count; i++) {
        enum attn_kind attn_kind = a->layers[i].attn_kind;
        if (attn_kind != b->layers[i].attn_kind)
            return "this use of sliding_window";
        if (a->layers[i].blocks[MIXER] != b->layers[i].blocks[MIXER])
            return "this order of layer_types";
        if (a->layers[i].blocks[FEED_FORWARD] != b->layers[i].blocks[FEED_FORWARD])
            return "a dense layer among experts (mlp_only_layers, decoder_sparse_step)";
        const char *lost = pack_rope_difference(&a->ropes[attn_kind], &b->ropes[attn_kind]);
        if (lost)
            return lost;
    }
    const struct {
        bool same;
        const char *name;
    } settings[] = {
        {a->activation == b->activation, "this hidden_act"},
        {a->norm_topk_prob == b->norm_topk_prob, "this norm_topk_prob"},
        {a->sigmoid_weight == b->sigmoid_weight, "this routed_scaling_factor"},
        {a->expert_groups == b->expert_groups, "this n_group"},
        {a->convolution_bias == b->convolution_bias, "this conv_bias"},
        {a->output_bias == b->output_bias, "this attention_bias"},
        {nearly(a->embedding_scale, b->embedding_scale), "the scale of the embeddings"},
        {nearly(a->residual_scale, b->residual_scale), "the scale of the residuals"},
        {nearly(a->attention_scale, b->attention_scale), "the scale of attention (query_pre_attn_scalar)"},
        {nearly(a->logit_scale, b->logit_scale), "the scale of the logits"},
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        if (!settings[i].same)
            return settings[i].name;
    return NULL;
}

bool pack_check_settings(const struct model_config *original, const struct model_config *packed,
                         sl_error *error)
{
    const char *difference = first_difference(original, packed);
    return !difference || UNWRITABLE(error, "%s", difference);
}
