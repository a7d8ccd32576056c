/* Gemma has norms on both sides of each block, and several windowed layers to each global one. Gemma 4 gives
 * the two kinds different heads. One size adds experts beside the MLP, and the small ones have an embedding
 * for each layer, and last layers with no keys and values of their own. */
#include "model/families/family.h"

#include "base/arith.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define GEMMA_DEFAULTS                                                                                       \
    .max_positions = 131072, .heads = 8, .kv_heads = 4, .head_dim = 256, .ropes[ATTN_FULL].theta = 1e6,      \
    .activation = ACTIVATION_GELU_TANH, .post_norms = true, .qk_norms = true, .tie_embeddings = true

static void configure_gemma(struct settings *s, struct model_config *cfg, uint32_t window, uint32_t period)
{
    cfg->embedding_scale = sqrtf((float)cfg->hidden_size);
    cfg->logit_softcap = (float)settings_positive(s, "final_logit_softcapping", "final_logit_softcapping", 0);
    cfg->window =
        settings_count(s, "sliding_window", "attention.sliding_window", s->architecture ? 0 : window);
    configure_layer_types(s, cfg, "sliding_attention", cfg->window ? period : 1);
    settings_refuse(s, "attn_logit_softcapping", "attn_logit_softcapping");

    cfg->checkpoint_names[TENSOR_MIXER_POST_NORM] = "post_attention_layernorm";
    cfg->checkpoint_names[TENSOR_FEED_FORWARD_NORM] = "pre_feedforward_layernorm";
}

/* In GGUF, what scales RoPE is for the global layers alone. */
static void configure_ropes(struct settings *s, struct model_config *cfg)
{
    uint32_t size = head_dim_of(cfg, ATTN_SLIDING);
    cfg->ropes[ATTN_SLIDING] = (struct rope){
        .dims = settings_count(s, NULL, "rope.dimension_count_swa", size),
        .undivided = true,
        .theta = settings_positive(s, "rope_local_base_freq", "rope.freq_base_swa", 1e4),
        .original_context = cfg->max_positions,
        .attention_factor = settings_positive(s, NULL, "rope.scaling.attn_factor", 1),
    };
    static const char *const types[ATTN_KINDS] = {"full_attention", "sliding_attention"};
    for (enum attn_kind attn_kind = 0; attn_kind < ATTN_KINDS; attn_kind++) {
        json_object *parameters = json_member(settings_find(s, "rope_parameters", NULL), types[attn_kind]);
        if (parameters)
            configure_rope(s, parameters, head_dim_of(cfg, attn_kind), &cfg->ropes[attn_kind]);
    }
}

static void configure_gemma3(struct settings *s, struct model_config *cfg)
{
    configure_gemma(s, cfg, 4096, settings_count(s, "sliding_window_pattern", NULL, 6));
    configure_ropes(s, cfg);
    /* GGUF does not keep this setting. Only the 27B model, with 62 layers, departs from its head size. */
    double scalar = !s->architecture         ? 256
                    : cfg->layer_count == 62 ? (double)cfg->hidden_size / cfg->heads
                                             : cfg->head_dim;
    cfg->attention_scale = (float)(1 / sqrt(settings_positive(s, "query_pre_attn_scalar", NULL, scalar)));
}

const struct family gemma3_family = {
    "gemma3", "gemma3", {GEMMA_DEFAULTS, .norms_add_one = true}, configure_gemma3};

static uint32_t first_layer(const struct model_config *cfg, enum attn_kind attn_kind)
{
    for (uint32_t i = 0; i < cfg->layer_count; i++)
        if (cfg->layers[i].attn_kind == attn_kind)
            return i;
    return 0;
}

static bool has_tensor(const struct settings *s, const char *role)
{
    char name[64];
    snprintf(name, sizeof name, "blk.%u.%s.weight", s->layer, role);
    return catalog_find(s->catalog, name);
}

/* One layer of each reach speaks for all. The others' counts are checked against it. */
static void configure_gguf_heads(struct settings *s, struct model_config *cfg)
{
    cfg->window_head_dim = settings_count(s, NULL, "attention.key_length_swa", REQUIRED);
    s->layer = first_layer(cfg, ATTN_SLIDING);
    cfg->window_kv_heads = settings_layer_count(s, NULL, "attention.head_count_kv", REQUIRED);
    s->layer = first_layer(cfg, ATTN_FULL);
    cfg->kv_heads = settings_layer_count(s, NULL, "attention.head_count_kv", REQUIRED);

    cfg->keys_are_values = has_tensor(s, "attn_k") && !has_tensor(s, "attn_v");
    if (!catalog_find(s->catalog, ROPE_DIVISORS))
        settings_damaged(s, "the tensor " ROPE_DIVISORS " is missing");
}

/* Newer configs repeat the global layers' heads under each one's number. */
static void apply_layer_config(struct settings *s, struct model_config *cfg, const char *number,
                               json_object *config)
{
    struct settings inner = *s;
    inner.object = config;
    cfg->head_dim = settings_count(&inner, "head_dim", NULL, cfg->window_head_dim);
    cfg->kv_heads = settings_count(&inner, "num_key_value_heads", NULL, cfg->window_kv_heads);
    s->failed = inner.failed;
    unsigned long layer = strtoul(number, NULL, 10);
    int known = !!json_member(config, "head_dim") + !!json_member(config, "num_key_value_heads");
    if (layer >= cfg->layer_count || cfg->layers[layer].attn_kind != ATTN_FULL || !known ||
        json_object_object_length(config) != known)
        settings_unsupported(s, "the per_layer_config of layer %.20s", number);
}

static void configure_checkpoint_heads(struct settings *s, struct model_config *cfg)
{
    cfg->layers[cfg->layer_count - 1].attn_kind = ATTN_FULL; /* as transformers insists */
    cfg->window_head_dim = cfg->head_dim;
    cfg->window_kv_heads = cfg->kv_heads;
    cfg->keys_are_values = settings_flag(s, "attention_k_eq_v", NULL, false);
    json_object *layers = settings_find(s, "per_layer_config", NULL);
    if (json_object_is_type(layers, json_type_object)) {
        for (struct lh_entry *entry = lh_table_head(json_object_get_object(layers)); entry;
             entry = lh_entry_next(entry))
            apply_layer_config(s, cfg, lh_entry_k(entry), lh_entry_v(entry));
    } else {
        cfg->head_dim = settings_count(s, "global_head_dim", NULL, 512);
        if (cfg->keys_are_values)
            cfg->kv_heads = settings_count(s, "num_global_key_value_heads", NULL, cfg->kv_heads);
    }

    cfg->ropes[ATTN_FULL].dims = cfg->head_dim;
    if (!settings_find(s, "rope_parameters", NULL))
        cfg->ropes[ATTN_FULL].nope_pairs = cfg->head_dim / 2 - cfg->head_dim / 8;
}

static void configure_borrowers(struct settings *s, struct model_config *cfg)
{
    uint32_t count = settings_count(s, "num_kv_shared_layers", "attention.shared_kv_layers", 0);
    for (size_t i = saturating_sub(cfg->layer_count, count); i < cfg->layer_count; i++)
        cfg->layers[i].shares_kv = true;
    s->layer = cfg->layer_count - 1;
    cfg->shared_kv_intermediate_size =
        settings_layer_count(s, "intermediate_size", "feed_forward_length", REQUIRED)
        << settings_flag(s, "use_double_wide_mlp", NULL, false);
}

static void configure_mixture(struct settings *s, struct model_config *cfg)
{
    configure_experts(s, cfg, moe_intermediate_size_of(s));
    cfg->shared_intermediate_size = cfg->intermediate_size;
    cfg->norm_topk_prob = cfg->expert_norms = true;
    cfg->checkpoint_names[TENSOR_ROUTER] = "router.proj";
    cfg->checkpoint_names[TENSOR_EXPERTS_GATE_UP] = "experts.gate_up_proj$";
    cfg->checkpoint_names[TENSOR_EXPERTS_GATE] = "experts.switch_glu.gate_proj";
    cfg->checkpoint_names[TENSOR_EXPERTS_UP] = "experts.switch_glu.up_proj";
    cfg->checkpoint_names[TENSOR_EXPERTS_DOWN] = "experts.down_proj$|experts.switch_glu.down_proj";
}

/* The window and the width of the layers' embeddings start as the family's defaults. */
static void configure_gemma4(struct settings *s, struct model_config *cfg)
{
    configure_gemma(s, cfg, cfg->window, 6);
    if (s->architecture)
        configure_gguf_heads(s, cfg);
    else
        configure_checkpoint_heads(s, cfg);
    configure_ropes(s, cfg);
    configure_borrowers(s, cfg);
    cfg->attention_scale = 1;
    cfg->value_norms = cfg->layer_scales = true;
    cfg->per_layer_embed_size =
        settings_count_or_zero(s, "hidden_size_per_layer_input", "embedding_length_per_layer_input",
                               s->architecture ? 0 : cfg->per_layer_embed_size);
    if (settings_flag(s, "enable_moe_block", NULL, settings_count(s, NULL, "expert_count", 0) > 0))
        configure_mixture(s, cfg);
    /* "vision" is for the tokens of an image alone. */
    if (strcmp(settings_text(s, "use_bidirectional_attention", NULL, "vision"), "vision") != 0)
        settings_refuse(s, "use_bidirectional_attention", NULL);
}

const struct family gemma4_family = {
    "gemma4", "gemma4", {GEMMA_DEFAULTS, .window = 512, .per_layer_embed_size = 256}, configure_gemma4};

const struct family gemma4_unified_family = {
    "gemma4_unified", "gemma4", {GEMMA_DEFAULTS, .window = 1024}, configure_gemma4};
