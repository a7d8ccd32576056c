/* One pass over the rows of several jobs. */
#include "base/observer.h"
#include "base/os/os.h"
#include "engine/request.h"

#include <stdlib.h>

struct batch {
    struct engine *engine;
    struct engine_request *requests[BATCH_LIMIT];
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
        struct engine_request *req = batch->requests[i];
        if (!req->ended && !request_report(req, layers_done))
            request_fail(req);
        wanted |= !req->ended;
    }
    return wanted || FAIL(error, SL_ERROR_CANCELLED, "cancelled");
}

/* A pass that reads a prompt is bound by arithmetic, and has no free rows for drafts. */
static void gather(struct batch *batch)
{
    uint32_t replies = 0;
    for (struct engine_request *req = batch->engine->scheduler.requests; req; req = req->next) {
        req->verifies = req->rows && request_decodes(req);
        replies += req->verifies;
        batch->readers += req->rows && !req->verifies;
    }
    for (struct engine_request *req = batch->engine->scheduler.requests; req; req = req->next)
        if (req->verifies && !request_draft(req, batch->readers ? 0 : replies))
            request_fail(req);
        else if (req->rows)
            batch->requests[batch->count++] = req;
}

static bool lay_out(struct batch *batch, sl_error *error)
{
    uint32_t logit_rows = 0;
    for (uint32_t i = 0; i < batch->count; i++) {
        struct engine_request *req = batch->requests[i];
        if (!ARRAY_RESERVE(&batch->rows, req->rows, error))
            return false;
        struct row *rows = batch->rows.items + batch->rows.count;
        batch->rows.count += req->rows;
        if (req->verifies)
            draft_rows(&req->spec->draft, req->rows - 1, req->sequence, rows);
        else
            for (uint32_t row = 0; row < req->rows; row++)
                rows[row] = (struct row){req->sequence, req->text.items[req->sequence->length + row],
                                         (int32_t)row - 1, row + 1 == request_behind(req)};
        req->first_logits = logit_rows;
        logit_rows += req->verifies ? req->rows : req->rows == request_behind(req);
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
static void meter(const struct batch *batch, struct engine_request *req)
{
    sl_result *result = &req->generation->result;
    bool prefill = !req->generation->tokens.count;
    *(prefill ? &result->prefill_bytes_read : &result->decode_bytes_read) +=
        batch->end.bytes_read - batch->start.bytes_read;
    add_work(prefill ? &result->prefill_work : &result->decode_work, batch->start.work, batch->end.work);
    result->expert_uses += prefill ? 0 : batch->end.experts.uses - batch->start.experts.uses;
    result->expert_hits += prefill ? 0 : batch->end.experts.hits - batch->start.experts.hits;
}

static bool emit_after_reading(struct engine_request *req)
{
    if (req->rows < request_behind(req))
        return true;
    const float *logits;
    struct scored_token pick;
    return request_report(req, req->engine->model->config->layer_count) &&
           request_pick(req, 0, &logits, &pick, &(uint32_t){1}) && request_emit(req, pick.token, logits);
}

static void report_round(const struct batch *batch, struct engine_request *req)
{
    const struct spec_controller *spec = req->spec;
    const sl_request *request = req->generation->params;
    sl_pass pass = {.rows = req->rows,
                    .tokens = spec->draft.nodes[req->last].depth + 1U,
                    .context = (uint32_t)spec->draft.length,
                    .draft_steps = spec->steps,
                    .seconds = batch->end.seconds - batch->drafted.seconds,
                    .disk_wait_seconds = batch->end.waited - batch->drafted.waited,
                    .draft_seconds = batch->drafted.seconds - batch->start.seconds,
                    .draft_step_seconds = spec->step_seconds,
                    .bytes_read = batch->end.bytes_read - batch->start.bytes_read};
    if (req == batch->requests[0] && !batch->readers)
        spec_time(req->spec,
                  (struct pass_timing){(uint32_t)batch->rows.count, pass.seconds, pass.disk_wait_seconds});
    sl_result *result = &req->generation->result;
    result->decode_passes++;
    result->drafted += pass.rows - 1;
    result->draft_seconds += pass.draft_seconds;
    result->plain_seconds += pass.tokens * spec_plain_seconds(spec);
    if (request->on_pass && !request->on_pass(request->context, &pass) && !req->ended)
        request_end(req, SL_FINISH_CANCELLED);
}

/* A commit may write over the logits, so every job has its tokens first. */
static void harvest(struct batch *batch)
{
    for (uint32_t i = 0; i < batch->count; i++) {
        struct engine_request *req = batch->requests[i];
        req->last = ROOT;
        if (!req->ended && !(req->verifies ? request_verify_draft(req) : emit_after_reading(req)))
            request_fail(req);
    }
    for (uint32_t i = 0; i < batch->count; i++) {
        struct engine_request *req = batch->requests[i];
        if (req->generation->failed)
            continue;
        if (req->verifies)
            report_round(batch, req);
        if (!(req->verifies ? request_commit_accepted(req) : request_commit(req, (int32_t)req->rows - 1)))
            request_fail(req);
    }
}

bool engine_run_pass(struct engine *engine, sl_error *error)
{
    struct batch batch = {engine, .start = engine_meters(engine)};
    gather(&batch);
    if (!batch.count)
        return true;
    batch.drafted = engine_meters(engine);
    bool ok = lay_out(&batch, error) && forward(engine->model, batch.rows.items, (uint32_t)batch.rows.count,
                                                &(struct layer_callback){proceed, &batch}, error);
    batch.end = engine_meters(engine);
    for (uint32_t i = 0; i < batch.count; i++)
        meter(&batch, batch.requests[i]);
    if (ok)
        harvest(&batch);
    free(batch.rows.items);
    return ok;
}
