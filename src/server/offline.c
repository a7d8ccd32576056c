/* A line of a batch file, read by the server's dialects and run in a session, with no server. */
#include "api/turn.h"
#include "base/json_escapes.h"
#include "server/exchange.h"

#include <stdlib.h>

/* For each byte of a conversation of short messages, what json-c takes. */
enum { TREE_WORK = 32 };

static const struct dialect *dialect_of(const char *path, sl_error *error)
{
    const struct dialect *dialect = is(path, "/v1/chat/completions") ? &chat_dialect
                                    : is(path, "/v1/completions")    ? &completions_dialect
                                    : is(path, "/v1/responses")      ? &responses_dialect
                                    : is(path, "/v1/messages")       ? &messages_dialect
                                                                     : NULL;
    if (!dialect)
        error_set(
            error, SL_ERROR_ARGUMENT,
            "the url '%.60s' makes no text; give /v1/chat/completions, /v1/completions, /v1/responses or "
            "/v1/messages",
            path);
    return dialect;
}

static json_object *parse(const char *line, size_t length, sl_error *error)
{
    struct string text = {0};
    json_object *object =
        string_append(&text, line, length, error) && json_decode_wide_escapes(&text, "the request", error)
            ? json_parse_object(text.items, text.count, "the request", error)
            : NULL;
    free(text.items);
    return object;
}

/* The dialects have defaults of their own for these, where the turn's are wanted. */
static void keep_defaults(struct ask *ask, const struct task *task)
{
    const sl_request *defaults = &task->request;
    sl_request *request = &ask->request;
    json_object *seed = json_member(ask->body, "seed");
    if (!seed || json_object_get_int64(seed) == -1)
        request->seed = defaults->seed;
    if (!json_member(ask->body, "presence_penalty"))
        request->presence_penalty = defaults->presence_penalty;
    if (!json_member(ask->body, "frequency_penalty"))
        request->frequency_penalty = defaults->frequency_penalty;
    if (ask->raw_prompt && defaults->max_tokens && !json_member(ask->body, "max_tokens"))
        request->max_tokens = defaults->max_tokens;
    if (!request->stop_count) {
        request->stop = defaults->stop;
        request->stop_count = defaults->stop_count;
    }
    if (!ask->conversation.thinking && !ask->conversation.effort)
        ask->conversation.thinking = task->conversation.thinking;
    if (!ask->conversation.effort)
        ask->conversation.effort = task->conversation.effort;
}

/* The task then points into the ask and its body. */
static bool read_body(const struct dialect *dialect, struct ask *ask, struct task *task)
{
    ask->request = task->request;
    ask->request.stop_count = 0;
    dialect->read(ask);
    ask_refuse_if(ask, json_object_is_type(ask->raw_prompt, json_type_array), "a prompt of token ids");
    if (ask->fields.failed)
        return false;
    if (ask->rivals >= 0)
        ask_warn(ask, "the field", "logprobs");
    keep_defaults(ask, task);
    task->request = ask->request;
    task->generation.parser.one_call = ask->one_call;
    task->raw = json_object_get_string(ask->raw_prompt);
    task->raw_length = (size_t)json_object_get_string_len(ask->raw_prompt);
    task->conversation = ask->conversation;
    ask->conversation = (struct conversation){0};
    return true;
}

static bool submit(sl_session *session, const json_object *line, const sl_turn *turn, sl_error *error)
{
    struct journal journal = {PTHREAD_MUTEX_INITIALIZER, .observer = session->observer};
    struct ask ask = {{.error = error}, .journal = &journal, .rivals = -1};
    const char *url = field_text(&ask.fields, line, "url", "/v1/chat/completions");
    ask.body = field_needed(&ask.fields, line, "body", json_type_object);
    const struct dialect *dialect = ask.fields.failed ? NULL : dialect_of(url, error);
    struct turn *queued = dialect ? turn_create(session, turn, error) : NULL;
    bool ok = queued && read_body(dialect, &ask, &queued->task);
    if (ok)
        ok = turn_queue(queued, error);
    else
        turn_free(queued);
    ask_free(&ask);
    return ok;
}

bool sl_session_submit_json(sl_session *session, const char *line, size_t length, const sl_turn *turn,
                            sl_error *error)
{
    if (!session_hold(session, TREE_WORK * length, error))
        return false;
    json_object *object = parse(line, length, error);
    bool ok = object && submit(session, object, turn, error);
    json_object_put(object);
    session_let_go(session, TREE_WORK * length);
    return ok;
}
