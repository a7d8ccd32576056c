/* One pass over the rows of several jobs. */
#include "base/observer.h"
#include "base/os/os.h"
#include "engine/request.h"

#include <stdlib.h>

struct batch {
    struct engine *engine;
    struct job *jobs[BATCH_LIMIT];
    uint32_t count, readers;
    struct ARRAY_OF(struct row) rows;
    struct meters start, drafted, end;
};

/* The others' work goes on when one is cancelled, and what that one had in the pass is kept for its retry. */
static bool proceed(void *context, uint32_t layers_done, sl_error *error)
{
    struct batch *batch = context;
    bool wanted = false;
    pressure_relieve(batch->engine); /* a prompt's pass may take minutes */
    for (uint32_t i = 0; i < batch->count; i++) {
        struct job *job = batch->jobs[i];
        if (!job->ended && !job_report(job, layers_done))
            job_fail(job);
        wanted |= !job->ended;
    }
    return wanted || FAIL(error, SL_ERROR_CANCELLED, "cancelled");
}

/* A pass that reads a prompt is bound by arithmetic, and has no free rows for drafts. */
static void gather(struct batch *batch)
{
    uint32_t replies = 0;
    for (struct job *job = batch->engine->scheduler.jobs; job; job = job->next) {
        job->verifies = job->rows && job_decodes(job);
        replies += job->verifies;
        batch->readers += job->rows && !job->verifies;
    }
    for (struct job *job = batch->engine->scheduler.jobs; job; job = job->next)
        if (job->verifies && !job_draft(job, batch->readers ? 0 : replies))
            job_fail(job);
        else if (job->rows)
            batch->jobs[batch->count++] = job;
}

static bool lay_out(struct batch *batch, sl_error *error)
{
    uint32_t logit_rows = 0;
    for (uint32_t i = 0; i < batch->count; i++) {
        struct job *job = batch->jobs[i];
        if (!ARRAY_RESERVE(&batch->rows, job->rows, error))
            return false;
        struct row *rows = batch->rows.items + batch->rows.count;
        batch->rows.count += job->rows;
        if (job->verifies)
            draft_rows(&job->speculator->draft, job->rows - 1, job->sequence, rows);
        else
            for (uint32_t row = 0; row < job->rows; row++)
                rows[row] = (struct row){job->sequence, job->text.items[job->sequence->length + row],
                                         (int32_t)row - 1, row + 1 == job_behind(job)};
        job->first_logits = logit_rows;
        logit_rows += job->verifies ? job->rows : job->rows == job_behind(job);
    }
    return true;
}

static void add_work(sl_work *work, struct work_done from, struct work_done to)
{
    work->memory_bytes += to.bytes - from.bytes;
    work->link_bytes += to.link_bytes - from.link_bytes;
    work->integer_multiply_adds += to.integer_multiply_adds - from.integer_multiply_adds;
    work->float_multiply_adds += to.float_multiply_adds - from.float_multiply_adds;
}

/* Each job is told the whole of what its passes did. */
static void meter(const struct batch *batch, struct job *job)
{
    sl_result *result = &job->generation->result;
    bool prefill = !job->generation->tokens.count;
    *(prefill ? &result->prefill_bytes_read : &result->decode_bytes_read) +=
        batch->end.bytes_read - batch->start.bytes_read;
    add_work(prefill ? &result->prefill_work : &result->decode_work, batch->start.work, batch->end.work);
    result->expert_uses += prefill ? 0 : batch->end.experts.uses - batch->start.experts.uses;
    result->expert_hits += prefill ? 0 : batch->end.experts.hits - batch->start.experts.hits;
}

static bool emit_after_reading(struct job *job)
{
    if (job->rows < job_behind(job))
        return true;
    const float *logits;
    struct option pick;
    return job_report(job, job->engine->model->description->layer_count) &&
           job_pick(job, 0, &logits, &pick, &(uint32_t){1}) && job_emit(job, pick.token, logits);
}

static void report_round(const struct batch *batch, struct job *job)
{
    const struct speculator *speculator = job->speculator;
    const sl_request *request = job->generation->request;
    sl_pass pass = {.rows = job->rows,
                    .tokens = speculator->draft.guesses[job->last].depth + 1U,
                    .context = (uint32_t)speculator->draft.length,
                    .draft_steps = speculator->steps,
                    .seconds = batch->end.seconds - batch->drafted.seconds,
                    .disk_wait_seconds = batch->end.waited - batch->drafted.waited,
                    .draft_seconds = batch->drafted.seconds - batch->start.seconds,
                    .draft_step_seconds = speculator->step_seconds,
                    .bytes_read = batch->end.bytes_read - batch->start.bytes_read};
    if (job == batch->jobs[0] && !batch->readers)
        speculator_time(job->speculator,
                        (struct timing){(uint32_t)batch->rows.count, pass.seconds, pass.disk_wait_seconds});
    sl_result *result = &job->generation->result;
    result->decode_passes++;
    result->drafted += pass.rows - 1;
    result->draft_seconds += pass.draft_seconds;
    result->plain_seconds += pass.tokens * speculator_plain_seconds(speculator);
    if (request->on_pass && !request->on_pass(request->context, &pass) && !job->ended)
        job_end(job, SL_FINISH_CANCELLED);
}

/* A commit may write over the logits, so every job has its tokens first. */
static void harvest(struct batch *batch)
{
    for (uint32_t i = 0; i < batch->count; i++) {
        struct job *job = batch->jobs[i];
        job->last = ROOT;
        if (!job->ended && !(job->verifies ? job_follow(job) : emit_after_reading(job)))
            job_fail(job);
    }
    for (uint32_t i = 0; i < batch->count; i++) {
        struct job *job = batch->jobs[i];
        if (job->generation->failed)
            continue;
        if (job->verifies)
            report_round(batch, job);
        if (!(job->verifies ? job_settle(job) : job_commit(job, (int32_t)job->rows - 1)))
            job_fail(job);
    }
}

bool batch_run(struct engine *engine, sl_error *error)
{
    struct batch batch = {engine, .start = engine_meters(engine)};
    gather(&batch);
    if (!batch.count)
        return true;
    batch.drafted = engine_meters(engine);
    bool ok = lay_out(&batch, error) && forward(engine->model, batch.rows.items, (uint32_t)batch.rows.count,
                                                &(struct checkpoint){proceed, &batch}, error);
    batch.end = engine_meters(engine);
    for (uint32_t i = 0; i < batch.count; i++)
        meter(&batch, batch.jobs[i]);
    if (ok)
        harvest(&batch);
    free(batch.rows.items);
    return ok;
}
