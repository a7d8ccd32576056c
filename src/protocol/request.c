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
    uint64_t bytes = TOOL_BYTES + TOOL_COPIES * text_bytes;
    return !ask->fields.failed && fields_check(&ask->fields, !ask->hold || ask->hold(ask->payer, bytes));
}

void ask_move_to_task(struct ask *ask, enum thinking thinking, enum effort effort, struct task *task)
{
    struct conversation *conversation = &task->conversation;
    *conversation = ask->conversation;
    ask->conversation = (struct conversation){0};
    if (!conversation->thinking && !conversation->effort)
        conversation->thinking = thinking;
    if (!conversation->effort)
        conversation->effort = effort;
    task->request = ask->request;
    task->generation.plain = ask->plain;
    task->generation.parser.one_call = ask->one_call;
    task->is_tokenized = json_object_is_type(ask->raw_prompt, json_type_array);
    task->raw = task->is_tokenized ? NULL : json_object_get_string(ask->raw_prompt);
    task->raw_length = (size_t)json_object_get_string_len(ask->raw_prompt);
}

void ask_refuse_if(struct ask *ask, bool is_set, const char *name)
{
    if (is_set)
        fields_refuse(&ask->fields, "%s is not supported; leave it out", name);
}

void ask_refuse_foreign(struct ask *ask, const char *const *keys, const char *own)
{
    for (; *keys; keys++)
        if (field_is_filled(ask->body, *keys))
            fields_refuse(&ask->fields, "%s belongs to another API; this route takes %s", *keys, own);
}

void ask_read_switch(struct fields *f, const json_object *object, const char *key, enum thinking *thinking)
{
    if (json_member(object, key))
        *thinking = field_flag(f, object, key, true) ? THINKING_ON : THINKING_OFF;
}

void ask_read_effort(struct fields *f, const json_object *object, const char *key, enum effort *effort)
{
    const char *name = field_text(f, object, key, NULL);
    if (name && !f->failed)
        fields_check(f, effort_parse(name, effort, f->error));
}

void ask_read_thinking(struct fields *f, const json_object *object, enum thinking *thinking,
                       enum effort *effort)
{
    ask_read_switch(f, object, "enable_thinking", thinking);
    ask_read_effort(f, object, "reasoning_effort", effort);
}

void ask_append(struct ask *ask, struct string *to, const char *text)
{
    fields_check(&ask->fields, string_append(to, text, strlen(text), ask->fields.error));
}

void ask_choose_tool(struct ask *ask, const char *name)
{
    ask->conversation.tool_choice = TOOLS_REQUIRED;
    ask_append(ask, &ask->conversation.chosen_tool, name);
}

void ask_read_tool_choice(struct ask *ask)
{
    json_object *choice = json_member(ask->body, "tool_choice"), *function = json_member(choice, "function");
    function = function ? function : json_member(choice, "custom");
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

json_object *ask_read_content(struct ask *ask, const json_object *message, enum role role)
{
    json_object *content = json_member(message, "content");
    bool no_parts = json_object_is_type(content, json_type_array) && !json_length(content);
    if (!content || (no_parts && role == ROLE_USER))
        fields_refuse(&ask->fields, "a message of the role '%.40s' has no content; give its text as content",
                      field_text(&ask->fields, message, "role", ""));
    return content;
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
    struct conversation *c = &ask->conversation;
    if (ask_hold_tool(ask, strlen(name) + (description ? strlen(description) : 0)) &&
        fields_check(f, conversation_add_tool(c, name, description, schema, f->error)) &&
        field_flag(f, tool, "strict", false))
        tool_make_strict(
            json_member(json_object_array_get_idx(c->tools, json_length(c->tools) - 1), "function"));
}

static void add_string(struct ask *ask, struct message *message, json_object *string)
{
    if (message && string)
        fields_check(&ask->fields,
                     string_append(&message->text, json_object_get_string(string),
                                   (size_t)json_object_get_string_len(string), ask->fields.error));
}

/* What a document or a search result says of itself, a line for each. */
static void add_headings(struct ask *ask, struct message *message, const json_object *part)
{
    static const char *const keys[] = {"title", "source", "context"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (json_string(part, keys[i])) {
            ask_append(ask, &message->text, json_string(part, keys[i]));
            ask_append(ask, &message->text, "\n");
        }
}

void ask_add_part(struct ask *ask, struct message *message, json_object *part)
{
    if (!message)
        return;
    struct fields *f = &ask->fields;
    const char *type = field_text(f, part, "type", "text");
    json_object *source = json_member(part, "source");
    if (is(type, "text") || is(type, "input_text") || is(type, "output_text")) {
        add_string(ask, message, field_needed(f, part, "text", json_type_string));
    } else if (is(type, "refusal")) {
        add_string(ask, message, field(f, part, "refusal", json_type_string));
    } else if (is(type, "document") && is(field_text(f, source, "type", ""), "text")) {
        add_headings(ask, message, part);
        add_string(ask, message, field_needed(f, source, "data", json_type_string));
    } else if (is(type, "document") && is(field_text(f, source, "type", ""), "content")) {
        add_headings(ask, message, part);
        ask_add_content(ask, message, json_member(source, "content"));
    } else if (is(type, "search_result")) {
        add_headings(ask, message, part);
        ask_add_content(ask, message, json_member(part, "content"));
    } else if (is(type, "tool_reference")) {
        /* Claude Code's search for a tool gives this. The model is shown deferred tools like any other. */
        ask_append(ask, &message->text, "The tool ");
        ask_append(ask, &message->text, field_needed_text(f, part, "tool_name"));
        ask_append(ask, &message->text, " is now available.\n");
    } else {
        ask_append(ask, &message->text,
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
    ask_append(ask, &call->id, id);
    ask_append(ask, &call->name, name);
    struct json_writer text = {0};
    if (json_object_is_type(arguments, json_type_string))
        json_raw(&text, json_object_get_string(arguments), (size_t)json_object_get_string_len(arguments));
    else if (arguments)
        json_write_value(&text, arguments);
    call->arguments = text.text;
    fields_check(&ask->fields, !text.failed || FAIL_MEMORY(ask->fields.error));
}

struct message *ask_add_result(struct ask *ask, const char *id)
{
    struct message *message = ask_add_message(ask, ROLE_TOOL);
    ask_add_call(ask, message, id, "", NULL);
    return message;
}
