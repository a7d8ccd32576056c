/* A line of a batch file, read by the server's dialects and run in a session, with no server. */
#include "sluice_batch.h"

#include "api/resolve.h"
#include "api/turn.h"
#include "base/json/escapes.h"
#include "base/json/size.h"
#include "base/path.h"
#include "hub/hub.h"
#include "hub/modelfile.h"
#include "server/response.h"

#include <stdlib.h>

enum {
    /* For each byte of a line: our copy, json-c's string, and its parser's growing copy of that. */
    TEXT_COPIES = 4,
    LIGHT_BYTES = MIB,
    CATALOG_BYTES = 16 * MIB, /* for the headers of a model that a line names */
};

/* A line that is being read, and the memory that the session holds for it. */
struct reading {
    struct api_request req;
    sl_session *session;
    uint64_t held;
};

static uint64_t parsing_bytes(struct text_span text)
{
    struct string json = {(char *)text.start, .count = span_length(text)};
    return json_tree_bytes(&json) + TEXT_COPIES * json.count;
}

/* A line's id */

static char *id_by_parsing(struct text_span line, const char *name, sl_error *error)
{
    json_object *object = json_parse_object(line.start, span_length(line), name, error);
    const char *id = json_object_to_json_string_ext(json_member(object, "custom_id"), JSON_C_TO_STRING_PLAIN);
    char *copy = object ? string_format(error, "%s", id ? id : "null") : NULL;
    json_object_put(object);
    return copy;
}

static char *id_by_scanning(struct text_span line, const char *name, sl_error *error)
{
    struct json_scan scan = json_scan_start(line, '{');
    struct text_span id = {0};
    for (struct text_span key, value; json_scan_next(&scan, &key, &value);)
        if (json_scan_is(key, "custom_id"))
            id = value;
    if (scan.failed)
        error_set(error, SL_ERROR_FORMAT, "%s is not a JSON object; correct or replace it", name);
    else if (!id.start)
        return string_format(error, "null");
    else if (parsing_bytes(id) > LIGHT_BYTES)
        error_set(error, SL_ERROR_ARGUMENT, "%s has a custom_id of %zu bytes; give a short string", name,
                  span_length(id));
    else
        return string_format(error, "%.*s", (int)span_length(id), id.start);
    return NULL;
}

/* Only parsing checks the whole line, so it is preferred where its tree is small. */
char *sl_batch_line_id(const char *line, size_t length, const char *name, sl_error *error)
{
    struct text_span text = {line, line + length};
    return parsing_bytes(text) <= LIGHT_BYTES ? id_by_parsing(text, name, error)
                                              : id_by_scanning(text, name, error);
}

/* A line's request */

static bool hold(void *payer, uint64_t bytes)
{
    struct reading *reading = payer;
    sl_error *error = reading->req.fields.error;
    if (session_hold(reading->session, bytes, error)) {
        reading->held += bytes;
        return true;
    }
    return FAIL(error, SL_ERROR_BUDGET,
                "the request takes at least %s to read, and the budget has no room for that; shorten it or "
                "raise the budget",
                size_text(reading->held + bytes).text);
}

/* A path may lead to our model by another shard, or to a folder that holds no model at all. Two of Ollama's
 * models may share their weights, and differ in their settings. */
static bool is_another_model(const char *name, const char *path, const struct catalog *ours)
{
    sl_error cause;
    struct catalog *named = api_catalog(name, path, NULL, CATALOG_BYTES, &cause);
    if (!named)
        return cause.status == SL_ERROR_BUDGET || cause.status == SL_ERROR_UNSUPPORTED;
    bool another = named->file_count && !(path_is_same_file(named->files->path, ours->files->path) &&
                                          json_object_equal(named->settings, ours->settings));
    catalog_close(named);
    return another;
}

/* A name that means nothing on this machine, such as gpt-4o, stands for whichever model runs. */
static bool check_model(sl_session *session, const char *name, sl_error *error)
{
    const sl_model *ours = session->model;
    char *path =
        *name && !is(name, ours->name) ? hub_resolve(name, HUB_CACHE_ONLY, NULL, &(sl_error){0}) : NULL;
    bool ok = !path ||
              (path_is_same_file(path, ours->path) && !json_member(ours->catalog->settings, MODELFILE_KEY));
    if (!ok && session_hold(session, CATALOG_BYTES, error)) {
        ok = !is_another_model(name, path, ours->catalog) ||
             FAIL(error, SL_ERROR_ARGUMENT,
                  "model is '%.200s', which is not the one that this batch runs; give that model a batch of "
                  "its own, or leave model out",
                  name);
        session_let_go(session, CATALOG_BYTES);
    }
    free(path);
    return ok;
}

static const struct protocol *dialect_of(const char *path, sl_error *error)
{
    const struct protocol *protocol = is(path, "/v1/chat/completions") ? &openai_chat_protocol
                                      : is(path, "/v1/completions")    ? &openai_completions_protocol
                                      : is(path, "/v1/responses")      ? &openai_responses_protocol
                                      : is(path, "/v1/messages")       ? &anthropic_protocol
                                                                       : NULL;
    if (!protocol)
        error_set(
            error, SL_ERROR_ARGUMENT,
            "the url '%.60s' makes no text; give /v1/chat/completions, /v1/completions, /v1/responses or "
            "/v1/messages",
            path);
    return protocol;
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
static void keep_defaults(struct api_request *req, const sl_request *defaults)
{
    sl_request *request = &req->params;
    if (!req->sets_seed)
        request->seed = defaults->seed;
    if (req->raw_prompt && defaults->max_tokens && !req->sets_limit)
        request->max_tokens = defaults->max_tokens;
    if (!request->stop_count) {
        request->stop = defaults->stop;
        request->stop_count = defaults->stop_count;
    }
}

static bool read_body(const struct protocol *protocol, struct api_request *req, struct task *task)
{
    req->params = task->params;
    req->params.stop_count = 0;
    protocol->read(req);
    api_request_refuse_if(req, json_object_is_type(req->raw_prompt, json_type_array),
                          "a prompt of token ids");
    api_request_refuse_if(req, req->top_logprobs >= 0, "logprobs in a batch");
    api_request_refuse_if(req, req->hashes_logits, "logits_hash in a batch");
    api_request_refuse_if(req, req->wants_no_reply, "a max_tokens of 0 in a batch");
    if (req->fields.failed)
        return false;
    keep_defaults(req, &task->params);
    api_request_move_to_task(req, task->conversation.thinking, task->conversation.effort, task);
    return true;
}

static bool submit(struct reading *reading, const json_object *line, const sl_turn *turn, sl_error *error)
{
    struct api_request *req = &reading->req;
    const char *url = field_text(&req->fields, line, "url", "/v1/chat/completions");
    req->body = field_needed(&req->fields, line, "body", json_type_object);
    const char *model = field_text(&req->fields, req->body, "model", "");
    const struct protocol *protocol = req->fields.failed ? NULL : dialect_of(url, error);
    if (!protocol || !check_model(reading->session, model, error))
        return false;
    struct turn *queued = turn_create(reading->session, turn, error);
    /* But for its tools, a conversation takes no more than the tree that it is read from. */
    if (queued && hold(reading, reading->held) && read_body(protocol, req, &queued->task))
        return turn_queue(queued, error);
    turn_free(queued);
    return false;
}

bool sl_session_submit_json(sl_session *session, const char *line, size_t length, const sl_turn *turn,
                            sl_error *error)
{
    struct server_log log = {PTHREAD_MUTEX_INITIALIZER, .observer = session->observer};
    struct reading reading = {
        {{.error = error}, .log = &log, .hold = hold, .payer = &reading, .top_logprobs = -1},
        .session = session};
    json_object *object = hold(&reading, parsing_bytes((struct text_span){line, line + length}))
                              ? parse(line, length, error)
                              : NULL;
    bool ok = object && submit(&reading, object, turn, error);
    api_request_free(&reading.req);
    json_object_put(object);
    session_let_go(session, reading.held);
    return ok;
}
