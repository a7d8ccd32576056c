#include "pack/settings.h"

#include "base/arith.h"
#include "format/unwritable.h"
#include "pack/nearly.h"
#include "pack/rope.h"

static bool slides(const struct model_config *cfg)
{
    for (uint32_t i = 0; i < cfg->layer_count; i++)
        if (cfg->layers[i].attention.window)
            return true;
    return false;
}

bool pack_window_is_ignored(const struct model_config *cfg, const struct form *form)
{
    return slides(cfg) && cfg->sliding.window < cfg->max_positions && !(form->takes & FORM_WINDOWS);
}

/* Readers tell a layer's block by which of these two counts is zero. Qwen3.5 has a key for that instead. */
static uint32_t kv_heads_in(const struct model_config *cfg, uint32_t layer)
{
    const struct layer_config *is = &cfg->layers[layer];
    return layer_attends(is) || is->blocks[MIXER] == BLOCK_GATED_DELTANET ? is->attention.kv_heads : 0;
}

static uint32_t mlp_width_in(const struct model_config *cfg, uint32_t layer)
{
    const struct layer_config *is = &cfg->layers[layer];
    return is->blocks[FEED_FORWARD] == BLOCK_NONE ? 0 : is->mlp.intermediate_size;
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
    gguf_put_float(writer, "expert_weights_scale",
                   cfg->moe.router == ROUTER_SIGMOID ? cfg->moe.routed_scaling_factor : 1);
    gguf_put_flag(writer, "expert_weights_norm", cfg->moe.norm_topk_prob);
    if (!cfg->moe.groups)
        return;
    gguf_put_count(writer, "expert_group_count", cfg->moe.groups);
    gguf_put_count(writer, "expert_group_used_count", cfg->moe.active_groups);
}

static void put_experts(const struct model_config *cfg, const struct form *form, struct gguf_writer *writer)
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
    if (form->takes & FORM_ROUTER_SETTINGS)
        put_router(cfg, writer);
}

static void put_multipliers(const struct model_config *cfg, struct gguf_writer *writer)
{
    gguf_put_float(writer, "embedding_scale", cfg->embedding_scale);
    gguf_put_float(writer, "residual_scale", cfg->residual_scale);
    gguf_put_float(writer, "attention.scale", cfg->attention.scale);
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
    gguf_put_count(writer, "attention.head_count", cfg->attention.heads);
    put_by_layer(writer, "attention.head_count_kv", cfg, kv_heads_in);
    gguf_put_count(writer, "attention.key_length", cfg->attention.head_dim);
    gguf_put_count(writer, "attention.value_length",
                   cfg->attention.kv_lora_rank ? cfg->attention.kv_lora_rank : cfg->attention.head_dim);
    gguf_put_float(writer, "attention.layer_norm_rms_epsilon", cfg->rms_norm_eps);
    /* The one exception: a window that llama.cpp ignores is written, since only long texts reach it. */
    if (slides(cfg) || form->takes & FORM_WINDOWS)
        gguf_put_count(writer, "attention.sliding_window", cfg->sliding.window);
    if (cfg->logit_softcap)
        gguf_put_float(writer, "final_logit_softcapping", cfg->logit_softcap);
    if (cfg->moe.experts)
        put_experts(cfg, form, writer);
    if (form->takes & FORM_MULTIPLIERS)
        put_multipliers(cfg, writer);
    return pack_rope(cfg, form, writer, error) &&
           (!form->put_own_keys || form->put_own_keys(cfg, writer, error));
}

static const char *first_difference(const struct model_config *a, const struct model_config *b)
{
    for (uint32_t i = 0; i < a->layer_count; i++) {
        const struct attention_config *x = &a->layers[i].attention, *y = &b->layers[i].attention;
        if (!x->window != !y->window)
            return "this use of sliding_window";
        if (a->layers[i].blocks[MIXER] != b->layers[i].blocks[MIXER])
            return "this order of layer_types";
        if (a->layers[i].blocks[FEED_FORWARD] != b->layers[i].blocks[FEED_FORWARD])
            return "a dense layer among experts (mlp_only_layers, decoder_sparse_step)";
        const char *lost = pack_rope_difference(&x->rope, &y->rope);
        if (lost)
            return lost;
    }
    const struct {
        bool same;
        const char *name;
    } settings[] = {
        {a->mlp.activation == b->mlp.activation, "this hidden_act"},
        {a->moe.norm_topk_prob == b->moe.norm_topk_prob, "this norm_topk_prob"},
        {a->moe.routed_scaling_factor == b->moe.routed_scaling_factor, "this routed_scaling_factor"},
        {a->moe.groups == b->moe.groups, "this n_group"},
        {a->recurrent.conv_bias == b->recurrent.conv_bias, "this conv_bias"},
        {a->attention.output_bias == b->attention.output_bias, "this attention_bias"},
        {nearly(a->embedding_scale, b->embedding_scale), "the scale of the embeddings"},
        {nearly(a->residual_scale, b->residual_scale), "the scale of the residuals"},
        {nearly(a->attention.scale, b->attention.scale), "the scale of attention (query_pre_attn_scalar)"},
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
