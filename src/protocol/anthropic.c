/* Anthropic's Messages API. */
#include "base/arith.h"
#include "protocol/response.h"

/* Clients insist that a thinking block has a signature, and hand it back unread. */
#define SIGNATURE "c2x1aWNl"

static void drop_billing_line(struct string *text, size_t start)
{
    static const char billing[] = "x-anthropic-billing-header:";
    if (text->count == start || !text_starts_with(text->items + start, billing))
        return;
    const char *line_end = memchr(text->items + start, '\n', text->count - start);
    size_t rest = line_end ? (size_t)(line_end + 1 - text->items) : text->count;
    memmove(text->items + start, text->items + rest, text->count + 1 - rest);
    text->count -= rest - start;
}

static size_t trimmed_length(const char *text, size_t length)
{
    while (length && (text[length - 1] == '\n' || text[length - 1] == ' '))
        length--;
    return length;
}

static void drop_token_count(struct string *text)
{
    enum { LONGEST = 128 };
    size_t end = trimmed_length(text->items, text->count);
    if (!text_ends_with(text->items, end, "</total_tokens>"))
        return;
    for (size_t at = end; at > saturating_sub(end, LONGEST); at--)
        if (text_ends_with(text->items, at, "<total_tokens>")) {
            text->count = trimmed_length(text->items, at - strlen("<total_tokens>"));
            text->items[text->count] = '\0';
            return;
        }
}

/* A block may open with a billing line and end with a count of tokens. Both change with each request, and
 * would spoil the prefix cache. */
static void read_system(struct api_request *api, json_object *content)
{
    struct chat_message *message = api_request_add_message(api, ROLE_SYSTEM);
    for (size_t i = 0; message && i < MAX(json_length(content), 1); i++) {
        size_t start = message->text.count;
        json_object *block = field_item(&api->fields, content, i, "system");
        if (block)
            api_request_add_part(api, message, block);
        else
            api_request_add_content(api, message, content);
        drop_billing_line(&message->text, start);
        drop_token_count(&message->text);
    }
}

static void read_assistant(struct api_request *api, json_object *blocks)
{
    struct fields *f = &api->fields;
    struct chat_message *message = api_request_add_message(api, ROLE_ASSISTANT);
    json_object *block;
    for (size_t i = 0; (block = field_item(f, blocks, i, "content")); i++) {
        const char *type = field_needed_text(f, block, "type");
        if (text_equals(type, "thinking"))
            api_request_add_reasoning(api, message, field(f, block, "thinking", json_type_string));
        else if (text_equals(type, "tool_use"))
            api_request_add_call(api, message, field_text(f, block, "id", ""),
                                 field_needed_text(f, block, "name"), json_member(block, "input"));
        else if (!text_equals(type, "redacted_thinking"))
            api_request_add_part(api, message, block);
    }
}

/* Templates have no place for is_error, so it becomes a word. */
static void read_result(struct api_request *api, const json_object *block)
{
    struct chat_message *result =
        api_request_add_result(api, field_text(&api->fields, block, "tool_use_id", ""));
    if (result && field_flag(&api->fields, block, "is_error", false))
        api_request_append(api, &result->text, "Error: ");
    api_request_add_content(api, result, json_member(block, "content"));
}

/* Tool results come as blocks of the user's message, and become messages of their own. */
static void read_blocks(struct api_request *api, enum role role, json_object *blocks)
{
    struct fields *f = &api->fields;
    struct chat_message *message = NULL;
    json_object *block;
    for (size_t i = 0; (block = field_item(f, blocks, i, "content")); i++)
        if (text_equals(field_needed_text(f, block, "type"), "tool_result")) {
            read_result(api, block);
            message = NULL;
        } else {
            if (!message)
                message = api_request_add_message(api, role);
            api_request_add_part(api, message, block);
        }
}

static void read_message(struct api_request *api, const json_object *given)
{
    enum role role = api_request_read_role(api, given);
    json_object *content = api_request_read_content(api, given, role);
    if (role == ROLE_SYSTEM)
        read_system(api, content);
    else if (!json_length(content))
        api_request_add_content(api, api_request_add_message(api, role), content);
    else if (role == ROLE_ASSISTANT)
        read_assistant(api, content);
    else
        read_blocks(api, role, content);
}

static void read_tools(struct api_request *api)
{
    struct fields *f = &api->fields;
    json_object *tools = field(f, api->body, "tools", json_type_array), *tool;
    for (size_t i = 0; (tool = field_item(f, tools, i, "tools")); i++)
        if (text_equals(field_text(f, tool, "type", "custom"), "custom"))
            api_request_add_tool(api, field_needed_text(f, tool, "name"), tool, "input_schema");
        else
            api_request_warn(api, "a tool of the type", field_text(f, tool, "type", ""));

    json_object *choice = field(f, api->body, "tool_choice", json_type_object);
    const char *type = field_text(f, choice, "type", "auto");
    api->one_call = field_flag(f, choice, "disable_parallel_tool_use", false);
    if (text_equals(type, "tool") || text_equals(type, "any"))
        api_request_choose_tool(api, text_equals(type, "tool") ? field_needed_text(f, choice, "name") : "");
    else if (text_equals(type, "none"))
        api->conversation.tool_choice = TOOLS_NONE;
    else if (!text_equals(type, "auto"))
        fields_refuse(f, "tool_choice is of the type '%.40s'; give auto, any, tool or none", type);
}

/* The whole history is always read, which is what Claude Code's one edit asks for. */
static void read_context_edits(struct api_request *api)
{
    struct fields *f = &api->fields;
    json_object *edits = json_member(json_member(api->body, "context_management"), "edits"), *edit;
    for (size_t i = 0; (edit = field_item(f, edits, i, "edits")); i++)
        if (!text_equals(json_string(edit, "keep"), "all"))
            api_request_warn(api, "a context edit of the type", field_text(f, edit, "type", ""));
}

static void read_request(struct api_request *api)
{
    struct fields *f = &api->fields;
    if (json_member(api->body, "system"))
        read_system(api, json_member(api->body, "system"));
    json_object *messages = field_needed(f, api->body, "messages", json_type_array), *message;
    for (size_t i = 0; (message = field_item(f, messages, i, "messages")); i++)
        read_message(api, message);
    read_tools(api);
    read_context_edits(api);

    /* A limit of zero asks only that the prompt be cached. The engine always makes a token. */
    api->prefill_only = field_integer(f, api->body, "max_tokens", BETWEEN(-1, 0x1p53), 1) == 0;
    if (api->prefill_only)
        api->params.max_tokens = 1;
    api->continues = true;
    settings_read(api);
    api_request_refuse_foreign(api, (const char *[]){"prompt", "input", "instructions", NULL},
                               "system and messages");
}

static void write_error(const struct api_error *error, struct json_writer *out)
{
    static const char *const types[] = {[API_INVALID_REQUEST] = "invalid_request_error",
                                        [API_PROMPT_TOO_LONG] = "invalid_request_error",
                                        [API_UNAUTHORIZED] = "authentication_error",
                                        [API_FORBIDDEN] = "permission_error",
                                        [API_NOT_FOUND] = "not_found_error",
                                        [API_TOO_LARGE] = "request_too_large",
                                        [API_BUSY] = "overloaded_error",
                                        [API_SERVER_ERROR] = "api_error"};
    json_print(out, "{'type':'error','error':{'type':%s,'message':%s}}", types[error->kind], error->message);
}

static void refuse_length(size_t tokens, size_t limit, sl_error *error)
{
    error_set(error, SL_ERROR_CONTEXT, "prompt is too long: %zu tokens > %zu maximum", tokens, limit);
}

static void write_block(struct api_response *res, const struct reply_part *part, bool whole)
{
    struct string text = whole ? part->text : (struct string){0};
    if (part->kind == PART_TEXT) {
        json_print(res->out, "{'type':'text','text':%.*s}", JSON_TEXT(text));
    } else if (part->kind == PART_REASONING) {
        json_print(res->out, "{'type':'thinking','thinking':%.*s,'signature':%s}", JSON_TEXT(text),
                   whole ? SIGNATURE : "");
    } else {
        json_print(res->out, "{'type':'tool_use','id':%s,'name':%.*s,'input':",
                   api_response_id(res, "toolu_", part).text, JSON_TEXT(part->name));
        json_raw(res->out, text.items, text.count);
        json_print(res->out, whole ? "}" : "{}}");
    }
}

static void write_stop(struct api_response *res)
{
    static const char *const reasons[] = {[STOP_END_TURN] = "end_turn",
                                          [STOP_SEQUENCE] = "stop_sequence",
                                          [STOP_TOOL_CALLS] = "tool_use",
                                          [STOP_MAX_TOKENS] = "max_tokens",
                                          [STOP_CONTEXT_FULL] = "model_context_window_exceeded"};
    json_print(res->out, "'stop_reason':%s,'stop_sequence':%s",
               json_nullable(res->result ? reasons[res->stop_reason] : NULL), json_nullable(res->stop));
}

/* Unlike OpenAI's count, input_tokens leaves out the cached tokens, which are known only at the end. */
static void write_usage(struct api_response *res)
{
    size_t cached = res->result ? res->result->cached_tokens : 0;
    json_print(res->out,
               ",'usage':{'input_tokens':%zu,'cache_creation_input_tokens':0,'cache_read_input_tokens':%zu,"
               "'output_tokens':%zu}",
               res->prompt_count - cached, cached, res->result ? res->result->count : 0);
    if (res->result)
        api_response_write_x_sluice(res);
}

static void write_reply(struct api_response *res)
{
    json_print(res->out, "{'id':%s,'type':'message','role':'assistant','model':%s,'content':[",
               api_response_id(res, "msg_", NULL).text, res->model);
    for (size_t i = 0; i < res->transcript.parts.count && res->result; i++)
        if (part_is_whole(&res->transcript.parts.items[i])) {
            json_next(res->out);
            write_block(res, &res->transcript.parts.items[i], true);
        }
    json_print(res->out, "],");
    write_stop(res);
    write_usage(res);
    json_print(res->out, "}");
}

static void begin(struct api_response *res)
{
    sse_open_event(res->out, "message_start");
    json_print(res->out, ",'message':");
    write_reply(res);
    sse_close_event(res->out);
}

static void open_block_event(struct api_response *res, const char *type, const struct reply_part *part)
{
    sse_open_event(res->out, type);
    json_print(res->out, ",'index':%zu", api_response_part_index(res, part));
}

static void open_part(struct api_response *res, const struct reply_part *part)
{
    open_block_event(res, "content_block_start", part);
    json_print(res->out, ",'content_block':");
    write_block(res, part, false);
    sse_close_event(res->out);
}

static void add(struct api_response *res, const struct reply_part *part, const char *text, size_t length)
{
    static const char *const deltas[][2] = {[PART_REASONING] = {"thinking_delta", "thinking"},
                                            [PART_TEXT] = {"text_delta", "text"},
                                            [PART_CALL] = {"input_json_delta", "partial_json"}};
    open_block_event(res, "content_block_delta", part);
    json_print(res->out, ",'delta':{'type':%s,%s:%.*s}", deltas[part->kind][0], deltas[part->kind][1],
               (int)length, text);
    sse_close_event(res->out);
}

static void close_part(struct api_response *res, const struct reply_part *part)
{
    if (part->kind == PART_REASONING) {
        open_block_event(res, "content_block_delta", part);
        json_print(res->out, ",'delta':{'type':'signature_delta','signature':%s}", SIGNATURE);
        sse_close_event(res->out);
    }
    open_block_event(res, "content_block_stop", part);
    sse_close_event(res->out);
}

static void write_status(struct api_response *res)
{
    if (res->result) {
        sse_open_event(res->out, "message_delta");
        json_print(res->out, ",'delta':{");
        write_stop(res);
        json_print(res->out, "}");
        write_usage(res);
        sse_close_event(res->out);
    }
    sse_open_event(res->out, res->result ? "message_stop" : "ping");
    sse_close_event(res->out);
}

static void fail(struct api_response *res, const struct api_error *error)
{
    json_print(res->out, "event: error\ndata: ");
    write_error(error, res->out);
    json_print(res->out, "\n\n");
}

const struct protocol anthropic_protocol = {
    .read = read_request,
    .write_error = write_error,
    .write_reply = write_reply,
    .begin = begin,
    .open_part = open_part,
    .add = add,
    .close_part = close_part,
    .write_status = write_status,
    .fail = fail,
    .refuse_length = refuse_length,
};
