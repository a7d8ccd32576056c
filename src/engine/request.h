/* One request inside the engine. It waits until there is room for its sequence, reads its text, and decodes.
 * If memory runs out it may have to wait again, and then reads its reply as it did its prompt.
 *
 * job.c takes it through that life, batch.c runs a pass over several, decode.c drafts and verifies, and
 * emit.c hands each token to the caller. A function here that fails has set the job's error. */
#pragma once

#include "engine/engine.h"
#include "engine/utf8.h"
#include "sample/penalties.h"

struct job {
    struct job *next;
    struct engine *engine;
    struct generation *generation;
    sl_error *error;
    struct sampling sampling;
    struct tokens text; /* the prompt and the reply, with room after them for a draft's path */
    struct mentions mentions;
    struct utf8_stream characters;
    double arrival, first_token;
    bool ended;
    bool stalled; /* it does not fit alone, but may once others have given their memory back */

    /* While it runs. */
    sl_plan plan;
    struct sequence *sequence;
    uint64_t charged;
    size_t landmark;     /* where another text parts from this one, so that a checkpoint is wanted */
    size_t checkpointed; /* the length at its last checkpoint */
    struct speculator *speculator;
    struct client client;
    struct checkpoint checkpoint; /* of the drafter's passes */

    /* In the pass. */
    uint32_t rows; /* 0: it sits this one out */
    uint32_t first_logits;
    bool verifies; /* its rows are a draft */
    guess_id last; /* that was accepted */
};

/* Its life */

struct job *job_create(struct engine *engine, struct generation *generation, sl_error *error);

/* Makes the plan for its text as it now is. After a failure it has the one that it had. */
bool job_plan(struct job *job);
bool job_start(struct job *job);

/* Leaves what it has computed to the prefix cache, and gives back its sequence. */
void job_suspend(struct job *job);

/* Tells the caller the outcome of a job that has ended, and frees it. */
void job_retire(struct job *job);

/* Always true, for `return job_end(...)`. */
bool job_end(struct job *job, sl_finish finish);

/* Ends it with its error. */
void job_fail(struct job *job);

/* Tells the caller how far it is, with so many layers of its rows done. */
bool job_report(struct job *job, uint32_t layers_done);

/* Tokens of its text that its sequence lacks. */
static inline size_t job_behind(const struct job *job)
{
    return job->text.count - job->sequence->length;
}

static inline bool job_decodes(const struct job *job)
{
    return job->generation->tokens.count && job_behind(job) == 1;
}

/* How many of those it can read before it must stop for a checkpoint. */
size_t job_stride(const struct job *job);

bool job_commit(struct job *job, int32_t last_row);

/* A pass */

/* Runs the jobs that have rows. One that goes wrong by itself ends alone. If the pass fails, nothing of it is
 * committed. */
bool batch_run(struct engine *engine, sl_error *error);

/* Decoding */

/* Sets its rows to a draft for a pass of `batch` replies, or for zero to the last token alone. */
bool job_draft(struct job *job, uint32_t batch);

/* Emits tokens for as long as they were guessed. */
bool job_follow(struct job *job);

/* Tells the drafters what was accepted, and commits it. */
bool job_settle(struct job *job);

/* Drafts no more, and gives back the memory for that. False if it held none. */
bool job_give_up_drafts(struct job *job);

void job_stop_decoding(struct job *job);

/* Emitting */

/* Ranks the tokens that may follow the text and `depth` more, which lie in the room after it. */
uint32_t job_rank(const struct job *job, uint32_t depth, const float *logits, uint32_t vocabulary,
                  struct option *options, uint32_t wanted);

/* The same for the target's own logits after the text, in the job's `row` of the last pass. It fails if they
 * are not numbers. *logits is the whole row if the request is shown it, and may else be NULL. */
bool job_pick(const struct job *job, uint32_t row, const float **logits, struct option *options,
              uint32_t *count);

bool job_ends_reply(const struct job *job, sl_token token);

/* Adds a token to the reply, and ends the job if that is the last. */
bool job_emit(struct job *job, sl_token token, const float *logits);

/* Tells the parser that the reply is over. */
bool job_flush(struct job *job);
