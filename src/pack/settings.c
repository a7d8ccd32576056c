#include "pack/settings.h"

#include "base/arith.h"
#include "format/unwritable.h"
#include "model/rope.h"

#include <math.h>

static void put_rope(const struct description *d, struct gguf_writer *writer)
{
    const struct rope *rope = &d->ropes[REACH_ALL];
    gguf_put_count(writer, "rope.dimension_count", d->head_size);
    gguf_put_float(writer, "rope.freq_base", (float)rope->base);
    if (rope->scaling != ROPE_LINEAR && rope->scaling != ROPE_YARN)
        return;
    gguf_put_name(writer, "rope.scaling.type", rope->scaling == ROPE_YARN ? "yarn" : "linear");
    gguf_put_float(writer, "rope.scaling.factor", (float)rope->factor);
    if (rope->scaling == ROPE_YARN)
        gguf_put_count(writer, "rope.scaling.original_context_length",
                       (uint32_t)fmin(ceil(rope->original_context), UINT32_MAX));
}

void pack_settings(const struct blueprint *blueprint, const struct form *form, struct gguf_writer *writer)
{
    const struct description *d = &blueprint->description;
    writer->section = form->family->architecture;
    gguf_put_count(writer, "vocab_size", blueprint->vocabulary);
    gguf_put_count(writer, "block_count", d->layer_count);
    gguf_put_count(writer, "context_length", d->context);
    gguf_put_count(writer, "embedding_length", d->width);
    gguf_put_count(writer, "feed_forward_length", d->mlp_width);
    gguf_put_count(writer, "attention.head_count", d->heads);
    gguf_put_count(writer, "attention.head_count_kv", d->kv_heads);
    gguf_put_count(writer, "attention.key_length", d->head_size);
    gguf_put_count(writer, "attention.value_length", d->head_size);
    gguf_put_float(writer, "attention.layer_norm_rms_epsilon", d->norm_epsilon);
    put_rope(d, writer);
    /* The one exception: llama.cpp ignores Mistral's window, which only long texts reach. */
    if (d->layers[0].reach == REACH_WINDOW)
        gguf_put_count(writer, "attention.sliding_window", d->window);
    if (d->experts) {
        gguf_put_count(writer, "expert_count", d->experts);
        gguf_put_count(writer, "expert_used_count", d->active_experts);
        gguf_put_count(writer, "expert_feed_forward_length", d->expert_width);
    }
    if (form->takes & FORM_MULTIPLIERS) {
        gguf_put_float(writer, "embedding_scale", d->embedding_scale);
        gguf_put_float(writer, "residual_scale", d->residual_scale);
        gguf_put_float(writer, "attention.scale", d->attention_scale);
        gguf_put_float(writer, "logit_scale", 1 / d->logit_scale);
    }
}

uint32_t pack_rope_divisors(const struct rope *rope, float divisors[HEAD_SIZE_LIMIT / 2])
{
    if (rope->scaling != ROPE_LLAMA3)
        return 0;
    struct rope plain = *rope;
    plain.scaling = ROPE_PLAIN;
    float scaled[HEAD_SIZE_LIMIT / 2];
    rope_frequencies(rope, false, scaled);
    rope_frequencies(&plain, false, divisors);
    for (uint32_t pair = 0; pair < rope->columns / 2; pair++)
        divisors[pair] /= scaled[pair];
    return rope->columns / 2;
}

/* GGUF keeps numbers in single precision. */
static bool nearly(double a, double b)
{
    return fabs(a - b) <= 1e-6 * fabs(a);
}

static bool turn_alike(const struct rope *original, const struct rope *packed)
{
    float expected[HEAD_SIZE_LIMIT / 2], actual[HEAD_SIZE_LIMIT / 2], divisors[HEAD_SIZE_LIMIT / 2];
    rope_frequencies(original, false, expected);
    rope_frequencies(packed, false, actual);
    uint32_t divided = pack_rope_divisors(original, divisors);
    for (uint32_t pair = 0; pair < MIN(original->columns, packed->columns) / 2; pair++)
        if (!nearly(expected[pair], actual[pair] / (pair < divided ? divisors[pair] : 1)))
            return false;
    return true;
}

static const char *first_difference(const struct description *a, const struct description *b)
{
    for (uint32_t i = 0; i < a->layer_count; i++) {
        if (a->layers[i].reach != b->layers[i].reach)
            return "this use of sliding_window";
        if (a->layers[i].blocks[FEED_FORWARD] != b->layers[i].blocks[FEED_FORWARD])
            return "a dense layer among experts (mlp_only_layers, decoder_sparse_step)";
    }
    const struct rope *rope = &a->ropes[REACH_ALL], *packed_rope = &b->ropes[REACH_ALL];
    const struct {
        bool same;
        const char *name;
    } settings[] = {
        {a->activation == b->activation, "this hidden_act"},
        {a->renormalize_experts == b->renormalize_experts, "this norm_topk_prob"},
        {rope->scaling == packed_rope->scaling || rope->scaling == ROPE_LLAMA3, "this type of RoPE scaling"},
        {rope->columns == packed_rope->columns, "a partial_rotary_factor"},
        {nearly(rope->amplitude, packed_rope->amplitude), "YaRN's attention_factor"},
        {turn_alike(rope, packed_rope), "this RoPE scaling (beta_fast, beta_slow, truncate)"},
        {nearly(a->embedding_scale, b->embedding_scale), "the scale of the embeddings"},
        {nearly(a->residual_scale, b->residual_scale), "the scale of the residuals"},
        {nearly(a->attention_scale, b->attention_scale), "the scale of attention"},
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
