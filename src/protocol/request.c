#include "protocol/request.h"

#include "base/arith.h"
#include "chat/reply/schema.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    ASK_WARNING_LIMIT = 8,
    TOOL_BYTES = 7 * KIB, /* the JSON objects that are made for one, at most */
    TOOL_COPIES = 3,
};

void api_request_free(struct api_request *req)
{
    conversation_free(&req->conversation);
    json_object_put(req->aliases);
    free(req->warnings.text.items);
}

void api_request_warn(struct api_request *req, const char *what, const char *name)
{
    if (req->warning_count++ >= ASK_WARNING_LIMIT)
        return;
    char line[160];
    snprintf(line, sizeof line, "left out %s '%.60s', which is not supported", what, name);
    json_next(&req->warnings);
    json_print(&req->warnings, "%s", line);
    log_note(req->log, "%s", line);
}

bool api_request_hold_tool(struct api_request *req, size_t text_bytes)
{
    uint64_t bytes = TOOL_BYTES + TOOL_COPIES * text_bytes;
    return !req->fields.failed && fields_check(&req->fields, !req->hold || req->hold(req->payer, bytes));
}

void api_request_move_to_task(struct api_request *req, enum thinking thinking, enum effort effort,
                              struct task *task)
{
    struct conversation *conversation = &task->conversation;
    *conversation = req->conversation;
    req->conversation = (struct conversation){0};
    if (!conversation->thinking && !conversation->effort)
        conversation->thinking = thinking;
    if (!conversation->effort)
        conversation->effort = effort;
    task->params = req->params;
    task->generation.plain = req->plain;
    task->generation.parser.one_call = req->one_call;
    task->is_tokenized = json_object_is_type(req->raw_prompt, json_type_array);
    task->raw = task->is_tokenized ? NULL : json_object_get_string(req->raw_prompt);
    task->raw_length = (size_t)json_object_get_string_len(req->raw_prompt);
}

void api_request_refuse_if(struct api_request *req, bool is_set, const char *name)
{
    if (is_set)
        fields_refuse(&req->fields, "%s is not supported; leave it out", name);
}

void api_request_refuse_foreign(struct api_request *req, const char *const *keys, const char *own)
{
    for (; *keys; keys++)
        if (field_is_filled(req->body, *keys))
            fields_refuse(&req->fields, "%s belongs to another API; this route takes %s", *keys, own);
}

void api_request_read_switch(struct fields *f, const json_object *object, const char *key,
                             enum thinking *thinking)
{
    if (json_member(object, key))
        *thinking = field_flag(f, object, key, true) ? THINKING_ON : THINKING_OFF;
}

void api_request_read_effort(struct fields *f, const json_object *object, const char *key,
                             enum effort *effort)
{
    const char *name = field_text(f, object, key, NULL);
    if (name && !f->failed)
        fields_check(f, effort_parse(name, effort, f->error));
}

void api_request_read_thinking(struct fields *f, const json_object *object, enum thinking *thinking,
                               enum effort *effort)
{
    api_request_read_switch(f, object, "enable_thinking", thinking);
    api_request_read_effort(f, object, "reasoning_effort", effort);
}

void api_request_append(struct api_request *req, struct string *to, const char *text)
{
    fields_check(&req->fields, string_append(to, text, strlen(text), req->fields.error));
}

void api_request_choose_tool(struct api_request *req, const char *name)
{
    req->conversation.tool_choice = TOOLS_REQUIRED;
    api_request_append(req, &req->conversation.chosen_tool, name);
}

void api_request_read_tool_choice(struct api_request *req)
{
    json_object *choice = json_member(req->body, "tool_choice"), *function = json_member(choice, "function");
    function = function ? function : json_member(choice, "custom");
    if (json_object_is_type(choice, json_type_object)) {
        const char *name = json_string(function ? function : choice, "name");
        api_request_refuse_if(req, !name, "a tool_choice object that names no function");
        api_request_choose_tool(req, name ? name : "");
        return;
    }
    const char *word = field_text(&req->fields, req->body, "tool_choice", "auto");
    req->conversation.tool_choice = is(word, "none")       ? TOOLS_NONE
                                    : is(word, "required") ? TOOLS_REQUIRED
                                                           : TOOLS_AUTO;
    if (!req->conversation.tool_choice && !is(word, "auto"))
        fields_refuse(&req->fields, "tool_choice is '%.40s'; give auto, none, required or a function", word);
}

enum role api_request_read_role(struct api_request *req, const json_object *message)
{
    const char *role = field_needed_text(&req->fields, message, "role");
    if (is(role, "system") || is(role, "developer"))
        return ROLE_SYSTEM;
    if (is(role, "tool") || is(role, "function"))
        return ROLE_TOOL;
    if (!is(role, "user") && !is(role, "assistant"))
        fields_refuse(&req->fields,
                      "a message's role is '%.40s'; give system, developer, user, assistant or tool", role);
    return is(role, "user") ? ROLE_USER : ROLE_ASSISTANT;
}

json_object *api_request_read_content(struct api_request *req, const json_object *message, enum role role)
{
    json_object *content = json_member(message, "content");
    bool no_parts = json_object_is_type(content, json_type_array) && !json_length(content);
    if (!content || (no_parts && role == ROLE_USER))
        fields_refuse(&req->fields, "a message of the role '%.40s' has no content; give its text as content",
                      field_text(&req->fields, message, "role", ""));
    return content;
}

struct message *api_request_add_message(struct api_request *req, enum role role)
{
    struct message *message =
        req->fields.failed ? NULL : conversation_add(&req->conversation, role, req->fields.error);
    fields_check(&req->fields, message != NULL);
    return message;
}

void api_request_add_tool(struct api_request *req, const char *name, const json_object *tool,
                          const char *schema_key)
{
    struct fields *f = &req->fields;
    const char *description = field_text(f, tool, "description", NULL);
    json_object *schema = field(f, tool, schema_key, json_type_object);
    if (!*name)
        fields_refuse(f, "a tool's name is empty; give it one");
    struct conversation *c = &req->conversation;
    if (api_request_hold_tool(req, strlen(name) + (description ? strlen(description) : 0)) &&
        fields_check(f, conversation_add_tool(c, name, description, schema, f->error)) &&
        field_flag(f, tool, "strict", false))
        tool_make_strict(
            json_member(json_object_array_get_idx(c->tools, json_length(c->tools) - 1), "function"));
}

static void add_string(struct api_request *req, struct message *message, json_object *string)
{
    if (message && string)
        fields_check(&req->fields,
                     string_append(&message->text, json_object_get_string(string),
                                   (size_t)json_object_get_string_len(string), req->fields.error));
}

/* What a document or a search result says of itself, a line for each. */
static void add_headings(struct api_request *req, struct message *message, const json_object *part)
{
    static const char *const keys[] = {"title", "source", "context"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (json_string(part, keys[i])) {
            api_request_append(req, &message->text, json_string(part, keys[i]));
            api_request_append(req, &message->text, "\n");
        }
}

void api_request_add_part(struct api_request *req, struct message *message, json_object *part)
{
    if (!message)
        return;
    struct fields *f = &req->fields;
    const char *type = field_text(f, part, "type", "text");
    json_object *source = json_member(part, "source");
    if (is(type, "text") || is(type, "input_text") || is(type, "output_text")) {
        add_string(req, message, field_needed(f, part, "text", json_type_string));
    } else if (is(type, "refusal")) {
        add_string(req, message, field(f, part, "refusal", json_type_string));
    } else if (is(type, "document") && is(field_text(f, source, "type", ""), "text")) {
        add_headings(req, message, part);
        add_string(req, message, field_needed(f, source, "data", json_type_string));
    } else if (is(type, "document") && is(field_text(f, source, "type", ""), "content")) {
        add_headings(req, message, part);
        api_request_add_content(req, message, json_member(source, "content"));
    } else if (is(type, "search_result")) {
        add_headings(req, message, part);
        api_request_add_content(req, message, json_member(part, "content"));
    } else if (is(type, "tool_reference")) {
        /* Claude Code's search for a tool gives this. The model is shown deferred tools like any other. */
        api_request_append(req, &message->text, "The tool ");
        api_request_append(req, &message->text, field_needed_text(f, part, "tool_name"));
        api_request_append(req, &message->text, " is now available.\n");
    } else {
        api_request_append(req, &message->text,
                           strstr(type, "image")
                               ? "[An image was left out: this model reads only text.]"
                               : "[An attachment was left out: this model reads only text.]");
        api_request_warn(req, "content of the type", type);
    }
}

void api_request_add_content(struct api_request *req, struct message *message, json_object *content)
{
    if (json_object_is_type(content, json_type_string))
        add_string(req, message, content);
    else if (content && !json_object_is_type(content, json_type_array))
        fields_refuse(&req->fields, "a message's content is malformed; give a string or an array of parts");
    json_object *part;
    for (size_t i = 0; (part = field_item(&req->fields, content, i, "content")); i++)
        api_request_add_part(req, message, part);
}

void api_request_add_reasoning(struct api_request *req, struct message *message, json_object *string)
{
    if (message && string)
        fields_check(&req->fields,
                     string_append(&message->reasoning, json_object_get_string(string),
                                   (size_t)json_object_get_string_len(string), req->fields.error));
}

void api_request_add_call(struct api_request *req, struct message *message, const char *id, const char *name,
                          json_object *arguments)
{
    struct call *call = message && !req->fields.failed ? message_add_call(message, req->fields.error) : NULL;
    if (!fields_check(&req->fields, call != NULL) || !call)
        return;
    api_request_append(req, &call->id, id);
    api_request_append(req, &call->name, name);
    struct json_writer text = {0};
    if (json_object_is_type(arguments, json_type_string))
        json_raw(&text, json_object_get_string(arguments), (size_t)json_object_get_string_len(arguments));
    else if (arguments)
        json_write_value(&text, arguments);
    call->arguments = text.text;
    fields_check(&req->fields, !text.failed || FAIL_MEMORY(req->fields.error));
}

struct message *api_request_add_result(struct api_request *req, const char *id)
{
    struct message *message = api_request_add_message(req, ROLE_TOOL);
    api_request_add_call(req, message, id, "", NULL);
    return message;
}
