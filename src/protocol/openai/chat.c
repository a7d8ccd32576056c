/* OpenAI's Chat Completions. */
#include "protocol/aliases.h"
#include "protocol/openai/openai.h"
#include "protocol/settings.h"

static const struct envelope envelope = {"chatcmpl-", "chat.completion", "chat.completion.chunk"};

static void read_calls(struct api_request *req, struct message *message, const json_object *given)
{
    struct fields *f = &req->fields;
    json_object *calls = field(f, given, "tool_calls", json_type_array), *call;
    for (size_t i = 0; (call = field_item(f, calls, i, "tool_calls")); i++) {
        bool custom = is(field_text(f, call, "type", ""), "custom");
        json_object *callee = field_needed(f, call, custom ? "custom" : "function", json_type_object);
        const char *id = field_text(f, call, "id", ""), *name = field_text(f, callee, "name", "");
        if (custom)
            custom_add_call(req, message, id, name, callee);
        else
            api_request_add_call(req, message, id, name, json_member(callee, "arguments"));
    }
    json_object *older = field(f, given, "function_call", json_type_object);
    if (older)
        api_request_add_call(req, message, "", field_text(f, older, "name", ""),
                             json_member(older, "arguments"));
}

static void read_assistant(struct api_request *req, struct message *message, const json_object *given)
{
    struct fields *f = &req->fields;
    api_request_add_content(req, message, json_member(given, "content"));
    api_request_add_content(req, message, field(f, given, "refusal", json_type_string));
    const char *reasoning = json_string(given, "reasoning") && !json_string(given, "reasoning_content")
                                ? "reasoning"
                                : "reasoning_content";
    api_request_add_reasoning(req, message, field(f, given, reasoning, json_type_string));
    read_calls(req, message, given);
    if (!message->text.count && !message->reasoning.count && !message->calls.count)
        api_request_read_content(req, given, ROLE_ASSISTANT);
    /* Mistral's and DeepSeek's APIs ask in the first way for a message to be continued, Kimi's in the second.
     */
    req->continues = field_flag(f, given, "prefix", false) || field_flag(f, given, "partial", false);
}

static void read_message(struct api_request *req, const json_object *given)
{
    struct fields *f = &req->fields;
    enum role role = api_request_read_role(req, given);
    struct message *message = role == ROLE_TOOL
                                  ? api_request_add_result(req, field_text(f, given, "tool_call_id", ""))
                                  : api_request_add_message(req, role);
    if (!message)
        return;
    if (role != ROLE_TOOL)
        api_request_append(req, &message->name, field_text(f, given, "name", ""));
    if (role == ROLE_ASSISTANT)
        read_assistant(req, message, given);
    else
        api_request_add_content(req, message, api_request_read_content(req, given, role));
}

static void read_tool(struct api_request *req, const json_object *tool)
{
    struct fields *f = &req->fields;
    const char *type = field_text(f, tool, "type", "function");
    if (!is(type, "function") && !is(type, "custom")) {
        api_request_warn(req, "a tool of the type", type);
        return;
    }
    json_object *callee = field_needed(f, tool, type, json_type_object);
    const char *name = field_needed_text(f, callee, "name");
    if (is(type, "custom")) {
        alias_add(req, name, "", name, type);
        custom_add_tool(req, name, callee, json_member(json_member(callee, "format"), "grammar"));
    } else {
        api_request_add_tool(req, name, callee, "parameters");
    }
}

static void read_request(struct api_request *req)
{
    struct fields *f = &req->fields;
    json_object *messages = field_needed(f, req->body, "messages", json_type_array), *item;
    for (size_t i = 0; (item = field_item(f, messages, i, "messages")); i++)
        read_message(req, item);
    json_object *tools = field(f, req->body, "tools", json_type_array);
    for (size_t i = 0; (item = field_item(f, tools, i, "tools")); i++)
        read_tool(req, item);
    api_request_read_tool_choice(req);
    settings_read(req);
    if (field_flag(f, req->body, "logprobs", false))
        req->top_logprobs =
            (int)field_integer(f, req->body, "top_logprobs", BETWEEN(0, TOP_LOGPROB_LIMIT), 0);
    if (!is(field_text(f, req->body, "verbosity", "medium"), "medium"))
        api_request_warn(req, "the hint", "verbosity");
    api_request_refuse_foreign(req, (const char *[]){"prompt", "input", "system", "instructions", NULL},
                               "messages");
}

static void close_choice(struct exchange *x, bool last)
{
    json_print(x->out, "},'logprobs':");
    if (x->req.top_logprobs >= 0 && (x->logprobs_sent < x->logprobs.count || !x->req.streams)) {
        json_print(x->out, "{'content':");
        logprobs_write(&x->logprobs, x->logprobs_sent, x->loaded->model->tokenizer, x->out);
        json_print(x->out, "}");
    } else {
        json_print(x->out, "null");
    }
    x->logprobs_sent = x->logprobs.count;
    envelope_close(x, &envelope, last);
}

/* From inside a call's object to its end, with its arguments or its input if it is to be whole. */
static void write_call(struct exchange *x, const struct part *part, bool whole)
{
    bool custom = custom_is_called(x, part);
    const char *type = custom ? "custom" : "function";
    json_print(x->out, "'id':%s,'type':%s,%s:{'name':%.*s,%s:", exchange_id(x, "call_", part).text, type,
               type, JSON_TEXT(part->name), custom ? "input" : "arguments");
    if (whole && custom)
        custom_write_input(x, part);
    else
        json_print(x->out, "%.*s", whole ? (int)part->text.count : 0, whole ? part->text.items : "");
    json_print(x->out, "}}");
}

static bool has_part(const struct exchange *x, enum part_kind kind)
{
    for (size_t i = 0; i < x->transcript.parts.count; i++)
        if (x->transcript.parts.items[i].kind == kind)
            return true;
    return false;
}

static void write_joined(struct exchange *x, const char *key, enum part_kind kind)
{
    json_print(x->out, ",%s:'", key);
    for (size_t i = 0; i < x->transcript.parts.count; i++)
        if (x->transcript.parts.items[i].kind == kind)
            json_escape(x->out, x->transcript.parts.items[i].text.items,
                        x->transcript.parts.items[i].text.count);
    json_print(x->out, "'");
}

static void write_reply(struct exchange *x)
{
    envelope_open(x, &envelope);
    json_print(x->out, "'message':{'role':'assistant'");
    if (has_part(x, PART_TEXT) || !x->transcript.calls)
        write_joined(x, "content", PART_TEXT);
    else
        json_print(x->out, ",'content':null");
    if (has_part(x, PART_REASONING))
        write_joined(x, "reasoning_content", PART_REASONING);
    if (x->transcript.calls) {
        json_print(x->out, ",'tool_calls':[");
        for (const struct part *part = x->transcript.parts.items;
             part < x->transcript.parts.items + x->transcript.parts.count; part++)
            if (part->kind == PART_CALL && part_is_whole(part)) {
                json_next(x->out);
                json_print(x->out, "{");
                write_call(x, part, true);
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
    for (const struct part *earlier = x->transcript.parts.items; earlier < part; earlier++)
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
    write_call(x, part, false);
    json_print(x->out, "]");
    close_choice(x, false);
}

static void add(struct exchange *x, const struct part *part, const char *text, size_t length)
{
    if (custom_is_called(x, part))
        return;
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

static void add_custom_input(struct exchange *x, const struct part *part, const char *text, size_t length)
{
    open_call_delta(x, part);
    json_print(x->out, "'custom':{'input':%.*s}}]", (int)length, text);
    close_choice(x, false);
}

static void close_part(struct exchange *x, const struct part *part)
{
    if (part_is_whole(part) && custom_is_called(x, part))
        custom_stream_input(x, part, add_custom_input);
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

const struct protocol openai_chat_protocol = {
    read_request,
    openai_write_error,
    write_reply,
    begin,
    open_part,
    add,
    close_part,
    .beat = beat,
    .end = end,
    .fail = envelope_fail,
    .refuse_length = openai_refuse_length,
};
