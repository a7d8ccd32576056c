/* From a request's JSON to its prompt. */
#include "base/os.h"
#include "server/exchange.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* For each byte of a conversation's text, the most that rendering and tokenizing it hold at once. */
enum { PROMPT_WORK = 40 };

static uint64_t text_bytes(const struct ask *ask)
{
    const struct conversation *conversation = &ask->conversation;
    struct json_writer tools = {0};
    json_write_value(&tools, conversation->tools);
    uint64_t bytes = tools.text.count + (uint64_t)json_object_get_string_len(ask->raw_prompt) +
                     json_length(ask->raw_prompt);
    free(tools.text.items);
    for (size_t i = 0; i < conversation->messages.count; i++) {
        const struct message *message = &conversation->messages.items[i];
        bytes += sizeof *message + message->text.count + message->reasoning.count;
        for (size_t call = 0; call < message->calls.count; call++)
            bytes += sizeof(struct call) + message->calls.items[call].arguments.count;
    }
    return bytes;
}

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

static bool tokenize(struct exchange *x, sl_error *error)
{
    const sl_model *model = x->loaded->model;
    struct generation *g = &x->ticket.generation;
    json_object *raw = x->ask.raw_prompt;
    g->terminator = NO_TOKEN;
    if (json_object_is_type(raw, json_type_array))
        return copy_token_ids(raw, x->loaded->engine->budget.blueprint->vocabulary, &g->prompt, error);
    if (raw)
        return api_raw_prompt(model, json_object_get_string(raw), (size_t)json_object_get_string_len(raw),
                              &g->prompt, error);

    struct conversation *conversation = &x->ask.conversation;
    if (!conversation->messages.count)
        return FAIL(error, SL_ERROR_ARGUMENT, "there are no messages; give at least one");
    if (!conversation->thinking && !conversation->effort)
        conversation->thinking = x->loaded->order.thinking;
    if (!conversation->effort)
        conversation->effort = x->loaded->order.effort;
    x->parser.one_call = x->ask.one_call;
    if (!chat_prompt(model->chat, conversation, &g->prompt, &x->parser, error))
        return false;
    g->terminator = chat_template_terminator(model->chat);
    g->markup = x->parser.syntax->markup;
    g->enders = x->parser.syntax->enders;
    g->fresh_text = !conversation->opening.count && conversation->tool_choice != TOOLS_REQUIRED;
    return true;
}

static bool make_prompt(struct exchange *x)
{
    struct request *request = x->request;
    request->dialect->read(&x->ask);
    uint64_t work = x->ask.fields.failed ? 0 : PROMPT_WORK * text_bytes(&x->ask);
    if (x->ask.fields.failed || !request_hold(request, work))
        return false;
    bool ok = tokenize(x, &request->fault.error);
    conversation_drop_messages(&x->ask.conversation);
    request_let_go(request, work);
    return ok &&
           request_hold(request, sizeof *x + 2 * sizeof(sl_token) * x->ticket.generation.prompt.capacity);
}

struct exchange *exchange_prepare(struct request *request)
{
    sl_server *server = request->server;
    bool has_body = request->json || FAIL(&request->fault.error, SL_ERROR_ARGUMENT,
                                          "the request has no body; send a JSON object");
    struct exchange *x = request->exchange = has_body ? allocate(1, sizeof *x, &request->fault.error) : NULL;
    if (!x)
        return NULL;
    *x = (struct exchange){request,
                           host_acquire(&server->host, &request->fault),
                           {{.error = &request->fault.error},
                            request->json,
                            &server->journal,
                            .request = SL_REQUEST_INIT,
                            .rivals = -1},
                           .created = (size_t)time(NULL),
                           .out = &request->reply};
    snprintf(x->id, sizeof x->id, "%016" PRIx64, os_random());
    pthread_mutex_lock(&server->preparing);
    bool ok = x->loaded && make_prompt(x);
    pthread_mutex_unlock(&server->preparing);
    return ok ? x : NULL;
}

bool route_count_tokens(struct request *request)
{
    const struct exchange *x = exchange_prepare(request);
    if (x)
        json_print(&request->reply, "{'input_tokens':%zu}", x->ticket.generation.prompt.count);
    return x != NULL;
}

void exchange_free(struct exchange *x)
{
    if (!x)
        return;
    ticket_close(&x->ticket);
    if (x->loaded)
        host_release(&x->request->server->host);
    parser_free(&x->parser);
    ask_free(&x->ask);
    free(x->logprobs.items);
    free(x);
}
