/* Estimates a batch's speed and the time that it has left. A prompt token and a generated token cost
 * differently, so passes with any prefill and passes that only decode are timed apart. */
#pragma once

#include "sluice.h"

/* A running job's progress. All but `bytes` count tokens, and start at zero. */
struct job_progress {
    uint64_t bytes, prompt, prefilled, generated;
};

/* Exponentially decaying sums of seconds, and of the tokens computed in them. */
struct token_rate {
    double seconds, tokens;
};

struct pace {
    /* The caller sets these at the start. */
    uint32_t max_tokens;               /* for each job, or 0 */
    uint64_t jobs_left, bytes_waiting; /* the bytes are those of prompts that are not tokenized yet */
    double updated_at;

    uint64_t bytes_counted, prompt_tokens; /* of the tokenized prompts, which give the tokens per byte */
    uint64_t prefill_left, prefilling;     /* tokens, and jobs */
    uint64_t generated, generated_by_running, replies;
    struct token_rate prefill, decode;
};

void pace_update(struct pace *pace, struct job_progress *job, const sl_progress *progress, double now);

/* `replied` is false for a job that failed. */
void pace_end(struct pace *pace, struct job_progress *job, bool replied);

/* Both are NaN until enough has been measured. */
double pace_seconds_left(const struct pace *pace);
double pace_tokens_per_second(const struct pace *pace);
