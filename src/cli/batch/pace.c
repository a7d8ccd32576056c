#include "cli/batch/pace.h"

#include <math.h>

/* A rate is that of about the last so many tokens, since it changes as the passes fill up. */
static const double REMEMBERED_TOKENS = 500;

static void add(struct rate *rate, double seconds, uint64_t tokens)
{
    double kept = exp(-(double)tokens / REMEMBERED_TOKENS);
    rate->seconds = (rate->seconds + seconds) * kept;
    rate->tokens = (rate->tokens + (double)tokens) * kept;
}

static bool is_reading(const struct stride *stride)
{
    return stride->read && !stride->generated;
}

static void count_prompt(struct pace *pace, struct stride *stride, uint64_t tokens)
{
    pace->bytes_waiting -= stride->bytes;
    pace->bytes_counted += stride->bytes;
    pace->prompt_tokens += tokens;
    pace->unread += stride->prompt = tokens;
}

void pace_note(struct pace *pace, struct stride *stride, const sl_progress *progress, double now)
{
    bool reads = progress->stage == SL_STAGE_PREFILL, mixed = pace->readers;
    if (reads && !stride->prompt)
        count_prompt(pace, stride, progress->total);
    /* One that had to wait for memory goes over its tokens again. */
    uint64_t *done = reads ? &stride->read : &stride->generated;
    uint64_t tokens = progress->done > *done ? progress->done - *done : 0;
    pace->readers -= is_reading(stride);
    *done += tokens;
    pace->readers += is_reading(stride);
    pace->unread -= reads ? tokens : 0;
    pace->generated += reads ? 0 : tokens;
    pace->generated_by_running += reads ? 0 : tokens;
    add(mixed || pace->readers ? &pace->reading : &pace->decoding, now - pace->at, tokens);
    pace->at = now;
}

void pace_end(struct pace *pace, struct stride *stride, bool replied)
{
    pace->bytes_waiting -= stride->prompt ? 0 : stride->bytes;
    pace->unread -= stride->prompt - stride->read;
    pace->readers -= is_reading(stride);
    pace->generated_by_running -= stride->generated;
    pace->replies += replied;
    pace->jobs_left--;
    *stride = (struct stride){0};
}

/* Short replies end first, so the tokens of those that go on count towards the mean too. */
static double tokens_to_generate(const struct pace *pace)
{
    double jobs = (double)pace->jobs_left;
    double usual = pace->replies ? jobs * (double)pace->generated / (double)pace->replies : NAN;
    double most = pace->max_tokens ? jobs * pace->max_tokens - (double)pace->generated_by_running : NAN;
    return fmin(usual, most >= 0 ? most : NAN);
}

static double seconds_a_token(struct rate rate)
{
    return rate.tokens >= 1 ? rate.seconds / rate.tokens : NAN;
}

double pace_seconds_left(const struct pace *pace)
{
    double reading = seconds_a_token(pace->reading), decoding = seconds_a_token(pace->decoding);
    double uncounted =
        (double)pace->bytes_waiting * (double)pace->prompt_tokens / (double)pace->bytes_counted;
    return ((double)pace->unread + uncounted) * reading +
           tokens_to_generate(pace) * (isnan(decoding) ? reading : decoding);
}

double pace_tokens_a_second(const struct pace *pace)
{
    return 1 / seconds_a_token(pace->readers ? pace->reading : pace->decoding);
}
