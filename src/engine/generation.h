/* A request as the engine's caller sees it. */
#pragma once

#include "text/tokenizer.h"

struct generation {
    /* The caller's. Every callback gets the request's context. */
    const sl_request *request;
    const sl_observer *observer; /* is told of progress between layers, and may cancel */
    struct tokens prompt;
    sl_token terminator; /* ends the reply, besides those that the tokenizer knows; or NO_TOKEN */
    /* Spellings of control tokens, run together, or NULL: those to put in the text, and more that end it. */
    const char *markup, *enders;
    bool fresh_text; /* the reply starts a text of its own and does not continue the prompt's */
    bool plain;      /* it drafts nothing */
    bool (*on_token)(void *context, sl_token token, const float *logits, uint32_t vocabulary); /* or NULL */
    void (*on_done)(void *context); /* or NULL; after it the engine touches nothing of this */

    /* The engine's. The caller frees `tokens`. */
    struct tokens tokens;
    size_t fork;      /* where the prompt parts from a longer text in the prefix cache; 0 if it does not */
    const char *stop; /* the stop string that ended it, or NULL */
    sl_result result;
    bool failed;
    sl_error error;
};
