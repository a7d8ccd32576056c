/* Follows a reply as the engine makes it, and has the dialect write it. */
#include "server/response.h"

#include "base/os/os.h"

#include <stdio.h>
#include <stdlib.h>

static const double HANGUP_CHECK_SECONDS = 0.1;

static bool submit(struct exchange *x)
{
    struct http_request *request = x->request;
    struct ticket *ticket = &x->ticket;
    struct generation *generation = &ticket->task.generation;
    ticket->host = &request->server->host;
    ticket->account = &request->held;
    ticket->top_logprobs = x->req.top_logprobs;
    ticket->keeps_scores = !x->req.streams || request->protocol->repeats_scores;
    ticket->is_mute = x->req.wants_no_reply;
    ticket->hashes_logits = x->req.hashes_logits;
    if (generation->prompt.count > x->loaded->prompt_limit) {
        request->protocol->refuse_length(generation->prompt.count, x->loaded->prompt_limit,
                                         &request->fault.error);
        return false;
    }
    return engine_check(x->loaded->engine, generation, &request->fault.error) &&
           ticket_submit(ticket, &request->fault);
}

static void log_reply(const struct exchange *x)
{
    const sl_result *r = x->result;
    char fork[64] = "";
    if (x->ticket.task.generation.fork)
        snprintf(fork, sizeof fork, ", differs from an earlier text after %zu",
                 x->ticket.task.generation.fork);
    log_note(&x->request->server->log,
             "%s: %zu prompt tokens (%zu cached%s) in %.2f s, %zu generated in %.2f s", x->request->path,
             r->prompt_count, r->cached_tokens, fork, r->prefill_seconds, r->count, r->decode_seconds);
}

/* To a client, the budget's room is the context window. */
static enum ending ending_of(const struct exchange *x, sl_finish finish)
{
    if (finish == SL_FINISH_END_OF_TEXT || finish == SL_FINISH_STOP_STRING)
        return x->transcript.calls ? ENDING_CALLS : x->stop ? ENDING_STOP : ENDING_TURN;
    return finish == SL_FINISH_MAX_TOKENS ? ENDING_LENGTH : ENDING_CONTEXT;
}

static bool conclude(struct exchange *x)
{
    struct http_error *fault = &x->request->fault;
    struct generation *g = &x->ticket.task.generation;
    sl_finish finish = g->result.finish;
    if (finish == SL_FINISH_BUDGET_FULL) {
        json_next(&x->req.warnings);
        json_print(&x->req.warnings, "%s", g->error.message);
        log_note(&x->request->server->log, "%s: %s", x->request->path, g->error.message);
    } else if (g->failed) {
        *fault = (struct http_error){HTTP_FAILED, g->error};
        return false;
    }
    if (finish == SL_FINISH_CANCELLED)
        return REFUSE(fault, HTTP_UNAVAILABLE,
                      "the server shut down before the reply was finished; try again when it is back");
    if (x->req.wants_no_reply) {
        finish = SL_FINISH_MAX_TOKENS;
        g->result.count = 0;
    }
    x->result = &g->result;
    x->stop = finish == SL_FINISH_STOP_STRING && !x->transcript.calls ? g->parser.stopped : NULL;
    x->ending = ending_of(x, finish);
    log_reply(x);
    return true;
}

/* Takes in a slice of what the engine has made. When that is all, `result` is set. */
static bool follow(struct exchange *x)
{
    struct http_error *fault = &x->request->fault;
    if (request_abandoned(x->request))
        return REFUSE(fault, HTTP_BAD_REQUEST, "the client left, so its request was cancelled");
    bool done = false;
    double wait = MIN(HANGUP_CHECK_SECONDS, x->request->server->options.heartbeat_seconds);
    if (!ticket_collect(&x->ticket, wait, &x->transcript, &x->logprobs, &done, fault))
        return false;
    return !done || conclude(x);
}

static void write_news(struct exchange *x)
{
    const struct protocol *protocol = x->request->protocol;
    for (; x->part < x->transcript.parts.count; x->part++) {
        const struct part *part = &x->transcript.parts.items[x->part];
        if (!x->part_open && protocol->open_part)
            protocol->open_part(x, part);
        if (part->text.count > x->part_sent)
            protocol->add(x, part, part->text.items + x->part_sent, part->text.count - x->part_sent);
        x->part_open = part->state == PART_OPEN;
        x->part_sent = x->part_open ? part->text.count : 0;
        if (x->part_open)
            return;
        if (protocol->close_part)
            protocol->close_part(x, part);
    }
}

/* As a comment, which fits into any dialect's stream. */
static void write_progress(struct exchange *x)
{
    size_t progress = x->ticket.progress, prompt = x->ticket.task.generation.prompt.count;
    if (progress == x->progress_sent)
        return;
    x->progress_sent = progress;
    json_print(x->out, ": {'prompt_tokens':%zu,'read':%zu,'generated':%zu}\n\n", prompt,
               MIN(progress, prompt), (size_t)saturating_sub(progress, prompt));
}

static void fail_stream(struct exchange *x)
{
    struct http_request *request = x->request;
    log_note(&request->server->log, "%s: %s", request->path, request->fault.error.message);
    request_redact(request);
    request->protocol->fail(x, &request->fault);
    x->over = true;
}

static void advance_stream(struct exchange *x)
{
    const struct protocol *protocol = x->request->protocol;
    if (!follow(x)) {
        fail_stream(x);
        return;
    }
    if (x->req.streams_progress)
        write_progress(x);
    write_news(x);
    x->over = x->result != NULL;
    /* Text that is held back must not hold back its log probabilities too, which go out with a heartbeat. */
    bool owes_scores = !x->ticket.keeps_scores && x->logprobs.count - x->logprobs_sent >= SLICE_SCORES;
    bool silent =
        !x->out->text.count && os_seconds() - x->written_at >= x->request->server->options.heartbeat_seconds;
    if (x->over)
        protocol->end(x);
    else if (owes_scores || silent)
        protocol->beat(x);
    if (x->logprobs_sent == x->logprobs.count)
        x->logprobs_sent = x->logprobs.count = 0;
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
bool route_generate(struct http_request *request)
{
    const struct protocol *protocol = request->protocol;
    struct exchange *x = exchange_prepare(request);
    if (!x)
        return false;
    bool ok = submit(x);
    request->streams =
        x->req.streams &&
        (ok || (protocol->refuses_length_in_stream && request->fault.error.status == SL_ERROR_CONTEXT));
    if (request->streams) {
        protocol->begin(x);
        if (!ok)
            fail_stream(x);
        return true;
    }
    while (ok && !x->result)
        ok = follow(x);
    if (ok)
        protocol->write_reply(x);
    return ok;
}
