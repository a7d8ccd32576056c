/* From a drafter's logits to guesses. */
#pragma once

#include "spec/drafter.h"

/* The logit of a token that the drafter does not score. */
#define NO_LOGIT (-1e30F)

/* What a drafter thinks follows a guess. */
struct opinion {
    const float *logits;
    uint32_t vocabulary;
    float confidence; /* the log odds that its first choice is right, or NaN if it does not say */
};

/* Offers its first few choices, as the client's sampler ranks them. */
void opinion_offer(struct opinion opinion, const struct client *client, struct draft *draft, guess_id id);
