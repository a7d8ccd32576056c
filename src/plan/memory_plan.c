#include "plan/memory_plan.h"

#include "base/observer.h"
#include "base/os/os.h"
#include "base/pool.h"
#include "kv/paging.h"
#include "model/forward.h"
#include "sample/sampler.h"
#include "store/host_cache.h"
#include "store/io/reader.h"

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
    /* Of a shared budget, for wider passes, more requests and a server's loans. */
    HOST_MARGIN = 128 * MIB,
};

uint64_t budget_overhead(const struct budget *budget)
{
    return PROGRAM_BYTES + READER_BYTES + sampler_bytes(budget->blueprint->vocabulary) +
           sizeof(struct lessons) + budget->host_bytes + (budget->card ? CARD_HOST_BYTES : 0);
}

uint64_t budget_request_bytes(uint64_t tokens)
{
    return sizeof(struct speculator) + tokens * 128;
}

static uint64_t runtime_bytes(const struct budget *budget)
{
    if (budget->card)
        return budget->card->context_bytes + CARD_OWN_BYTES + CARD_SLACK_BYTES +
               budget->blueprint->vector_bytes;
    return budget_overhead(budget) + cpu_bytes(budget->threads) + model_bytes(budget->blueprint);
}

static uint64_t text_bytes(const struct budget *budget)
{
    return budget->card ? 0 : budget->text_bytes;
}

/* What a run holds at once. */
struct load {
    uint32_t tokens, chunk, draft_size;
};

static uint32_t widest_pass(struct load load)
{
    return MAX(load.chunk, load.draft_size + 1);
}

static uint64_t head_state_bytes(const struct budget *budget, struct load load)
{
    return budget->head ? head_text_bytes(budget->head, load.tokens + budget_draft_rows(load.draft_size),
                                          widest_pass(load))
                        : 0;
}

static uint64_t state_bytes(const struct budget *budget, struct load load)
{
    return sequence_bytes(budget->blueprint, load.tokens, widest_pass(load),
                          budget_draft_rows(load.draft_size)) +
           budget_request_bytes(load.tokens) + head_state_bytes(budget, load);
}

static uint64_t scratch_bytes(const struct budget *budget, struct load load)
{
    uint64_t prefill = forward_bytes(budget->blueprint, load.chunk, 1);
    uint64_t verify = forward_bytes(budget->blueprint, load.draft_size + 1, load.draft_size + 1);
    return MAX(prefill, verify);
}

static uint64_t drafter_bytes(const struct budget *budget, struct load load)
{
    if (budget->head)
        return head_bytes(budget->head);
    return budget->sibling ? sibling_bytes(budget->sibling, load.tokens, load.draft_size) : 0;
}

/* All but the store. */
static uint64_t fixed_bytes(const struct budget *budget, struct load load)
{
    return runtime_bytes(budget) + text_bytes(budget) + scratch_bytes(budget, load) +
           state_bytes(budget, load) + drafter_bytes(budget, load);
}

static uint64_t budget_for(const struct budget *budget, struct load load, uint64_t store_bytes)
{
    uint64_t running = fixed_bytes(budget, load) + ledger_cost(store_bytes);
    return round_up(MAX(running, budget->card ? 0 : PROGRAM_BYTES + budget->text_load_bytes), MIB);
}

/* What a model on a GPU holds of the host's memory, besides its scratch. */
static uint64_t attendant_bytes(const struct blueprint *blueprint)
{
    uint64_t page = MAX(blueprint->page_bytes[REACH_ALL], blueprint->page_bytes[REACH_WINDOW]);
    uint64_t spilling =
        blueprint->kv_budget ? READER_BYTES + paging_ring_bytes(blueprint) + ledger_cost(page) : 0;
    return model_heap_bytes(blueprint) + relay_bytes(&blueprint->inventory) + spilling;
}

/* All that the host needs beside a GPU. The rest of its budget caches weights. */
static uint64_t host_bytes(const struct budget *budget, struct load load)
{
    uint64_t bytes = budget_overhead(budget) + budget->text_bytes + budget_request_bytes(load.tokens) +
                     attendant_bytes(budget->blueprint) +
                     forward_host_bytes(budget->blueprint, widest_pass(load));
    if (budget_has_drafter(budget))
        bytes += READER_BYTES + narrowing_source_bytes();
    if (budget->sibling)
        bytes += attendant_bytes(budget->sibling->blueprint) +
                 forward_host_bytes(budget->sibling->blueprint, sibling_rows(load.draft_size));
    if (budget->head)
        bytes += attendant_bytes(head_summary(budget->head).blueprint) + head_host_bytes(budget->head);
    return round_up(MAX(bytes, PROGRAM_BYTES + budget->text_load_bytes), MIB);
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
    return fixed_bytes(budget, load) <= allowed && kv_budget_allows(budget, load) &&
           (!budget->card || host_bytes(budget, load) <= budget->bytes);
}

/* The least that the user's settings allow. A drafting model would be no use with no room for drafts. */
static struct load least_load(const struct budget *budget, uint32_t tokens)
{
    uint32_t chunk = budget->chunk_limit ? MIN(budget->chunk_limit, NARROWEST_CHUNK) : NARROWEST_CHUNK;
    uint32_t pinned = budget_drafts(budget) ? budget->drafting.pinned_size : 0;
    return (struct load){tokens, MIN(chunk, tokens),
                         pinned                       ? pinned
                         : budget_has_drafter(budget) ? SMALLEST_DRAFT
                                                      : 0};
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
    plan->drafter_mode = budget->head ? head_summary(budget->head).mode : budget->sibling ? "draft" : NULL;
    plan->embedding_bytes = blueprint->output_is_embedding ? 0 : tensor_bytes(blueprint->embedding);
    plan->embedding_bytes += blueprint->inputs_embedding ? tensor_bytes(blueprint->inputs_embedding) : 0;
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
    plan->text = text_bytes(budget);
    plan->scratch = scratch_bytes(budget, load) + residency.snippets;
    plan->state = state_bytes(budget, load);
    plan->drafter = drafter_bytes(budget, load);
    plan->kept = residency.kept;
    plan->ring = residency.ring;
    plan->expert_cache = residency.cache;
    plan->streamed_bytes = residency.streamed;
    plan->unused = plan->budget - plan->runtime - plan->text - plan->scratch - plan->state - plan->kept -
                   plan->ring - plan->expert_cache - plan->drafter;
    if (!budget->card)
        return;
    struct host_pool pool =
        relay_share(inventory, residency, saturating_sub(budget->bytes, host_bytes(budget, load)));
    plan->host_kept = MIN(pool.slabs, residency.streamed);
    plan->host_expert_cache = pool.bundles;
    plan->host_embeddings = pool.tables;
}

static uint64_t smallest_budget(const struct budget *budget, uint32_t tokens)
{
    return budget_for(budget, least_load(budget, tokens), inventory_smallest(&budget->blueprint->inventory));
}

static uint32_t tokens_or_usual(const struct budget *budget, uint32_t tokens)
{
    return tokens ? tokens : MIN(SHORT_CONVERSATION, budget->context_window);
}

static struct budget without_head(const struct budget *budget)
{
    struct budget lean = *budget;
    lean.head = NULL;
    lean.head_optional = false;
    return lean;
}

uint64_t budget_smallest_without_head(const struct budget *budget, uint32_t tokens)
{
    struct budget lean = without_head(budget);
    return smallest_budget(&lean, tokens_or_usual(budget, tokens));
}

/* The host's part of a budget that it shares with the GPU. */
static uint64_t shared_host_bytes(const struct budget *budget)
{
    return host_bytes(budget, least_load(budget, budget->context_window)) + HOST_MARGIN;
}

static bool check_fit(const struct budget *budget, const sl_plan *plan, sl_error *error)
{
    const struct blueprint *blueprint = budget->blueprint;
    struct load load = least_load(budget, plan->tokens);
    if (!kv_budget_allows(budget, load))
        return FAIL(error, SL_ERROR_BUDGET,
                    "a --kv-budget of %s is too small for this model; the smallest that works is %s",
                    size_text(blueprint->kv_budget).text, size_text(smallest_kv_budget(budget, load)).text);
    if (budget_is_shared(budget) && budget_whole(budget) < shared_host_bytes(budget) + plan->smallest_budget)
        return FAIL(error, SL_ERROR_BUDGET,
                    "a budget of %s is too small for this model with %u tokens, since the %s shares it; use "
                    "--device cpu, or raise the budget: the smallest that works is %s",
                    size_text(budget_whole(budget)).text, plan->tokens, budget->card->name,
                    size_text(shared_host_bytes(budget) + plan->smallest_budget).text);
    if (plan->host_budget < plan->smallest_host_budget)
        return FAIL(
            error, SL_ERROR_BUDGET,
            "a budget of %s is too small to feed a GPU; use --device cpu, or raise the budget: the smallest "
            "that works is %s",
            size_text(plan->host_budget).text, size_text(plan->smallest_host_budget).text);
    if (plan->budget >= plan->smallest_budget)
        return true;
    const char *which = budget->card ? "GPU budget" : "budget";
    uint64_t drafter = drafter_bytes(budget, load) + head_state_bytes(budget, load);
    if (plan->smallest_budget - plan->budget <= drafter)
        return FAIL(error, SL_ERROR_BUDGET,
                    "a %s of %s has no room for the drafter, which must stay in memory and needs %s; "
                    "choose a smaller one or none, or raise the budget: the smallest that works is %s",
                    which, size_text(plan->budget).text, size_text(drafter).text,
                    size_text(plan->smallest_budget).text);
    bool kv_is_the_cause =
        plan->smallest_budget - plan->budget <= paging_most_saved(blueprint, plan->tokens, widest_pass(load));
    return FAIL(
        error, SL_ERROR_BUDGET,
        "a %s of %s is too small for this model with %u tokens; %sthe smallest that works is %s", which,
        size_text(plan->budget).text, plan->tokens,
        kv_is_the_cause
            ? "keep fewer bytes of keys and values with --kv-budget or --kv-bits, or raise the budget: "
        : budget->card ? "use --device cpu, or raise --gpu-budget if the GPU has more free: "
                       : "",
        size_text(plan->smallest_budget).text);
}

static bool make_plan(const struct budget *budget, uint32_t tokens, sl_plan *plan, sl_error *error)
{
    if (tokens > budget->context_window)
        return FAIL(error, SL_ERROR_CONTEXT, "%u tokens exceed the context window of %u; ask for fewer",
                    tokens, budget->context_window);
    tokens = tokens_or_usual(budget, tokens);
    struct load resident = least_load(budget, tokens);
    resident.chunk = MIN(RESIDENT_CHUNK, tokens);
    *plan = (sl_plan){
        .tokens = tokens,
        .budget = budget->card ? budget->gpu_bytes : budget->bytes,
        .smallest_budget = smallest_budget(budget, tokens),
        .resident_budget = budget_for(budget, resident, inventory_largest(&budget->blueprint->inventory)),
        .device = budget->card ? "cuda" : "cpu",
        .link = budget->card ? budget->card->link_rate : 0,
        .host_budget = budget->card ? budget->bytes : 0,
        .smallest_host_budget = budget->card ? host_bytes(budget, least_load(budget, tokens)) : 0,
    };
    if (!check_fit(budget, plan, error))
        return false;
    plan->draft_size = choose_draft_size(budget, plan);
    plan->prefill_chunk = choose_chunk(budget, plan);
    describe_model(budget, plan);
    share_out(budget, plan);
    return true;
}

bool budget_plan(const struct budget *budget, uint32_t tokens, sl_plan *plan, sl_error *error)
{
    struct budget lean = without_head(budget);
    return make_plan(budget, tokens, plan, error) ||
           (budget->head_optional && make_plan(&lean, tokens, plan, error));
}

/* Leaves the rest of the system some room, unless that is the difference between running and not. */
static uint64_t default_budget(const struct budget *budget)
{
    uint64_t available = os_available_memory();
    uint64_t polite = available - MIN(available / 8, 2 * GIB);
    uint64_t least = smallest_budget(budget, tokens_or_usual(budget, 0));
    return round_down(MIN(available, MAX(polite, least)), MIB);
}

uint64_t budget_within_limit(uint64_t asked, const sl_observer *observer)
{
    uint64_t limit = os_process_memory().limit;
    if (asked <= limit)
        return asked;
    observer_notice(
        observer,
        "a budget of %s is more than the %s that this process can have, so it is lowered to what is free",
        size_text(asked).text, size_text(limit).text);
    return 0;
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
         !blueprint_choose_kv(budget->sibling->blueprint, kv_bits, options->kv_budget, error)) ||
        (budget->head && !head_choose_kv(budget->head, error)))
        return false;
    if (!budget_drafts(budget))
        budget->drafting.accept_top_k = 1;
    unsigned cores = os_core_count();
    budget->threads = options->threads ? options->threads : MIN(cores, POOL_THREAD_LIMIT);
    budget->context_window = options->context_window ? options->context_window : trained;
    blueprint_choose_window(budget->blueprint, budget->context_window);
    if (budget->sibling)
        blueprint_choose_window(budget->sibling->blueprint, budget->context_window);
    budget->chunk_limit = options->prefill_chunk;
    budget->bytes = options->budget ? options->budget : default_budget(budget);
    if (budget_is_shared(budget)) {
        budget->gpu_bytes = MIN(budget->gpu_bytes, saturating_sub(budget->bytes, shared_host_bytes(budget)));
        budget->bytes -= budget->gpu_bytes;
    }
    return true;
}
