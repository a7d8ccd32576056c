/* OpenAI's Responses API, with no state kept between requests. */
#include "base/arith.h"
#include "protocol/openai/openai.h"

#include <stdlib.h>

/* Reading the request */

/* The name that the model sees, for the caller to free. NULL after an error. */
static char *flat_name(struct api_request *api, const char *space, const char *name)
{
    const char *joint = *space && space[strlen(space) - 1] != '_' ? "__" : "";
    char *flat = api->fields.failed ? NULL : string_format(api->fields.error, "%s%s%s", space, joint, name);
    fields_check(&api->fields, flat != NULL);
    return flat;
}

static void read_tools(struct api_request *api, const json_object *owner, const char *space)
{
    struct fields *f = &api->fields;
    json_object *tools = field(f, owner, "tools", json_type_array), *tool;
    for (size_t i = 0; (tool = field_item(f, tools, i, "tools")); i++) {
        const char *type = field_needed_text(f, tool, "type");
        if (text_equals(type, "namespace") && !*space) {
            read_tools(api, tool, field_needed_text(f, tool, "name"));
        } else if (text_equals(type, "function") || text_equals(type, "custom")) {
            const char *name = field_needed_text(f, tool, "name");
            char *flat = flat_name(api, space, name);
            if (!flat)
                return;
            openai_add_alias(api, flat, space, name, type);
            if (text_equals(type, "custom"))
                openai_add_custom_tool(api, flat, tool, field(f, tool, "format", json_type_object));
            else
                api_request_add_tool(api, flat, tool, "parameters");
            free(flat);
        } else {
            api_request_warn(api, "a tool of the type", type);
        }
    }
}

/* One turn comes as several items: reasoning, text and calls, in that order. */
static struct chat_message *assistant_turn(struct api_request *api, enum part_kind kind)
{
    struct chat_message *last = conversation_last(&api->conversation);
    bool goes_on =
        last && last->role == ROLE_ASSISTANT && (kind == PART_CALL || last->calls.count || !last->text.count);
    return goes_on ? last : api_request_add_message(api, ROLE_ASSISTANT);
}

static void read_reasoning(struct api_request *api, const json_object *item)
{
    struct fields *f = &api->fields;
    const char *key = json_length(field(f, item, "content", json_type_array)) ? "content" : "summary";
    json_object *parts = field(f, item, key, json_type_array), *part;
    for (size_t i = 0; (part = field_item(f, parts, i, key)); i++)
        api_request_add_reasoning(api, assistant_turn(api, PART_REASONING),
                                  field(f, part, "text", json_type_string));
}

static void read_call(struct api_request *api, const json_object *item, bool custom)
{
    struct fields *f = &api->fields;
    char *name = flat_name(api, field_text(f, item, "namespace", ""), field_needed_text(f, item, "name"));
    const char *id = field_text(f, item, "call_id", "");
    if (name && custom)
        openai_add_custom_call(api, assistant_turn(api, PART_CALL), id, name, item);
    else if (name)
        api_request_add_call(api, assistant_turn(api, PART_CALL), id, name, json_member(item, "arguments"));
    free(name);
}

static void read_item(struct api_request *api, const json_object *item)
{
    struct fields *f = &api->fields;
    const char *type = field_text(f, item, "type", "message");
    if (text_equals(type, "message")) {
        enum role role = api_request_read_role(api, item);
        api_request_add_content(
            api, role == ROLE_ASSISTANT ? assistant_turn(api, PART_TEXT) : api_request_add_message(api, role),
            api_request_read_content(api, item, role));
    } else if (text_equals(type, "reasoning")) {
        read_reasoning(api, item);
    } else if (text_equals(type, "function_call") || text_equals(type, "custom_tool_call")) {
        read_call(api, item, text_equals(type, "custom_tool_call"));
    } else if (text_equals(type, "function_call_output") || text_equals(type, "custom_tool_call_output")) {
        if (!json_member(item, "output"))
            fields_refuse(f, "a %s has no output; give the tool's result as output", type);
        api_request_add_content(api, api_request_add_result(api, field_text(f, item, "call_id", "")),
                                json_member(item, "output"));
    } else if (text_equals(type, "additional_tools")) {
        read_tools(api, item, "");
    } else if (text_equals(type, "item_reference")) {
        fields_refuse(f, "item_reference is not supported, since nothing is stored; send the item itself");
    } else {
        api_request_warn(api, "an item of the type", type);
    }
}

static void read_logprobs(struct api_request *api)
{
    json_object *included = field(&api->fields, api->body, "include", json_type_array);
    for (size_t i = 0; i < json_length(included); i++) {
        const char *name = json_object_get_string(json_object_array_get_idx(included, i));
        if (text_equals(name, "message.output_text.logprobs"))
            api->top_logprobs =
                (int)field_integer(&api->fields, api->body, "top_logprobs", BETWEEN(0, TOP_LOGPROB_LIMIT), 0);
    }
}

static void read_request(struct api_request *api)
{
    static const char *const stateful[] = {"previous_response_id", "conversation", "prompt"};
    struct fields *f = &api->fields;
    for (size_t i = 0; i < COUNT_OF(stateful); i++)
        if (json_member(api->body, stateful[i]))
            fields_refuse(
                f, "%s is not supported, since nothing is stored; send the whole conversation as input",
                stateful[i]);
    api_request_refuse_if(api, field_flag(f, api->body, "background", false), "background");

    if (*field_text(f, api->body, "instructions", ""))
        api_request_add_content(api, api_request_add_message(api, ROLE_SYSTEM),
                                json_member(api->body, "instructions"));
    json_object *input = json_member(api->body, "input"), *item;
    if (json_object_is_type(input, json_type_string))
        api_request_add_content(api, api_request_add_message(api, ROLE_USER), input);
    else
        field_needed(f, api->body, "input", json_type_array);
    for (size_t i = 0; (item = field_item(f, input, i, "input")); i++)
        read_item(api, item);

    read_tools(api, api->body, "");
    openai_read_tool_choice(api);
    settings_read(api);
    read_logprobs(api);
    /* Codex sends this for the models that it knows, so it cannot be refused. */
    if (!text_equals(field_text(f, field(f, api->body, "text", json_type_object), "verbosity", "medium"),
                     "medium"))
        api_request_warn(api, "the hint", "verbosity");
    if (field_is_filled(api->body, "context_management"))
        api_request_warn(api, "the field", "context_management");
    api_request_refuse_foreign(api, (const char *[]){"messages", "system", NULL}, "instructions and input");
}

/* Writing the response */

static struct phrase item_id(const struct api_response *res, const struct reply_part *part)
{
    static const char *const prefixes[] = {
        [PART_REASONING] = "rs_", [PART_TEXT] = "msg_", [PART_CALL] = "fc_"};
    return api_response_id(res, api_response_is_custom_call(res, part) ? "ctc_" : prefixes[part->kind], part);
}

/* Events repeat a part's whole text, so a stream cuts a long part into several content parts. The response
 * keeps the open one's index, its start, and the bytes that it takes as JSON. */
static struct text_range content_from(const struct api_response *res, const struct reply_part *part,
                                      size_t start)
{
    size_t rest = part->text.count - start, width = 0;
    size_t length = res->request->streams ? sse_text_that_fits(part->text.items + start, rest, &width) : rest;
    return (struct text_range){start, start + length};
}

/* Tokens do not end where parts do, so the end of the reply's text has the log probabilities of all. */
static void write_logprobs(struct api_response *res, const struct reply_part *part, struct text_range content)
{
    bool last =
        content.start < content.end && content.end == part->text.count && res->result &&
        api_response_count_parts(res, PART_TEXT, part) + 1 == api_response_count_parts(res, PART_TEXT, NULL);
    json_print(res->out, ",'logprobs':");
    logprobs_write(last ? &res->logprobs : &(struct logprobs){0}, res->tokenizer, res->out);
}

static void write_content(struct api_response *res, const struct reply_part *part, struct text_range content)
{
    json_print(res->out, "{'type':%s,'text':%.*s", part->kind == PART_TEXT ? "output_text" : "reasoning_text",
               (int)(content.end - content.start), content.end ? part->text.items + content.start : "");
    if (part->kind == PART_TEXT) {
        json_print(res->out, ",'annotations':[]");
        write_logprobs(res, part, content);
    }
    json_print(res->out, "}");
}

static void write_contents(struct api_response *res, const struct reply_part *part)
{
    for (struct text_range content = {0}; content.end < part->text.count;) {
        content = content_from(res, part, content.end);
        json_next(res->out);
        write_content(res, part, content);
    }
}

/* The tool's name as the client knows it. */
static const char *name_of(const struct api_response *res, const struct reply_part *part)
{
    const char *name = api_response_alias(res, part, "name");
    return name ? name : part->name.items;
}

static void write_call(struct api_response *res, const struct reply_part *part, bool whole)
{
    const char *space = api_response_alias(res, part, "namespace");
    bool custom = api_response_is_custom_call(res, part);
    json_print(res->out, ",'type':%s,'call_id':%s,'name':%s", custom ? "custom_tool_call" : "function_call",
               api_response_id(res, "call_", part).text, name_of(res, part));
    if (space)
        json_print(res->out, ",'namespace':%s", space);
    openai_write_arguments(res, part, whole);
}

static void write_item(struct api_response *res, const struct reply_part *part, bool whole)
{
    json_print(res->out, "{'id':%s,'status':%s", item_id(res, part).text,
               whole ? "completed" : "in_progress");
    if (part->kind == PART_CALL) {
        write_call(res, part, whole);
    } else {
        json_print(res->out, part->kind == PART_TEXT ? ",'type':'message','role':'assistant','content':["
                                                     : ",'type':'reasoning','summary':[],'content':[");
        if (whole)
            write_contents(res, part);
        json_print(res->out, "]");
    }
    json_print(res->out, "}");
}

/* An estimate from the reasoning's fraction of the bytes, since tokens do not end where parts do. */
static size_t reasoning_tokens(const struct api_response *res)
{
    size_t bytes = 0;
    for (size_t i = 0; i < res->transcript.parts.count; i++)
        if (res->transcript.parts.items[i].kind == PART_REASONING)
            bytes += res->transcript.parts.items[i].text.count;
    return bytes ? res->result->count * bytes / res->generated_bytes : 0;
}

static void write_usage(struct api_response *res)
{
    const sl_result *r = res->result;
    json_print(res->out,
               "{'input_tokens':%zu,'input_tokens_details':{'cached_tokens':%zu,'cache_write_tokens':0},"
               "'output_tokens':%zu,'output_tokens_details':{'reasoning_tokens':%zu},'total_tokens':%zu}",
               r->prompt_count, r->cached_tokens, r->count, reasoning_tokens(res),
               r->prompt_count + r->count);
    api_response_write_x_sluice(res);
}

/* Opening events are also the heartbeat, so only the last repeats the request's tools. */
static void write_settings(struct api_response *res)
{
    json_object *choice = json_member(res->request->body, "tool_choice"),
                *tools = res->result ? json_member(res->request->body, "tools") : NULL;
    json_field_bool(res->out, "parallel_tool_calls", !res->request->one_call);
    if (choice)
        json_field_value(res->out, "tool_choice", choice);
    else
        json_print(res->out, ",'tool_choice':'auto'");
    if (tools)
        json_field_value(res->out, "tools", tools);
    else
        json_print(res->out, ",'tools':[]");
}

static const char *status_of(const struct api_response *res)
{
    if (!res->result)
        return "in_progress";
    return stop_reason_is_limit(res->stop_reason) ? "incomplete" : "completed";
}

static void write_response(struct api_response *res, const struct api_error *error)
{
    bool cut = res->result && stop_reason_is_limit(res->stop_reason);
    json_print(res->out, "{'id':%s,'object':'response','created_at':%zu,'model':%s,'status':%s,'output':[",
               api_response_id(res, "resp_", NULL).text, res->created, res->model,
               error ? "failed" : status_of(res));
    for (size_t i = 0; i < res->transcript.parts.count && res->result; i++)
        if (part_is_whole(&res->transcript.parts.items[i])) {
            json_next(res->out);
            write_item(res, &res->transcript.parts.items[i], true);
        }
    json_print(res->out,
               cut ? "],'incomplete_details':{'reason':'max_output_tokens'}" : "],'incomplete_details':null");
    if (error)
        json_print(res->out, ",'error':{'code':%s,'message':%s}", openai_error_code(error, "server_error"),
                   error->message);
    else
        json_print(res->out, ",'error':null");
    write_settings(res);
    json_print(res->out, res->result ? ",'usage':" : ",'usage':null");
    if (res->result)
        write_usage(res);
    json_print(res->out, "}");
}

static void write_reply(struct api_response *res)
{
    write_response(res, NULL);
}

/* Streaming */

static void open_event(struct api_response *res, const char *type)
{
    sse_open_event(res->out, type);
    json_print(res->out, ",'sequence_number':%zu", res->events++);
}

static void close_event(struct api_response *res)
{
    sse_fold_data(res->out);
    sse_close_event(res->out);
}

/* The event's type is the response's status, except that a stream begins with response.created. */
static void response_event(struct api_response *res, const char *status, const struct api_error *error)
{
    open_event(res, phrase("response.%s", status).text);
    json_print(res->out, ",'response':");
    write_response(res, error);
    close_event(res);
}

static void item_event(struct api_response *res, const struct reply_part *part, bool whole)
{
    open_event(res, whole ? "response.output_item.done" : "response.output_item.added");
    json_print(res->out, ",'output_index':%zu,'item':", api_response_part_index(res, part));
    write_item(res, part, whole);
    close_event(res);
}

static void open_part_event(struct api_response *res, const char *type, const struct reply_part *part)
{
    open_event(res, type);
    json_print(res->out, ",'item_id':%s,'output_index':%zu", item_id(res, part).text,
               api_response_part_index(res, part));
    if (part->kind != PART_CALL)
        json_print(res->out, ",'content_index':%zu", res->content_index);
}

static void content_event(struct api_response *res, const char *type, const struct reply_part *part,
                          struct text_range content)
{
    open_part_event(res, type, part);
    json_print(res->out, ",'part':");
    write_content(res, part, content);
    close_event(res);
}

static void write_status(struct api_response *res)
{
    response_event(res, status_of(res), NULL);
}

static void begin(struct api_response *res)
{
    response_event(res, "created", NULL);
    write_status(res);
}

static void begin_content(struct api_response *res, const struct reply_part *part, size_t index, size_t start)
{
    res->content_index = index;
    res->content_start = start;
    res->content_width = 0;
    content_event(res, "response.content_part.added", part, (struct text_range){0});
}

static void end_content(struct api_response *res, const struct reply_part *part)
{
    struct text_range content = content_from(res, part, res->content_start);
    open_part_event(
        res, part->kind == PART_TEXT ? "response.output_text.done" : "response.reasoning_text.done", part);
    json_print(res->out, ",'text':%.*s", (int)(content.end - content.start),
               part->text.items + content.start);
    if (part->kind == PART_TEXT)
        write_logprobs(res, part, content);
    close_event(res);
    content_event(res, "response.content_part.done", part, content);
}

static void open_part(struct api_response *res, const struct reply_part *part)
{
    item_event(res, part, false);
    if (part->kind != PART_CALL)
        begin_content(res, part, 0, 0);
}

static void delta_event(struct api_response *res, const struct reply_part *part, const char *text,
                        size_t length)
{
    static const char *const types[] = {[PART_REASONING] = "response.reasoning_text.delta",
                                        [PART_TEXT] = "response.output_text.delta",
                                        [PART_CALL] = "response.function_call_arguments.delta"};
    open_part_event(res,
                    api_response_is_custom_call(res, part) ? "response.custom_tool_call_input.delta"
                                                           : types[part->kind],
                    part);
    json_print(res->out, part->kind == PART_TEXT ? ",'delta':%.*s,'logprobs':[]" : ",'delta':%.*s",
               (int)length, text);
    close_event(res);
}

static void add(struct api_response *res, const struct reply_part *part, const char *text, size_t length)
{
    if (part->kind == PART_CALL) {
        delta_event(res, part, text, length);
        return;
    }
    for (size_t at = 0, taken; at < length; at += taken) {
        taken = sse_text_that_fits(text + at, length - at, &res->content_width);
        if (taken) {
            delta_event(res, part, text + at, taken);
        } else {
            end_content(res, part);
            begin_content(res, part, res->content_index + 1, res->part_sent + at);
        }
    }
}

/* The protocol wants the arguments as one string, and no line break can go inside that. */
static void end_call(struct api_response *res, const struct reply_part *part)
{
    if (api_response_is_custom_call(res, part)) {
        open_part_event(res, "response.custom_tool_call_input.done", part);
        openai_write_arguments(res, part, true);
    } else {
        open_part_event(res, "response.function_call_arguments.done", part);
        json_print(res->out, ",'arguments':%.*s,'name':%s", JSON_TEXT(part->text), name_of(res, part));
    }
    close_event(res);
}

/* Codex runs any call that is done, whatever its status. */
static void close_part(struct api_response *res, const struct reply_part *part)
{
    if (!part_is_whole(part))
        return;
    if (part->kind == PART_CALL)
        end_call(res, part);
    else
        end_content(res, part);
    item_event(res, part, true);
}

static void fail(struct api_response *res, const struct api_error *error)
{
    response_event(res, "failed", error);
}

const struct protocol openai_responses_protocol = {
    .read = read_request,
    .write_error = openai_write_error,
    .write_reply = write_reply,
    .begin = begin,
    .open_part = open_part,
    .add = add,
    .close_part = close_part,
    .write_status = write_status,
    .fail = fail,
    .refuse_length = openai_refuse_length,
    .refuses_length_in_stream = true,
    .repeats_logprobs = true,
};
