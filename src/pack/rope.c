#include "pack/rope.h"

#include "base/arith.h"
#include "format/unwritable.h"
#include "model/rope.h"
#include "pack/nearly.h"

/* Of a pair that does not turn. */
#define STILL 1e30F

static bool is_divided(const struct rope *rope)
{
    return rope->scaling == ROPE_LLAMA3 || rope->nope_pairs;
}

bool pack_rope(const struct model_config *cfg, const struct form *form, struct gguf_writer *writer,
               sl_error *error)
{
    const struct rope *rope = &cfg->attention.rope;
    if (rope->scaling == ROPE_NONE)
        return true;
    gguf_put_count(writer, "rope.dimension_count",
                   form->takes & FORM_PARTIAL_ROPE ? rope->dims : cfg->attention.head_dim);
    gguf_put_float(writer, "rope.freq_base", (float)rope->theta);
    if (cfg->sliding.rope.undivided)
        gguf_put_float(writer, "rope.freq_base_swa", (float)cfg->sliding.rope.theta);
    if (is_divided(rope))
        return form->takes & FORM_ROPE_DIVISORS ||
               UNWRITABLE(error, "RoPE scaling of type '%s' in this family",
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
    return form->takes & FORM_LONG_ROPE || UNWRITABLE(error, "LongRoPE in this family");
}

static struct divisors listed(const char *name, const json_object *list)
{
    struct divisors divisors = {name, .count = (uint32_t)json_length(list)};
    for (uint32_t pair = 0; pair < divisors.count; pair++)
        divisors.values[pair] = (float)json_object_get_double(json_object_array_get_idx(list, pair));
    return divisors;
}

static struct divisors derived(const struct rope *rope)
{
    struct divisors divisors = {ROPE_DIVISORS, .count = rope->dims / 2};
    float scaled[HEAD_DIM_LIMIT / 2];
    rope_frequencies(rope, false, scaled);
    rope_frequencies(&(struct rope){.dims = rope->dims, .theta = rope->theta}, false, divisors.values);
    for (uint32_t pair = 0; pair < divisors.count; pair++)
        divisors.values[pair] = scaled[pair] ? divisors.values[pair] / scaled[pair] : STILL;
    return divisors;
}

unsigned pack_rope_divisors(const struct rope *rope, struct divisors lists[DIVISOR_LIST_LIMIT])
{
    if (rope->scaling == ROPE_LONG) {
        lists[0] = listed(LONG_DIVISORS, rope->long_divisors);
        lists[1] = listed(SHORT_DIVISORS, rope->short_divisors);
        return 2;
    }
    if (is_divided(rope))
        lists[0] = derived(rope);
    return is_divided(rope);
}

static bool turn_alike(const struct rope *original, const struct rope *packed)
{
    float expected[HEAD_DIM_LIMIT / 2], actual[HEAD_DIM_LIMIT / 2];
    rope_frequencies(original, false, expected);
    rope_frequencies(packed, false, actual);
    struct divisors lists[DIVISOR_LIST_LIMIT];
    bool divided = !packed->undivided && pack_rope_divisors(original, lists);
    for (uint32_t pair = 0; pair < original->dims / 2; pair++) {
        float divisor = divided ? lists->values[pair] : 1;
        if (!nearly(expected[pair], divisor == STILL ? 0 : actual[pair] / divisor))
            return false;
    }
    return true;
}

const char *pack_rope_difference(const struct rope *original, const struct rope *packed)
{
    if (original->dims != packed->dims)
        return "a partial_rotary_factor";
    if (!nearly(original->attention_factor, packed->attention_factor))
        return "YaRN's attention_factor";
    return turn_alike(original, packed) ? NULL : "this RoPE scaling (factor, beta_fast, beta_slow, truncate)";
}
