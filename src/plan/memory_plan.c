#include "plan/memory_plan.h"

#include "base/error.h"
#include "base/os/os.h"
#include "kv/sequence.h"
#include "model/forward.h"
#include "sample/sampler.h"
#include "store/host_cache.h"
#include "store/io/reader.h"

enum {
    SHORT_CONVERSATION = 512,
    NARROWEST_CHUNK = 16,
    SMALLEST_DRAFT = 4,
    /* On the CPU, wider chunks pay only by reading streamed weights fewer times. */
    RESIDENT_CHUNK = 512,
    WIDEST_CHUNK = 4096,
    /* What the host keeps of a budget that a GPU shares, for wider passes, more requests and admin routes. */
    HOST_MARGIN = 128 * MIB,
};

uint64_t planner_overhead(const struct planner *planner)
{
    return PLANNER_PROGRAM_BYTES + READER_BYTES + sampler_bytes(planner->layout->vocab_size) +
           sizeof(struct spec_stats) + planner->host_bytes + (planner->gpu ? GPU_HOST_BYTES : 0);
}

uint64_t planner_request_bytes(uint64_t tokens)
{
    return sizeof(struct spec_controller) + tokens * 128;
}

uint64_t planner_gpu_overhead(const struct planner *planner)
{
    const struct model_layout *layout = planner->layout;
    uint64_t weights = weight_index_largest(&layout->weight_index) + tensor_bytes(layout->embedding);
    uint64_t pinned = MIN(weights, planner_host_budget(planner));
    return ledger_cost(pinned) - pinned;
}

static uint64_t runtime_bytes(const struct planner *planner)
{
    if (planner->gpu)
        return planner_gpu_overhead(planner) + planner->gpu->context_bytes + GPU_OWN_BYTES + GPU_SLACK_BYTES +
               planner->layout->vector_bytes + expert_table_bytes(&planner->layout->weight_index);
    return planner_overhead(planner) + cpu_bytes(planner->threads) + model_bytes(planner->layout);
}

static uint64_t text_bytes(const struct planner *planner)
{
    return planner->gpu ? 0 : planner->text_bytes;
}

/* What a run holds at once. */
struct run_size {
    uint32_t tokens, chunk, draft_size;
};

static uint32_t widest_pass(struct run_size size)
{
    return MAX(size.chunk, size.draft_size + 1);
}

static uint64_t head_state_bytes(const struct planner *planner, struct run_size size)
{
    return planner->head ? head_text_bytes(planner->head, size.tokens + planner_draft_rows(size.draft_size),
                                           widest_pass(size))
                         : 0;
}

static uint64_t state_bytes(const struct planner *planner, struct run_size size)
{
    return sequence_bytes(&planner->layout->kv, size.tokens, widest_pass(size),
                          planner_draft_rows(size.draft_size)) +
           planner_request_bytes(size.tokens) + head_state_bytes(planner, size);
}

static uint64_t scratch_bytes(const struct planner *planner, struct run_size size)
{
    uint64_t prefill = forward_bytes(planner->layout, size.chunk, 1);
    uint64_t verify = forward_bytes(planner->layout, size.draft_size + 1, size.draft_size + 1);
    return MAX(prefill, verify);
}

static uint64_t drafter_bytes(const struct planner *planner, struct run_size size)
{
    if (planner->head)
        return head_bytes(planner->head);
    return planner->draft_model ? draft_model_bytes(planner->draft_model, size.tokens, size.draft_size) : 0;
}

/* All that a run holds besides the weights in the store. */
static uint64_t fixed_bytes(const struct planner *planner, struct run_size size)
{
    return runtime_bytes(planner) + text_bytes(planner) + scratch_bytes(planner, size) +
           state_bytes(planner, size) + drafter_bytes(planner, size);
}

static uint64_t budget_for(const struct planner *planner, struct run_size size, uint64_t store_bytes)
{
    uint64_t running = fixed_bytes(planner, size) + ledger_cost(store_bytes);
    return round_up(MAX(running, planner->gpu ? 0 : PLANNER_PROGRAM_BYTES + planner->text_load_bytes), MIB);
}

/* The host memory that a model on a GPU holds, besides its scratch. */
static uint64_t model_host_bytes(const struct model_layout *layout)
{
    return model_heap_bytes(layout) + host_cache_bytes(&layout->weight_index) +
           kv_cache_host_bytes(&layout->kv);
}

/* All that the host needs beside a GPU. The rest of its budget caches weights. */
static uint64_t host_bytes(const struct planner *planner, struct run_size size)
{
    uint64_t bytes = planner_overhead(planner) + planner->text_bytes + planner_request_bytes(size.tokens) +
                     model_host_bytes(planner->layout) + cpu_bytes(planner->threads) +
                     model_sharing_bytes(planner->layout) +
                     forward_host_bytes(planner->layout, widest_pass(size));
    if (planner_has_drafter(planner))
        bytes += READER_BYTES + quantized_view_source_bytes();
    if (planner->draft_model)
        bytes += model_host_bytes(planner->draft_model->layout) +
                 forward_host_bytes(planner->draft_model->layout, draft_model_rows(size.draft_size));
    if (planner->head)
        bytes += model_host_bytes(head_summary(planner->head).layout) + head_host_bytes(planner->head);
    return round_up(MAX(bytes, PLANNER_PROGRAM_BYTES + planner->text_load_bytes), MIB);
}

/* The pages that a pass writes to cannot be on disk. */
static uint64_t smallest_kv_budget(const struct planner *planner, struct run_size size)
{
    uint32_t drafter_rows = draft_model_rows(size.draft_size);
    uint64_t target =
        kv_cache_smallest_budget(&planner->layout->kv, size.tokens + size.draft_size, widest_pass(size));
    uint64_t drafter = planner->draft_model
                           ? kv_cache_smallest_budget(&planner->draft_model->layout->kv,
                                                      size.tokens + drafter_rows, drafter_rows)
                           : 0;
    return MAX(target, drafter);
}

static bool kv_budget_allows(const struct planner *planner, struct run_size size)
{
    return !planner->layout->kv.budget || planner->layout->kv.budget >= smallest_kv_budget(planner, size);
}

static bool fits(const struct planner *planner, struct run_size size, uint64_t allowed)
{
    return fixed_bytes(planner, size) <= allowed && kv_budget_allows(planner, size) &&
           (!planner->gpu || host_bytes(planner, size) <= planner->budget);
}

/* The least that the user's settings allow. A drafter always gets room for a few guesses, or it would be of
 * no use. */
static struct run_size least_size(const struct planner *planner, uint32_t tokens)
{
    uint32_t chunk = planner->chunk_limit ? MIN(planner->chunk_limit, NARROWEST_CHUNK) : NARROWEST_CHUNK;
    uint32_t draft_size = planner_drafts(planner) ? planner->spec.pinned_size : 0;
    if (!draft_size && planner_has_drafter(planner))
        draft_size = SMALLEST_DRAFT;
    return (struct run_size){tokens, MIN(chunk, tokens), draft_size};
}

/* A wide chunk's scratch comes out of the weights' room, and may take up to half of what is spare. */
static uint32_t choose_chunk(const struct planner *planner, const sl_plan *plan)
{
    struct run_size least = least_size(planner, plan->tokens), size = least;
    bool resident = plan->budget >= plan->resident_budget;
    uint32_t limit = resident && !planner->gpu ? RESIDENT_CHUNK : WIDEST_CHUNK;
    size.chunk = MIN(planner->chunk_limit ? MIN(planner->chunk_limit, WIDEST_CHUNK) : limit, plan->tokens);
    size.draft_size = plan->draft_size;
    uint64_t spare = plan->budget - plan->smallest_budget;
    uint64_t allowed = fixed_bytes(planner, least) + (planner->chunk_limit ? spare : spare / 2);
    /* A model that is resident stays so. */
    if (resident && planner->gpu && !planner->chunk_limit)
        allowed =
            MIN(allowed, plan->budget - ledger_cost(weight_index_largest(&planner->layout->weight_index)));
    while (size.chunk > least.chunk && !fits(planner, size, allowed))
        size.chunk -= (uint32_t)divide_up(size.chunk, 16);
    return MAX(size.chunk, least.chunk);
}

/* Drafts may take a third of the spare memory, since scratch is taken only when a draft is that large. Their
 * state is always held, so it may take only a sixteenth. */
static uint32_t choose_draft_size(const struct planner *planner, const sl_plan *plan)
{
    struct run_size least = least_size(planner, plan->tokens), size = least;
    if (!planner_drafts(planner) || planner->spec.pinned_size)
        return least.draft_size;
    uint64_t spare = plan->budget - plan->smallest_budget;
    size.draft_size = planner->spec.chain ? planner->spec.depth_limit : DRAFT_SIZE_LIMIT;
    while (size.draft_size > least.draft_size &&
           (!fits(planner, size, fixed_bytes(planner, least) + spare / 3) ||
            state_bytes(planner, size) - state_bytes(planner, least) > spare / 16))
        size.draft_size -= (uint32_t)divide_up(size.draft_size, 8);
    return MAX(size.draft_size, least.draft_size);
}

static void describe_model(const struct planner *planner, sl_plan *plan)
{
    const struct model_layout *layout = planner->layout;
    const struct weight_index *weight_index = &layout->weight_index;
    plan->family = layout->config.family;
    plan->layers = layout->config.layer_count;
    plan->experts = layout->config.moe.experts;
    plan->active_experts = layout->config.moe.active_experts;
    plan->context_window = planner->context_window;
    if (planner_has_drafter(planner))
        plan->drafter_mode = planner->head ? head_summary(planner->head).mode : "draft";
    plan->embedding_bytes = layout->output_is_embedding ? 0 : tensor_bytes(layout->embedding);
    plan->embedding_bytes += layout->per_layer_embedding ? tensor_bytes(layout->per_layer_embedding) : 0;
    plan->dense_bytes = weight_index_totals(weight_index).slab_bytes;
    plan->expert_bytes = weight_index_totals(weight_index).expert_bytes;
}

/* The shares are those of decoding, where the time goes, with the smallest drafts that the settings allow. */
static void divide_budget(const struct planner *planner, sl_plan *plan)
{
    const struct weight_index *weight_index = &planner->layout->weight_index;
    struct run_size size = least_size(planner, plan->tokens);
    size.chunk = 1;
    uint64_t store = store_affordable(plan->budget - fixed_bytes(planner, size));
    store = MIN(store, weight_index_largest(weight_index));
    struct residency residency = weight_index_residency(weight_index, store);
    plan->runtime = runtime_bytes(planner) + (ledger_cost(store) - store);
    plan->text = text_bytes(planner);
    plan->scratch = scratch_bytes(planner, size) + residency.embedding_rows;
    plan->state = state_bytes(planner, size);
    plan->drafter = drafter_bytes(planner, size);
    plan->kept = residency.kept;
    plan->ring = residency.ring;
    plan->expert_cache = residency.cache;
    plan->streamed_bytes = residency.streamed;
    plan->unused = plan->budget - plan->runtime - plan->text - plan->scratch - plan->state - plan->kept -
                   plan->ring - plan->expert_cache - plan->drafter;
    if (!planner->gpu)
        return;
    struct host_residency pool = host_cache_residency(
        weight_index, residency, saturating_sub(planner->budget, host_bytes(planner, size)));
    plan->host_kept = MIN(pool.slabs, residency.streamed);
    plan->host_expert_cache = pool.experts;
    plan->host_embeddings = pool.tables;
}

uint64_t planner_smallest_budget(const struct planner *planner, uint32_t tokens)
{
    return budget_for(planner, least_size(planner, tokens),
                      weight_index_smallest(&planner->layout->weight_index));
}

static uint32_t tokens_or_usual(const struct planner *planner, uint32_t tokens)
{
    return tokens ? tokens : MIN(SHORT_CONVERSATION, planner->context_window);
}

/* The host's part of a budget that it shares with the GPU. */
static uint64_t shared_host_bytes(const struct planner *planner)
{
    return host_bytes(planner, least_size(planner, planner->context_window)) + HOST_MARGIN;
}

static bool check_fit(const struct planner *planner, const sl_plan *plan, sl_error *error)
{
    const struct model_layout *layout = planner->layout;
    struct run_size size = least_size(planner, plan->tokens);
    if (!kv_budget_allows(planner, size))
        return FAIL(error, SL_ERROR_BUDGET,
                    "a --kv-budget of %s is too small for this model; the smallest that works is %s",
                    size_text(layout->kv.budget).text, size_text(smallest_kv_budget(planner, size)).text);
    if (planner_shares_memory(planner) &&
        planner_host_budget(planner) < shared_host_bytes(planner) + plan->smallest_budget)
        return FAIL(error, SL_ERROR_BUDGET,
                    "a budget of %s is too small for this model with %u tokens, since the %s shares it; use "
                    "--device cpu, or raise the budget: the smallest that works is %s",
                    size_text(planner_host_budget(planner)).text, plan->tokens, planner->gpu->name,
                    size_text(shared_host_bytes(planner) + plan->smallest_budget).text);
    if (plan->host_budget < plan->smallest_host_budget)
        return FAIL(
            error, SL_ERROR_BUDGET,
            "a budget of %s is too small to feed a GPU; use --device cpu, or raise the budget: the smallest "
            "that works is %s",
            size_text(plan->host_budget).text, size_text(plan->smallest_host_budget).text);
    if (plan->budget >= plan->smallest_budget)
        return true;
    const char *which = planner->gpu ? "GPU budget" : "budget";
    uint64_t drafter = drafter_bytes(planner, size) + head_state_bytes(planner, size);
    if (plan->smallest_budget - plan->budget <= drafter)
        return FAIL(error, SL_ERROR_BUDGET,
                    "a %s of %s has no room for the drafter, which must stay in memory and needs %s; "
                    "choose a smaller one or none, or raise the budget: the smallest that works is %s",
                    which, size_text(plan->budget).text, size_text(drafter).text,
                    size_text(plan->smallest_budget).text);
    bool kv_is_the_cause = plan->smallest_budget - plan->budget <=
                           kv_cache_most_saved(&layout->kv, plan->tokens, widest_pass(size));
    const char *remedy =
        planner->gpu ? "use --device cpu, or raise --gpu-budget if the GPU has more free: " : "";
    if (kv_is_the_cause)
        remedy = "keep fewer bytes of keys and values with --kv-budget or --kv-bits, or raise the budget: ";
    return FAIL(error, SL_ERROR_BUDGET,
                "a %s of %s is too small for this model with %u tokens; %sthe smallest that works is %s",
                which, size_text(plan->budget).text, plan->tokens, remedy,
                size_text(plan->smallest_budget).text);
}

static bool make_plan(const struct planner *planner, uint32_t tokens, sl_plan *plan, sl_error *error)
{
    if (tokens > planner->context_window)
        return FAIL(error, SL_ERROR_CONTEXT, "%u tokens exceed the context window of %u; ask for fewer",
                    tokens, planner->context_window);
    tokens = tokens_or_usual(planner, tokens);
    struct run_size resident = least_size(planner, tokens);
    resident.chunk = MIN(RESIDENT_CHUNK, tokens);
    *plan = (sl_plan){
        .tokens = tokens,
        .budget = planner->gpu ? planner->gpu_budget : planner->budget,
        .smallest_budget = planner_smallest_budget(planner, tokens),
        .resident_budget =
            budget_for(planner, resident, weight_index_largest(&planner->layout->weight_index)),
        .device = planner->gpu ? "cuda" : "cpu",
        .link = planner->gpu ? planner->gpu->link_rate : 0,
        .host_budget = planner->gpu ? planner->budget : 0,
        .smallest_host_budget = planner->gpu ? host_bytes(planner, least_size(planner, tokens)) : 0,
    };
    if (!check_fit(planner, plan, error))
        return false;
    plan->draft_size = choose_draft_size(planner, plan);
    plan->prefill_chunk = choose_chunk(planner, plan);
    describe_model(planner, plan);
    divide_budget(planner, plan);
    return true;
}

bool planner_plan(const struct planner *planner, uint32_t tokens, sl_plan *plan, sl_error *error)
{
    if (make_plan(planner, tokens, plan, error))
        return true;
    struct planner plain = planner_without_drafter(planner);
    return planner->head_optional && make_plan(&plain, tokens, plan, error);
}

uint32_t planner_most_tokens(const struct planner *planner)
{
    uint32_t fitting = 0, most = planner->context_window;
    while (fitting < most) {
        uint32_t tokens = most - (most - fitting) / 2;
        if (planner_plan(planner, tokens, &(sl_plan){0}, &(sl_error){0}))
            fitting = tokens;
        else
            most = tokens - 1;
    }
    return fitting;
}

/* Leaves the rest of the system some room, unless that is the difference between running and not. */
static uint64_t default_budget(const struct planner *planner)
{
    uint64_t available = os_available_memory();
    uint64_t polite = available - MIN(available / 8, 2 * GIB);
    uint64_t least = planner_smallest_budget(planner, tokens_or_usual(planner, 0));
    return round_down(MIN(available, MAX(polite, least)), MIB);
}

bool planner_init(struct planner *planner, const sl_engine_options *options, sl_error *error)
{
    uint32_t trained = planner->layout->config.max_positions;
    planner->threads = options->threads;
    if (options->context_window > trained)
        return FAIL(error, SL_ERROR_CONTEXT,
                    "a context window of %u tokens is beyond what the model was made for; use at most %u",
                    options->context_window, trained);
    if (options->cpu_share < SL_OFF || options->cpu_share > 100)
        return FAIL(error, SL_ERROR_ARGUMENT, "the CPU's share must be a percentage, not %d",
                    options->cpu_share);
    planner->cpu_share = options->cpu_share ? MAX(options->cpu_share, 0) / 100.0 : -1;
    uint32_t kv_bits = options->kv_bits;
    if (!layout_choose_kv(planner->layout, kv_bits, options->kv_budget, error) ||
        (planner->draft_model &&
         !layout_choose_kv(planner->draft_model->layout, kv_bits, options->kv_budget, error)) ||
        (planner->head && !head_choose_kv(planner->head, error)))
        return false;
    if (!planner_drafts(planner))
        planner->spec.accept_top_k = 1;
    planner->machine = machine_best_known(planner->threads, options->kernels, planner->gpu);
    machine_limit(&planner->machine, options->read_limit, options->link_limit);
    planner->context_window = options->context_window ? options->context_window : trained;
    layout_choose_window(planner->layout, planner->context_window);
    if (planner->draft_model)
        layout_choose_window(planner->draft_model->layout, planner->context_window);
    planner->chunk_limit = options->prefill_chunk;
    planner->budget = options->budget ? options->budget : default_budget(planner);
    if (planner_shares_memory(planner)) {
        planner->gpu_budget =
            MIN(planner->gpu_budget, saturating_sub(planner->budget, shared_host_bytes(planner)));
        planner->budget -= planner->gpu_budget;
    }
    return true;
}

void planner_free(struct planner *planner)
{
    gpu_close(planner->gpu);
    draft_model_design_free(planner->draft_model);
    head_design_free(planner->head);
    layout_free(planner->layout);
}
