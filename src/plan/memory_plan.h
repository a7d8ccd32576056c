/* The memory plan: it divides a budget from the model's headers alone. It adds up the same figures that the
 * modules later charge to the ledger, so whatever it admits will fit. With a GPU it divides the GPU's budget,
 * and the host needs a fixed amount and caches weights in the rest. */
#pragma once

#include "plan/machine.h"
#include "spec/controller.h"
#include "spec/draft_model/draft_model.h"

/* All that decides how much memory a run needs, and how fast it is expected to be. */
struct planner {
    struct model_layout *layout;
    struct draft_model_design *draft_model; /* or NULL */
    struct head_design *head;               /* or NULL; never together with a draft model */
    bool head_optional;                     /* a request with no room for the head runs without it */
    struct spec_options spec;
    struct gpu_info *gpu; /* or NULL */
    uint64_t budget, gpu_budget;
    uint64_t text_bytes, text_load_bytes; /* catalogs, tokenizers and templates: now, and at their peak */
    uint64_t host_bytes;                  /* that a server keeps for itself */
    uint32_t threads, context_window, chunk_limit;
    double cpu_share;       /* of a GPU's misses; negative unless it is pinned */
    struct machine machine; /* for predictions; no memory plan depends on it */
};

/* An integrated GPU's memory is the host's, so `budget` and `gpu_budget` are then two parts of one budget. */
static inline bool planner_shares_memory(const struct planner *planner)
{
    return planner->gpu && planner->gpu->integrated;
}

/* All that a run may take of the host's memory. */
static inline uint64_t planner_host_budget(const struct planner *planner)
{
    return planner->budget + (planner_shares_memory(planner) ? planner->gpu_budget : 0);
}

static inline bool planner_has_drafter(const struct planner *planner)
{
    return planner->draft_model || planner->head;
}

static inline bool planner_drafts(const struct planner *planner)
{
    return planner->spec.lookup || planner_has_drafter(planner);
}

static inline struct planner planner_without_drafter(const struct planner *planner)
{
    struct planner plain = *planner;
    plain.draft_model = NULL;
    plain.head = NULL;
    plain.head_optional = false;
    return plain;
}

/* The tentative rows that a sequence must allow for drafts of this size. */
static inline uint32_t planner_draft_rows(uint32_t size)
{
    return size ? size + 1 : 0;
}

/* Applies the options, whose threads and kv_bits must be filled in, and sets the layouts' KV cache type and
 * context window. */
bool planner_init(struct planner *planner, const sl_engine_options *options, sl_error *error);

/* Frees the layout and the drafter's design, and closes the GPU. */
void planner_free(struct planner *planner);

/* Code and data of the program and its libraries, the main stack, small allocations and the kernel's share.
 */
enum { PLANNER_PROGRAM_BYTES = 18 * MIB };

/* The program, its libraries, the reader and the sampler: what the engine charges to the ledger itself. */
uint64_t planner_overhead(const struct planner *planner);
/* What it charges to a GPU's ledger: the page tables that the GPU keeps for weights in pinned host memory. */
uint64_t planner_gpu_overhead(const struct planner *planner);

/* What a request of this many tokens holds on the heap. */
uint64_t planner_request_bytes(uint64_t tokens);

/* The plan for holding `tokens`, or a short conversation for zero. Fails if even the least does not fit. */
bool planner_plan(const struct planner *planner, uint32_t tokens, sl_plan *plan, sl_error *error);

/* The smallest budget that holds `tokens`, whatever the planner's own budget is. */
uint64_t planner_smallest_budget(const struct planner *planner, uint32_t tokens);

/* The longest conversation that the budget holds, up to the context window. */
uint32_t planner_most_tokens(const struct planner *planner);
