/* One request, from its prompt's tokens to its last. */
#include "base/observer.h"
#include "base/os.h"
#include "engine/engine.h"
#include "engine/reply.h"
#include "model/forward.h"

#include <stdlib.h>

/* A request is admitted if its prompt fits with this much of a reply. From there it grows while it can. */
enum { RESERVED_REPLY = 256 };

struct job {
    struct engine *engine;
    struct generation *generation;
    struct sampling sampling;
    struct sequence *sequence;
    struct reply reply;
    const float *logits;
    uint32_t chunk, pass_rows;
    bool ended;
    sl_error *error;
};

static bool end(struct job *job, sl_finish finish)
{
    job->ended = true;
    job->generation->result.finish = finish;
    return true;
}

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

/* Runs a chain of rows and commits it. */
static bool advance(struct job *job, const struct row *rows, uint32_t count)
{
    job->pass_rows = count;
    return forward(job->engine->model, rows, count, &(struct checkpoint){report_progress, job}, &job->logits,
                   job->error) &&
           sequence_commit(job->sequence, (int32_t)count - 1, job->error);
}

static bool prefill(struct job *job)
{
    const struct tokens *prompt = &job->generation->prompt;
    /* Equal chunks: a short last one would read the weights again for little. */
    uint32_t chunk = (uint32_t)divide_up(prompt->count, divide_up(prompt->count, job->chunk));
    struct row *rows = allocate(chunk, sizeof *rows, job->error);
    bool ok = rows != NULL;
    for (size_t first = 0; ok && first < prompt->count; first += chunk) {
        uint32_t count = (uint32_t)MIN(chunk, prompt->count - first);
        for (uint32_t i = 0; i < count; i++)
            rows[i] = (struct row){job->sequence, prompt->items[first + i], (int32_t)i - 1,
                                   first + i + 1 == prompt->count};
        ok = advance(job, rows, count);
    }
    free(rows);
    return ok &&
           observer_progress(job->engine->observer,
                             (sl_progress){SL_STAGE_PREFILL, NULL, prompt->count, prompt->count}, job->error);
}

static bool show_ready_text(struct job *job)
{
    const sl_request *request = job->generation->request;
    return !job->reply.ready || !request->on_text ||
           request->on_text(request->context, job->reply.text.items, job->reply.ready);
}

static bool add_text(struct job *job, sl_token token)
{
    const struct tokenizer *tokenizer = job->engine->tokenizer;
    size_t length = 0;
    const char *piece =
        tokenizer_is_hidden(tokenizer, token) ? "" : tokenizer_piece(tokenizer, token, &length);
    size_t skip = job->generation->fresh_text && job->generation->tokens.count == 1 && length &&
                  *piece == ' ' && tokenizer_prefixes_space(tokenizer);
    if (!reply_add(&job->reply, piece + skip, length - skip, job->error))
        return false;
    if (!show_ready_text(job))
        return end(job, SL_FINISH_CANCELLED);
    return !job->reply.stopped || end(job, SL_FINISH_STOP_STRING);
}

static bool emit_token(struct job *job)
{
    struct engine *engine = job->engine;
    struct generation *g = job->generation;
    const sl_request *request = g->request;
    uint32_t vocabulary = engine->model->blueprint->vocabulary;
    sl_token token =
        sampler_pick(&job->sampling, job->logits, vocabulary, job->sequence->length, engine->candidates);
    if (token < 0)
        return FAIL(job->error, SL_ERROR_FORMAT,
                    "%s gives logits that are not numbers; download the model again",
                    engine->model->blueprint->catalog->path);
    if (!ARRAY_PUSH(&g->tokens, token, job->error))
        return false;
    if (request->on_logits && !request->on_logits(request->context, job->logits, vocabulary))
        return end(job, SL_FINISH_CANCELLED);
    if (token == g->terminator || tokenizer_ends_reply(engine->tokenizer, token))
        return end(job, SL_FINISH_END_OF_TEXT);
    if (!add_text(job, token))
        return false;
    if (!job->ended && g->tokens.count == request->max_tokens)
        end(job, SL_FINISH_MAX_TOKENS);
    if (!job->ended && g->prompt.count + g->tokens.count >= engine->budget.context_window)
        end(job, SL_FINISH_CONTEXT_FULL);
    return true;
}

static bool decode(struct job *job)
{
    struct generation *g = job->generation;
    while (!job->ended) {
        struct row row = {job->sequence, g->tokens.items[g->tokens.count - 1], COMMITTED, true};
        if (!advance(job, &row, 1))
            return job->error->status == SL_ERROR_BUDGET && end(job, SL_FINISH_BUDGET_FULL);
        g->result.decode_passes++;
        if (!emit_token(job))
            return false;
    }
    return true;
}

struct reading {
    double seconds;
    uint64_t bytes;
    struct fetch_counts experts;
    struct work_done work;
};

static struct reading read_meters(const struct engine *engine)
{
    return (struct reading){os_seconds(), engine->disk->bytes_requested, store_counts(engine->model->store),
                            engine->device->done};
}

static sl_work work_between(struct work_done from, struct work_done to)
{
    return (sl_work){to.bytes - from.bytes, to.integer_multiply_adds - from.integer_multiply_adds,
                     to.float_multiply_adds - from.float_multiply_adds};
}

static bool run(struct job *job, double arrival)
{
    struct reading start = read_meters(job->engine);
    bool ok = prefill(job) && emit_token(job);
    struct reading first = read_meters(job->engine);
    ok = ok && decode(job);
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
        ok = end(job, SL_FINISH_CANCELLED);
    if (!ok || result->finish == SL_FINISH_CANCELLED)
        return ok;
    if (!reply_finish(&job->reply, job->error))
        return false;
    show_ready_text(job);
    return true;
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
    sl_plan plan;
    if (!sampling_override(&job->sampling, request, job->error) ||
        !budget_plan(budget, (uint32_t)MIN(count + reply, budget->context_window), &plan, job->error))
        return false;
    job->chunk = plan.prefill_chunk;
    return true;
}

bool engine_generate(struct engine *engine, struct generation *generation, sl_error *error)
{
    const sl_request *request = generation->request;
    struct job job = {engine, generation, engine->defaults, .error = error,
                      .reply = {.stops = request->stop, .stop_count = request->stop_count}};
    uint64_t heap = budget_request_bytes(generation->prompt.count);
    double arrival = os_seconds();
    if (!admit(&job) || !engine_start(engine, error) || !ledger_charge(&engine->ledger, heap, error))
        return false;
    job.sequence = sequence_create(engine->model, 0, error);
    bool ok = job.sequence && run(&job, arrival);
    sequence_free(job.sequence);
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
    return ok;
}
