/* The model's own log probabilities of a token and its rivals, before any penalty, temperature or filter. */
#pragma once

#include "base/json/write.h"
#include "text/tokenizer.h"

enum { RIVAL_LIMIT = 20 };

struct scored {
    sl_token token;
    float logprob;
};

struct logprob {
    struct scored chosen, rivals[RIVAL_LIMIT]; /* best first */
    uint32_t rival_count;
};

struct logprobs ARRAY_OF(struct logprob);

struct logprob logprob_of(sl_token token, const float *logits, uint32_t vocabulary, uint32_t rivals);

/* Those from `first` on, as an array in the form of Chat Completions and Responses. */
void logprobs_write(const struct logprobs *logprobs, size_t first, const struct tokenizer *tokenizer,
                    struct json_writer *out);

/* The same as an object in the form of Completions. */
void logprobs_write_columns(const struct logprobs *logprobs, size_t first, const struct tokenizer *tokenizer,
                            struct json_writer *out);
