#include "sample/softmax.h"

#include "base/os/thread.h"
#include "sample/sweep.h"

#include <math.h>

/* JSON has no infinity, and this is what OpenAI sends in its place. */
static const float LEAST_LOGPROB = -9999;

static void insert_top(struct logprob *out, uint32_t wanted, struct token_logprob alternative)
{
    uint32_t place = out->top_count;
    for (; place && out->top[place - 1].logprob < alternative.logprob; place--)
        if (place < wanted)
            out->top[place] = out->top[place - 1];
    if (place < wanted)
        out->top[place] = alternative;
    out->top_count = MIN(out->top_count + 1, wanted);
}

static void find_top(struct logprob *out, const struct sweep *sweep, uint32_t wanted)
{
    float bound = sweep_bound(sweep, wanted);
    for (uint32_t block = 0; block < sweep->blocks; block++) {
        if (sweep->maxima[block] < bound)
            continue;
        struct sweep_range range = sweep_block(sweep, block);
        for (uint32_t i = range.first; i < range.end; i++)
            if (sweep->logits[i] >= bound)
                insert_top(out, wanted, (struct token_logprob){(sl_token)i, sweep->logits[i]});
    }
}

struct exp_sums {
    const struct sweep *sweep;
    float peak;
    double of_part[SWEEP_PART_LIMIT];
};

static void sum_task(void *context, uint32_t part, unsigned thread)
{
    (void)thread;
    struct exp_sums *sums = context;
    struct sweep_range range = sweep_part(sums->sweep, part);
    const float *logits = sums->sweep->logits, peak = sums->peak;
    double sum = 0;
    for (uint32_t i = range.first; i < range.end; i++)
        sum += expf(logits[i] - peak);
    sums->of_part[part] = sum;
}

static float log_sum_exp(const struct sweep *sweep)
{
    struct exp_sums sums = {sweep, .peak = sweep_bound(sweep, 1)};
    pool_run(sweep->pool, sweep->parts, sum_task, &sums);
    double sum = 0;
    for (uint32_t part = 0; part < sweep->parts; part++)
        sum += sums.of_part[part];
    return sums.peak + (float)log(sum);
}

struct logprob softmax_logprob(struct pool *pool, sl_token token, const float *logits, uint32_t vocab_size,
                               uint32_t top_logprobs)
{
    struct sweep sweep;
    sweep_open(&sweep, pool, logits, vocab_size);
    float total = log_sum_exp(&sweep);
    struct logprob out = {.chosen = {token, fmaxf(logits[token] - total, LEAST_LOGPROB)}};
    find_top(&out, &sweep, top_logprobs);
    for (uint32_t i = 0; i < out.top_count; i++)
        out.top[i].logprob = fmaxf(out.top[i].logprob - total, LEAST_LOGPROB);
    return out;
}
