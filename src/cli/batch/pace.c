#include "cli/batch/pace.h"

#include "base/arith.h"

#include <math.h>

/* A rate covers about this many recent tokens, since the speed changes as the passes fill up. */
static const double DECAY_TOKENS = 500;

static void rate_add(struct token_rate *rate, double seconds, uint64_t tokens)
{
    double kept = exp(-(double)tokens / DECAY_TOKENS);
    rate->seconds = (rate->seconds + seconds) * kept;
    rate->tokens = (rate->tokens + (double)tokens) * kept;
}

static bool is_prefilling(const struct job_progress *job)
{
    return job->prefilled && !job->generated;
}

void pace_update(struct pace *pace, struct job_progress *job, const sl_progress *progress, double now)
{
    bool had_prefill = pace->prefilling > 0, is_prefill = progress->stage == SL_STAGE_PREFILL;
    if (is_prefill && !job->prompt) {
        job->prompt = progress->total;
        pace->bytes_waiting -= job->bytes;
        pace->bytes_counted += job->bytes;
        pace->prompt_tokens += job->prompt;
        pace->prefill_left += job->prompt;
    }
    /* The count can go back, since a job that was preempted for memory recomputes its tokens. */
    uint64_t tokens = saturating_sub(progress->done, is_prefill ? job->prefilled : job->generated);
    if (is_prefilling(job))
        pace->prefilling--;
    if (is_prefill) {
        job->prefilled += tokens;
        pace->prefill_left -= tokens;
    } else {
        job->generated += tokens;
        pace->generated += tokens;
        pace->generated_by_running += tokens;
    }
    if (is_prefilling(job))
        pace->prefilling++;
    rate_add(had_prefill || pace->prefilling ? &pace->prefill : &pace->decode, now - pace->updated_at,
             tokens);
    pace->updated_at = now;
}

void pace_end(struct pace *pace, struct job_progress *job, bool replied)
{
    pace->bytes_waiting -= job->prompt ? 0 : job->bytes;
    pace->prefill_left -= job->prompt - job->prefilled;
    if (is_prefilling(job))
        pace->prefilling--;
    pace->generated_by_running -= job->generated;
    if (replied)
        pace->replies++;
    pace->jobs_left--;
    *job = (struct job_progress){0};
}

/* The mean length of a reply includes the tokens of running jobs, since the finished ones are biased to be
 * short. */
static double tokens_to_generate(const struct pace *pace)
{
    double jobs = (double)pace->jobs_left;
    double usual = pace->replies ? jobs * (double)pace->generated / (double)pace->replies : NAN;
    double at_most = pace->max_tokens ? jobs * pace->max_tokens - (double)pace->generated_by_running : NAN;
    return fmin(usual, at_most >= 0 ? at_most : NAN);
}

static double seconds_per_token(struct token_rate rate)
{
    return rate.tokens >= 1 ? rate.seconds / rate.tokens : NAN;
}

double pace_seconds_left(const struct pace *pace)
{
    double prefill = seconds_per_token(pace->prefill), decode = seconds_per_token(pace->decode);
    double uncounted =
        (double)pace->bytes_waiting * (double)pace->prompt_tokens / (double)pace->bytes_counted;
    return ((double)pace->prefill_left + uncounted) * prefill +
           tokens_to_generate(pace) * (isnan(decode) ? prefill : decode);
}

double pace_tokens_per_second(const struct pace *pace)
{
    return 1 / seconds_per_token(pace->prefilling ? pace->prefill : pace->decode);
}
