#include "engine/request.h"

#include <math.h>

enum {
    SHORT_PROMPT = 64, /* rows that may ride in any pass */
    FIRST_ROWS = 256,  /* of prompts in a pass, until their time is known */
    LEAST_ROWS = 16,
};

/* After a pass that read prompts, replies have passes to themselves for this share of its time. */
static const double REPLIES_SHARE = 0.5;

bool engine_submit(struct engine *engine, struct generation *generation, sl_error *error)
{
    struct engine_request **link = &engine->scheduler.requests;
    while (*link)
        link = &(*link)->next;
    *link = request_create(engine, generation, error);
    return *link != NULL;
}

uint32_t engine_running(const struct engine *engine)
{
    uint32_t count = 0;
    for (const struct engine_request *req = engine->scheduler.requests; req; req = req->next)
        count += req->sequence != NULL;
    return count;
}

static bool runs(const struct engine_request *req)
{
    return req->sequence && !req->ended && !req->generation->paused;
}

static bool reads(const struct engine_request *req)
{
    return runs(req) && !request_decodes(req);
}

static void retire_ended(struct engine *engine)
{
    struct scheduler *scheduler = &engine->scheduler;
    for (struct engine_request **link = &scheduler->requests, *req; (req = *link);) {
        if (!req->ended) {
            link = &req->next;
            continue;
        }
        *link = req->next;
        if (req->sequence || !scheduler->requests) {
            scheduler->crowded = false;
            scheduler->squeezed_rows = 0;
        }
        if (!scheduler->requests)
            model_drop_scratch(engine->model);
        request_retire(req);
    }
}

/* Starting */

/* If another job is about to compute the start of this one's text, the prefix cache will soon have it. */
static bool follows_another(const struct engine_request *req)
{
    for (struct engine_request *other = req->engine->scheduler.requests; req->engine->prefix_cache && other;
         other = other->next) {
        if (!reads(other))
            continue;
        size_t common =
            common_tokens(req->text.items, other->text.items, MIN(req->text.count, other->text.count) - 1);
        if (round_down(common, PAGE_TOKENS) <= other->sequence->length)
            continue;
        if (other->branch_point <= other->sequence->length && common + 1 < other->text.count)
            other->branch_point = common;
        return true;
    }
    return false;
}

static bool has_room(const struct engine_request *req)
{
    const struct scheduler *scheduler = &req->engine->scheduler;
    uint64_t held = 0;
    for (const struct engine_request *other = scheduler->requests; other; other = other->next)
        held += other->sequence ? other->plan.state : 0;
    return !scheduler->crowded && engine_running(req->engine) < scheduler->max_batch &&
           held <= req->plan.budget - req->plan.smallest_budget;
}

static bool room_may_return(const struct engine_request *req)
{
    const struct scheduler *scheduler = &req->engine->scheduler;
    for (const struct engine_request *other = scheduler->requests; other && scheduler->held_for_requests;
         other = other->next)
        if (other != req && !other->stalled)
            return true;
    return scheduler->held_for_while;
}

/* It reads its reply again as it did its prompt. A text that has outgrown every plan may still fit. */
static void put_back(struct engine_request *req)
{
    request_suspend(req);
    if (!request_plan(req))
        req->plan.drafter = req->plan.draft_size = 0;
}

/* For a job that has the engine to itself. A reply that has begun fails, but keeps what it has written. */
static void run_out_of_room(struct engine_request *req)
{
    struct generation *g = req->generation;
    if (room_may_return(req)) {
        put_back(req);
        req->stalled = true;
    } else if (g->tokens.count) {
        error_set(req->error, SL_ERROR_BUDGET,
                  "the reply was cut short after %zu tokens, since the budget is full; raise the budget, or "
                  "use --kv-budget or --kv-bits",
                  g->tokens.count);
        request_end(req, SL_FINISH_BUDGET_FULL);
        g->failed = true;
    } else {
        request_fail(req);
    }
}

/* In order of arrival, so that a large request is not put off for ever by small ones. */
static void start_waiting(struct engine *engine)
{
    for (struct engine_request *req = engine->scheduler.requests; req; req = req->next) {
        req->stalled = req->stalled && room_may_return(req);
        if (req->sequence || req->stalled || req->generation->paused || follows_another(req))
            continue;
        bool alone = !engine_running(engine);
        if (!alone && !has_room(req))
            return;
        if (alone)
            model_drop_scratch(engine->model);
        if (request_start(req))
            continue;
        if (req->error->status != SL_ERROR_BUDGET)
            request_fail(req);
        else if (alone)
            run_out_of_room(req);
        else
            engine->scheduler.crowded = true;
    }
}

/* Dealing out rows */

struct deal {
    uint32_t replies, prompt_rows;
};

static uint32_t prompt_room(const struct engine *engine)
{
    const struct scheduler *scheduler = &engine->scheduler;
    uint32_t room = engine->planner.chunk_limit ? 1 : FIRST_ROWS;
    for (const struct engine_request *req = scheduler->requests; req; req = req->next)
        room = MAX(room, reads(req) ? req->plan.prefill_chunk : 0);
    if (scheduler->pass_seconds > 0) {
        double seconds = fmax(scheduler->pass_seconds, scheduler->sweep_seconds);
        double rows = scheduler->row_seconds > 0 ? seconds / scheduler->row_seconds : FIRST_ROWS;
        room = (uint32_t)fmin(room, fmax(rows, SHORT_PROMPT));
    }
    return scheduler->squeezed_rows ? MIN(room, scheduler->squeezed_rows) : room;
}

/* Equal chunks: a short last one would read the weights again for little. */
static uint32_t chunk_of(const struct engine_request *req, uint32_t room)
{
    size_t stride = request_stride(req);
    return room ? (uint32_t)divide_up(stride, divide_up(stride, MIN(room, req->plan.prefill_chunk))) : 0;
}

/* Prompts that the pass can finish go first, in up to half of it. The rest go to the oldest. */
static struct deal deal_rows(struct engine *engine)
{
    struct scheduler *scheduler = &engine->scheduler;
    struct deal deal = {0};
    for (struct engine_request *req = scheduler->requests; req; req = req->next) {
        req->rows = runs(req) && request_decodes(req);
        deal.replies += req->rows;
    }
    bool replies_turn = deal.replies && scheduler->owed_seconds > 0;
    uint32_t room = prompt_room(engine), short_room = replies_turn ? MIN(SHORT_PROMPT, room) : room / 2;
    for (struct engine_request *req = scheduler->requests; req; req = req->next)
        if (reads(req) && deal.prompt_rows + request_behind(req) <= short_room)
            deal.prompt_rows += req->rows = chunk_of(req, room);
    for (struct engine_request *req = scheduler->requests; req && !replies_turn; req = req->next)
        if (reads(req) && !req->rows) {
            deal.prompt_rows += req->rows = chunk_of(req, room - deal.prompt_rows);
            if (req->rows < request_stride(req))
                break;
        }
    return deal;
}

/* Where the disk holds a pass back, fewer rows would not make it shorter. */
static void note_time(struct scheduler *scheduler, struct deal deal, double seconds, double waited)
{
    bool long_prompts = deal.prompt_rows > SHORT_PROMPT;
    scheduler->passes++;
    scheduler->prompt_rows += deal.prompt_rows;
    scheduler->owed_seconds =
        deal.replies ? fmax(scheduler->owed_seconds + (long_prompts ? REPLIES_SHARE : -1) * seconds, 0) : 0;
    if (deal.prompt_rows < SHORT_PROMPT / 2)
        return;
    scheduler->row_seconds = (seconds - waited) / deal.prompt_rows;
    scheduler->sweep_seconds = waited > seconds / 4 ? seconds : fmin(scheduler->sweep_seconds, seconds);
}

/* Running out of memory */

/* Speed goes first, and then the youngest job's turn, so that a reply is cut short only if it cannot fit
 * alone. */
static void make_room(struct engine *engine, struct deal deal, const sl_error *error)
{
    struct scheduler *scheduler = &engine->scheduler;
    if (deal.prompt_rows > LEAST_ROWS) {
        scheduler->squeezed_rows = MAX(deal.prompt_rows / 2, LEAST_ROWS);
        return;
    }
    struct engine_request *youngest = NULL;
    bool freed = false;
    for (struct engine_request *req = scheduler->requests; req; req = req->next)
        if (req->sequence) {
            freed |= request_give_up_drafts(req);
            youngest = req;
        }
    if (freed || !youngest)
        return;
    *youngest->error = *error;
    if (engine_running(engine) == 1) {
        run_out_of_room(youngest);
        return;
    }
    scheduler->crowded = true;
    put_back(youngest);
}

static void fail_pass(struct engine *engine, const sl_error *error)
{
    for (struct engine_request *req = engine->scheduler.requests; req; req = req->next)
        if (req->rows && !req->ended) {
            *req->error = *error;
            request_fail(req);
        }
}

/* A prompt's scratch is large, and weights can use the room. */
static void drop_prompt_scratch(struct engine *engine)
{
    for (const struct engine_request *req = engine->scheduler.requests; req; req = req->next)
        if (reads(req))
            return;
    model_drop_scratch(engine->model);
}

bool engine_step(struct engine *engine)
{
    pressure_relieve(engine);
    for (struct engine_request *req = engine->scheduler.requests; req; req = req->next)
        if (!request_report(req, 0))
            request_fail(req);
    retire_ended(engine);
    start_waiting(engine);

    struct deal deal = deal_rows(engine);
    if (!deal.replies && !deal.prompt_rows) {
        retire_ended(engine);
        return false;
    }
    /* An earlier pass may have left more scratch than this one needs, so a failure then proves nothing. */
    bool inherits_scratch = engine->model->device_scratch.size > 0;
    struct meters before = engine_meters(engine);
    sl_error error;
    if (engine_run_pass(engine, &error)) {
        struct meters after = engine_meters(engine);
        note_time(&engine->scheduler, deal, after.seconds - before.seconds, after.waited - before.waited);
    } else if (error.status == SL_ERROR_BUDGET) {
        model_drop_scratch(engine->model);
        if (!inherits_scratch)
            make_room(engine, deal, &error);
    } else {
        fail_pass(engine, &error);
    }
    if (deal.prompt_rows)
        drop_prompt_scratch(engine);
    retire_ended(engine);
    return true;
}
