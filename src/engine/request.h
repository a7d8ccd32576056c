/* One request inside the engine. It waits until there is room for its sequence, prefills its prompt, and
 * decodes. If memory runs out it may be preempted, and later prefills both its prompt and its reply so far.
 *
 * A function here that fails has set the request's error. */
#pragma once

#include "engine/engine.h"
#include "engine/utf8.h"
#include "sample/penalties.h"

struct engine_request {
    struct engine_request *next;
    struct engine *engine;
    struct generation *generation;
    sl_error *error; /* the generation's */
    struct sampling sampling;
    struct tokens text; /* the prompt and the reply, with room after them for a draft's path */
    struct token_counts token_counts;
    struct utf8_stream characters;
    double arrived_at, first_token_at;
    bool ended;
    bool stalled; /* it does not fit even alone, but may once the caller has given memory back */

    /* While it runs. */
    sl_plan plan;
    struct sequence *sequence;
    uint64_t charged;
    size_t branch_point;    /* where another text diverges from this one, so that a snapshot is wanted */
    size_t snapshot_length; /* the sequence's length at its last prefix snapshot */
    struct spec_controller *spec;
    struct draft_request drafting;
    struct layer_callback on_draft_layer;

    /* In the current pass. */
    uint32_t rows;         /* 0 if it is not in the pass */
    uint32_t first_logits; /* the index of its first row among those that want logits */
    bool verifies;         /* its rows are its last token and a draft, and not a prefill chunk */
    node_id last_accepted;
};

/* request.c: from admission to retirement */

struct engine_request *request_create(struct engine *engine, struct generation *generation);

/* Plans memory for the text as it now is. After a failure the old plan stays. */
bool request_plan(struct engine_request *req);
bool request_start(struct engine_request *req);

/* Leaves what it has computed to the prefix cache, and frees its sequence. */
void request_suspend(struct engine_request *req);

/* Hands the result of an ended request to the caller, and frees the request. */
void request_retire(struct engine_request *req);

/* Always true, for `return request_end(...)`. */
bool request_end(struct engine_request *req, sl_finish finish);

/* Ends the request with the error that it has. */
void request_fail(struct engine_request *req);

/* Reports progress, given how many layers of its rows are done. Fails if the caller cancels. */
bool request_report(struct engine_request *req, uint32_t layers_done);

/* The tokens of its text that are not in its KV cache yet. */
static inline size_t request_pending(const struct engine_request *req)
{
    return req->text.count - req->sequence->length;
}

static inline bool request_is_decoding(const struct engine_request *req)
{
    return req->generation->tokens.count && request_pending(req) == 1;
}

/* How many pending tokens it may prefill before it must stop for a prefix snapshot. */
size_t request_prefill_limit(const struct engine_request *req);

bool request_commit(struct engine_request *req, int32_t last_row);

/* step.c: one pass */

/* Runs the requests that have rows, and fills in engine->pass. An error of one request ends only that one. If
 * the pass itself fails, nothing is committed. `replies` is how many requests decode, or zero if any
 * prefills. */
bool engine_run_pass(struct engine *engine, uint32_t replies, sl_error *error);

/* verify.c: speculative decoding */

/* Drafts for a pass that decodes `batch` replies, and sets the request's rows. Zero drafts nothing. */
bool request_draft(struct engine_request *req, uint32_t batch);

/* Emits the target's tokens for as long as the draft guessed them. */
bool request_verify_draft(struct engine_request *req);

/* Tells the drafters what was accepted, and commits it. */
bool request_commit_accepted(struct engine_request *req);

/* Turns speculation off for the request, and frees the memory for it. Returns false if it held none. */
bool request_give_up_drafts(struct engine_request *req);

void request_stop_decoding(struct engine_request *req);

/* output.c: from logits to text */

/* Ranks the tokens that may follow the text and `depth` drafted tokens, which lie in the room after it.
 * If a penalty is set, the list must be the whole row. */
uint32_t request_rank(const struct engine_request *req, uint32_t depth, struct shortlist list,
                      struct scored_token *best, uint32_t wanted);

/* Ranks the target's logits in the request's `row` of the last pass, and fails if they are not numbers.
 * *count is how many are wanted, and then how many there are. *logits is the whole row if a callback needs
 * it, and may otherwise be NULL. */
bool request_sample(const struct engine_request *req, uint32_t row, const float **logits,
                    struct scored_token *best, uint32_t *count);

bool request_ends_reply(const struct engine_request *req, sl_token token);

/* Adds a token to the reply, and ends the request if that is the last. */
bool request_emit(struct engine_request *req, sl_token token, const float *logits);

/* Tells the parser that the reply is over. */
bool request_flush(struct engine_request *req);
