/* A request as the engine's caller sees it. */
#pragma once

#include "chat/reply/parser.h"
#include "text/tokenizer.h"

struct generation {
    /* The caller's. The engine calls the request's on_logits and on_pass, and leaves on_text to the caller.
     */
    const sl_request *params;
    const sl_observer *observer; /* is told of progress between layers, and may cancel */
    struct tokens prompt;
    sl_token terminator;  /* ends the reply, besides those that the tokenizer knows; or NO_TOKEN */
    struct parser parser; /* as the prompt left it; the engine feeds it the reply, and finishes it */
    bool fresh_text;      /* the reply starts a text of its own and does not continue the prompt's */
    bool plain;           /* it drafts nothing */
    bool paused;          /* it sits out the passes; the caller may change this between steps */

    /* Each callback may be NULL, and the first two return false to cancel. */
    void *context;
    bool (*on_token)(void *context, sl_token token, const float *logits, uint32_t vocab_size);
    bool (*on_output)(void *context); /* the parser has read a token, and the reply goes on */
    void (*on_done)(void *context);   /* the parser has it all; the engine touches nothing of this again */

    /* The engine's. The caller frees `tokens`. */
    struct tokens tokens;
    size_t fork; /* where the prompt parts from a longer text in the prefix cache; 0 if it does not */
    sl_result result;
    bool failed; /* so has a reply that the budget cut short, whose finish says so */
    sl_error error;
};
