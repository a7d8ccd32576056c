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
    .context = 131072, .heads = 8, .kv_heads = 4, .head_size = 256, .ropes[REACH_ALL].base = 1e6,            \
    .activation = ACTIVATION_GELU_TANH, .post_norms = true, .qk_norms = true, .tied_output = true

static void describe_gemma(struct settings *s, struct description *d, uint32_t window, uint32_t period)
{
    d->embedding_scale = sqrtf((float)d->width);
    d->logit_cap = (float)settings_positive(s, "final_logit_softcapping", "final_logit_softcapping", 0);
    d->window = settings_count(s, "sliding_window", "attention.sliding_window", s->architecture ? 0 : window);
    describe_layer_types(s, d, "sliding_attention", d->window ? period : 1);
    settings_refuse(s, "attn_logit_softcapping", "attn_logit_softcapping");

    d->checkpoint_names[TENSOR_MIXER_POST_NORM] = "post_attention_layernorm";
    d->checkpoint_names[TENSOR_FEED_FORWARD_NORM] = "pre_feedforward_layernorm";
}

/* In GGUF, what scales RoPE is for the global layers alone. */
static void describe_ropes(struct settings *s, struct description *d)
{
    uint32_t size = head_size_of(d, REACH_WINDOW);
    d->ropes[REACH_WINDOW] = (struct rope){
        .columns = settings_count(s, NULL, "rope.dimension_count_swa", size),
        .undivided = true,
        .base = settings_positive(s, "rope_local_base_freq", "rope.freq_base_swa", 1e4),
        .original_context = d->context,
        .amplitude = settings_positive(s, NULL, "rope.scaling.attn_factor", 1),
    };
    static const char *const types[REACHES] = {"full_attention", "sliding_attention"};
    for (enum reach reach = 0; reach < REACHES; reach++) {
        json_object *parameters = json_member(settings_find(s, "rope_parameters", NULL), types[reach]);
        if (parameters)
            describe_rope(s, parameters, head_size_of(d, reach), &d->ropes[reach]);
    }
}

static void describe_gemma3(struct settings *s, struct description *d)
{
    describe_gemma(s, d, 4096, settings_count(s, "sliding_window_pattern", NULL, 6));
    describe_ropes(s, d);
    /* GGUF does not keep this setting. Only the 27B model, with 62 layers, departs from its head size. */
    double scalar = !s->architecture       ? 256
                    : d->layer_count == 62 ? (double)d->width / d->heads
                                           : d->head_size;
    d->attention_scale = (float)(1 / sqrt(settings_positive(s, "query_pre_attn_scalar", NULL, scalar)));
}

const struct family gemma3_family = {
    "gemma3", "gemma3", {GEMMA_DEFAULTS, .norms_add_one = true}, describe_gemma3};

static uint32_t first_layer(const struct description *d, enum reach reach)
{
    for (uint32_t i = 0; i < d->layer_count; i++)
        if (d->layers[i].reach == reach)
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
static void describe_gguf_heads(struct settings *s, struct description *d)
{
    d->window_head_size = settings_count(s, NULL, "attention.key_length_swa", REQUIRED);
    s->layer = first_layer(d, REACH_WINDOW);
    d->window_kv_heads = settings_layer_count(s, NULL, "attention.head_count_kv", REQUIRED);
    s->layer = first_layer(d, REACH_ALL);
    d->kv_heads = settings_layer_count(s, NULL, "attention.head_count_kv", REQUIRED);

    d->keys_are_values = has_tensor(s, "attn_k") && !has_tensor(s, "attn_v");
    if (!catalog_find(s->catalog, ROPE_DIVISORS))
        settings_damaged(s, "the tensor " ROPE_DIVISORS " is missing");
}

/* Newer configs repeat the global layers' heads under each one's number. */
static void apply_layer_config(struct settings *s, struct description *d, const char *number,
                               json_object *config)
{
    struct settings inner = *s;
    inner.object = config;
    d->head_size = settings_count(&inner, "head_dim", NULL, d->window_head_size);
    d->kv_heads = settings_count(&inner, "num_key_value_heads", NULL, d->window_kv_heads);
    s->failed = inner.failed;
    unsigned long layer = strtoul(number, NULL, 10);
    int known = !!json_member(config, "head_dim") + !!json_member(config, "num_key_value_heads");
    if (layer >= d->layer_count || d->layers[layer].reach != REACH_ALL || !known ||
        json_object_object_length(config) != known)
        settings_unsupported(s, "the per_layer_config of layer %.20s", number);
}

static void describe_checkpoint_heads(struct settings *s, struct description *d)
{
    d->layers[d->layer_count - 1].reach = REACH_ALL; /* as transformers insists */
    d->window_head_size = d->head_size;
    d->window_kv_heads = d->kv_heads;
    d->keys_are_values = settings_flag(s, "attention_k_eq_v", NULL, false);
    json_object *layers = settings_find(s, "per_layer_config", NULL);
    if (json_object_is_type(layers, json_type_object)) {
        for (struct lh_entry *entry = lh_table_head(json_object_get_object(layers)); entry;
             entry = lh_entry_next(entry))
            apply_layer_config(s, d, lh_entry_k(entry), lh_entry_v(entry));
    } else {
        d->head_size = settings_count(s, "global_head_dim", NULL, 512);
        if (d->keys_are_values)
            d->kv_heads = settings_count(s, "num_global_key_value_heads", NULL, d->kv_heads);
    }

    d->ropes[REACH_ALL].columns = d->head_size;
    if (!settings_find(s, "rope_parameters", NULL))
        d->ropes[REACH_ALL].still_pairs = d->head_size / 2 - d->head_size / 8;
}

static void describe_borrowers(struct settings *s, struct description *d)
{
    uint32_t count = settings_count(s, "num_kv_shared_layers", "attention.shared_kv_layers", 0);
    for (size_t i = saturating_sub(d->layer_count, count); i < d->layer_count; i++)
        d->layers[i].borrows = true;
    s->layer = d->layer_count - 1;
    d->borrower_mlp_width = settings_layer_count(s, "intermediate_size", "feed_forward_length", REQUIRED)
                            << settings_flag(s, "use_double_wide_mlp", NULL, false);
}

static void describe_mixture(struct settings *s, struct description *d)
{
    describe_experts(s, d, expert_width_of(s));
    d->shared_width = d->mlp_width;
    d->renormalize_experts = d->expert_norms = true;
    d->checkpoint_names[TENSOR_ROUTER] = "router.proj";
    d->checkpoint_names[TENSOR_EXPERTS_GATE_UP] = "experts.gate_up_proj$";
    d->checkpoint_names[TENSOR_EXPERTS_GATE] = "experts.switch_glu.gate_proj";
    d->checkpoint_names[TENSOR_EXPERTS_UP] = "experts.switch_glu.up_proj";
    d->checkpoint_names[TENSOR_EXPERTS_DOWN] = "experts.down_proj$|experts.switch_glu.down_proj";
}

/* The window and the width of the layers' embeddings start as the family's defaults. */
static void describe_gemma4(struct settings *s, struct description *d)
{
    describe_gemma(s, d, d->window, 6);
    if (s->architecture)
        describe_gguf_heads(s, d);
    else
        describe_checkpoint_heads(s, d);
    describe_ropes(s, d);
    describe_borrowers(s, d);
    d->attention_scale = 1;
    d->value_norms = d->layer_scales = true;
    d->input_width =
        settings_count_or_zero(s, "hidden_size_per_layer_input", "embedding_length_per_layer_input",
                               s->architecture ? 0 : d->input_width);
    if (settings_flag(s, "enable_moe_block", NULL, settings_count(s, NULL, "expert_count", 0) > 0))
        describe_mixture(s, d);
    /* "vision" is for the tokens of an image alone. */
    if (strcmp(settings_text(s, "use_bidirectional_attention", NULL, "vision"), "vision") != 0)
        settings_refuse(s, "use_bidirectional_attention", NULL);
}

const struct family gemma4_family = {
    "gemma4", "gemma4", {GEMMA_DEFAULTS, .window = 512, .input_width = 256}, describe_gemma4};

const struct family gemma4_unified_family = {
    "gemma4_unified", "gemma4", {GEMMA_DEFAULTS, .window = 1024}, describe_gemma4};
