/* From logits to text: sampling, detokenizing, and deciding where a reply ends. */
#include "base/os/os.h"
#include "engine/request.h"
#include "sample/softmax.h"

#include <string.h>

uint32_t request_rank(const struct engine_request *req, uint32_t depth, struct shortlist list,
                      struct scored_token *best, uint32_t wanted)
{
    struct penalty_history history = {.token_counts = &req->token_counts,
                                      .tokens = req->text.items,
                                      .length = req->text.count,
                                      .depth = depth};
    struct pool *pool = cpu_pool(req->engine->cpu);
    list.logits =
        penalties_apply(pool, &req->sampling, history, list.logits, list.count, req->engine->penalized);
    return sampler_rank(pool, &req->sampling, list, (uint32_t)req->text.count + depth,
                        req->engine->candidates, best, wanted);
}

bool request_sample(const struct engine_request *req, uint32_t row, const float **logits,
                    struct scored_token *best, uint32_t *count)
{
    const struct engine *engine = req->engine;
    const struct model_layout *layout = engine->planner.layout;
    bool needs_whole_row = req->generation->params->on_logits || req->generation->on_logprob;
    uint32_t needed = needs_whole_row ? 0 : sampler_needs(&req->sampling, *count);
    struct shortlist list = forward_shortlist(engine->model, req->first_logits + row, needed);
    *logits = list.tokens ? NULL : list.logits;
    *count = request_rank(req, 0, list, best, *count);
    if (!engine->device->check(engine->device, req->error))
        return false;
    return *count ||
           FAIL(req->error, SL_ERROR_FORMAT, "%s gives logits that are not numbers; download the model again",
                layout->catalog->path);
}

static bool is_spelled_in(const struct engine_request *req, const char *spellings, sl_token token)
{
    size_t length = 0;
    const char *piece = tokenizer_piece(req->engine->tokenizer, token, &length);
    return spellings && length && memmem(spellings, strlen(spellings), piece, length);
}

static bool is_markup(const struct engine_request *req, sl_token token)
{
    const struct tool_format *format = req->generation->parser.format;
    return format && is_spelled_in(req, format->markup, token);
}

/* A hidden token never reaches the text in which stop strings are looked for. */
static bool is_hidden_stop(const struct engine_request *req, sl_token token)
{
    if (!tokenizer_is_hidden(req->engine->tokenizer, token))
        return false;
    const sl_request *params = req->generation->params;
    size_t length = 0;
    const char *piece = tokenizer_piece(req->engine->tokenizer, token, &length);
    for (size_t i = 0; i < params->stop_count; i++)
        if (strlen(params->stop[i]) == length && memcmp(params->stop[i], piece, length) == 0)
            return true;
    return false;
}

bool request_ends_reply(const struct engine_request *req, sl_token token)
{
    const struct tokenizer *tokenizer = req->engine->tokenizer;
    const struct tool_format *format = req->generation->parser.format;
    if (token == req->generation->terminator || tokenizer_ends_reply(tokenizer, token) ||
        is_hidden_stop(req, token))
        return !is_markup(req, token);
    return format && tokenizer_is_control(tokenizer, token) && is_spelled_in(req, format->end_tokens, token);
}

static bool parse_characters(struct engine_request *req)
{
    const struct string *text = &req->characters.text;
    return !text->count || parser_add(&req->generation->parser, text->items, text->count, req->error);
}

static void end_if_parsed(struct engine_request *req)
{
    const struct reply_parser *parser = &req->generation->parser;
    if (parser->call_limit_hit || parser->stopped)
        request_end(req, parser->call_limit_hit ? SL_FINISH_END_OF_TEXT : SL_FINISH_STOP_STRING);
}

static bool add_text(struct engine_request *req, sl_token token)
{
    const struct tokenizer *tokenizer = req->engine->tokenizer;
    size_t length = 0;
    bool hidden = tokenizer_is_hidden(tokenizer, token) && !is_markup(req, token);
    const char *piece = hidden ? "" : tokenizer_piece(tokenizer, token, &length);
    /* SentencePiece puts a space before a text's first word, which is not part of the reply. */
    bool is_first = req->generation->fresh_text && req->generation->tokens.count == 1;
    size_t skip = is_first && length && *piece == ' ' && tokenizer_prefixes_space(tokenizer) ? 1 : 0;
    return utf8_stream_add(&req->characters, piece + skip, length - skip, req->error) &&
           parse_characters(req);
}

static bool report_logprob(const struct engine_request *req, sl_token token, const float *logits)
{
    const struct generation *g = req->generation;
    struct logprob logprob = softmax_logprob(cpu_pool(req->engine->cpu), token, logits,
                                             req->engine->planner.layout->vocab_size, g->top_logprobs);
    return g->on_logprob(g->context, &logprob);
}

bool request_emit(struct engine_request *req, sl_token token, const float *logits)
{
    const struct planner *planner = &req->engine->planner;
    struct generation *g = req->generation;
    const sl_request *params = g->params;
    if (!ARRAY_PUSH(&g->tokens, token, req->error) || !ARRAY_PUSH(&req->text, token, req->error) ||
        !penalties_note(&req->sampling, &req->token_counts, token, true, req->error))
        return false;
    if (g->tokens.count == 1)
        req->first_token_at = os_seconds();
    if (params->on_logits && !params->on_logits(params->context, logits, planner->layout->vocab_size))
        return request_end(req, SL_FINISH_CANCELLED);
    if (request_ends_reply(req, token))
        return request_end(req, SL_FINISH_END_OF_TEXT);
    if (g->on_logprob && !report_logprob(req, token, logits))
        return request_end(req, SL_FINISH_CANCELLED);
    if (!add_text(req, token))
        return false;
    end_if_parsed(req);
    if (!req->ended && g->tokens.count == params->max_tokens)
        request_end(req, SL_FINISH_MAX_TOKENS);
    if (!req->ended && req->text.count >= planner->context_window)
        request_end(req, SL_FINISH_CONTEXT_FULL);
    if (!req->ended && g->on_output && !g->on_output(g->context))
        request_end(req, SL_FINISH_CANCELLED);
    return true;
}

bool request_flush(struct engine_request *req)
{
    struct generation *g = req->generation;
    bool cancelled = g->result.finish == SL_FINISH_CANCELLED;
    if (!cancelled && !(utf8_stream_finish(&req->characters, req->error) && parse_characters(req)))
        return false;
    if (!parser_finish(&g->parser, g->result.finish != SL_FINISH_END_OF_TEXT, req->error))
        return false;
    if (!cancelled && !g->failed)
        end_if_parsed(req);
    return true;
}
