/* A draft model: a separate small model with the target's tokenizer. */
#pragma once

#include "spec/drafter.h"
#include "spec/resident.h"
#include "text/tokenizer.h"

/* What the files' headers tell of it. No weight is loaded. */
struct draft_model_design {
    struct quantized_view quantized;
    struct model_layout *layout;
};

/* Refuses a tokenizer that is not the target's. The catalog must outlive the result. */
struct draft_model_design *draft_model_design(const struct catalog *catalog, const struct tokenizer *own,
                                              const struct tokenizer *target, sl_error *error);
void draft_model_design_free(struct draft_model_design *model);

/* The most that it charges to the ledger, on a text of `tokens` and with drafts of up to `size`. */
uint64_t draft_model_bytes(const struct draft_model_design *model, uint32_t tokens, uint32_t size);

/* The most rows that it holds tentatively, and so the most nodes that it can expand in a round. */
uint32_t draft_model_rows(uint32_t size);

/* The drafter starts asleep. The model must outlive it. */
struct drafter *draft_model_open(const struct draft_model_design *model, struct drafter_env env,
                                 sl_error *error);
