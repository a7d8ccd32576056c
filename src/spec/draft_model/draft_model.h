/* A drafter that is a small model of its own, with the target's tokenizer. */
#pragma once

#include "spec/drafter.h"
#include "spec/resident.h"
#include "text/tokenizer.h"

/* All that its headers tell. */
struct sibling_design {
    struct narrowing narrowing;
    struct blueprint *blueprint;
};

/* Refuses a tokenizer that is not the target's. The catalog must outlive the design. */
struct sibling_design *sibling_design(const struct catalog *catalog, const struct tokenizer *own,
                                      const struct tokenizer *target, sl_error *error);
void sibling_design_free(struct sibling_design *design);

/* The most that it charges to the ledger, on a text of `tokens` and with drafts of up to `size`. */
uint64_t sibling_bytes(const struct sibling_design *design, uint32_t tokens, uint32_t size);

/* The most rows that it holds tentatively, which is the most guesses that it can expand in a round. */
uint32_t sibling_rows(uint32_t size);

/* It starts asleep. The design must outlive it. */
struct drafter *sibling_open(const struct sibling_design *design, struct premises premises, sl_error *error);
