/* The log softmax of a row of logits. */
#pragma once

#include "chat/logprob.h"

struct pool;

/* The lower token wins a tie among the alternatives. `pool` may be NULL, and changes no result. */
struct logprob softmax_logprob(struct pool *pool, sl_token token, const float *logits, uint32_t vocab_size,
                               uint32_t top_logprobs);
