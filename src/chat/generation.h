/* One prompt, and the reply that the engine generates for it. The caller owns it, with its tokens and its
 * parser. From submission until on_done it must not move, and belongs to the engine's thread. */
#pragma once

#include "chat/logprob.h"
#include "chat/reply/parser.h"

struct generation {
    const sl_request *params; /* the engine calls its on_logits and on_pass, but not its on_text */
    struct tokens prompt;
    sl_token terminator;        /* ends the reply, besides the tokenizer's own end tokens; or NO_TOKEN */
    struct reply_parser parser; /* as the prompt left it; the engine feeds it the reply, and finishes it */
    bool fresh_text;            /* the reply starts a new text and does not continue the prompt's */
    uint32_t top_logprobs;      /* the alternatives that on_logprob gets, up to TOP_LOGPROB_LIMIT */
    bool no_drafts;
    bool paused; /* it gets no rows; the caller may change this between steps */

    /* Any callback may be NULL. One that returns false cancels the request. */
    void *context;
    bool (*on_progress)(void *context, const sl_progress *progress);  /* between layers */
    bool (*on_logprob)(void *context, const struct logprob *logprob); /* for each token of the reply */
    bool (*on_output)(void *context); /* the parser has read a token, and the reply goes on */
    void (*on_done)(void *context);   /* the engine will not touch the generation again */

    /* Output. All but `tokens` is set once it is done. */
    struct tokens tokens;
    size_t fork; /* where the prompt diverges from a longer text in the prefix cache, or 0 */
    sl_result result;
    bool failed; /* also set with SL_FINISH_BUDGET_FULL */
    sl_error error;
};
