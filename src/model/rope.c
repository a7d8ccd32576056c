#include "model/rope.h"

#include <math.h>

bool rope_equal(const struct rope *a, const struct rope *b)
{
    return a->scaling == b->scaling && a->dims == b->dims && a->nope_pairs == b->nope_pairs &&
           a->undivided == b->undivided && a->theta == b->theta && a->factor == b->factor &&
           a->original_context == b->original_context && a->beta_fast == b->beta_fast &&
           a->beta_slow == b->beta_slow && a->whole_ramp == b->whole_ramp &&
           a->attention_factor == b->attention_factor && a->short_divisors == b->short_divisors &&
           a->long_divisors == b->long_divisors;
}

static double ramp(double value, double from, double to)
{
    return fmin(fmax((value - from) / (to == from ? 1e-3 : to - from), 0), 1);
}

/* The pair, as a real number, that makes so many turns over the original context. */
static double pair_with_turns(const struct rope *rope, double turns)
{
    return rope->dims * log(rope->original_context / (turns * 2 * M_PI)) / (2 * log(rope->theta));
}

/* How much of the slowing by `factor` a pair gets. Fast pairs carry local order, and are left alone. */
static double slowed_share(const struct rope *rope, uint32_t pair, double frequency)
{
    if (rope->scaling == ROPE_LLAMA3)
        return ramp(rope->original_context * frequency / (2 * M_PI), rope->beta_fast, rope->beta_slow);
    if (rope->scaling != ROPE_YARN)
        return 1;
    double from = pair_with_turns(rope, rope->beta_fast), to = pair_with_turns(rope, rope->beta_slow);
    if (rope->whole_ramp) {
        from = floor(from);
        to = ceil(to);
    }
    return ramp(pair, fmax(from, 0), fmin(to, rope->dims - 1));
}

void rope_frequencies(const struct rope *rope, bool is_short, float *frequencies)
{
    const json_object *divisors = is_short ? rope->short_divisors : rope->long_divisors;
    for (uint32_t pair = 0; pair < rope->dims / 2; pair++) {
        double frequency = pow(rope->theta, -2.0 * pair / rope->dims);
        if (divisors)
            frequency /= json_object_get_double(json_object_array_get_idx(divisors, pair));
        if (rope->scaling != ROPE_PLAIN && rope->scaling != ROPE_LONG)
            frequency *= 1 + slowed_share(rope, pair, frequency) * (1 / rope->factor - 1);
        frequencies[pair] = pair + rope->nope_pairs < rope->dims / 2 ? (float)frequency : 0;
    }
}

void rope_cos_sin(const struct rope *rope, const float *frequencies, uint32_t position, float *turns)
{
    uint32_t pairs = rope->dims / 2;
    for (uint32_t pair = 0; pair < pairs; pair++) {
        /* In single precision, since that is what models are trained with. */
        float angle = (float)position * frequencies[pair];
        turns[pair] = cosf(angle) * (float)rope->attention_factor;
        turns[pairs + pair] = sinf(angle) * (float)rope->attention_factor;
    }
}
