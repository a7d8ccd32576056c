/* Log probabilities of a token and its top alternatives, before any penalty, temperature or filter. */
#pragma once

#include "base/json/write.h"

struct tokenizer;

enum { TOP_LOGPROB_LIMIT = 20 };

struct token_logprob {
    sl_token token;
    float logprob;
};

struct logprob {
    struct token_logprob chosen, top[TOP_LOGPROB_LIMIT]; /* best first */
    uint32_t top_count;
};

struct logprobs ARRAY_OF(struct logprob);

struct logprob logprob_of(sl_token token, const float *logits, uint32_t vocab_size, uint32_t top_logprobs);

/* Writes the entries as the array of Chat Completions and Responses. */
void logprobs_write(const struct logprobs *logprobs, const struct tokenizer *tokenizer,
                    struct json_writer *out);

/* Writes the entries as the object of Completions, which has an array for each member. */
void logprobs_write_columns(const struct logprobs *logprobs, const struct tokenizer *tokenizer,
                            struct json_writer *out);
