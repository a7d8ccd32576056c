/* From logits to the caller's text. */
#include "engine/job.h"

bool job_end(struct job *job, sl_finish finish)
{
    job->ended = true;
    job->generation->result.finish = finish;
    return true;
}

uint32_t job_rank(const struct job *job, uint32_t depth, const float *logits, uint32_t vocabulary,
                  struct option *options, uint32_t wanted)
{
    struct history history = {job->text.items, job->text.count + depth, job->generation->prompt.count};
    logits = penalties_apply(&job->sampling, history, logits, vocabulary, job->engine->penalized);
    return sampler_rank(&job->sampling, logits, vocabulary, (uint32_t)history.length, job->engine->candidates,
                        options, wanted);
}

bool job_pick(const struct job *job, const float *logits, struct option *options, uint32_t *count)
{
    const struct blueprint *blueprint = job->engine->budget.blueprint;
    *count = job_rank(job, 0, logits, blueprint->vocabulary, options, *count);
    return *count ||
           FAIL(job->error, SL_ERROR_FORMAT, "%s gives logits that are not numbers; download the model again",
                blueprint->catalog->path);
}

bool job_ends_reply(const struct job *job, sl_token token)
{
    return token == job->generation->terminator || tokenizer_ends_reply(job->engine->tokenizer, token);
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
        return job_end(job, SL_FINISH_CANCELLED);
    return !job->reply.stopped || job_end(job, SL_FINISH_STOP_STRING);
}

bool job_emit(struct job *job, sl_token token, const float *logits)
{
    const struct budget *budget = &job->engine->budget;
    struct generation *g = job->generation;
    const sl_request *request = g->request;
    if (!ARRAY_PUSH(&g->tokens, token, job->error) || !ARRAY_PUSH(&job->text, token, job->error))
        return false;
    if (request->on_logits && !request->on_logits(request->context, logits, budget->blueprint->vocabulary))
        return job_end(job, SL_FINISH_CANCELLED);
    if (job_ends_reply(job, token))
        return job_end(job, SL_FINISH_END_OF_TEXT);
    if (!add_text(job, token))
        return false;
    if (!job->ended && g->tokens.count == request->max_tokens)
        job_end(job, SL_FINISH_MAX_TOKENS);
    if (!job->ended && job->text.count >= budget->context_window)
        job_end(job, SL_FINISH_CONTEXT_FULL);
    return true;
}

bool job_flush(struct job *job)
{
    if (!reply_finish(&job->reply, job->error))
        return false;
    show_ready_text(job);
    return true;
}
