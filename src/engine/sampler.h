/* Picking the next token: the argmax of the filtered logits plus Gumbel noise.
 *
 * The noise depends on the seed, the position and the token alone. So a pick does not depend on what was
 * drawn before it, and a drafter that uses the same noise tends to pick the same token. */
#pragma once

#include "format/catalog.h"

struct sampling {
    float temperature; /* 0: greedy */
    uint32_t top_k;    /* 0: off */
    float top_p, min_p;
    uint64_t seed;
};

/* What the model ships, in GGUF metadata or generation_config.json; greedy where it ships nothing. */
bool sampling_defaults(const struct catalog *catalog, struct sampling *sampling, sl_error *error);

/* Puts what the request sets over those. */
bool sampling_override(struct sampling *sampling, const sl_request *request, sl_error *error);

struct candidate {
    float score;
    sl_token token;
};

/* Picking needs room for a candidate for each token. */
static inline uint64_t sampler_bytes(uint32_t vocabulary)
{
    return 2 * sizeof(struct candidate) * vocabulary; /* qsort may take as much again */
}

/* Returns a negative number if the logits are not finite. */
sl_token sampler_pick(const struct sampling *sampling, const float *logits, uint32_t vocabulary,
                      uint32_t position, struct candidate *candidates);
