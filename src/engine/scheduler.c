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
    struct job **link = &engine->scheduler.jobs;
    while (*link)
        link = &(*link)->next;
    *link = job_create(engine, generation, error);
    return *link != NULL;
}

uint32_t engine_running(const struct engine *engine)
{
    uint32_t count = 0;
    for (const struct job *job = engine->scheduler.jobs; job; job = job->next)
        count += job->sequence != NULL;
    return count;
}

static bool runs(const struct job *job)
{
    return job->sequence && !job->ended && !job->generation->paused;
}

static bool reads(const struct job *job)
{
    return runs(job) && !job_decodes(job);
}

static void retire_ended(struct engine *engine)
{
    struct scheduler *scheduler = &engine->scheduler;
    for (struct job **link = &scheduler->jobs, *job; (job = *link);) {
        if (!job->ended) {
            link = &job->next;
            continue;
        }
        *link = job->next;
        if (job->sequence || !scheduler->jobs) {
            scheduler->crowded = false;
            scheduler->squeezed_rows = 0;
        }
        if (!scheduler->jobs)
            model_drop_scratch(engine->model);
        job_retire(job);
    }
}

/* Starting */

/* If another job is about to compute the start of this one's text, the prefix cache will soon have it. */
static bool follows_another(const struct job *job)
{
    for (struct job *other = job->engine->scheduler.jobs; job->engine->prefixes && other;
         other = other->next) {
        if (!reads(other))
            continue;
        size_t common =
            common_tokens(job->text.items, other->text.items, MIN(job->text.count, other->text.count) - 1);
        if (round_down(common, PAGE_TOKENS) <= other->sequence->length)
            continue;
        if (other->landmark <= other->sequence->length && common + 1 < other->text.count)
            other->landmark = common;
        return true;
    }
    return false;
}

static bool has_room(const struct job *job)
{
    const struct scheduler *scheduler = &job->engine->scheduler;
    uint64_t held = 0;
    for (const struct job *other = scheduler->jobs; other; other = other->next)
        held += other->sequence ? other->plan.state : 0;
    return !scheduler->crowded && engine_running(job->engine) < scheduler->max_batch &&
           held <= job->plan.budget - job->plan.smallest_budget;
}

static bool room_may_return(const struct job *job)
{
    const struct scheduler *scheduler = &job->engine->scheduler;
    for (const struct job *other = scheduler->jobs; other && scheduler->held_for_jobs; other = other->next)
        if (other != job && !other->stalled)
            return true;
    return scheduler->held_for_while;
}

/* It reads its reply again as it did its prompt. A text that has outgrown every plan may still fit. */
static void put_back(struct job *job)
{
    job_suspend(job);
    if (!job_plan(job))
        job->plan.drafter = job->plan.draft_size = 0;
}

/* For a job that has the engine to itself. A reply that has begun fails, but keeps what it has written. */
static void run_out_of_room(struct job *job)
{
    struct generation *g = job->generation;
    if (room_may_return(job)) {
        put_back(job);
        job->stalled = true;
    } else if (g->tokens.count) {
        error_set(job->error, SL_ERROR_BUDGET,
                  "the reply was cut short after %zu tokens, since the budget is full; raise the budget, or "
                  "use --kv-budget or --kv-bits",
                  g->tokens.count);
        job_end(job, SL_FINISH_BUDGET_FULL);
        g->failed = true;
    } else {
        job_fail(job);
    }
}

/* In order of arrival, so that a large request is not put off for ever by small ones. */
static void start_waiting(struct engine *engine)
{
    for (struct job *job = engine->scheduler.jobs; job; job = job->next) {
        job->stalled = job->stalled && room_may_return(job);
        if (job->sequence || job->stalled || job->generation->paused || follows_another(job))
            continue;
        bool alone = !engine_running(engine);
        if (!alone && !has_room(job))
            return;
        if (alone)
            model_drop_scratch(engine->model);
        if (job_start(job))
            continue;
        if (job->error->status != SL_ERROR_BUDGET)
            job_fail(job);
        else if (alone)
            run_out_of_room(job);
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
    uint32_t room = engine->budget.chunk_limit ? 1 : FIRST_ROWS;
    for (const struct job *job = scheduler->jobs; job; job = job->next)
        room = MAX(room, reads(job) ? job->plan.prefill_chunk : 0);
    if (scheduler->pass_seconds > 0) {
        double seconds = fmax(scheduler->pass_seconds, scheduler->sweep_seconds);
        double rows = scheduler->row_seconds > 0 ? seconds / scheduler->row_seconds : FIRST_ROWS;
        room = (uint32_t)fmin(room, fmax(rows, SHORT_PROMPT));
    }
    return scheduler->squeezed_rows ? MIN(room, scheduler->squeezed_rows) : room;
}

/* Equal chunks: a short last one would read the weights again for little. */
static uint32_t chunk_of(const struct job *job, uint32_t room)
{
    size_t stride = job_stride(job);
    return room ? (uint32_t)divide_up(stride, divide_up(stride, MIN(room, job->plan.prefill_chunk))) : 0;
}

/* Prompts that the pass can finish go first, in up to half of it. The rest go to the oldest. */
static struct deal deal_rows(struct engine *engine)
{
    struct scheduler *scheduler = &engine->scheduler;
    struct deal deal = {0};
    for (struct job *job = scheduler->jobs; job; job = job->next) {
        job->rows = runs(job) && job_decodes(job);
        deal.replies += job->rows;
    }
    bool replies_turn = deal.replies && scheduler->owed_seconds > 0;
    uint32_t room = prompt_room(engine), short_room = replies_turn ? MIN(SHORT_PROMPT, room) : room / 2;
    for (struct job *job = scheduler->jobs; job; job = job->next)
        if (reads(job) && deal.prompt_rows + job_behind(job) <= short_room)
            deal.prompt_rows += job->rows = chunk_of(job, room);
    for (struct job *job = scheduler->jobs; job && !replies_turn; job = job->next)
        if (reads(job) && !job->rows) {
            deal.prompt_rows += job->rows = chunk_of(job, room - deal.prompt_rows);
            if (job->rows < job_stride(job))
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
    struct job *youngest = NULL;
    bool freed = false;
    for (struct job *job = scheduler->jobs; job; job = job->next)
        if (job->sequence) {
            freed |= job_give_up_drafts(job);
            youngest = job;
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
    for (struct job *job = engine->scheduler.jobs; job; job = job->next)
        if (job->rows && !job->ended) {
            *job->error = *error;
            job_fail(job);
        }
}

/* A prompt's scratch is large, and weights can use the room. */
static void drop_prompt_scratch(struct engine *engine)
{
    for (const struct job *job = engine->scheduler.jobs; job; job = job->next)
        if (reads(job))
            return;
    model_drop_scratch(engine->model);
}

bool engine_step(struct engine *engine)
{
    pressure_relieve(engine);
    for (struct job *job = engine->scheduler.jobs; job; job = job->next)
        if (!job_report(job, 0))
            job_fail(job);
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
    if (batch_run(engine, &error)) {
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
