/* From logits to the caller's text. */
#include "base/os/os.h"
#include "engine/request.h"

#include <string.h>

uint32_t job_rank(const struct job *job, uint32_t depth, const float *logits, uint32_t vocabulary,
                  struct option *options, uint32_t wanted)
{
    struct history history = {&job->mentions, job->text.items, job->text.count, depth};
    logits = penalties_apply(&job->sampling, history, logits, vocabulary, job->engine->penalized);
    return sampler_rank(&job->sampling, logits, vocabulary, (uint32_t)job->text.count + depth,
                        job->engine->candidates, options, wanted);
}

bool job_pick(const struct job *job, uint32_t row, const float **logits, struct option *options,
              uint32_t *count)
{
    const struct engine *engine = job->engine;
    const struct blueprint *blueprint = engine->budget.blueprint;
    bool shown = job->generation->request->on_logits || job->generation->on_token;
    struct shortlist list = forward_shortlist(engine->model, job->first_logits + row,
                                              shown ? 0 : sampler_needs(&job->sampling, *count));
    *logits = list.tokens ? NULL : list.logits;
    *count = list.tokens ? sampler_rank_listed(&job->sampling, list, (uint32_t)job->text.count,
                                               engine->candidates, options, *count)
                         : job_rank(job, 0, list.logits, list.count, options, *count);
    if (!engine->device->check(engine->device, job->error))
        return false;
    return *count ||
           FAIL(job->error, SL_ERROR_FORMAT, "%s gives logits that are not numbers; download the model again",
                blueprint->catalog->path);
}

static bool is_listed(const struct job *job, const char *spellings, sl_token token)
{
    size_t length = 0;
    const char *piece = tokenizer_piece(job->engine->tokenizer, token, &length);
    return spellings && length && memmem(spellings, strlen(spellings), piece, length);
}

static bool is_markup(const struct job *job, sl_token token)
{
    const struct syntax *syntax = job->generation->parser.syntax;
    return syntax && is_listed(job, syntax->markup, token);
}

/* A hidden token never reaches the text in which stop strings are looked for. */
static bool is_hidden_stop(const struct job *job, sl_token token)
{
    if (!tokenizer_is_hidden(job->engine->tokenizer, token))
        return false;
    const sl_request *request = job->generation->request;
    size_t length = 0;
    const char *piece = tokenizer_piece(job->engine->tokenizer, token, &length);
    for (size_t i = 0; i < request->stop_count; i++)
        if (strlen(request->stop[i]) == length && memcmp(request->stop[i], piece, length) == 0)
            return true;
    return false;
}

bool job_ends_reply(const struct job *job, sl_token token)
{
    const struct tokenizer *tokenizer = job->engine->tokenizer;
    const struct syntax *syntax = job->generation->parser.syntax;
    if (token == job->generation->terminator || tokenizer_ends_reply(tokenizer, token) ||
        is_hidden_stop(job, token))
        return !is_markup(job, token);
    return syntax && tokenizer_is_control(tokenizer, token) && is_listed(job, syntax->enders, token);
}

static bool parse_characters(struct job *job)
{
    const struct string *text = &job->characters.text;
    return !text->count || parser_add(&job->generation->parser, text->items, text->count, job->error);
}

static void end_if_parsed(struct job *job)
{
    const struct parser *parser = &job->generation->parser;
    if (parser->satisfied || parser->stopped)
        job_end(job, parser->satisfied ? SL_FINISH_END_OF_TEXT : SL_FINISH_STOP_STRING);
}

static bool add_text(struct job *job, sl_token token)
{
    const struct tokenizer *tokenizer = job->engine->tokenizer;
    size_t length = 0;
    bool hidden = tokenizer_is_hidden(tokenizer, token) && !is_markup(job, token);
    const char *piece = hidden ? "" : tokenizer_piece(tokenizer, token, &length);
    size_t skip = job->generation->fresh_text && job->generation->tokens.count == 1 && length &&
                  *piece == ' ' && tokenizer_prefixes_space(tokenizer);
    return utf8_stream_add(&job->characters, piece + skip, length - skip, job->error) &&
           parse_characters(job);
}

bool job_emit(struct job *job, sl_token token, const float *logits)
{
    const struct budget *budget = &job->engine->budget;
    struct generation *g = job->generation;
    const sl_request *request = g->request;
    if (!ARRAY_PUSH(&g->tokens, token, job->error) || !ARRAY_PUSH(&job->text, token, job->error) ||
        !penalties_note(&job->sampling, &job->mentions, token, true, job->error))
        return false;
    if (g->tokens.count == 1)
        job->first_token = os_seconds();
    if (request->on_logits && !request->on_logits(request->context, logits, budget->blueprint->vocabulary))
        return job_end(job, SL_FINISH_CANCELLED);
    if (job_ends_reply(job, token))
        return job_end(job, SL_FINISH_END_OF_TEXT);
    if (g->on_token && !g->on_token(g->context, token, logits, budget->blueprint->vocabulary))
        return job_end(job, SL_FINISH_CANCELLED);
    if (!add_text(job, token))
        return false;
    end_if_parsed(job);
    if (!job->ended && g->tokens.count == request->max_tokens)
        job_end(job, SL_FINISH_MAX_TOKENS);
    if (!job->ended && job->text.count >= budget->context_window)
        job_end(job, SL_FINISH_CONTEXT_FULL);
    if (!job->ended && g->on_output && !g->on_output(g->context))
        job_end(job, SL_FINISH_CANCELLED);
    return true;
}

bool job_flush(struct job *job)
{
    struct generation *g = job->generation;
    bool cancelled = g->result.finish == SL_FINISH_CANCELLED;
    if (!cancelled && !(utf8_stream_finish(&job->characters, job->error) && parse_characters(job)))
        return false;
    if (!parser_finish(&g->parser, g->result.finish != SL_FINISH_END_OF_TEXT, job->error))
        return false;
    if (!cancelled && !g->failed)
        end_if_parsed(job);
    return true;
}
