/* The model's own log probabilities of a token and its rivals, before any penalty, temperature or filter. */
#pragma once

#include "base/json/write.h"
#include "text/tokenizer.h"

enum { TOP_LOGPROB_LIMIT = 20 };

struct scored {
    sl_token token;
    float logprob;
};

struct logprob {
    struct scored chosen, top[TOP_LOGPROB_LIMIT]; /* best first */
    uint32_t top_count;
};

struct logprobs ARRAY_OF(struct logprob);

struct logprob logprob_of(sl_token token, const float *logits, uint32_t vocab_size, uint32_t top_logprobs);

/* Those from `first` on, as an array in the form of Chat Completions and Responses. */
void logprobs_write(const struct logprobs *logprobs, size_t first, const struct tokenizer *tokenizer,
                    struct json_writer *out);

/* The same as an object in the form of Completions. */
void logprobs_write_columns(const struct logprobs *logprobs, size_t first, const struct tokenizer *tokenizer,
                            struct json_writer *out);
