/* Anthropic's Messages. */
#include "server/exchange.h"

#include <stdlib.h>

/* Clients insist on one, and hand it back unread. */
#define SIGNATURE "c2x1aWNl"

enum { HTTP_OVERLOADED = 529 };

static void read_assistant(struct ask *ask, json_object *blocks)
{
    struct fields *f = &ask->fields;
    struct message *message = ask_add_message(ask, ROLE_ASSISTANT);
    json_object *block;
    for (size_t i = 0; (block = field_item(f, blocks, i, "content")); i++) {
        const char *type = field_needed_text(f, block, "type");
        if (is(type, "thinking"))
            ask_add_reasoning(ask, message, field(f, block, "thinking", json_type_string));
        else if (is(type, "tool_use"))
            ask_add_call(ask, message, field_text(f, block, "id", ""), field_needed_text(f, block, "name"),
                         json_member(block, "input"));
        else if (!is(type, "redacted_thinking"))
            ask_add_part(ask, message, block);
    }
}

/* Results come as blocks of the user's message. */
static void read_blocks(struct ask *ask, enum role role, json_object *blocks)
{
    struct fields *f = &ask->fields;
    struct message *message = NULL;
    json_object *block;
    for (size_t i = 0; (block = field_item(f, blocks, i, "content")); i++)
        if (is(field_needed_text(f, block, "type"), "tool_result")) {
            ask_add_result(ask, field_text(f, block, "tool_use_id", ""), json_member(block, "content"));
            message = NULL;
        } else {
            message = message ? message : ask_add_message(ask, role);
            ask_add_part(ask, message, block);
        }
}

static void read_message(struct ask *ask, const json_object *given)
{
    enum role role = ask_read_role(ask, given);
    json_object *content = json_member(given, "content");
    if (!json_length(content))
        ask_add_content(ask, ask_add_message(ask, role), content);
    else if (role == ROLE_ASSISTANT)
        read_assistant(ask, content);
    else
        read_blocks(ask, role, content);
}

/* A last message of the assistant's is the start of its reply. */
static void take_opening(struct conversation *conversation)
{
    struct message *last = conversation_last(conversation);
    if (conversation->messages.count < 2 || last->role != ROLE_ASSISTANT || last->calls.count)
        return;
    conversation->opening = last->text;
    free(last->reasoning.items);
    conversation->messages.count--;
}

static void read_tools(struct ask *ask)
{
    struct fields *f = &ask->fields;
    json_object *tools = field(f, ask->body, "tools", json_type_array), *tool;
    for (size_t i = 0; (tool = field_item(f, tools, i, "tools")); i++)
        if (is(field_text(f, tool, "type", "custom"), "custom"))
            ask_add_tool(ask, field_needed_text(f, tool, "name"), tool, "input_schema");
        else
            ask_warn(ask, "a tool of the type", field_text(f, tool, "type", ""));

    json_object *choice = field(f, ask->body, "tool_choice", json_type_object);
    const char *type = field_text(f, choice, "type", "auto");
    ask->one_call = field_flag(f, choice, "disable_parallel_tool_use", false);
    if (is(type, "tool") || is(type, "any"))
        ask_choose_tool(ask, is(type, "tool") ? field_needed_text(f, choice, "name") : "");
    else if (is(type, "none"))
        ask->conversation.tool_choice = TOOLS_NONE;
    else if (!is(type, "auto"))
        fields_refuse(f, "tool_choice is of the type '%.40s'; give auto, any, tool or none", type);
}

/* A limit of zero asks only that the prompt be cached. The engine always makes a token. */
static void read_limit(struct ask *ask)
{
    ask->wants_no_reply = field_integer(&ask->fields, ask->body, "max_tokens", BETWEEN(0, 0x1p53), 1) == 0;
    if (ask->wants_no_reply)
        ask->request.max_tokens = 1;
    else
        ask_read_limit(ask, "max_tokens");
}

static void read_request(struct ask *ask)
{
    struct fields *f = &ask->fields;
    if (json_member(ask->body, "system"))
        ask_add_content(ask, ask_add_message(ask, ROLE_SYSTEM), json_member(ask->body, "system"));
    json_object *messages = field_needed(f, ask->body, "messages", json_type_array), *message;
    for (size_t i = 0; (message = field_item(f, messages, i, "messages")); i++)
        read_message(ask, message);
    take_opening(&ask->conversation);
    ask_read_settings(ask);
    read_tools(ask);
    read_limit(ask);
    ask_read_stops(ask, "stop_sequences");

    const char *thinking = field_text(f, field(f, ask->body, "thinking", json_type_object), "type", NULL);
    if (thinking)
        ask->conversation.thinking = is(thinking, "disabled") ? THINKING_OFF : THINKING_ON;
    json_object *output = field(f, ask->body, "output_config", json_type_object);
    ask_read_effort(ask, output, "effort");
    ask_refuse_if(ask, json_member(output, "format") || json_member(ask->body, "output_format"),
                  "an output format");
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

static void write_error(const struct fault *fault, struct json_writer *out)
{
    json_print(out, "{'type':'error','error':{'type':%s,'message':%s}}", error_type(fault_status(fault)),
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
    for (size_t i = 0; i < x->parser.parts.count && x->result; i++)
        if (part_is_whole(&x->parser.parts.items[i])) {
            json_next(x->out);
            write_block(x, &x->parser.parts.items[i], true);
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

static void fail(struct exchange *x, const struct fault *fault)
{
    json_print(x->out, "event: error\ndata: ");
    write_error(fault, x->out);
    json_print(x->out, "\n\n");
}

const struct dialect messages_dialect = {
    read_request, write_error, write_reply, begin, open_part,     add,
    close_part,   beat,        end,         fail,  refuse_length, .busy_status = HTTP_OVERLOADED,
};
