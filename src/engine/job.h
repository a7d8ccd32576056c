/* One request while it runs. generate.c takes it from its prompt to its first token, decode.c from there to
 * its last, and emit.c hands each token to the caller. */
#pragma once

#include "engine/engine.h"
#include "engine/reply.h"

struct job {
    struct engine *engine;
    struct generation *generation;
    sl_plan plan;
    struct sampling sampling;
    struct sequence *sequence;
    struct tokens text; /* the prompt and the reply, with room after them for a draft's path */
    struct reply reply;
    struct checkpoint checkpoint;
    uint32_t pass_rows;
    bool ended;
    sl_error *error;
};

/* Always true, for `return job_end(...)`. */
bool job_end(struct job *job, sl_finish finish);

/* Ranks the tokens that may follow the text and `depth` more, which lie in the room after it. */
uint32_t job_rank(const struct job *job, uint32_t depth, const float *logits, uint32_t vocabulary,
                  struct option *options, uint32_t wanted);

/* The same for the target's own logits after the text. It fails if they are not numbers. */
bool job_pick(const struct job *job, const float *logits, struct option *options, uint32_t *count);

bool job_ends_reply(const struct job *job, sl_token token);

/* Adds a token to the reply, and ends the job if that is the last. */
bool job_emit(struct job *job, sl_token token, const float *logits);

/* Shows what was held back in case it became a stop string. */
bool job_flush(struct job *job);

bool job_decode(struct job *job);
