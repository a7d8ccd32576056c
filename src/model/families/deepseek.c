/* DeepSeek-V3 and its kin: latent attention, and after some dense layers, experts beside a shared one. */
#include "model/families/family.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* GGUF once gave the heads' sizes under the usual keys, and now gives the latent's there. */
static uint32_t gguf_size(struct settings *s, const char *key, const char *old_key)
{
    return settings_count(s, NULL, settings_find(s, NULL, key) ? key : old_key, REQUIRED);
}

static void describe_latent(struct settings *s, struct description *d)
{
    struct rope *rope = &d->ropes[REACH_ALL];
    rope->columns = settings_count(s, "qk_rope_head_dim", "rope.dimension_count", REQUIRED);
    d->ropes[REACH_WINDOW] = *rope;
    d->latent_width = settings_count(s, "kv_lora_rank", "attention.kv_lora_rank", REQUIRED);
    d->query_rank = settings_count(s, "q_lora_rank", "attention.q_lora_rank", 0);
    if (s->architecture) {
        d->unturned_size = gguf_size(s, "attention.key_length_mla", "attention.key_length") - rope->columns;
        d->value_size = gguf_size(s, "attention.value_length_mla", "attention.value_length");
    } else {
        d->unturned_size = settings_count(s, "qk_nope_head_dim", NULL, REQUIRED);
        d->value_size = settings_count(s, "v_head_dim", NULL, REQUIRED);
    }
    d->kv_heads = 1;
    d->head_size = d->latent_width + rope->columns;
    d->attention_scale = (float)(pow(1 + rope->sharpening, 2) / sqrt(d->unturned_size + rope->columns));
    d->pairing = settings_flag(s, "rope_interleave", NULL, true) ? PAIRING_NEIGHBOURS : PAIRING_HALVES;
    for (uint32_t i = 0; i < d->layer_count; i++)
        d->layers[i].blocks[MIXER] = BLOCK_LATENT;
    settings_refuse(s, NULL, "attention.temperature_scale");
    /* llama.cpp puts it into the scale of the scores as well. */
    if (settings_positive(s, NULL, "rope.scaling.attn_factor", 1) != 1)
        settings_refuse(s, NULL, "rope.scaling.attn_factor");
}

static void describe_mixture(struct settings *s, struct description *d, uint32_t dense)
{
    describe_latent(s, d);
    dense = settings_count_or_zero(s, "first_k_dense_replace", "leading_dense_block_count", dense);
    if (dense >= d->layer_count)
        return;
    describe_experts(s, d, expert_width_of(s));
    describe_shared_experts(s, d);
    describe_dense_layers(d, dense);
    if (settings_count(s, "moe_layer_freq", NULL, 1) != 1)
        settings_refuse(s, "moe_layer_freq", NULL);
}

/* Only the Lite model's router, which is a plain softmax. */
static void describe_softmax_router(struct settings *s, struct description *d)
{
    d->renormalize_experts = settings_flag(s, NULL, "expert_weights_norm", false);
    settings_refuse(s, "norm_topk_prob", NULL);
    if (settings_positive(s, "routed_scaling_factor", "expert_weights_scale", 1) != 1)
        settings_refuse(s, "routed_scaling_factor", "expert_weights_scale");
    if (settings_count(s, "n_group", NULL, 0) > 1)
        settings_refuse(s, "n_group", NULL);
}

static void describe_v2(struct settings *s, struct description *d)
{
    describe_mixture(s, d, 0);
    describe_softmax_router(s, d);
}

/* GGUF has one name for them all. A file that names no router has a sigmoid if it has a bias for it. */
static bool has_softmax(struct settings *s, const struct description *d)
{
    char name[64];
    snprintf(name, sizeof name, "blk.%u.exp_probs_b.bias", d->layer_count - 1);
    return s->architecture &&
           settings_count(s, NULL, "expert_gating_func",
                          catalog_find(s->catalog, name) ? GGUF_SIGMOID : GGUF_SOFTMAX) == GGUF_SOFTMAX;
}

static void describe_v3(struct settings *s, struct description *d)
{
    describe_mixture(s, d, s->architecture ? 0 : 3);
    if (!d->experts)
        return;
    /* The class's defaults. GGUF leaves these out where they do nothing. */
    if (!s->architecture) {
        d->sigmoid_weight = 2.5F;
        d->expert_groups = 8;
        d->active_groups = 4;
    }
    (has_softmax(s, d) ? describe_softmax_router : describe_sigmoid_router)(s, d);
}

/* GLM-4.7-Flash. */
static void describe_lite(struct settings *s, struct description *d)
{
    describe_mixture(s, d, 1);
    d->sigmoid_weight = 1.8F;
    describe_sigmoid_router(s, d);
    json_object *types = settings_find(s, "mlp_layer_types", NULL);
    for (uint32_t i = 0; d->experts && i < d->layer_count && i < json_length(types); i++) {
        const char *type = json_object_get_string(json_object_array_get_idx(types, i));
        d->layers[i].blocks[FEED_FORWARD] = type && strcmp(type, "sparse") == 0 ? BLOCK_EXPERTS : BLOCK_MLP;
    }
}

const struct family deepseek_v3_family = {"deepseek_v3", "deepseek2", {.context = 4096}, describe_v3};
const struct family deepseek_v2_family = {"deepseek_v2", "deepseek2", {.context = 2048}, describe_v2};
const struct family kimi_k2_family = {"kimi_k2", "deepseek2", {.context = 4096}, describe_v3};
const struct family kimi_k25_family = {"kimi_k25", "deepseek2", {.context = 4096}, describe_v3};
const struct family glm4_moe_lite_family = {
    "glm4_moe_lite", "deepseek2", {.context = 202752, .norm_epsilon = 1e-5F}, describe_lite};
const struct family youtu_family = {
    "youtu", "deepseek2", {.context = 131072, .tied_output = true}, describe_latent};
const struct family youtu_llm_family = {
    "youtu_llm", "deepseek2", {.context = 131072, .tied_output = true}, describe_latent};
