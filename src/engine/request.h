/* One request inside the engine. It waits until there is room for its sequence, reads its text, and decodes.
 * If memory runs out it may have to wait again, and then reads its reply as it did its prompt.
 *
 * job.c takes it through that life, batch.c runs a pass over several, decode.c drafts and verifies, and
 * emit.c hands each token to the caller. A function here that fails has set the job's error. */
#pragma once

#include "engine/engine.h"
#include "engine/utf8.h"
#include "sample/penalties.h"

struct engine_request {
    struct engine_request *next;
    struct engine *engine;
    struct generation *generation;
    sl_error *error;
    struct sampling sampling;
    struct tokens text; /* the prompt and the reply, with room after them for a draft's path */
    struct token_counts token_counts;
    struct utf8_stream characters;
    double arrival, first_token;
    bool ended;
    bool stalled; /* it does not fit alone, but may once others have given their memory back */

    /* While it runs. */
    sl_plan plan;
    struct sequence *sequence;
    uint64_t charged;
    size_t branch_point;    /* where another text parts from this one, so that a checkpoint is wanted */
    size_t snapshot_length; /* the length at its last checkpoint */
    struct spec_controller *spec;
    struct draft_request request;
    struct layer_callback on_layer; /* of the drafter's passes */

    /* In the pass. */
    uint32_t rows; /* 0: it sits this one out */
    uint32_t first_logits;
    bool verifies; /* its rows are a draft */
    node_id last;  /* that was accepted */
};

/* Its life */

struct engine_request *request_create(struct engine *engine, struct generation *generation, sl_error *error);

/* Makes the plan for its text as it now is. After a failure it has the one that it had. */
bool request_plan(struct engine_request *req);
bool request_start(struct engine_request *req);

/* Leaves what it has computed to the prefix cache, and gives back its sequence. */
void request_suspend(struct engine_request *req);

/* Tells the caller the outcome of a job that has ended, and frees it. */
void request_retire(struct engine_request *req);

/* Always true, for `return request_end(...)`. */
bool request_end(struct engine_request *req, sl_finish finish);

/* Ends it with its error. */
void request_fail(struct engine_request *req);

/* Tells the caller how far it is, with so many layers of its rows done. */
bool request_report(struct engine_request *req, uint32_t layers_done);

/* Tokens of its text that its sequence lacks. */
static inline size_t request_behind(const struct engine_request *req)
{
    return req->text.count - req->sequence->length;
}

static inline bool request_decodes(const struct engine_request *req)
{
    return req->generation->tokens.count && request_behind(req) == 1;
}

/* How many of those it can read before it must stop for a checkpoint. */
size_t request_stride(const struct engine_request *req);

bool request_commit(struct engine_request *req, int32_t last_row);

/* A pass */

/* Runs the jobs that have rows. One that goes wrong by itself ends alone. If the pass fails, nothing of it is
 * committed. */
bool engine_run_pass(struct engine *engine, sl_error *error);

/* Decoding */

/* Sets its rows to a draft for a pass of `batch` replies, or for zero to the last token alone. */
bool request_draft(struct engine_request *req, uint32_t batch);

/* Emits tokens for as long as they were guessed. */
bool request_verify_draft(struct engine_request *req);

/* Tells the drafters what was accepted, and commits it. */
bool request_commit_accepted(struct engine_request *req);

/* Drafts no more, and gives back the memory for that. False if it held none. */
bool request_give_up_drafts(struct engine_request *req);

void request_stop_decoding(struct engine_request *req);

/* Emitting */

/* Ranks the tokens that may follow the text and `depth` more, which lie in the room after it. */
uint32_t request_rank(const struct engine_request *req, uint32_t depth, const float *logits,
                      uint32_t vocab_size, struct scored_token *options, uint32_t wanted);

/* The same for the target's own logits after the text, in the job's `row` of the last pass. It fails if they
 * are not numbers. *logits is the whole row if the request is shown it, and may else be NULL. */
bool request_pick(const struct engine_request *req, uint32_t row, const float **logits,
                  struct scored_token *options, uint32_t *count);

bool request_ends_reply(const struct engine_request *req, sl_token token);

/* Adds a token to the reply, and ends the job if that is the last. */
bool request_emit(struct engine_request *req, sl_token token, const float *logits);

/* Tells the parser that the reply is over. */
bool request_flush(struct engine_request *req);
