/* Follows a reply as the engine makes it, and has the dialect write it. */
#include "server/exchange.h"

#include "base/os.h"

#include <stdio.h>
#include <stdlib.h>

/* For each byte of a reply, in the parser and as JSON; and for each log probability as JSON. */
enum { REPLY_COPIES = 12, SCORE_BYTES = 256 };

static const double HANGUP_CHECK_SECONDS = 0.1;

static bool submit(struct exchange *x)
{
    struct request *request = x->request;
    struct ticket *ticket = &x->ticket;
    ticket->host = &request->server->host;
    ticket->account = &request->held;
    ticket->request = x->ask.request;
    ticket->rivals = x->ask.rivals;
    ticket->hashes_logits = x->ask.hashes_logits;
    ticket->generation.plain = x->ask.plain;
    ticket->generation.request = &ticket->request;
    if (ticket->generation.prompt.count > x->loaded->prompt_limit) {
        request->dialect->refuse_length(ticket->generation.prompt.count, x->loaded->prompt_limit,
                                        &request->fault.error);
        return false;
    }
    return engine_check(x->loaded->engine, &ticket->generation, &request->fault.error) &&
           ticket_submit(ticket, &request->fault);
}

static void log_reply(const struct exchange *x)
{
    const sl_result *r = x->result;
    char fork[64] = "";
    if (x->ticket.generation.fork)
        snprintf(fork, sizeof fork, ", differs from an earlier text after %zu", x->ticket.generation.fork);
    journal_note(&x->request->server->journal,
                 "%s: %zu prompt tokens (%zu cached%s) in %.2f s, %zu generated in %.2f s", x->request->path,
                 r->prompt_count, r->cached_tokens, fork, r->prefill_seconds, r->count, r->decode_seconds);
}

/* To a client, the budget's room is the context window. */
static enum ending ending_of(const struct exchange *x, sl_finish finish)
{
    if (finish == SL_FINISH_END_OF_TEXT || finish == SL_FINISH_STOP_STRING)
        return x->parser.calls ? ENDING_CALLS : x->stop ? ENDING_STOP : ENDING_TURN;
    return finish == SL_FINISH_MAX_TOKENS ? ENDING_LENGTH : ENDING_CONTEXT;
}

static bool conclude(struct exchange *x)
{
    struct fault *fault = &x->request->fault;
    struct generation *g = &x->ticket.generation;
    sl_finish finish = x->parser.satisfied ? SL_FINISH_END_OF_TEXT : g->result.finish;
    if (g->failed) {
        *fault = (struct fault){HTTP_FAILED, g->error};
        return false;
    }
    if (finish == SL_FINISH_CANCELLED)
        return REFUSE(fault, HTTP_UNAVAILABLE,
                      "the server shut down before the reply was finished; try again when it is back");
    if (x->ask.wants_no_reply) {
        finish = SL_FINISH_MAX_TOKENS;
        g->result.count = 0;
    }
    if (!parser_finish(&x->parser, finish != SL_FINISH_END_OF_TEXT, &fault->error))
        return false;
    x->result = &g->result;
    x->stop = finish == SL_FINISH_STOP_STRING && !x->parser.calls ? g->stop : NULL;
    x->ending = ending_of(x, finish);
    log_reply(x);
    return true;
}

static bool hold_reply(struct exchange *x, size_t new_bytes)
{
    size_t scores = (x->logprobs.count - x->logprobs_held) * (size_t)(x->ask.rivals + 2);
    x->logprobs_held = x->logprobs.count;
    return request_hold(x->request, REPLY_COPIES * new_bytes + SCORE_BYTES * scores);
}

/* Takes in what the engine has made. When that is all, `result` is set. */
static bool follow(struct exchange *x)
{
    struct fault *fault = &x->request->fault;
    if (request_abandoned(x->request))
        return REFUSE(fault, HTTP_BAD_REQUEST, "the client left, so its request was cancelled");
    struct string text = {0};
    bool done = false;
    double wait = MIN(HANGUP_CHECK_SECONDS, x->request->server->options.heartbeat_seconds);
    bool ok = ticket_collect(&x->ticket, wait, &text, &x->logprobs, &done, fault) &&
              hold_reply(x, text.count) &&
              (x->ask.wants_no_reply || parser_add(&x->parser, text.items, text.count, &fault->error));
    free(text.items);
    if (!ok || x->parser.satisfied)
        x->ticket.abandoned = true;
    return ok && (!done || conclude(x));
}

static void write_news(struct exchange *x)
{
    const struct dialect *dialect = x->request->dialect;
    for (; x->part < x->parser.parts.count; x->part++) {
        const struct part *part = &x->parser.parts.items[x->part];
        if (!x->part_open && dialect->open_part)
            dialect->open_part(x, part);
        if (part->text.count > x->part_sent)
            dialect->add(x, part, part->text.items + x->part_sent, part->text.count - x->part_sent);
        x->part_open = part->state == PART_OPEN;
        x->part_sent = x->part_open ? part->text.count : 0;
        if (x->part_open)
            return;
        if (dialect->close_part)
            dialect->close_part(x, part);
    }
}

/* As a comment, which fits into any dialect's stream. */
static void write_progress(struct exchange *x)
{
    size_t progress = x->ticket.progress, prompt = x->ticket.generation.prompt.count;
    if (progress == x->progress_sent)
        return;
    x->progress_sent = progress;
    json_print(x->out, ": {'prompt_tokens':%zu,'read':%zu,'generated':%zu}\n\n", prompt,
               MIN(progress, prompt), (size_t)saturating_sub(progress, prompt));
}

static void fail_stream(struct exchange *x)
{
    struct request *request = x->request;
    journal_note(&request->server->journal, "%s: %s", request->path, request->fault.error.message);
    request->dialect->fail(x, &request->fault);
    x->over = true;
}

static void advance_stream(struct exchange *x)
{
    const struct dialect *dialect = x->request->dialect;
    if (!follow(x)) {
        fail_stream(x);
        return;
    }
    if (x->ask.streams_progress)
        write_progress(x);
    write_news(x);
    x->over = x->result != NULL;
    if (x->over)
        dialect->end(x);
    else if (!x->out->text.count &&
             os_seconds() - x->written_at >= x->request->server->options.heartbeat_seconds)
        dialect->beat(x);
}

size_t exchange_read(struct exchange *x, char *out, size_t size)
{
    struct string *text = &x->out->text;
    while (x->out_sent == text->count && !x->over && !x->out->failed) {
        x->out_sent = text->count = 0;
        advance_stream(x);
    }
    size_t count = x->out->failed ? 0 : MIN(size, text->count - x->out_sent);
    memcpy(out, text->items + x->out_sent, count);
    x->out_sent += count;
    x->written_at = os_seconds();
    return count;
}

/* All is checked before the first byte, and the first event does not wait for the engine. */
bool route_generate(struct request *request)
{
    const struct dialect *dialect = request->dialect;
    struct exchange *x = exchange_prepare(request);
    if (!x)
        return false;
    bool ok = submit(x);
    request->streams =
        x->ask.streams &&
        (ok || (dialect->refuses_length_in_stream && request->fault.error.status == SL_ERROR_CONTEXT));
    if (request->streams) {
        dialect->begin(x);
        if (!ok)
            fail_stream(x);
        return true;
    }
    while (ok && !x->result)
        ok = follow(x);
    if (ok)
        dialect->write_reply(x);
    return ok;
}
