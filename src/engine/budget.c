#include "engine/budget.h"

#include "base/os.h"
#include "base/pool.h"
#include "engine/sampler.h"
#include "model/forward.h"
#include "model/paging.h"
#include "store/reader.h"

enum {
    /* Code and data of the program and its libraries, the main stack, small allocations, the kernel's share.
     */
    PROGRAM_BYTES = 18 * MIB,
    SHORT_CONVERSATION = 512,
    NARROWEST_CHUNK = 16,
    /* Wider chunks pay only by reading streamed weights fewer times. */
    RESIDENT_CHUNK = 512,
    WIDEST_CHUNK = 4096,
};

uint64_t budget_overhead(const struct budget *budget)
{
    return PROGRAM_BYTES + READER_BYTES + sampler_bytes(budget->blueprint->vocabulary);
}

uint64_t budget_request_bytes(uint64_t tokens)
{
    return tokens * 128;
}

static uint64_t runtime_bytes(const struct budget *budget)
{
    return budget_overhead(budget) + cpu_bytes(budget->threads) + model_bytes(budget->blueprint);
}

static uint64_t state_bytes(const struct budget *budget, uint32_t tokens, uint32_t chunk)
{
    return sequence_bytes(budget->blueprint, tokens, chunk, 0) + budget_request_bytes(tokens);
}

/* All but the store. */
static uint64_t fixed_bytes(const struct budget *budget, uint32_t tokens, uint32_t chunk)
{
    return runtime_bytes(budget) + budget->text_bytes + forward_bytes(budget->blueprint, chunk, 1) +
           state_bytes(budget, tokens, chunk);
}

static uint64_t budget_for(const struct budget *budget, uint32_t tokens, uint32_t chunk, uint64_t store_bytes)
{
    uint64_t running = fixed_bytes(budget, tokens, chunk) + ledger_cost(store_bytes);
    return round_up(MAX(running, PROGRAM_BYTES + budget->text_load_bytes), MIB);
}

/* The pages that a pass writes to cannot be on disk. */
static bool kv_budget_allows(const struct budget *budget, uint32_t tokens, uint32_t chunk)
{
    const struct blueprint *blueprint = budget->blueprint;
    return !blueprint->kv_budget || blueprint->kv_budget >= paging_smallest_budget(blueprint, tokens, chunk);
}

/* A wide chunk's scratch comes out of the weights' room, and may take up to half of what is spare. */
static uint32_t choose_chunk(const struct budget *budget, const sl_plan *plan, uint32_t narrowest)
{
    uint32_t limit = plan->budget >= plan->resident_budget ? RESIDENT_CHUNK : WIDEST_CHUNK;
    uint32_t chunk = MIN(budget->chunk_limit ? MIN(budget->chunk_limit, WIDEST_CHUNK) : limit, plan->tokens);
    uint64_t spare = plan->budget - plan->smallest_budget;
    uint64_t allowed =
        fixed_bytes(budget, plan->tokens, narrowest) + (budget->chunk_limit ? spare : spare / 2);
    while (chunk > narrowest && (fixed_bytes(budget, plan->tokens, chunk) > allowed ||
                                 !kv_budget_allows(budget, plan->tokens, chunk)))
        chunk -= (uint32_t)divide_up(chunk, 16);
    return MAX(chunk, narrowest);
}

static void describe_model(const struct budget *budget, sl_plan *plan)
{
    const struct blueprint *blueprint = budget->blueprint;
    const struct inventory *inventory = &blueprint->inventory;
    plan->family = blueprint->description.family;
    plan->layers = blueprint->description.layer_count;
    plan->experts = blueprint->description.experts;
    plan->active_experts = blueprint->description.active_experts;
    plan->context_window = budget->context_window;
    plan->embedding_bytes = blueprint->output_is_embedding ? 0 : blueprint->embedding->bytes;
    for (size_t i = 0; i < inventory->slabs.count; i++)
        plan->dense_bytes += inventory->slabs.items[i].bytes;
    for (size_t i = 0; i < inventory->bundles.count; i++)
        for (size_t part = 0; part < BUNDLE_RANGES; part++)
            plan->expert_bytes += inventory->bundles.items[i].ranges[part].bytes;
}

/* The shares are those of decoding, where the time goes. */
static void share_out(const struct budget *budget, sl_plan *plan)
{
    const struct inventory *inventory = &budget->blueprint->inventory;
    uint64_t store = store_affordable(plan->budget - fixed_bytes(budget, plan->tokens, 1));
    store = MIN(store, inventory_largest(inventory));
    struct residency residency = inventory_share(inventory, store);
    plan->runtime = runtime_bytes(budget) + (ledger_cost(store) - store);
    plan->text = budget->text_bytes;
    plan->scratch = forward_bytes(budget->blueprint, 1, 1) + residency.snippets;
    plan->state = state_bytes(budget, plan->tokens, 1);
    plan->kept = residency.kept;
    plan->ring = residency.ring;
    plan->expert_cache = residency.cache;
    plan->streamed_bytes = residency.streamed;
    plan->unused = plan->budget - plan->runtime - plan->text - plan->scratch - plan->state - plan->kept -
                   plan->ring - plan->expert_cache;
}

static uint32_t narrowest_chunk(const struct budget *budget, uint32_t tokens)
{
    return MIN(budget->chunk_limit ? MIN(budget->chunk_limit, NARROWEST_CHUNK) : NARROWEST_CHUNK, tokens);
}

static uint64_t smallest_budget(const struct budget *budget, uint32_t tokens)
{
    return budget_for(budget, tokens, narrowest_chunk(budget, tokens),
                      inventory_smallest(&budget->blueprint->inventory));
}

static bool check_fit(const struct budget *budget, const sl_plan *plan, sl_error *error)
{
    const struct blueprint *blueprint = budget->blueprint;
    uint32_t chunk = narrowest_chunk(budget, plan->tokens);
    if (!kv_budget_allows(budget, plan->tokens, chunk))
        return FAIL(error, SL_ERROR_BUDGET,
                    "a --kv-budget of %s is too small for this model; the smallest that works is %s",
                    size_text(blueprint->kv_budget).text,
                    size_text(paging_smallest_budget(blueprint, plan->tokens, chunk)).text);
    if (plan->budget >= plan->smallest_budget)
        return true;
    bool kv_is_the_cause =
        plan->smallest_budget - plan->budget <= paging_most_saved(blueprint, plan->tokens, chunk);
    return FAIL(
        error, SL_ERROR_BUDGET,
        "a budget of %s is too small for this model with %u tokens; %sthe smallest that works is %s",
        size_text(plan->budget).text, plan->tokens,
        kv_is_the_cause
            ? "keep fewer bytes of keys and values with --kv-budget or --kv-bits, or raise the budget: "
            : "",
        size_text(plan->smallest_budget).text);
}

bool budget_plan(const struct budget *budget, uint32_t tokens, sl_plan *plan, sl_error *error)
{
    if (tokens > budget->context_window)
        return FAIL(error, SL_ERROR_CONTEXT, "%u tokens exceed the context window of %u; ask for fewer",
                    tokens, budget->context_window);
    tokens = tokens ? tokens : MIN(SHORT_CONVERSATION, budget->context_window);
    *plan = (sl_plan){
        .tokens = tokens,
        .budget = budget->bytes,
        .smallest_budget = smallest_budget(budget, tokens),
        .resident_budget = budget_for(budget, tokens, MIN(RESIDENT_CHUNK, tokens),
                                      inventory_largest(&budget->blueprint->inventory)),
    };
    if (!check_fit(budget, plan, error))
        return false;
    plan->prefill_chunk = choose_chunk(budget, plan, narrowest_chunk(budget, tokens));
    describe_model(budget, plan);
    share_out(budget, plan);
    return true;
}

/* Leaves the rest of the system some room, unless that is the difference between running and not. */
static uint64_t default_budget(const struct budget *budget)
{
    uint64_t available = os_available_memory();
    uint64_t polite = available - MIN(available / 8, 2 * GIB);
    uint64_t least = smallest_budget(budget, MIN(SHORT_CONVERSATION, budget->context_window));
    return round_down(MIN(available, MAX(polite, least)), MIB);
}

bool budget_init(struct budget *budget, const sl_engine_options *options, sl_error *error)
{
    uint32_t trained = budget->blueprint->description.context;
    if (options->threads > POOL_THREAD_LIMIT)
        return FAIL(error, SL_ERROR_ARGUMENT, "%u threads are too many; use at most %d", options->threads,
                    POOL_THREAD_LIMIT);
    if (options->context_window > trained)
        return FAIL(error, SL_ERROR_CONTEXT,
                    "a context window of %u tokens is beyond what the model was made for; use at most %u",
                    options->context_window, trained);
    if (!blueprint_choose_kv(budget->blueprint, options->kv_bits ? options->kv_bits : 16, options->kv_budget,
                             error))
        return false;
    unsigned cores = os_core_count();
    budget->threads = options->threads ? options->threads : MIN(cores, POOL_THREAD_LIMIT);
    budget->context_window = options->context_window ? options->context_window : trained;
    budget->chunk_limit = options->prefill_chunk;
    budget->bytes = options->budget ? options->budget : default_budget(budget);
    return true;
}
