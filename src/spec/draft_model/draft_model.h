/* A drafter that is a small model of its own, with the target's tokenizer. */
#pragma once

#include "spec/drafter.h"
#include "spec/resident.h"
#include "text/tokenizer.h"

/* All that its headers tell. */
struct draft_model_design {
    struct quantized_view quantized;
    struct model_layout *layout;
};

/* Refuses a tokenizer that is not the target's. The catalog must outlive the design. */
struct draft_model_design *draft_model_design(const struct catalog *catalog, const struct tokenizer *own,
                                              const struct tokenizer *target, sl_error *error);
void draft_model_design_free(struct draft_model_design *design);

/* The most that it charges to the ledger, on a text of `tokens` and with drafts of up to `size`. */
uint64_t draft_model_bytes(const struct draft_model_design *design, uint32_t tokens, uint32_t size);

/* The most rows that it holds tentatively, which is the most guesses that it can expand in a round. */
uint32_t draft_model_rows(uint32_t size);

/* It starts asleep. The design must outlive it. */
struct drafter *draft_model_open(const struct draft_model_design *design, struct drafter_env env,
                                 sl_error *error);
