#include "pack/settings.h"

#include "base/arith.h"
#include "format/unwritable.h"
#include "pack/nearly.h"
#include "pack/rope.h"

static bool slides(const struct description *d)
{
    for (uint32_t i = 0; i < d->layer_count; i++)
        if (d->layers[i].reach == REACH_WINDOW)
            return true;
    return false;
}

bool pack_window_is_ignored(const struct description *d, const struct form *form)
{
    return slides(d) && d->window < d->context && !(form->takes & FORM_WINDOWS);
}

/* Readers tell a layer's block by which of these two counts is zero. Qwen3.5 has a key for that instead. */
static uint32_t kv_heads_in(const struct description *d, uint32_t layer)
{
    struct layer_description is = d->layers[layer];
    return layer_attends(is) || is.blocks[MIXER] == BLOCK_DELTA ? kv_heads_of(d, is.reach) : 0;
}

static uint32_t mlp_width_in(const struct description *d, uint32_t layer)
{
    struct layer_description is = d->layers[layer];
    return is.blocks[FEED_FORWARD] == BLOCK_NONE ? 0 : is.borrows ? d->borrower_mlp_width : d->mlp_width;
}

/* One number where the layers agree, and otherwise a list. */
static void put_by_layer(struct gguf_writer *writer, const char *key, const struct description *d,
                         uint32_t (*value)(const struct description *d, uint32_t layer))
{
    uint32_t alike = 1;
    while (alike < d->layer_count && value(d, alike) == value(d, 0))
        alike++;
    if (alike == d->layer_count) {
        gguf_put_count(writer, key, value(d, 0));
        return;
    }
    gguf_put_array(writer, key, CATALOG_INTEGERS, d->layer_count);
    for (uint32_t i = 0; i < d->layer_count; i++)
        gguf_add_integer(writer, (int32_t)value(d, i));
}

static void put_router(const struct description *d, struct gguf_writer *writer)
{
    gguf_put_float(writer, "expert_weights_scale", d->sigmoid_weight ? d->sigmoid_weight : 1);
    gguf_put_flag(writer, "expert_weights_norm", d->renormalize_experts);
    if (!d->expert_groups)
        return;
    gguf_put_count(writer, "expert_group_count", d->expert_groups);
    gguf_put_count(writer, "expert_group_used_count", d->active_groups);
}

static void put_experts(const struct description *d, const struct form *form, struct gguf_writer *writer)
{
    uint32_t dense = 0;
    while (dense < d->layer_count && d->layers[dense].blocks[FEED_FORWARD] == BLOCK_MLP)
        dense++;
    gguf_put_count(writer, "leading_dense_block_count", dense);
    gguf_put_count(writer, "expert_count", d->experts);
    gguf_put_count(writer, "expert_used_count", d->active_experts);
    gguf_put_count(writer, "expert_feed_forward_length", d->expert_width);
    gguf_put_count(writer, "expert_gating_func", d->sigmoid_weight ? GGUF_SIGMOID : GGUF_SOFTMAX);
    /* An architecture reads one of these two, or neither. */
    gguf_put_count(writer, "expert_shared_count", (uint32_t)divide_up(d->shared_width, d->expert_width));
    if (d->shared_width)
        gguf_put_count(writer, "expert_shared_feed_forward_length", d->shared_width);
    if (form->takes & FORM_ROUTER_SETTINGS)
        put_router(d, writer);
}

static void put_multipliers(const struct description *d, struct gguf_writer *writer)
{
    gguf_put_float(writer, "embedding_scale", d->embedding_scale);
    gguf_put_float(writer, "residual_scale", d->residual_scale);
    gguf_put_float(writer, "attention.scale", d->attention_scale);
    gguf_put_float(writer, "logit_scale", 1 / d->logit_scale);
}

bool pack_settings(const struct blueprint *blueprint, const struct form *form, struct gguf_writer *writer,
                   sl_error *error)
{
    const struct description *d = &blueprint->description;
    writer->section = form->family->architecture;
    gguf_put_count(writer, "vocab_size", blueprint->vocabulary);
    gguf_put_count(writer, "block_count", d->layer_count);
    gguf_put_count(writer, "context_length", d->context);
    gguf_put_count(writer, "embedding_length", d->width);
    put_by_layer(writer, "feed_forward_length", d, mlp_width_in);
    gguf_put_count(writer, "attention.head_count", d->heads);
    put_by_layer(writer, "attention.head_count_kv", d, kv_heads_in);
    gguf_put_count(writer, "attention.key_length", d->head_size);
    gguf_put_count(writer, "attention.value_length", d->latent_width ? d->latent_width : d->head_size);
    gguf_put_float(writer, "attention.layer_norm_rms_epsilon", d->norm_epsilon);
    /* The one exception: a window that llama.cpp ignores is written, since only long texts reach it. */
    if (slides(d) || form->takes & FORM_WINDOWS)
        gguf_put_count(writer, "attention.sliding_window", d->window);
    if (d->logit_cap)
        gguf_put_float(writer, "final_logit_softcapping", d->logit_cap);
    if (d->experts)
        put_experts(d, form, writer);
    if (form->takes & FORM_MULTIPLIERS)
        put_multipliers(d, writer);
    return pack_rope(d, form, writer, error) && (!form->put_own_keys || form->put_own_keys(d, writer, error));
}

static const char *first_difference(const struct description *a, const struct description *b)
{
    for (uint32_t i = 0; i < a->layer_count; i++) {
        enum reach reach = a->layers[i].reach;
        if (reach != b->layers[i].reach)
            return "this use of sliding_window";
        if (a->layers[i].blocks[MIXER] != b->layers[i].blocks[MIXER])
            return "this order of layer_types";
        if (a->layers[i].blocks[FEED_FORWARD] != b->layers[i].blocks[FEED_FORWARD])
            return "a dense layer among experts (mlp_only_layers, decoder_sparse_step)";
        const char *lost = pack_rope_difference(&a->ropes[reach], &b->ropes[reach]);
        if (lost)
            return lost;
    }
    const struct {
        bool same;
        const char *name;
    } settings[] = {
        {a->activation == b->activation, "this hidden_act"},
        {a->renormalize_experts == b->renormalize_experts, "this norm_topk_prob"},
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

bool pack_check_settings(const struct description *original, const struct description *packed,
                         sl_error *error)
{
    const char *difference = first_difference(original, packed);
    return !difference || UNWRITABLE(error, "%s", difference);
}
