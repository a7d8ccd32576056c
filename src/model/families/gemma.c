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
    .max_positions = 131072, .attention.heads = 8, .attention.kv_heads = 4, .attention.head_dim = 256,       \
    .attention.rope.theta = 1e6, .mlp.activation = ACTIVATION_GELU_TANH, .post_norms = true,                 \
    .attention.qk_norms = true, .tie_embeddings = true

static void configure_gemma(struct settings *s, struct model_config *cfg, uint32_t window)
{
    cfg->embedding_scale = sqrtf((float)cfg->hidden_size);
    cfg->logit_softcap = (float)settings_positive(s, "final_logit_softcapping", "final_logit_softcapping", 0);
    cfg->sliding.window =
        settings_count(s, "sliding_window", "attention.sliding_window", s->architecture ? 0 : window);

    settings_refuse(s, "attn_logit_softcapping", "attn_logit_softcapping");

    cfg->checkpoint_names[TENSOR_MIXER_POST_NORM] = "post_attention_layernorm";
    cfg->checkpoint_names[TENSOR_FEED_FORWARD_NORM] = "pre_feedforward_layernorm";
}

/* In GGUF, what scales RoPE is for the global layers alone. */
static void configure_ropes(struct settings *s, struct model_config *cfg)
{
    uint32_t head_dim = cfg->sliding.head_dim ? cfg->sliding.head_dim : cfg->attention.head_dim;
    cfg->sliding.rope = (struct rope){
        .dims = settings_count(s, NULL, "rope.dimension_count_swa", head_dim),
        .undivided = true,
        .theta = settings_positive(s, "rope_local_base_freq", "rope.freq_base_swa", 1e4),
        .original_context = cfg->max_positions,
        .attention_factor = settings_positive(s, NULL, "rope.scaling.attn_factor", 1),
    };
    json_object *by_type = settings_find(s, "rope_parameters", NULL);
    json_object *full = json_member(by_type, "full_attention"),
                *sliding = json_member(by_type, "sliding_attention");
    if (full)
        configure_rope(s, full, cfg->attention.head_dim, &cfg->attention.rope);
    if (sliding)
        configure_rope(s, sliding, head_dim, &cfg->sliding.rope);
}

static bool slides(struct settings *s, const struct model_config *cfg, uint32_t period)
{
    return layer_has_type(s, cfg, "sliding_attention", cfg->sliding.window ? period : 1);
}

static void configure_gemma3(struct settings *s, struct model_config *cfg)
{
    configure_gemma(s, cfg, 4096);
    configure_ropes(s, cfg);
    /* GGUF does not keep this setting. Only the 27B model, with 62 layers, departs from its head size. */
    double scalar = !s->architecture         ? 256
                    : cfg->layer_count == 62 ? (double)cfg->hidden_size / cfg->attention.heads
                                             : cfg->attention.head_dim;
    cfg->attention.scale = (float)(1 / sqrt(settings_positive(s, "query_pre_attn_scalar", NULL, scalar)));
}

static void configure_gemma3_layer(struct settings *s, const struct model_config *cfg,
                                   struct layer_config *layer)
{
    if (slides(s, cfg, settings_count(s, "sliding_window_pattern", NULL, 6)))
        layer_slide(s, cfg, layer);
}

const struct family gemma3_family = {"gemma3", "gemma3", .defaults = {GEMMA_DEFAULTS, .norms_add_one = true},
                                     .configure = configure_gemma3,
                                     .configure_layer = configure_gemma3_layer};

/* transformers gives the last layer full attention, whatever the config lists. */
static bool gemma4_slides(struct settings *s, const struct model_config *cfg)
{
    return slides(s, cfg, 6) && (s->architecture || s->layer + 1 < cfg->layer_count);
}

static bool has_tensor(const struct settings *s, const char *role)
{
    char name[64];
    snprintf(name, sizeof name, "blk.%u.%s.weight", s->layer, role);
    return catalog_find(s->catalog, name);
}

/* GGUF lists the KV heads by layer. */
static void configure_gguf_heads(struct settings *s, struct model_config *cfg)
{
    cfg->sliding.head_dim = settings_count(s, NULL, "attention.key_length_swa", REQUIRED);

    if (!catalog_find(s->catalog, ROPE_DIVISORS))
        settings_damaged(s, "the tensor " ROPE_DIVISORS " is missing");
}

/* Newer configs repeat the global layers' heads under each one's number. */
static void apply_layer_config(struct settings *s, struct model_config *cfg, const char *number,
                               json_object *config)
{
    struct settings inner = *s;
    inner.object = config;
    cfg->attention.head_dim = settings_count(&inner, "head_dim", NULL, cfg->sliding.head_dim);
    cfg->attention.kv_heads = settings_count(&inner, "num_key_value_heads", NULL, cfg->sliding.kv_heads);
    s->failed = inner.failed;
    unsigned long layer = strtoul(number, NULL, 10);
    int known = !!json_member(config, "head_dim") + !!json_member(config, "num_key_value_heads");
    s->layer = (uint32_t)MIN(layer, cfg->layer_count);
    if (layer >= cfg->layer_count || gemma4_slides(s, cfg) || !known ||
        json_object_object_length(config) != known)
        settings_unsupported(s, "the per_layer_config of layer %.20s", number);
}

static void configure_checkpoint_heads(struct settings *s, struct model_config *cfg)
{

    cfg->sliding.head_dim = cfg->attention.head_dim;
    cfg->sliding.kv_heads = cfg->attention.kv_heads;
    cfg->attention.keys_are_values = settings_flag(s, "attention_k_eq_v", NULL, false);
    json_object *layers = settings_find(s, "per_layer_config", NULL);
    if (json_object_is_type(layers, json_type_object)) {
        for (struct lh_entry *entry = lh_table_head(json_object_get_object(layers)); entry;
             entry = lh_entry_next(entry))
            apply_layer_config(s, cfg, lh_entry_k(entry), lh_entry_v(entry));
    } else {
        cfg->attention.head_dim = settings_count(s, "global_head_dim", NULL, 512);
        if (cfg->attention.keys_are_values)
            cfg->attention.kv_heads =
                settings_count(s, "num_global_key_value_heads", NULL, cfg->attention.kv_heads);
    }

    cfg->attention.rope.dims = cfg->attention.head_dim;
    if (!settings_find(s, "rope_parameters", NULL))
        cfg->attention.rope.nope_pairs = cfg->attention.head_dim / 2 - cfg->attention.head_dim / 8;
}

static void configure_mixture(struct settings *s, struct model_config *cfg)
{
    configure_experts(s, cfg, moe_intermediate_size_of(s));

    cfg->moe.shared_intermediate_size = cfg->mlp.intermediate_size;
    cfg->moe.norm_topk_prob = cfg->moe.own_norms = true;
    cfg->checkpoint_names[TENSOR_ROUTER] = "router.proj";
    cfg->checkpoint_names[TENSOR_EXPERTS_GATE_UP] = "experts.gate_up_proj$";
    cfg->checkpoint_names[TENSOR_EXPERTS_GATE] = "experts.switch_glu.gate_proj";
    cfg->checkpoint_names[TENSOR_EXPERTS_UP] = "experts.switch_glu.up_proj";
    cfg->checkpoint_names[TENSOR_EXPERTS_DOWN] = "experts.down_proj$|experts.switch_glu.down_proj";
}

/* The window and the width of the layers' embeddings start as the family's defaults. */
static void configure_gemma4(struct settings *s, struct model_config *cfg)
{
    configure_gemma(s, cfg, cfg->sliding.window);
    if (s->architecture)
        configure_gguf_heads(s, cfg);
    else
        configure_checkpoint_heads(s, cfg);
    configure_ropes(s, cfg);

    cfg->attention.scale = 1;
    cfg->attention.value_norms = cfg->layer_scales = true;
    cfg->per_layer_embed_size =
        settings_count_or_zero(s, "hidden_size_per_layer_input", "embedding_length_per_layer_input",
                               s->architecture ? 0 : cfg->per_layer_embed_size);
    if (settings_flag(s, "enable_moe_block", NULL, settings_count(s, NULL, "expert_count", 0) > 0))
        configure_mixture(s, cfg);
    /* "vision" is for the tokens of an image alone. */
    if (strcmp(settings_text(s, "use_bidirectional_attention", NULL, "vision"), "vision") != 0)
        settings_refuse(s, "use_bidirectional_attention", NULL);
}

static void configure_gemma4_layer(struct settings *s, const struct model_config *cfg,
                                   struct layer_config *layer)
{
    struct attention_config *attention = &layer->attention;
    if (gemma4_slides(s, cfg)) {
        layer_slide(s, cfg, layer);
        attention->keys_are_values = false;
    } else if (s->architecture) {
        attention->keys_are_values = has_tensor(s, "attn_k") && !has_tensor(s, "attn_v");
    }
    uint32_t sharing = settings_count(s, "num_kv_shared_layers", "attention.shared_kv_layers", 0);
    attention->shares_kv = s->layer + sharing >= cfg->layer_count;
    if (attention->shares_kv && settings_flag(s, "use_double_wide_mlp", NULL, false))
        layer->mlp.intermediate_size *= 2;
    /* Beside experts, the MLP is their shared expert. */
    if (layer->moe.experts)
        layer->moe.shared_intermediate_size = layer->mlp.intermediate_size;
}

const struct family gemma4_family = {
    "gemma4", "gemma4", .defaults = {GEMMA_DEFAULTS, .sliding.window = 512, .per_layer_embed_size = 256},
    .configure = configure_gemma4, .configure_layer = configure_gemma4_layer};

const struct family gemma4_unified_family = {
    "gemma4_unified", "gemma4", .defaults = {GEMMA_DEFAULTS, .sliding.window = 1024},
    .configure = configure_gemma4, .configure_layer = configure_gemma4_layer};
