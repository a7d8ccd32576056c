/* OpenAI's Chat Completions. */
#include "protocol/openai/openai.h"

static const struct openai_envelope envelope = {"chatcmpl-", "chat.completion", "chat.completion.chunk"};

static void read_calls(struct api_request *api, struct chat_message *message, const json_object *given)
{
    struct fields *f = &api->fields;
    json_object *calls = field(f, given, "tool_calls", json_type_array), *call;
    for (size_t i = 0; (call = field_item(f, calls, i, "tool_calls")); i++) {
        bool custom = text_equals(field_text(f, call, "type", ""), "custom");
        json_object *callee = field_needed(f, call, custom ? "custom" : "function", json_type_object);
        const char *id = field_text(f, call, "id", ""), *name = field_text(f, callee, "name", "");
        if (custom)
            openai_add_custom_call(api, message, id, name, callee);
        else
            api_request_add_call(api, message, id, name, json_member(callee, "arguments"));
    }
    json_object *older = field(f, given, "function_call", json_type_object);
    if (older)
        api_request_add_call(api, message, "", field_text(f, older, "name", ""),
                             json_member(older, "arguments"));
}

static void read_assistant(struct api_request *api, struct chat_message *message, const json_object *given)
{
    struct fields *f = &api->fields;
    api_request_add_content(api, message, json_member(given, "content"));
    api_request_add_content(api, message, field(f, given, "refusal", json_type_string));
    const char *reasoning = json_string(given, "reasoning") && !json_string(given, "reasoning_content")
                                ? "reasoning"
                                : "reasoning_content";
    api_request_add_reasoning(api, message, field(f, given, reasoning, json_type_string));
    read_calls(api, message, given);
    if (!message->text.count && !message->reasoning.count && !message->calls.count)
        api_request_read_content(api, given, ROLE_ASSISTANT);
    /* Mistral's and DeepSeek's APIs continue a message with `prefix`, and Kimi's with `partial`. */
    api->continues = field_flag(f, given, "prefix", false) || field_flag(f, given, "partial", false);
}

static void read_message(struct api_request *api, const json_object *given)
{
    struct fields *f = &api->fields;
    enum role role = api_request_read_role(api, given);
    struct chat_message *message = role == ROLE_TOOL
                                       ? api_request_add_result(api, field_text(f, given, "tool_call_id", ""))
                                       : api_request_add_message(api, role);
    if (!message)
        return;
    if (role != ROLE_TOOL)
        api_request_append(api, &message->name, field_text(f, given, "name", ""));
    if (role == ROLE_ASSISTANT)
        read_assistant(api, message, given);
    else
        api_request_add_content(api, message, api_request_read_content(api, given, role));
}

static void read_tool(struct api_request *api, const json_object *tool)
{
    struct fields *f = &api->fields;
    const char *type = field_text(f, tool, "type", "function");
    if (!text_equals(type, "function") && !text_equals(type, "custom")) {
        api_request_warn(api, "a tool of the type", type);
        return;
    }
    json_object *callee = field_needed(f, tool, type, json_type_object);
    const char *name = field_needed_text(f, callee, "name");
    if (text_equals(type, "custom")) {
        openai_add_alias(api, name, "", name, type);
        openai_add_custom_tool(api, name, callee, json_member(json_member(callee, "format"), "grammar"));
    } else {
        api_request_add_tool(api, name, callee, "parameters");
    }
}

static void read_request(struct api_request *api)
{
    struct fields *f = &api->fields;
    json_object *messages = field_needed(f, api->body, "messages", json_type_array), *item;
    for (size_t i = 0; (item = field_item(f, messages, i, "messages")); i++)
        read_message(api, item);
    json_object *tools = field(f, api->body, "tools", json_type_array);
    for (size_t i = 0; (item = field_item(f, tools, i, "tools")); i++)
        read_tool(api, item);
    openai_read_tool_choice(api);
    settings_read(api);
    if (field_flag(f, api->body, "logprobs", false))
        api->top_logprobs =
            (int)field_integer(f, api->body, "top_logprobs", BETWEEN(0, TOP_LOGPROB_LIMIT), 0);
    if (!text_equals(field_text(f, api->body, "verbosity", "medium"), "medium"))
        api_request_warn(api, "the hint", "verbosity");
    api_request_refuse_foreign(api, (const char *[]){"prompt", "input", "system", "instructions", NULL},
                               "messages");
}

static void close_choice(struct api_response *res, bool last)
{
    json_print(res->out, "},'logprobs':");
    if (res->request->top_logprobs >= 0 && (res->logprobs.count || !res->request->streams)) {
        json_print(res->out, "{'content':");
        logprobs_write(&res->logprobs, res->tokenizer, res->out);
        json_print(res->out, "}");
    } else {
        json_print(res->out, "null");
    }
    openai_close_choice(res, &envelope, last);
}

/* Writes a call's members, and closes its object. */
static void write_call(struct api_response *res, const struct reply_part *part, bool whole)
{
    const char *type = api_response_is_custom_call(res, part) ? "custom" : "function";
    json_print(res->out, "'id':%s,'type':%s,%s:{'name':%.*s", api_response_id(res, "call_", part).text, type,
               type, JSON_TEXT(part->name));
    openai_write_arguments(res, part, whole);
    json_print(res->out, "}}");
}

static void write_joined(struct api_response *res, const char *key, enum part_kind kind)
{
    json_print(res->out, ",%s:'", key);
    for (size_t i = 0; i < res->transcript.parts.count; i++)
        if (res->transcript.parts.items[i].kind == kind)
            json_escape(res->out, res->transcript.parts.items[i].text.items,
                        res->transcript.parts.items[i].text.count);
    json_print(res->out, "'");
}

static void write_reply(struct api_response *res)
{
    openai_open_choice(res, &envelope);
    json_print(res->out, "'message':{'role':'assistant'");
    if (api_response_count_parts(res, PART_TEXT, NULL) || !res->transcript.calls)
        write_joined(res, "content", PART_TEXT);
    else
        json_print(res->out, ",'content':null");
    if (api_response_count_parts(res, PART_REASONING, NULL))
        write_joined(res, "reasoning_content", PART_REASONING);
    if (res->transcript.calls) {
        json_print(res->out, ",'tool_calls':[");
        for (const struct reply_part *part = res->transcript.parts.items;
             part < res->transcript.parts.items + res->transcript.parts.count; part++)
            if (part->kind == PART_CALL && part_is_whole(part)) {
                json_next(res->out);
                json_print(res->out, "{");
                write_call(res, part, true);
            }
        json_print(res->out, "]");
    }
    close_choice(res, true);
}

static void open_delta(struct api_response *res)
{
    openai_open_choice(res, &envelope);
    json_print(res->out, "'delta':{");
}

static void open_call_delta(struct api_response *res, const struct reply_part *part)
{
    open_delta(res);
    json_print(res->out, "'tool_calls':[{'index':%zu,", api_response_count_parts(res, PART_CALL, part));
}

static void begin(struct api_response *res)
{
    open_delta(res);
    json_print(res->out, "'role':'assistant','content':''");
    close_choice(res, false);
}

static void open_part(struct api_response *res, const struct reply_part *part)
{
    if (part->kind != PART_CALL)
        return;
    open_call_delta(res, part);
    write_call(res, part, false);
    json_print(res->out, "]");
    close_choice(res, false);
}

static void add(struct api_response *res, const struct reply_part *part, const char *text, size_t length)
{
    if (part->kind == PART_CALL) {
        open_call_delta(res, part);
        json_print(res->out,
                   api_response_is_custom_call(res, part) ? "'custom':{'input':%.*s}}]"
                                                          : "'function':{'arguments':%.*s}}]",
                   (int)length, text);
    } else {
        open_delta(res);
        json_print(res->out, "%s:%.*s", part->kind == PART_TEXT ? "content" : "reasoning_content",
                   (int)length, text);
    }
    close_choice(res, false);
}

static void write_status(struct api_response *res)
{
    open_delta(res);
    close_choice(res, res->result != NULL);
}

const struct protocol openai_chat_protocol = {
    .read = read_request,
    .write_error = openai_write_error,
    .write_reply = write_reply,
    .begin = begin,
    .open_part = open_part,
    .add = add,
    .write_status = write_status,
    .fail = openai_fail_stream,
    .refuse_length = openai_refuse_length,
};
