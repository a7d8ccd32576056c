/* Log probabilities in the APIs' JSON. */
#pragma once

#include "base/json/write.h"
#include "chat/logprob.h"

struct tokenizer;

struct logprobs ARRAY_OF(struct logprob);

/* Writes the entries as the array of Chat Completions and Responses. */
void logprobs_write(const struct logprobs *logprobs, const struct tokenizer *tokenizer,
                    struct json_writer *out);

/* Writes the entries as the object of Completions, which has an array for each member. */
void logprobs_write_columns(const struct logprobs *logprobs, const struct tokenizer *tokenizer,
                            struct json_writer *out);
