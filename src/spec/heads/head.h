/* A drafter that was trained for one target, and reads its hidden states: a head. It is made of the same
 * blocks as any model. head/design.h is the way in. */
#pragma once

#include "spec/drafter.h"
#include "spec/resident.h"

struct head_design;

struct head_options {
    uint32_t window; /* the latest tokens that it may read */
    float threshold; /* of its confidence, below which it guesses no further; 0 for none */
};

/* Whether the files are a head of any kind, even one that is not supported. */
bool head_recognized(const struct catalog *catalog);

/* Whether the model's own files have a layer that predicts the token after next. */
bool head_built_in(const struct model_layout *target);

/* A NULL catalog stands for that layer. It has the target keep the taps that the head reads. Both must
 * outlive the design. */
struct head_design *head_design(const struct catalog *catalog, struct model_layout *target,
                                struct head_options options, sl_error *error);
void head_design_free(struct head_design *design);

/* Follows the target in how it keeps keys and values. */
bool head_choose_kv(struct head_design *design, sl_error *error);

struct head_summary {
    const char *mode; /* its name to the user */
    const struct model_layout *layout;
    uint64_t heap_bytes;
    /* Bytes of weights: for a round's first proposal, for each later one, and for a token of context. */
    uint64_t first_step_bytes, step_bytes, token_bytes;
    uint64_t borrowed_bytes; /* of the target's output matrix, which the first two include if they use it */
    uint32_t block;          /* rows of that first proposal */
};

struct head_summary head_summary(const struct head_design *design);

/* What it charges to the ledger: once, and for each text of `tokens` that the target reads `rows` at a time.
 */
uint64_t head_bytes(const struct head_design *design);
uint64_t head_host_bytes(const struct head_design *design); /* the host's scratch, which is part of that */
uint64_t head_text_bytes(const struct head_design *design, uint32_t tokens, uint32_t rows);

/* It starts asleep. The design must outlive it. */
struct drafter *head_open(const struct head_design *design, struct drafter_env env, sl_error *error);
