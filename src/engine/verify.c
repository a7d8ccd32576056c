/* Rounds of drafting and verifying. Plain decoding is a round whose draft is the root alone.
 *
 * There is one rule, for chains and trees, greedy and sampled: the target picks its token as it always would,
 * and goes on from the guess that equals it. So a draft decides only how many tokens a pass yields. */
#include "base/observer.h"
#include "base/os/os.h"
#include "engine/request.h"
#include "plan/forecast.h"

#include <stdlib.h>

static uint32_t rank_for_drafter(void *context, const struct draft *draft, node_id id, const float *logits,
                                 uint32_t vocab_size, struct scored_token *options, uint32_t wanted)
{
    struct engine_request *req = context;
    draft_path(draft, id, req->text.items + req->text.count);
    return request_rank(req, draft->nodes[id].depth, logits, vocab_size, options, wanted);
}

static node_id verified_child(const struct draft *draft, node_id parent, sl_token token)
{
    node_id child = draft_child(draft, parent, token);
    return child != NO_NODE && draft->nodes[child].row >= 0 ? child : NO_NODE;
}

/* The target's own pick. The lossy mode takes a lesser one that was guessed, but never to put off the end. */
static sl_token settle_for(const struct engine_request *req, const struct draft *draft, node_id parent,
                           const struct scored_token *options, uint32_t count)
{
    for (uint32_t i = 0; i < count && !request_ends_reply(req, options[i].token); i++)
        if (verified_child(draft, parent, options[i].token) != NO_NODE)
            return options[i].token;
    return options->token;
}

bool request_verify_draft(struct engine_request *req)
{
    const struct draft *draft = &req->spec->draft;
    for (node_id id = ROOT; id != NO_NODE && !req->ended;) {
        const float *logits;
        struct scored_token options[ACCEPT_LIMIT];
        uint32_t count = req->engine->planner.spec.accept_top_k;
        if (!request_pick(req, (uint32_t)draft->nodes[id].row, &logits, options, &count))
            return false;
        sl_token token = settle_for(req, draft, id, options, count);
        if (!request_emit(req, token, logits))
            return false;
        req->last = id;
        id = verified_child(draft, id, token);
    }
    return true;
}

static bool report_drafting(void *context, uint32_t layers_done, sl_error *error)
{
    (void)layers_done, (void)error; /* it is the job's */
    return request_report(context, 0);
}

static bool start_decoding(struct engine_request *req)
{
    struct engine *engine = req->engine;
    const struct planner *planner = &engine->planner;
    struct spec_controller *spec = req->spec = allocate(1, sizeof *spec, req->error);
    if (!spec)
        return false;
    spec->settings = planner->spec;
    spec->clock = os_seconds;
    spec->spec_stats = &engine->spec_stats;
    if (planner->spec.lookup && !(spec->lookup = ngram_open(req->error)))
        return false;
    req->on_layer = (struct layer_callback){report_drafting, req};
    req->request = (struct draft_request){.model = req->engine->model,
                                          .target = req->sequence,
                                          .size_limit = req->plan.draft_size,
                                          .on_layer = &req->on_layer,
                                          .rank = rank_for_drafter,
                                          .context = req};
    spec_begin(spec, &req->request, forecast_for(planner, &req->plan), req->sampling.temperature != 0);
    return true;
}

static bool borrow_drafter(struct engine_request *req)
{
    struct engine *engine = req->engine;
    struct drafter *drafter = engine->drafter;
    if (!req->plan.drafter || req->spec->model || (engine->drafter_lent && !drafter->clone))
        return true;
    if (engine->drafter_lent && !(drafter = drafter->clone(drafter, req->error)))
        return false;
    engine->drafter_lent = true;
    drafter->begin(drafter, &req->request);
    req->spec->model = drafter;
    return true;
}

void request_stop_decoding(struct engine_request *req)
{
    struct spec_controller *spec = req->spec;
    if (!spec)
        return;
    spec_end(spec);
    if (spec->model && spec->model != req->engine->drafter)
        spec->model->close(spec->model);
    else if (spec->model)
        req->engine->drafter_lent = false;
    if (spec->lookup)
        spec->lookup->close(spec->lookup);
    free(spec);
    req->spec = NULL;
}

bool request_give_up_drafts(struct engine_request *req)
{
    struct engine *engine = req->engine;
    bool held = engine_rest_drafter(engine) || req->plan.draft_size;
    if (req->spec)
        spec_give_up(req->spec);
    sequence_stop_drafting(req->sequence);
    req->plan.draft_size = 0;
    return held;
}

bool request_draft(struct engine_request *req, uint32_t batch)
{
    const struct generation *g = req->generation;
    size_t remaining = batch ? req->engine->planner.context_window - req->text.count : 1;
    if (g->params->max_tokens)
        remaining = MIN(remaining, g->params->max_tokens - g->tokens.count);
    /* With room for all that the round can add, the text stays where the draft points. */
    if (!ARRAY_RESERVE(&req->text, DRAFT_DEPTH_LIMIT + 1, req->error) ||
        (!req->spec && !start_decoding(req)) || !borrow_drafter(req))
        return false;
    req->spec->batch = batch;
    while (!spec_propose(req->spec, &req->text, g->tokens.count, remaining, req->error))
        if (req->error->status != SL_ERROR_BUDGET || !request_give_up_drafts(req))
            return false;
    req->rows = req->spec->size + 1;
    return true;
}

/* Nothing else shows that a head is for another model of the same shape: the text is right all the same. */
static void watch_for_mismatch(struct engine_request *req)
{
    struct engine *engine = req->engine;
    if (!engine->planner.head || engine->mismatch_told || !spec_hopeless(req->spec))
        return;
    engine->mismatch_told = true;
    observer_notice(engine->observer, "the drafter is almost never right, so the pair looks mismatched; "
                                      "check that it was trained for this model");
}

bool request_commit_accepted(struct engine_request *req)
{
    struct spec_controller *spec = req->spec;
    /* One that was cancelled in the pass has emitted nothing. */
    if (req->text.count == spec->draft.length)
        return true;
    watch_for_mismatch(req);
    /* Without drafts it reads again what it could not commit. */
    return (spec_accept(spec, req->last, req->text.items[req->text.count - 1], req->error) &&
            request_commit(req, spec->draft.nodes[req->last].row)) ||
           (req->error->status == SL_ERROR_BUDGET && request_give_up_drafts(req));
}
