#include "engine/request.h"

#include "base/observer.h"
#include "base/os/os.h"
#include "kv/aux_hidden.h"

#include <stdlib.h>

enum {
    /* A request is admitted if its prompt fits with this much of a reply. From there it grows while it can.
     */
    RESERVED_REPLY = 256,
    /* Templates open the assistant's turn in ways that the next prompt may not repeat. */
    UNSTABLE_ENDING = 16,
    /* Stopping for a checkpoint costs a pass, which fewer tokens than this would not repay. */
    WORTH_A_STOP = PAGE_TOKENS,
    CHECKPOINT_INTERVAL = 1024,
};

static bool plan_for(const struct budget *budget, size_t count, size_t reply, sl_plan *plan, sl_error *error)
{
    return budget_plan(budget, (uint32_t)MIN(count + MIN(reply, RESERVED_REPLY), budget->context_window),
                       plan, error);
}

static size_t reply_left(const struct generation *g)
{
    return g->request->max_tokens ? g->request->max_tokens - g->tokens.count : SIZE_MAX;
}

bool job_plan(struct job *job)
{
    sl_plan plan;
    if (!plan_for(&job->engine->budget, job->text.count, reply_left(job->generation), &plan, job->error))
        return false;
    if (job->generation->plain)
        plan.drafter = plan.draft_size = 0;
    job->plan = plan;
    return true;
}

uint32_t engine_prompt_limit(const struct engine *engine)
{
    uint32_t fits = 0, too_many = engine->budget.context_window;
    while (fits + 1 < too_many) {
        uint32_t count = fits + (too_many - fits) / 2;
        if (plan_for(&engine->budget, count, SIZE_MAX, &(sl_plan){0}, &(sl_error){0}))
            fits = count;
        else
            too_many = count;
    }
    return fits;
}

bool engine_check(const struct engine *engine, const struct generation *generation, sl_error *error)
{
    const struct budget *budget = &engine->budget;
    const sl_request *request = generation->request;
    size_t count = generation->prompt.count;
    if (!count)
        return FAIL(error, SL_ERROR_ARGUMENT, "the prompt is empty; give some text");
    if (count >= budget->context_window)
        return FAIL(
            error, SL_ERROR_CONTEXT,
            "the prompt has %zu tokens, which leaves no room for a reply in the context window of %u; "
            "shorten the prompt%s",
            count, budget->context_window,
            count < budget->blueprint->description.context ? " or widen the window" : "");
    for (size_t i = 0; i < count; i++)
        if (!forward_knows(budget->blueprint, generation->prompt.items[i], error))
            return false;
    for (size_t i = 0; i < request->stop_count; i++)
        if (!request->stop[i] || !*request->stop[i])
            return FAIL(error, SL_ERROR_ARGUMENT, "a stop string is empty; leave it out");
    struct sampling sampling = engine->defaults;
    return sampling_override(&sampling, request, error) &&
           plan_for(budget, count, reply_left(generation), &(sl_plan){0}, error);
}

static void job_free(struct job *job)
{
    free(job->text.items);
    free(job->mentions.items);
    free(job->characters.text.items);
    free(job);
}

static bool take_prompt(struct job *job)
{
    const struct tokens *prompt = &job->generation->prompt;
    bool ok = ARRAY_RESERVE(&job->text, prompt->count, job->error);
    for (size_t i = 0; ok && i < prompt->count; i++) {
        job->text.items[job->text.count++] = prompt->items[i];
        ok = penalties_note(&job->sampling, &job->mentions, prompt->items[i], false, job->error);
    }
    return ok;
}

struct job *job_create(struct engine *engine, struct generation *generation, sl_error *error)
{
    struct job *job = engine_check(engine, generation, error) ? allocate(1, sizeof *job, error) : NULL;
    if (!job)
        return NULL;
    const sl_request *request = generation->request;
    *job = (struct job){.engine = engine,
                        .generation = generation,
                        .error = error,
                        .sampling = engine->defaults,
                        .arrival = os_seconds()};
    generation->parser.stops = request->stop;
    generation->parser.stop_count = request->stop_count;
    if (sampling_override(&job->sampling, request, error) && take_prompt(job) && job_plan(job) &&
        engine_start(engine, &job->plan, error)) {
        job->error = &generation->error;
        return job;
    }
    job_free(job);
    return NULL;
}

/* The last token is always run, for its logits. */
static struct sequence *resume(struct job *job, uint32_t draft_rows)
{
    struct generation *g = job->generation;
    struct prefix_match match = {0};
    struct sequence *sequence = prefixes_resume(job->engine->prefixes, job->text.items, job->text.count - 1,
                                                draft_rows, &match, job->error);
    if (!sequence)
        return NULL;
    job->landmark = match.length;
    job->checkpointed = sequence->length;
    if (!g->result.prefill_work.memory_bytes) {
        g->result.cached_tokens = sequence->length;
        g->fork = match.forks ? match.length : 0;
    }
    return sequence;
}

bool job_start(struct job *job)
{
    struct engine *engine = job->engine;
    uint64_t heap = budget_request_bytes(job->text.count);
    uint32_t draft_rows = budget_draft_rows(job->plan.draft_size);
    if (!job->plan.drafter)
        engine_rest_drafter(engine);
    if (!ledger_charge(&engine->ledger, heap, job->error))
        return false;
    job->charged = heap;
    job->sequence =
        engine->prefixes ? resume(job, draft_rows) : sequence_create(engine->model, draft_rows, job->error);
    if (!job->sequence)
        job_suspend(job);
    else if (!job->plan.drafter)
        taps_stop(job->sequence);
    return job->sequence != NULL;
}

void job_suspend(struct job *job)
{
    struct prefixes *prefixes = job->engine->prefixes;
    job_stop_decoding(job);
    if (prefixes && job->sequence)
        prefixes_keep(prefixes, job->sequence, job->text.items, true);
    sequence_free(job->sequence);
    if (prefixes)
        prefixes_settle(prefixes);
    ledger_credit(&job->engine->ledger, job->charged);
    job->sequence = NULL;
    job->charged = 0;
}

size_t job_stride(const struct job *job)
{
    size_t length = job->sequence->length, end = job->text.count;
    if (!job->engine->prefixes || !prefixes_need_checkpoints(job->engine->budget.blueprint))
        return end - length;
    const size_t stops[] = {job->landmark, saturating_sub(job->generation->prompt.count, UNSTABLE_ENDING)};
    for (size_t i = 0; i < COUNT_OF(stops); i++)
        if (stops[i] > length && stops[i] >= job->checkpointed + WORTH_A_STOP)
            end = MIN(end, stops[i]);
    return end - length;
}

bool job_commit(struct job *job, int32_t last_row)
{
    struct prefixes *prefixes = job->engine->prefixes;
    size_t before = job->sequence->length;
    bool stopped_short = !job->verifies && job->rows < job_behind(job) && job->rows == job_stride(job);
    if (!sequence_commit(job->sequence, last_row, job->error))
        return false;
    size_t length = job->sequence->length;
    bool checkpoint = prefixes_need_checkpoints(job->engine->budget.blueprint) &&
                      (stopped_short || length >= job->checkpointed + CHECKPOINT_INTERVAL);
    if (checkpoint)
        job->checkpointed = length;
    if (prefixes && (checkpoint || before / PAGE_TOKENS != length / PAGE_TOKENS))
        prefixes_keep(prefixes, job->sequence, job->text.items, checkpoint);
    return true;
}

bool job_report(struct job *job, uint32_t layers_done)
{
    const struct generation *g = job->generation;
    uint64_t rows_done = (uint64_t)job->rows * layers_done / job->engine->model->description->layer_count;
    sl_progress progress = {SL_STAGE_PREFILL, NULL, job->sequence ? job->sequence->length + rows_done : 0,
                            g->prompt.count};
    if (g->tokens.count)
        progress = (sl_progress){SL_STAGE_DECODE, NULL, g->tokens.count, g->request->max_tokens};
    return observer_progress(g->observer, progress, job->error);
}

bool job_end(struct job *job, sl_finish finish)
{
    job->ended = true;
    job->generation->result.finish = finish;
    return true;
}

void job_fail(struct job *job)
{
    job_end(job, SL_FINISH_CANCELLED);
    job->generation->failed = job->error->status != SL_ERROR_CANCELLED;
}

static void complete_result(const struct job *job)
{
    const struct engine *engine = job->engine;
    struct generation *g = job->generation;
    sl_result *result = &g->result;
    double now = os_seconds(), first = g->tokens.count ? job->first_token : now;
    result->prefill_seconds = first - job->arrival;
    result->decode_seconds = now - first;
    result->prompt_tokens = g->prompt.items;
    result->prompt_count = g->prompt.count;
    result->tokens = g->tokens.items;
    result->count = g->tokens.count;
    result->budget = engine->budget.bytes;
    result->gpu_budget = engine->budget.card ? engine->budget.gpu_bytes : 0;
    result->peak_rss = os_peak_rss();
    result->threads = engine->budget.threads;
    result->kernels = engine->device->name;
    result->io = engine->disk->name;
    result->accept_top_k = engine->budget.drafting.accept_top_k;
}

void job_retire(struct job *job)
{
    struct generation *g = job->generation;
    if (!job_flush(job))
        job_fail(job);
    complete_result(job);
    job_suspend(job);
    engine_keep_lessons(job->engine, g->result.decode_seconds);
    job_free(job);
    if (g->on_done)
        g->on_done(g->context);
}
