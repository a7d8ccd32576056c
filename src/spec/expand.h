/* From a drafter's logits to guesses. */
#pragma once

#include "spec/drafter.h"

/* The logit of a token that the drafter does not score. */
#define NO_LOGIT (-1e30F)

/* What a drafter thinks follows a guess. */
struct draft_logits {
    const float *logits;
    uint32_t vocab_size;
    float confidence; /* the log odds that its first choice is right, or NaN if it does not say */
};

/* Offers its first few choices, as the client's sampler ranks them. */
void draft_expand(struct draft_logits next, const struct draft_request *request, struct draft *draft,
                  node_id id);
