/* The life of a request: admission, its sequence and prefix snapshots, and its result. */
#include "engine/request.h"

#include "base/os/os.h"
#include "kv/aux_hidden.h"

#include <stdlib.h>

enum {
    /* A request is admitted if its prompt fits with this many reply tokens. It then grows while it can. */
    RESERVED_REPLY = 256,
    /* The next prompt may not repeat how a template opened the assistant's turn, so a snapshot is taken
     * this many tokens before the prompt's end. */
    UNSTABLE_ENDING = 16,
    /* Stopping for a snapshot costs a pass, which fewer tokens than this would not repay. */
    MIN_SNAPSHOT_GAP = PAGE_TOKENS,
    SNAPSHOT_INTERVAL = 1024,
};

static bool plan_for(const struct planner *planner, size_t count, size_t reply, sl_plan *plan,
                     sl_error *error)
{
    return planner_plan(planner, (uint32_t)MIN(count + MIN(reply, RESERVED_REPLY), planner->context_window),
                        plan, error);
}

static size_t reply_left(const struct generation *g)
{
    return g->params->max_tokens ? g->params->max_tokens - g->tokens.count : SIZE_MAX;
}

bool request_plan(struct engine_request *req)
{
    sl_plan plan;
    if (!plan_for(&req->engine->planner, req->text.count, reply_left(req->generation), &plan, req->error))
        return false;
    if (req->generation->no_drafts)
        plan.drafter = plan.draft_size = 0;
    req->plan = plan;
    return true;
}

uint32_t engine_prompt_limit(const struct engine *engine)
{
    uint32_t most = planner_most_tokens(&engine->planner);
    return (uint32_t)saturating_sub(most, most == engine->planner.context_window ? 1 : RESERVED_REPLY);
}

bool engine_check(const struct engine *engine, const struct generation *generation, sl_error *error)
{
    const struct planner *planner = &engine->planner;
    const sl_request *params = generation->params;
    size_t count = generation->prompt.count;
    if (!count)
        return FAIL(error, SL_ERROR_ARGUMENT, "the prompt is empty; give some text");
    if (count >= planner->context_window)
        return FAIL(
            error, SL_ERROR_CONTEXT,
            "the prompt has %zu tokens, which leaves no room for a reply in the context window of %u; "
            "shorten the prompt%s",
            count, planner->context_window,
            count < planner->layout->config.max_positions ? " or widen the window" : "");
    for (size_t i = 0; i < count; i++)
        if (!forward_check_token(planner->layout, generation->prompt.items[i], error))
            return false;
    for (size_t i = 0; i < params->stop_count; i++)
        if (!params->stop[i] || !*params->stop[i])
            return FAIL(error, SL_ERROR_ARGUMENT, "a stop string is empty; leave it out");
    struct sampling sampling = engine->defaults;
    return sampling_override(&sampling, params, error) &&
           plan_for(planner, count, reply_left(generation), &(sl_plan){0}, error);
}

static void request_free(struct engine_request *req)
{
    free(req->text.items);
    free(req->token_counts.items);
    free(req->characters.text.items);
    free(req);
}

static bool take_prompt(struct engine_request *req)
{
    const struct tokens *prompt = &req->generation->prompt;
    bool ok = ARRAY_RESERVE(&req->text, prompt->count, req->error);
    for (size_t i = 0; ok && i < prompt->count; i++) {
        req->text.items[req->text.count++] = prompt->items[i];
        ok = penalties_note(&req->sampling, &req->token_counts, prompt->items[i], false, req->error);
    }
    return ok;
}

struct engine_request *request_create(struct engine *engine, struct generation *generation)
{
    sl_error *error = &generation->error;
    struct engine_request *req =
        engine_check(engine, generation, error) ? allocate(1, sizeof *req, error) : NULL;
    if (!req)
        return NULL;
    const sl_request *params = generation->params;
    *req = (struct engine_request){.engine = engine,
                                   .generation = generation,
                                   .error = error,
                                   .sampling = engine->defaults,
                                   .arrived_at = os_seconds()};
    generation->parser.stops = params->stop;
    generation->parser.stop_count = params->stop_count;
    if (sampling_override(&req->sampling, params, error) && take_prompt(req) && request_plan(req) &&
        engine_start(engine, &req->plan, error))
        return req;
    request_free(req);
    return NULL;
}

/* Takes what it can from the prefix cache, but never the last token, whose logits are needed. */
static struct sequence *resume(struct engine_request *req, uint32_t draft_rows)
{
    struct generation *g = req->generation;
    struct prefix_match match = {0};
    struct sequence *sequence = prefix_cache_resume(req->engine->prefix_cache, req->text.items,
                                                    req->text.count - 1, draft_rows, &match, req->error);
    if (!sequence)
        return NULL;
    req->branch_point = match.length;
    req->snapshot_length = sequence->length;
    if (!g->result.prefill_work.memory_bytes) { /* not after a preemption */
        g->result.cached_tokens = sequence->length;
        g->fork = match.forks ? match.length : 0;
    }
    return sequence;
}

bool request_start(struct engine_request *req)
{
    struct engine *engine = req->engine;
    uint64_t heap = planner_request_bytes(req->text.count);
    uint32_t draft_rows = planner_draft_rows(req->plan.draft_size);
    if (!req->plan.drafter)
        engine_rest_drafter(engine);
    if (!ledger_charge(&engine->ledger, heap, req->error))
        return false;
    req->charged = heap;
    req->sequence = engine->prefix_cache ? resume(req, draft_rows)
                                         : sequence_create(&engine->model->kv, draft_rows, req->error);
    if (!req->sequence) {
        request_suspend(req);
        return false;
    }
    if (!req->plan.drafter)
        aux_hidden_stop(req->sequence);
    return true;
}

void request_suspend(struct engine_request *req)
{
    struct prefix_cache *prefix_cache = req->engine->prefix_cache;
    request_stop_decoding(req);
    if (prefix_cache && req->sequence)
        prefix_cache_keep(prefix_cache, req->sequence, req->text.items, true);
    sequence_free(req->sequence);
    if (prefix_cache)
        prefix_cache_settle(prefix_cache);
    ledger_credit(&req->engine->ledger, req->charged);
    req->sequence = NULL;
    req->charged = 0;
}

size_t request_prefill_limit(const struct engine_request *req)
{
    size_t length = req->sequence->length, end = req->text.count;
    if (!req->engine->prefix_cache || !prefix_cache_needs_snapshots(&req->engine->planner.layout->kv))
        return end - length;
    const size_t stops[] = {req->branch_point,
                            saturating_sub(req->generation->prompt.count, UNSTABLE_ENDING)};
    for (size_t i = 0; i < COUNT_OF(stops); i++)
        if (stops[i] > length && stops[i] >= req->snapshot_length + MIN_SNAPSHOT_GAP)
            end = MIN(end, stops[i]);
    return end - length;
}

bool request_commit(struct engine_request *req, int32_t last_row)
{
    struct prefix_cache *prefix_cache = req->engine->prefix_cache;
    size_t before = req->sequence->length;
    bool stopped_short =
        !req->verifies && req->rows < request_pending(req) && req->rows == request_prefill_limit(req);
    if (!forward_commit(req->engine->model, req->sequence, last_row, req->error))
        return false;
    size_t length = req->sequence->length;
    bool snapshot = prefix_cache_needs_snapshots(&req->engine->planner.layout->kv) &&
                    (stopped_short || length >= req->snapshot_length + SNAPSHOT_INTERVAL);
    if (snapshot)
        req->snapshot_length = length;
    if (prefix_cache && (snapshot || before / PAGE_TOKENS != length / PAGE_TOKENS))
        prefix_cache_keep(prefix_cache, req->sequence, req->text.items, snapshot);
    return true;
}

bool request_report(struct engine_request *req, uint32_t layers_done)
{
    const struct generation *g = req->generation;
    sl_progress progress = {.stage = SL_STAGE_PREFILL, .total = g->prompt.count};
    if (g->tokens.count)
        progress =
            (sl_progress){.stage = SL_STAGE_DECODE, .done = g->tokens.count, .total = g->params->max_tokens};
    else if (req->sequence)
        progress.done = req->sequence->length +
                        (uint64_t)req->rows * layers_done / req->engine->model->config->layer_count;
    return !g->on_progress || g->on_progress(g->context, &progress) || FAIL_CANCELLED(req->error);
}

bool request_end(struct engine_request *req, sl_finish finish)
{
    req->ended = true;
    req->generation->result.finish = finish;
    return true;
}

void request_fail(struct engine_request *req)
{
    request_end(req, SL_FINISH_CANCELLED);
    req->generation->failed = req->error->status != SL_ERROR_CANCELLED;
}

static void complete_result(const struct engine_request *req)
{
    const struct engine *engine = req->engine;
    struct generation *g = req->generation;
    sl_result *result = &g->result;
    double now = os_seconds(), first = g->tokens.count ? req->first_token_at : now;
    result->prefill_seconds = first - req->arrived_at;
    result->decode_seconds = now - first;
    result->prompt_tokens = g->prompt.items;
    result->prompt_count = g->prompt.count;
    result->tokens = g->tokens.items;
    result->count = g->tokens.count;
    result->budget = engine->planner.budget;
    result->gpu_budget = engine->planner.gpu ? engine->planner.gpu_budget : 0;
    result->peak_rss = os_peak_rss();
    result->threads = engine->planner.threads;
    result->kernels = engine->device->name;
    result->io = engine->disk->name;
    result->accept_top_k = engine->planner.spec.accept_top_k;
}

void request_retire(struct engine_request *req)
{
    struct generation *g = req->generation;
    if (!request_flush(req))
        request_fail(req);
    complete_result(req);
    request_suspend(req);
    engine_save_spec_stats(req->engine, g->result.decode_seconds);
    request_free(req);
    if (g->on_done)
        g->on_done(g->context);
}
