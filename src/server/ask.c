#include "server/ask.h"

#include "base/arith.h"
#include "base/os.h"
#include "server/server.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    STOP_BYTES = 1024,
    ASK_WARNING_LIMIT = 8,
    TOOL_BYTES = 7 * KIB, /* the JSON objects that are made for one, at most */
    TOOL_COPIES = 3,
};

void ask_free(struct ask *ask)
{
    conversation_free(&ask->conversation);
    json_object_put(ask->aliases);
    free(ask->warnings.text.items);
}

void ask_warn(struct ask *ask, const char *what, const char *name)
{
    if (ask->warning_count++ >= ASK_WARNING_LIMIT)
        return;
    char line[160];
    snprintf(line, sizeof line, "left out %s '%.60s', which is not supported", what, name);
    json_next(&ask->warnings);
    json_print(&ask->warnings, "%s", line);
    journal_note(ask->journal, "%s", line);
}

bool ask_hold_tool(struct ask *ask, size_t text_bytes)
{
    return !ask->fields.failed &&
           fields_check(&ask->fields,
                        !ask->payer || request_hold(ask->payer, TOOL_BYTES + TOOL_COPIES * text_bytes));
}

void ask_refuse_if(struct ask *ask, bool is_set, const char *name)
{
    if (is_set)
        fields_refuse(&ask->fields, "%s is not supported; leave it out", name);
}

static void read_effort(struct fields *f, const json_object *object, const char *key, enum effort *effort)
{
    const char *name = field_text(f, object, key, NULL);
    if (name && !f->failed)
        fields_check(f, effort_parse(name, effort, f->error));
}

void ask_read_thinking(struct fields *f, const json_object *object, enum thinking *thinking,
                       enum effort *effort)
{
    if (json_member(object, "enable_thinking"))
        *thinking = field_flag(f, object, "enable_thinking", true) ? THINKING_ON : THINKING_OFF;
    read_effort(f, object, "reasoning_effort", effort);
}

void ask_read_settings(struct ask *ask)
{
    struct fields *f = &ask->fields;
    const json_object *body = ask->body;
    sl_request *r = &ask->request;
    r->temperature = (float)field_number(f, body, "temperature", BETWEEN(0, 100), r->temperature);
    r->top_p = (float)field_number(f, body, "top_p", BETWEEN(0, 1), r->top_p);
    r->min_p = (float)field_number(f, body, "min_p", BETWEEN(0, 1), r->min_p);
    r->repetition_penalty =
        (float)field_number(f, body, "repetition_penalty", BETWEEN(0.1, 10), r->repetition_penalty);
    r->presence_penalty = (float)field_number(f, body, "presence_penalty", BETWEEN(-2, 2), 0);
    r->frequency_penalty = (float)field_number(f, body, "frequency_penalty", BETWEEN(-2, 2), 0);
    /* Other servers take -1 for no limit, and for any seed. */
    int64_t top_k = field_integer(f, body, "top_k", BETWEEN(-1, INT32_MAX), INT64_MIN);
    r->top_k = top_k == INT64_MIN ? r->top_k : (int32_t)MAX(top_k, 0);
    int64_t seed = field_integer(f, body, "seed", BETWEEN(-0x1p63, 0x1p63), -1);
    r->seed = seed == -1 ? (uint32_t)os_random() : (uint64_t)seed;

    ask->streams = field_flag(f, body, "stream", false);
    ask->streams_usage =
        field_flag(f, field(f, body, "stream_options", json_type_object), "include_usage", false);
    ask->one_call = !field_flag(f, body, "parallel_tool_calls", true);
    const json_object *own = field(f, body, "x_sluice", json_type_object);
    ask->plain = !field_flag(f, own, "speculation", true);
    ask->hashes_logits = field_flag(f, own, "logits_hash", false);
    ask->streams_progress = field_flag(f, own, "progress", false);
    struct conversation *c = &ask->conversation;
    ask_read_thinking(f, field(f, body, "chat_template_kwargs", json_type_object), &c->thinking, &c->effort);
    ask_read_thinking(f, body, &c->thinking, &c->effort);
    ask_refuse_if(ask, field_integer(f, body, "n", BETWEEN(1, INT32_MAX), 1) != 1, "n above 1");
    json_object *biases = field(f, body, "logit_bias", json_type_object);
    if (biases && json_object_object_length(biases))
        ask_warn(ask, "the field", "logit_bias");
}

void ask_read_limit(struct ask *ask, const char *key)
{
    int64_t limit = field_integer(&ask->fields, ask->body, key, BETWEEN(1, 0x1p53), ask->request.max_tokens);
    ask->request.max_tokens = (uint32_t)MIN(limit, UINT32_MAX);
}

void ask_read_stops(struct ask *ask, const char *key)
{
    json_object *given = json_member(ask->body, key);
    bool many = json_object_is_type(given, json_type_array);
    ask->request.stop = ask->stops;
    for (size_t i = 0; i < (many ? json_length(given) : given != NULL); i++) {
        json_object *stop = many ? json_object_array_get_idx(given, i) : given;
        if (!json_object_is_type(stop, json_type_string) || i == STOP_LIMIT ||
            json_object_get_string_len(stop) > STOP_BYTES) {
            fields_refuse(&ask->fields, "%s is malformed; give up to %d strings of up to %d bytes", key,
                          STOP_LIMIT, STOP_BYTES);
            return;
        }
        if (*json_object_get_string(stop))
            ask->stops[ask->request.stop_count++] = json_object_get_string(stop);
    }
}

void ask_read_effort(struct ask *ask, const json_object *object, const char *key)
{
    read_effort(&ask->fields, object, key, &ask->conversation.effort);
}

static void append(struct ask *ask, struct string *to, const char *text)
{
    fields_check(&ask->fields, string_append(to, text, strlen(text), ask->fields.error));
}

void ask_choose_tool(struct ask *ask, const char *name)
{
    ask->conversation.tool_choice = TOOLS_REQUIRED;
    append(ask, &ask->conversation.chosen_tool, name);
}

void ask_read_tool_choice(struct ask *ask)
{
    json_object *choice = json_member(ask->body, "tool_choice"), *function = json_member(choice, "function");
    if (json_object_is_type(choice, json_type_object)) {
        const char *name = json_string(function ? function : choice, "name");
        ask_refuse_if(ask, !name, "a tool_choice object that names no function");
        ask_choose_tool(ask, name ? name : "");
        return;
    }
    const char *word = field_text(&ask->fields, ask->body, "tool_choice", "auto");
    ask->conversation.tool_choice = is(word, "none")       ? TOOLS_NONE
                                    : is(word, "required") ? TOOLS_REQUIRED
                                                           : TOOLS_AUTO;
    if (!ask->conversation.tool_choice && !is(word, "auto"))
        fields_refuse(&ask->fields, "tool_choice is '%.40s'; give auto, none, required or a function", word);
}

enum role ask_read_role(struct ask *ask, const json_object *message)
{
    const char *role = field_needed_text(&ask->fields, message, "role");
    if (is(role, "system") || is(role, "developer"))
        return ROLE_SYSTEM;
    if (is(role, "tool") || is(role, "function"))
        return ROLE_TOOL;
    if (!is(role, "user") && !is(role, "assistant"))
        fields_refuse(&ask->fields,
                      "a message's role is '%.40s'; give system, developer, user, assistant or tool", role);
    return is(role, "user") ? ROLE_USER : ROLE_ASSISTANT;
}

struct message *ask_add_message(struct ask *ask, enum role role)
{
    struct message *message =
        ask->fields.failed ? NULL : conversation_add(&ask->conversation, role, ask->fields.error);
    fields_check(&ask->fields, message != NULL);
    return message;
}

void ask_add_tool(struct ask *ask, const char *name, const json_object *tool, const char *schema_key)
{
    struct fields *f = &ask->fields;
    const char *description = field_text(f, tool, "description", NULL);
    json_object *schema = field(f, tool, schema_key, json_type_object);
    if (!*name)
        fields_refuse(f, "a tool's name is empty; give it one");
    if (ask_hold_tool(ask, strlen(name) + (description ? strlen(description) : 0)))
        fields_check(f, conversation_add_tool(&ask->conversation, name, description, schema, f->error));
}

static void add_string(struct ask *ask, struct message *message, json_object *string)
{
    if (message && string)
        fields_check(&ask->fields,
                     message_append(message, json_object_get_string(string),
                                    (size_t)json_object_get_string_len(string), ask->fields.error));
}

static void add_search_result(struct ask *ask, struct message *message, const json_object *result)
{
    static const char *const headings[] = {"title", "source"};
    for (size_t i = 0; message && i < COUNT_OF(headings); i++) {
        append(ask, &message->text, field_text(&ask->fields, result, headings[i], ""));
        append(ask, &message->text, "\n");
    }
    ask_add_content(ask, message, json_member(result, "content"));
}

void ask_add_part(struct ask *ask, struct message *message, json_object *part)
{
    struct fields *f = &ask->fields;
    const char *type = field_text(f, part, "type", "text");
    json_object *source = json_member(part, "source");
    if (is(type, "text") || is(type, "input_text") || is(type, "output_text")) {
        add_string(ask, message, field_needed(f, part, "text", json_type_string));
    } else if (is(type, "refusal")) {
        add_string(ask, message, field(f, part, "refusal", json_type_string));
    } else if (is(type, "document") && is(field_text(f, source, "type", ""), "text")) {
        add_string(ask, message, field_needed(f, source, "data", json_type_string));
    } else if (is(type, "document") && is(field_text(f, source, "type", ""), "content")) {
        ask_add_content(ask, message, json_member(source, "content"));
    } else if (is(type, "search_result")) {
        add_search_result(ask, message, part);
    } else if (message) {
        append(ask, &message->text,
               strstr(type, "image") ? "[An image was left out: this model reads only text.]"
                                     : "[An attachment was left out: this model reads only text.]");
        ask_warn(ask, "content of the type", type);
    }
}

void ask_add_content(struct ask *ask, struct message *message, json_object *content)
{
    if (json_object_is_type(content, json_type_string))
        add_string(ask, message, content);
    else if (content && !json_object_is_type(content, json_type_array))
        fields_refuse(&ask->fields, "a message's content is malformed; give a string or an array of parts");
    json_object *part;
    for (size_t i = 0; (part = field_item(&ask->fields, content, i, "content")); i++)
        ask_add_part(ask, message, part);
}

void ask_add_reasoning(struct ask *ask, struct message *message, json_object *string)
{
    if (message && string)
        fields_check(&ask->fields,
                     string_append(&message->reasoning, json_object_get_string(string),
                                   (size_t)json_object_get_string_len(string), ask->fields.error));
}

void ask_add_call(struct ask *ask, struct message *message, const char *id, const char *name,
                  json_object *arguments)
{
    struct call *call = message && !ask->fields.failed ? message_add_call(message, ask->fields.error) : NULL;
    if (!fields_check(&ask->fields, call != NULL) || !call)
        return;
    append(ask, &call->id, id);
    append(ask, &call->name, name);
    struct json_writer text = {0};
    if (json_object_is_type(arguments, json_type_string))
        json_raw(&text, json_object_get_string(arguments), (size_t)json_object_get_string_len(arguments));
    else if (arguments)
        json_write_value(&text, arguments);
    call->arguments = text.text;
    fields_check(&ask->fields, !text.failed || FAIL_MEMORY(ask->fields.error));
}

void ask_add_result(struct ask *ask, const char *id, json_object *content)
{
    struct message *message = ask_add_message(ask, ROLE_TOOL);
    ask_add_call(ask, message, id, "", NULL);
    ask_add_content(ask, message, content);
}
