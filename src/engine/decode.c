/* Rounds of drafting and verifying. Plain decoding is a round whose draft is the root alone.
 *
 * There is one rule, for chains and trees, greedy and sampled: the target picks its token as it always would,
 * and goes on from the guess that equals it. So a draft decides only how many tokens a pass yields. */
#include "base/os.h"
#include "engine/forecast.h"
#include "engine/job.h"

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

/* Emits tokens for as long as they were guessed. *last is the guess whose logits gave the final one. */
static bool follow(struct job *job, const struct draft *draft, guess_id *last)
{
    for (guess_id id = ROOT; id != NO_GUESS && !job->ended;) {
        const float *logits = forward_logits(job->engine->model, (uint32_t)draft->guesses[id].row);
        struct option options[ACCEPT_LIMIT];
        uint32_t count = job->engine->budget.drafting.accept_top_k;
        if (!job_pick(job, logits, options, &count))
            return false;
        sl_token token = settle_for(job, draft, id, options, count);
        if (!job_emit(job, token, logits))
            return false;
        *last = id;
        id = verified_child(draft, id, token);
    }
    return true;
}

static bool propose(struct job *job)
{
    const struct generation *g = job->generation;
    size_t remaining = job->engine->budget.context_window - job->text.count;
    if (g->request->max_tokens)
        remaining = MIN(remaining, g->request->max_tokens - g->tokens.count);
    /* With room for all that the round can add, the text stays where the draft points. */
    return ARRAY_RESERVE(&job->text, DRAFT_DEPTH_LIMIT + 1, job->error) &&
           speculator_propose(job->engine->speculator, &job->text, g->tokens.count, remaining, job->error);
}

static void account(struct job *job, const sl_pass *pass)
{
    const sl_request *request = job->generation->request;
    sl_result *result = &job->generation->result;
    result->decode_passes++;
    result->drafted += pass->rows - 1;
    result->draft_seconds += pass->draft_seconds;
    result->plain_seconds += pass->tokens * speculator_plain_seconds(job->engine->speculator);
    if (request->on_pass && !request->on_pass(request->context, pass) && !job->ended)
        job_end(job, SL_FINISH_CANCELLED);
}

static bool run_round(struct job *job)
{
    struct speculator *speculator = job->engine->speculator;
    struct draft *draft = &speculator->draft;
    const struct source *disk = job->engine->disk;
    double start = os_seconds();
    uint64_t read_before = disk->bytes_requested;
    if (!propose(job))
        return false;

    struct row rows[DRAFT_SIZE_LIMIT + 1];
    draft_rows(draft, speculator->size, job->sequence, rows);
    double drafted = os_seconds(), waited_before = disk->seconds_waited;
    if (!forward(job->engine->model, rows, speculator->size + 1, &job->checkpoint, job->error))
        return false;
    struct timing timing = {speculator->size + 1, os_seconds() - drafted,
                            disk->seconds_waited - waited_before};

    guess_id last = ROOT;
    if (!follow(job, draft, &last) ||
        !speculator_settle(speculator, last, job->text.items[job->text.count - 1], timing, job->error) ||
        !sequence_commit(job->sequence, draft->guesses[last].row, job->error))
        return false;
    account(job, &(sl_pass){.rows = timing.rows,
                            .tokens = draft->guesses[last].depth + 1U,
                            .context = (uint32_t)draft->length,
                            .draft_steps = speculator->steps,
                            .seconds = timing.seconds,
                            .disk_wait_seconds = timing.waited,
                            .draft_seconds = drafted - start,
                            .draft_step_seconds = speculator->step_seconds,
                            .bytes_read = disk->bytes_requested - read_before});
    return true;
}

/* When memory runs out, speculation goes first, so that it never makes a reply shorter. */
static bool make_room(struct job *job)
{
    struct speculator *speculator = job->engine->speculator;
    /* Tokens that were emitted and not committed cannot be taken back. */
    if (job->error->status != SL_ERROR_BUDGET || job->sequence->length + 1 != job->text.count)
        return false;
    if (!speculator->size_limit)
        return job_end(job, SL_FINISH_BUDGET_FULL);
    speculator_give_up(speculator);
    sequence_stop_drafting(job->sequence);
    model_drop_scratch(job->engine->model);
    return true;
}

bool job_decode(struct job *job)
{
    struct engine *engine = job->engine;
    struct client client = {job->sequence, job->plan.draft_size, &job->checkpoint, rank_for_drafter, job};
    const struct budget *budget = &engine->budget;
    struct footprint drafter =
        budget->sibling ? footprint_of(budget->sibling->blueprint) : (struct footprint){0};
    speculator_begin(engine->speculator, &client,
                     forecast_costs(&job->plan, footprint_of(budget->blueprint), drafter),
                     job->sampling.temperature != 0);
    bool ok = true;
    while (ok && !job->ended)
        ok = run_round(job) || make_room(job);
    speculator_end(engine->speculator);
    return ok;
}
