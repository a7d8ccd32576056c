/* From a request's JSON to its prompt. */
#include "base/os/os.h"
#include "server/backlog.h"
#include "server/response.h"
#include "server/switching.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { TEMPLATE_BYTES = 512 * KIB }; /* its own syntax tree and words */

static bool copy_token_ids(const json_object *ids, size_t vocabulary, struct tokens *out, sl_error *error)
{
    for (size_t i = 0; i < json_length(ids); i++) {
        const json_object *id = json_object_array_get_idx(ids, i);
        if (!json_object_is_type(id, json_type_int) || (uint64_t)json_object_get_int64(id) >= vocabulary)
            return FAIL(error, SL_ERROR_ARGUMENT,
                        "item %zu of prompt is no token of this model; give one string, or ids below %zu", i,
                        vocabulary);
        if (!ARRAY_PUSH(out, json_object_get_int(id), error))
            return false;
    }
    return true;
}

/* The server's settings are for what the request leaves out. */
static bool fill_task(struct exchange *x, sl_error *error)
{
    struct task *task = &x->ticket.task;
    api_request_move_to_task(&x->req, x->loaded->order.thinking, x->loaded->order.effort, task);
    return !task->is_tokenized ||
           copy_token_ids(x->req.raw_prompt, x->loaded->engine->planner.layout->vocab_size,
                          &task->generation.prompt, error);
}

static bool hold_for_request(void *request, uint64_t bytes)
{
    return request_hold(request, bytes);
}

/* But for its tools, a conversation takes no more than the tree that it is read from. */
static bool read_ask(struct exchange *x)
{
    struct http_request *request = x->request;
    uint64_t copy = request->held;
    if (!request_hold(request, copy))
        return false;
    request->protocol->read(&x->req);
    request_let_go(request, copy);
    return !x->req.fields.failed;
}

/* A template may do anything, so one that runs out of room gets half as much again, while the share lasts. */
static bool tokenize_within_share(struct exchange *x, uint64_t estimate)
{
    struct http_request *request = x->request;
    uint64_t *room = &x->ticket.task.conversation.room;
    for (uint64_t more = estimate + TEMPLATE_BYTES; request_hold(request, more); more = *room / 2) {
        *room += more;
        if (task_prepare(&x->ticket.task, x->loaded->model, &request->fault.error))
            return true;
        if (request->fault.error.status != SL_ERROR_BUDGET)
            break;
    }
    return false;
}

static bool make_prompt(struct exchange *x)
{
    struct http_request *request = x->request;
    if (!fill_task(x, &request->fault.error))
        return false;
    struct task_work work = task_estimate(&x->ticket.task, x->loaded->model);
    uint64_t before = request->held;
    bool ok = request_hold(request, work.variables) && tokenize_within_share(x, work.text);
    request_let_go(request, request->held - before);
    return ok && request_hold(request, sizeof *x + task_prompt_bytes(&x->ticket.task));
}

struct exchange *exchange_prepare(struct http_request *request)
{
    sl_server *server = request->server;
    bool has_body = request->json || FAIL(&request->fault.error, SL_ERROR_ARGUMENT,
                                          "the request has no body; send a JSON object");
    struct exchange *x = request->exchange = has_body ? allocate(1, sizeof *x, &request->fault.error) : NULL;
    if (!x)
        return NULL;
    *x = (struct exchange){request,
                           switching_acquire(request, json_string(request->json, "model")),
                           {{.error = &request->fault.error},
                            request->json,
                            &server->log,
                            hold_for_request,
                            request,
                            .params = SL_REQUEST_INIT,
                            .top_logprobs = -1},
                           .created = (size_t)time(NULL),
                           .out = &request->reply};
    snprintf(x->id, sizeof x->id, "%016" PRIx64, os_random());
    pthread_mutex_lock(&server->preparing);
    bool ok = x->loaded && read_ask(x) && make_prompt(x);
    pthread_mutex_unlock(&server->preparing);
    return ok ? x : NULL;
}

bool route_count_tokens(struct http_request *request)
{
    const struct exchange *x = exchange_prepare(request);
    if (x)
        json_print(&request->reply, "{'input_tokens':%zu}", x->ticket.task.generation.prompt.count);
    return x != NULL;
}

void exchange_settle(struct exchange *x)
{
    ticket_close(&x->ticket);
    transcript_free(&x->transcript);
    api_request_free(&x->req);
    free(x->logprobs.items);
}

void exchange_free(struct exchange *x)
{
    if (x && x->loaded) {
        backlog_release(&x->ticket);
        host_release(&x->request->server->host);
    }
    free(x);
}
