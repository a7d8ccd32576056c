/* The settings that several families share. */
#include "model/families/family.h"

#include "base/arith.h"

#include <math.h>
#include <string.h>

static void describe_yarn(struct settings *s, struct rope *rope)
{
    rope->scaling = ROPE_YARN;
    rope->fast_turns = settings_positive(s, "beta_fast", "rope.scaling.yarn_beta_fast", 32);
    rope->slow_turns = settings_positive(s, "beta_slow", "rope.scaling.yarn_beta_slow", 1);
    rope->whole_ramp = settings_flag(s, "truncate", NULL, true);
    rope->amplitude = settings_positive(s, "attention_factor", "rope.scaling.yarn_attn_factor",
                                        rope->factor > 1 ? 0.1 * log(rope->factor) + 1 : 1);
    settings_refuse(s, "mscale_all_dim", "rope.scaling.yarn_log_multiplier");
}

static const json_object *read_divisors(struct settings *s, const char *key, uint32_t pairs)
{
    const json_object *list = settings_find(s, key, NULL);
    bool sound = json_length(list) == pairs;
    for (uint32_t i = 0; sound && i < pairs; i++)
        sound = json_object_get_double(json_object_array_get_idx(list, i)) > 0;
    if (!sound && !s->architecture)
        settings_damaged(s, "%s does not list %u positive numbers", key, pairs);
    return list;
}

/* `outer` has the settings around the RoPE's own, and Phi-3 keeps its original context there. */
static void describe_long(struct settings *s, const struct settings *outer, struct rope *rope)
{
    static const char key[] = "original_max_position_embeddings";
    double context = rope->original_context;
    rope->scaling = ROPE_LONG;
    if (s->architecture && !catalog_find(s->catalog, SHORT_DIVISORS))
        settings_damaged(s, "the tensor " SHORT_DIVISORS " is missing");
    rope->short_divisors = read_divisors(s, "short_factor", rope->columns / 2);
    rope->long_divisors = read_divisors(s, "long_factor", rope->columns / 2);
    double factor = settings_positive(s, "factor", NULL, 0),
           amplitude = settings_positive(s, "attention_factor", "rope.scaling.attn_factor", 0);
    if (settings_find(outer, key, NULL))
        s->object = outer->object;
    rope->original_context = settings_count(s, key, "rope.scaling.original_context_length", REQUIRED);
    factor = fmax(factor ? factor : context / rope->original_context, 1);
    rope->amplitude = amplitude ? amplitude : sqrt(1 + log(factor) / log(fmax(rope->original_context, 2)));
}

static void describe_scaling(struct settings *s, const char *type, struct rope *rope)
{
    bool linear = strcmp(type, "linear") == 0, llama3 = strcmp(type, "llama3") == 0;
    if (!linear && !llama3 && strcmp(type, "yarn") != 0)
        settings_unsupported(s, "RoPE scaling of type '%.40s'", type);
    rope->factor = settings_positive(s, "factor", "rope.scaling.factor", REQUIRED);
    rope->original_context =
        settings_positive(s, "original_max_position_embeddings", "rope.scaling.original_context_length",
                          rope->original_context);
    if (linear) {
        rope->scaling = ROPE_LINEAR;
    } else if (llama3) {
        rope->scaling = ROPE_LLAMA3;
        rope->fast_turns =
            settings_positive(s, "high_freq_factor", "rope.scaling.high_freq_factor", REQUIRED);
        rope->slow_turns = settings_positive(s, "low_freq_factor", "rope.scaling.low_freq_factor", REQUIRED);
    } else {
        describe_yarn(s, rope);
    }
}

void describe_rope(struct settings *settings, json_object *parameters, uint32_t head_size, struct rope *rope)
{
    struct settings inner = *settings, *s = &inner;
    if (!settings->architecture)
        inner.object = parameters;
    rope->base = settings_positive(s, "rope_theta", NULL, rope->base);
    double share = settings_positive(s, "partial_rotary_factor", NULL, 0);
    if (share)
        rope->columns = (uint32_t)(head_size * fmin(share, 2));
    rope->scaling = ROPE_PLAIN;
    rope->amplitude = 1;

    const char *type =
        settings_text(s, "rope_type", "rope.scaling.type", settings_text(s, "type", NULL, "none"));
    if (settings_find(s, "long_factor", NULL) || catalog_find(s->catalog, LONG_DIVISORS)) {
        describe_long(s, settings, rope); /* which has gone by three names */
    } else if (strcmp(type, "proportional") == 0) {
        /* The pairs that turn keep the speeds that they would have if all did. */
        rope->still_pairs = (uint32_t)saturating_sub(head_size / 2, rope->columns / 2);
        rope->columns = head_size;
        rope->scaling = ROPE_LINEAR;
        rope->factor = settings_positive(s, "factor", NULL, 1);
    } else if (strcmp(type, "dynamic") == 0 && settings_find(s, "alpha", NULL)) {
        /* Hunyuan's, which is not dynamic at all. */
        rope->base *= pow(settings_positive(s, "alpha", NULL, 1), head_size / (head_size - 2.0));
    } else if (strcmp(type, "none") != 0 && strcmp(type, "default") != 0) {
        describe_scaling(s, type, rope);
    }
    settings->failed = inner.failed;
}

void describe_layer_types(struct settings *settings, struct description *d, const char *usual,
                          uint32_t period)
{
    json_object *types = settings_find(settings, "layer_types", "attention.sliding_window_pattern");
    if (settings->architecture && !json_length(types)) {
        period = settings_count(settings, NULL, "attention.sliding_window_pattern", period);
        types = NULL;
    }
    if (types && json_length(types) != d->layer_count) {
        settings_damaged(settings, "%s does not list %u layers",
                         settings->architecture ? "sliding_window_pattern" : "layer_types", d->layer_count);
        return;
    }
    for (uint32_t i = 0; i < d->layer_count; i++) {
        json_object *entry = types ? json_object_array_get_idx(types, i) : NULL;
        bool full = types ? !json_object_get_boolean(entry) : (i + 1) % period == 0;
        const char *type = full ? "full_attention" : usual;
        if (types && !settings->architecture)
            type = entry ? json_object_get_string(entry) : "null";
        if (strcmp(type, "full_attention") == 0)
            d->layers[i].reach = REACH_ALL;
        else if (strcmp(type, usual) != 0)
            settings_unsupported(settings, "a layer of type '%.40s'", type);
        else if (strcmp(type, "linear_attention") == 0)
            d->layers[i].blocks[MIXER] = BLOCK_DELTA;
        else
            d->layers[i].reach = REACH_WINDOW;
    }
}

/* The first of these names that the settings have, or else the last. */
static const char *name_in_use(const struct settings *settings, const char *const *names)
{
    while (names[1] && !settings_find(settings, *names, NULL))
        names++;
    return *names;
}

void describe_experts(struct settings *settings, struct description *d, uint32_t width)
{
    static const char *const all[] = {"num_experts", "n_routed_experts", "num_local_experts", NULL};
    static const char *const active[] = {"top_k_experts", "num_experts_per_tok", NULL};
    d->experts = settings_count(settings, name_in_use(settings, all), "expert_count", REQUIRED);
    d->active_experts =
        settings_count(settings, name_in_use(settings, active), "expert_used_count", REQUIRED);
    d->expert_width = width;
    for (uint32_t i = 0; i < d->layer_count; i++)
        d->layers[i].blocks[FEED_FORWARD] = BLOCK_EXPERTS;
}

void describe_window(struct description *d, uint32_t width, uint32_t first)
{
    d->window = width;
    for (uint32_t i = first; width && i < d->layer_count; i++)
        d->layers[i].reach = REACH_WINDOW;
}
