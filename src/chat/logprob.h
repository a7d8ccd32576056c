/* Log probabilities of a token and its top alternatives, before any penalty, temperature or filter. */
#pragma once

#include "sluice.h"

enum { TOP_LOGPROB_LIMIT = 20 };

struct token_logprob {
    sl_token token;
    float logprob;
};

struct logprob {
    struct token_logprob chosen, top[TOP_LOGPROB_LIMIT]; /* best first */
    uint32_t top_count;
};
