/* A line of an OpenAI batch file: its id, and its request, which a protocol reads and a session runs. */
#include "sluice_batch.h"

#include "api/model.h"
#include "api/resolve.h"
#include "api/turn.h"
#include "base/arith.h"
#include "base/file.h"
#include "base/json/json.h"
#include "base/ledger.h"
#include "hub/hub.h"
#include "protocol/response.h"

#include <stdlib.h>

enum {
    /* For each byte of a line: our copy, json-c's string, and its parser's growing copy of that. */
    TEXT_COPIES = 4,
    ID_PARSING_BYTES = MIB,   /* the most that finding a line's id may take */
    CATALOG_BYTES = 16 * MIB, /* for the headers of a model that a line names */
};

/* A line that is being read, and the memory that the session holds for it. */
struct batch_line {
    struct api_request api;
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
    else if (parsing_bytes(id) > ID_PARSING_BYTES)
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
    return parsing_bytes(text) <= ID_PARSING_BYTES ? id_by_parsing(text, name, error)
                                                   : id_by_scanning(text, name, error);
}

/* A line's request */

static bool hold(void *payer, uint64_t bytes)
{
    struct batch_line *line = payer;
    sl_error *error = line->api.fields.error;
    if (session_hold(line->session, bytes, error)) {
        line->held += bytes;
        return true;
    }
    return FAIL(error, SL_ERROR_BUDGET,
                "the request takes at least %s to read, and the budget has no room for that; shorten it or "
                "raise the budget",
                size_text(line->held + bytes).text);
}

/* A path may lead to our model by another shard, or to a folder that holds no model at all. Two of Ollama's
 * models may share their weights, and differ in their Modelfiles. */
static bool is_another_model(const char *name, const char *path, const struct catalog *ours)
{
    sl_error cause;
    struct catalog *named = api_catalog(name, path, NULL, CATALOG_BYTES, &cause);
    if (!named)
        return cause.status == SL_ERROR_BUDGET || cause.status == SL_ERROR_UNSUPPORTED;
    bool another = named->file_count && !(path_is_same_file(named->files->path, ours->files->path) &&
                                          json_object_equal(named->modelfile, ours->modelfile));
    catalog_close(named);
    return another;
}

/* A name that means nothing on this machine, such as gpt-4o, stands for whichever model runs. */
static bool check_model(sl_session *session, const char *name, sl_error *error)
{
    const sl_model *ours = session->model;
    char *path = *name && !text_equals(name, ours->name)
                     ? hub_resolve(name, HUB_CACHE_ONLY, NULL, &(sl_error){0})
                     : NULL;
    bool ok = !path || (path_is_same_file(path, ours->path) && !ours->catalog->modelfile);
    if (!ok && session_hold(session, CATALOG_BYTES, error)) {
        ok = !is_another_model(name, path, ours->catalog) ||
             FAIL(error, SL_ERROR_ARGUMENT,
                  "model is '%.200s', which is not the one that this batch runs; give that model a batch of "
                  "its own, or leave model out",
                  name);
        session_release(session, CATALOG_BYTES);
    }
    free(path);
    return ok;
}

static const struct protocol *protocol_for(const char *url, sl_error *error)
{
    if (text_equals(url, "/v1/chat/completions"))
        return &openai_chat_protocol;
    if (text_equals(url, "/v1/completions"))
        return &openai_completions_protocol;
    if (text_equals(url, "/v1/responses"))
        return &openai_responses_protocol;
    if (text_equals(url, "/v1/messages"))
        return &anthropic_protocol;
    error_set(error, SL_ERROR_ARGUMENT,
              "the url '%.60s' makes no text; give /v1/chat/completions, /v1/completions, /v1/responses or "
              "/v1/messages",
              url);
    return NULL;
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

/* The protocols have defaults of their own for these settings, but a batch wants the turn's. */
static void keep_defaults(struct api_request *api, const sl_request *defaults)
{
    sl_request *params = &api->params;
    if (!api->sets_seed)
        params->seed = defaults->seed;
    if (api->raw_prompt && defaults->max_tokens && !api->sets_limit)
        params->max_tokens = defaults->max_tokens;
    if (!params->stop_count) {
        params->stop = defaults->stop;
        params->stop_count = defaults->stop_count;
    }
}

static bool read_body(const struct protocol *protocol, struct api_request *api, struct task *task)
{
    api->params = task->params;
    api->params.stop_count = 0;
    protocol->read(api);
    api_request_refuse_if(api, json_object_is_type(api->raw_prompt, json_type_array),
                          "a prompt of token ids");
    api_request_refuse_if(api, api->top_logprobs >= 0, "logprobs in a batch");
    api_request_refuse_if(api, api->hashes_logits, "logits_hash in a batch");
    api_request_refuse_if(api, api->prefill_only, "a max_tokens of 0 in a batch");
    if (api->fields.failed)
        return false;
    keep_defaults(api, &task->params);
    task_take_request(task, api, task->conversation.thinking, task->conversation.effort);
    return true;
}

static bool submit(struct batch_line *line, const json_object *json, const sl_turn *turn, sl_error *error)
{
    struct api_request *api = &line->api;
    const char *url = field_text(&api->fields, json, "url", "/v1/chat/completions");
    api->body = field_needed(&api->fields, json, "body", json_type_object);
    const char *model = field_text(&api->fields, api->body, "model", "");
    const struct protocol *protocol = api->fields.failed ? NULL : protocol_for(url, error);
    if (!protocol || !check_model(line->session, model, error))
        return false;
    struct turn *queued = turn_create(line->session, turn, error);
    /* Apart from its tools, a conversation takes no more memory than the JSON that it is read from. */
    if (queued && hold(line, line->held) && read_body(protocol, api, &queued->task))
        return turn_queue(queued, error);
    turn_free(queued);
    return false;
}

static void warn(void *observer, const char *line)
{
    observer_notice(observer, "%s", line);
}

bool sl_session_submit_json(sl_session *session, const char *line, size_t length, const sl_turn *turn,
                            sl_error *error)
{
    struct batch_line pending = {.session = session};
    pending.api = (struct api_request){.fields.error = error,
                                       .warn = warn,
                                       .log = &session->observer,
                                       .hold = hold,
                                       .payer = &pending,
                                       .top_logprobs = -1};
    json_object *json = NULL;
    if (hold(&pending, parsing_bytes((struct text_span){line, line + length})))
        json = parse(line, length, error);
    bool ok = json && submit(&pending, json, turn, error);
    api_request_free(&pending.api);
    json_object_put(json);
    session_release(session, pending.held);
    return ok;
}
