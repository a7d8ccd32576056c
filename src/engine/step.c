/* One pass over the rows of several requests: draft, run the model, sample, commit, and record the cost. */
#include "base/os/os.h"
#include "engine/request.h"

#include <stdlib.h>

struct pass_batch {
    struct engine *engine;
    struct engine_request *requests[BATCH_LIMIT];
    uint32_t count;
    uint32_t replies; /* zero if any request prefills */
    struct ARRAY_OF(struct row) rows;
};

/* Forming the batch */

static void gather_requests(struct pass_batch *batch)
{
    for (struct engine_request *req = batch->engine->scheduler.requests; req; req = req->next)
        if (req->verifies && !request_draft(req, batch->replies))
            request_fail(req);
        else if (req->rows)
            batch->requests[batch->count++] = req;
}

static void lay_out_prefill(const struct engine_request *req, struct row *rows)
{
    for (uint32_t row = 0; row < req->rows; row++)
        rows[row] = (struct row){req->sequence, req->text.items[req->sequence->length + row],
                                 (int32_t)row - 1, row + 1 == request_pending(req)};
}

static bool lay_out_rows(struct pass_batch *batch, sl_error *error)
{
    uint32_t logit_rows = 0;
    for (uint32_t i = 0; i < batch->count; i++) {
        struct engine_request *req = batch->requests[i];
        if (!ARRAY_RESERVE(&batch->rows, req->rows, error))
            return false;
        struct row *rows = batch->rows.items + batch->rows.count;
        batch->rows.count += req->rows;
        req->first_logits = logit_rows;
        if (req->verifies) {
            draft_rows(&req->spec->draft, req->rows - 1, req->sequence, rows);
            logit_rows += req->rows;
        } else {
            lay_out_prefill(req, rows);
            if (req->rows == request_pending(req))
                logit_rows++;
        }
    }
    return true;
}

/* The pass goes on while any request wants it. A cancelled prefill's rows are kept, for a retry to reuse. */
static bool between_layers(void *context, uint32_t layers_done, sl_error *error)
{
    struct pass_batch *batch = context;
    bool wanted = false;
    engine_relieve_pressure(batch->engine); /* a prefill pass may take minutes */
    for (uint32_t i = 0; i < batch->count; i++) {
        struct engine_request *req = batch->requests[i];
        if (!req->ended && !request_report(req, layers_done))
            request_fail(req);
        wanted |= !req->ended;
    }
    return wanted || FAIL_CANCELLED(error);
}

/* The record */

/* Running totals, whose differences make a pass's record. */
struct pass_meters {
    double seconds, wait_seconds;
    uint64_t bytes_read;
    struct expert_counts experts;
    sl_work work;
};

static struct pass_meters read_meters(const struct engine *engine)
{
    struct store_view store = store_view(engine->model->store);
    return (struct pass_meters){.seconds = os_seconds(),
                                .wait_seconds = store.seconds_waited,
                                .bytes_read = engine->disk->bytes_requested + engine->drafter_bytes_read,
                                .experts = store.experts,
                                .work = engine->device->done};
}

static struct pass_record record_of(struct pass_meters start, struct pass_meters drafted,
                                    struct pass_meters end)
{
    return (struct pass_record){
        .draft_seconds = drafted.seconds - start.seconds,
        .forward_seconds = end.seconds - drafted.seconds,
        .wait_seconds = end.wait_seconds - drafted.wait_seconds,
        .bytes_read = end.bytes_read - start.bytes_read,
        .expert_uses = end.experts.uses - start.experts.uses,
        .expert_hits = end.experts.hits - start.experts.hits,
        .cpu_experts = end.experts.offloaded - start.experts.offloaded,
        .work.memory_bytes = end.work.memory_bytes - start.work.memory_bytes,
        .work.integer_multiply_adds = end.work.integer_multiply_adds - start.work.integer_multiply_adds,
        .work.float_multiply_adds = end.work.float_multiply_adds - start.work.float_multiply_adds,
        .work.link_bytes = end.work.link_bytes - start.work.link_bytes};
}

/* Each request's result counts the whole of its passes, even those that it shared. */
static void add_to_result(const struct pass_record *pass, struct generation *generation)
{
    sl_result *result = &generation->result;
    if (!generation->tokens.count) {
        result->prefill_cpu_experts += pass->cpu_experts;
        result->prefill_bytes_read += pass->bytes_read;
        work_add(&result->prefill_work, pass->work);
        return;
    }
    result->decode_bytes_read += pass->bytes_read;
    result->expert_uses += pass->expert_uses;
    result->expert_hits += pass->expert_hits;
    result->decode_cpu_experts += pass->cpu_experts;
    work_add(&result->decode_work, pass->work);
}

/* Counts one request's verified draft in the record and in its result, and tells its caller. */
static void report_round(const struct pass_batch *batch, struct engine_request *req)
{
    struct pass_record *pass = &batch->engine->pass;
    struct spec_controller *spec = req->spec;
    uint32_t drafted = req->rows - 1, accepted = spec->draft.nodes[req->last_accepted].depth;
    sl_pass round = {.rows = drafted + 1,
                     .tokens = accepted + 1,
                     .context = (uint32_t)spec->draft.length,
                     .draft_steps = spec->steps,
                     .seconds = pass->forward_seconds,
                     .disk_wait_seconds = pass->wait_seconds,
                     .draft_seconds = pass->draft_seconds,
                     .draft_step_seconds = spec->step_seconds,
                     .bytes_read = pass->bytes_read};
    pass->replies++;
    pass->drafted += drafted;
    pass->accepted += accepted;
    /* All requests share one latency curve, so only the first teaches it this pass. */
    if (req == batch->requests[0] && batch->replies)
        spec_time(spec, (struct pass_timing){(uint32_t)batch->rows.count, pass->forward_seconds,
                                             pass->wait_seconds});
    sl_result *result = &req->generation->result;
    result->decode_passes++;
    result->drafted += drafted;
    result->draft_seconds += pass->draft_seconds;
    result->plain_seconds += round.tokens * spec_plain_seconds(spec);
    const sl_request *params = req->generation->params;
    if (params->on_pass && !params->on_pass(params->context, &round) && !req->ended)
        request_end(req, SL_FINISH_CANCELLED);
}

/* Sampling and committing */

/* Only a prompt's last chunk has logits. */
static bool sample_after_prefill(struct engine_request *req)
{
    if (req->rows < request_pending(req))
        return true;
    const float *logits;
    struct scored_token best;
    uint32_t count = 1;
    return request_report(req, req->engine->model->config->layer_count) &&
           request_sample(req, 0, &logits, &best, &count) && request_emit(req, best.token, logits);
}

static void sample_outputs(const struct pass_batch *batch)
{
    for (uint32_t i = 0; i < batch->count; i++) {
        struct engine_request *req = batch->requests[i];
        req->last_accepted = ROOT;
        if (req->ended)
            continue;
        bool ok = req->verifies ? request_verify_draft(req) : sample_after_prefill(req);
        if (!ok)
            request_fail(req);
    }
}

static void commit_outputs(const struct pass_batch *batch)
{
    for (uint32_t i = 0; i < batch->count; i++) {
        struct engine_request *req = batch->requests[i];
        if (!req->verifies)
            batch->engine->pass.prompt_tokens += req->rows;
        if (req->generation->failed)
            continue;
        if (req->verifies)
            report_round(batch, req);
        bool ok = req->verifies ? request_commit_accepted(req) : request_commit(req, (int32_t)req->rows - 1);
        if (!ok)
            request_fail(req);
    }
}

bool engine_run_pass(struct engine *engine, uint32_t replies, sl_error *error)
{
    struct pass_batch batch = {.engine = engine, .replies = replies};
    struct pass_meters start = read_meters(engine);
    gather_requests(&batch);
    struct pass_meters drafted = read_meters(engine);
    bool ok = !batch.count || (lay_out_rows(&batch, error) &&
                               forward(engine->model, batch.rows.items, (uint32_t)batch.rows.count,
                                       &(struct layer_callback){between_layers, &batch}, error));
    engine->pass = record_of(start, drafted, read_meters(engine));
    for (uint32_t i = 0; i < batch.count; i++)
        add_to_result(&engine->pass, batch.requests[i]->generation);
    if (ok) {
        /* A commit may overwrite the logits, so every request samples first. */
        sample_outputs(&batch);
        commit_outputs(&batch);
    }

    engine->pass.seconds = os_seconds() - start.seconds;
    free(batch.rows.items);
    return ok;
}
