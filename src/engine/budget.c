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
    SMALLEST_DRAFT = 4,
    /* Wider chunks pay only by reading streamed weights fewer times. */
    RESIDENT_CHUNK = 512,
    WIDEST_CHUNK = 4096,
};

uint64_t budget_overhead(const struct budget *budget)
{
    return PROGRAM_BYTES + READER_BYTES + sampler_bytes(budget->blueprint->vocabulary) +
           sizeof(struct lessons) + budget->host_bytes;
}

uint64_t budget_request_bytes(uint64_t tokens)
{
    return sizeof(struct speculator) + tokens * 128;
}

static uint64_t runtime_bytes(const struct budget *budget)
{
    return budget_overhead(budget) + cpu_bytes(budget->threads) + model_bytes(budget->blueprint);
}

/* What a run holds at once. */
struct load {
    uint32_t tokens, chunk, draft_size;
};

static uint32_t widest_pass(struct load load)
{
    return MAX(load.chunk, load.draft_size + 1);
}

static uint64_t state_bytes(const struct budget *budget, struct load load)
{
    return sequence_bytes(budget->blueprint, load.tokens, widest_pass(load),
                          budget_draft_rows(load.draft_size)) +
           budget_request_bytes(load.tokens);
}

static uint64_t scratch_bytes(const struct budget *budget, struct load load)
{
    uint64_t prefill = forward_bytes(budget->blueprint, load.chunk, 1);
    uint64_t verify = forward_bytes(budget->blueprint, load.draft_size + 1, load.draft_size + 1);
    return MAX(prefill, verify);
}

static uint64_t drafter_bytes(const struct budget *budget, struct load load)
{
    return budget->sibling ? sibling_bytes(budget->sibling, load.tokens, load.draft_size) : 0;
}

/* All but the store. */
static uint64_t fixed_bytes(const struct budget *budget, struct load load)
{
    return runtime_bytes(budget) + budget->text_bytes + scratch_bytes(budget, load) +
           state_bytes(budget, load) + drafter_bytes(budget, load);
}

static uint64_t budget_for(const struct budget *budget, struct load load, uint64_t store_bytes)
{
    uint64_t running = fixed_bytes(budget, load) + ledger_cost(store_bytes);
    return round_up(MAX(running, PROGRAM_BYTES + budget->text_load_bytes), MIB);
}

/* The pages that a pass writes to cannot be on disk. */
static uint64_t smallest_kv_budget(const struct budget *budget, struct load load)
{
    uint32_t drafter_rows = sibling_rows(load.draft_size);
    uint64_t target =
        paging_smallest_budget(budget->blueprint, load.tokens + load.draft_size, widest_pass(load));
    uint64_t drafter = budget->sibling ? paging_smallest_budget(budget->sibling->blueprint,
                                                                load.tokens + drafter_rows, drafter_rows)
                                       : 0;
    return MAX(target, drafter);
}

static bool kv_budget_allows(const struct budget *budget, struct load load)
{
    return !budget->blueprint->kv_budget || budget->blueprint->kv_budget >= smallest_kv_budget(budget, load);
}

static bool fits(const struct budget *budget, struct load load, uint64_t allowed)
{
    return fixed_bytes(budget, load) <= allowed && kv_budget_allows(budget, load);
}

/* The least that the user's settings allow. A drafting model would be no use with no room for drafts. */
static struct load least_load(const struct budget *budget, uint32_t tokens)
{
    uint32_t chunk = budget->chunk_limit ? MIN(budget->chunk_limit, NARROWEST_CHUNK) : NARROWEST_CHUNK;
    uint32_t pinned = budget_drafts(budget) ? budget->drafting.pinned_size : 0;
    return (struct load){tokens, MIN(chunk, tokens), pinned ? pinned : budget->sibling ? SMALLEST_DRAFT : 0};
}

/* A wide chunk's scratch comes out of the weights' room, and may take up to half of what is spare. */
static uint32_t choose_chunk(const struct budget *budget, const sl_plan *plan)
{
    struct load least = least_load(budget, plan->tokens), load = least;
    uint32_t limit = plan->budget >= plan->resident_budget ? RESIDENT_CHUNK : WIDEST_CHUNK;
    load.chunk = MIN(budget->chunk_limit ? MIN(budget->chunk_limit, WIDEST_CHUNK) : limit, plan->tokens);
    load.draft_size = plan->draft_size;
    uint64_t spare = plan->budget - plan->smallest_budget;
    uint64_t allowed = fixed_bytes(budget, least) + (budget->chunk_limit ? spare : spare / 2);
    while (load.chunk > least.chunk && !fits(budget, load, allowed))
        load.chunk -= (uint32_t)divide_up(load.chunk, 16);
    return MAX(load.chunk, least.chunk);
}

/* Scratch is taken only by drafts that turn out that large. State is held whether they do or not. */
static uint32_t choose_draft_size(const struct budget *budget, const sl_plan *plan)
{
    struct load least = least_load(budget, plan->tokens), load = least;
    if (!budget_drafts(budget) || budget->drafting.pinned_size)
        return least.draft_size;
    uint64_t spare = plan->budget - plan->smallest_budget;
    load.draft_size = budget->drafting.chain ? budget->drafting.depth_limit : DRAFT_SIZE_LIMIT;
    while (load.draft_size > least.draft_size &&
           (!fits(budget, load, fixed_bytes(budget, least) + spare / 3) ||
            state_bytes(budget, load) - state_bytes(budget, least) > spare / 16))
        load.draft_size -= (uint32_t)divide_up(load.draft_size, 8);
    return MAX(load.draft_size, least.draft_size);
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
    plan->embedding_bytes += blueprint->inputs_embedding ? blueprint->inputs_embedding->bytes : 0;
    plan->dense_bytes = inventory_slab_bytes(inventory);
    plan->expert_bytes = inventory_bundle_bytes(inventory);
}

/* The shares are those of decoding, where the time goes, with the smallest drafts that the settings allow. */
static void share_out(const struct budget *budget, sl_plan *plan)
{
    const struct inventory *inventory = &budget->blueprint->inventory;
    struct load load = least_load(budget, plan->tokens);
    load.chunk = 1;
    uint64_t store = store_affordable(plan->budget - fixed_bytes(budget, load));
    store = MIN(store, inventory_largest(inventory));
    struct residency residency = inventory_share(inventory, store);
    plan->runtime = runtime_bytes(budget) + (ledger_cost(store) - store);
    plan->text = budget->text_bytes;
    plan->scratch = scratch_bytes(budget, load) + residency.snippets;
    plan->state = state_bytes(budget, load);
    plan->drafter = drafter_bytes(budget, load);
    plan->kept = residency.kept;
    plan->ring = residency.ring;
    plan->expert_cache = residency.cache;
    plan->streamed_bytes = residency.streamed;
    plan->unused = plan->budget - plan->runtime - plan->text - plan->scratch - plan->state - plan->kept -
                   plan->ring - plan->expert_cache - plan->drafter;
}

static uint64_t smallest_budget(const struct budget *budget, uint32_t tokens)
{
    return budget_for(budget, least_load(budget, tokens), inventory_smallest(&budget->blueprint->inventory));
}

static bool check_fit(const struct budget *budget, const sl_plan *plan, sl_error *error)
{
    const struct blueprint *blueprint = budget->blueprint;
    struct load load = least_load(budget, plan->tokens);
    if (!kv_budget_allows(budget, load))
        return FAIL(error, SL_ERROR_BUDGET,
                    "a --kv-budget of %s is too small for this model; the smallest that works is %s",
                    size_text(blueprint->kv_budget).text, size_text(smallest_kv_budget(budget, load)).text);
    if (plan->budget >= plan->smallest_budget)
        return true;
    if (plan->smallest_budget - plan->budget <= drafter_bytes(budget, load))
        return FAIL(error, SL_ERROR_BUDGET,
                    "a budget of %s has no room for the drafter, which must stay in memory and needs %s; "
                    "choose a smaller one or none, or raise the budget: the smallest that works is %s",
                    size_text(plan->budget).text, size_text(drafter_bytes(budget, load)).text,
                    size_text(plan->smallest_budget).text);
    bool kv_is_the_cause =
        plan->smallest_budget - plan->budget <= paging_most_saved(blueprint, plan->tokens, widest_pass(load));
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
    struct load resident = least_load(budget, tokens);
    resident.chunk = MIN(RESIDENT_CHUNK, tokens);
    *plan = (sl_plan){
        .tokens = tokens,
        .budget = budget->bytes,
        .smallest_budget = smallest_budget(budget, tokens),
        .resident_budget = budget_for(budget, resident, inventory_largest(&budget->blueprint->inventory)),
    };
    if (!check_fit(budget, plan, error))
        return false;
    plan->draft_size = choose_draft_size(budget, plan);
    plan->prefill_chunk = choose_chunk(budget, plan);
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
    uint32_t kv_bits = options->kv_bits ? options->kv_bits : 16;
    if (!blueprint_choose_kv(budget->blueprint, kv_bits, options->kv_budget, error) ||
        (budget->sibling &&
         !blueprint_choose_kv(budget->sibling->blueprint, kv_bits, options->kv_budget, error)))
        return false;
    unsigned cores = os_core_count();
    budget->threads = options->threads ? options->threads : MIN(cores, POOL_THREAD_LIMIT);
    budget->context_window = options->context_window ? options->context_window : trained;
    blueprint_choose_window(budget->blueprint, budget->context_window);
    if (budget->sibling)
        blueprint_choose_window(budget->sibling->blueprint, budget->context_window);
    budget->chunk_limit = options->prefill_chunk;
    budget->bytes = options->budget ? options->budget : default_budget(budget);
    return true;
}
