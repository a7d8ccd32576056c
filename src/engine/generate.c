/* Admits a request, runs its prompt, and reads the meters around it. */
#include "base/observer.h"
#include "base/os.h"
#include "engine/job.h"

#include <stdlib.h>
#include <string.h>

/* A request is admitted if its prompt fits with this much of a reply. From there it grows while it can. */
enum { RESERVED_REPLY = 256 };

static bool report_progress(void *context, uint32_t layers_done, sl_error *error)
{
    const struct job *job = context;
    const struct generation *g = job->generation;
    uint64_t rows_done =
        (uint64_t)job->pass_rows * layers_done / job->engine->model->description->layer_count;
    sl_progress progress = {SL_STAGE_PREFILL, NULL, job->sequence->length + rows_done, g->prompt.count};
    if (g->tokens.count)
        progress = (sl_progress){SL_STAGE_DECODE, NULL, g->tokens.count, g->request->max_tokens};
    return observer_progress(job->engine->observer, progress, error);
}

static bool first_token(struct job *job, const float *logits)
{
    size_t count = job->text.count;
    struct option pick;
    return observer_progress(job->engine->observer, (sl_progress){SL_STAGE_PREFILL, NULL, count, count},
                             job->error) &&
           job_pick(job, logits, &pick, &(uint32_t){1}) && job_emit(job, pick.token, logits);
}

static bool prefill(struct job *job)
{
    struct model *model = job->engine->model;
    const struct tokens *prompt = &job->generation->prompt;
    /* Equal chunks: a short last one would read the weights again for little. */
    uint32_t chunk = (uint32_t)divide_up(prompt->count, divide_up(prompt->count, job->plan.prefill_chunk));
    struct row *rows = allocate(chunk, sizeof *rows, job->error);
    bool ok = rows != NULL;
    for (size_t first = 0; ok && first < prompt->count; first += chunk) {
        uint32_t count = job->pass_rows = (uint32_t)MIN(chunk, prompt->count - first);
        for (uint32_t i = 0; i < count; i++)
            rows[i] = (struct row){job->sequence, prompt->items[first + i], (int32_t)i - 1,
                                   first + i + 1 == prompt->count};
        ok = forward(model, rows, count, &job->checkpoint, job->error) &&
             (!rows[count - 1].wants_logits || first_token(job, forward_logits(model, 0))) &&
             sequence_commit(job->sequence, (int32_t)count - 1, job->error);
    }
    free(rows);
    model_drop_scratch(model);
    return ok;
}

struct reading {
    double seconds;
    uint64_t bytes;
    struct fetch_counts experts;
    struct work_done work;
};

static struct reading read_meters(const struct engine *engine)
{
    return (struct reading){os_seconds(), engine->disk->bytes_requested + engine->drafter_bytes_read,
                            store_counts(engine->model->store), engine->device->done};
}

static sl_work work_between(struct work_done from, struct work_done to)
{
    return (sl_work){to.bytes - from.bytes, to.integer_multiply_adds - from.integer_multiply_adds,
                     to.float_multiply_adds - from.float_multiply_adds};
}

static bool run(struct job *job, double arrival)
{
    struct reading start = read_meters(job->engine);
    bool ok = prefill(job);
    struct reading first = read_meters(job->engine);
    ok = ok && job_decode(job);
    struct reading last = read_meters(job->engine);

    sl_result *result = &job->generation->result;
    result->prefill_seconds = first.seconds - arrival;
    result->decode_seconds = last.seconds - first.seconds;
    result->prefill_bytes_read = first.bytes - start.bytes;
    result->decode_bytes_read = last.bytes - first.bytes;
    result->prefill_work = work_between(start.work, first.work);
    result->decode_work = work_between(first.work, last.work);
    result->expert_uses = last.experts.uses - first.experts.uses;
    result->expert_hits = last.experts.hits - first.experts.hits;

    if (!ok && job->error->status == SL_ERROR_CANCELLED)
        ok = job_end(job, SL_FINISH_CANCELLED);
    return ok && (result->finish == SL_FINISH_CANCELLED || job_flush(job));
}

static bool admit(struct job *job)
{
    const struct budget *budget = &job->engine->budget;
    const sl_request *request = job->generation->request;
    size_t count = job->generation->prompt.count;
    if (!count)
        return FAIL(job->error, SL_ERROR_ARGUMENT, "the prompt is empty; give some text");
    if (count >= budget->context_window)
        return FAIL(
            job->error, SL_ERROR_CONTEXT,
            "the prompt has %zu tokens, which leaves no room for a reply in the context window of %u; "
            "shorten the prompt%s",
            count, budget->context_window,
            count < budget->blueprint->description.context ? " or widen the window" : "");
    for (size_t i = 0; i < request->stop_count; i++)
        if (!request->stop[i] || !*request->stop[i])
            return FAIL(job->error, SL_ERROR_ARGUMENT, "a stop string is empty; leave it out");

    uint32_t reply = request->max_tokens ? MIN(request->max_tokens, RESERVED_REPLY) : RESERVED_REPLY;
    return sampling_override(&job->sampling, request, job->error) &&
           budget_plan(budget, (uint32_t)MIN(count + reply, budget->context_window), &job->plan, job->error);
}

static bool start(struct job *job)
{
    const struct tokens *prompt = &job->generation->prompt;
    if (!ARRAY_RESERVE(&job->text, prompt->count, job->error))
        return false;
    job->text.count = prompt->count;
    memcpy(job->text.items, prompt->items, prompt->count * sizeof *prompt->items);
    job->checkpoint = (struct checkpoint){report_progress, job};
    job->sequence = sequence_create(job->engine->model, budget_draft_rows(job->plan.draft_size), job->error);
    return job->sequence != NULL;
}

bool engine_generate(struct engine *engine, struct generation *generation, sl_error *error)
{
    const sl_request *request = generation->request;
    struct job job = {engine, generation, .sampling = engine->defaults, .error = error,
                      .reply = {.stops = request->stop, .stop_count = request->stop_count}};
    uint64_t heap = budget_request_bytes(generation->prompt.count);
    double arrival = os_seconds();
    if (!admit(&job) || !engine_start(engine, &job.plan, error) ||
        !ledger_charge(&engine->ledger, heap, error))
        return false;
    bool ok = start(&job) && run(&job, arrival);
    sequence_free(job.sequence);
    model_drop_scratch(engine->model);
    free(job.text.items);
    reply_free(&job.reply);
    ledger_credit(&engine->ledger, heap);

    sl_result *result = &generation->result;
    result->prompt_tokens = generation->prompt.items;
    result->prompt_count = generation->prompt.count;
    result->tokens = generation->tokens.items;
    result->count = generation->tokens.count;
    result->budget = engine->budget.bytes;
    result->peak_rss = os_peak_rss();
    result->threads = engine->budget.threads;
    result->kernels = engine->device->name;
    result->io = engine->disk->name;
    result->accept_top_k = engine->budget.drafting.accept_top_k;
    engine_keep_lessons(engine, result->decode_seconds);
    return ok;
}
