/* Sharing out the budget, from the headers alone. It adds up the same figures that the parts later charge to
 * the ledger, so whatever it admits will fit. */
#pragma once

#include "draft/sibling.h"
#include "engine/speculator.h"

/* All that decides how much memory a run needs. */
struct budget {
    struct blueprint *blueprint;
    struct sibling_design *sibling; /* or NULL */
    struct drafting drafting;
    uint64_t bytes;
    uint64_t text_bytes, text_load_bytes; /* catalogs, tokenizers and templates: now, and at their peak */
    uint64_t host_bytes;                  /* that a server keeps for itself */
    uint32_t threads, context_window, chunk_limit;
};

static inline bool budget_drafts(const struct budget *budget)
{
    return budget->drafting.lookup || budget->sibling;
}

/* The tentative rows that a sequence must allow for drafts of this size. */
static inline uint32_t budget_draft_rows(uint32_t size)
{
    return size ? size + 1 : 0;
}

/* Fills in the defaults of the options, and tells the blueprints how to keep keys and values. */
bool budget_init(struct budget *budget, const sl_engine_options *options, sl_error *error);

/* The program, its libraries, the reader and the sampler: what the engine charges to the ledger itself. */
uint64_t budget_overhead(const struct budget *budget);

/* What a request of this many tokens holds on the heap. */
uint64_t budget_request_bytes(uint64_t tokens);

/* The plan for holding `tokens`, or a short conversation for zero. Fails if even the least does not fit. */
bool budget_plan(const struct budget *budget, uint32_t tokens, sl_plan *plan, sl_error *error);
