/* Repetition is penalised as in transformers, over all the text or a window; presence and frequency as in
 * OpenAI's API, over the reply. The cost of a pick goes with the different tokens of a text, and not with its
 * length. */
#pragma once

#include "sample/sampler.h"

struct mention {
    sl_token token;
    uint32_t in_reply; /* times */
};

/* The different tokens of a text, in rising order. */
struct mentions ARRAY_OF(struct mention);

/* Adds the text's next token, if any penalty is set. */
bool penalties_note(const struct sampling *sampling, struct mentions *mentions, sl_token token, bool in_reply,
                    sl_error *error);

/* A text, and the guesses that follow it. */
struct history {
    const struct mentions *mentions;
    const sl_token *tokens; /* [length + depth] */
    size_t length, depth;
};

/* Returns `out`, filled in, or `logits` itself if no penalty is set. */
const float *penalties_apply(const struct sampling *sampling, struct history history, const float *logits,
                             uint32_t vocabulary, float *out);
