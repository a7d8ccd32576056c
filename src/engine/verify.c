/* Speculative decoding: rounds of drafting and verifying. Plain decoding is a round with an empty draft.
 *
 * One acceptance rule covers chains and trees, greedy and sampled: the target picks its token as it always
 * would, and goes on from the drafted token that equals it. So a draft decides only how many tokens a pass
 * yields. */
#include "base/os/os.h"
#include "engine/request.h"
#include "plan/prediction.h"

#include <stdlib.h>

static uint32_t rank_for_drafter(void *context, const struct draft *draft, node_id id, const float *logits,
                                 uint32_t vocab_size, struct scored_token *best, uint32_t wanted)
{
    struct engine_request *req = context;
    draft_path(draft, id, req->text.items + req->text.count);
    return request_rank(req, draft->nodes[id].depth, (struct shortlist){logits, NULL, vocab_size}, best,
                        wanted);
}

static node_id verified_child(const struct draft *draft, node_id parent, sl_token token)
{
    node_id child = draft_child(draft, parent, token);
    return child != NO_NODE && draft->nodes[child].row >= 0 ? child : NO_NODE;
}

/* Normally there is one token to choose, the target's own. The lossy accept_top_k takes a lesser one that was
 * drafted, but never in place of a token that ends the reply. */
static sl_token choose_token(const struct engine_request *req, const struct draft *draft, node_id parent,
                             const struct scored_token *best, uint32_t count)
{
    for (uint32_t i = 0; i < count && !request_ends_reply(req, best[i].token); i++)
        if (verified_child(draft, parent, best[i].token) != NO_NODE)
            return best[i].token;
    return best->token;
}

bool request_verify_draft(struct engine_request *req)
{
    const struct draft *draft = &req->spec->draft;
    for (node_id id = ROOT; id != NO_NODE && !req->ended;) {
        const float *logits;
        struct scored_token best[ACCEPT_LIMIT];
        uint32_t count = req->engine->planner.spec.accept_top_k;
        if (!request_sample(req, (uint32_t)draft->nodes[id].row, &logits, best, &count))
            return false;
        sl_token token = choose_token(req, draft, id, best, count);
        if (!request_emit(req, token, logits))
            return false;
        req->last_accepted = id;
        id = verified_child(draft, id, token);
    }
    return true;
}

static bool report_drafting(void *context, uint32_t layers_done, sl_error *error)
{
    (void)layers_done;
    (void)error; /* it is the request's own */
    return request_report(context, 0);
}

static bool start_decoding(struct engine_request *req)
{
    struct engine *engine = req->engine;
    const struct planner *planner = &engine->planner;
    struct spec_controller *spec = allocate(1, sizeof *spec, req->error);
    if (!spec)
        return false;
    req->spec = spec;
    spec->settings = planner->spec;
    spec->clock = os_seconds;
    spec->spec_stats = &engine->spec_stats;
    req->on_draft_layer = (struct layer_callback){report_drafting, req};
    req->drafting = (struct draft_request){.model = req->engine->model,
                                           .target = req->sequence,
                                           .size_limit = req->plan.draft_size,
                                           .on_layer = &req->on_draft_layer,
                                           .rank = rank_for_drafter,
                                           .context = req};
    spec_begin(spec, &req->drafting, prediction_spec_prior(planner, &req->plan),
               req->sampling.temperature != 0);
    return true;
}

static bool acquire_drafter(struct engine_request *req)
{
    struct engine *engine = req->engine;
    struct drafter *drafter = engine->drafter;
    if (!req->plan.drafter || req->spec->model || (engine->drafter_in_use && !drafter->clone))
        return true;
    if (engine->drafter_in_use)
        drafter = drafter->clone(drafter, req->error);
    if (!drafter)
        return false;
    engine->drafter_in_use = true;
    drafter->begin(drafter, &req->drafting);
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
        req->engine->drafter_in_use = false;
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
    /* The draft points into the text, so reserve all that the round can add before it is made. */
    if (!ARRAY_RESERVE(&req->text, DRAFT_DEPTH_LIMIT + 1, req->error) ||
        (!req->spec && !start_decoding(req)) || !acquire_drafter(req))
        return false;
    req->spec->batch = batch;
    while (!spec_propose(req->spec, &req->text, g->tokens.count, remaining, req->error))
        if (req->error->status != SL_ERROR_BUDGET || !request_give_up_drafts(req))
            return false;
    req->rows = req->spec->size + 1;
    return true;
}

/* A head for another model of the same shape still gives the right text. Only its acceptance rate shows it.
 */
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
    /* A request that was cancelled during the pass has emitted nothing. */
    if (req->text.count == spec->draft.length)
        return true;
    watch_for_mismatch(req);
    if (spec_accept(spec, req->last_accepted, req->text.items[req->text.count - 1], req->error) &&
        request_commit(req, spec->draft.nodes[req->last_accepted].row))
        return true;
    /* If the commit runs out of memory, turn speculation off. The next pass prefills the accepted tokens. */
    return req->error->status == SL_ERROR_BUDGET && request_give_up_drafts(req);
}
