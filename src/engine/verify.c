/* Rounds of drafting and verifying. Plain decoding is a round whose draft is the root alone.
 *
 * There is one rule, for chains and trees, greedy and sampled: the target picks its token as it always would,
 * and goes on from the guess that equals it. So a draft decides only how many tokens a pass yields. */
#include "base/observer.h"
#include "base/os/os.h"
#include "engine/request.h"
#include "plan/forecast.h"

#include <stdlib.h>

static uint32_t rank_for_drafter(void *context, const struct draft *draft, guess_id guess,
                                 const float *logits, uint32_t vocabulary, struct option *options,
                                 uint32_t wanted)
{
    struct job *job = context;
    draft_path(draft, guess, job->text.items + job->text.count);
    return job_rank(job, draft->guesses[guess].depth, logits, vocabulary, options, wanted);
}

static guess_id verified_child(const struct draft *draft, guess_id parent, sl_token token)
{
    guess_id child = draft_child(draft, parent, token);
    return child != NO_GUESS && draft->guesses[child].row >= 0 ? child : NO_GUESS;
}

/* The target's own pick. The lossy mode takes a lesser one that was guessed, but never to put off the end. */
static sl_token settle_for(const struct job *job, const struct draft *draft, guess_id parent,
                           const struct option *options, uint32_t count)
{
    for (uint32_t i = 0; i < count && !job_ends_reply(job, options[i].token); i++)
        if (verified_child(draft, parent, options[i].token) != NO_GUESS)
            return options[i].token;
    return options->token;
}

bool job_follow(struct job *job)
{
    const struct draft *draft = &job->speculator->draft;
    for (guess_id id = ROOT; id != NO_GUESS && !job->ended;) {
        const float *logits;
        struct option options[ACCEPT_LIMIT];
        uint32_t count = job->engine->budget.drafting.accept_top_k;
        if (!job_pick(job, (uint32_t)draft->guesses[id].row, &logits, options, &count))
            return false;
        sl_token token = settle_for(job, draft, id, options, count);
        if (!job_emit(job, token, logits))
            return false;
        job->last = id;
        id = verified_child(draft, id, token);
    }
    return true;
}

static bool report_drafting(void *context, uint32_t layers_done, sl_error *error)
{
    (void)layers_done, (void)error; /* it is the job's */
    return job_report(context, 0);
}

static bool start_decoding(struct job *job)
{
    struct engine *engine = job->engine;
    const struct budget *budget = &engine->budget;
    struct speculator *speculator = job->speculator = allocate(1, sizeof *speculator, job->error);
    if (!speculator)
        return false;
    speculator->settings = budget->drafting;
    speculator->clock = os_seconds;
    speculator->lessons = &engine->lessons;
    if (budget->drafting.lookup && !(speculator->lookup = lookup_open(job->error)))
        return false;
    job->checkpoint = (struct checkpoint){report_drafting, job};
    job->client =
        (struct client){job->sequence, job->plan.draft_size, &job->checkpoint, rank_for_drafter, job};
    speculator_begin(speculator, &job->client, forecast_for(budget, &job->plan),
                     job->sampling.temperature != 0);
    return true;
}

static bool borrow_drafter(struct job *job)
{
    struct engine *engine = job->engine;
    struct drafter *drafter = engine->drafter;
    if (!job->plan.drafter || job->speculator->model || (engine->drafter_lent && !drafter->twin))
        return true;
    if (engine->drafter_lent && !(drafter = drafter->twin(drafter, job->error)))
        return false;
    engine->drafter_lent = true;
    drafter->begin(drafter, &job->client);
    job->speculator->model = drafter;
    return true;
}

void job_stop_decoding(struct job *job)
{
    struct speculator *speculator = job->speculator;
    if (!speculator)
        return;
    speculator_end(speculator);
    if (speculator->model && speculator->model != job->engine->drafter)
        speculator->model->close(speculator->model);
    else if (speculator->model)
        job->engine->drafter_lent = false;
    if (speculator->lookup)
        speculator->lookup->close(speculator->lookup);
    free(speculator);
    job->speculator = NULL;
}

bool job_give_up_drafts(struct job *job)
{
    struct engine *engine = job->engine;
    bool held = engine_rest_drafter(engine) || job->plan.draft_size;
    if (job->speculator)
        speculator_give_up(job->speculator);
    sequence_stop_drafting(job->sequence);
    job->plan.draft_size = 0;
    return held;
}

bool job_draft(struct job *job, uint32_t batch)
{
    const struct generation *g = job->generation;
    size_t remaining = batch ? job->engine->budget.context_window - job->text.count : 1;
    if (g->request->max_tokens)
        remaining = MIN(remaining, g->request->max_tokens - g->tokens.count);
    /* With room for all that the round can add, the text stays where the draft points. */
    if (!ARRAY_RESERVE(&job->text, DRAFT_DEPTH_LIMIT + 1, job->error) ||
        (!job->speculator && !start_decoding(job)) || !borrow_drafter(job))
        return false;
    job->speculator->batch = batch;
    while (!speculator_propose(job->speculator, &job->text, g->tokens.count, remaining, job->error))
        if (job->error->status != SL_ERROR_BUDGET || !job_give_up_drafts(job))
            return false;
    job->rows = job->speculator->size + 1;
    return true;
}

/* Nothing else shows that a head is for another model of the same shape: the text is right all the same. */
static void watch_for_mismatch(struct job *job)
{
    struct engine *engine = job->engine;
    if (!engine->budget.head || engine->mismatch_told || !speculator_hopeless(job->speculator))
        return;
    engine->mismatch_told = true;
    observer_notice(engine->observer, "the drafter is almost never right, so the pair looks mismatched; "
                                      "check that it was trained for this model");
}

bool job_settle(struct job *job)
{
    struct speculator *speculator = job->speculator;
    /* One that was cancelled in the pass has emitted nothing. */
    if (job->text.count == speculator->draft.length)
        return true;
    watch_for_mismatch(job);
    /* Without drafts it reads again what it could not commit. */
    return (speculator_settle(speculator, job->last, job->text.items[job->text.count - 1], job->error) &&
            job_commit(job, speculator->draft.guesses[job->last].row)) ||
           (job->error->status == SL_ERROR_BUDGET && job_give_up_drafts(job));
}
