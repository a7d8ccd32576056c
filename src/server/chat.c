/* OpenAI's Chat Completions. */
#include "server/openai.h"

static const struct envelope envelope = {"chatcmpl-", "chat.completion", "chat.completion.chunk"};

static void read_message(struct ask *ask, const json_object *given)
{
    struct fields *f = &ask->fields;
    enum role role = ask_read_role(ask, given);
    if (role == ROLE_TOOL) {
        ask_add_result(ask, field_text(f, given, "tool_call_id", ""), json_member(given, "content"));
        return;
    }
    struct message *message = ask_add_message(ask, role);
    ask_add_content(ask, message, json_member(given, "content"));
    if (role != ROLE_ASSISTANT)
        return;
    ask_add_content(ask, message, field(f, given, "refusal", json_type_string));
    const char *reasoning = json_string(given, "reasoning") && !json_string(given, "reasoning_content")
                                ? "reasoning"
                                : "reasoning_content";
    ask_add_reasoning(ask, message, field(f, given, reasoning, json_type_string));
    json_object *calls = field(f, given, "tool_calls", json_type_array), *call;
    for (size_t i = 0; (call = field_item(f, calls, i, "tool_calls")); i++) {
        bool custom = is(field_text(f, call, "type", ""), "custom");
        json_object *callee = field_needed(f, call, custom ? "custom" : "function", json_type_object);
        ask_add_call(ask, message, field_text(f, call, "id", ""), field_text(f, callee, "name", ""),
                     json_member(callee, custom ? "input" : "arguments"));
    }
}

static void read_tool(struct ask *ask, const json_object *tool)
{
    const char *type = field_text(&ask->fields, tool, "type", "function");
    if (!is(type, "function")) {
        ask_warn(ask, "a tool of the type", type);
        return;
    }
    json_object *function = field_needed(&ask->fields, tool, "function", json_type_object);
    ask_add_tool(ask, field_needed_text(&ask->fields, function, "name"), function, "parameters");
}

static void read_request(struct ask *ask)
{
    struct fields *f = &ask->fields;
    json_object *messages = field_needed(f, ask->body, "messages", json_type_array), *item;
    for (size_t i = 0; (item = field_item(f, messages, i, "messages")); i++)
        read_message(ask, item);
    json_object *tools = field(f, ask->body, "tools", json_type_array);
    for (size_t i = 0; (item = field_item(f, tools, i, "tools")); i++)
        read_tool(ask, item);
    ask_read_tool_choice(ask);
    ask_read_settings(ask);
    ask_read_limit(ask, "max_tokens");
    ask_read_limit(ask, "max_completion_tokens");
    ask_read_stops(ask, "stop");
    if (field_flag(f, ask->body, "logprobs", false))
        ask->rivals = (int)field_integer(f, ask->body, "top_logprobs", BETWEEN(0, RIVAL_LIMIT), 0);
    openai_read_format(ask, ask->body, "response_format");
    ask_refuse_if(ask, json_length(json_member(ask->body, "functions")),
                  "functions, the older form of tools,");
}

static void close_choice(struct exchange *x, bool last)
{
    json_print(x->out, "},'logprobs':");
    if (x->ask.rivals >= 0 && (x->logprobs_sent < x->logprobs.count || !x->ask.streams)) {
        json_print(x->out, "{'content':");
        logprobs_write(&x->logprobs, x->logprobs_sent, x->loaded->model->tokenizer, x->out);
        json_print(x->out, "}");
    } else {
        json_print(x->out, "null");
    }
    x->logprobs_sent = x->logprobs.count;
    envelope_close(x, &envelope, last);
}

static void write_call(struct exchange *x, const struct part *part, size_t length)
{
    json_print(x->out, "'id':%s,'type':'function','function':{'name':%.*s,'arguments':%.*s}}",
               exchange_id(x, "call_", part).text, JSON_TEXT(part->name), (int)length,
               length ? part->text.items : "");
}

static bool has_part(const struct exchange *x, enum part_kind kind)
{
    for (size_t i = 0; i < x->parser.parts.count; i++)
        if (x->parser.parts.items[i].kind == kind)
            return true;
    return false;
}

static void write_joined(struct exchange *x, const char *key, enum part_kind kind)
{
    json_print(x->out, ",%s:'", key);
    for (size_t i = 0; i < x->parser.parts.count; i++)
        if (x->parser.parts.items[i].kind == kind)
            json_escape(x->out, x->parser.parts.items[i].text.items, x->parser.parts.items[i].text.count);
    json_print(x->out, "'");
}

static void write_reply(struct exchange *x)
{
    envelope_open(x, &envelope);
    json_print(x->out, "'message':{'role':'assistant'");
    if (has_part(x, PART_TEXT) || !x->parser.calls)
        write_joined(x, "content", PART_TEXT);
    else
        json_print(x->out, ",'content':null");
    if (has_part(x, PART_REASONING))
        write_joined(x, "reasoning_content", PART_REASONING);
    if (x->parser.calls) {
        json_print(x->out, ",'tool_calls':[");
        for (const struct part *part = x->parser.parts.items;
             part < x->parser.parts.items + x->parser.parts.count; part++)
            if (part->kind == PART_CALL && part_is_whole(part)) {
                json_next(x->out);
                json_print(x->out, "{");
                write_call(x, part, part->text.count);
            }
        json_print(x->out, "]");
    }
    close_choice(x, true);
}

static void open_delta(struct exchange *x)
{
    envelope_open(x, &envelope);
    json_print(x->out, "'delta':{");
}

static void open_call_delta(struct exchange *x, const struct part *part)
{
    size_t index = 0;
    for (const struct part *earlier = x->parser.parts.items; earlier < part; earlier++)
        index += earlier->kind == PART_CALL;
    open_delta(x);
    json_print(x->out, "'tool_calls':[{'index':%zu,", index);
}

static void begin(struct exchange *x)
{
    open_delta(x);
    json_print(x->out, "'role':'assistant','content':''");
    close_choice(x, false);
}

static void open_part(struct exchange *x, const struct part *part)
{
    if (part->kind != PART_CALL)
        return;
    open_call_delta(x, part);
    write_call(x, part, 0);
    json_print(x->out, "]");
    close_choice(x, false);
}

static void add(struct exchange *x, const struct part *part, const char *text, size_t length)
{
    if (part->kind == PART_CALL) {
        open_call_delta(x, part);
        json_print(x->out, "'function':{'arguments':%.*s}}]", (int)length, text);
    } else {
        open_delta(x);
        json_print(x->out, "%s:%.*s", part->kind == PART_TEXT ? "content" : "reasoning_content", (int)length,
                   text);
    }
    close_choice(x, false);
}

static void beat(struct exchange *x)
{
    open_delta(x);
    close_choice(x, false);
}

static void end(struct exchange *x)
{
    open_delta(x);
    close_choice(x, true);
}

const struct dialect chat_dialect = {
    read_request,
    openai_write_error,
    write_reply,
    begin,
    open_part,
    add,
    .beat = beat,
    .end = end,
    .fail = envelope_fail,
    .refuse_length = openai_refuse_length,
};
