/* Sampling penalties. Repetition is penalised as in transformers, over all the text or a window. Presence and
 * frequency are penalised as in OpenAI's API, over the reply. The cost grows with the number of distinct
 * tokens in a text, and not with its length. */
#pragma once

#include "sample/sampler.h"

struct token_count {
    sl_token token;
    uint32_t in_reply; /* how often the reply has it */
};

/* The distinct tokens of a text, sorted by id. */
struct token_counts ARRAY_OF(struct token_count);

/* Adds the text's next token, if any penalty is set. */
bool penalties_note(const struct sampling *sampling, struct token_counts *token_counts, sl_token token,
                    bool in_reply, sl_error *error);

/* A text of `length` tokens, and `depth` drafted tokens after it, which token_counts does not cover. */
struct penalty_history {
    const struct token_counts *token_counts;
    const sl_token *tokens; /* [length + depth] */
    size_t length, depth;
};

/* Returns `out`, filled in, or `logits` itself if no penalty is set. `pool` may be NULL. */
const float *penalties_apply(struct pool *pool, const struct sampling *sampling,
                             struct penalty_history history, const float *logits, uint32_t vocab_size,
                             float *out);
