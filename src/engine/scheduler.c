/* Continuous batching: which requests run, how many rows each gets in the next pass, and what gives way when
 * memory runs out. Decoding requests always get a row. Prompts are prefilled in chunks beside them. */
#include "engine/request.h"

#include <math.h>

enum {
    SHORT_PROMPT = 64, /* prefill rows that may join any pass */
    FIRST_ROWS = 256,  /* the most prefill rows in a pass, until a row's time is known */
    LEAST_ROWS = 16,
};

/* After a long prefill pass, decoding gets passes to itself for this fraction of that time. */
static const double DECODE_FRACTION = 0.5;

bool engine_submit(struct engine *engine, struct generation *generation)
{
    struct engine_request **link = &engine->scheduler.requests;
    while (*link)
        link = &(*link)->next;
    *link = request_create(engine, generation);
    return *link != NULL;
}

uint32_t engine_running(const struct engine *engine)
{
    uint32_t count = 0;
    for (const struct engine_request *req = engine->scheduler.requests; req; req = req->next)
        if (req->sequence)
            count++;
    return count;
}

static bool is_running(const struct engine_request *req)
{
    return req->sequence && !req->ended && !req->generation->paused;
}

static bool is_prefilling(const struct engine_request *req)
{
    return is_running(req) && !request_is_decoding(req);
}

static void retire_ended(struct engine *engine)
{
    struct scheduler *scheduler = &engine->scheduler;
    struct engine_request **link = &scheduler->requests;
    while (*link) {
        struct engine_request *req = *link;
        if (!req->ended) {
            link = &req->next;
            continue;
        }
        *link = req->next;
        if (req->sequence || !scheduler->requests) {
            scheduler->crowded = false;
            scheduler->prefill_row_limit = 0;
        }
        if (!scheduler->requests)
            model_drop_scratch(engine->model);
        request_retire(req);
    }
}

/* Admission */

/* A request waits if another is about to prefill the start of its text, which the prefix cache will then
 * have. The other is told where the two diverge, so that it takes a snapshot there. */
static bool shares_prefix_with_prefill(const struct engine_request *req)
{
    if (!req->engine->prefix_cache)
        return false;
    for (struct engine_request *other = req->engine->scheduler.requests; other; other = other->next) {
        if (!is_prefilling(other))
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
        if (other->sequence)
            held += other->plan.state;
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
    return scheduler->held_briefly;
}

/* The request will prefill its text again. A text that has outgrown every plan may still fit without drafts.
 */
static void preempt(struct engine_request *req)
{
    request_suspend(req);
    if (!request_plan(req))
        req->plan.drafter = req->plan.draft_size = 0;
}

/* Handles a request that does not fit even alone. A reply that has begun fails, but keeps its text. */
static void run_out_of_room(struct engine_request *req)
{
    struct generation *g = req->generation;
    if (room_may_return(req)) {
        preempt(req);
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

/* Requests start in order of arrival, so that small ones cannot starve a large one. */
static void start_waiting(struct engine *engine)
{
    for (struct engine_request *req = engine->scheduler.requests; req; req = req->next) {
        req->stalled = req->stalled && room_may_return(req);
        if (req->sequence || req->stalled || req->generation->paused || shares_prefix_with_prefill(req))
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

/* Rows for the next pass */

static uint32_t prefill_room(const struct engine *engine)
{
    const struct scheduler *scheduler = &engine->scheduler;
    uint32_t room = engine->planner.chunk_limit ? 1 : FIRST_ROWS;
    for (const struct engine_request *req = scheduler->requests; req; req = req->next)
        if (is_prefilling(req))
            room = MAX(room, req->plan.prefill_chunk);
    if (scheduler->pass_seconds > 0) {
        double seconds = fmax(scheduler->pass_seconds, scheduler->disk_bound_seconds);
        double rows = scheduler->row_seconds > 0 ? seconds / scheduler->row_seconds : FIRST_ROWS;
        room = (uint32_t)fmin(room, fmax(rows, SHORT_PROMPT));
    }
    return scheduler->prefill_row_limit ? MIN(room, scheduler->prefill_row_limit) : room;
}

/* Chunks are equal, since a short last one would stream all the weights for a few tokens. */
static uint32_t chunk_size(const struct engine_request *req, uint32_t room)
{
    if (!room)
        return 0;
    size_t tokens = request_prefill_limit(req);
    size_t chunks = divide_up(tokens, MIN(room, req->plan.prefill_chunk));
    return (uint32_t)divide_up(tokens, chunks);
}

/* Gives each decoding request its one row, and returns how many there are. Drafting adds more rows later. */
static uint32_t schedule_decodes(struct engine *engine)
{
    uint32_t count = 0;
    for (struct engine_request *req = engine->scheduler.requests; req; req = req->next) {
        req->verifies = is_running(req) && request_is_decoding(req);
        req->rows = req->verifies ? 1 : 0;
        count += req->rows;
    }
    return count;
}

/* Prompts that the pass can finish go first, in up to half of its rows. The rest go to the oldest prompts,
 * unless time is owed to decoding. Returns the number of rows. */
static uint32_t schedule_prefills(struct engine *engine, bool favour_decoding)
{
    uint32_t room = prefill_room(engine), used = 0;
    uint32_t short_room = favour_decoding ? MIN(SHORT_PROMPT, room) : room / 2;
    for (struct engine_request *req = engine->scheduler.requests; req; req = req->next)
        if (is_prefilling(req) && used + request_pending(req) <= short_room) {
            req->rows = chunk_size(req, room);
            used += req->rows;
        }
    if (favour_decoding)
        return used;
    for (struct engine_request *req = engine->scheduler.requests; req; req = req->next)
        if (is_prefilling(req) && !req->rows) {
            req->rows = chunk_size(req, room - used);
            used += req->rows;
            if (req->rows < request_prefill_limit(req))
                break;
        }
    return used;
}

static void learn_timing(struct scheduler *scheduler, const struct pass_record *pass)
{
    if (!pass->replies)
        scheduler->owed_seconds = 0;
    else if (pass->prompt_tokens > SHORT_PROMPT)
        scheduler->owed_seconds += DECODE_FRACTION * pass->seconds;
    else
        scheduler->owed_seconds = fmax(scheduler->owed_seconds - pass->seconds, 0);
    if (pass->prompt_tokens < SHORT_PROMPT / 2)
        return;
    scheduler->row_seconds = (pass->seconds - pass->wait_seconds) / (double)pass->prompt_tokens;
    /* Fewer rows would not shorten a pass that the disk holds back. */
    if (pass->wait_seconds > pass->seconds / 4 || pass->seconds < scheduler->disk_bound_seconds)
        scheduler->disk_bound_seconds = pass->seconds;
}

/* Running out of memory */

/* Gives up prefill rows first, then drafts, and then preempts the youngest request. So a reply is cut short
 * only if it cannot fit alone. */
static void make_room(struct engine *engine, uint32_t prefill_rows, const sl_error *error)
{
    struct scheduler *scheduler = &engine->scheduler;
    if (prefill_rows > LEAST_ROWS) {
        scheduler->prefill_row_limit = MAX(prefill_rows / 2, LEAST_ROWS);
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
    preempt(youngest);
}

static void fail_pass(struct engine *engine, const sl_error *error)
{
    for (struct engine_request *req = engine->scheduler.requests; req; req = req->next)
        if (req->rows && !req->ended) {
            *req->error = *error;
            request_fail(req);
        }
}

/* Prefill needs much scratch, and the weights can use that room once no prompt is left. */
static void drop_prefill_scratch(struct engine *engine)
{
    for (const struct engine_request *req = engine->scheduler.requests; req; req = req->next)
        if (is_prefilling(req))
            return;
    model_drop_scratch(engine->model);
}

bool engine_step(struct engine *engine)
{
    engine->pass = (struct pass_record){0};
    engine_relieve_pressure(engine);
    for (struct engine_request *req = engine->scheduler.requests; req; req = req->next)
        if (!request_report(req, 0))
            request_fail(req);
    retire_ended(engine);
    start_waiting(engine);

    uint32_t decodes = schedule_decodes(engine);
    uint32_t prefill_rows = schedule_prefills(engine, decodes && engine->scheduler.owed_seconds > 0);
    if (!decodes && !prefill_rows) {
        retire_ended(engine);
        return false;
    }
    /* An earlier pass may have left more scratch than this one needs, so a failure then proves nothing. */
    bool inherits_scratch = engine->model->device_scratch.size > 0;
    sl_error error;
    /* A pass that prefills is bound by arithmetic and has no free rows, so nothing is drafted for it. */
    if (engine_run_pass(engine, prefill_rows ? 0 : decodes, &error)) {
        learn_timing(&engine->scheduler, &engine->pass);
    } else if (error.status == SL_ERROR_BUDGET) {
        model_drop_scratch(engine->model);
        if (!inherits_scratch)
            make_room(engine, prefill_rows, &error);
    } else {
        fail_pass(engine, &error);
    }
    if (prefill_rows)
        drop_prefill_scratch(engine);
    retire_ended(engine);
    return true;
}
