/* Anthropic's Messages. */
#include "base/arith.h"
#include "protocol/settings.h"
#include "server/response.h"

/* Clients insist on one, and hand it back unread. */
#define SIGNATURE "c2x1aWNl"

enum { HTTP_OVERLOADED = 529 };

static void drop_billing_line(struct string *text, size_t start)
{
    static const char billing[] = "x-anthropic-billing-header:";
    if (text->count == start || strncmp(text->items + start, billing, strlen(billing)) != 0)
        return;
    const char *line_end = memchr(text->items + start, '\n', text->count - start);
    size_t rest = line_end ? (size_t)(line_end + 1 - text->items) : text->count;
    memmove(text->items + start, text->items + rest, text->count + 1 - rest);
    text->count -= rest - start;
}

static size_t without_last_spaces(const char *text, size_t length)
{
    while (length && (text[length - 1] == '\n' || text[length - 1] == ' '))
        length--;
    return length;
}

static void drop_token_count(struct string *text)
{
    enum { LONGEST = 128 };
    size_t end = without_last_spaces(text->items, text->count);
    if (!text_ends_with(text->items, end, "</total_tokens>"))
        return;
    for (size_t at = end; at > saturating_sub(end, LONGEST); at--)
        if (text_ends_with(text->items, at, "<total_tokens>")) {
            text->count = without_last_spaces(text->items, at - strlen("<total_tokens>"));
            text->items[text->count] = '\0';
            return;
        }
}

/* A block may open with a billing line and end with a count of tokens. Both change with each request, and
 * would spoil the prefix cache. */
static void read_system(struct api_request *req, json_object *content)
{
    struct message *message = api_request_add_message(req, ROLE_SYSTEM);
    for (size_t i = 0; message && i < MAX(json_length(content), 1); i++) {
        size_t start = message->text.count;
        json_object *block = field_item(&req->fields, content, i, "system");
        if (block)
            api_request_add_part(req, message, block);
        else
            api_request_add_content(req, message, content);
        drop_billing_line(&message->text, start);
        drop_token_count(&message->text);
    }
}

static void read_assistant(struct api_request *req, json_object *blocks)
{
    struct fields *f = &req->fields;
    struct message *message = api_request_add_message(req, ROLE_ASSISTANT);
    json_object *block;
    for (size_t i = 0; (block = field_item(f, blocks, i, "content")); i++) {
        const char *type = field_needed_text(f, block, "type");
        if (is(type, "thinking"))
            api_request_add_reasoning(req, message, field(f, block, "thinking", json_type_string));
        else if (is(type, "tool_use"))
            api_request_add_call(req, message, field_text(f, block, "id", ""),
                                 field_needed_text(f, block, "name"), json_member(block, "input"));
        else if (!is(type, "redacted_thinking"))
            api_request_add_part(req, message, block);
    }
}

/* Templates have no place for the flag of a failure, so it becomes a word. */
static void read_result(struct api_request *req, const json_object *block)
{
    struct message *result = api_request_add_result(req, field_text(&req->fields, block, "tool_use_id", ""));
    if (result && field_flag(&req->fields, block, "is_error", false))
        api_request_append(req, &result->text, "Error: ");
    api_request_add_content(req, result, json_member(block, "content"));
}

/* Results come as blocks of the user's message. */
static void read_blocks(struct api_request *req, enum role role, json_object *blocks)
{
    struct fields *f = &req->fields;
    struct message *message = NULL;
    json_object *block;
    for (size_t i = 0; (block = field_item(f, blocks, i, "content")); i++)
        if (is(field_needed_text(f, block, "type"), "tool_result")) {
            read_result(req, block);
            message = NULL;
        } else {
            message = message ? message : api_request_add_message(req, role);
            api_request_add_part(req, message, block);
        }
}

static void read_message(struct api_request *req, const json_object *given)
{
    enum role role = api_request_read_role(req, given);
    json_object *content = api_request_read_content(req, given, role);
    if (role == ROLE_SYSTEM)
        read_system(req, content);
    else if (!json_length(content))
        api_request_add_content(req, api_request_add_message(req, role), content);
    else if (role == ROLE_ASSISTANT)
        read_assistant(req, content);
    else
        read_blocks(req, role, content);
}

static void read_tools(struct api_request *req)
{
    struct fields *f = &req->fields;
    json_object *tools = field(f, req->body, "tools", json_type_array), *tool;
    for (size_t i = 0; (tool = field_item(f, tools, i, "tools")); i++)
        if (is(field_text(f, tool, "type", "custom"), "custom"))
            api_request_add_tool(req, field_needed_text(f, tool, "name"), tool, "input_schema");
        else
            api_request_warn(req, "a tool of the type", field_text(f, tool, "type", ""));

    json_object *choice = field(f, req->body, "tool_choice", json_type_object);
    const char *type = field_text(f, choice, "type", "auto");
    req->one_call = field_flag(f, choice, "disable_parallel_tool_use", false);
    if (is(type, "tool") || is(type, "any"))
        api_request_choose_tool(req, is(type, "tool") ? field_needed_text(f, choice, "name") : "");
    else if (is(type, "none"))
        req->conversation.tool_choice = TOOLS_NONE;
    else if (!is(type, "auto"))
        fields_refuse(f, "tool_choice is of the type '%.40s'; give auto, any, tool or none", type);
}

/* The whole history is always read, which is what Claude Code's one edit asks for. */
static void read_context_edits(struct api_request *req)
{
    struct fields *f = &req->fields;
    json_object *edits = json_member(json_member(req->body, "context_management"), "edits"), *edit;
    for (size_t i = 0; (edit = field_item(f, edits, i, "edits")); i++)
        if (!json_string(edit, "keep") || !is(json_string(edit, "keep"), "all"))
            api_request_warn(req, "a context edit of the type", field_text(f, edit, "type", ""));
}

static void read_request(struct api_request *req)
{
    struct fields *f = &req->fields;
    if (json_member(req->body, "system"))
        read_system(req, json_member(req->body, "system"));
    json_object *messages = field_needed(f, req->body, "messages", json_type_array), *message;
    for (size_t i = 0; (message = field_item(f, messages, i, "messages")); i++)
        read_message(req, message);
    read_tools(req);
    read_context_edits(req);

    /* A limit of zero asks only that the prompt be cached. The engine always makes a token. */
    req->wants_no_reply = field_integer(f, req->body, "max_tokens", BETWEEN(-1, 0x1p53), 1) == 0;
    if (req->wants_no_reply)
        req->params.max_tokens = 1;
    req->continues = true;
    settings_read(req);
    api_request_refuse_foreign(req, (const char *[]){"prompt", "input", "instructions", NULL},
                               "system and messages");
}

static const char *error_type(enum http_status status)
{
    switch (status) {
    case HTTP_UNAUTHORIZED: return "authentication_error";
    case HTTP_FORBIDDEN: return "permission_error";
    case HTTP_NOT_FOUND: return "not_found_error";
    case HTTP_TOO_LARGE: return "request_too_large";
    case HTTP_BUSY: return "overloaded_error";
    default: return status >= HTTP_FAILED ? "api_error" : "invalid_request_error";
    }
}

static void write_error(const struct http_error *fault, struct json_writer *out)
{
    json_print(out, "{'type':'error','error':{'type':%s,'message':%s}}", error_type(http_error_status(fault)),
               fault->error.message);
}

static void refuse_length(size_t tokens, size_t limit, sl_error *error)
{
    error_set(error, SL_ERROR_CONTEXT, "prompt is too long: %zu tokens > %zu maximum", tokens, limit);
}

static void write_block(struct exchange *x, const struct part *part, bool whole)
{
    struct string text = whole ? part->text : (struct string){0};
    if (part->kind == PART_TEXT) {
        json_print(x->out, "{'type':'text','text':%.*s}", JSON_TEXT(text));
    } else if (part->kind == PART_REASONING) {
        json_print(x->out, "{'type':'thinking','thinking':%.*s,'signature':%s}", JSON_TEXT(text),
                   whole ? SIGNATURE : "");
    } else {
        json_print(x->out,
                   "{'type':'tool_use','id':%s,'name':%.*s,'input':", exchange_id(x, "toolu_", part).text,
                   JSON_TEXT(part->name));
        json_raw(x->out, text.items, text.count);
        json_print(x->out, whole ? "}" : "{}}");
    }
}

static void open_message(struct exchange *x)
{
    json_print(x->out, "{'id':%s,'type':'message','role':'assistant','model':%s,'content':[",
               exchange_id(x, "msg_", NULL).text, x->loaded->order.name);
}

static void write_stop(struct exchange *x)
{
    static const char *const reasons[] = {[ENDING_TURN] = "end_turn",
                                          [ENDING_STOP] = "stop_sequence",
                                          [ENDING_CALLS] = "tool_use",
                                          [ENDING_LENGTH] = "max_tokens",
                                          [ENDING_CONTEXT] = "model_context_window_exceeded"};
    json_print(x->out, "'stop_reason':%s,'stop_sequence':%s",
               json_nullable(x->result ? reasons[x->ending] : NULL), json_nullable(x->stop));
}

/* Unlike OpenAI's, input_tokens leaves out those from the cache. They are known only at the end. */
static void write_usage(struct exchange *x)
{
    size_t cached = x->result ? x->result->cached_tokens : 0;
    json_print(x->out,
               ",'usage':{'input_tokens':%zu,'cache_creation_input_tokens':0,'cache_read_input_tokens':%zu,"
               "'output_tokens':%zu}",
               x->ticket.task.generation.prompt.count - cached, cached, x->result ? x->result->count : 0);
    if (x->result)
        exchange_write_figures(x);
}

static void write_reply(struct exchange *x)
{
    open_message(x);
    for (size_t i = 0; i < x->transcript.parts.count && x->result; i++)
        if (part_is_whole(&x->transcript.parts.items[i])) {
            json_next(x->out);
            write_block(x, &x->transcript.parts.items[i], true);
        }
    json_print(x->out, "],");
    write_stop(x);
    write_usage(x);
    json_print(x->out, "}");
}

static void begin(struct exchange *x)
{
    exchange_open_event(x, "message_start");
    json_print(x->out, ",'message':");
    write_reply(x);
    exchange_close_event(x);
}

static void open_block_event(struct exchange *x, const char *type, const struct part *part)
{
    exchange_open_event(x, type);
    json_print(x->out, ",'index':%zu", exchange_index(x, part));
}

static void open_part(struct exchange *x, const struct part *part)
{
    open_block_event(x, "content_block_start", part);
    json_print(x->out, ",'content_block':");
    write_block(x, part, false);
    exchange_close_event(x);
}

static void add(struct exchange *x, const struct part *part, const char *text, size_t length)
{
    static const char *const deltas[][2] = {[PART_REASONING] = {"thinking_delta", "thinking"},
                                            [PART_TEXT] = {"text_delta", "text"},
                                            [PART_CALL] = {"input_json_delta", "partial_json"}};
    open_block_event(x, "content_block_delta", part);
    json_print(x->out, ",'delta':{'type':%s,%s:%.*s}", deltas[part->kind][0], deltas[part->kind][1],
               (int)length, text);
    exchange_close_event(x);
}

static void close_part(struct exchange *x, const struct part *part)
{
    if (part->kind == PART_REASONING) {
        open_block_event(x, "content_block_delta", part);
        json_print(x->out, ",'delta':{'type':'signature_delta','signature':%s}", SIGNATURE);
        exchange_close_event(x);
    }
    open_block_event(x, "content_block_stop", part);
    exchange_close_event(x);
}

static void beat(struct exchange *x)
{
    exchange_open_event(x, "ping");
    exchange_close_event(x);
}

static void end(struct exchange *x)
{
    exchange_open_event(x, "message_delta");
    json_print(x->out, ",'delta':{");
    write_stop(x);
    json_print(x->out, "}");
    write_usage(x);
    exchange_close_event(x);
    exchange_open_event(x, "message_stop");
    exchange_close_event(x);
}

static void fail(struct exchange *x, const struct http_error *fault)
{
    json_print(x->out, "event: error\ndata: ");
    write_error(fault, x->out);
    json_print(x->out, "\n\n");
}

const struct protocol anthropic_protocol = {
    read_request, write_error, write_reply, begin, open_part,     add,
    close_part,   beat,        end,         fail,  refuse_length, .busy_status = HTTP_OVERLOADED,
};
