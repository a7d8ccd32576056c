/* Picking the next token: the argmax of the filtered logits plus Gumbel noise.
 *
 * The noise depends on the seed, the position and the token alone. So a pick does not depend on what was
 * drawn before it, and a drafter that uses the same noise tends to pick the same token. */
#pragma once

#include "format/catalog.h"
#include "model/forward.h"

struct pool;

struct sampling {
    float temperature; /* 0: greedy */
    uint32_t top_k;    /* 0: off */
    float top_p, min_p;
    uint64_t seed;
    float repetition_penalty;   /* 1: off */
    uint32_t repetition_window; /* the latest tokens that it covers; 0: all */
    float presence_penalty, frequency_penalty;
    struct tokens suppressed; /* sorted by id */
};

static inline bool penalties_are_set(const struct sampling *s)
{
    return s->repetition_penalty != 1 || s->presence_penalty != 0 || s->frequency_penalty != 0;
}

/* llama.cpp's defaults. */
extern const struct sampling usual_sampling;

/* The settings that the model ships in GGUF metadata or generation_config.json, or else usual_sampling. */
bool sampling_defaults(const struct catalog *catalog, struct sampling *sampling, sl_error *error);

/* The tokens that the model must never pick, such as Gemma 4's markers for images and sound, sorted by id.
 * The caller frees them, even after a failure. */
bool suppression_load(const struct catalog *catalog, uint32_t vocab_size, struct tokens *out,
                      sl_error *error);
bool suppression_covers(const struct tokens *suppressed, sl_token token);

/* Overwrites the settings that the request gives, and checks their ranges. */
bool sampling_override(struct sampling *sampling, const sl_request *request, sl_error *error);

/* A token, and its score with the sampler's noise added. */
struct scored_token {
    sl_token token;
    double score;
};

struct candidate {
    float score;
    sl_token token;
};

/* The sampler's scratch: a candidate for each token, as much again for qsort, and the penalized logits. */
static inline uint64_t sampler_bytes(uint32_t vocab_size)
{
    return (2 * sizeof(struct candidate) + sizeof(float)) * vocab_size;
}

/* How many of the largest logits decide the `wanted` best tokens, or zero if any logit may. */
uint32_t sampler_needs(const struct sampling *sampling, uint32_t wanted);

/* Writes the pick and its runners-up, best first. Returns how many: at most `wanted`, and zero if the logits
 * are not finite. A list of at least sampler_needs logits gives the same result as the whole row.
 * `candidates` is scratch of [list.count]. `pool` may be NULL, and changes no result. */
uint32_t sampler_rank(struct pool *pool, const struct sampling *sampling, struct shortlist list,
                      uint32_t position, struct candidate *candidates, struct scored_token *best,
                      uint32_t wanted);
