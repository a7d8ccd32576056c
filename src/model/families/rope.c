/* The settings of RoPE and its scalings. */
#include "model/families/family.h"

#include "base/arith.h"

#include <math.h>
#include <string.h>

/* A longer context flattens the softmax, and YaRN makes up for it by 1 + slope * log(factor). */
static void configure_yarn(struct settings *s, struct rope *rope, double slope)
{
    rope->scaling = ROPE_YARN;
    rope->beta_fast = settings_positive(s, "beta_fast", "rope.scaling.yarn_beta_fast", 32);
    rope->beta_slow = settings_positive(s, "beta_slow", "rope.scaling.yarn_beta_slow", 1);
    rope->whole_ramp = settings_flag(s, "truncate", "rope.scaling.yarn_truncate", true);

    /* DeepSeek moves that from the turned columns to all. GGUF keeps one slope for both. */
    double stretch = log(fmax(rope->factor, 1)), amplitude = 1 + slope * stretch;
    double all =
        json_object_get_double(settings_find(s, "mscale_all_dim", "rope.scaling.yarn_log_multiplier"));
    double turned = s->architecture ? all : json_object_get_double(settings_find(s, "mscale", NULL));
    if (!(all >= 0 && all < 100 && turned >= 0 && turned < 100))
        settings_damaged(s, "YaRN cannot have an mscale of %g and an mscale_all_dim of %g", turned, all);
    rope->yarn_mscale = all * (s->architecture ? 1 : slope) * stretch;
    if (all && turned)
        amplitude = (1 + rope->yarn_mscale * turned / all) / (1 + rope->yarn_mscale);
    /* GGUF's yarn_attn_factor is the amplitude for some models and a multiplier of it for others, and nothing
     * says which. llama.cpp passes it over. */
    rope->attention_factor = settings_positive(s, "attention_factor", NULL, amplitude);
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
static void configure_long(struct settings *s, const struct settings *outer, struct rope *rope)
{
    static const char key[] = "original_max_position_embeddings";
    double context = rope->original_context;
    rope->scaling = ROPE_LONG;
    if (s->architecture && !catalog_find(s->catalog, SHORT_DIVISORS))
        settings_damaged(s, "the tensor " SHORT_DIVISORS " is missing");
    if (settings_positive(s, NULL, "rope.scaling.factor", 1) != 1)
        settings_unsupported(s, "a rope.scaling.factor beside LongRoPE's factors");
    rope->short_divisors = read_divisors(s, "short_factor", rope->dims / 2);
    rope->long_divisors = read_divisors(s, "long_factor", rope->dims / 2);
    double factor = settings_positive(s, "factor", NULL, 0),
           amplitude = settings_positive(s, "attention_factor", "rope.scaling.attn_factor", 0);
    if (settings_find(outer, key, NULL))
        s->object = outer->object;
    rope->original_context = settings_count(s, key, "rope.scaling.original_context_length", REQUIRED);
    factor = fmax(factor ? factor : context / rope->original_context, 1);
    rope->attention_factor =
        amplitude ? amplitude : sqrt(1 + log(factor) / log(fmax(rope->original_context, 2)));
}

/* GGUF once had another key for it. */
static const char *factor_key(const struct settings *s)
{
    bool old = !settings_find(s, NULL, "rope.scaling.factor") && settings_find(s, NULL, "rope.scale_linear");
    return old ? "rope.scale_linear" : "rope.scaling.factor";
}

/* A factor with no type is linear in GGUF. In config.json it could be meant for any scaling. */
static const char *scaling_type(struct settings *s)
{
    const char *type = settings_text(s, "rope_type", "rope.scaling.type", settings_text(s, "type", NULL, ""));
    double factor = json_object_get_double(settings_find(s, "factor", factor_key(s)));
    if (*type || factor == 0 || factor == 1)
        return *type ? type : "none";
    if (!s->architecture)
        settings_damaged(s, "RoPE's scaling has a factor, but no rope_type");
    return "linear";
}

static void configure_scaling(struct settings *s, const char *type, struct rope *rope)
{
    bool linear = strcmp(type, "linear") == 0, llama3 = strcmp(type, "llama3") == 0;
    bool gentle = strcmp(type, "telechat3-yarn") == 0;
    if (!linear && !llama3 && !gentle && strcmp(type, "yarn") != 0)
        settings_unsupported(s, "RoPE scaling of type '%.40s'", type);
    rope->factor = settings_positive(s, "factor", factor_key(s), REQUIRED);
    rope->original_context =
        settings_positive(s, "original_max_position_embeddings", "rope.scaling.original_context_length",
                          rope->original_context);
    if (linear) {
        rope->scaling = ROPE_LINEAR;
    } else if (llama3) {
        rope->scaling = ROPE_LLAMA3;
        rope->beta_fast = settings_positive(s, "high_freq_factor", "rope.scaling.high_freq_factor", REQUIRED);
        rope->beta_slow = settings_positive(s, "low_freq_factor", "rope.scaling.low_freq_factor", REQUIRED);
    } else {
        configure_yarn(s, rope, gentle ? 0.07 : 0.1);
    }
}

void configure_rope(struct settings *settings, json_object *parameters, uint32_t head_dim, struct rope *rope)
{
    struct settings inner = *settings, *s = &inner;
    if (!settings->architecture)
        inner.object = parameters;
    rope->theta = settings_positive(s, "rope_theta", NULL, rope->theta);
    double share = settings_positive(s, "partial_rotary_factor", NULL, 0);
    if (share)
        rope->dims = (uint32_t)(head_dim * fmin(share, 2));
    rope->scaling = ROPE_PLAIN;
    rope->attention_factor = 1;

    const char *type = scaling_type(s);
    bool dynamic = strcmp(type, "dynamic") == 0;
    if (settings_find(s, "long_factor", NULL) || catalog_find(s->catalog, LONG_DIVISORS)) {
        configure_long(s, settings, rope); /* which has gone by three names */
    } else if (strcmp(type, "proportional") == 0) {
        /* The pairs that turn keep the speeds that they would have if all did. */
        rope->nope_pairs = (uint32_t)saturating_sub(head_dim / 2, rope->dims / 2);
        rope->dims = head_dim;
        rope->scaling = ROPE_LINEAR;
        rope->factor = settings_positive(s, "factor", NULL, 1);
    } else if (!dynamic && strcmp(type, "none") != 0 && strcmp(type, "default") != 0) {
        configure_scaling(s, type, rope);
    }
    /* Dynamic scaling changes nothing within the model's context, but Hunyuan's alpha stretches the base. */
    double alpha = json_object_get_double(settings_find(s, dynamic ? "alpha" : NULL, "rope.scaling.alpha"));
    if (alpha)
        rope->theta *=
            pow(settings_positive(s, "alpha", "rope.scaling.alpha", 1), head_dim / (head_dim - 2.0));
    if (rope->scaling != ROPE_LONG)
        rope->attention_factor *= settings_positive(s, NULL, "rope.scaling.attn_factor", 1);
    settings->failed = inner.failed;
}
